//! The replies of a PMI server, and the values in them.

#![no_main]

use std::io::{self, BufReader, ErrorKind, Read};

use libfuzzer_sys::fuzz_target;

use crate::wire::{Fragment, MAX_REPLY_BYTES, Reply};

// The module is private to its crate, so its source is compiled in.
#[path = "../../../crates/control/src/pmi/wire.rs"]
mod wire;

/// A non-blocking socket on which `bytes` arrive `read_bytes` at a time.
struct Trickle<'a> {
    bytes: &'a [u8],
    read_bytes: usize,
    would_block: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.would_block = !self.would_block;
        if self.would_block {
            return Err(ErrorKind::WouldBlock.into());
        }
        (&mut self.bytes).take(self.read_bytes as u64).read(buffer)
    }
}

/// Reads replies up to the first error, and returns the fragment in each, if it has one.
fn fragments(server: impl Read) -> Vec<Option<Fragment>> {
    let mut server = BufReader::new(server);
    let mut partial = Vec::new();
    let mut fragments = Vec::new();
    loop {
        match Reply::read(&mut server, &mut partial) {
            Ok(reply) => {
                // The name goes back to the server inside requests, where a space or a newline would end it.
                if let Ok(name) = reply.field("kvsname") {
                    assert!(!name.contains(char::is_whitespace));
                }
                fragments.push(reply.fragment().ok());
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                assert!(partial.len() < MAX_REPLY_BYTES)
            }
            Err(_) => return fragments,
        }
    }
}

fuzz_target!(|data: &[u8]| {
    let [read_bytes, bytes @ ..] = data else {
        return;
    };
    let trickle = Trickle {
        bytes,
        read_bytes: usize::from(*read_bytes) + 1,
        would_block: false,
    };
    assert_eq!(fragments(trickle), fragments(bytes));

    // Any bytes, stored as a value, come back as they were.
    let value = &bytes[..bytes.len().min(3 * wire::FRAGMENT_BYTES)];
    let replies: String = Fragment::split(value)
        .map(|fragment| format!("cmd=get_result rc=0 value={}\n", fragment.encode()))
        .collect();
    let received = fragments(replies.as_bytes())
        .into_iter()
        .flat_map(|it| it.unwrap().bytes);
    assert_eq!(received.collect::<Vec<u8>>(), value);
});
