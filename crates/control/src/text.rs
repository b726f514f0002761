//! Short text for amounts and for sets of ranks, so that a message about 1,000 ranks still fits on a screen.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

/// Runs of numbers that a list shows before it gives only a count.
const MAX_RUNS: usize = 6;

/// "64 KiB", "4.2 MiB". It rounds to the nearest tenth, and a tie to the even one, with no floating-point arithmetic.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (count.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let unit_bytes = 1u128 << (10 * power);
    let scaled = 10 * u128::from(count);
    let mut tenths = scaled / unit_bytes;
    let twice_remainder = 2 * (scaled % unit_bytes);
    if twice_remainder > unit_bytes || (twice_remainder == unit_bytes && tenths % 2 == 1) {
        tenths += 1;
    }
    match tenths % 10 {
        0 => format!("{} {}", tenths / 10, UNITS[power]),
        digit => format!("{}.{digit} {}", tenths / 10, UNITS[power]),
    }
}

/// "1 rank", "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "0-3,8". The numbers keep their order.
pub fn runs(numbers: &[usize]) -> String {
    let runs: Vec<&[usize]> = numbers.chunk_by(|a, b| a + 1 == *b).collect();
    let shown = runs.iter().take(MAX_RUNS).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let rest = (runs.len() > MAX_RUNS).then(|| format!("... ({} in all)", numbers.len()));
    shown.chain(rest).collect::<Vec<_>>().join(",")
}

/// "rank 3", "ranks 0-3,8".
pub fn ranks(ranks: &[usize]) -> String {
    format!(
        "{} {}",
        if ranks.len() == 1 { "rank" } else { "ranks" },
        runs(ranks)
    )
}

/// "a, b, c and 61 more", without repeats.
pub fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names_of(&distinct(names).collect::<Vec<_>>(), |name| name)
}

/// The same for distinct `items` whose names are costly to find. It asks for no more than it shows.
pub fn names_of<'a, T>(items: &[T], name_of: impl Fn(&T) -> &'a str) -> String {
    let list = |items: &[T]| items.iter().map(&name_of).collect::<Vec<_>>().join(", ");
    match items.len() {
        ..=4 => list(items),
        count => format!("{} and {} more", list(&items[..3]), count - 3),
    }
}

/// The items without repeats, in order of first appearance.
pub fn distinct<T: Hash + Eq + Copy>(
    items: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = T> {
    let mut seen = HashSet::new();
    items.into_iter().filter(move |item| seen.insert(*item))
}

/// Gathers the values of equal keys, in order of first appearance.
pub fn group<K: Hash + Eq + Clone, V>(items: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut positions = HashMap::new();
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in items {
        let position = *positions.entry(key.clone()).or_insert(groups.len());
        if position == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[position].1.push(value);
    }
    groups
}

/// Indented lines with their columns aligned. Rows past `max_rows` are only counted.
pub fn table(rows: &[Vec<String>], max_rows: usize) -> String {
    let shown = &rows[..rows.len().min(max_rows)];
    let width = |column: usize| {
        shown
            .iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let lines = shown.iter().map(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            // Padded here, since a format's own width panics above 65,535.
            .map(|(cell, width)| format!("  {cell}{}", " ".repeat(width - cell.chars().count())));
        cells.collect::<String>().trim_end().to_owned()
    });
    let rest = (rows.len() > max_rows)
        .then(|| format!("  ... and {}", counted(rows.len() - max_rows, "more line")));
    lines.chain(rest).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use proptest::prelude::*;

    use super::*;
    use crate::raises_floating_point_flag;

    /// The same amount as `f64` prints it, which is exact below 2^53.
    fn bytes_by_floats(count: u64) -> String {
        let power = (count.max(1).ilog2() / 10).min(4);
        let amount = format!("{:.1}", count as f64 / (1u64 << (10 * power)) as f64);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
        format!("{} {unit}", amount.trim_end_matches(".0"))
    }

    proptest! {
        #[test]
        fn amounts_round_as_floats_do(mantissa in 0..1u64 << 13, shift in 0..40, low in 0..2u64) {
            let count = (mantissa << shift) + low;
            prop_assert_eq!(bytes(count), bytes_by_floats(count));
        }
    }

    #[test]
    fn ties_round_to_even_and_no_amount_raises_a_flag() {
        assert_eq!([1280, 1792].map(bytes), ["1.2 KiB", "1.8 KiB"]);
        assert_eq!(bytes(u64::MAX), "16777216 TiB");
        assert!(!raises_floating_point_flag(|| bytes(black_box(u64::MAX))));
        assert!(raises_floating_point_flag(|| bytes_by_floats(black_box(
            u64::MAX
        ))));
    }

    #[test]
    fn a_cell_may_be_very_wide() {
        let rows = [
            vec!["x".repeat(70_000), "a".into()],
            vec!["".into(), "b".into()],
        ];
        let lengths: Vec<usize> = table(&rows, 2).lines().map(str::len).collect();
        assert_eq!(lengths, [70_005; 2]);
    }

    #[test]
    fn amounts_and_sets_are_short() {
        assert_eq!(
            [0, 1023, 65536, 4404019].map(bytes),
            ["0 B", "1023 B", "64 KiB", "4.2 MiB"]
        );
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 3, 8]), "ranks 0-3,8");
        assert_eq!(
            runs(&(0..1000).step_by(2).collect::<Vec<_>>()),
            "0,2,4,6,8,10,... (500 in all)"
        );
        assert_eq!(names(["a", "a", "b", "c", "d", "e"]), "a, b, c and 2 more");
    }
}
