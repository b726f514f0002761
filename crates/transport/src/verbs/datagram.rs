//! Reliable datagrams to any rank, over the one UD queue pair: what one looks like, and when it is sent, taken or dropped.

use std::collections::hash_map::Entry;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rmpi_verbs::Address;
use rustc_hash::FxHashMap;

use super::device::{Action, Device, Path};
use super::message::Kind;
use super::pool::{GRH_BYTES, Slot};
use super::port::{Job, OpenPort};
use super::reliable::{Ack, Receiver, Sender};
use crate::fault::Fault;
use crate::frame::{GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::peer_table::PeerTable;
use crate::span::RawSpan;
use crate::tuning::{LOOK_UP_PAUSE, RECEIVE_BATCH, UD_RECEIVES};

/// Queue pair numbers repeat across hosts and jobs, so each datagram says whose it is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct UdHeader {
    job_key: u64,
    from: u32,
    to: u32,
    kind: u16,
    /// Whether the ACK should not wait for a reply to ride on.
    is_urgent: u16,
    number: u32,
    ack: Ack,
}

const BODY_START: usize = GRH_BYTES + size_of::<UdHeader>();
/// Receive slots that datagrams may hold which have come out of order. The rest are for the ones that those wait for.
const MAX_HELD: usize = UD_RECEIVES / 2;
/// Bodies kept for reuse, so that a small message allocates nothing.
const MAX_SPARE_BODIES: usize = 64;

const _: () = assert!(
    size_of::<UdHeader>() + size_of::<Header>() + WHOLE_BYTES <= 256,
    "that is the least MTU"
);

/// Asks for a rank's address, and gives it once the answer has come.
pub type LookUp = Box<dyn FnMut(usize) -> Result<Option<Address>, Fault> + Send>;

/// A datagram in its receive slot.
#[derive(Clone, Copy)]
struct Received {
    kind: Kind,
    slot: Slot,
    end: usize,
}

struct Peer {
    /// Absent until its look-up has been answered.
    address: Option<Address>,
    action: Option<Action>,
    sender: Sender,
    receiver: Receiver<Received>,
    /// Whether it is in the list of peers with a timer.
    has_timer: bool,
}

pub struct Datagrams {
    peers: PeerTable<Peer>,
    first_number: u32,
    look_up: LookUp,
    address_handles: FxHashMap<Path, usize>,
    /// Peers with a timer running, and a time no later than the earliest.
    timed_peers: Vec<usize>,
    deadline: Option<Duration>,
    /// Receive slots whose datagrams wait for earlier ones.
    held: usize,
    /// Receive slots that have been dealt with, and wait to be posted together.
    spent_slots: Vec<Slot>,
    spare_bodies: Vec<Vec<u8>>,
}

/// Peers.
impl Datagrams {
    pub fn new(job: &Job) -> Self {
        Self {
            peers: PeerTable::new(job.size),
            // Sequence numbers start close to their end, so that every job crosses the wrap-around, not only long ones.
            first_number: u32::MAX - u32::from(job.secret.fabric_seed as u8 % 32),
            look_up: Box::new(|_| Ok(None)),
            address_handles: FxHashMap::default(),
            timed_peers: Vec::new(),
            deadline: None,
            held: 0,
            spent_slots: Vec::new(),
            spare_bodies: Vec::new(),
        }
    }

    /// Says where addresses come from, once the ranks have published them.
    pub fn look_up_with(&mut self, look_up: LookUp) {
        self.look_up = look_up;
    }

    #[inline]
    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.get_or_insert_with(rank, || Peer {
            address: None,
            action: None,
            sender: Sender::new(self.first_number),
            receiver: Receiver::new(self.first_number),
            has_timer: false,
        })
    }

    /// The address of `rank`, if it is known by now. If not, [`Self::deadline`] says when to ask again.
    #[inline]
    pub fn address(
        &mut self,
        port: &OpenPort<impl Device>,
        rank: usize,
    ) -> Result<Option<Address>, Fault> {
        if self.peer(rank).address.is_none() {
            self.peers[rank].address = (self.look_up)(rank)?;
        }
        let address = self.peers[rank].address;
        if address.is_none() {
            self.set_timer_at(rank, port.now() + LOOK_UP_PAUSE);
        }
        Ok(address)
    }

    /// The sending end towards `rank`, which says what has been delivered.
    pub fn sender(&mut self, rank: usize) -> &Sender {
        &self.peer(rank).sender
    }

    /// Has what came from `rank` acknowledged at once, without a reply to ride on.
    pub fn hurry_ack(&mut self, rank: usize) {
        self.peer(rank).receiver.ack_due = Some(Duration::ZERO);
    }

    pub fn resends(&self) -> u64 {
        self.peers.values().map(|peer| peer.sender.resends).sum()
    }
}

/// Sending.
impl Datagrams {
    /// Sends `header` and as much of `payload` as fits. Returns how much that was, or `None` if there is no room now.
    pub fn send_frame(
        &mut self,
        port: &mut OpenPort<impl Device>,
        rank: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let address = self.address(port, rank)?;
        let Some(address) = address.filter(|_| self.peers[rank].sender.has_room()) else {
            return Ok(None);
        };
        let room = port.local.mtu_to(&address) - size_of::<UdHeader>() - size_of::<Header>();
        let payload = payload.first(room / GRAIN_BYTES * GRAIN_BYTES);
        let parts = [bytemuck::bytes_of(header).into(), payload];
        self.send(port, rank, Kind::Frame, &parts)?;
        Ok(Some(payload.len()))
    }

    /// Sends a datagram reliably. The copy for resends is not in registered memory, so a silent peer holds up no other.
    pub fn send(
        &mut self,
        port: &mut OpenPort<impl Device>,
        rank: usize,
        kind: Kind,
        parts: &[Payload],
    ) -> Result<(), Fault> {
        let mut body = self.spare_bodies.pop().unwrap_or_default();
        body.clear();
        for part in parts {
            part.append_to(&mut body);
        }
        self.peer(rank).sender.push(kind, body);
        self.transmit(port, rank, port.now())
    }

    /// Sends whatever is due to one peer.
    fn transmit(
        &mut self,
        port: &mut OpenPort<impl Device>,
        rank: usize,
        now: Duration,
    ) -> Result<(), Fault> {
        let Some(action) = self.action_towards(port, rank)? else {
            return Ok(());
        };
        let peer = &mut self.peers[rank];
        let ack = peer.receiver.ack();
        let queue = port.endpoint.ud.handle;
        let mut post = |kind: Kind, number: u32, is_urgent: bool, body: &[u8]| {
            let header = UdHeader {
                job_key: port.job.secret.datagram_key,
                from: port.job.rank as u32,
                to: rank as u32,
                kind: kind as u16,
                is_urgent: is_urgent.into(),
                number,
                ack,
            };
            let head = bytemuck::bytes_of(&header);
            port.endpoint.try_send(queue, action, head, body.into())
        };
        let mut has_ack_gone = false;
        peer.sender.transmit(now, |number, kept, is_urgent| {
            post(kept.kind, number, is_urgent, &kept.body)
                .inspect(|&is_sent| has_ack_gone |= is_sent)
        })?;
        if !has_ack_gone && peer.receiver.ack_due.is_some_and(|due| due <= now) {
            has_ack_gone = post(Kind::Ack, 0, false, &[])?;
        }
        if has_ack_gone {
            peer.receiver.ack_due = None;
        }
        self.set_timer(rank);
        Ok(())
    }

    fn action_towards(
        &mut self,
        port: &mut OpenPort<impl Device>,
        rank: usize,
    ) -> Result<Option<Action>, Fault> {
        if let Some(action) = self.peer(rank).action {
            return Ok(Some(action));
        }
        let Some(address) = self.address(port, rank)? else {
            return Ok(None);
        };
        // The ranks of a node share an address handle.
        let address_handle = match self.address_handles.entry(port.local.path_to(&address)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let created = port.endpoint.device.create_address_handle(unknown.key());
                *unknown.insert(created.map_err(|error| port.job.unreachable(rank, error))?)
            }
        };
        self.peers[rank].action = Some(Action::SendDatagram {
            address_handle,
            remote_number: address.queue_number,
            qkey: port.job.qkey(),
        });
        Ok(self.peers[rank].action)
    }
}

/// Timers.
impl Datagrams {
    /// When [`Self::run_timers`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Makes [`Self::run_timers`] look at a peer when its next resend or ACK is due, if it has one.
    fn set_timer(&mut self, rank: usize) {
        let peer = &self.peers[rank];
        let resend_due = peer.sender.deadline();
        if let Some(due) = resend_due.into_iter().chain(peer.receiver.ack_due).min() {
            self.set_timer_at(rank, due);
        }
    }

    fn set_timer_at(&mut self, rank: usize, due: Duration) {
        self.deadline = Some(self.deadline.map_or(due, |earlier| earlier.min(due)));
        if !std::mem::replace(&mut self.peers[rank].has_timer, true) {
            self.timed_peers.push(rank);
        }
    }

    #[inline]
    pub fn run_timers(&mut self, port: &mut OpenPort<impl Device>) -> Result<(), Fault> {
        let Some(deadline) = self.deadline else {
            return Ok(());
        };
        let now = port.now();
        if now < deadline {
            return Ok(());
        }
        self.deadline = None;
        // Peers that still have timers go back in at the end of the list.
        let count = self.timed_peers.len();
        for index in 0..count {
            let rank = self.timed_peers[index];
            self.peers[rank].has_timer = false;
            self.transmit(port, rank, now)?;
        }
        self.timed_peers.drain(..count);
        Ok(())
    }
}

/// Receiving.
impl Datagrams {
    /// Takes the datagram of `bytes` in `slot`, or drops it. Returns its sender, unless that is a stranger, and then the
    /// caller must call [`Self::next_from`] until that gives nothing.
    pub fn accept(
        &mut self,
        port: &OpenPort<impl Device>,
        slot: Slot,
        bytes: usize,
    ) -> Option<usize> {
        let header: UdHeader = port.endpoint.pool.slot(slot).span().read(GRH_BYTES);
        let rank = header.from as usize;
        let is_ours = bytes >= BODY_START
            && header.job_key == port.job.secret.datagram_key
            && header.to as usize == port.job.rank
            && rank < port.job.size;
        let kind = u8::try_from(header.kind).ok().and_then(Kind::from_code);
        let Some(kind) = kind.filter(|_| is_ours) else {
            self.spent_slots.push(slot);
            return None;
        };
        let now = port.now();
        self.peer(rank);
        let Peer {
            sender, receiver, ..
        } = &mut self.peers[rank];
        sender.acknowledge(header.ack, now, &mut self.spare_bodies);
        self.spare_bodies.truncate(MAX_SPARE_BODIES);
        let received = Received {
            kind,
            slot,
            end: bytes,
        };
        let has_room = receiver.is_next(header.number) || self.held < MAX_HELD;
        let is_urgent = header.is_urgent != 0;
        if kind != Kind::Ack && has_room && receiver.accept(header.number, received, is_urgent, now)
        {
            self.held += 1;
        } else {
            self.spent_slots.push(slot);
        }
        Some(rank)
    }

    /// The next datagram of `rank` in order. Its body stays until the next [`Self::repost`].
    pub fn next_from(
        &mut self,
        port: &OpenPort<impl Device>,
        rank: usize,
    ) -> Option<(Kind, RawSpan)> {
        let Some(Received { kind, slot, end }) = self.peers[rank].receiver.pop() else {
            self.set_timer(rank);
            return None;
        };
        self.held -= 1;
        self.spent_slots.push(slot);
        let body = port.endpoint.pool.slot(slot).span().part(BODY_START..end);
        Some((kind, body))
    }

    /// Posts the spent receive slots again, once they are a batch or the rank `is_idle`.
    #[inline]
    pub fn repost(&mut self, port: &mut OpenPort<impl Device>, is_idle: bool) -> Result<(), Fault> {
        if self.spent_slots.len() >= if is_idle { 1 } else { RECEIVE_BATCH } {
            port.endpoint.post_receives(self.spent_slots.drain(..))?;
        }
        Ok(())
    }
}
