//! Frames between the ranks of one node, with no lock, allocation or system call unless the receiver sleeps.
//!
//! Likely partners have a per-peer [`ring`]; all other senders use the receiver's shared [`queue`]. A payload too long
//! for a slot goes through a bounce buffer: one of the two ranks' [`reply`] buffers, or else one from the sender's
//! [`pool`]. Reads are [`cma`]. Collectives can do without frames, in an [`area`].

mod area;
mod board;
mod cma;
mod copy_in;
mod mapping;
#[cfg(test)]
mod model;
mod peer;
mod pool;
mod prefetch;
mod queue;
mod reply;
mod ring;
mod segment;
mod sleep;
mod sync;
mod wakeup;

use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::MAX_LOCAL_RANKS;
use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::{Summary, Volume, Welcome};
use rmpi_control::settings::Settings;
use serde::{Deserialize, Serialize};

pub use self::area::Area;
pub use self::board::Board;
use self::cma::{Cma, Cookie, Process};
use self::copy_in::CopyIn;
pub use self::mapping::Mapping;
use self::peer::{Channel, Peer};
use self::pool::{Pool, Room};
use self::prefetch::{LINE_BYTES, prefetch_to_write};
use self::queue::{Content, INLINE_BYTES, Reader};
use self::segment::{Segment, Sizes};
use self::sleep::SleepFlag;
use self::sync::Fences;
pub use self::sync::register_for_fences;
use self::wakeup::WakeupSocket;
use crate::fault::Fault;
use crate::frame::{Event, GRAIN_BYTES, Header, Payload, Peeked, WHOLE_BYTES};
use crate::peer_table::PeerTable;
use crate::remote::{Costs, Key, Memory, NoKey, Reach, Registration, Start, Target};
use crate::span::{RawSpan, RawSpanMut, Span};
use crate::topology::Topology;
use crate::tuning::{
    SHM_EAGER_BYTES, SHM_FAR_REPLY_BYTES, SHM_MAX_FRAGMENT_BYTES, SHM_MAX_POOL_BYTES,
    SHM_MIN_FRAGMENT_BYTES, SHM_SENDER_PREFETCH_BYTES, SHM_SLOTS, shm_fragment_bytes,
};
use crate::{Capabilities, MIN_EAGER_BYTES, Sink, Transport};

const _: () = {
    assert!(SHM_EAGER_BYTES >= MIN_EAGER_BYTES && INLINE_BYTES >= WHOLE_BYTES);
    assert!(
        INLINE_BYTES.is_multiple_of(GRAIN_BYTES) && pool::UNIT_BYTES.is_multiple_of(GRAIN_BYTES)
    );
    assert!(
        SHM_MIN_FRAGMENT_BYTES.is_multiple_of(GRAIN_BYTES)
            && SHM_MAX_FRAGMENT_BYTES.is_multiple_of(GRAIN_BYTES)
    );
    assert!(
        SHM_MAX_POOL_BYTES / pool::UNIT_BYTES < reply::MARK as usize,
        "a place in a pool must lack the mark"
    );
    assert!(
        MAX_LOCAL_RANKS <= u16::MAX as usize,
        "a frame has 16 bits for its sender"
    );
};

/// The id in the key of published memory, whose owner gives no help with a copy.
const PUBLISHED: u32 = 1;

/// What a rank needs before it can tell the others its [`Address`].
pub struct Identity {
    socket: WakeupSocket,
    cookie: Cookie,
}

/// How the other ranks of the node find one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    socket: u64,
    process: Process,
    has_membarrier: bool,
}

impl Identity {
    pub fn new() -> io::Result<Self> {
        let socket = WakeupSocket::new()?;
        Ok(Self {
            cookie: Cookie::new(socket.id),
            socket,
        })
    }

    /// `has_membarrier` is what [`register_for_fences`] has returned.
    pub fn address(&self, has_membarrier: bool) -> Address {
        Address {
            socket: self.socket.id,
            process: self.cookie.process(),
            has_membarrier,
        }
    }
}

pub struct Shm {
    /// The ranks of this node, this one included.
    peers: PeerTable<Peer>,
    /// The same ranks by their index on the node, and this rank's index.
    members: Vec<usize>,
    me: usize,
    /// The ranks that have a ring with this one.
    ringed: Vec<usize>,
    shared_queue: Reader<'static>,
    pool: Pool,
    pool_memory: RawSpanMut,
    is_pool_populated: bool,
    is_oversubscribed: bool,
    copy_in: CopyIn,
    sleep_flag: &'static SleepFlag,
    fences: Fences,
    socket: WakeupSocket,
    cma: Cma,
    volume: Volume,
    /// Last, since the fields above point into it.
    pub segment: Segment,
}

impl Shm {
    /// Joins `members`, each a rank with its address, in rising order.
    pub fn open(
        bootstrap: &mut Bootstrap,
        settings: &Settings,
        topology: &Topology,
        Identity { socket, cookie }: Identity,
        members: &[(usize, Address)],
    ) -> io::Result<Self> {
        if members.len() > MAX_LOCAL_RANKS {
            return Err(io::Error::other(format!(
                "a node can have at most {MAX_LOCAL_RANKS} ranks"
            )));
        }
        let sizes = Sizes::new(members.len(), topology);
        let segment = Segment::map(obtain_file(bootstrap, &socket, members, sizes)?, sizes)?;
        let me = members.partition_point(|&(member, _)| member < topology.rank);
        // SAFETY: the parts stay in this struct, which drops the segment last.
        let parts = |index: usize| unsafe { segment.parts(me, index) };
        let own = parts(me);
        let mut cma = Cma::new(topology, settings.cma, &own.mailbox.cma, cookie);
        let mut peers = PeerTable::new(topology.size());
        let mut ringed = Vec::new();
        for (index, &(rank, address)) in members.iter().enumerate() {
            let parts = parts(index);
            if parts.rings.is_some() {
                ringed.push(rank);
            }
            cma.add_neighbour(rank, address.process, &parts.mailbox.cma);
            peers.get_or_insert_with(rank, || Peer::new(parts, me, index, address.socket));
        }
        Ok(Self {
            peers,
            members: members.iter().map(|&(rank, _)| rank).collect(),
            me,
            ringed,
            shared_queue: own.mailbox.shared_queue.reader(),
            pool: Pool::new(own.pool.len(), members.len()),
            pool_memory: own.pool,
            is_pool_populated: false,
            is_oversubscribed: topology.is_oversubscribed,
            copy_in: CopyIn::new(own.pool.len()),
            sleep_flag: &own.mailbox.sleep_flag.0,
            fences: Fences {
                has_membarrier: members.iter().all(|(_, address)| address.has_membarrier),
            },
            socket,
            cma,
            volume: Volume::default(),
            segment,
        })
    }

    #[inline(always)]
    pub fn reaches(&self, rank: usize) -> bool {
        self.peers.get(rank).is_some()
    }

    /// The fast path: sends a frame that fits a slot, if `to` is on this node and has a ring with room.
    #[inline(always)]
    pub fn send_inline(&mut self, to: usize, header: &Header, payload: Span) -> bool {
        let Some(peer) = self.peers.get_mut(to) else {
            return false;
        };
        let Channel::Ring(end, _) = &mut peer.channel else {
            return false;
        };
        let is_sent = payload.len() <= INLINE_BYTES && end.try_send(header, payload);
        if is_sent {
            peer.wake(&self.socket, self.fences);
            header.count(payload.len(), &mut self.volume);
        }
        is_sent
    }

    fn send_in_slot(&mut self, to: usize, header: &Header, payload: Payload) -> Option<usize> {
        let peer = &mut self.peers[to];
        let ticket = peer.writer().claim()?;
        let mut packed = [0; INLINE_BYTES];
        let bytes = payload.contiguous().unwrap_or_else(|| {
            payload.write_to_slice(&mut packed);
            packed[..payload.len()].into()
        });
        peer.publish(ticket, header, Content::Inline(bytes), self.me);
        Some(bytes.len())
    }

    #[inline]
    fn send_in_reply_buffer(
        &mut self,
        to: usize,
        header: &Header,
        payload: Payload,
    ) -> Option<usize> {
        let len = payload.len();
        if self.copy_in.are_receivers_far() && len > SHM_FAR_REPLY_BYTES {
            return None;
        }
        let Channel::Ring(end, replies) = &mut self.peers[to].channel else {
            return None;
        };
        let place = replies.find(len)?;
        let buffer = replies.buffer(place, len)?;
        let ticket = end.writer.claim()?;
        payload.write_to(buffer);
        end.publish(ticket, header, Content::Bounced { place, len });
        replies.pass(place, len);
        Some(len)
    }

    #[inline]
    fn send_in_pool(&mut self, to: usize, header: &Header, mut payload: Payload) -> Option<usize> {
        let receiver = self.peers[to].index;
        let place = match self.find_room(receiver, payload.len()) {
            Room::At { start, bytes } => {
                payload = payload.first(bytes);
                start
            }
            Room::HeldByReceiver => return None,
            // Slots are slow, but a message must not wait for a third rank, which may be computing.
            Room::HeldByOthers => {
                return self.send_in_slot(to, header, payload.first(INLINE_BYTES));
            }
        };
        let len = payload.len();
        let peer = &mut self.peers[to];
        let ticket = peer.writer().claim()?;
        let buffer = peer::pool_buffer(self.pool_memory, place, len);
        match payload.contiguous() {
            Some(bytes) => self.copy_in.copy(buffer, bytes),
            None => payload.write_to(buffer),
        }
        peer.publish(ticket, header, Content::Bounced { place, len }, self.me);
        self.pool.take(place, len, receiver, ticket);
        if len <= SHM_SENDER_PREFETCH_BYTES {
            // Win the likely next buffer back from its last reader now, while the rank would only wait for an answer.
            for offset in self.pool.next_room(len).step_by(LINE_BYTES) {
                prefetch_to_write(self.pool_memory.as_ptr().wrapping_add(offset));
            }
        }
        Some(len)
    }

    #[inline]
    fn find_room(&mut self, receiver: usize, bytes: usize) -> Room {
        if !std::mem::replace(&mut self.is_pool_populated, true) {
            self.segment.populate_pool(self.me);
        }
        self.pool.find(bytes, receiver, |index, ticket| {
            self.peers[self.members[index]].writer().is_consumed(ticket)
        })
    }

    /// See [`crate::Router::peek`].
    #[inline(always)]
    pub fn peek(
        &mut self,
        from: usize,
        mut retries: u32,
        take: impl FnOnce(&Header, Span) -> bool,
    ) -> Peeked {
        let Some(peer) = self.peers.get_mut(from) else {
            return Peeked::Declined;
        };
        let Channel::Ring(end, _) = &peer.channel else {
            return Peeked::Declined;
        };
        while !end.has_frame() {
            if retries == 0 {
                return Peeked::Empty;
            }
            retries -= 1;
            std::hint::spin_loop();
        }
        if peer.pop(take) != Some(true) {
            return Peeked::Declined;
        }
        self.wake_blocked_senders();
        Peeked::Taken
    }

    /// Takes a frame from each queue, and more from a ring while `sink` asks for them. Returns how many it took.
    #[inline(always)]
    pub fn poll_inline(
        &mut self,
        sink: &mut impl FnMut(Event) -> std::ops::ControlFlow<()>,
    ) -> u64 {
        let mut frames = 0;
        for &from in &self.ringed {
            let peer = &mut self.peers[from];
            // A fast sender must not keep the poll from the others.
            for _ in 0..SHM_SLOTS {
                let mut wants_more = false;
                let popped = peer.pop(
                    #[inline(always)]
                    |header, payload| {
                        wants_more = sink(Event::Frame {
                            peer: from,
                            header,
                            payload,
                        })
                        .is_continue();
                        self.cma.on_frame(from, payload.len());
                        true
                    },
                );
                frames += u64::from(popped.is_some());
                if !wants_more {
                    break;
                }
            }
        }
        let popped = self.shared_queue.pop(|body| {
            let from = self.members[usize::from(body.note)];
            let payload = peer::payload(body, self.peers[from].pool);
            let _ = sink(Event::Frame {
                peer: from,
                header: &body.header,
                payload,
            });
            self.cma.on_frame(from, payload.len());
            true
        });
        frames += u64::from(popped.is_some());
        if frames > 0 {
            self.wake_blocked_senders();
        }
        if let Some(event) = self.cma.poll() {
            let _ = sink(event);
        }
        frames
    }

    /// Follows the taking of a frame, which has freed a slot and perhaps a bounce buffer.
    #[inline(always)]
    fn wake_blocked_senders(&self) {
        if self.sleep_flag.has_blocked_senders(self.fences) {
            self.wake_all_blocked();
        }
    }

    #[cold]
    fn wake_all_blocked(&self) {
        for peer in self
            .peers
            .values()
            .filter(|peer| peer.sleep_flag.is_blocked())
        {
            self.socket.wake(peer.socket);
        }
    }
}

/// The first of the `members` makes the segment's file, and hands it to the others.
fn obtain_file(
    bootstrap: &mut Bootstrap,
    socket: &WakeupSocket,
    members: &[(usize, Address)],
    sizes: Sizes,
) -> io::Result<File> {
    let Welcome { rank, secret, .. } = *bootstrap.welcome();
    if members[0].0 == rank {
        let file = Segment::create_file(sizes)?;
        for &(member, address) in &members[1..] {
            WakeupSocket::hand_over(&file, &secret, address.socket, member)?;
        }
        return Ok(file);
    }
    loop {
        bootstrap.check()?;
        match socket.collect(&secret, rank)? {
            Some(file) => return Ok(file),
            None => {
                socket.wait(bootstrap.descriptor())?;
            }
        }
    }
}

impl Transport for Shm {
    #[inline]
    fn capabilities(&self, peer: usize, message: Payload) -> Capabilities {
        Capabilities {
            eager_bytes: SHM_EAGER_BYTES,
            // Short fragments let a receiver start early only if it has a core.
            fragment_bytes: match self.is_oversubscribed {
                true => SHM_MAX_FRAGMENT_BYTES,
                false => shm_fragment_bytes(message.len()),
            },
            reach: match self.cma.suits(peer, message.len()) {
                true => Reach::Kernel,
                false => Reach::Frames,
            },
            // Beyond this the copies would wait for the receiver too, and for two more if their receives are not posted.
            copied_burst_bytes: self.pool_memory.len() / 2,
        }
    }

    #[inline]
    fn send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let payload = payload.first(SHM_MAX_FRAGMENT_BYTES);
        let sent = if payload.len() <= INLINE_BYTES {
            self.send_in_slot(peer, header, payload)
        } else {
            self.send_in_reply_buffer(peer, header, payload)
                .or_else(|| self.send_in_pool(peer, header, payload))
        };
        if let Some(bytes) = sent {
            self.peers[peer].wake(&self.socket, self.fences);
            header.count(bytes, &mut self.volume);
        }
        Ok(sent)
    }

    fn poll(&mut self, mut sink: &mut Sink) -> Result<(), Fault> {
        self.poll_inline(&mut sink);
        Ok(())
    }

    fn costs(&mut self, peer: usize, bytes: usize) -> Costs {
        self.cma.costs(peer, bytes)
    }

    /// The kernel needs no registration, so the key is only an address.
    fn expose(&mut self, _peer: usize, memory: Memory, _: Registration) -> Option<Key> {
        let Memory::Readable(data) = memory else {
            return None;
        };
        self.cma.add_source();
        Some(Key {
            address: data.as_ptr().expose_provenance() as u64,
            bytes: data.len() as u64,
            remote_key: 0,
            id: 0,
        })
    }

    fn conceal(&mut self, _peer: usize, _key: Key) {
        self.cma.remove_source();
    }

    fn publish(&mut self, _peer: usize, memory: RawSpanMut) -> Result<Key, NoKey> {
        Ok(Key {
            address: memory.as_ptr().expose_provenance() as u64,
            bytes: memory.len() as u64,
            remote_key: 0,
            id: PUBLISHED,
        })
    }

    fn write(
        &mut self,
        peer: usize,
        key: Key,
        data: RawSpan,
        _token: usize,
    ) -> Result<Start, Fault> {
        let source = data.as_ptr().expose_provenance() as u64;
        let is_allowed = key.id == PUBLISHED && data.len() <= key.bytes();
        let write = |process: Process| {
            // SAFETY: its owner has published the memory for just this.
            is_allowed && unsafe { process.write(source, key.address, data.len()) }
        };
        Ok(self.cma.copy_alone(peer, write))
    }

    fn read(
        &mut self,
        peer: usize,
        key: Key,
        target: Target,
        token: usize,
    ) -> Result<Start, Fault> {
        let Target::Memory { part, .. } = target else {
            return Ok(Start::Refused);
        };
        if key.id == PUBLISHED {
            return Ok(self
                .cma
                .copy_alone(peer, |process| process.read(key.address, part)));
        }
        let wake_peer = || self.peers[peer].wake(&self.socket, self.fences);
        Ok(self.cma.read(peer, key.address, part, token, wake_peer))
    }

    #[inline]
    fn areas(&self, peer: usize) -> &[Area] {
        self.segment.areas(self.peers[peer].index)
    }

    #[inline]
    fn wake(&mut self, peer: usize) {
        self.peers[peer].wake(&self.socket, self.fences);
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.socket.descriptor()]
    }

    fn timeout(&self) -> Option<Duration> {
        self.cma.timeout()
    }

    fn arm(&mut self, backlogged: &[usize]) -> Result<(), Fault> {
        self.socket.drain();
        let receivers = backlogged.iter().filter_map(|&rank| self.peers.get(rank));
        self.sleep_flag
            .arm(receivers.map(|peer| peer.sleep_flag), self.fences);
        Ok(())
    }

    fn disarm(&mut self) {
        self.sleep_flag.disarm();
    }

    fn summarize(&self, summary: &mut Summary) {
        let by_cma = self.cma.volume();
        // Those messages began with a frame, and were counted then.
        let messages = self.volume.messages.saturating_sub(by_cma.messages);
        summary.sent.push((
            "shm".into(),
            Volume {
                messages,
                ..self.volume
            },
        ));
        if by_cma.messages > 0 {
            summary.sent.push(("kernel copy".into(), by_cma));
        }
    }
}
