//! Words for amounts and for sets of ranks, so that a message about 1,000 ranks still fits on a screen.

use std::collections::HashMap;
use std::hash::Hash;

/// Runs of numbers that a list shows before it gives only a count.
const MAX_RUNS: usize = 6;

/// "64 KiB", "4.2 MiB".
pub fn bytes(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10).min(4);
    let amount = format!("{:.1}", count as f64 / (1u64 << (10 * power)) as f64);
    format!(
        "{} {}",
        amount.trim_end_matches(".0"),
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}

/// "1 rank", "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "0-3,8", from numbers in rising order.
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
    let distinct: Vec<&str> = group(names.into_iter().map(|name| (name, ())))
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    match distinct.len() {
        ..=4 => distinct.join(", "),
        count => format!("{} and {} more", distinct[..3].join(", "), count - 3),
    }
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
            .map(|(cell, &width)| format!("  {cell:width$}"));
        cells.collect::<String>().trim_end().to_owned()
    });
    let rest = (rows.len() > max_rows)
        .then(|| format!("  ... and {}", counted(rows.len() - max_rows, "more line")));
    lines.chain(rest).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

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
