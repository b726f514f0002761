//! Opens a rank's transports. The ranks first tell each other what their nodes have, so that all choose the same
//! network and none falls back in silence; then they open it and exchange addresses.

use std::sync::Arc;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::exchange::Column;
use rmpi_control::message::FromRank;
use rmpi_control::settings::{Settings, Transports, VerbsMode};
use rmpi_control::{system, text};
use rmpi_verbs::ports::{self, Port};
use serde::{Deserialize, Serialize};

use crate::cpu_cache::Cache;
use crate::exchange::{Exchanged, exchange};
use crate::fault::Fault;
use crate::router::{Opened, Router};
use crate::topology::{Hosts, Topology};
use crate::{shm, tcp, verbs};

/// What every rank must know of every other.
#[derive(Serialize, Deserialize)]
struct NodeClass {
    rdma: Rdma,
    /// `RMPI_TRANSPORT`.
    allowed: Transports,
    /// Whether `RMPI_DEVICE` is set, which rules out TCP as a fallback.
    is_device_named: bool,
    cache_bytes: Option<usize>,
}

/// What the ranks of a node must know of each other.
#[derive(Serialize, Deserialize)]
struct NodeRecord {
    host: String,
    shm: shm::Address,
    network_namespace: u64,
    first_cpu: usize,
    cpus: usize,
    /// `RMPI_OVERSUBSCRIBED`.
    is_oversubscribed: Option<bool>,
}

/// The best that a node's RDMA ports can do.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Debug)]
enum Rdma {
    Active,
    InfinibandDown,
    /// It has other ports, none of them active.
    Down,
    Absent,
}

#[derive(PartialEq, Debug)]
enum Choice {
    Verbs(VerbsMode),
    /// Perhaps with a warning.
    Tcp(Option<String>),
}

impl Router {
    /// Meets the job's other ranks.
    pub fn open(bootstrap: &mut Bootstrap, settings: &Settings) -> Result<Self, Fault> {
        let me = bootstrap.welcome().clone();
        let has_other_processes = !bootstrap.is_thread() && me.size > 1;
        let ports = if has_other_processes {
            ports::discover()
        } else {
            Vec::new()
        };
        let cpus = system::allowed_cpus();
        let identity = shm::Identity::new()?;
        let class = NodeClass {
            rdma: Rdma::of(&ports),
            allowed: settings.transports.unwrap_or(Transports::ALL),
            is_device_named: settings.device.is_some(),
            cache_bytes: settings
                .cache_bytes
                .or_else(|| system::cache_bytes(*cpus.first()?, 2)),
        };
        let own = NodeRecord {
            host: me.host,
            shm: identity.address(has_other_processes && shm::register_for_fences()),
            network_namespace: system::network_namespace(),
            first_cpu: cpus.first().copied().unwrap_or(0),
            cpus: cpus.len(),
            is_oversubscribed: settings.is_oversubscribed,
        };
        let Exchanged {
            node_of,
            classes,
            records,
        } = exchange(bootstrap, &class, &own)?;
        let node_of: Arc<[u32]> = node_of.numbers().collect();
        let is_neighbour = |&rank: &usize| node_of[rank] == node_of[me.rank];
        let neighbour_ranks: Vec<usize> = (0..me.size).filter(is_neighbour).collect();
        let neighbours = records.look_up_all(&neighbour_ranks)?;

        #[cfg(feature = "simulator")]
        let mut network = verbs::simulator::job::open(bootstrap, settings)?;
        #[cfg(not(feature = "simulator"))]
        let mut network = None;
        let lists = classes.distinct.iter().map(|class| class.allowed);
        let allowed = lists.fold(Transports::ALL, Transports::intersection);
        let is_device_named = classes.distinct.iter().any(|class| class.is_device_named);
        let difference = difference(&classes);
        let with_difference = |error: String| match &difference {
            Some(difference) => format!("{error}\n  {difference}. Give all ranks the same."),
            None => error,
        };
        let has_shm = allowed.shm && network.is_none();
        let level2_bytes = classes
            .distinct
            .iter()
            .filter_map(|class| class.cache_bytes)
            .min();
        let level3_bytes = system::cache_bytes(own.first_cpu, 3);
        let nodes = node_of.iter().max().map_or(0, |&last| last as usize + 1);
        let topology = Topology {
            rank: me.rank,
            is_oversubscribed: is_oversubscribed(&neighbours),
            node_of,
            has_shm,
            hosts: Hosts::new(nodes, move |rank| {
                records
                    .look_up(rank)
                    .map_or("its node".into(), |record| record.host)
            }),
            cache: Cache::new(level2_bytes.unwrap_or(Cache::USUAL_BYTES), level3_bytes),
        };
        let mut members = Vec::new();
        for (&rank, record) in neighbour_ranks.iter().zip(&neighbours) {
            // A rank always reaches itself through memory.
            if !has_shm && rank != me.rank {
                continue;
            }
            if record.network_namespace != own.network_namespace {
                return Err(apart_from(rank));
            }
            members.push((rank, record.shm));
        }
        let shm = shm::Shm::open(bootstrap, settings, &topology, identity, &members)
            .map_err(|error| format!("cannot set up shared memory: {}", system::explain(&error)))?;
        if network.is_none() && members.len() < me.size {
            let hosts_with = |is_wanted: fn(Rdma) -> bool| {
                let ranks = (0..)
                    .zip(classes.values())
                    .filter(|(_, class)| is_wanted(class.rdma));
                topology.hosts_of(ranks.map(|(rank, _)| rank))
            };
            let kinds: Vec<Rdma> = classes.distinct.iter().map(|class| class.rdma).collect();
            let choice =
                choose(allowed, is_device_named, &kinds, hosts_with).map_err(with_difference)?;
            network = Some(match choice {
                Choice::Verbs(mode) => {
                    let opening = verbs::Opening {
                        bootstrap,
                        settings,
                        topology: &topology,
                        mode,
                        ports: &ports,
                        cpus: &cpus,
                    };
                    match opening.open()? {
                        Ok(opened) => opened,
                        Err(reason) => {
                            let warning = without_verbs(allowed, is_device_named, &reason)
                                .map_err(with_difference)?;
                            open_tcp(bootstrap, settings, &topology, Some(warning))?
                        }
                    }
                }
                Choice::Tcp(warning) => open_tcp(bootstrap, settings, &topology, warning)?,
            });
        }

        if let Some(difference) = difference.filter(|_| me.rank == 0) {
            let warning = format!("{difference}, so the job may use only {allowed}");
            bootstrap.tell(&FromRank::Warning(warning))?;
        }
        let mut routes = Vec::new();
        if members.len() > 1 || network.is_none() {
            routes.push("shm".to_owned());
        }
        if let Some((_, route)) = &network {
            routes.push(format!(
                "{} on {}",
                route.transport,
                route.device.as_deref().unwrap_or("?")
            ));
        }
        let routes = routes.join(", ");
        tracing::debug!(rank = me.rank, routes, topology.is_oversubscribed, ?topology.cache, "the fabric is open");
        bootstrap.tell(&FromRank::Attached(routes))?;
        Ok(Self::new(topology, Some(shm), network))
    }
}

/// Says which ranks allow which transports, unless all allow the same.
fn difference(classes: &Column<NodeClass>) -> Option<String> {
    let first = classes.distinct.first()?.allowed;
    if classes.distinct.iter().all(|class| class.allowed == first) {
        return None;
    }
    let lists: Vec<String> = text::group(classes.values().map(|class| class.allowed).zip(0..))
        .iter()
        .map(|(allowed, ranks)| format!("{allowed} on {}", text::ranks(ranks)))
        .collect();
    Some(format!(
        "RMPI_TRANSPORT (--transport) allows {}",
        lists.join(" but ")
    ))
}

/// Whether the ranks of a node outnumber the cores that they share.
fn is_oversubscribed(neighbours: &[NodeRecord]) -> bool {
    let by_cpus = text::group(
        neighbours
            .iter()
            .map(|record| ((record.first_cpu, record.cpus), ())),
    );
    let outnumber_cores = by_cpus.iter().any(|((_, cpus), ranks)| ranks.len() > *cpus);
    let said = neighbours
        .iter()
        .filter_map(|record| record.is_oversubscribed);
    said.max().unwrap_or(outnumber_cores)
}

/// Ranks hand over shared memory and wake each other through abstract sockets, which belong to a network namespace.
fn apart_from(rank: usize) -> Fault {
    format!(
        "cannot share memory with rank {rank}, which is in another network namespace\n  \
         Give a node's ranks the host's network, as with `docker run --network host`, or run one container for each node."
    )
    .into()
}

fn open_tcp(
    bootstrap: &mut Bootstrap,
    settings: &Settings,
    topology: &Topology,
    warning: Option<String>,
) -> Result<Opened, Fault> {
    if let Some(warning) = warning.filter(|_| bootstrap.welcome().rank == 0) {
        bootstrap.tell(&FromRank::Warning(warning))?;
    }
    tcp::open(bootstrap, settings, topology)
}

/// The warning with which the job takes TCP, since some node cannot use verbs for this `reason`; or an error.
fn without_verbs(
    allowed: Transports,
    is_device_named: bool,
    reason: &str,
) -> Result<String, String> {
    if !allowed.tcp || is_device_named {
        let option = if allowed.tcp {
            "--device (RMPI_DEVICE)"
        } else {
            "--transport"
        };
        return Err(format!(
            "{option} asks for verbs, but {reason}\n  `rmpirun --check` shows the ports. To do without RDMA, pass --transport shm,tcp."
        ));
    }
    Ok(format!(
        "using TCP between nodes, because {reason}\n  `rmpirun --check` shows the ports. --transport shm,tcp silences this."
    ))
}

impl Rdma {
    fn of(ports: &[Port]) -> Self {
        if ports.iter().any(Port::is_active) {
            Self::Active
        } else if ports.iter().any(|port| port.is_infiniband) {
            Self::InfinibandDown
        } else if ports.is_empty() {
            Self::Absent
        } else {
            Self::Down
        }
    }
}

/// `kinds` is what the job's nodes have, and `hosts_with` names those that have certain kinds.
fn choose(
    allowed: Transports,
    is_device_named: bool,
    kinds: &[Rdma],
    hosts_with: impl Fn(fn(Rdma) -> bool) -> String,
) -> Result<Choice, String> {
    let are_all = |wanted: Rdma| kinds.iter().all(|&kind| kind == wanted);
    match allowed.verbs {
        Some(mode) if are_all(Rdma::Active) => Ok(Choice::Verbs(mode)),
        Some(_) if are_all(Rdma::Absent) && allowed.tcp && !is_device_named => {
            Ok(Choice::Tcp(None))
        }
        Some(_) => {
            let lacking = hosts_with(|it| it != Rdma::Active);
            let down = hosts_with(|it| it == Rdma::InfinibandDown);
            let mut reason = format!("no RDMA port is active on {lacking}");
            if !down.is_empty() {
                reason += &format!(" (InfiniBand is down, or has no subnet manager, on {down})");
            }
            Ok(Choice::Tcp(Some(without_verbs(
                allowed,
                is_device_named,
                &reason,
            )?)))
        }
        None if allowed.tcp => Ok(Choice::Tcp(None)),
        None if !allowed.shm => Err("no transport is allowed on all ranks".into()),
        None => Err(format!(
            "--transport {allowed} cannot join {}\n  Add verbs or tcp to it.",
            hosts_with(|_| true)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::Rdma::*;
    use super::*;

    fn chosen(allowed: &str, a: Rdma, b: Rdma) -> Result<Choice, String> {
        choose(allowed.parse().unwrap(), false, &[a, b], |is_wanted| {
            let hosts = [("a", a), ("b", b)].into_iter();
            text::names(hosts.filter(|(_, it)| is_wanted(*it)).map(|(name, _)| name))
        })
    }

    #[test]
    fn tcp_is_never_a_silent_fallback() {
        let all = "shm,verbs,tcp";
        assert_eq!(
            chosen(all, Active, Active),
            Ok(Choice::Verbs(VerbsMode::Hybrid))
        );
        assert_eq!(chosen(all, Absent, Absent), Ok(Choice::Tcp(None)));
        assert_eq!(chosen("shm,tcp", Active, Active), Ok(Choice::Tcp(None)));
        for (a, b, message) in [
            (Active, Absent, "active on b"),
            (Absent, Down, "active on a, b"),
            (Absent, InfinibandDown, "subnet manager, on b"),
        ] {
            assert!(
                matches!(chosen(all, a, b), Ok(Choice::Tcp(Some(warning))) if warning.contains(message))
            );
            assert!(chosen("shm,rc", a, b).unwrap_err().contains(message));
        }
        assert!(
            chosen("shm", Active, Active)
                .unwrap_err()
                .contains("cannot join a, b")
        );
        assert!(choose(Transports::ALL, true, &[Absent], |_| "a".into()).is_err());
    }
}
