//! Tells the slow links from the others, and a faulty node from a faulty link.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::Link;

/// A link is slow if its speed is this many times below the norm.
const SPEED_FACTOR: f64 = 1.5;
/// Or if its latency is this many times above it. A few more switches on the way can double that.
const LATENCY_FACTOR: f64 = 3.0;
/// Both factors are this many times larger if other work has disturbed the link's figures.
const BUSY_FACTOR: f64 = 8.0;

/// What is wrong.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Fault {
    Unreachable,
    SendsSlowly,
    ReceivesSlowly,
    SlowBothWays,
    HighLatency,
}

/// A faulty node, or a faulty link.
#[derive(Serialize, Deserialize, Debug)]
pub struct Finding {
    /// The node, or the link's sender.
    pub node: String,
    /// The link's receiver.
    pub peer: Option<String>,
    /// What is wrong with it.
    pub fault: Fault,
    /// The same in words, with the figures.
    pub description: String,
}

impl Finding {
    /// "a", or "a to b".
    pub fn subject(&self) -> String {
        match &self.peer {
            Some(peer) => format!("{} to {peer}", self.node),
            None => self.node.clone(),
        }
    }
}

/// The figures of a healthy link.
struct Norm {
    latency_us: f64,
    gbit_per_s: f64,
}

impl Norm {
    /// The median, or among few nodes the better quartile, since two of them may then spoil most links.
    fn of<'a>(links: impl Iterator<Item = &'a Link> + Clone) -> Self {
        let typical = |cost: fn(&Link) -> Option<f64>| {
            let mut costs: Vec<f64> = links.clone().filter_map(cost).collect();
            costs.sort_by(f64::total_cmp);
            let index = costs.len() / if costs.len() <= 8 * 7 { 4 } else { 2 };
            costs.get(index).copied().unwrap_or(0.0)
        };
        Self {
            latency_us: typical(|link| link.latency_us),
            gbit_per_s: -typical(|link| link.gbit_per_s.map(|speed| -speed)),
        }
    }

    fn fault(&self, link: &Link) -> Option<Fault> {
        let slack = if link.was_busy { BUSY_FACTOR } else { 1.0 };
        if link.error.is_some() {
            Some(Fault::Unreachable)
        } else if link.gbit_per_s? * SPEED_FACTOR * slack < self.gbit_per_s {
            Some(Fault::SendsSlowly)
        } else {
            (link.latency_us? > slack * LATENCY_FACTOR * self.latency_us)
                .then_some(Fault::HighLatency)
        }
    }

    /// `links` all have the fault.
    fn describe(&self, fault: Fault, links: &[&Link]) -> String {
        let speed = links
            .iter()
            .filter_map(|it| it.gbit_per_s)
            .fold(0.0, f64::max);
        let speeds = format!(
            "{speed:.2} Gb/s at best, where others reach {:.2}",
            self.gbit_per_s
        );
        let latency = links
            .iter()
            .filter_map(|it| it.latency_us)
            .fold(f64::MAX, f64::min);
        match fault {
            Fault::Unreachable => format!(
                "no message gets through over {}: {}",
                links[0].transport,
                links[0].error.as_deref().unwrap_or_default()
            ),
            Fault::SendsSlowly => format!("sends slowly: {speeds}"),
            Fault::ReceivesSlowly => format!("receives slowly: {speeds}"),
            Fault::SlowBothWays => format!("sends and receives slowly: {speeds}"),
            Fault::HighLatency => format!(
                "has a latency of {latency:.1} µs, where others have {:.1}",
                self.latency_us
            ),
        }
    }
}

/// Sets [`Link::is_slow`].
pub fn mark(links: &mut [&mut Link]) {
    let norm = Norm::of(links.iter().map(|link| &**link));
    for link in links {
        link.is_slow = norm.fault(link).is_some();
    }
}

/// A node is faulty if all its links in one direction are, and they are several.
pub fn findings(nodes: &[String], links: &[Link]) -> Vec<Finding> {
    let norm = Norm::of(links.iter());
    let mut by_node = HashMap::<&str, [Vec<&Link>; 2]>::new();
    for link in links {
        by_node.entry(&link.from).or_default()[0].push(link);
        by_node.entry(&link.to).or_default()[1].push(link);
    }
    let mut findings = Vec::new();
    let mut explained = HashSet::new();
    for node in nodes {
        let [outgoing, incoming] = by_node.remove(node.as_str()).unwrap_or_default();
        // A dead link to a faulty peer must not hide that this node is slow too.
        let shared_fault = |links: &[&Link]| {
            let faults: Vec<Fault> = links
                .iter()
                .map(|it| norm.fault(it))
                .collect::<Option<_>>()?;
            let mildest = [Fault::HighLatency, Fault::SendsSlowly, Fault::Unreachable]
                .into_iter()
                .find(|it| faults.contains(it));
            mildest.filter(|_| links.len() > 1)
        };
        let (fault, faulty) = match (shared_fault(&outgoing), shared_fault(&incoming)) {
            (Some(Fault::SendsSlowly), Some(Fault::SendsSlowly)) => {
                (Fault::SlowBothWays, [outgoing, incoming].concat())
            }
            (Some(fault), Some(_)) => (fault, [outgoing, incoming].concat()),
            (Some(fault), None) => (fault, outgoing),
            (None, Some(Fault::SendsSlowly)) => (Fault::ReceivesSlowly, incoming),
            (None, Some(fault)) => (fault, incoming),
            (None, None) => continue,
        };
        explained.extend(faulty.iter().map(|link| (&link.from, &link.to)));
        findings.push(Finding {
            node: node.clone(),
            peer: None,
            fault,
            description: norm.describe(fault, &faulty),
        });
    }
    for link in links
        .iter()
        .filter(|it| !explained.contains(&(&it.from, &it.to)))
    {
        findings.extend(norm.fault(link).map(|fault| Finding {
            node: link.from.clone(),
            peer: Some(link.to.clone()),
            fault,
            description: norm.describe(fault, &[link]),
        }));
    }
    findings
}
