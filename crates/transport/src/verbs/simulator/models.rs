//! Makes up adapters, whose every property comes from a seed.

use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rmpi_control::ports::{Gid, LOCKED_BYTES, Port};
use rmpi_control::settings::Settings;

use super::adapter::{Adapter, Fabric, Model};
use crate::verbs::addressing::Local;
use crate::verbs::device::PortAttributes;
use crate::verbs::state::{Clock, Job, Verbs};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Setup {
    Infiniband,
    Roce,
    /// Guests on InfiniBand: some need a global route, and their P_Key tables differ.
    VirtualFunctions,
}

impl Setup {
    pub const ALL: [Self; 3] = [Self::Infiniband, Self::Roce, Self::VirtualFunctions];
}

pub fn model(setup: Setup, index: usize, random: &mut Rng) -> Model {
    let is_guest = setup == Setup::VirtualFunctions;
    let gid = |index, address: Ipv6Addr, is_v2| Gid {
        index,
        address,
        is_v2,
    };
    let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 1, 1, 1, index as u16);
    let ipv4 = Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0xa00, index as u16);
    let gids = match setup {
        Setup::Roce => vec![
            gid(0, link_local, false),
            gid(1, link_local, true),
            gid(2, ipv4, false),
            gid(random.u8(3..9), ipv4, true),
        ],
        _ => vec![gid(0, link_local, false)],
    };
    let pkey_index = if is_guest { random.usize(..3) } else { 0 };
    let pkeys = [&[0x7fff, 0][..pkey_index], &[0x800b]].concat();
    let attributes = PortAttributes {
        mtu: [256, 1024, 2048, 4096, 4096][random.usize(..5)],
        needs_global_route: is_guest && random.bool(),
        max_message_bytes: [100_000, 1 << 30][random.usize(..2)],
        max_reads: [0, 1, 16, 128][random.usize(..4)],
        lock_limit: [None, Some(8 << 20), Some(LOCKED_BYTES)][random.usize(..3)],
    };
    let best = gids[gids.len() - 1];
    let is_infiniband = setup != Setup::Roce;
    let lid = if is_infiniband { index as u16 + 1 } else { 0 };
    let max_inline_bytes = [0, 64, 400][random.usize(..3)];
    Model {
        is_infiniband,
        lid,
        gid: best.address.octets(),
        gid_index: best.index,
        pkey_index: pkey_index as u16,
        max_inline_bytes,
        attributes,
        gids,
        pkeys,
    }
}

/// Opens the adapter of one rank.
pub fn verbs(fabric: &Arc<Mutex<Fabric>>, job: Job, clock: Clock) -> Verbs<Adapter> {
    let model = fabric.lock().unwrap().models[job.rank].clone();
    let port = Port {
        is_infiniband: model.is_infiniband,
        lid: model.lid,
        ..Port::default()
    };
    let local = Local::choose(
        &port,
        &model.gids,
        &model.pkeys,
        model.attributes,
        &Settings::default(),
    )
    .unwrap();
    Verbs::new(
        Adapter {
            fabric: fabric.clone(),
            index: job.rank,
        },
        local,
        job,
        clock,
    )
    .unwrap()
}
