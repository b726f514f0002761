//! Opens a rank's transports. The ranks first tell each other what their nodes have, so that all choose the same
//! network and none falls back in silence; then they open it and exchange addresses.

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::FromRank;
use rmpi_control::ports::{self, Port};
use rmpi_control::settings::{Settings, Transports, VerbsMode};
use rmpi_control::{system, text};
use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::exchange::{RELEASE, exchange, mixed_releases};
use crate::fault::Fault;
use crate::progress::Opened;
use crate::router::Router;
use crate::topology::Topology;
use crate::{shm, tcp, verbs};

/// What a rank tells the others about itself and its node.
#[derive(Serialize, Deserialize)]
struct NodeRecord {
    release: String,
    node: u64,
    host: String,
    rdma: Rdma,
    shm: shm::Address,
    first_cpu: usize,
    cpus: usize,
    cache_bytes: Option<usize>,
    /// `RMPI_OVERSUBSCRIBED`.
    is_oversubscribed: Option<bool>,
}

/// The best that a node's RDMA ports can do.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Debug)]
enum Rdma {
    Active,
    /// A dead RoCE port is only an unused Ethernet port, but a dead InfiniBand port is a fault.
    InfinibandDown,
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
        let record = NodeRecord {
            release: RELEASE.into(),
            node: me.node,
            host: me.host,
            rdma: Rdma::of(&ports),
            shm: identity.address(has_other_processes && shm::register_for_fences()),
            first_cpu: cpus.first().copied().unwrap_or(0),
            cpus: cpus.len(),
            cache_bytes: settings
                .cache_bytes
                .or_else(|| system::cache_bytes(*cpus.first()?, 2)),
            is_oversubscribed: settings.is_oversubscribed,
        };
        let records = exchange(bootstrap, "node", &record)?;
        if records.iter().any(|record| record.release != RELEASE) {
            return Err(mixed_releases());
        }
        let nodes = text::group(
            records
                .iter()
                .enumerate()
                .map(|(rank, record)| (record.node, rank)),
        );
        let nodes: Vec<Vec<usize>> = nodes.into_iter().map(|(_, ranks)| ranks).collect();

        #[cfg(feature = "simulator")]
        let mut network = verbs::simulator::job::open(bootstrap, settings)?;
        #[cfg(not(feature = "simulator"))]
        let mut network = None;
        let allowed = settings.transports.unwrap_or(Transports::ALL);
        let has_shm = allowed.shm && network.is_none();
        let topology = topology(me.rank, &records, &nodes, has_shm);
        let local_ranks = if has_shm {
            &nodes[topology.node(me.rank)][..]
        } else {
            // A rank always reaches itself through memory.
            &[me.rank]
        };
        let members: Vec<_> = local_ranks
            .iter()
            .map(|&rank| (rank, records[rank].shm))
            .collect();
        let shm = shm::Shm::open(bootstrap, settings, &topology, identity, &members)
            .map_err(|error| format!("cannot set up shared memory: {error}"))?;
        if network.is_none() && local_ranks.len() < me.size {
            let firsts = nodes.iter().map(|ranks| &records[ranks[0]]);
            let hosts: Vec<_> = firsts.map(|record| (&*record.host, record.rdma)).collect();
            let choice = choose(allowed, settings.device.is_some(), &hosts)?;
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
                            let warning =
                                without_verbs(allowed, settings.device.is_some(), &reason)?;
                            open_tcp(bootstrap, settings, Some(warning))?
                        }
                    }
                }
                Choice::Tcp(warning) => open_tcp(bootstrap, settings, warning)?,
            });
        }

        let mut routes = Vec::new();
        if local_ranks.len() > 1 || network.is_none() {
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

/// `nodes` has the ranks of each node.
fn topology(rank: usize, records: &[NodeRecord], nodes: &[Vec<usize>], has_shm: bool) -> Topology {
    let mut node_of = vec![0; records.len()];
    for (node, ranks) in nodes.iter().enumerate() {
        for &rank in ranks {
            node_of[rank] = node as u32;
        }
    }
    let neighbours = nodes[node_of[rank] as usize]
        .iter()
        .map(|&rank| &records[rank]);
    let by_cpus = text::group(
        neighbours
            .clone()
            .map(|record| ((record.first_cpu, record.cpus), ())),
    );
    let outnumber_cores = by_cpus.iter().any(|((_, cpus), ranks)| ranks.len() > *cpus);
    let level2_bytes = records.iter().filter_map(|record| record.cache_bytes).min();
    let level3_bytes = system::cache_bytes(records[rank].first_cpu, 3);
    Topology {
        rank,
        is_oversubscribed: neighbours
            .filter_map(|record| record.is_oversubscribed)
            .max()
            .unwrap_or(outnumber_cores),
        node_of: node_of.into(),
        has_shm,
        hosts: nodes
            .iter()
            .map(|ranks| records[ranks[0]].host.clone())
            .collect(),
        cache: Cache::new(level2_bytes.unwrap_or(Cache::USUAL_BYTES), level3_bytes),
    }
}

fn open_tcp(
    bootstrap: &mut Bootstrap,
    settings: &Settings,
    warning: Option<String>,
) -> Result<Opened, Fault> {
    if let Some(warning) = warning.filter(|_| bootstrap.welcome().rank == 0) {
        bootstrap.tell(&FromRank::Warning(warning))?;
    }
    tcp::open(bootstrap, settings)
}

/// The warning with which the job takes TCP, since some node cannot use verbs for this `reason`; or an error.
fn without_verbs(
    allowed: Transports,
    is_device_named: bool,
    reason: &str,
) -> Result<String, String> {
    if !allowed.tcp || is_device_named {
        return Err(format!(
            "verbs was asked for, but {reason}\n  `rmpirun --check` shows the ports. To do without RDMA, pass --transport shm,tcp."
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
        } else {
            Self::Absent
        }
    }
}

fn choose(
    allowed: Transports,
    is_device_named: bool,
    hosts: &[(&str, Rdma)],
) -> Result<Choice, String> {
    let names = |wanted: fn(Rdma) -> bool| {
        text::names(
            hosts
                .iter()
                .filter(|(_, it)| wanted(*it))
                .map(|(host, _)| *host),
        )
    };
    let lacking = names(|it| it != Rdma::Active);
    let down = names(|it| it == Rdma::InfinibandDown);
    let mut reason = format!("no RDMA port is active on {lacking}");
    if !down.is_empty() {
        reason += &format!(" (InfiniBand is down, or has no subnet manager, on {down})");
    }
    match allowed.verbs {
        Some(mode) if lacking.is_empty() => Ok(Choice::Verbs(mode)),
        Some(_) => {
            let warning = without_verbs(allowed, is_device_named, &reason)?;
            let has_adapter = hosts.iter().any(|(_, it)| *it != Rdma::Absent);
            Ok(Choice::Tcp(has_adapter.then_some(warning)))
        }
        _ if allowed.tcp => Ok(Choice::Tcp(None)),
        _ => Err(format!(
            "--transport {allowed} cannot join {}\n  Add verbs or tcp to it.",
            names(|_| true)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::Rdma::*;
    use super::*;

    fn chosen(allowed: &str, a: Rdma, b: Rdma) -> Result<Choice, String> {
        choose(allowed.parse().unwrap(), false, &[("a", a), ("b", b)])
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
        assert!(choose(Transports::ALL, true, &[("a", Absent)]).is_err());
    }
}
