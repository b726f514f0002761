//! Chooses one fabric for the job, and a port of it for each rank.
//!
//! Each kind of fabric is tried in turn. A node's ranks are dealt round its equal ports. Two fabrics can look alike, so
//! if any rank has a choice, [`reach`] finds out which ports reach rank 0's. Ranks on the others try their next port. If
//! one has no port left, rank 0 takes its next, and the others start again.

mod reach;

use std::time::Instant;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::settings::{Settings, VerbsMode};
use rmpi_control::text;
use rmpi_verbs::ports::{Fabric, Port};
use rmpi_verbs::{Address, Library, Unusable};
use serde::{Deserialize, Serialize};

use self::reach::{Reach, Tree};
use super::ibverbs::Adapter;
use super::path::Local;
use super::port::Job;
use super::transport::Verbs;
use crate::exchange::{Exchanged, Records, exchange, mixed_builds};
use crate::fault::Fault;
use crate::router::Opened;
use crate::topology::{Route, Topology};
use crate::tuning::{HELLO_PAUSE, HELLO_TIMEOUT};

#[cfg(feature = "verbs")]
const LIBRARY: fn() -> Result<Library, String> = super::linked::library;
#[cfg(not(feature = "verbs"))]
const LIBRARY: fn() -> Result<Library, String> = Library::load;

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
    name: String,
    /// Whether its reach must be confirmed: the rank has other ports, or TCP would take this one's place.
    is_in_doubt: bool,
}

/// A rank with no usable port has no address, and its reasons are its class.
type Round = Exchanged<Result<PortClass, Vec<String>>, Option<Address>>;

/// The ranks that have no usable port of some kind, each with what reasons it knows.
type Lacking = Vec<(usize, Vec<String>)>;

/// How the search on one kind of fabric has ended.
enum Search {
    Found(Opened),
    Lacking(Lacking),
    /// All ranks have one, but they are not on one fabric. The text says where.
    Apart(String),
}

impl<'a> Opening<'a> {
    /// Opens verbs on every rank, or says why some node has no port that verbs can use.
    pub fn open(mut self) -> Result<Result<Opened, String>, Fault> {
        let candidates = rmpi_verbs::candidates(self.ports, self.settings.device.as_ref());
        if candidates.is_empty() {
            return Err(self.no_such_device());
        }
        let mut broken = None;
        let mut apart = None;
        let mut lacking = Vec::new();
        for fabric in Fabric::ALL {
            let ports = candidates.iter().filter(|port| port.fabric() == fabric);
            let ports = deal(ports.copied().collect(), self.cpus, self.local_rank());
            let is_in_doubt = candidates.len() > 1 || fabric == Fabric::Efa;
            match self.search(&ports, is_in_doubt, &mut broken)? {
                Search::Found(opened) => return Ok(Ok(opened)),
                Search::Lacking(ranks) => lacking.push((fabric, ranks)),
                Search::Apart(problem) => _ = apart.get_or_insert((fabric, problem)),
            }
        }
        if let Some(problem) = broken {
            return Err(problem.into());
        }
        // No rank may go on to TCP or to a lesser error, unless all have got past that one.
        exchange(self.bootstrap, &(), &())?;
        match apart {
            Some((Fabric::Efa, problem)) => Ok(Err(format!(
                "EFA does not get through (a security group must allow all traffic within itself): {}",
                problem.lines().next().unwrap_or_default()
            ))),
            Some((_, problem)) => Err(format!(
                "{problem}\n  Check that they share a fabric, a subnet and a partition: `rmpirun --check` shows \
                 their ports. Or pass --transport shm,tcp."
            )
            .into()),
            None => self.why_lacking(&lacking).map(Err),
        }
    }

    /// Why some ranks have no usable port at all. It is an error if each has one, but of different kinds.
    fn why_lacking(&self, lacking: &[(Fabric, Lacking)]) -> Result<String, Fault> {
        let by_rank = text::group(lacking.iter().flat_map(|(_, ranks)| ranks.iter().cloned()));
        let with_none = by_rank
            .into_iter()
            .filter(|(_, reasons)| reasons.len() == lacking.len())
            .map(|(rank, reasons)| (reasons.concat().join(" and "), rank));
        let reasons: Vec<String> = text::group(with_none)
            .into_iter()
            .map(|(reasons, ranks)| format!("on {} {reasons}", self.topology.hosts_of(ranks)))
            .collect();
        if !reasons.is_empty() {
            return Ok(reasons.join("; "));
        }
        let gaps: Vec<String> = lacking
            .iter()
            .filter(|(_, ranks)| ranks.len() < self.topology.size())
            .map(|(fabric, ranks)| {
                let hosts = self.topology.hosts_of(ranks.iter().map(|(rank, _)| *rank));
                format!("no {fabric} on {hosts}")
            })
            .collect();
        Err(format!(
            "the ports are not all of one kind: there is {}\n  Choose hosts of one fabric, or pass --transport shm,tcp.",
            gaps.join(", and ")
        )
        .into())
    }

    fn local_rank(&self) -> usize {
        let node = self.topology.node(self.topology.rank);
        (0..self.topology.rank)
            .filter(|&rank| self.topology.node(rank) == node)
            .count()
    }

    fn no_such_device(&self) -> Fault {
        let device = self.settings.device.as_ref();
        let named = |port: &&Port| port.is_allowed(device);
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

    /// Tries `ports`, which are all of one kind, until every rank is on one fabric. If that fails, and a port that should
    /// work may be to blame, `broken` has its problem.
    fn search(
        &mut self,
        ports: &[&'a Port],
        is_in_doubt: bool,
        broken: &mut Option<String>,
    ) -> Result<Search, Fault> {
        let me = self.topology.rank;
        let mut untried = ports.to_vec();
        let mut failures = Vec::new();
        let mut reach = Vec::new();
        let mut obstacle = None;
        let mut apart = None;
        let ending = loop {
            let opened = self.open_first(&mut untried, &mut failures);
            let class = match &opened {
                Some(verbs) => Ok(PortClass {
                    address: verbs.address().class(),
                    name: untried[0].to_string(),
                    is_in_doubt,
                }),
                None => Err(failures
                    .iter()
                    .filter_map(Unusable::reason)
                    .cloned()
                    .collect()),
            };
            let all: Round =
                exchange(self.bootstrap, &class, &opened.as_ref().map(Verbs::address))?;
            let lacking: Vec<_> = (0..)
                .zip(all.classes.values())
                .filter_map(|(rank, class)| Some((rank, class.as_ref().err()?.clone())))
                .collect();
            let is_first_round = reach.is_empty() && apart.is_none();
            if is_first_round && !lacking.is_empty() {
                if opened.is_some() {
                    failures.clear();
                }
                break Search::Lacking(lacking);
            }
            let Some(mut verbs) = opened.filter(|_| lacking.is_empty()) else {
                if lacking[0].0 == 0 {
                    break Search::Apart(apart.unwrap_or_default());
                }
                let stuck = lacking.iter().map(|(rank, _)| *rank);
                apart.get_or_insert_with(|| self.describe_apart(stuck, obstacle.as_deref()));
                reach.clear();
                if me == 0 {
                    untried.remove(0);
                } else {
                    untried = ports.to_vec();
                }
                continue;
            };
            let records = all.records.clone();
            verbs.datagrams.look_up_with(Box::new(move |rank| {
                let record = records.try_look_up(rank)?;
                record.map(|it| it.ok_or_else(mixed_builds)).transpose()
            }));
            if !all
                .classes
                .distinct
                .iter()
                .flatten()
                .any(|it| it.is_in_doubt)
            {
                return self.finish(verbs, untried[0], &all).map(Search::Found);
            }
            let sites: Vec<(usize, &str)> = (0..)
                .zip(all.classes.values().flatten())
                .map(|(rank, class)| (self.topology.node(rank), &*class.name))
                .collect();
            let tree = Tree::new(&sites, &reach);
            reach = self.confirm(&mut verbs, &all, &tree, &mut obstacle)?;
            if reach.iter().all(|&it| it == Reach::Same) {
                return self.finish(verbs, untried[0], &all).map(Search::Found);
            }
            // What any rank of this node has found out holds for this one too.
            let is_apart = |name: &str| {
                let mut verdicts = sites.iter().zip(&reach);
                verdicts.any(|(site, it)| *it == Reach::Other && *site == (sites[me].0, name))
            };
            // Rank 0 keeps those ports, since the job may yet have to move to their fabric.
            untried.retain(|port| me == 0 || !is_apart(&port.to_string()));
            if reach[me] == Reach::Other {
                // Nodes are mostly cabled alike.
                untried.sort_by_key(|port| port.to_string() != sites[0].1);
            }
        };
        let mut problems = failures.iter().filter_map(Unusable::problem);
        *broken = broken.take().or_else(|| problems.next().cloned());
        Ok(ending)
    }

    /// Sends the datagrams of `tree`, and gives each rank's verdict. `obstacle` keeps the job's first failure to send.
    fn confirm(
        &mut self,
        verbs: &mut Verbs<Adapter>,
        all: &Round,
        tree: &Tree,
        obstacle: &mut Option<String>,
    ) -> Result<Vec<Reach>, Fault> {
        // After this exchange every datagram has left. So the time limit is only for resends, and need not grow with the job.
        let greeted = tree.greet(verbs, |rank| address_of(&all.records, rank));
        let sent = exchange(self.bootstrap, &greeted, &())?;
        let mut errors = sent
            .classes
            .distinct
            .iter()
            .filter_map(|it| it.clone().err());
        *obstacle = obstacle.take().or_else(|| errors.next());
        let have_sent: Vec<bool> = sent.classes.values().map(Result::is_ok).collect();
        let start = Instant::now();
        let unheard = loop {
            let is_last_look = start.elapsed() >= HELLO_TIMEOUT;
            if tree.listen(verbs, &have_sent)? || is_last_look {
                break tree.unheard(verbs);
            }
            std::thread::sleep(HELLO_PAUSE);
        };
        let all = exchange(self.bootstrap, &unheard, &())?;
        Ok(tree.verdicts(&all.classes.distinct.concat()))
    }

    /// Opens the first usable port of `untried`, and removes those before it, each with its failure.
    fn open_first(
        &self,
        untried: &mut Vec<&Port>,
        failures: &mut Vec<Unusable>,
    ) -> Option<Verbs<Adapter>> {
        while let Some(&port) = untried.first() {
            match self.open_port(port) {
                Ok(verbs) => return Some(verbs),
                Err(failure) => {
                    tracing::debug!(
                        rank = self.topology.rank,
                        ?failure,
                        "passed over an RDMA port"
                    );
                    failures.push(failure);
                    untried.remove(0);
                }
            }
        }
        None
    }

    fn open_port(&self, port: &Port) -> Result<Verbs<Adapter>, Unusable> {
        let welcome = self.bootstrap.welcome();
        let (context, probe) = rmpi_verbs::probe(LIBRARY, port, self.settings.overrides)?;
        let library = *context.library();
        let job = Job {
            rank: welcome.rank,
            size: welcome.size,
            secret: welcome.secret,
            mode: self.mode,
            rc_limit: self.settings.rc_limit,
            cache_veto: match self.settings.has_registration_cache {
                false if self.settings.is_under_valgrind => Some("the rank runs under Valgrind"),
                false => Some("RMPI_REG_CACHE is 0"),
                true if library.is_fork_safe() => None,
                true => Some("a forked child would lack the cached pages: it needs rdma-core 35"),
            },
            port: port.to_string(),
        };
        let failure = |fault: Fault| Unusable::failure(port, fault.message().into());
        let device = Adapter::new(context, probe, self.settings.has_relaxed_ordering)
            .map_err(|error| failure(job.port_fault(error)))?;
        let local = Local::new(port, probe, self.settings);
        let epoch = Instant::now();
        Verbs::new(device, local, job, Box::new(move || epoch.elapsed())).map_err(failure)
    }

    fn finish(&self, verbs: Verbs<Adapter>, port: &Port, all: &Round) -> Result<Opened, Fault> {
        let own = verbs.address();
        let is_apart = |class: &PortClass| own.obstacle(&class.address).is_some();
        for rank in all.ranks(|class| class.as_ref().is_ok_and(is_apart)) {
            if let Some(obstacle) = own.obstacle(&address_of(&all.records, rank)?) {
                return Err(format!("{port} and the port of rank {rank} {obstacle}").into());
            }
        }
        let sizes = verbs.port.endpoint.sizes;
        tracing::debug!(rank = verbs.port.job.rank, %port, ?verbs.port.local, ?sizes, "chose an RDMA port");
        let route = Route {
            transport: self.mode.name(),
            device: Some(port.to_string()),
            gbit_per_s: Some(port.gbit_per_s),
        };
        Ok((Box::new(verbs), route))
    }

    fn describe_apart(&self, stuck: impl Iterator<Item = usize>, obstacle: Option<&str>) -> String {
        format!(
            "no RDMA port of {} reaches one of {}{}",
            self.topology.hosts_of(stuck),
            self.topology.host(0),
            obstacle.map(|it| format!(": {it}")).unwrap_or_default()
        )
    }
}

/// Once no rank lacks a port, each has an address.
fn address_of(records: &Records<Option<Address>>, rank: usize) -> Result<Address, Fault> {
    records.look_up(rank)?.ok_or_else(mixed_builds)
}

/// Orders `ports` for one rank. Of the fastest, those near its `cpus` come first, starting with a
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_dealt_round_the_fastest_ports_that_are_near() {
        let port = |device: &str, gbit_per_s, near| Port {
            device: device.into(),
            state: "ACTIVE".into(),
            lid: 1,
            is_infiniband: true,
            gbit_per_s,
            near_cpus: vec![near],
            ..Port::default()
        };
        let ports = [
            port("slow", 25.0, (0, 7)),
            port("left0", 100.0, (0, 3)),
            port("left1", 100.0, (0, 3)),
            port("right", 100.0, (4, 7)),
        ];
        let candidates = rmpi_verbs::candidates(&ports, None);
        let first =
            |cpus: &[usize], local_rank| &*deal(candidates.clone(), cpus, local_rank)[0].device;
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
