//! Frames over InfiniBand or RoCE.
//!
//! One UD queue pair reaches every rank, so a job's size costs no connections. A busy peer is promoted to RC, which
//! needs no software acknowledgements and can move large messages in place. The device is a type parameter and the
//! time an argument, so the simulator runs the very code that ships.

mod addressing;
mod connection;
mod datagram;
mod device;
mod endpoint;
#[cfg(feature = "verbs")]
mod ibverbs;
mod registry;
mod reliable;
#[cfg(any(test, feature = "simulator"))]
pub mod simulator;

use std::collections::VecDeque;
use std::fmt::Display;
use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::gate::Secret;
use rmpi_control::message::{Summary, Volume};
use rmpi_control::ports::Port;
use rmpi_control::settings::{Settings, VerbsMode};
use rustc_hash::FxHashMap;
use slab::Slab;

pub use self::addressing::choose_port;
use self::addressing::{Address, Local};
use self::connection::{Connection, Lane};
use self::device::{Action, Completion, Device, Path};
use self::endpoint::{Endpoint, Request, Slot, Transfer};
use self::registry::{Chunk, Lease, Purpose, Registry};
use self::reliable::{Receiver, Sender};
use crate::network::{Clock, Network, Opened};
use crate::tuning::{
    ALWAYS_EAGER_BYTES, PROMOTION_BYTES, RC_RECEIVES, UD_RECEIVES, VERBS_EAGER_BYTES,
};
use crate::{Bulk, Event, Fault, Header, RawSpan, RawSpanMut, Window};

#[cfg(not(feature = "verbs"))]
pub fn open(_: &mut Bootstrap, _: &Settings, _: VerbsMode, port: &Port) -> Result<Opened, Fault> {
    let advice = "Turn on rmpi's `verbs` feature in Cargo.toml (see \"On a cluster\" in rmpi's README), or pass \
                  --transport shm,tcp.\n  For rmpi-bench or the C library, install with --features verbs.";
    Err(format!("every node has an RDMA port, here {port}, but this program was built without verbs\n  {advice}")
        .into())
}

#[cfg(feature = "verbs")]
pub fn open(
    link: &mut Bootstrap,
    settings: &Settings,
    mode: VerbsMode,
    port: &Port,
) -> Result<Opened, Fault> {
    let rmpi_control::message::Welcome {
        rank, size, secret, ..
    } = *link.welcome();
    let mut device = ibverbs::Adapter::open(port).map_err(|error| {
        format!("{port}: {error}\n  Install its provider (ibverbs-providers) and allow access to /dev/infiniband, or pass --transport shm,tcp.")
    })?;
    let local = Local::choose(port, &port.gids(), &port.pkeys(), device.facts(), settings)?;
    device.watch_address(local.gid_index, local.pkey_index);
    tracing::debug!(rank, %port, ?local, "chose an RDMA port");
    let mut verbs = Verbs::new(
        device,
        local,
        Job {
            rank,
            size,
            secret,
            mode,
            rc_limit: settings.rc_limit,
            port: port.to_string(),
        },
    )?;
    verbs.meet(crate::setup::exchange(link, "verbs", &verbs.local.address)?)?;
    Ok((
        Box::new(verbs),
        crate::Route {
            transport: mode.name(),
            device: Some(port.to_string()),
            gbit_per_s: Some(port.gbit_per_s),
        },
    ))
}

/// What never changes during a job.
struct Job {
    rank: usize,
    size: usize,
    secret: Secret,
    mode: VerbsMode,
    rc_limit: usize,
    port: String,
}

impl Job {
    /// With its top bit set, a Q_Key would need privilege.
    fn qkey(&self) -> u32 {
        self.secret.fabric_seed as u32 >> 1
    }

    fn max_connections(&self) -> usize {
        match self.mode {
            VerbsMode::Hybrid => self.rc_limit.min(self.size - 1),
            VerbsMode::Rc => self.size - 1,
            VerbsMode::Ud => 0,
        }
    }
}

fn unreachable(job: &Job, rank: usize, error: impl Display) -> Fault {
    let advice =
        "Check the ports, cables and firewalls of both hosts; `rmpirun --check` shows their ports.";
    Fault::towards(rank, format!("{}: {error}\n  {advice}", job.port))
}

/// Some bytes of a receive slot.
#[derive(Clone, Copy)]
struct Arrival {
    rank: usize,
    slot: Slot,
    start: usize,
    end: usize,
}

/// What waits for the rank's next poll. Frames from both kinds of queue pair pass through here, in order.
enum Ready {
    Frame(Arrival),
    Done(Event<'static>),
}

struct Peer {
    connection: Connection,
    sender: Sender,
    receiver: Receiver<(u16, Arrival)>,
    /// How to send it a datagram.
    action: Option<Action>,
    is_watched: bool,
}

struct Verbs<D> {
    endpoint: Endpoint<D>,
    job: Job,
    local: Local,
    addresses: Vec<Address>,
    /// Made at the first contact.
    peers: Vec<Option<Box<Peer>>>,
    /// The rank behind each RC queue pair, by its number.
    rc_peers: FxHashMap<u32, usize>,
    address_handles: FxHashMap<Path, usize>,
    /// Peers with a timer running, and a time no later than the earliest.
    watched: Vec<usize>,
    deadline: Option<Duration>,
    held_datagrams: usize,
    spare_bodies: Vec<Vec<u8>>,
    completions: Vec<Completion>,
    ready: VecDeque<Ready>,
    registry: Registry,
    windows: Slab<Lease>,
    ud_volume: Volume,
    rc_volume: Volume,
}

impl<D: Device> Verbs<D> {
    fn new(device: D, mut local: Local, job: Job) -> Result<Self, Fault> {
        let endpoint = Endpoint::open(device, local.pkey_index, job.qkey(), job.max_connections());
        let endpoint = endpoint.map_err(|error| format!("{}: {error}", job.port))?;
        local.address.queue_number = endpoint.ud.number;
        Ok(Self {
            registry: Registry::new(&endpoint.device, job.max_connections()),
            endpoint,
            local,
            addresses: Vec::new(),
            peers: (0..job.size).map(|_| None).collect(),
            job,
            rc_peers: FxHashMap::default(),
            address_handles: FxHashMap::default(),
            watched: Vec::new(),
            deadline: None,
            held_datagrams: 0,
            spare_bodies: Vec::new(),
            completions: Vec::new(),
            ready: VecDeque::new(),
            windows: Slab::new(),
            ud_volume: Volume::default(),
            rc_volume: Volume::default(),
        })
    }

    /// Takes every rank's address.
    fn meet(&mut self, addresses: Vec<Address>) -> Result<(), Fault> {
        for (rank, address) in addresses.iter().enumerate() {
            if let Some(words) = self.local.address.obstacle(address) {
                return Err(
                    format!("{} and the port of rank {rank} {words}", self.job.port).into(),
                );
            }
        }
        self.addresses = addresses;
        Ok(())
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        Self::peer_in(&mut self.peers, rank, &self.job)
    }

    fn peer_in<'a>(peers: &'a mut [Option<Box<Peer>>], rank: usize, job: &Job) -> &'a mut Peer {
        peers[rank].get_or_insert_with(|| {
            // Close to the end, so that every job crosses the wrap-around, and not only very long ones.
            let first = u32::MAX - u32::from(job.secret.fabric_seed as u8 % 32);
            let (sender, receiver) = (Sender::new(first), Receiver::new(first));
            Box::new(Peer {
                connection: Connection::Unearned(0),
                sender,
                receiver,
                action: None,
                is_watched: false,
            })
        })
    }

    /// Deals with a few completions, and says whether there were any.
    fn pump(&mut self, clock: Clock) -> Result<bool, Fault> {
        self.endpoint.device.poll(&mut self.completions)?;
        let count = self.completions.len();
        for index in 0..count {
            let Completion {
                id,
                queue_number,
                outcome,
            } = self.completions[index];
            let rc_peer = || self.rc_peers.get(&queue_number).copied();
            match (Request::of(id), outcome) {
                (_, Err(reason)) => {
                    self.check_events()?;
                    return Err(match self.rc_peers.get(&queue_number) {
                        Some(&rank) => unreachable(&self.job, rank, reason),
                        None => {
                            format!("{}: the UD queue pair failed: {reason}", self.job.port).into()
                        }
                    });
                }
                (Request::Receive(slot), Ok(bytes)) if slot.is_ud() => {
                    self.on_datagram(slot, bytes, clock())?
                }
                (Request::Receive(slot), Ok(end)) => match rc_peer() {
                    Some(rank) => self.ready.push_back(Ready::Frame(Arrival {
                        rank,
                        slot,
                        start: 0,
                        end,
                    })),
                    None => self.release(slot)?,
                },
                (Request::Send { queue, number }, Ok(_)) => {
                    if let Some(Transfer { token, lease }) = self.endpoint.complete(queue, number) {
                        let event = if lease.purpose == Purpose::Get {
                            Event::GetDone
                        } else {
                            Event::PutDone
                        };
                        self.registry.release(&mut self.endpoint.device, lease);
                        self.ready.push_back(Ready::Done(event(token)));
                    }
                }
            }
        }
        self.completions.clear();
        self.run_timers(clock).map(|()| count > 0)
    }

    fn release(&mut self, slot: Slot) -> Result<(), Fault> {
        self.held_datagrams -= usize::from(slot.is_ud());
        Ok(self.endpoint.repost(slot)?)
    }

    fn open_window(&mut self, memory: RawSpan, purpose: Purpose) -> Option<Window> {
        let Chunk {
            data,
            region,
            lease,
        } = self
            .registry
            .acquire(&mut self.endpoint.device, memory, purpose)
            .ok()?;
        let (address, bytes) = (data.as_ptr().expose_provenance() as u64, data.len() as u64);
        Some(Window {
            address,
            bytes,
            key: region.remote_key,
            id: self.windows.insert(lease) as u32,
        })
    }

    /// Starts a write or a read on a queue that has room.
    fn transfer(
        &mut self,
        queue: usize,
        action: Action,
        memory: RawSpan,
        token: usize,
    ) -> Result<Bulk, Fault> {
        let purpose = if matches!(action, Action::Read { .. }) {
            Purpose::Get
        } else {
            Purpose::Put
        };
        let Chunk {
            data,
            region,
            lease,
        } = match self
            .registry
            .acquire(&mut self.endpoint.device, memory, purpose)
        {
            Ok(chunk) => chunk,
            Err(refusal) => return Ok(refusal),
        };
        self.endpoint.transfer(
            queue,
            action,
            data,
            region.local_key,
            Transfer { token, lease },
        )?;
        self.rc_volume.bytes += data.len() as u64;
        Ok(Bulk::Started(data.len()))
    }

    fn check_events(&mut self) -> Result<(), Fault> {
        Ok(self
            .endpoint
            .device
            .check_events()
            .map_err(|error| format!("{}: {error}", self.job.port))?)
    }
}

impl<D: Device> Network for Verbs<D> {
    fn try_send(
        &mut self,
        rank: usize,
        header: &Header,
        payload: RawSpan,
        clock: Clock,
    ) -> Result<Option<usize>, Fault> {
        match self.lane(rank, payload.len(), clock)? {
            Lane::Rc(queue) => {
                let payload = payload.first(self.endpoint.room_bytes(queue) - size_of::<Header>());
                let is_sent = self.endpoint.try_send(
                    queue,
                    Action::Send,
                    bytemuck::bytes_of(header),
                    payload,
                )?;
                Ok(is_sent
                    .then_some(payload.len())
                    .inspect(|&bytes| header.count(bytes, &mut self.rc_volume)))
            }
            Lane::Ud => self.send_frame_ud(rank, header, payload, clock),
            Lane::Closed => Ok(None),
        }
    }

    fn poll(&mut self, clock: Clock, sink: &mut dyn FnMut(Event)) -> Result<(), Fault> {
        // The rank may sleep after a poll that brings it nothing, so then no completion may be left.
        while self.pump(clock)? && self.ready.is_empty() {}
        while let Some(ready) = self.ready.pop_front() {
            match ready {
                Ready::Done(event) => sink(event),
                Ready::Frame(Arrival {
                    rank,
                    slot,
                    start,
                    end,
                }) => {
                    let (bytes, payload_start) =
                        (self.endpoint.slot(slot).span(), start + size_of::<Header>());
                    if end < payload_start {
                        return Err(format!("rank {rank} sent a frame without a header").into());
                    }
                    sink(Event::Frame(
                        rank,
                        &bytes.read(start),
                        bytes.part(payload_start..end),
                    ));
                    self.release(slot)?;
                }
            }
        }
        Ok(())
    }

    fn tend(&mut self, clock: Clock) -> Result<(), Fault> {
        for _ in 0..UD_RECEIVES + RC_RECEIVES {
            if !self.pump(clock)? {
                break;
            }
        }
        self.check_events()
    }

    fn needs_tending(&self) -> bool {
        self.deadline.is_some()
    }

    fn timeout(&self, clock: Clock) -> Option<Duration> {
        self.deadline
            .map(|deadline| deadline.saturating_sub(clock()))
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.endpoint.device.descriptors()
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.check_events()?;
        Ok(self.endpoint.device.arm()?)
    }

    fn eager_bytes(&self, data: RawSpan) -> (usize, usize) {
        // Memory that is registered already is cheaper to move in place than to copy.
        (
            if self.registry.kept_region(data).is_some() {
                ALWAYS_EAGER_BYTES
            } else {
                VERBS_EAGER_BYTES
            },
            0,
        )
    }

    fn summarize(&self, summary: &mut Summary) {
        summary
            .sent
            .extend([("ud".into(), self.ud_volume), ("rc".into(), self.rc_volume)]);
        for peer in self.peers.iter().flatten() {
            summary.connections += u64::from(matches!(peer.connection, Connection::Made(_)));
            summary.resends += peer.sender.resends;
        }
    }

    fn expose(&mut self, rank: usize, target: RawSpanMut) -> Option<Window> {
        self.may_connect(rank).then_some(())?;
        self.open_window(target.span(), Purpose::Window)
    }

    fn share(&mut self, rank: usize, data: RawSpan) -> Option<Window> {
        self.reading_queue(rank)
            .and_then(|_| self.open_window(data, Purpose::Share))
    }

    fn withdraw(&mut self, window: u32) {
        if let Some(lease) = self.windows.try_remove(window as usize) {
            self.registry.release(&mut self.endpoint.device, lease);
        }
    }

    fn put(
        &mut self,
        rank: usize,
        data: RawSpan,
        window: Window,
        token: usize,
        clock: Clock,
    ) -> Result<Bulk, Fault> {
        let queue = match self.lane(rank, PROMOTION_BYTES, clock)? {
            Lane::Rc(queue) if self.endpoint.has_room(queue) => queue,
            _ => {
                return Ok(if self.may_connect(rank) {
                    Bulk::Full
                } else {
                    Bulk::Unavailable
                });
            }
        };
        self.transfer(
            queue,
            Action::Write {
                address: window.address,
                remote_key: window.key,
            },
            data,
            token,
        )
    }

    fn get(
        &mut self,
        rank: usize,
        (address, remote_key): (u64, u32),
        target: RawSpanMut,
        token: usize,
    ) -> Result<Bulk, Fault> {
        match self.reading_queue(rank) {
            Some(queue) if self.endpoint.has_room(queue) => self.transfer(
                queue,
                Action::Read {
                    address,
                    remote_key,
                },
                target.span(),
                token,
            ),
            Some(_) => Ok(Bulk::Full),
            None => Ok(Bulk::Unavailable),
        }
    }

    fn keep_registered(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        if self.job.mode == VerbsMode::Ud || memory.is_empty() {
            return Ok(());
        }
        Ok(self
            .registry
            .keep(&mut self.endpoint.device, memory.span())
            .map_err(|error| format!("{}: {error}", self.job.port))?)
    }

    fn forget_registered(&mut self, memory: RawSpanMut) {
        self.registry
            .forget(&mut self.endpoint.device, memory.span());
    }
}
