//! Divides the CPUs that the agent may use among its ranks, along the machine's topology.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rmpi_control::{system, text};

use crate::args::BindTo;

/// The hardware threads of one core.
type Core = Vec<usize>;

pub struct Binding {
    /// The CPUs of each local rank. A rank with none is not bound.
    pub cpus: Vec<Vec<usize>>,
    /// To be held while the ranks run: see [`claim_one`].
    pub core_claims: Vec<UnixDatagram>,
}

pub fn plan(bind_to: BindTo, ranks: usize) -> Binding {
    let allowed = system::allowed_cpus();
    let is_oversubscribed = ranks > allowed.len();
    let mut core_claims = Vec::new();
    let cpus = match bind_to {
        _ if is_oversubscribed => vec![Vec::new(); ranks],
        BindTo::None => vec![Vec::new(); ranks],
        BindTo::Auto => share_out(cores_of(allowed), ranks)
            .iter()
            .map(|share| share.concat())
            .collect(),
        BindTo::Core => share_out(cores_of(allowed), ranks)
            .iter()
            .map(|share| claim_one(share, &mut core_claims))
            .collect(),
    };
    Binding { cpus, core_claims }
}

/// The first core of `share` that no other job on the node has claimed, or all of `share` if there is none. A claim is
/// an abstract socket named after the core, so it ends with the agent and leaves no file.
fn claim_one(share: &[Core], claims: &mut Vec<UnixDatagram>) -> Vec<usize> {
    for core in share {
        let address = SocketAddr::from_abstract_name(format!("rmpi-core-{}", core[0]));
        if let Ok(claim) = address.and_then(|address| UnixDatagram::bind_addr(&address)) {
            claims.push(claim);
            return core.clone();
        }
    }
    share.concat()
}

/// A CPU's socket, last-level cache and core, each known by its lowest CPU.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Location {
    socket: usize,
    cache: usize,
    core: usize,
}

impl Location {
    fn of(cpu: usize) -> Self {
        let first_in_list = |file: &str| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/{file}");
            let list = std::fs::read_to_string(path).unwrap_or_default();
            let first = list.split(|c: char| !c.is_ascii_digit()).next();
            first.and_then(|first| first.parse().ok()).unwrap_or(cpu)
        };
        Self {
            socket: first_in_list("topology/core_siblings_list"),
            cache: first_in_list("cache/index3/shared_cpu_list"),
            core: first_in_list("topology/thread_siblings_list"),
        }
    }
}

/// Groups `cpus` into cores, with those that share a cache or a socket next to each other.
fn cores_of(cpus: Vec<usize>) -> Vec<Core> {
    let mut located: Vec<_> = cpus
        .into_iter()
        .map(|cpu| (Location::of(cpu), cpu))
        .collect();
    located.sort();
    text::group(located)
        .into_iter()
        .map(|(_, threads)| threads)
        .collect()
}

/// Gives each rank neighbouring cores. If there are too few cores, each hardware thread counts as one.
fn share_out(mut cores: Vec<Core>, ranks: usize) -> Vec<Vec<Core>> {
    if ranks > cores.len() {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    let first_core = |rank: usize| rank * cores.len() / ranks;
    (0..ranks)
        .map(|rank| cores[first_core(rank)..first_core(rank + 1)].to_vec())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_of_a_core_stay_together_while_they_can() {
        let shares = |ranks| {
            share_out((0..4).map(|core| vec![core, core + 4]).collect(), ranks)
                .iter()
                .map(|it| it.concat())
                .collect::<Vec<_>>()
        };
        assert_eq!(shares(2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(shares(3), [&[0, 4][..], &[1, 5], &[2, 6, 3, 7]]);
        assert_eq!(shares(8).concat(), [0, 4, 1, 5, 2, 6, 3, 7]);
    }
}
