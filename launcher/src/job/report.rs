//! The two halves of `--report`. Alike ranks share a row, so a thousand fit on a screen.

use rmpi_control::message::Volume;
use rmpi_control::text;

use super::Rank;

const MAX_ROWS: usize = 16;
/// Up to this many ranks, each has a row.
const FEW_RANKS: usize = 12;

/// Where the ranks run and what connects them. `control` has the ring's interface on each host.
pub fn placement<'a>(
    ranks: &[Rank],
    host_of: &dyn Fn(usize) -> &'a str,
    control: &[(String, &str)],
) -> String {
    let nodes = text::group(
        ranks
            .iter()
            .enumerate()
            .map(|(index, rank)| (rank.node, index)),
    )
    .len();
    let key = |(index, rank): (usize, &Rank)| {
        let own = (ranks.len() <= FEW_RANKS).then_some(index);
        (
            (
                own,
                (nodes <= MAX_ROWS).then_some(rank.node),
                rank.cpus.len(),
                rank.routes.clone(),
            ),
            index,
        )
    };
    let row = |((_, _, cores, routes), members): ((_, _, usize, Option<String>), Vec<usize>)| {
        let sorted = |mut numbers: Vec<usize>| {
            numbers.sort_unstable();
            numbers.dedup();
            text::runs(&numbers)
        };
        let cpus = sorted(
            members
                .iter()
                .flat_map(|&rank| ranks[rank].cpus.clone())
                .collect(),
        );
        vec![
            text::runs(&members),
            text::names(members.iter().map(|&rank| host_of(rank))),
            sorted(
                members
                    .iter()
                    .map(|&rank| ranks[rank].pid as usize)
                    .collect(),
            ),
            match (cores, members.len()) {
                (0, _) => "unbound".into(),
                (_, 1) => cpus,
                _ => format!("{cores} each of {cpus}"),
            },
            routes.unwrap_or("-".into()),
        ]
    };
    let heading = ["ranks", "host", "pid", "cores", "data"]
        .map(String::from)
        .to_vec();
    let rows: Vec<_> = [heading]
        .into_iter()
        .chain(
            text::group(ranks.iter().enumerate().map(key))
                .into_iter()
                .map(row),
        )
        .collect();
    let networks = text::group(control.iter().cloned())
        .into_iter()
        .map(|(interface, hosts)| format!("{interface} on {}", text::names(hosts)));
    let control = if nodes == 1 {
        "within one node".into()
    } else {
        format!("TCP ring over {}", networks.collect::<Vec<_>>().join("; "))
    };
    let (size, nodes) = (
        text::counted(ranks.len(), "rank"),
        text::counted(nodes, "node"),
    );
    format!(
        "report: {size} on {nodes}\n{}\n  control: {control}",
        text::table(&rows, MAX_ROWS + 1)
    )
}

/// What the ranks that finalized have sent, and how long they waited.
pub fn totals(ranks: &[Rank]) -> Option<String> {
    let summaries = || {
        ranks
            .iter()
            .enumerate()
            .filter_map(|(index, rank)| Some((index, rank.summary.as_ref()?)))
    };
    summaries().next()?;
    let row = |(transport, volumes): (&String, Vec<&Volume>)| {
        let sum =
            |field: fn(&Volume) -> u64| volumes.iter().map(|volume| field(volume)).sum::<u64>();
        vec![
            transport.clone(),
            sum(|it| it.messages).to_string(),
            text::bytes(sum(|it| it.bytes)),
        ]
    };
    let sent = text::group(
        summaries()
            .flat_map(|(_, summary)| &summary.sent)
            .map(|(transport, volume)| (transport, volume)),
    );
    let uses_verbs = sent.iter().any(|(transport, _)| *transport == "rc");
    let rows: Vec<_> = [["transport", "messages", "bytes"]
        .map(String::from)
        .to_vec()]
    .into_iter()
    .chain(sent.into_iter().map(row))
    .collect();
    let mut words = format!("report: traffic\n{}", text::table(&rows, MAX_ROWS));
    if uses_verbs {
        let (ends, resends) = summaries().fold((0, 0), |sums, (_, it)| {
            (sums.0 + it.connections, sums.1 + it.resends)
        });
        let most = summaries()
            .map(|(_, summary)| summary.connections)
            .max()
            .unwrap_or(0);
        words += &format!(
            "\n  ud and rc are RDMA. RC connections: {} (at most {most} on a rank); datagrams resent: {resends}",
            ends.div_ceil(2)
        );
    }
    let step = if ranks.len() <= FEW_RANKS { 1 } else { 10 };
    let mut shares = text::group(summaries().map(|(index, it)| {
        (
            (it.waited_ns / it.elapsed_ns.div_ceil(100).max(1)).min(99) / step * step,
            index,
        )
    }));
    shares.sort();
    let band = |low: u64| {
        if step == 1 {
            format!("{low}%")
        } else {
            format!("{low}-{}%", low + step)
        }
    };
    let rows: Vec<_> = shares
        .into_iter()
        .map(|(share, members)| vec![band(share), text::ranks(&members)])
        .collect();
    Some(format!(
        "{words}\n  time spent waiting, least first (a straggler waits least):\n{}",
        text::table(&rows, MAX_ROWS)
    ))
}
