//! Divides the CPUs that the agent may use among its ranks, along the machine's topology.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rmpi_control::{system, text};

use crate::args::BindTo;

/// The CPUs of each rank, which are none if it is not bound; and claims to hold while the ranks run.
pub fn plan(bind_to: BindTo, ranks: usize) -> (Vec<Vec<usize>>, Vec<UnixDatagram>) {
    let cpus = system::allowed_cpus();
    if bind_to == BindTo::None || ranks > cpus.len() {
        return (vec![Vec::new(); ranks], Vec::new());
    }
    let mut located: Vec<_> = cpus.into_iter().map(|cpu| (location(cpu), cpu)).collect();
    located.sort();
    let shares = share_out(
        text::group(located)
            .into_iter()
            .map(|(_, threads)| threads)
            .collect(),
        ranks,
    );
    if bind_to == BindTo::Auto {
        return (
            shares.iter().map(|cores| cores.concat()).collect(),
            Vec::new(),
        );
    }
    // Holding a core's name tells other jobs on the node to pick another one.
    let claim = |core: &[usize]| {
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!(
            "rmpi-core-{}",
            core[0]
        ))?)
    };
    let mut claims = Vec::new();
    let mut pick = |cores: &Vec<Vec<usize>>| {
        cores
            .iter()
            .find(|core| claim(core).map(|it| claims.push(it)).is_ok())
            .cloned()
            .unwrap_or_else(|| cores.concat())
    };
    (shares.iter().map(&mut pick).collect(), claims)
}

/// A CPU's socket, last-level cache and core, each known by its lowest CPU.
fn location(cpu: usize) -> [usize; 3] {
    [
        "topology/core_siblings_list",
        "cache/index3/shared_cpu_list",
        "topology/thread_siblings_list",
    ]
    .map(|file| {
        let list = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}"))
            .unwrap_or_default();
        list.split(|c: char| !c.is_ascii_digit())
            .next()
            .and_then(|first| first.parse().ok())
            .unwrap_or(cpu)
    })
}

/// Gives each rank neighbouring cores. A core's threads are parted only if there are too few cores.
fn share_out(cores: Vec<Vec<usize>>, ranks: usize) -> Vec<Vec<Vec<usize>>> {
    let units = if ranks <= cores.len() {
        cores
    } else {
        cores.concat().into_iter().map(|cpu| vec![cpu]).collect()
    };
    (0..ranks)
        .map(|rank| units[rank * units.len() / ranks..(rank + 1) * units.len() / ranks].to_vec())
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
