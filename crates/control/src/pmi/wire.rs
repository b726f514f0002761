//! The text of PMI-1's replies, and of the values that rmpi stores in the server.
//!
//! A reply is a line of `key=value` fields: `cmd=get_result rc=0 value=c0ffee.`. A space would end a value and servers
//! limit its length, so rmpi stores bytes as fragments in hexadecimal. The last ends in `.` and the others in `+`.

use std::io::{self, BufRead, Read};

/// The longest reply that is read, with its newline.
pub const MAX_REPLY_BYTES: usize = 4096;
/// The most bytes of a value in one fragment.
pub const FRAGMENT_BYTES: usize = 120;
/// A fragment's text stays under this, so that it also fits a server with a small `vallen_max`.
const MAX_VALUE_CHARACTERS: usize = 256;
const _: () = assert!(2 * FRAGMENT_BYTES + 1 < MAX_VALUE_CHARACTERS);

/// A whole reply that reports no error.
#[derive(Debug)]
pub struct Reply(pub String);

impl Reply {
    /// Reads the next reply. `partial` keeps the start of its line across a `WouldBlock` error.
    pub fn read(server: &mut impl BufRead, partial: &mut Vec<u8>) -> io::Result<Self> {
        let room = MAX_REPLY_BYTES - partial.len();
        server.take(room as u64).read_until(b'\n', partial)?;
        let reply = Self(String::from_utf8_lossy(&std::mem::take(partial)).into());
        let is_whole = reply.0.ends_with('\n');
        let is_error = reply.find("rc").is_some_and(|code| code != "0");
        if !is_whole || is_error {
            return Err(reply.refuse(""));
        }
        Ok(reply)
    }

    /// The value of a field that the reply must have.
    pub fn field(&self, key: &str) -> io::Result<&str> {
        self.find(key)
            .ok_or_else(|| self.refuse(&format!(", which lacks {key}=")))
    }

    /// The reply's `value` field as a fragment.
    pub fn fragment(&self) -> io::Result<Fragment> {
        Fragment::decode(self.field("value")?).ok_or_else(|| {
            self.refuse(", whose value is not pairs of hexadecimal digits and then `.` or `+`")
        })
    }

    fn find(&self, key: &str) -> Option<&str> {
        let mut fields = self.0.split_whitespace();
        fields.find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    /// The error for this reply. `reason` reads on from its text.
    pub fn refuse(&self, reason: &str) -> io::Error {
        io::Error::other(format!("the PMI server answered {:?}{reason}", self.0))
    }
}

/// Part of a value.
#[derive(Debug, PartialEq)]
pub struct Fragment {
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

impl Fragment {
    /// The fragments of `value`. Even an empty value has one.
    pub fn split(value: &[u8]) -> impl Iterator<Item = Self> {
        let last = value.len() / FRAGMENT_BYTES;
        (0..=last).map(move |index| {
            let rest = &value[index * FRAGMENT_BYTES..];
            Self {
                bytes: rest[..rest.len().min(FRAGMENT_BYTES)].to_vec(),
                is_last: index == last,
            }
        })
    }

    pub fn encode(&self) -> String {
        let digits = self.bytes.iter().map(|byte| format!("{byte:02x}"));
        let ending = if self.is_last { "." } else { "+" };
        digits.collect::<String>() + ending
    }

    fn decode(text: &str) -> Option<Self> {
        let (pairs, ending) = text.as_bytes().as_chunks::<2>();
        let is_last = match ending {
            b"." => true,
            b"+" => false,
            _ => return None,
        };
        let digit = |character: u8| char::from(character).to_digit(16);
        let byte = |&[high, low]: &[u8; 2]| Some((digit(high)? << 4 | digit(low)?) as u8);
        let bytes = pairs.iter().map(byte).collect::<Option<_>>()?;
        Some(Self { bytes, is_last })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, ErrorKind, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    fn read(line: &str) -> io::Result<Reply> {
        Reply::read(&mut line.as_bytes(), &mut Vec::new())
    }

    #[test]
    fn values_of_any_length_come_back() {
        for length in [0, 1, FRAGMENT_BYTES, 2 * FRAGMENT_BYTES + 17] {
            let value: Vec<u8> = (0..=255).cycle().take(length).collect();
            let mut joined = Vec::new();
            let mut last_flags = Vec::new();
            for sent in Fragment::split(&value) {
                let line = format!("cmd=get_result rc=0 msg=success value={}\n", sent.encode());
                let received = read(&line).unwrap().fragment().unwrap();
                joined.extend(received.bytes);
                last_flags.push(received.is_last);
            }
            assert_eq!(joined, value);
            assert_eq!(last_flags.pop(), Some(true));
            assert!(!last_flags.contains(&true));
        }
    }

    #[test]
    fn a_damaged_value_is_an_error_and_not_zeros() {
        for field in [
            "",
            "value=",
            "value=0g.",
            "value=abc.",
            "value=ab",
            "value=é.",
        ] {
            let reply = read(&format!("cmd=get_result rc=0 {field}\n")).unwrap();
            assert!(reply.fragment().is_err(), "{field}");
        }
    }

    #[test]
    fn an_error_code_or_a_cut_line_is_quoted() {
        for line in ["cmd=put_result rc=1\n", "cmd=put_result rc=0", ""] {
            assert_eq!(
                read(line).unwrap_err().to_string(),
                format!("the PMI server answered {line:?}")
            );
        }
    }

    #[test]
    fn a_line_that_trickles_in_is_joined_up_to_the_limit() {
        let (client, mut server) = UnixStream::pair().unwrap();
        client.set_nonblocking(true).unwrap();
        let mut client = BufReader::new(client);
        let mut partial = Vec::new();
        let mut arrives = |bytes: &[u8]| {
            server.write_all(bytes).unwrap();
            Reply::read(&mut client, &mut partial).map_err(|error| error.kind())
        };
        assert_eq!(arrives(b"cmd=barr").unwrap_err(), ErrorKind::WouldBlock);
        let reply = arrives(b"ier_out\n").unwrap();
        assert_eq!(reply.field("cmd").unwrap(), "barrier_out");

        let half = [b'x'; MAX_REPLY_BYTES / 2 + 1];
        assert_eq!(arrives(&half).unwrap_err(), ErrorKind::WouldBlock);
        assert_eq!(arrives(&half).unwrap_err(), ErrorKind::Other);
    }
}
