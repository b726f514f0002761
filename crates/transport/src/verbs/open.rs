//! Chooses one fabric for the job, and a port of it for each rank.
//!
//! InfiniBand is tried first, and then RoCE. A node's ranks are dealt round its equal ports. Two fabrics can look
//! alike, so where a rank had a choice, every rank sends rank 0 a datagram. Those that were not heard try their next
//! port. If one has no port left, rank 0 takes its next, and the others start again.

use std::time::Instant;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::ports::Port;
use rmpi_control::rdma::{self, Address, Library, Unusable};
use rmpi_control::settings::{Settings, VerbsMode};
use rmpi_control::text;
use serde::{Deserialize, Serialize};

use super::ibverbs::Adapter;
use super::message::Kind;
use super::path::Local;
use super::state::{Job, Verbs};
use crate::exchange::{Exchanged, Records, exchange, mixed_releases};
use crate::fault::Fault;
use crate::progress::{self, Network, Opened};
use crate::topology::{Route, Topology};
use crate::tuning::{HELLO_PAUSE, HELLO_TIMEOUT};

/// What a rank brings to the choice.
pub struct Opening<'a> {
    pub bootstrap: &'a mut Bootstrap,
    pub settings: &'a Settings,
    pub topology: &'a Topology,
    pub mode: VerbsMode,
    pub ports: &'a [Port],
    pub cpus: &'a [usize],
}

/// What every rank must know of another's port, in each round.
#[derive(Serialize, Deserialize)]
struct PortClass {
    /// See [`Address::class`].
    address: Address,
    /// Whether the rank has more ports to try.
    has_others: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct PortRecord {
    address: Address,
    device: String,
}

/// A rank with no usable port has no record, and its reasons are its class.
type Round = Exchanged<Result<PortClass, Vec<String>>, Option<PortRecord>>;

/// How the search on one kind of link has ended.
enum Search {
    Found(Opened),
    /// These ranks have no usable port of the kind, and perhaps know why.
    Lacking(Vec<(usize, Vec<String>)>),
}

impl<'a> Opening<'a> {
    /// Opens verbs on every rank, or says why some node has no port that verbs can use.
    pub fn open(mut self) -> Result<Result<Opened, String>, Fault> {
        #[cfg(feature = "verbs")]
        let library = super::linked::library()?;
        #[cfg(not(feature = "verbs"))]
        let library = Library::load()?;
        let candidates = rdma::candidates(self.ports, self.settings.device.as_ref());
        if candidates.is_empty() {
            return Err(self.no_such_device());
        }
        let (infiniband, roce) = candidates.into_iter().partition(|port| port.is_infiniband);
        let mut lacking = Vec::new();
        for ports in [infiniband, roce] {
            match self.search(library, deal(ports, self.cpus, self.local_rank()))? {
                Search::Found(opened) => return Ok(Ok(opened)),
                Search::Lacking(ranks) => lacking.push(ranks),
            }
        }
        let no_infiniband = text::group(lacking[0].iter().cloned());
        let with_neither = lacking[1].iter().filter_map(|(rank, reasons)| {
            let index = no_infiniband
                .binary_search_by_key(rank, |(rank, _)| *rank)
                .ok()?;
            let reasons = [&no_infiniband[index].1[0][..], reasons]
                .concat()
                .join(" and ");
            Some((reasons, *rank))
        });
        let reasons: Vec<String> = text::group(with_neither)
            .into_iter()
            .map(|(reasons, ranks)| format!("on {} {reasons}", self.topology.hosts_of(ranks)))
            .collect();
        if reasons.is_empty() {
            let hosts =
                |ranks: &[(usize, _)]| self.topology.hosts_of(ranks.iter().map(|(rank, _)| *rank));
            return Err(format!(
                "the ports are not all InfiniBand or all RoCE: there is no InfiniBand on {}, and no RoCE on {}\n  \
                 Choose hosts of one fabric, or pass --transport shm,tcp.",
                hosts(&lacking[0]),
                hosts(&lacking[1])
            )
            .into());
        }
        Ok(Err(reasons.join("; ")))
    }

    fn local_rank(&self) -> usize {
        let node = self.topology.node(self.topology.rank);
        (0..self.topology.rank)
            .filter(|&rank| self.topology.node(rank) == node)
            .count()
    }

    fn no_such_device(&self) -> Fault {
        let device = self.settings.device.as_ref();
        let named = |port: &&Port| device.is_none_or(|it| it.includes(port));
        let trouble = self.ports.iter().filter(named).find_map(Port::trouble);
        let missing = || {
            let known: Vec<String> = self.ports.iter().map(Port::to_string).collect();
            format!(
                "there is no RDMA port {}\n  Pass --device one of: {}.",
                device.map(ToString::to_string).unwrap_or_default(),
                known.join(", ")
            )
        };
        trouble.unwrap_or_else(missing).into()
    }

    /// Tries `ports`, which are all of one kind of link, until every rank is on one fabric.
    fn search(&mut self, library: Library, ports: Vec<&'a Port>) -> Result<Search, Fault> {
        let me = self.topology.rank;
        let mut untried = ports.clone();
        for round in 0.. {
            let mut reasons = Vec::new();
            let opened = self.open_first(library, &mut untried, &mut reasons)?;
            let class = opened.as_ref().ok_or(reasons).map(|verbs| PortClass {
                address: verbs.address().class(),
                has_others: untried.len() > 1,
            });
            let record = opened.as_ref().map(|verbs| PortRecord {
                address: verbs.address(),
                device: untried[0].device.clone(),
            });
            let all: Round = exchange(self.bootstrap, &class, &record)?;
            let lacking: Vec<_> = (0..)
                .zip(all.classes.values())
                .filter_map(|(rank, class)| Some((rank, class.as_ref().err()?.clone())))
                .collect();
            let Some(mut verbs) = opened.filter(|_| lacking.is_empty()) else {
                return Ok(Search::Lacking(lacking));
            };
            let records = all.records.clone();
            verbs.look_up = Box::new(move |rank| Ok(record_of(&records, rank)?.address));
            let has_others: Vec<bool> = all
                .classes
                .values()
                .flatten()
                .map(|it| it.has_others)
                .collect();
            let mut unheard = Vec::new();
            if round > 0 || has_others.contains(&true) {
                let own = greet(&mut verbs)?;
                // The first class is rank 0's.
                unheard = exchange(self.bootstrap, &own, &())?
                    .classes
                    .distinct
                    .swap_remove(0);
            }
            if unheard.is_empty() {
                return self.finish(verbs, untried[0], &all).map(Search::Found);
            }
            let stuck: Vec<usize> = unheard
                .iter()
                .copied()
                .filter(|&rank| !has_others[rank])
                .collect();
            if !stuck.is_empty() && !has_others[0] {
                return Err(self.no_common_fabric(&stuck));
            } else if !stuck.is_empty() && me > 0 {
                untried = ports.clone();
            } else if !stuck.is_empty() {
                untried.remove(0);
            } else if unheard.binary_search(&me).is_ok() {
                untried.remove(0);
                // Nodes are mostly cabled alike.
                let first = record_of(&all.records, 0)?;
                untried.sort_by_key(|port| port.device != first.device);
            }
        }
        unreachable!("each round that fails uses up a port")
    }

    /// Opens the first usable port of `untried`, and removes those before it, each with a reason.
    fn open_first(
        &self,
        library: Library,
        untried: &mut Vec<&Port>,
        reasons: &mut Vec<String>,
    ) -> Result<Option<Verbs<Adapter>>, Fault> {
        let welcome = self.bootstrap.welcome();
        while let Some(&port) = untried.first() {
            let (context, probe) = match rdma::probe(library, port, self.settings.overrides) {
                Ok(usable) => usable,
                Err(Unusable::Broken(problem)) => return Err(problem.into()),
                Err(Unusable::Unsupported(reason)) => {
                    reasons.push(reason);
                    untried.remove(0);
                    continue;
                }
            };
            let job = Job {
                rank: welcome.rank,
                size: welcome.size,
                secret: welcome.secret,
                mode: self.mode,
                rc_limit: self.settings.rc_limit,
                cache_veto: match self.settings.has_registration_cache {
                    false if self.settings.is_under_valgrind => {
                        Some("the rank runs under Valgrind")
                    }
                    false => Some("RMPI_REG_CACHE is 0"),
                    true if library.is_fork_safe() => None,
                    true => {
                        Some("a forked child would lack the cached pages: it needs rdma-core 35")
                    }
                },
                port: port.to_string(),
            };
            let device = Adapter::new(context, probe, self.settings.has_relaxed_ordering)
                .map_err(|error| job.port_fault(error))?;
            let local = Local::new(port, probe, self.settings);
            let epoch = Instant::now();
            return Verbs::new(device, local, job, Box::new(move || epoch.elapsed())).map(Some);
        }
        Ok(None)
    }

    fn finish(&self, mut verbs: Verbs<Adapter>, port: &Port, all: &Round) -> Result<Opened, Fault> {
        let own = verbs.address();
        let is_apart = |class: &PortClass| own.obstacle(&class.address).is_some();
        for rank in all.ranks(|class| class.as_ref().is_ok_and(is_apart)) {
            if let Some(obstacle) = own.obstacle(&verbs.address_of(rank)?) {
                return Err(format!("{port} and the port of rank {rank} {obstacle}").into());
            }
        }
        let sizes = verbs.endpoint.sizes;
        tracing::debug!(rank = verbs.job.rank, %port, ?verbs.local, ?sizes, "chose an RDMA port");
        let route = Route {
            transport: self.mode.name(),
            device: Some(port.to_string()),
            gbit_per_s: Some(port.gbit_per_s),
        };
        Ok((progress::start(verbs, self.bootstrap)?, route))
    }

    fn no_common_fabric(&self, stuck: &[usize]) -> Fault {
        format!(
            "no RDMA port of {} reaches one of {}\n  Check that they share a fabric, a subnet and a partition: \
             `rmpirun --check` shows their ports. Or pass --transport shm,tcp.",
            self.topology.hosts_of(stuck.iter().copied()),
            self.topology.host(0)
        )
        .into()
    }
}

/// Once no rank lacks a port, each has a record.
fn record_of(records: &Records<Option<PortRecord>>, rank: usize) -> Result<PortRecord, Fault> {
    records.look_up(rank)?.ok_or_else(mixed_releases)
}

/// Orders `ports`, which come best first, for one rank. Of the fastest, those near its `cpus` come first, starting with a
/// different one for each rank of the node.
fn deal<'a>(mut ports: Vec<&'a Port>, cpus: &[usize], local_rank: usize) -> Vec<&'a Port> {
    let merit = |port: &&Port| {
        let is_near = |cpu| {
            port.near_cpus
                .iter()
                .any(|(first, last)| (first..=last).contains(&cpu))
        };
        std::cmp::Reverse((port.mbit_per_s(), cpus.iter().all(is_near)))
    };
    ports.sort_by_key(merit);
    let equals = ports
        .iter()
        .take_while(|port| merit(port) == merit(&ports[0]))
        .count();
    ports[..equals].rotate_left(local_rank % equals.max(1));
    ports
}

/// Every other rank sends rank 0 a datagram. Rank 0 returns those that it has not heard, in order.
fn greet(verbs: &mut Verbs<Adapter>) -> Result<Vec<usize>, Fault> {
    let is_first = verbs.job.rank == 0;
    // A port with no route to rank 0 simply stays unheard.
    if !is_first
        && (verbs.address().obstacle(&verbs.address_of(0)?).is_some()
            || verbs.send_datagram(0, Kind::Hello, &[]).is_err())
    {
        return Ok(Vec::new());
    }
    let is_over = |verbs: &mut Verbs<Adapter>| match is_first {
        true => verbs.greeters.len() + 1 >= verbs.job.size,
        false => verbs.peer(0).sender.is_idle(),
    };
    let start = Instant::now();
    while !is_over(verbs) && start.elapsed() < HELLO_TIMEOUT {
        std::thread::sleep(HELLO_PAUSE);
        verbs.advance()?;
    }
    let mut heard = std::mem::take(&mut verbs.greeters);
    heard.sort_unstable();
    let is_unheard = |rank: &usize| is_first && heard.binary_search(rank).is_err();
    Ok((1..verbs.job.size).filter(is_unheard).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_dealt_round_the_fastest_ports_that_are_near() {
        let port = |device: &str, gbit_per_s, is_infiniband, near| Port {
            device: device.into(),
            state: "ACTIVE".into(),
            lid: 1,
            is_infiniband,
            gbit_per_s,
            near_cpus: vec![near],
            ..Port::default()
        };
        let ports = [
            port("management", 200.0, false, (0, 7)),
            port("slow", 25.0, true, (0, 7)),
            port("left0", 100.0, true, (0, 3)),
            port("left1", 100.0, true, (0, 3)),
            port("right", 100.0, true, (4, 7)),
        ];
        let candidates = rdma::candidates(&ports, None);
        assert_eq!(candidates[4].device, "management");
        let first = |cpus: &[usize], local_rank| {
            &*deal(candidates[..4].to_vec(), cpus, local_rank)[0].device
        };
        assert_eq!(
            [0, 1, 2].map(|rank| first(&[1], rank)),
            ["left0", "left1", "left0"]
        );
        assert_eq!([0, 1].map(|rank| first(&[5], rank)), ["right", "right"]);
        assert_eq!(
            [0, 1, 2].map(|rank| first(&[1, 5], rank)),
            ["left0", "left1", "right"]
        );
    }
}
