//! What one rank keeps of the job, of its port and of each peer in use.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;

use rmpi_control::gate::Secret;
use rmpi_control::message::Volume;
use rmpi_control::settings::VerbsMode;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::addressing::{Address, Local};
use super::device::{Action, Completion, Device, Path, QueuePair};
use super::endpoint::{Endpoint, Slot, locked_bytes};
use super::registry::{Registration, Registry};
use super::reliable::{Receiver, Sender};
use crate::fault::Fault;
use crate::frame::Event;
use crate::peer_table::PeerTable;

/// The time since start-up, which the simulator makes up. A path with no timers never reads it.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// What never changes during a job.
pub struct Job {
    pub rank: usize,
    pub size: usize,
    pub secret: Secret,
    pub mode: VerbsMode,
    pub rc_limit: usize,
    pub port: String,
}

impl Job {
    /// With its top bit set, a Q_Key would need privilege.
    pub fn qkey(&self) -> u32 {
        self.secret.fabric_seed as u32 >> 1
    }

    pub fn max_connections(&self) -> usize {
        match self.mode {
            VerbsMode::Hybrid => self.rc_limit.min(self.size - 1),
            VerbsMode::Rc => self.size - 1,
            VerbsMode::Ud => 0,
        }
    }

    pub fn unreachable(&self, rank: usize, error: impl Display) -> Fault {
        let advice = "Check the ports, cables and firewalls of both hosts; `rmpirun --check` shows their ports.";
        Fault::towards(rank, format!("{}: {error}\n  {advice}", self.port))
    }

    pub fn port_fault(&self, error: impl Display) -> Fault {
        format!("{}: {error}", self.port).into()
    }
}

/// Some bytes of a receive slot.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub rank: usize,
    pub slot: Slot,
    pub start: usize,
    pub end: usize,
}

/// What waits for the rank's next poll. Frames from both kinds of queue pair pass through here, in order.
pub enum Ready {
    Frame(Arrival),
    Done(Event<'static>),
}

/// The state of the RC connection to a peer.
#[derive(Clone, Copy)]
pub enum Connection {
    /// None yet, after this many bytes of traffic.
    NotYet(usize),
    /// This side has sent CONNECT.
    Connecting(QueuePair),
    /// The peer can receive on it.
    Connected(QueuePair),
    /// One side has no room for it.
    Refused,
}

pub struct Peer {
    pub connection: Connection,
    pub sender: Sender,
    /// Datagrams wait in it with their kind.
    pub receiver: Receiver<(u16, Arrival)>,
    /// How to send it a datagram.
    pub action: Option<Action>,
    /// Whether it is in [`Verbs::timed_peers`].
    pub has_timer: bool,
}

impl Peer {
    pub fn new(job: &Job) -> Self {
        // Sequence numbers start close to their end, so that every job crosses the wrap-around, not only very long ones.
        let first = u32::MAX - u32::from(job.secret.fabric_seed as u8 % 32);
        Self {
            connection: Connection::NotYet(0),
            sender: Sender::new(first),
            receiver: Receiver::new(first),
            action: None,
            has_timer: false,
        }
    }
}

pub struct Verbs<D> {
    pub endpoint: Endpoint<D>,
    pub job: Job,
    pub clock: Clock,
    pub local: Local,
    pub addresses: Vec<Address>,
    pub peers: PeerTable<Peer>,
    /// The rank behind each RC queue pair, by its number.
    pub rc_peers: FxHashMap<u32, usize>,
    pub address_handles: FxHashMap<Path, usize>,
    /// Peers with a timer running, and a time no later than the earliest.
    pub timed_peers: Vec<usize>,
    pub deadline: Option<Duration>,
    /// UD receive slots that are not posted, since their datagrams have not been handed over yet.
    pub held_datagrams: usize,
    pub spare_bodies: Vec<Vec<u8>>,
    pub completions: Vec<Completion>,
    pub ready: VecDeque<Ready>,
    pub registry: Registry,
    /// By the id of their remote regions.
    pub regions: Slab<Registration>,
    pub ud_volume: Volume,
    pub rc_volume: Volume,
}

impl<D: Device> Verbs<D> {
    pub fn new(device: D, mut local: Local, job: Job, clock: Clock) -> Result<Self, Fault> {
        let endpoint = Endpoint::open(device, local.pkey_index, job.qkey(), job.max_connections())
            .map_err(|error| job.port_fault(error))?;
        local.address.queue_number = endpoint.ud.number;
        Ok(Self {
            registry: Registry::new(&endpoint.device, locked_bytes(job.max_connections())),
            endpoint,
            clock,
            local,
            addresses: Vec::new(),
            peers: PeerTable::new(job.size),
            job,
            rc_peers: FxHashMap::default(),
            address_handles: FxHashMap::default(),
            timed_peers: Vec::new(),
            deadline: None,
            held_datagrams: 0,
            spare_bodies: Vec::new(),
            completions: Vec::new(),
            ready: VecDeque::new(),
            regions: Slab::new(),
            ud_volume: Volume::default(),
            rc_volume: Volume::default(),
        })
    }

    /// Takes every rank's address.
    pub fn set_addresses(&mut self, addresses: Vec<Address>) -> Result<(), Fault> {
        for (rank, address) in addresses.iter().enumerate() {
            if let Some(obstacle) = self.local.address.obstacle(address) {
                return Err(
                    format!("{} and the port of rank {rank} {obstacle}", self.job.port).into(),
                );
            }
        }
        self.addresses = addresses;
        Ok(())
    }

    pub fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.get_or_insert_with(rank, || Peer::new(&self.job))
    }

    /// Gives back a receive slot whose frame has been dealt with.
    pub fn release(&mut self, slot: Slot) -> Result<(), Fault> {
        self.held_datagrams -= usize::from(slot.is_ud());
        Ok(self.endpoint.repost(slot)?)
    }
}
