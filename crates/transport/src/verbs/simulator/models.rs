//! Makes up adapters, whose every property comes from a seed.

use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::settings::Settings;
use rmpi_verbs::ports::{LOCKED_BYTES, Port};
use rmpi_verbs::{Address, Probe};

use super::adapter::Adapter;
use super::fabric::{Fabric, Model};
use crate::verbs::memory::costs::{Costs, Timing};
use crate::verbs::path::Local;
use crate::verbs::port::{Clock, Job};
use crate::verbs::transport::Verbs;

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
    let is_infiniband = setup != Setup::Roce;
    let gid = if is_infiniband {
        Ipv6Addr::new(0xfe80, 0, 0, 0, 1, 1, 1, index as u16)
    } else {
        Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0xa00, index as u16)
    };
    let probe = Probe {
        address: Address {
            is_infiniband,
            needs_global_route: !is_infiniband || is_guest && random.bool(),
            lid: if is_infiniband { index as u16 + 1 } else { 0 },
            gid: gid.octets(),
            is_roce_v2: !is_infiniband,
            pkey: 0x800b,
            mtu: [256, 1024, 2048, 4096, 4096][random.usize(..5)],
            max_reads: [0, 1, 16, 16, 128][random.usize(..5)],
            queue_number: 0,
        },
        gid_index: if is_infiniband { 0 } else { random.u8(3..9) },
        pkey_index: if is_guest { random.u16(..3) } else { 0 },
        has_shared_receive_queue: true,
        max_message_bytes: [100_000, 1 << 30][random.usize(..2)],
        lock_limit: [None, Some(8 << 20), Some(LOCKED_BYTES)][random.usize(..3)],
    };
    Model {
        probe,
        max_inline_bytes: [0, 64, 400][random.usize(..3)],
    }
}

/// Opens the adapter of one rank. For two ranks in three, registering is faster than copying.
pub fn verbs(fabric: &Arc<Mutex<Fabric>>, job: Job, clock: Clock) -> Verbs<Adapter> {
    let probe = fabric.lock().unwrap().models[job.rank].probe;
    let port = Port {
        is_infiniband: probe.address.is_infiniband,
        ..Port::default()
    };
    let local = Local::new(&port, probe, &Settings::default());
    let adapter = Adapter {
        fabric: fabric.clone(),
        index: job.rank,
    };
    let timing = Timing {
        register: Duration::from_secs((job.rank % 3 == 2).into()),
        deregister: Duration::ZERO,
    };
    let mut verbs = Verbs::new(adapter, local, job, clock).unwrap();
    verbs.registry.costs = Costs::new(100_000, timing, timing, Duration::from_millis(10), 1 << 20);
    verbs
}
