//! The two halves of `--report`. Alike ranks share a row, so a thousand fit on a screen.

use std::cmp::Reverse;
use std::time::Duration;

use rmpi_control::message::{FileUse, RdmaSummary, Summary, Volume};
use rmpi_control::text;

use super::Rank;

const MAX_ROWS: usize = 16;
/// Up to this many ranks, each has a row.
const FEW_RANKS: usize = 12;

/// The rows of the calls that waited longest, and of the busiest pairs.
const TOP_ROWS: usize = 5;

/// The interface on which the ring has reached a host.
pub struct RingInterface<'a> {
    pub interface: String,
    pub host: &'a str,
}

/// What the ranks in one row of the placement have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RowKey<'a> {
    /// Set if each rank gets its own row.
    rank: Option<usize>,
    /// Set if each node gets its own rows.
    node: Option<usize>,
    cpu_count: usize,
    routes: Option<&'a str>,
}

fn heading(titles: &[&str]) -> Vec<String> {
    titles.iter().map(ToString::to_string).collect()
}

/// "0-3,8", from numbers in any order and with repeats.
fn sorted_runs(numbers: impl Iterator<Item = usize>) -> String {
    let mut numbers: Vec<usize> = numbers.collect();
    numbers.sort_unstable();
    numbers.dedup();
    text::runs(&numbers)
}

/// Where the ranks run and what connects them.
pub fn placement<'a>(
    ranks: &[Rank],
    host_of: &dyn Fn(usize) -> &'a str,
    ring: &[RingInterface],
) -> String {
    let nodes = text::distinct(ranks.iter().map(|rank| rank.node)).count();
    let keyed_ranks = ranks.iter().enumerate().map(|(index, rank)| {
        let key = RowKey {
            rank: (ranks.len() <= FEW_RANKS).then_some(index),
            node: (nodes <= MAX_ROWS).then_some(rank.node),
            cpu_count: rank.cpus.len(),
            routes: rank.routes.as_deref(),
        };
        (key, index)
    });
    let mut rows = vec![heading(&["ranks", "host", "pid", "cores", "data"])];
    for (key, members) in text::group(keyed_ranks) {
        let cpus = sorted_runs(members.iter().flat_map(|&rank| ranks[rank].cpus.clone()));
        let cores = match key.cpu_count {
            0 => "unbound".into(),
            _ if members.len() == 1 => cpus,
            count => format!("{count} each of {cpus}"),
        };
        rows.push(vec![
            text::runs(&members),
            text::names(members.iter().map(|&rank| host_of(rank))),
            sorted_runs(members.iter().map(|&rank| ranks[rank].pid as usize)),
            cores,
            key.routes.unwrap_or("-").into(),
        ]);
    }
    let control = if nodes == 1 {
        "within one node".into()
    } else {
        let networks: Vec<String> = text::group(ring.iter().map(|it| (&it.interface, it.host)))
            .into_iter()
            .map(|(interface, hosts)| format!("{interface} on {}", text::names(hosts)))
            .collect();
        format!("TCP ring over {}", networks.join("; "))
    };
    format!(
        "report: {} on {}\n{}\n  control: {control}",
        text::counted(ranks.len(), "rank"),
        text::counted(nodes, "node"),
        text::table(&rows, MAX_ROWS + 1)
    )
}

/// What the ranks that finalized have sent, and how long they waited.
pub fn totals(ranks: &[Rank]) -> Option<String> {
    let summaries: Vec<&Summary> = ranks
        .iter()
        .filter_map(|rank| rank.summary.as_ref())
        .collect();
    if summaries.is_empty() {
        return None;
    }
    Some(format!(
        "report: traffic\n{}{}{}{}{}\n  time spent waiting, least first (a straggler waits least):\n{}{}{}",
        traffic(&summaries),
        rdma(ranks),
        one_sided(&summaries),
        files(&summaries),
        translation(ranks),
        waiting_times(ranks),
        longest_waits(ranks),
        busiest_pairs(ranks),
    ))
}

/// A row for each name, with the sum of its volumes.
fn volumes(titles: &[&str], named: impl Iterator<Item = (String, Volume)>) -> String {
    let mut rows = vec![heading(titles)];
    for (name, volumes) in text::group(named) {
        let count: u64 = volumes.iter().map(|volume| volume.messages).sum();
        let bytes: u64 = volumes.iter().map(|volume| volume.bytes).sum();
        rows.push(vec![name, count.to_string(), text::bytes(bytes)]);
    }
    text::table(&rows, MAX_ROWS)
}

fn one_sided(summaries: &[&Summary]) -> String {
    let mut paths = summaries
        .iter()
        .flat_map(|it| it.one_sided.clone())
        .peekable();
    match paths.peek() {
        Some(_) => format!(
            "\n{}",
            volumes(&["path to a window", "operations", "bytes"], paths)
        ),
        None => String::new(),
    }
}

fn translation(ranks: &[Rank]) -> String {
    let is_translated = |&index: &usize| {
        ranks[index]
            .summary
            .as_ref()
            .is_some_and(|it| it.is_translated)
    };
    match &(0..ranks.len()).filter(is_translated).collect::<Vec<_>>()[..] {
        [] => String::new(),
        those => format!(
            "\n  built for MPICH, and run through rmpi's libmpi.so.12: {}",
            text::ranks(those)
        ),
    }
}

fn files(summaries: &[&Summary]) -> String {
    let uses = summaries.iter().flat_map(|it| it.files.clone());
    let rows = text::group(uses).into_iter().map(|(path, uses)| {
        let sum = |count: fn(&FileUse) -> u64| {
            text::bytes(uses.iter().map(count).fold(0, u64::saturating_add))
        };
        let longest_ns = uses.iter().map(|it| it.disk_ns).fold(0, u64::max);
        let cells = vec![
            format!("{:.1?}", Duration::from_nanos(longest_ns)),
            format!("{} read", sum(|it| it.read_bytes)),
            format!("{} written", sum(|it| it.written_bytes)),
            path,
        ];
        (longest_ns, cells)
    });
    top(
        "files, by the longest time that a rank waited for the disk",
        rows.collect(),
    )
}

fn traffic(summaries: &[&Summary]) -> String {
    let mut sent = summaries.iter().flat_map(|summary| summary.sent.clone());
    let mut report = volumes(&["transport", "messages", "bytes"], sent.clone());
    if sent.any(|(transport, _)| transport == "rc") {
        let per_rank = summaries.iter().map(|summary| summary.connections);
        // Both ends count each connection.
        let connections = per_rank.clone().sum::<u64>().div_ceil(2);
        let most = per_rank.max().unwrap_or(0);
        let resends: u64 = summaries.iter().map(|summary| summary.resends).sum();
        report += &format!(
            "\n  ud and rc are RDMA. RC connections: {connections} (at most {most} on a rank); datagrams resent: {resends}"
        );
    }
    report
}

/// How long messages went over verbs, on lines of their own.
fn rdma(ranks: &[Rank]) -> String {
    let summaries = || {
        (0..)
            .zip(ranks)
            .filter_map(|(index, rank)| Some((index, rank.summary.as_ref()?.rdma.as_ref()?)))
    };
    if summaries().next().is_none() {
        return String::new();
    }
    let sum = |count: fn(&RdmaSummary) -> u64| summaries().map(|(_, it)| count(it)).sum::<u64>();
    let mut lines = vec![
        format!(
            "moved with no copy: {}; stalls for a busy receiver: {}; connections given back: {}",
            text::bytes(sum(|it| it.zero_copy_bytes)),
            sum(|it| it.stalls),
            sum(|it| it.evictions),
        ),
        format!(
            "registration cache hits: {}; misses: {}; invalidations: {}",
            sum(|it| it.cache_hits),
            sum(|it| it.cache_misses),
            sum(|it| it.cache_invalidations),
        ),
        format!(
            "registrations: {}; failed: {}",
            sum(|it| it.registrations),
            sum(|it| it.failed_registrations)
        ),
    ];
    let reasons = summaries().filter_map(|(rank, it)| Some((it.cache_off.as_ref()?, rank)));
    for (reason, members) in text::group(reasons) {
        lines.push(format!(
            "the cache is off on {}: {reason}",
            text::ranks(&members)
        ));
    }
    let refused = summaries().filter(|(_, it)| it.failed_registrations > 0);
    if let Some(limit) = refused.filter_map(|(_, it)| it.lock_limit).min() {
        lines.push(format!(
            "what could not be registered was copied. Raise `ulimit -l`, which is {}.",
            text::bytes(limit)
        ));
    }
    format!("\n  {}", lines.join("\n  "))
}

/// The ranks by the percentage of their time that they waited. Many ranks are grouped in bands of 10%.
fn waiting_times(ranks: &[Rank]) -> String {
    let band_width = if ranks.len() <= FEW_RANKS { 1 } else { 10 };
    let banded_ranks = ranks.iter().enumerate().filter_map(|(index, rank)| {
        let summary = rank.summary.as_ref()?;
        let one_percent_ns = summary.elapsed_ns.div_ceil(100).max(1);
        let percent = (summary.waited_ns / one_percent_ns).min(99);
        Some((percent / band_width * band_width, index))
    });
    let mut bands = text::group(banded_ranks);
    bands.sort();
    let mut rows = Vec::new();
    for (low, members) in bands {
        let band = match band_width {
            1 => format!("{low}%"),
            _ => format!("{low}-{}%", low + band_width),
        };
        rows.push(vec![band, text::ranks(&members)]);
    }
    text::table(&rows, MAX_ROWS)
}

/// The `rows` with the largest keys under a `title`, on lines of their own, or nothing if there are none.
fn top(title: &str, mut rows: Vec<(u64, Vec<String>)>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    rows.sort_by_key(|&(key, _)| Reverse(key));
    let rows: Vec<_> = rows
        .into_iter()
        .take(TOP_ROWS)
        .map(|(_, cells)| cells)
        .collect();
    format!("\n  {title}:\n{}", text::table(&rows, TOP_ROWS))
}

fn longest_waits(ranks: &[Rank]) -> String {
    let waits = ranks.iter().enumerate().flat_map(|(index, rank)| {
        let sites = rank.summary.iter().flat_map(|it| &it.sites);
        sites.map(move |wait| ((&wait.call, &wait.site), (index, wait.waited_ns)))
    });
    let rows = text::group(waits).into_iter().map(|((call, site), waits)| {
        let (members, times): (Vec<usize>, Vec<u64>) = waits.into_iter().unzip();
        let total_ns = times.into_iter().fold(0, u64::saturating_add);
        let time = format!("{:.1?}", Duration::from_nanos(total_ns));
        (
            total_ns,
            vec![time, call.clone(), site.clone(), text::ranks(&members)],
        )
    });
    top(
        "calls that waited longest, summed over their ranks",
        rows.collect(),
    )
}

fn busiest_pairs(ranks: &[Rank]) -> String {
    let pairs = ranks.iter().enumerate().flat_map(|(from, rank)| {
        let peers = rank
            .summary
            .iter()
            .flat_map(|it| &it.peers)
            .filter(move |&&(to, _)| to != from);
        peers
            .take(TOP_ROWS)
            .map(move |&(to, bytes)| (bytes, from, to))
    });
    let row = |(bytes, from, to)| {
        (
            bytes,
            vec![text::bytes(bytes), format!("from rank {from} to rank {to}")],
        )
    };
    top("pairs with the most traffic", pairs.map(row).collect())
}
