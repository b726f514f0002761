//! Host files of Open MPI, MPICH, Intel MPI, Grid Engine, PBS and LSF. One grammar covers them all: a host, and then
//! either `key=value` words or a number of slots.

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
    let mut bytes = Vec::new();
    match std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
    {
        Ok(length) if length as u64 > MAX_FILE_BYTES => Err(format!(
            "{}: this passes the limit of {} MiB",
            path.display(),
            MAX_FILE_BYTES >> 20
        )),
        Ok(_) => parse(&bytes).map_err(|reason| format!("{}{reason}", path.display())),
        Err(error) => Err(format!(
            "cannot read the host file {}: {error}",
            path.display()
        )),
    }
}

/// An error reads on from the file's name.
fn parse(bytes: &[u8]) -> Result<HostList, String> {
    let mut hosts = HostList::default();
    for (index, line) in decode(bytes)
        .replace("\r\n", "\n")
        .split(['\n', '\r'])
        .enumerate()
    {
        // Joined files have a byte-order mark at the start of each.
        let line = line
            .split('#')
            .next()
            .unwrap_or_default()
            .trim_matches(['\u{feff}', '\u{1a}']);
        parse_line(line, &mut hosts).map_err(|reason| format!(":{}: {reason}", index + 1))?;
    }
    if hosts.hosts.is_empty() {
        Err(
            ":1: the file names no slots\n  Write a host on each line, as in `node1 slots=4`."
                .into(),
        )
    } else {
        Ok(hosts)
    }
}

/// Windows tools write UTF-16. Bytes that are not text do no harm in a comment, and are refused in a name.
fn decode(bytes: &[u8]) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(
        &bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(unit)
            .collect::<Vec<_>>(),
    )
}

fn parse_line(line: &str, hosts: &mut HostList) -> Result<(), String> {
    let closed_up = |text: &str, sign: &str| {
        text.split(sign)
            .map(str::trim)
            .collect::<Vec<_>>()
            .join(sign)
    };
    let line = closed_up(line, "=");
    let mut words = line.split_whitespace().peekable();
    let Some(entry) = words.next() else {
        return Ok(());
    };
    let mut attributes = Attributes::default();
    if let Some(slots) = words.next_if(|word| !word.contains('=')) {
        attributes.slots = Some(names::count(slots)?);
        // Grid Engine goes on with a queue and a binding.
        if words
            .next_if(|word| {
                !word.contains('=')
                    && (word.contains(['@', '.']) || line.split_whitespace().count() == 4)
            })
            .is_some()
        {
            words.next_if(|word| !word.contains('=') && word.parse::<usize>().is_err());
        }
    }
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" if attributes.slots.is_some() => {
                return Err("the slots are given twice".into());
            }
            "slots" | "cpu" | "count" => attributes.slots = Some(names::count(value)?),
            "max_slots" | "slots_max" => attributes.max_slots = Some(names::count(value)?),
            "user" | "username" => attributes.user = Some(value.into()),
            "port" => {
                attributes.port = Some(
                    value
                        .parse()
                        .ok()
                        .filter(|&port| port > 0)
                        .ok_or(format!("{value:?} is not a port"))?,
                )
            }
            "ifhn" | "binding" => {}
            _ => {
                return Err(format!(
                    "{word:?} is not understood\n  Write one host on each line, with slots=, max_slots=, user= or port=."
                ));
            }
        }
    }
    hosts.add_entry(entry, &attributes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::args::MapBy;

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
                .place(Some(3), None, MapBy::Slot)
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
