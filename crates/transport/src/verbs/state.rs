//! What one rank keeps of the job, of its port and of the messages under way.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;

use rmpi_control::gate::Secret;
use rmpi_control::message::{RdmaSummary, Volume};
use rmpi_control::settings::VerbsMode;
use rmpi_verbs::Address;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::device::{Completion, Device, Path};
use super::endpoint::Endpoint;
use super::memory::Registry;
use super::path::Local;
use super::peer::{Arrival, Connection, Peer};
use super::pool::{Sizes, Slot};
use super::transfer::{Bursts, Exposed, Get, Source};
use crate::fault::Fault;
use crate::peer_table::PeerTable;
use crate::span::RawSpan;

/// The time since start-up, which the simulator makes up. A frame on RC does not read it unless a timer is running.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// What never changes during a job.
pub struct Job {
    pub rank: usize,
    pub size: usize,
    pub secret: Secret,
    pub mode: VerbsMode,
    pub rc_limit: usize,
    /// Why there must be no registration cache.
    pub cache_veto: Option<&'static str>,
    pub port: String,
}

impl Job {
    /// With its top bit set, a Q_Key would need privilege.
    pub fn qkey(&self) -> u32 {
        self.secret.fabric_seed as u32 >> 1
    }

    fn sizes(&self, local: &Local) -> Result<Sizes, Fault> {
        let peers = self.size - 1;
        let (wanted, needed) = match (self.mode, local.probe.has_shared_receive_queue) {
            (VerbsMode::Hybrid, true) => (self.rc_limit.min(peers), 0),
            (VerbsMode::Rc, true) => (peers, peers),
            (VerbsMode::Rc, false) => {
                let problem = "RC needs a shared receive queue, and the adapter has none\n  \
                               Pass --transport shm,verbs to use UD.";
                return Err(self.port_fault(problem));
            }
            _ => (0, 0),
        };
        Ok(Sizes::new(local.probe.lock_limit, wanted, needed))
    }

    pub fn unreachable(&self, rank: usize, error: impl Display) -> Fault {
        let advice = "Check the ports, cables and firewalls of both hosts; `rmpirun --check` shows their ports.";
        Fault::towards(rank, format!("{}: {error}\n  {advice}", self.port))
    }

    pub fn port_fault(&self, error: impl Display) -> Fault {
        format!("{}: {error}", self.port).into()
    }
}

/// A frame that waits for the rank's next poll. Those from both kinds of queue pair pass through here, in order.
#[derive(Clone, Copy)]
pub enum Ready {
    Frame(Arrival),
    /// Its payload is still in its sender's memory.
    ZeroCopy(Arrival),
    /// It found no receive, so this get brings its payload into the transport's memory.
    Fetched(Arrival, usize),
}

/// Anything else that waits for the rank's next poll.
#[derive(Clone, Copy)]
pub enum Notice {
    /// Bytes of a get that has no target.
    Data {
        token: usize,
        offset: usize,
        bytes: RawSpan,
        holder: Holder,
    },
    GetDone(usize),
    PutDone(usize),
}

/// The part of the pool that some bytes are in.
#[derive(Clone, Copy)]
pub enum Holder {
    Slot(Arrival),
    BounceBuffer(usize),
}

pub struct Verbs<D> {
    /// First, so that the device has stopped when the memory of a get is freed.
    pub endpoint: Endpoint<D>,
    pub registry: Registry,
    pub job: Job,
    pub clock: Clock,
    pub local: Local,
    /// Gives a rank's address, at first contact.
    pub look_up: Box<dyn Fn(usize) -> Result<Address, Fault> + Send>,
    pub peers: PeerTable<Peer>,
    /// Since when the port has been down, or without its address.
    pub outage_since: Option<Duration>,

    /// The rank behind each RC queue pair, by its number.
    pub rc_peers: FxHashMap<u32, usize>,
    pub connections_made: u32,
    /// Receives of closed connections whose frames the rank has yet to take. A new connection would need them.
    pub orphaned_receives: u32,
    /// Datagrams to and from peers without a connection. It is the clock by which a connection grows stale.
    pub unconnected_datagrams: u64,
    /// The peer whose connection is being given back, and the one that it is for.
    pub eviction: Option<(usize, usize)>,

    pub address_handles: FxHashMap<Path, usize>,
    /// Peers with a timer running, and a time no later than the earliest.
    pub timed_peers: Vec<usize>,
    pub deadline: Option<Duration>,
    /// UD receive slots whose datagrams have not been dealt with.
    pub held_datagrams: usize,
    pub spare_bodies: Vec<Vec<u8>>,
    /// The ranks whose `Hello` has come.
    pub greeters: Vec<usize>,

    pub completions: Vec<Completion>,
    pub ready: VecDeque<Ready>,
    pub notices: VecDeque<Notice>,
    /// Receive slots that have been dealt with, and wait to be posted together.
    pub spent_ud_slots: Vec<Slot>,
    pub spent_rc_slots: Vec<Arrival>,
    /// The peers for which the transport has work of its own.
    pub busy_peers: Vec<usize>,

    pub gets: Slab<Get>,
    /// By the id of their remote regions.
    pub sources: Slab<Source>,
    pub exposed: Slab<Exposed>,
    pub bursts: Bursts,
    /// Whether a part of a get has arrived since the last poll.
    pub has_progressed: bool,
    /// For how many more turns the progress thread should look out for zero-copy frames.
    pub zero_copy_alert: u32,

    pub ud_volume: Volume,
    pub rc_volume: Volume,
    /// The counts that the registry does not keep.
    pub counts: RdmaSummary,
}

impl<D: Device> Verbs<D> {
    pub fn new(device: D, mut local: Local, job: Job, clock: Clock) -> Result<Self, Fault> {
        let sizes = job.sizes(&local)?;
        let mut endpoint = Endpoint::open(device, &local.probe, job.qkey(), sizes)
            .map_err(|error| job.port_fault(error))?;
        local.probe.address.queue_number = endpoint.ud.number;
        let costs = endpoint.measure(local.mbit_per_s, &clock);
        let lock_limit = local.probe.lock_limit;
        let mut registry = Registry::new(costs, job.cache_veto, lock_limit, sizes.locked_bytes());
        registry.measure_check(&clock);
        Ok(Self {
            registry,
            endpoint,
            peers: PeerTable::new(job.size),
            job,
            clock,
            local,
            look_up: Box::new(|_| Err("no address has been published yet".to_owned().into())),
            outage_since: None,
            rc_peers: FxHashMap::default(),
            connections_made: 0,
            orphaned_receives: 0,
            unconnected_datagrams: 0,
            eviction: None,
            address_handles: FxHashMap::default(),
            timed_peers: Vec::new(),
            deadline: None,
            held_datagrams: 0,
            spare_bodies: Vec::new(),
            greeters: Vec::new(),
            completions: Vec::new(),
            ready: VecDeque::new(),
            notices: VecDeque::new(),
            spent_ud_slots: Vec::new(),
            spent_rc_slots: Vec::new(),
            busy_peers: Vec::new(),
            gets: Slab::new(),
            sources: Slab::new(),
            exposed: Slab::new(),
            bursts: Bursts::default(),
            has_progressed: false,
            zero_copy_alert: 0,
            ud_volume: Volume::default(),
            rc_volume: Volume::default(),
            counts: RdmaSummary::default(),
        })
    }

    pub fn address(&self) -> Address {
        self.local.probe.address
    }

    #[inline]
    pub fn address_of(&mut self, rank: usize) -> Result<Address, Fault> {
        if let Some(address) = self.peer(rank).address {
            return Ok(address);
        }
        let address = (self.look_up)(rank)?;
        Ok(*self.peers[rank].address.insert(address))
    }

    #[inline]
    pub fn peer(&mut self, rank: usize) -> &mut Peer {
        // Sequence numbers start close to their end, so that every job crosses the wrap-around, not only very long ones.
        let first = u32::MAX - u32::from(self.job.secret.fabric_seed as u8 % 32);
        self.peers.get_or_insert_with(rank, || Peer::new(first))
    }

    #[inline]
    pub fn connection(&mut self, rank: usize) -> Option<&mut Connection> {
        self.peers.get_mut(rank)?.connection.as_mut()
    }

    /// The peer, which the next poll will look at for work.
    pub fn busy(&mut self, rank: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peer(rank).is_busy, true) {
            self.busy_peers.push(rank);
        }
        &mut self.peers[rank]
    }

    #[inline]
    pub fn body(&self, arrival: Arrival) -> RawSpan {
        let slot = self.endpoint.pool.slot(arrival.slot).span();
        slot.part(arrival.start..arrival.end)
    }

    /// Gives back the slot of a message that has been dealt with.
    #[inline]
    pub fn release(&mut self, arrival: Arrival) {
        if arrival.slot.is_ud() {
            self.held_datagrams -= 1;
            self.spent_ud_slots.push(arrival.slot);
        } else {
            self.spent_rc_slots.push(arrival);
        }
    }
}
