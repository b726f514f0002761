//! Finds the ports that work, but badly: with errors, in a narrow slot, or unlike those of the other hosts.

use rmpi_control::text;
use rmpi_verbs::Probe;

use crate::protocol::RdmaPort;

/// The ports of a host that a job would use.
pub struct Adapters<'a> {
    pub host: &'a str,
    pub ports: Vec<(&'a RdmaPort, &'a Probe)>,
}

/// Something in which hosts should be alike.
struct Property {
    /// A number of which more is better, and its text.
    of: fn(&RdmaPort, &Probe) -> Option<(u64, String)>,
    remedy: &'static str,
}

const PROPERTIES: [Property; 5] = [
    Property {
        of: |it, _| Some((it.port.mbit_per_s(), format!("{} Gb/s", it.port.gbit_per_s))),
        remedy: "Check the cable and the switch port.",
    },
    Property {
        of: |_, probe| {
            Some((
                probe.address.mtu.into(),
                format!("an MTU of {}", probe.address.mtu),
            ))
        },
        remedy: "Give all ports the same MTU. On RoCE it follows from that of the network interface.",
    },
    Property {
        of: |it, _| Some((0, format!("firmware {}", it.health.firmware.as_ref()?))),
        remedy: "Install the same firmware on all adapters of a model.",
    },
    Property {
        of: |it, _| {
            it.health
                .pcie
                .map(|pcie| (pcie.mbit_per_s(), format!("PCIe {pcie}")))
        },
        remedy: PCIE_REMEDY,
    },
    Property {
        of: |_, probe| match probe.lock_limit.map(|bytes| bytes as u64) {
            Some(bytes) => Some((bytes, format!("a lock limit of {}", text::bytes(bytes)))),
            None => Some((u64::MAX, "no lock limit".into())),
        },
        remedy: "Give all hosts the same `ulimit -l` (memlock in /etc/security/limits.conf).",
    },
];

const PCIE_REMEDY: &str = "Reseat the adapter, or move it to a better slot.";

/// Each problem with its remedy, and its host.
pub fn problems<'a>(hosts: &[Adapters<'a>]) -> Vec<(String, &'a str)> {
    let mut problems = Vec::new();
    for Adapters { host, ports } in hosts {
        let own = ports.iter().flat_map(|(port, _)| defects(port));
        problems.extend(own.map(|problem| (problem, *host)));
    }
    // Of several ports, a job takes the fastest.
    let fastest = |it: &Adapters<'a>| {
        Some((
            it.host,
            *it.ports.iter().max_by_key(|(it, _)| it.port.mbit_per_s())?,
        ))
    };
    for property in PROPERTIES {
        let value = |(host, (port, probe))| Some(((property.of)(port, probe)?, host));
        let mut groups = text::group(hosts.iter().filter_map(fastest).filter_map(value));
        // The norm is what most hosts have, and in a tie the better value.
        groups.sort_by_key(|(value, hosts)| (hosts.len(), value.clone()));
        let Some(((_, norm), _)) = groups.pop() else {
            continue;
        };
        for ((_, value), hosts) in groups {
            let problem = format!(
                "{value}, where other hosts have {norm}\n  {}",
                property.remedy
            );
            problems.extend(hosts.into_iter().map(|host| (problem.clone(), host)));
        }
    }
    problems
}

/// What is wrong with a port, whatever the others are like.
fn defects(RdmaPort { port, health, .. }: &RdmaPort) -> Vec<String> {
    let mut defects = Vec::new();
    if !health.errors.is_empty() {
        let counts: Vec<String> = health
            .errors
            .iter()
            .map(|(name, count)| format!("{name} {count}"))
            .collect();
        defects.push(format!(
            "{port} has counted errors: {}\n  Reseat or replace its cable. Then reset the counters, with `perfquery -R`.",
            counts.join(", ")
        ));
    }
    if let (Some(pcie), Some(best)) = (health.pcie, health.best_pcie)
        && pcie.mbit_per_s() < best.mbit_per_s().min(port.mbit_per_s())
    {
        defects.push(format!(
            "{port} is on PCIe {pcie}, which is too slow for {} Gb/s, and could have {best}\n  {PCIE_REMEDY}",
            port.gbit_per_s
        ));
    }
    defects
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rmpi_verbs::Address;
    use rmpi_verbs::health::Health;
    use rmpi_verbs::ports::discover_in;

    use super::*;

    const HEALTHY: [(&str, &str); 11] = [
        ("node_type", "1: CA"),
        ("fw_ver", "20.39.1002"),
        ("ports/1/rate", "200 Gb/sec (4X HDR)"),
        ("ports/1/counters/symbol_error", "3"),
        ("ports/1/counters/link_downed", "1"),
        ("device/current_link_width", "16"),
        ("device/max_link_width", "16"),
        ("device/current_link_speed", "16.0 GT/s PCIe"),
        ("device/max_link_speed", "16.0 GT/s PCIe"),
        ("mtu", "4096"),
        ("memlock", "unlimited"),
    ];

    /// A port from made-up sysfs files, in which `changed` replaces one. The last two stand in for the probe.
    fn port(changed: Option<(&str, &str)>) -> (RdmaPort, Probe) {
        let root = tempfile::tempdir().unwrap();
        let path = |file: &str| root.path().join("mlx5_0").join(file);
        for (file, text) in HEALTHY.into_iter().chain(changed) {
            fs::create_dir_all(path(file).parent().unwrap()).unwrap();
            fs::write(path(file), text).unwrap();
        }
        let number = |file| {
            fs::read_to_string(path(file))
                .unwrap()
                .parse::<usize>()
                .ok()
        };
        let probe = Probe {
            address: Address {
                mtu: number("mtu").unwrap() as u16,
                ..Address::default()
            },
            gid_index: 0,
            pkey_index: 0,
            has_shared_receive_queue: true,
            max_message_bytes: 0,
            lock_limit: number("memlock"),
        };
        let port = discover_in(root.path()).remove(0);
        let health = Health::of(&port);
        (
            RdmaPort {
                port,
                probe: None,
                health,
            },
            probe,
        )
    }

    /// The problems of five hosts, of which c has the change.
    fn problems_with(changed: Option<(&str, &str)>) -> Vec<String> {
        let hosts =
            ["a", "b", "c", "d", "e"].map(|host| (host, port(changed.filter(|_| host == "c"))));
        let adapters = hosts.each_ref().map(|(host, (port, probe))| Adapters {
            host,
            ports: vec![(port, probe)],
        });
        problems(&adapters)
            .iter()
            .map(|(problem, host)| format!("{host}: {problem}"))
            .collect()
    }

    #[test]
    fn exactly_the_faulty_host_is_named() {
        assert_eq!(problems_with(None), [""; 0]);
        for (file, text, words) in [
            (
                "ports/1/counters/symbol_error",
                "65535",
                "symbol_error 65535",
            ),
            ("ports/1/counters/link_downed", "40", "link_downed 40"),
            (
                "device/current_link_width",
                "4",
                "x4 at 16 GT/s, which is too slow",
            ),
            (
                "device/current_link_speed",
                "2.5 GT/s PCIe",
                "x16 at 2.5 GT/s, which is too slow",
            ),
            (
                "ports/1/rate",
                "50 Gb/sec (1X HDR)",
                "50 Gb/s, where other hosts have 200",
            ),
            (
                "ports/1/rate",
                "400 Gb/sec (4X NDR)",
                "400 Gb/s, where other hosts have 200",
            ),
            ("fw_ver", "20.28.1", "firmware 20.28.1, where"),
            ("mtu", "1024", "an MTU of 1024, where"),
            ("memlock", "67108864", "a lock limit of 64 MiB, where"),
        ] {
            let problems = problems_with(Some((file, text)));
            assert!(
                problems[0].contains(words) && problems.iter().all(|it| it.starts_with("c: ")),
                "{problems:?}"
            );
        }
    }
}
