//! The records of long messages that are under way, at their receiver and at their sender.

use std::collections::VecDeque;

use super::memory::Reference;
use super::message::{Done, Pull};
use crate::frame::Header;
use crate::rma::Region;
use crate::span::{RawSpan, RawSpanMut};

/// Bytes that this rank is getting from a peer.
pub struct Get {
    pub rank: usize,
    pub bytes: usize,
    /// Without one, the bytes go to the rank's sink.
    pub target: Option<RawSpanMut>,
    pub landing: Landing,
    /// How many of the first bytes have come as `Data`, or have a [`Read`].
    pub assigned: usize,
    /// How many have not arrived.
    pub missing: usize,
    pub ending: Ending,
}

/// Where the reads of a get land.
pub enum Landing {
    /// Until its first read is posted.
    Undecided,
    /// In the target, which is pinned or cached.
    Lasting(Reference),
    /// In the target, which is registered a chunk at a time.
    Chunks {
        bytes: usize,
        under_way: usize,
    },
    Bounce,
}

/// What follows when a get has all its bytes.
pub enum Ending {
    /// The sender gets the frame, if there is one, and the rank the token.
    Report { token: usize, fin: Option<Header> },
    /// They stay in this memory, which is the target, until their zero-copy frame is handed over.
    Keep(Vec<u8>),
}

/// A remote region that a get has yet to post reads for.
pub struct Read {
    pub get: usize,
    /// Where in the get the rest of the region belongs.
    pub offset: usize,
    pub rest: Region,
    /// What to tell the region's owner at the end.
    pub done: Option<Done>,
}

/// One RDMA read that the device has been given.
pub struct ReadRequest {
    pub get: usize,
    pub offset: usize,
    pub bytes: usize,
    pub place: Place,
    /// Set on the last read of a region.
    pub done: Option<Done>,
}

/// What one read holds of its get's [`Landing`].
pub enum Place {
    Lasting,
    Chunk(Reference),
    BounceBuffer(usize),
}

/// A message that waits for its receiver's get.
pub struct Source {
    pub rank: usize,
    pub data: RawSpan,
    /// Present if it is pinned or cached.
    pub reference: Option<Reference>,
}

/// Registered memory that a peer has been told to read, and will answer for with a [`Done`].
pub struct Exposed {
    pub rank: usize,
    pub reference: Reference,
    /// The token of a zero-copy frame. A chunk has none.
    pub token: Option<usize>,
}

/// A peer's [`Pull`] that is not fully answered.
#[derive(Clone, Copy)]
pub struct Serving {
    pub pull: Pull,
    pub offset: usize,
    /// How much to register at a time, unless copying is faster.
    pub chunk_bytes: Option<usize>,
}

/// What the transport itself has yet to send to one peer, most urgent first.
#[derive(Default)]
pub struct Outbox {
    pub dones: Vec<Done>,
    pub pulls: VecDeque<Pull>,
    pub fins: VecDeque<Header>,
    pub serving: VecDeque<Serving>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.dones.is_empty()
            && self.pulls.is_empty()
            && self.fins.is_empty()
            && self.serving.is_empty()
    }
}

/// A burst is the sends that could be zero-copy frames between two polls. A lone one arrives sooner if it is copied, since
/// a read takes a round trip. In a burst, each waits for the copies of those before it.
#[derive(Default)]
pub struct Bursts {
    bytes: usize,
    /// The bytes before the latest message of this burst, and before the last of the burst before.
    waiting_bytes: usize,
    earlier_waiting_bytes: usize,
}

impl Bursts {
    /// Adds a message, and returns how many bytes the burst's last one is likely to wait for. Programs repeat themselves.
    pub fn add(&mut self, bytes: usize) -> usize {
        self.waiting_bytes = self.bytes;
        self.bytes += bytes;
        self.waiting_bytes.max(self.earlier_waiting_bytes)
    }

    #[inline]
    pub fn end(&mut self) {
        if std::mem::take(&mut self.bytes) > 0 {
            self.earlier_waiting_bytes = self.waiting_bytes;
        }
    }
}
