//! A port's address. Its GID and P_Key are chosen by what they are, since their positions differ from node to node.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::ports::{Gid, Port};

const FULL_MEMBER: u16 = 0x8000;

/// What another rank needs to reach this one.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default)]
pub struct Address {
    /// Whether the link layer is InfiniBand.
    pub is_infiniband: bool,
    /// Set on RoCE, and on virtual functions that cannot be reached by LID alone.
    pub needs_global_route: bool,
    /// Zero on RoCE.
    pub lid: u16,
    /// One of the port's GIDs.
    pub gid: [u8; 16],
    /// Whether that GID is for RoCE v2.
    pub is_roce_v2: bool,
    /// The partition.
    pub pkey: u16,
    /// The longest packet.
    pub mtu: u16,
    /// Reads that a connection may have outstanding, whether it asks for them or serves them.
    pub max_reads: u8,
    /// The UD queue pair's number.
    pub queue_number: u32,
}

impl Address {
    /// This address without the parts that [`Self::obstacle`] does not depend on, so that alike ports give the same.
    pub fn class(mut self) -> Self {
        let is_ipv4 = Ipv6Addr::from(self.gid).to_canonical().is_ipv4();
        let kept_bytes = match (self.pkey & FULL_MEMBER, self.is_infiniband) {
            (0, _) => self.gid.len(),
            // The subnet prefix.
            (_, true) => 8,
            // The prefix that marks an IPv4 address.
            _ if is_ipv4 => 12,
            _ => 0,
        };
        self.gid[kept_bytes..].fill(0);
        Self {
            lid: 0,
            queue_number: 0,
            ..self
        }
    }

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

/// RoCE v2 with IPv4 is best, then v2 with IPv6, then v1.
pub(crate) fn choose_gid(port: &Port, gids: &[Gid], index: Option<u8>) -> Result<Gid, String> {
    let gid = match index {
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
    gid.copied().ok_or_else(|| {
        let known: Vec<String> = gids
            .iter()
            .map(|gid| format!("{} is {}", gid.index, gid.address))
            .collect();
        format!(
            "{port} has no such GID ({})\n  Give its interface an address, or correct RMPI_GID_INDEX.",
            known.join(", ")
        )
    })
}

/// The index and the value of the first key with full membership, since two limited members cannot talk to each other.
/// It reads no further than that: each entry costs a query of the firmware.
pub(crate) fn choose_pkey(
    port: &Port,
    table: impl Iterator<Item = u16>,
    wanted: Option<u16>,
) -> Result<(u16, u16), String> {
    let mut limited = None;
    let mut known = Vec::new();
    for (index, key) in (0..=u16::MAX).zip(table).filter(|(_, key)| *key != 0) {
        let is_named = wanted.is_some_and(|wanted| key | FULL_MEMBER == wanted | FULL_MEMBER);
        if key > FULL_MEMBER && (is_named || wanted.is_none()) {
            return Ok((index, key));
        } else if is_named {
            limited.get_or_insert((index, key));
        }
        known.push(format!("{key:#06x}"));
    }
    limited.ok_or_else(|| {
        format!(
            "{port} has no usable P_Key among {}\n  Ask for full membership of a partition, or set RMPI_PKEY.",
            known.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn a_gid_is_chosen_by_content_unless_it_is_named() {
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
        let chosen = |index| choose_gid(&Port::default(), &gids, index).map(|gid| gid.index);
        assert_eq!([chosen(None), chosen(Some(1))], [Ok(5), Ok(1)]);
        assert!(chosen(Some(2)).unwrap_err().contains("RMPI_GID_INDEX"));
    }

    #[test]
    fn the_pkey_table_is_read_up_to_the_first_good_key() {
        let chosen = |wanted| {
            let mut table = [0x7fff, 0x8000, 0x800b, 0x8002].into_iter();
            let key = choose_pkey(&Port::default(), &mut table, wanted);
            key.map(|(index, _)| (index, table.len()))
        };
        assert_eq!(
            [chosen(None), chosen(Some(2)), chosen(Some(0x7fff))],
            [Ok((2, 1)), Ok((3, 0)), Ok((0, 0))]
        );
        assert!(chosen(Some(9)).unwrap_err().contains("RMPI_PKEY"));
    }
}
