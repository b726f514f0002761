//! What a rank keeps for each peer that it uses a window with, as an origin and as a target.

use std::collections::VecDeque;

use rmpi_transport::{Fault, Header, Key, NoKey, RawSpanMut, Router, Transport};

use super::locks::LockKind;
use super::record::{HEAD_BYTES, Record};
use super::regions::Regions;
use crate::layout::RecvBuffer;

/// The memory that a stream keeps when it has nothing to send.
const KEPT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Link {
    /// A world rank.
    pub peer: usize,
    /// Whether it is on this node.
    pub is_near: bool,
    /// The most that one frame to it should carry.
    pub frame_bytes: usize,
    pub requests: Outbox,
    pub replies: Outbox,
    /// Whether it is in the list of links with something to send, and in that of those which a flush must look at.
    pub is_backlogged: bool,
    pub is_active: bool,

    /// What this rank has been told of the peer's window.
    pub extent: Option<Extent>,
    pub question: Question,
    /// This rank's hold on the peer's lock, unless the peer is near.
    pub hold: Hold,
    /// The replies that have yet to come, and their bytes.
    pub expected: VecDeque<Expected>,
    pub expected_bytes: usize,
    /// Whether the last record that changes the window has no reply.
    pub has_unconfirmed_records: bool,
    /// Whether a write may not have landed yet.
    pub has_unconfirmed_writes: bool,
    /// The reads and writes that the transport has under way.
    pub transfers: usize,
    /// The short puts since the last flush.
    pub burst: usize,
    /// For so many more accesses the peer counts as computing.
    pub busy_for: u32,
    pub was_late: bool,

    /// The start of a record of the peer's, whose rest has not come.
    pub partial: Vec<u8>,
    /// The peer's hold on this rank's lock.
    pub peers_hold: Hold,
}

/// A target's window, as far as an origin knows it.
pub struct Extent {
    pub unit: usize,
    pub key: Result<Key, NoKey>,
    pub regions: Regions,
}

/// Where an origin stands with [`Record::Describe`].
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Question {
    #[default]
    None,
    Asked,
    /// No region has this offset.
    Denied(isize),
}

/// Where a rank stands with a lock.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Hold {
    #[default]
    Free,
    Asked(LockKind),
    Held(LockKind),
    /// The program has promised that no other rank is in the way.
    Assumed,
}

/// What is still to come of one reply.
pub struct Expected {
    pub bytes: usize,
    /// Where it goes. That of a flush goes nowhere.
    pub buffer: RecvBuffer,
    pub request: Option<usize>,
}

/// The bytes of a stream that wait for the transport.
#[derive(Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.sent
    }

    /// Adds `len` bytes, all of which `fill` must write.
    #[inline(always)]
    pub fn add(&mut self, len: usize, fill: impl FnOnce(RawSpanMut)) {
        self.bytes.reserve(len);
        let end = self.bytes.len();
        // SAFETY: the vector has this much room, which is filled before its length covers it. No caller keeps the span.
        unsafe {
            fill(RawSpanMut::new(self.bytes.as_mut_ptr().add(end), len));
            self.bytes.set_len(end + len);
        }
    }

    /// Adds a record, whose data `fill` writes.
    #[inline(always)]
    pub fn add_record(&mut self, record: &Record, fill: impl FnOnce(RawSpanMut)) {
        self.add(
            HEAD_BYTES + record.data_bytes(),
            #[inline(always)]
            |room| {
                room.write(0, record.head());
                fill(room.part(HEAD_BYTES..room.len()));
            },
        );
    }

    /// Sends frames while there is room, and says whether all have gone.
    #[inline]
    pub fn send(
        &mut self,
        router: &mut Router,
        peer: usize,
        header: &Header,
        frame_bytes: usize,
    ) -> Result<bool, Fault> {
        while self.len() > 0 {
            let next = &self.bytes[self.sent..][..self.len().min(frame_bytes)];
            let Some(bytes) = router.send(peer, header, next.into())? else {
                // A stream that never runs dry must not grow.
                if self.sent > self.len() {
                    self.bytes.drain(..std::mem::take(&mut self.sent));
                }
                return Ok(false);
            };
            self.sent += bytes;
        }
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES.max(2 * frame_bytes));
        self.sent = 0;
        Ok(true)
    }
}

impl Link {
    #[inline]
    pub fn expect(&mut self, bytes: usize, buffer: RecvBuffer, request: Option<usize>) {
        self.expected.push_back(Expected {
            bytes,
            buffer,
            request,
        });
        self.expected_bytes += bytes;
        self.has_unconfirmed_records = false;
    }

    /// Whether the program has all its buffers back.
    #[inline]
    pub fn is_locally_complete(&self) -> bool {
        self.expected.is_empty() && self.transfers == 0
    }
}
