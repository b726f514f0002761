//! Chooses a port, a GID, a P_Key and an MTU by what they are, since their positions differ from node to node.

use std::net::Ipv6Addr;

use rmpi_control::ports::{Gid, Port};
use rmpi_control::settings::Settings;
use serde::{Deserialize, Serialize};

use super::device::{GlobalRoute, Path, PortAttributes};
use crate::tuning::RC_READS;

const FULL_MEMBER: u16 = 0x8000;

/// The fastest active port, and of those one near `cpus`.
pub fn choose_port<'a>(
    ports: &'a [Port],
    settings: &Settings,
    cpus: &[usize],
) -> Result<&'a Port, String> {
    let named: Vec<&Port> = ports
        .iter()
        .filter(|port| settings.device.as_ref().is_none_or(|it| it.includes(port)))
        .collect();
    let is_near = |port: &Port| {
        cpus.iter().all(|cpu| {
            port.near_cpus
                .iter()
                .any(|(first, last)| (first..=last).contains(&cpu))
        })
    };
    // In a cloud guest, an Ethernet adapter of the same speed may stand beside the InfiniBand one.
    // Positive floats order as their bits do, and comparing those raises no floating-point flag.
    let merit = |port: &&&Port| (port.gbit_per_s.to_bits(), port.is_infiniband, is_near(port));
    let best = named
        .iter()
        .rev()
        .filter(|port| port.is_active())
        .max_by_key(merit);
    best.copied().ok_or_else(|| {
        let known: Vec<String> = ports.iter().map(Port::to_string).collect();
        let device = settings
            .device
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let missing = || {
            format!(
                "there is no RDMA port {device}\n  Pass --device one of: {}.",
                known.join(", ")
            )
        };
        named
            .iter()
            .find_map(|port| port.trouble())
            .unwrap_or_else(missing)
    })
}

/// What another rank needs to reach this one.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Address {
    pub is_infiniband: bool,
    pub needs_global_route: bool,
    pub lid: u16,
    pub gid: [u8; 16],
    pub is_roce_v2: bool,
    pub pkey: u16,
    pub mtu: u16,
    pub max_reads: u8,
    /// The UD queue pair's number.
    pub queue_number: u32,
}

impl Address {
    /// Why no packet can go between the two ports, if that is so. The fabric itself would drop them without a word.
    pub fn obstacle(&self, other: &Self) -> Option<String> {
        let ours = Ipv6Addr::from(self.gid).to_canonical();
        let theirs = Ipv6Addr::from(other.gid).to_canonical();
        let are_both_limited = (self.pkey | other.pkey) & FULL_MEMBER == 0 && ours != theirs;
        Some(if self.is_infiniband != other.is_infiniband {
            "are not both InfiniBand or both RoCE\n  Choose ports of one fabric with --device."
                .into()
        } else if self.is_infiniband && self.gid[..8] != other.gid[..8] {
            // A router's LID would have to come from the subnet administrator.
            format!(
                "are in different subnets ({ours} and {theirs})\n  Choose ports of one subnet with --device."
            )
        } else if self.is_roce_v2 != other.is_roce_v2 || ours.is_ipv4() != theirs.is_ipv4() {
            let advice = "Give both interfaces an IPv4 address, or set RMPI_GID_INDEX.";
            format!("use different kinds of RoCE ({ours} and {theirs})\n  {advice}")
        } else if (self.pkey ^ other.pkey) & !FULL_MEMBER != 0 || are_both_limited {
            let advice = "Set RMPI_PKEY to a partition in which the hosts are full members.";
            format!(
                "cannot talk with P_Keys {:#06x} and {:#06x}\n  {advice}",
                self.pkey, other.pkey
            )
        } else {
            return None;
        })
    }
}

/// This rank's side of every path.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub address: Address,
    pub pkey_index: u16,
    pub gid_index: u8,
    service_level: u8,
    traffic_class: u8,
}

impl Local {
    pub fn choose(
        port: &Port,
        gids: &[Gid],
        pkeys: &[u16],
        attributes: PortAttributes,
        settings: &Settings,
    ) -> Result<Self, String> {
        let gid = match settings.gid_index {
            Some(index) => gids.iter().find(|gid| gid.index == index),
            None if port.is_infiniband => gids.first(),
            None => gids.iter().min_by_key(|gid| {
                (
                    !gid.is_v2,
                    gid.address.to_ipv4_mapped().is_none(),
                    gid.address.is_unicast_link_local(),
                )
            }),
        };
        let gid = gid.ok_or_else(|| {
            let known: Vec<String> = gids.iter().map(|gid| format!("{} is {}", gid.index, gid.address)).collect();
            format!(
                "{port} has no such GID ({})\n  Give its interface an address, or correct RMPI_GID_INDEX.",
                known.join(", ")
            )
        })?;
        // Two limited members of a partition cannot talk to each other.
        let is_wanted = |key: &u16| match settings.pkey {
            Some(wanted) => key | FULL_MEMBER == wanted | FULL_MEMBER,
            None => *key > FULL_MEMBER,
        };
        let wanted = (0..).zip(pkeys).filter(|(_, key)| is_wanted(key));
        let (pkey_index, &pkey) = wanted.min_by_key(|(_, key)| **key < FULL_MEMBER).ok_or_else(|| {
            let known: Vec<String> = pkeys.iter().filter(|key| **key != 0).map(|key| format!("{key:#06x}")).collect();
            format!(
                "{port} has no usable P_Key among {}\n  Ask for full membership of a partition, or set RMPI_PKEY.",
                known.join(", ")
            )
        })?;
        let address = Address {
            is_infiniband: port.is_infiniband,
            needs_global_route: !port.is_infiniband || attributes.needs_global_route,
            lid: port.lid,
            gid: gid.address.octets(),
            is_roce_v2: gid.is_v2,
            pkey,
            mtu: attributes.mtu.min(settings.mtu.unwrap_or(usize::MAX)) as u16,
            max_reads: attributes.max_reads.min(RC_READS),
            queue_number: 0,
        };
        let Settings {
            service_level,
            traffic_class,
            ..
        } = *settings;
        Ok(Self {
            address,
            pkey_index,
            gid_index: gid.index,
            service_level,
            traffic_class,
        })
    }

    pub fn path_to(&self, remote: &Address) -> Path {
        let is_global = self.address.needs_global_route || remote.needs_global_route;
        let route = GlobalRoute {
            gid: remote.gid,
            source_gid_index: self.gid_index,
            hop_limit: 64,
            traffic_class: self.traffic_class,
        };
        Path {
            lid: remote.lid,
            service_level: self.service_level,
            global: is_global.then_some(route),
        }
    }

    pub fn reads_with(&self, remote: &Address) -> u8 {
        self.address.max_reads.min(remote.max_reads)
    }

    pub fn mtu_to(&self, remote: &Address) -> usize {
        self.address.mtu.min(remote.mtu).max(256).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, state: &str, gbit_per_s: f64, near: (usize, usize)) -> Port {
        Port {
            device: device.into(),
            number: 1,
            state: state.into(),
            gbit_per_s,
            near_cpus: vec![near],
            ..Port::default()
        }
    }

    #[test]
    fn the_fastest_active_port_wins_and_then_the_nearest() {
        let ports = [
            port("slow", "ACTIVE", 25.0, (0, 7)),
            port("left", "ACTIVE", 100.0, (0, 3)),
            port("right", "ACTIVE", 100.0, (4, 7)),
            port("dead", "DOWN", 200.0, (0, 7)),
        ];
        let chosen = |device: Option<&str>, cpus: &[usize]| {
            let settings = Settings {
                device: device.map(|name| name.parse().unwrap()),
                ..Settings::default()
            };
            choose_port(&ports, &settings, cpus).map(|port| port.device.as_str())
        };
        assert_eq!(
            [
                chosen(None, &[1]),
                chosen(None, &[5]),
                chosen(None, &[1, 5])
            ],
            ["left", "right", "left"].map(Ok)
        );
        assert_eq!(chosen(Some("slow:1"), &[1]), Ok("slow"));
        assert!(
            chosen(Some("dead"), &[1])
                .unwrap_err()
                .contains("dead:1 is down")
        );
        assert!(
            chosen(Some("left:2"), &[1])
                .unwrap_err()
                .contains("one of: slow:1, left:1")
        );
    }

    #[test]
    fn ports_that_cannot_talk_are_named_at_once() {
        let address = |is_infiniband, gid: &str, pkey| Address {
            is_infiniband,
            needs_global_route: false,
            lid: 1,
            gid: gid.parse::<Ipv6Addr>().unwrap().octets(),
            is_roce_v2: !is_infiniband,
            pkey,
            mtu: 4096,
            max_reads: 1,
            queue_number: 1,
        };
        let full = address(true, "fe80::1", 0x800b);
        let limited = address(true, "fe80::2", 0x000b);
        let roce = address(false, "::ffff:10.0.0.1", 0xffff);
        assert_eq!(
            [
                full.obstacle(&limited),
                limited.obstacle(&limited),
                roce.obstacle(&roce)
            ],
            [None, None, None]
        );
        for (one, other, message) in [
            (full, roce, "not both InfiniBand"),
            (full, address(true, "fec0::1", 0x800b), "different subnets"),
            (
                full,
                address(true, "fe80::3", 0xffff),
                "P_Keys 0x800b and 0xffff",
            ),
            (limited, address(true, "fe80::3", 0x000b), "RMPI_PKEY"),
            (
                roce,
                address(false, "fe80::3", 0xffff),
                "(10.0.0.1 and fe80::3)",
            ),
            (
                roce,
                Address {
                    is_roce_v2: false,
                    ..roce
                },
                "different kinds of RoCE",
            ),
        ] {
            assert!(one.obstacle(&other).unwrap().contains(message), "{message}");
        }
    }

    #[test]
    fn overrides_win_and_are_checked() {
        let gid = |index, address: &str, is_v2| Gid {
            index,
            address: address.parse().unwrap(),
            is_v2,
        };
        let gids = [
            gid(0, "::ffff:10.0.0.1", false),
            gid(1, "fe80::1", true),
            gid(5, "::ffff:10.0.0.1", true),
        ];
        let attributes = PortAttributes {
            mtu: 4096,
            needs_global_route: false,
            max_message_bytes: 1 << 30,
            max_reads: 16,
            lock_limit: None,
        };
        let chosen = |gid_index, pkey, mtu| {
            let settings = Settings {
                gid_index,
                pkey,
                mtu,
                ..Settings::default()
            };
            let local = Local::choose(
                &Port::default(),
                &gids,
                &[0x7fff, 0x8000, 0x800b, 0x8002],
                attributes,
                &settings,
            )?;
            Ok::<_, String>((local.gid_index, local.pkey_index, local.address.mtu))
        };
        assert_eq!(chosen(None, None, None), Ok((5, 2, 4096)));
        assert_eq!(chosen(Some(1), Some(2), Some(1024)), Ok((1, 3, 1024)));
        assert!(
            chosen(Some(2), None, None)
                .unwrap_err()
                .contains("RMPI_GID_INDEX")
        );
        assert!(
            chosen(None, Some(9), None)
                .unwrap_err()
                .contains("RMPI_PKEY")
        );
    }
}
