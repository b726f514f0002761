//! Host names, with ranges in brackets as Slurm writes them: `y[001,003-005]`, `rack[1-2]-n[08-10]`.

use std::net::Ipv6Addr;

use super::too_many;

const MAX_NAME_BYTES: usize = 255;

/// Splits at commas and spaces, except inside brackets.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_separator = move |c: char| {
        is_inside = c == '[' || is_inside && c != ']';
        !is_inside && (c == ',' || c.is_whitespace())
    };
    list.split(is_separator).filter(|entry| !entry.is_empty())
}

fn is_ipv6(text: &str) -> bool {
    text.split('%')
        .next()
        .is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

/// The parts of `[user@]host[:slots]`. An IPv6 address needs brackets to have slots.
pub fn split_entry(entry: &str) -> Result<(Option<&str>, &str, Option<usize>), String> {
    let (user, rest) = entry
        .rsplit_once('@')
        .map_or((None, entry), |(user, rest)| (Some(user), rest));
    let (host, slots) = match rest.rsplit_once(':') {
        Some((host, slots)) if !is_ipv6(rest) && !slots.ends_with(']') => {
            (host, Some(count(slots)?))
        }
        _ => (rest, None),
    };
    let address = host
        .strip_prefix('[')
        .and_then(|it| it.strip_suffix(']'))
        .filter(|it| is_ipv6(it));
    Ok((user, address.unwrap_or(host), slots))
}

pub fn count(text: &str) -> Result<usize, String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!(
            "{text:?} is not a count\n  Write a whole number, such as 4."
        ));
    }
    text.parse().map_err(|_| too_many())
}

/// Passes only what neither ssh nor a shell could take for anything but a name.
pub fn check(name: &str) -> Result<(), String> {
    let is_plain = |c: char| {
        c.is_ascii_alphanumeric() || "._-".contains(c) || ":%".contains(c) && is_ipv6(name)
    };
    if name.is_empty()
        || name.len() > MAX_NAME_BYTES
        || name.starts_with('-')
        || !name.chars().all(is_plain)
    {
        let shown: String = name.chars().take(60).collect();
        return Err(format!(
            "{shown:?} is not a name\n  Use up to {MAX_NAME_BYTES} letters, digits, dots, hyphens and underscores, and no hyphen first."
        ));
    }
    Ok(())
}

/// The names that `pattern` stands for. More than `limit` are refused before any is made.
pub fn expand(pattern: &str, limit: usize) -> Result<Vec<String>, String> {
    let mut pieces = pattern.split('[');
    let prefix = pieces.next().unwrap_or_default();
    let mut groups = Vec::new();
    let (mut total, mut longest) = (1usize, prefix.to_owned());
    for piece in pieces {
        let (inside, suffix) = piece.split_once(']').ok_or("a bracket is not closed")?;
        let ranges = inside
            .split(',')
            .map(range)
            .collect::<Result<Vec<_>, _>>()?;
        total = total.saturating_mul(ranges.iter().fold(0, |sum: usize, (first, last, _)| {
            sum.saturating_add(last - first).saturating_add(1)
        }));
        let width = ranges
            .iter()
            .map(|(_, last, width)| last.to_string().len().max(*width))
            .max();
        longest += &("0".repeat(width.unwrap_or(0)) + suffix);
        groups.push((ranges, suffix));
    }
    if total > limit {
        return Err(too_many());
    }
    check(&longest)?;
    if longest.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!(
            "{pattern:?} is a number, not a name\n  Write a host's slots as name:4."
        ));
    }
    Ok(groups
        .iter()
        .fold(vec![prefix.to_owned()], |names, (ranges, suffix)| {
            let numbers = || {
                ranges.iter().flat_map(|&(first, last, width)| {
                    (first..=last).map(move |number| (number, width))
                })
            };
            names
                .iter()
                .flat_map(|name| {
                    numbers().map(move |(number, width)| format!("{name}{number:0width$}{suffix}"))
                })
                .collect()
        }))
}

/// The first and the last number, and how many digits they are padded to.
fn range(text: &str) -> Result<(usize, usize, usize), String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (count(first.trim())?, count(last.trim())?) {
        (low, high) if low <= high => Ok((low, high, first.trim().len())),
        _ => Err(format!("the range {text} runs backwards")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::hosts::HostList;

    fn parsed(list: &str) -> Result<String, String> {
        HostList::from_option(&[list.into()]).map(|list| list.spelled())
    }

    #[test]
    fn ranges_keep_their_padding_and_addresses_their_colons() {
        assert_eq!(
            parsed("x,y[001,003-004],b04-[09-10]:2").unwrap(),
            "x y001 y003 y004 b04-09 b04-09 b04-10 b04-10"
        );
        assert_eq!(
            parsed("r[1-2]n[9-10].ib").unwrap(),
            "r1n9.ib r1n10.ib r2n9.ib r2n10.ib"
        );
        assert_eq!(
            parsed("fd00::2,[fd00::3]:2,al@[::1],10.0.0.[1-2]").unwrap(),
            "fd00::2 fd00::3 fd00::3 ::1 10.0.0.1 10.0.0.2"
        );
    }

    #[test]
    fn nonsense_and_excess_are_refused() {
        for list in [
            "",
            "-oProxyCommand=x",
            "-l@a",
            "a:x",
            "a:-1",
            "a[2-1]",
            "a[1",
            "a]",
            "a;b",
            "$(a)",
            "a,4",
            "a:0",
        ] {
            assert!(parsed(list).is_err(), "{list}");
        }
        for list in [
            "a[0-1000000]",
            "a[1-9999][1-9999][1-9999][1-9999][1-9999]",
            "a:600000,b:600000",
            "a:99999999999999999999",
        ] {
            assert!(
                parsed(list).unwrap_err().contains("limit of 1000000 ranks"),
                "{list}"
            );
        }
    }

    proptest! {
        #[test]
        fn any_list_gives_safe_names_or_an_error(list in r"[a-b0-9\[\]:,@% -]{0,14}|\PC{0,20}") {
            for host in HostList::from_option(&[list]).map(|list| list.hosts).unwrap_or_default() {
                prop_assert!(super::check(&host.name).is_ok());
            }
        }
    }
}
