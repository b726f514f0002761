//! Frames between the ranks of one node, with no lock, allocation or system call unless the receiver sleeps.
//!
//! Likely partners have a private [`pair`]; all others share the receiver's inbox. A payload too long for a slot is
//! staged in the sender's [`arena`], in pieces, so that the receiver copies one out while the sender copies the next
//! in. That beats a single copy by the kernel, and needs no right to trace.

mod arena;
mod bell;
mod doorbell;
#[cfg(test)]
mod model;
mod pair;
mod queue;
mod segment;
mod sync;

use std::io;

use rmpi_control::MAX_LOCAL_RANKS;
use rmpi_control::link::Link;
use rmpi_control::message::Volume;

use self::arena::{Arena, Room, UNIT_BYTES};
use self::bell::Bell;
pub use self::doorbell::Doorbell;
use self::pair::{End, Incoming};
use self::queue::{Body, INLINE_BYTES, Outgoing, Reader, Writer};
use self::segment::Segment;
pub use self::sync::Fences;
use crate::tuning::{SHM_MAX_PIECE_BYTES, SHM_SLOTS};
use crate::{Header, Span, SpanMut};

/// Failures to find room after which payloads squeeze through the slots instead. That is slow, but a message must
/// not wait for a third rank that is busy computing.
const PATIENT_TRIES: u32 = 1000;

pub struct Shm {
    /// Every rank of the node, this one too.
    peers: Vec<Peer>,
    me: usize,
    /// The indices of the peers that have a pair.
    paired: Vec<usize>,
    inbox: Reader<'static>,
    bell: &'static Bell,
    arena: Arena,
    failed_tries: u32,
    fences: Fences,
    doorbell: Doorbell,
    pub volume: Volume,
    /// Last, since the fields above point into it.
    _segment: Segment,
}

struct Peer {
    way: Way,
    bell: &'static Bell,
    arena: SpanMut,
    rank: usize,
    doorbell: u64,
}

#[allow(clippy::large_enum_variant, reason = "a box would add a load to the fast path")]
enum Way {
    Pair(End<'static>),
    Inbox(Writer<'static>),
}

impl Way {
    #[inline]
    fn writer(&mut self) -> &mut Writer<'static> {
        match self {
            Self::Pair(end) => &mut end.writer,
            Self::Inbox(writer) => writer,
        }
    }
}

impl Shm {
    /// Joins `members`, each a rank and its doorbell, of which this one has index `me`.
    pub fn open(
        link: &mut Link,
        doorbell: Doorbell,
        members: &[(usize, u64)],
        me: usize,
        fences: Fences,
    ) -> io::Result<Self> {
        if members.len() > MAX_LOCAL_RANKS {
            return Err(io::Error::other(format!("a node can have at most {MAX_LOCAL_RANKS} ranks")));
        }
        let secret = link.welcome().secret;
        link.watch(doorbell.descriptor())?;
        let file = if me == 0 {
            let file = Segment::create_file(members.len())?;
            members[1..].iter().try_for_each(|&(rank, id)| Doorbell::hand_over(&file, &secret, id, rank))?;
            file
        } else {
            loop {
                link.check()?;
                match doorbell.collect(&secret, members[me].0)? {
                    Some(file) => break file,
                    None => link.sleep(None)?,
                }
            }
        };
        let segment = Segment::map(&file, members.len())?;
        // SAFETY: the parts stay in this struct, which drops the segment last.
        let parts = |index: usize| unsafe { segment.parts(me, index) };
        let peer = |(index, &(rank, doorbell)): (usize, &(usize, u64))| {
            let (arena, mailbox, pair) = parts(index);
            let way = pair
                .map_or(Way::Inbox(mailbox.inbox.writer(false)), |pair| Way::Pair(pair.end(usize::from(me > index))));
            Peer { way, bell: &mailbox.bell.0, arena, rank, doorbell }
        };
        let peers: Vec<Peer> = members.iter().enumerate().map(peer).collect();
        Ok(Self {
            paired: (0..peers.len()).filter(|&index| matches!(peers[index].way, Way::Pair(_))).collect(),
            inbox: parts(me).1.inbox.reader(),
            bell: peers[me].bell,
            peers,
            me,
            arena: Arena::new(),
            failed_tries: 0,
            fences,
            doorbell,
            volume: Volume::default(),
            _segment: segment,
        })
    }

    /// Sends a frame with as much of `payload` as fits, and says how much that was.
    #[inline(always)]
    pub fn try_send(&mut self, to: usize, header: &Header, payload: Span) -> Option<usize> {
        let is_sent = match &mut self.peers[to].way {
            Way::Pair(end) => end.try_express(header, payload),
            Way::Inbox(_) => false,
        };
        let taken = if is_sent { payload.len() } else { self.enqueue(to, header, payload)? };
        let peer = &self.peers[to];
        if peer.bell.must_ring(self.fences) {
            self.doorbell.ring(peer.doorbell);
        }
        header.count(taken, &mut self.volume);
        Some(taken)
    }

    fn enqueue(&mut self, to: usize, header: &Header, payload: Span) -> Option<usize> {
        let mut frame = Outgoing { header, payload: payload.first(SHM_MAX_PIECE_BYTES), place: 0 };
        if payload.len() > INLINE_BYTES {
            let is_consumed = |peer: usize, ticket: u64| self.peers[peer].way.writer().is_consumed(ticket);
            match self.arena.find(frame.payload.len(), to, is_consumed) {
                Room::At(place) => frame.place = place,
                Room::HeldByOthers if self.failed_tries >= PATIENT_TRIES => frame.payload = payload.first(INLINE_BYTES),
                Room::HeldByOthers => {
                    self.failed_tries += 1;
                    return None;
                }
                Room::HeldByReceiver => return None,
            }
        }
        let (ticket, len) = (self.peers[to].way.writer().claim()?, frame.payload.len());
        if len > INLINE_BYTES {
            staged(self.peers[self.me].arena, frame.place, len).copy_from(frame.payload);
            self.arena.lease(len, to, ticket);
            self.failed_tries = 0;
        }
        match &mut self.peers[to].way {
            Way::Pair(end) => end.publish(ticket, &frame),
            Way::Inbox(writer) => writer.publish(ticket, &frame, self.me as u16),
        }
        Some(len)
    }

    /// Shows the next frame from one peer to `take`, and removes it if that returns true. `None` means that none has
    /// come; a peer without a pair gives `Some(false)`, as if its frame had been declined.
    #[inline(always)]
    pub fn poll_from(&mut self, from: usize, take: impl FnOnce(&Header, &[u8]) -> bool) -> Option<bool> {
        let peer = &mut self.peers[from];
        let Way::Pair(end) = &mut peer.way else { return Some(false) };
        let is_taken = end.pop(|frame| match frame {
            Incoming::Express(header, payload) => take(header, payload),
            Incoming::Queued(body) => with_payload(body, peer.arena, take),
        })?;
        self.offer_room();
        Some(is_taken)
    }

    /// Takes a frame from each queue, and more from a pair while `sink` asks for them.
    #[inline]
    pub fn poll(&mut self, mut sink: impl FnMut(usize, &Header, &[u8]) -> bool) {
        for index in 0..self.paired.len() {
            let from = self.paired[index];
            let (rank, mut left) = (self.peers[from].rank, SHM_SLOTS);
            while left > 0 {
                let take = |header: &Header, payload: &[u8]| {
                    left = if sink(rank, header, payload) { left - 1 } else { 0 };
                    true
                };
                if self.poll_from(from, take).is_none() {
                    break;
                }
            }
        }
        let popped = self.inbox.pop(|body| {
            let peer = &self.peers[usize::from(body.note)];
            with_payload(body, peer.arena, |header, payload| {
                sink(peer.rank, header, payload);
                true
            })
        });
        if popped.is_some() {
            self.offer_room();
        }
    }

    #[inline]
    fn offer_room(&self) {
        if self.bell.must_offer_room(self.fences) {
            self.ring_for_room();
        }
    }

    #[cold]
    fn ring_for_room(&self) {
        self.peers.iter().filter(|peer| peer.bell.wants_room()).for_each(|peer| self.doorbell.ring(peer.doorbell));
    }

    /// From now on a new frame rings the doorbell, and so does room at one of the peers in `full`.
    pub fn arm(&mut self, full: impl Iterator<Item = usize>) {
        // Only those peers will ring, so nothing may wait for the others.
        self.failed_tries = PATIENT_TRIES;
        self.doorbell.silence();
        self.bell.arm(full.map(|index| self.peers[index].bell), self.fences);
    }

    pub fn disarm(&self) {
        self.bell.disarm();
    }
}

#[inline]
fn staged(arena: SpanMut, place: u16, len: usize) -> SpanMut {
    let start = usize::from(place) * UNIT_BYTES;
    arena.part(start..start + len)
}

#[inline(always)]
fn with_payload(body: &Body, arena: SpanMut, take: impl FnOnce(&Header, &[u8]) -> bool) -> bool {
    let len = body.len as usize;
    let take_span = |payload: Span| payload.inspect(|payload| take(&body.header, payload));
    Span::during(&body.inline, |inline| {
        take_span(if len <= INLINE_BYTES { inline.first(len) } else { staged(arena, body.place, len).span() })
    })
}
