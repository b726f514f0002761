//! Tries the links between a job's nodes, and names the faulty ones. `rmpi-bench links` and `rmpirun --check` use it.
//!
//! The lowest rank of each node meets a few others, in rounds of pairs. A pair with a suspect link meets again, and its best
//! result counts. The messages go through a trial's transports, and the results through the launcher, so a dead link holds
//! up only its own round. Every rank gets all results, and so comes to the same plan and the same verdict.

mod meeting;
mod rounds;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rmpi::{Comm, Result};
use serde::{Deserialize, Serialize};

use crate::rounds::Pair;
pub use crate::verdict::{Fault, Finding};

/// How often a slow link is measured again, and a dead one. Other work on a node can only make a link seem worse.
const SLOW_RETRIES: usize = 4;
const DEAD_RETRIES: usize = 1;

/// One direction between two nodes.
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct Link {
    /// The node that sends.
    pub from: String,
    /// The node that receives.
    pub to: String,
    /// "verbs on mlx5_0:1", at the sender.
    pub transport: String,
    /// Half of the shortest round trip.
    pub latency_us: Option<f64>,
    /// The highest speed.
    pub gbit_per_s: Option<f64>,
    /// The rated speed of the sender's port.
    pub rated_gbit_per_s: Option<f64>,
    /// Whether it is far worse than the others, or dead.
    pub is_slow: bool,
    /// Whether other work took the CPU of one of its ends, each time that it was measured.
    pub was_busy: bool,
    /// Why it is dead.
    pub error: Option<String>,
}

/// The result.
#[derive(Serialize, Deserialize, Default)]
pub struct Survey {
    /// In the order of their ranks.
    pub nodes: Vec<String>,
    /// By sender and receiver, in that order too.
    pub links: Vec<Link>,
    /// The faulty nodes, and then the faulty links that those do not explain.
    pub findings: Vec<Finding>,
}

/// How thorough a survey is.
#[derive(Clone, Copy)]
pub enum Depth {
    /// It only finds dead links.
    Reach,
    /// It also measures each link for this long.
    Speed(Duration),
}

/// Surveys the nodes of `world`. All its ranks must call this, and each is told of every round through `progress`.
pub fn run(world: &Comm, depth: Depth, mut progress: impl FnMut(String)) -> Result<Survey> {
    let mut leaders = BTreeMap::new();
    for (rank, host) in world
        .exchange_value(&world.route(world.rank())?.host)?
        .into_iter()
        .enumerate()
    {
        leaders.entry(host).or_insert(rank);
    }
    let mut nodes: Vec<(usize, String)> = leaders
        .into_iter()
        .map(|(host, rank)| (rank, host))
        .collect();
    nodes.sort();
    let (ranks, names): (Vec<usize>, Vec<String>) = nodes.into_iter().unzip();
    let me = ranks.binary_search(&world.rank()).ok();

    let mut trial = None;
    let links = plan_and_measure(names.len(), depth, &mut progress, |pairs| {
        let comm = match &trial {
            Some(trial) => trial,
            None => trial.insert(world.start_trial()?),
        };
        let partner = |&(a, b): &Pair| {
            (me == Some(a))
                .then_some(b)
                .or((me == Some(b)).then_some(a))
        };
        let mut mine = None;
        if let (Some(me), Some(partner)) = (me, pairs.iter().find_map(partner)) {
            let route = world.route(ranks[partner])?;
            let link = Link {
                from: names[me].clone(),
                to: names[partner].clone(),
                transport: format!(
                    "{} on {}",
                    route.transport,
                    route.device.unwrap_or_default()
                ),
                rated_gbit_per_s: route.gbit_per_s,
                ..meeting::meet(&comm.0, ranks[partner], depth)?
            };
            mine = Some(((me, partner), link));
        }
        let links: Vec<(Pair, Link)> = world.exchange_value(&mine)?.into_iter().flatten().collect();
        if links.iter().any(|(_, link)| link.error.is_some()) {
            // Its transports have failed, or hold messages that may still come.
            trial = None;
        }
        Ok(links)
    })?;
    Ok(Survey {
        findings: verdict::findings(&names, &links),
        nodes: names,
        links,
    })
}

/// `meet` makes one round, and gives both directions of each of its pairs.
fn plan_and_measure(
    nodes: usize,
    depth: Depth,
    progress: &mut impl FnMut(String),
    mut meet: impl FnMut(&[Pair]) -> Result<Vec<(Pair, Link)>>,
) -> Result<Vec<Link>> {
    let mut links = BTreeMap::<Pair, Link>::new();
    let mut all_rounds = rounds::first(nodes, depth);
    let mut plan = all_rounds.clone();
    for retry in 1..=SLOW_RETRIES + 1 {
        for (index, pairs) in plan.iter().enumerate() {
            let what = if retry == 1 {
                "round"
            } else {
                "measuring suspects again, round"
            };
            progress(format!("{what} {} of {}", index + 1, plan.len()));
            let round = meet(pairs)?;
            let busy: BTreeSet<usize> = round
                .iter()
                .filter(|it| it.1.was_busy)
                .map(|it| it.0.0)
                .collect();
            for (pair, mut link) in round {
                link.was_busy |= busy.contains(&pair.1);
                let old = links.remove(&pair);
                links.insert(pair, link.best(old));
            }
        }
        verdict::mark(&mut links.values_mut().collect::<Vec<_>>());
        let is_suspect = |pair: Pair| {
            links
                .get(&pair)
                .is_none_or(|link| link.is_slow && (link.error.is_none() || retry <= DEAD_RETRIES))
        };
        if retry == 1 {
            let opinions = rounds::second_opinions(nodes, &doubtful(nodes, &links));
            all_rounds.extend(rounds::only(&opinions, |pair| !links.contains_key(&pair)));
        }
        plan = rounds::only(&all_rounds, |(a, b)| {
            is_suspect((a, b)) || is_suspect((b, a))
        });
    }
    Ok(links.into_values().collect())
}

/// The nodes that lack a good link in one direction.
fn doubtful(nodes: usize, links: &BTreeMap<Pair, Link>) -> BTreeSet<usize> {
    let good = links.iter().filter(|(_, link)| !link.is_slow);
    let (senders, receivers): (BTreeSet<usize>, BTreeSet<usize>) =
        good.map(|(&pair, _)| pair).unzip();
    (0..nodes)
        .filter(|node| !senders.contains(node) || !receivers.contains(node))
        .collect()
}

impl Link {
    fn best(self, old: Option<Self>) -> Self {
        let Some(old) = old else { return self };
        let pick = |a: Option<f64>, b: Option<f64>, better: fn(f64, f64) -> f64| {
            a.into_iter().chain(b).reduce(better)
        };
        Self {
            latency_us: pick(self.latency_us, old.latency_us, f64::min),
            gbit_per_s: pick(self.gbit_per_s, old.gbit_per_s, f64::max),
            was_busy: old.was_busy && self.was_busy,
            error: old.error.and(self.error),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a survey finds if `speed` gives each link's Gb/s in each round, with 0 for dead. Also how many rounds had a
    /// dead link, and how many had none.
    fn survey(nodes: usize, speed: impl Fn(Pair, usize) -> f64) -> (Vec<String>, [usize; 2]) {
        let mut counts = [0; 2];
        let meet = |pairs: &[Pair]| {
            let directions = pairs.iter().flat_map(|&(a, b)| [(a, b), (b, a)]);
            let link = |(from, to): Pair| {
                let speed = speed((from, to), counts[0] + counts[1]);
                let link = Link {
                    from: from.to_string(),
                    to: to.to_string(),
                    latency_us: Some(1.0),
                    gbit_per_s: Some(speed).filter(|&it| it > 0.0),
                    error: (speed == 0.0).then(String::new),
                    ..Link::default()
                };
                ((from, to), link)
            };
            let links: Vec<_> = directions.map(link).collect();
            counts[usize::from(links.iter().all(|it| it.1.error.is_none()))] += 1;
            Ok(links)
        };
        let links = plan_and_measure(nodes, Depth::Speed(Duration::ZERO), &mut drop, meet).unwrap();
        let names: Vec<String> = (0..nodes).map(|node| node.to_string()).collect();
        let findings = verdict::findings(&names, &links);
        (
            findings
                .iter()
                .map(|it| format!("{} {:?}", it.subject(), it.fault))
                .collect(),
            counts,
        )
    }

    #[test]
    fn exactly_the_faulty_node_or_link_is_named() {
        for nodes in [3, 4, 5, 12, 200] {
            let with = |is_faulty: fn(Pair) -> bool, speed| {
                survey(nodes, |pair, _| if is_faulty(pair) { speed } else { 90.0 }).0
            };
            assert_eq!(with(|(from, _)| from == 2, 40.0), ["2 SendsSlowly"]);
            assert_eq!(with(|(_, to)| to == 2, 40.0), ["2 ReceivesSlowly"]);
            assert_eq!(
                with(|(from, to)| from == 2 || to == 2, 40.0),
                ["2 SlowBothWays"]
            );
            assert_eq!(
                with(|(from, to)| from == 2 || to == 2, 0.0),
                ["2 Unreachable"]
            );
            assert_eq!(with(|pair| pair == (2, 0), 1.0), ["2 to 0 SendsSlowly"]);
            assert_eq!(
                with(|(from, to)| from + to == 2 && from != 1, 0.0),
                ["0 to 2 Unreachable", "2 to 0 Unreachable"]
            );
        }
    }

    #[test]
    fn the_partners_of_a_faulty_rack_are_not_named() {
        for (nodes, rack) in [(100, 20..40), (5, 1..3)] {
            for (speed, fault) in [(0.0, "Unreachable"), (40.0, "SlowBothWays")] {
                let is_faulty = |(from, to): Pair| rack.contains(&from) || rack.contains(&to);
                let (findings, _) =
                    survey(nodes, |pair, _| if is_faulty(pair) { speed } else { 90.0 });
                assert_eq!(
                    findings,
                    rack.clone()
                        .map(|node| format!("{node} {fault}"))
                        .collect::<Vec<_>>()
                );
            }
        }
    }

    #[test]
    fn a_node_that_was_busy_for_a_while_is_not_named() {
        let (findings, _) = survey(
            8,
            |(from, _), round| if from == 3 && round < 14 { 9.0 } else { 90.0 },
        );
        assert!(findings.is_empty(), "{findings:?}");
    }

    #[test]
    fn two_hundred_nodes_take_under_a_minute() {
        // With the default of 0.2 seconds for each direction.
        let round = Duration::from_millis(500);
        for speed in [90.0, 0.2, 0.0] {
            let (_, [dead, others]) = survey(
                200,
                |(from, to), _| if from == 7 || to == 7 { speed } else { 90.0 },
            );
            let time = dead as u32 * (meeting::TIME_LIMIT + round) + others as u32 * round;
            assert!(time < Duration::from_secs(60), "{dead}, {others}");
        }
    }
}
