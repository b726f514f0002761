//! Measures pairs of nodes, and singles out the slow nodes and links.

use std::io::{Write, stdout};

use rmpi::{Comm, Error, Result};
use serde::{Deserialize, Serialize};

use crate::Args;
use crate::kernels::{self, Benchmark};
use crate::table::{Format, print_row};

/// Each node meets at most this many others, so that a large cluster takes no longer.
const MAX_ROUNDS: usize = 7;
/// Long enough for RDMA, and a window of them is short enough for a slow link.
const MESSAGE_BYTES: usize = 512 << 10;
/// A link is slow if it is this many times worse than the norm.
const SLOW: f64 = 1.5;

#[derive(Serialize, Deserialize, Clone, Default)]
struct Link {
    from: String,
    to: String,
    transport: String,
    latency_us: f64,
    gbit_per_s: f64,
    rated_gbit_per_s: Option<f64>,
    is_slow: bool,
}

const COLUMNS: [&str; 7] = [
    "from",
    "to",
    "transport",
    "latency_us",
    "gbit_per_s",
    "rated_gbit_per_s",
    "is_slow",
];

pub fn run(world: &Comm, args: &Args, format: Format) -> Result<()> {
    let is_leader = world.split_by_node()?.rank() == 0;
    let leaders = world.split(is_leader.into(), 0)?;
    if !is_leader {
        return Ok(());
    }
    if leaders.size() < 2 {
        return Err(Error::other(
            "links needs ranks on two nodes or more\n  Start it with `rmpirun -H a,b rmpi-bench links`.",
        ));
    }
    let mut mine = Vec::new();
    for round in 0..leaders.size().next_multiple_of(2).min(MAX_ROUNDS + 1) - 1 {
        let partner = partner(leaders.rank(), round, leaders.size());
        let pair = leaders.split(leaders.rank().min(partner) as u32, 0)?;
        if pair.size() == 2 {
            let link = measure(&pair, args)?;
            mine.extend((pair.rank() == 0).then_some(link));
        }
    }
    let Some(links) = leaders.gather_value(0, &mine)? else {
        return Ok(());
    };
    let mut links = links.concat();
    let slow_nodes = judge(&mut links);
    match format {
        Format::Text => writeln!(
            stdout(),
            "# links\n{:<16} {:<16} {:>11} {:>8} {:>11}  over",
            "from",
            "to",
            "latency µs",
            "Gb/s",
            "rated Gb/s"
        )?,
        Format::Csv => writeln!(stdout(), "{}", COLUMNS.join(","))?,
        Format::Json => {}
    }
    for link in &links {
        let Link {
            from,
            to,
            transport,
            latency_us,
            gbit_per_s,
            ..
        } = link;
        let rated = link
            .rated_gbit_per_s
            .map_or("-".into(), |rate| rate.to_string());
        let mark = if link.is_slow { "  SLOW" } else { "" };
        print_row(
            format,
            &format!(
                "{from:<16} {to:<16} {latency_us:>11.2} {gbit_per_s:>8.2} {rated:>11}  {transport}{mark}"
            ),
            link,
            &COLUMNS,
        )?;
    }
    if format == Format::Text {
        let slow_links = links.iter().filter(|it| {
            it.is_slow && !slow_nodes.contains(&it.from) && !slow_nodes.contains(&it.to)
        });
        let or_none = |names: Vec<String>| {
            if names.is_empty() {
                "none".into()
            } else {
                names.join(", ")
            }
        };
        let slow_links = or_none(
            slow_links
                .map(|link| format!("{} to {}", link.from, link.to))
                .collect(),
        );
        writeln!(
            stdout(),
            "slow nodes: {}\nother slow links: {slow_links}",
            or_none(slow_nodes)
        )?;
    }
    Ok(())
}

/// A round-robin tournament. With an odd number of nodes, the one that sits out gets one that does not exist.
fn partner(node: usize, round: usize, nodes: usize) -> usize {
    let last = nodes.next_multiple_of(2) - 1;
    match (2 * round + last - node) % last {
        _ if node == last => round,
        other if other == node => last,
        other => other,
    }
}

fn measure(pair: &Comm, args: &Args) -> Result<Link> {
    let here = pair.route(0)?;
    let there = pair.route(1)?;
    Ok(Link {
        gbit_per_s: kernels::measure(pair, Benchmark::Bandwidth, MESSAGE_BYTES, args)?.mb_per_s
            * 8e-3,
        latency_us: kernels::measure(pair, Benchmark::Pingpong, 8, args)?.median_us,
        from: here.host,
        to: there.host,
        transport: format!(
            "{} on {}",
            there.transport,
            there.device.unwrap_or_default()
        ),
        rated_gbit_per_s: there.gbit_per_s,
        is_slow: false,
    })
}

/// Marks the slow links, and returns the nodes all of whose links are slow.
fn judge(links: &mut [Link]) -> Vec<String> {
    // The better quartile is the norm, since one slow node among few spoils half of the links.
    let norm = |cost: fn(&Link) -> f64| {
        let mut costs: Vec<f64> = links.iter().map(cost).collect();
        costs.sort_by(f64::total_cmp);
        costs[costs.len() / 4]
    };
    let latency = norm(|link| link.latency_us);
    let slowness = norm(|link| 1.0 / link.gbit_per_s);
    links.iter_mut().for_each(|link| {
        link.is_slow = link.latency_us > SLOW * latency || 1.0 / link.gbit_per_s > SLOW * slowness
    });
    let mut is_slow = std::collections::BTreeMap::new();
    for link in links.iter() {
        [&link.from, &link.to]
            .into_iter()
            .for_each(|node| *is_slow.entry(node).or_insert(true) &= link.is_slow);
    }
    is_slow
        .into_iter()
        .filter(|(_, is_slow)| *is_slow)
        .map(|(node, _)| node.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_meets_every_other_once() {
        for nodes in 2..=9usize {
            for node in 0..nodes {
                let rounds = 0..nodes.next_multiple_of(2) - 1;
                assert!(rounds.clone().all(|round| partner(
                    partner(node, round, nodes),
                    round,
                    nodes
                ) == node));
                let mut met: Vec<_> = rounds
                    .map(|round| partner(node, round, nodes))
                    .filter(|&other| other < nodes)
                    .collect();
                met.sort();
                assert_eq!(
                    met,
                    (0..nodes)
                        .filter(|&other| other != node)
                        .collect::<Vec<_>>()
                );
            }
        }
    }

    #[test]
    fn a_slow_node_is_told_from_a_slow_link() {
        let link = |(from, to): (u8, u8)| Link {
            from: from.to_string(),
            to: to.to_string(),
            latency_us: if (from, to) == (0, 1) { 3.0 } else { 1.1 },
            gbit_per_s: if to == 4 { 25.0 } else { 97.0 },
            ..Link::default()
        };
        let mut links: Vec<_> = (0..5)
            .flat_map(|from| (from + 1..5).map(move |to| (from, to)))
            .map(link)
            .collect();
        assert_eq!(judge(&mut links), ["4"]);
        assert_eq!(links.iter().filter(|link| link.is_slow).count(), 5);
    }
}
