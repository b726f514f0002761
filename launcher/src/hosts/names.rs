//! Host names, with ranges in brackets as Slurm writes them: `y[001,003-005]`, `rack[1-2]-n[08-10]`.

use std::net::Ipv6Addr;

use super::too_many;

const MAX_NAME_BYTES: usize = 255;

/// Splits at commas and spaces, except inside brackets.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_separator = move |c: char| {
        match c {
            '[' => is_inside = true,
            ']' => is_inside = false,
            _ => {}
        }
        !is_inside && (c == ',' || c.is_whitespace())
    };
    list.split(is_separator).filter(|entry| !entry.is_empty())
}

/// Whether `text` is an IPv6 address, perhaps with a zone such as `%eth0`.
fn is_ipv6(text: &str) -> bool {
    text.split('%')
        .next()
        .is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

/// The parts of `[user@]host[:slots]`.
pub struct Entry<'a> {
    pub user: Option<&'a str>,
    /// The host, which may have ranges.
    pub pattern: &'a str,
    pub slots: Option<usize>,
}

/// An IPv6 address needs brackets to have slots: `[fd00::3]:2`.
pub fn split_entry(text: &str) -> Result<Entry<'_>, String> {
    let (user, rest) = match text.rsplit_once('@') {
        Some((user, rest)) => (Some(user), rest),
        None => (None, text),
    };
    let (host, slots) = match rest.rsplit_once(':') {
        Some((host, slots)) if !is_ipv6(rest) && !slots.ends_with(']') => {
            (host, Some(count(slots)?))
        }
        _ => (rest, None),
    };
    let unbracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let pattern = unbracketed.filter(|it| is_ipv6(it)).unwrap_or(host);
    Ok(Entry {
        user,
        pattern,
        slots,
    })
}

/// A whole number with no sign.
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
        c.is_ascii_alphanumeric() || "._-".contains(c) || (":%".contains(c) && is_ipv6(name))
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
    let mut parts = pattern.split('[');
    let prefix = parts.next().unwrap_or_default();
    let brackets: Vec<Bracket> = parts.map(Bracket::parse).collect::<Result<_, _>>()?;
    let total = brackets
        .iter()
        .map(Bracket::count)
        .fold(1, usize::saturating_mul);
    if total > limit {
        return Err(too_many());
    }
    // The longest name, with zeros for its numbers, stands in for all: it has their characters and bounds their length.
    let mut longest = prefix.to_owned();
    for bracket in &brackets {
        longest += &"0".repeat(bracket.max_digits());
        longest += bracket.suffix;
    }
    check(&longest)?;
    if longest.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!(
            "{pattern:?} is a number, not a name\n  Write a host's slots as name:4."
        ));
    }
    let mut names = vec![prefix.to_owned()];
    for bracket in &brackets {
        names = names
            .iter()
            .flat_map(|start| bracket.extend(start))
            .collect();
    }
    // Only in an IPv6 address do the digits' values matter: `::1.2.3.200` is one, and `::1.2.3.299` is not.
    if longest.contains(':') {
        names.iter().try_for_each(|name| check(name))?;
    }
    Ok(names)
}

/// The ranges in one pair of brackets, and the text from there to the next pair.
struct Bracket<'a> {
    ranges: Vec<Range>,
    suffix: &'a str,
}

impl<'a> Bracket<'a> {
    /// `text` starts after the opening bracket.
    fn parse(text: &'a str) -> Result<Self, String> {
        let (inside, suffix) = text.split_once(']').ok_or("a bracket is not closed")?;
        let ranges = inside
            .split(',')
            .map(Range::parse)
            .collect::<Result<_, _>>()?;
        Ok(Self { ranges, suffix })
    }

    fn count(&self) -> usize {
        let counts = self
            .ranges
            .iter()
            .map(|range| (range.last - range.first).saturating_add(1));
        counts.fold(0, usize::saturating_add)
    }

    fn max_digits(&self) -> usize {
        let digits = |range: &Range| range.last.to_string().len().max(range.width);
        self.ranges.iter().map(digits).max().unwrap_or(0)
    }

    /// `start` followed by each number in turn, and the suffix.
    fn extend(&self, start: &str) -> impl Iterator<Item = String> {
        let suffix = self.suffix;
        self.ranges
            .iter()
            .flat_map(move |&Range { first, last, width }| {
                (first..=last).map(move |number| format!("{start}{number:0width$}{suffix}"))
            })
    }
}

/// `7` or `003-005`.
struct Range {
    first: usize,
    last: usize,
    /// How many digits the numbers are padded to.
    width: usize,
}

impl Range {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = Self {
            first: count(first.trim())?,
            last: count(last.trim())?,
            width: first.trim().len(),
        };
        if range.first > range.last {
            return Err(format!("the range {text} runs backwards"));
        }
        Ok(range)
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
            "::1.2.3.2[00-99]",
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
