//! Host files of Open MPI, MPICH, Intel MPI, Grid Engine, PBS and LSF. One grammar covers them all: a host, and then
//! either `key=value` words or a number of slots.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{HostList, names};

/// A million lines of long names.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// What follows the host on a line.
#[derive(Default)]
pub struct Attributes {
    pub slots: Option<usize>,
    pub max_slots: Option<usize>,
    pub user: Option<String>,
    pub port: Option<u16>,
}

pub fn read(path: &Path) -> Result<HostList, String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read the host file {name}: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit_mib = MAX_FILE_BYTES >> 20;
        return Err(format!("{name}: this passes the limit of {limit_mib} MiB"));
    }
    parse(&bytes).map_err(|reason| format!("{name}{reason}"))
}

/// An error starts with `:LINE: `, to follow the file's name.
pub fn parse(bytes: &[u8]) -> Result<HostList, String> {
    const BYTE_ORDER_MARK: char = '\u{feff}';
    const DOS_END_OF_FILE: char = '\u{1a}';
    let mut hosts = HostList::default();
    let text = decode(bytes).replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let uncommented = line.split('#').next().unwrap_or_default();
        // Files that have been concatenated have these marks in the middle too.
        let line = uncommented.trim_matches([BYTE_ORDER_MARK, DOS_END_OF_FILE]);
        parse_line(line, &mut hosts).map_err(|reason| format!(":{}: {reason}", index + 1))?;
    }
    if hosts.hosts.is_empty() {
        return Err(
            ":1: the file names no slots\n  Write a host on each line, as in `node1 slots=4`."
                .into(),
        );
    }
    Ok(hosts)
}

/// Reads UTF-8, or the UTF-16 that Windows tools write. Bytes that are not text do no harm in a comment, and are
/// refused in a name.
fn decode(bytes: &[u8]) -> String {
    // UTF-16 shows by its byte-order mark, or by the zero byte of an ASCII first character.
    let to_unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    let (pairs, _) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(to_unit).collect();
    String::from_utf16_lossy(&units)
}

fn parse_line(line: &str, hosts: &mut HostList) -> Result<(), String> {
    // Make `slots = 2` one word.
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let word_count = line.split_whitespace().count();
    let mut words = line.split_whitespace().peekable();
    let Some(entry) = words.next() else {
        return Ok(());
    };
    let mut attributes = Attributes::default();
    let is_bare = |word: &str| !word.contains('=');
    if let Some(slots) = words.next_if(|word| is_bare(word)) {
        attributes.slots = Some(names::count(slots)?);
        // Skip Grid Engine's queue and binding, as in `n1 40 all.q@n1 UNDEFINED`. They must look the part, so that
        // two hosts on one line (`a 2 b 2`) are an error, and the second is not silently lost.
        let is_queue = |word: &str| word.contains(['@', '.']) || word_count == 4;
        let is_binding = |word: &str| word.parse::<usize>().is_err();
        if words
            .next_if(|word| is_bare(word) && is_queue(word))
            .is_some()
        {
            words.next_if(|word| is_bare(word) && is_binding(word));
        }
    }
    for word in words {
        attributes.set(word)?;
    }
    hosts.add_entry(entry, &attributes)
}

impl Attributes {
    /// Takes one `key=value` word.
    fn set(&mut self, word: &str) -> Result<(), String> {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" if self.slots.is_some() => {
                return Err("the slots are given twice".into());
            }
            "slots" | "cpu" | "count" => self.slots = Some(names::count(value)?),
            "max_slots" | "slots_max" => self.max_slots = Some(names::count(value)?),
            "user" | "username" => self.user = Some(value.into()),
            "port" => match value.parse() {
                Ok(port @ 1..) => self.port = Some(port),
                _ => return Err(format!("{value:?} is not a port")),
            },
            // MPICH's, and ignored.
            "ifhn" | "binding" => {}
            _ => {
                return Err(format!(
                    "{word:?} is not understood\n  Write one host on each line, with slots=, max_slots=, user= or port=."
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::hosts::Order;

    #[test]
    fn every_format_gives_the_same_placement() {
        let utf16: Vec<u8> = "\u{feff}a:2\r\nb\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for file in [
            &b"a slots=2 max_slots=8\nalice@b slots=1 port=2222\n"[..],
            b"# caf\xe9\n\n  a\tCPU = 2 # two\nb count =1",
            b"\xef\xbb\xbfa:2 ifhn=a-ib binding=user:0,1\r\nb user=alice\r\n",
            b"a 2 all.q@a UNDEFINED\nb 1 all.q@b 0,0:0,1\n",
            b"a\ra\rb\rc slots=0\r",
            &utf16,
        ] {
            assert_eq!(
                parse(file).map(|list| list.spelled()).as_deref(),
                Ok("a a b"),
                "{}",
                file.escape_ascii()
            );
        }
        let host = &parse(b"alice@b port=2222").unwrap().hosts[0];
        assert_eq!(
            (host.user.as_deref(), host.port),
            (Some("alice"), Some(2222))
        );
    }

    #[test]
    fn a_mistake_names_its_line() {
        for line in [
            "b slots=x",
            "b slots=-1",
            "b -1",
            "-b",
            "b slot=2",
            "b:2 slots=2",
            "b c",
            "b 2 c 2",
            "b,2",
            "b user=-x",
            "b port=0",
        ] {
            assert!(
                parse(format!("a\r\n{line}").as_bytes())
                    .unwrap_err()
                    .starts_with(":2: "),
                "{line}"
            );
        }
        assert!(parse(b"# nothing\n").unwrap_err().contains("no slots"));
        assert!(
            parse(b"a slots=1 max_slots=2")
                .unwrap()
                .place(3, Order::AsWritten)
                .unwrap_err()
                .contains("max_slots=2")
        );
    }

    proptest! {
        #[test]
        fn any_bytes_give_safe_names_or_an_error(
            bytes in prop_oneof![any::<Vec<u8>>(), r"(a|b|[0-9]|slots|user|[=: \n#@\[\]-]){0,16}".prop_map(String::into_bytes)],
        ) {
            for host in parse(&bytes).map(|list| list.hosts).unwrap_or_default() {
                prop_assert!(names::check(&host.name).is_ok() && host.user.is_none_or(|user| names::check(&user).is_ok()));
            }
        }
    }
}
