//! Builds a rank's fabric. The ranks first tell each other what their nodes have, so that all choose the same network
//! and none falls back in silence; then they open it and exchange addresses.

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::{FromRank, Traffic};
use rmpi_control::ports::{self, Port};
use rmpi_control::settings::{Settings, Transports, VerbsMode};
use rmpi_control::{codec, system, text};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::fabric::Fabric;
use crate::network::{Opened, Tended};
use crate::shm::{Badge, Doorbell, Fences, Process, Shm};
use crate::tuning::Cache;
use crate::{Fault, tcp, verbs};

/// Ranks of different releases may differ in every layout, so they must not meet.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
struct Card {
    release: String,
    node: u64,
    host: String,
    rdma: Rdma,
    doorbell: u64,
    process: Process,
    has_membarrier: bool,
    first_cpu: usize,
    cpus: usize,
    cache_bytes: Option<usize>,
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

/// Publishes a value and returns every rank's.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    link: &mut Bootstrap,
    topic: &str,
    mine: &T,
) -> Result<Vec<T>, Fault> {
    let cards = link.exchange(topic, codec::encode(mine)?)?;
    cards
        .iter()
        .map(|card| codec::decode(card).map_err(|_| mixed_releases()))
        .collect()
}

fn mixed_releases() -> Fault {
    format!("the ranks were built with different releases of rmpi (this one with {RELEASE})\n  Rebuild the program on every node.").into()
}

impl Fabric {
    /// Meets the job's other ranks.
    pub fn open(link: &mut Bootstrap, settings: &Settings) -> Result<Self, Fault> {
        let me = link.welcome().clone();
        let (doorbell, cpus) = (Doorbell::new()?, system::allowed_cpus());
        let ports = if link.is_thread() || me.size == 1 {
            Vec::new()
        } else {
            ports::discover()
        };
        let badge = Badge::new(doorbell.id);
        let card = Card {
            release: RELEASE.into(),
            node: me.node,
            host: me.host,
            rdma: Rdma::of(&ports),
            doorbell: doorbell.id,
            process: badge.process(),
            has_membarrier: !link.is_thread() && me.size > 1 && Fences::register(),
            first_cpu: cpus.first().copied().unwrap_or(0),
            cpus: cpus.len(),
            cache_bytes: settings
                .cache_bytes
                .or_else(|| system::cache_bytes(*cpus.first()?, 2)),
        };
        let cards = exchange(link, "node", &card)?;
        if cards.iter().any(|card| card.release != RELEASE) {
            return Err(mixed_releases());
        }

        let nodes = text::group(
            cards
                .iter()
                .enumerate()
                .map(|(rank, card)| (card.node, rank)),
        );
        let mut node_of = vec![0; me.size];
        for (node, (_, ranks)) in nodes.iter().enumerate() {
            ranks.iter().for_each(|&rank| node_of[rank] = node as u32);
        }
        let neighbours = &nodes[node_of[me.rank] as usize].1;
        let by_cpus = text::group(
            neighbours
                .iter()
                .map(|&rank| ((cards[rank].first_cpu, cards[rank].cpus), ())),
        );
        let is_crowded = by_cpus.iter().any(|((_, cpus), ranks)| ranks.len() > *cpus);

        // A rank always reaches itself through memory.
        let allowed = settings.transports.unwrap_or(Transports::ALL);
        #[cfg(feature = "simulator")]
        let simulated = verbs::simulator::job::open(link, settings)?;
        #[cfg(not(feature = "simulator"))]
        let simulated = None;
        let sharers = if allowed.shm && simulated.is_none() {
            &neighbours[..]
        } else {
            &[me.rank]
        };
        let members: Vec<_> = sharers
            .iter()
            .map(|&rank| (rank, cards[rank].doorbell, cards[rank].process))
            .collect();
        let fences = Fences {
            has_membarrier: sharers.iter().all(|&rank| cards[rank].has_membarrier),
        };
        let level2_bytes = cards
            .iter()
            .filter_map(|card| card.cache_bytes)
            .min()
            .unwrap_or(Cache::USUAL_BYTES);
        let cache = Cache::new(
            level2_bytes,
            system::cache_bytes(card.first_cpu, 3),
            is_crowded,
        );
        let shm = Shm::open(link, (doorbell, badge), &members, fences, cache)
            .map_err(|error| format!("cannot set up shared memory: {error}"))?;

        let hosts: Vec<(&str, Rdma)> = nodes
            .iter()
            .map(|(_, ranks)| &cards[ranks[0]])
            .map(|it| (&*it.host, it.rdma))
            .collect();
        let network = match simulated {
            None if sharers.len() < me.size => Some(open_network(
                link,
                settings,
                choose(allowed, settings.device.is_some(), &hosts)?,
                &ports,
                &cpus,
            )?),
            simulated => simulated,
        };
        let network = network.map(|(network, route)| {
            network
                .descriptors()
                .into_iter()
                .try_for_each(|descriptor| link.watch(descriptor))?;
            Tended::start(network).map(|network| (network, route))
        });
        let network = network.transpose()?;
        let nodes = hosts
            .iter()
            .map(|(host, _)| Traffic {
                host: host.to_string(),
                sent: 0,
                received: 0,
            })
            .collect();

        let near = (sharers.len() > 1 || network.is_none()).then(|| "shm".to_owned());
        let far = network.as_ref().map(|(_, it)| {
            format!(
                "{} on {}",
                it.transport,
                it.device.as_deref().unwrap_or("?")
            )
        });
        let routes = near.into_iter().chain(far).collect::<Vec<_>>().join(", ");
        tracing::debug!(
            rank = me.rank,
            routes,
            is_crowded,
            ?cache,
            "the fabric is open"
        );
        link.tell(&FromRank::Attached(routes))?;
        Ok(Self {
            shm,
            network,
            node_of,
            nodes,
            is_crowded,
            frames_sent: 0,
            frames_received: 0,
            kernel_volume: Default::default(),
        })
    }
}

fn open_network(
    link: &mut Bootstrap,
    settings: &Settings,
    choice: Choice,
    ports: &[Port],
    cpus: &[usize],
) -> Result<Opened, Fault> {
    match choice {
        Choice::Verbs(mode) => verbs::open(
            link,
            settings,
            mode,
            verbs::choose_port(ports, settings, cpus)?,
        ),
        Choice::Tcp(warning) => {
            if let Some(warning) = warning.filter(|_| link.welcome().rank == 0) {
                link.tell(&FromRank::Warning(warning))?;
            }
            tcp::open(link, settings)
        }
    }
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
    let (lacking, down) = (
        names(|it| it != Rdma::Active),
        names(|it| it == Rdma::InfinibandDown),
    );
    let mut reason = format!("no RDMA port is active on {lacking}");
    if !down.is_empty() {
        reason += &format!(" (InfiniBand is down, or has no subnet manager, on {down})");
    }
    match allowed.verbs {
        Some(mode) if lacking.is_empty() => Ok(Choice::Verbs(mode)),
        Some(_) if !allowed.tcp || is_device_named => Err(format!(
            "verbs was asked for, but {reason}\n  `rmpirun --check` shows the ports. To do without RDMA, pass --transport shm,tcp."
        )),
        Some(_) if hosts.iter().any(|(_, it)| *it != Rdma::Absent) => {
            Ok(Choice::Tcp(Some(format!(
                "using TCP between nodes, because {reason}\n  `rmpirun --check` shows the ports. --transport shm,tcp silences this."
            ))))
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
        for (a, b, words) in [
            (Active, Absent, "active on b"),
            (Absent, InfinibandDown, "subnet manager, on b"),
        ] {
            assert!(
                matches!(chosen(all, a, b), Ok(Choice::Tcp(Some(warning))) if warning.contains(words))
            );
            assert!(chosen("shm,rc", a, b).unwrap_err().contains(words));
        }
        assert!(
            chosen("shm", Active, Active)
                .unwrap_err()
                .contains("cannot join a, b")
        );
        assert!(choose(Transports::ALL, true, &[("a", Absent)]).is_err());
    }
}
