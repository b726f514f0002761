//! Frames between the ranks of one node, with no lock, allocation or system call unless the receiver sleeps.
//!
//! Likely partners have a private [`pair`]; all others share the receiver's inbox. A payload too long for a slot is
//! staged in the pair's [`tray`] or else the sender's [`arena`], in pieces, so that the receiver copies one out while
//! the sender copies the next in. The other way for long data is a single copy by the kernel: see [`visits`].

mod arena;
mod bell;
mod cache;
mod door;
mod doorbell;
#[cfg(test)]
mod model;
mod pair;
mod queue;
mod segment;
mod stager;
mod sync;
mod tray;
mod visits;

use std::io;

use rmpi_control::MAX_LOCAL_RANKS;
use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::{Volume, Welcome};

use self::arena::{Arena, Room, UNIT_BYTES};
use self::bell::Bell;
use self::cache::{LINE_BYTES, prefetch, prefetch_to_write};
pub use self::doorbell::Doorbell;
use self::pair::{End, Incoming};
use self::queue::{Body, INLINE_BYTES, Outgoing, Reader, Writer};
use self::segment::Segment;
use self::stager::Stager;
pub use self::sync::Fences;
use self::tray::Tray;
use self::visits::Visits;
pub use self::visits::{Badge, Process};
use crate::tuning::{
    Cache, SHM_FAR_TRAY_BYTES, SHM_MAX_PIECE_BYTES, SHM_PREFETCHED_BYTES, SHM_PREPARED_BYTES,
    SHM_SLOTS,
};
use crate::{Event, Header, RawSpan, RawSpanMut, Reply};

/// Failures to find room after which payloads squeeze through the slots instead. That is slow, but a message must
/// not wait for a third rank that is busy computing.
const PATIENT_TRIES: u32 = 1000;

pub struct Shm {
    /// By rank, those of this node. This rank is one of them.
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks of this node, by their index in the segment, and this rank's index.
    members: Vec<usize>,
    me: usize,
    /// The ranks that have a pair with this one.
    paired: Vec<usize>,
    staging: RawSpanMut,
    is_staging_mapped: bool,
    inbox: Reader<'static>,
    bell: &'static Bell,
    arena: Arena,
    stager: Stager,
    /// See [`crate::Fabric::repeat`]; and where those bytes are, if they are the last that were staged.
    repeated: RawSpan,
    repeated_at: Option<u16>,
    failed_tries: u32,
    fences: Fences,
    doorbell: Doorbell,
    pub visits: Visits,
    pub cache: Cache,
    pub volume: Volume,
    /// Last, since the fields above point into it.
    segment: Segment,
}

struct Peer {
    way: Way,
    bell: &'static Bell,
    arena: RawSpanMut,
    doorbell: u64,
}

#[allow(
    clippy::large_enum_variant,
    reason = "a box would add a load to the fast path"
)]
enum Way {
    Pair(End<'static>, Tray),
    Inbox(Writer<'static>),
}

impl Way {
    #[inline]
    fn writer(&mut self) -> &mut Writer<'static> {
        match self {
            Self::Pair(end, _) => &mut end.writer,
            Self::Inbox(writer) => writer,
        }
    }
}

impl Peer {
    #[inline(always)]
    fn wake(&self, doorbell: &Doorbell, fences: Fences) {
        if self.bell.must_ring(fences) {
            doorbell.ring(self.doorbell);
        }
    }
}

impl Shm {
    /// Joins `members`, each a rank with its doorbell and its process, in rising order.
    pub fn open(
        link: &mut Bootstrap,
        (doorbell, badge): (Doorbell, Badge),
        members: &[(usize, u64, Process)],
        fences: Fences,
        cache: Cache,
    ) -> io::Result<Self> {
        if members.len() > MAX_LOCAL_RANKS {
            return Err(io::Error::other(format!(
                "a node can have at most {MAX_LOCAL_RANKS} ranks"
            )));
        }
        let Welcome {
            rank, size, secret, ..
        } = *link.welcome();
        let me = members.partition_point(|&(member, ..)| member < rank);
        link.watch(doorbell.descriptor())?;
        let file = if me == 0 {
            let file = Segment::create_file(members.len(), cache)?;
            members[1..]
                .iter()
                .try_for_each(|&(rank, id, _)| Doorbell::hand_over(&file, &secret, id, rank))?;
            file
        } else {
            loop {
                link.check()?;
                match doorbell.collect(&secret, rank)? {
                    Some(file) => break file,
                    None => link.sleep(None)?,
                }
            }
        };
        let segment = Segment::map(&file, members.len(), cache)?;
        // SAFETY: the parts stay in this struct, which drops the segment last.
        let parts = |index: usize| unsafe { segment.parts(me, index) };
        let (mut peers, mut paired): (Vec<_>, _) = ((0..size).map(|_| None).collect(), Vec::new());
        for (index, &(rank, doorbell, _)) in members.iter().enumerate() {
            let (arena, mailbox, pair) = parts(index);
            let side = usize::from(me > index);
            paired.extend(pair.is_some().then_some(rank));
            let way = match pair {
                Some((pair, tray)) => Way::Pair(pair.end(side), Tray::new(tray, side)),
                None => Way::Inbox(mailbox.inbox.writer(false)),
            };
            peers[rank] = Some(Box::new(Peer {
                way,
                bell: &mailbox.bell.0,
                arena,
                doorbell,
            }));
        }
        let (staging, mailbox, _) = parts(me);
        let others = members.iter().enumerate().filter(|(index, _)| *index != me);
        let others =
            others.map(|(index, &(rank, _, process))| (rank, &parts(index).1.door, process));
        Ok(Self {
            visits: Visits::new((rank, &mailbox.door, badge), others),
            peers,
            members: members.iter().map(|&(rank, ..)| rank).collect(),
            paired,
            staging,
            is_staging_mapped: false,
            inbox: mailbox.inbox.reader(),
            bell: &mailbox.bell.0,
            me,
            arena: Arena::new(staging.len()),
            stager: Stager::new(staging.len()),
            repeated: RawSpan::EMPTY,
            repeated_at: None,
            failed_tries: 0,
            fences,
            doorbell,
            cache,
            volume: Volume::default(),
            segment,
        })
    }

    #[inline(always)]
    pub fn reaches(&self, rank: usize) -> bool {
        self.peers[rank].is_some()
    }

    /// The fast path: sends a frame that fits a slot, if there is a pair with `to` that has room.
    #[inline(always)]
    pub fn try_send_short(&mut self, to: usize, header: &Header, payload: RawSpan) -> bool {
        let Some(Some(peer)) = self.peers.get_mut(to) else {
            return false;
        };
        let Way::Pair(end, _) = &mut peer.way else {
            return false;
        };
        let is_sent = payload.len() <= INLINE_BYTES && end.try_send(header, payload);
        if is_sent {
            peer.wake(&self.doorbell, self.fences);
            header.count(payload.len(), &mut self.volume);
        }
        is_sent
    }

    /// Sends a frame with as much of `payload` as fits, and says how much that was.
    #[inline]
    pub fn try_send(&mut self, to: usize, header: &Header, payload: RawSpan) -> Option<usize> {
        let (is_repeated, payload) = (self.repeats(payload), payload.first(SHM_MAX_PIECE_BYTES));
        let most = if self.stager.is_streaming() {
            SHM_FAR_TRAY_BYTES
        } else {
            SHM_MAX_PIECE_BYTES
        };
        let suits_tray = !is_repeated && (INLINE_BYTES + 1..=most).contains(&payload.len());
        let is_sent = suits_tray && self.try_send_on_tray(to, header, payload);
        let len = if is_sent {
            payload.len()
        } else {
            self.try_send_by_arena(to, header, payload)?
        };
        self.peers[to].as_ref()?.wake(&self.doorbell, self.fences);
        header.count(len, &mut self.volume);
        Some(len)
    }

    #[inline]
    fn try_send_on_tray(&mut self, to: usize, header: &Header, payload: RawSpan) -> bool {
        let Some(Peer {
            way: Way::Pair(end, tray),
            ..
        }) = self.peers[to].as_deref_mut()
        else {
            return false;
        };
        let Some(place) = tray.find(payload.len()) else {
            return false;
        };
        let (Some(room), Some(ticket)) = (tray.bytes(place, payload.len()), end.writer.claim())
        else {
            return false;
        };
        room.copy_from(payload);
        end.publish(
            ticket,
            &Outgoing {
                header,
                payload,
                place,
            },
        );
        tray.pass(place, payload.len());
        true
    }

    #[inline]
    fn try_send_by_arena(&mut self, to: usize, header: &Header, payload: RawSpan) -> Option<usize> {
        let staged_at = self.repeated_at.filter(|_| self.repeats(payload));
        let (place, payload) = match staged_at {
            Some(place) => (place, payload),
            None if payload.len() <= INLINE_BYTES => (0, payload),
            None => self.find_room(to, payload)?,
        };
        let peer = self.peers[to].as_mut()?;
        let (ticket, len, frame) = (
            peer.way.writer().claim()?,
            payload.len(),
            Outgoing {
                header,
                payload,
                place,
            },
        );
        if len > INLINE_BYTES && staged_at.is_none() {
            self.stager.copy(staged(self.staging, place, len), payload);
        }
        match &mut peer.way {
            Way::Pair(end, _) => end.publish(ticket, &frame),
            Way::Inbox(writer) => writer.publish(ticket, &frame, self.me as u16),
        }
        if len > INLINE_BYTES {
            self.arena.lease(place, len, to, ticket);
            (self.failed_tries, self.repeated_at) = (0, self.repeats(payload).then_some(place));
            if staged_at.is_none() && len <= SHM_PREPARED_BYTES {
                // Wins back the likely next target while the rank would only wait for an answer.
                let lines = self.arena.next_room(len).step_by(LINE_BYTES);
                lines.for_each(|offset| {
                    prefetch_to_write(self.staging.as_ptr().wrapping_add(offset))
                });
            }
        }
        Some(len)
    }

    /// A place in the arena, and how much of `payload` is to go.
    #[inline]
    fn find_room(&mut self, to: usize, payload: RawSpan) -> Option<(u16, RawSpan)> {
        self.repeated_at = None;
        if !std::mem::replace(&mut self.is_staging_mapped, true) {
            self.segment.populate_arena(self.me);
        }
        let is_consumed = |rank: usize, ticket: u64| {
            self.peers[rank]
                .as_mut()
                .is_none_or(|peer| peer.way.writer().is_consumed(ticket))
        };
        match self.arena.find(payload.len(), to, is_consumed) {
            Room::At(place) => Some((place, payload)),
            Room::HeldByOthers if self.failed_tries >= PATIENT_TRIES => {
                Some((0, payload.first(INLINE_BYTES)))
            }
            Room::HeldByOthers => {
                self.failed_tries += 1;
                None
            }
            Room::HeldByReceiver => None,
        }
    }

    /// See [`crate::Fabric::repeat`].
    #[inline]
    pub fn repeat(&mut self, payload: RawSpan) {
        (self.repeated, self.repeated_at) = (payload, None);
    }

    #[inline]
    pub fn repeats(&self, payload: RawSpan) -> bool {
        (payload.as_ptr(), payload.len()) == (self.repeated.as_ptr(), self.repeated.len())
    }

    /// See [`crate::Fabric::is_silent`].
    #[inline]
    pub fn is_silent(&self, from: usize) -> bool {
        matches!(self.peers[from].as_deref(), Some(Peer { way: Way::Pair(end, _), .. }) if !end.has_frame())
    }

    /// See [`crate::Fabric::take_from`].
    #[inline(always)]
    pub fn take_from(
        &mut self,
        from: usize,
        mut tries: u32,
        take: impl FnOnce(&Header, RawSpan) -> bool,
    ) -> bool {
        let Some(Some(peer)) = self.peers.get_mut(from) else {
            return false;
        };
        let Way::Pair(end, tray) = &mut peer.way else {
            return false;
        };
        while !end.has_frame() {
            if tries <= 1 {
                return false;
            }
            tries -= 1;
            std::hint::spin_loop();
        }
        let is_taken = pop(end, tray, peer.arena, take) == Some(true);
        self.offer_room();
        is_taken
    }

    /// Takes a frame from each queue, and more from a pair while `sink` asks for them. Says how many it took.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl FnMut(Event, bool) -> Reply) -> u64 {
        let mut frames = 0;
        for &from in &self.paired {
            let Some(Peer {
                way: Way::Pair(end, tray),
                arena,
                ..
            }) = self.peers[from].as_deref_mut()
            else {
                continue;
            };
            let (limit, mut wants_more) = (frames + SHM_SLOTS as u64, true);
            while wants_more && frames < limit {
                let popped = pop(
                    end,
                    tray,
                    *arena,
                    #[inline(always)]
                    |header, payload| {
                        let reply = sink(Event::Frame(from, header, payload), true);
                        wants_more = reply == Reply::More;
                        reply != Reply::Later
                    },
                );
                let Some(true) = popped else { break };
                frames += 1;
            }
        }
        let popped = self.inbox.pop(|body| {
            let from = self.members[usize::from(body.note)];
            let arena = self.peers[from]
                .as_ref()
                .map_or(RawSpanMut::EMPTY, |peer| peer.arena);
            sink(
                Event::Frame(from, &body.header, payload(body, arena)),
                false,
            );
            true
        });
        frames += u64::from(popped.is_some());
        if frames > 0 {
            self.offer_room();
        }
        frames
    }

    #[inline(always)]
    fn offer_room(&self) {
        if self.bell.must_offer_room(self.fences) {
            self.ring_for_room();
        }
    }

    #[cold]
    fn ring_for_room(&self) {
        let peers = self
            .members
            .iter()
            .filter_map(|&rank| self.peers[rank].as_ref());
        peers
            .filter(|peer| peer.bell.wants_room())
            .for_each(|peer| self.doorbell.ring(peer.doorbell));
    }

    /// From now on a new frame rings the doorbell, and so does room at one of the peers in `full`.
    pub fn arm(&mut self, full: &[usize]) {
        // Only those peers will ring, so nothing may wait for the others.
        self.failed_tries = PATIENT_TRIES;
        self.doorbell.silence();
        self.bell.arm(
            full.iter()
                .filter_map(|&rank| Some(self.peers[rank].as_ref()?.bell)),
            self.fences,
        );
    }

    pub fn disarm(&self) {
        self.bell.disarm();
    }
}

#[inline(always)]
fn staged(arena: RawSpanMut, place: u16, len: usize) -> RawSpanMut {
    let start = usize::from(place) * UNIT_BYTES;
    arena.part(start..start + len)
}

/// Where the payload of a frame is, until the frame is removed.
#[inline(always)]
fn payload(body: &Body, arena: RawSpanMut) -> RawSpan {
    match body.inline() {
        // SAFETY: the slot stays as it is until the frame is removed, and no caller keeps the span past that.
        Some(bytes) => unsafe { RawSpan::of(bytes) },
        None => staged(arena, body.place, body.len as usize).span(),
    }
}

/// [`End::pop`], for a sender with this tray and arena.
#[inline(always)]
fn pop(
    end: &mut End,
    tray: &mut Tray,
    arena: RawSpanMut,
    take: impl FnOnce(&Header, RawSpan) -> bool,
) -> Option<bool> {
    end.pop(
        #[inline(always)]
        |frame| match frame {
            Incoming::Express(header, bytes) => take(header, bytes),
            Incoming::Queued(body) => {
                let len = body.len as usize;
                let payload = tray
                    .bytes(body.place, len)
                    .map_or_else(|| payload(body, arena), RawSpanMut::span);
                if len > SHM_PREFETCHED_BYTES {
                    let lines = (0..SHM_PREFETCHED_BYTES).step_by(LINE_BYTES);
                    lines.for_each(|offset| prefetch(payload.as_ptr().wrapping_add(offset)));
                }
                let is_taken = take(&body.header, payload);
                if is_taken {
                    tray.pass(body.place, len);
                }
                is_taken
            }
        },
    )
}
