//! The terms of remote memory: one rank exposes memory and passes its key on, and another reads or writes by that key.
//!
//! Nothing here knows what the bytes are for, or how a key reaches its user.

use bytemuck::{Pod, Zeroable};

use crate::span::{RawSpan, RawSpanMut};

/// What can reach a peer's memory at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Only frames.
    Frames,
    /// Writes, which travel among the frames and land when the peer polls.
    Stream,
    /// Reads, by the reader's own core, and only [into memory](Target::Memory).
    Kernel,
    /// Reads, by the adapters, while both cores do other work.
    Adapter,
}

/// Memory to expose to a peer.
#[derive(Clone, Copy)]
pub enum Memory {
    /// For the peer to read.
    Readable(RawSpan),
    /// For the peer to write.
    Writable(RawSpanMut),
}

/// What exposing memory may cost, where an adapter needs it registered.
#[derive(Clone, Copy, PartialEq)]
pub enum Registration {
    /// Only a registration that outlasts this use, and so pays for itself.
    Lasting,
    /// A new one, for this use alone.
    Once,
}

/// Names exposed memory to the peer that it is exposed to. Only the transport that made it can tell what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    /// The adapter's own key.
    pub(crate) remote_key: u32,
    /// What its owner knows it by.
    pub(crate) id: u32,
}

impl Key {
    /// The length of the memory.
    pub fn bytes(self) -> usize {
        self.bytes as usize
    }

    /// The key of the memory from `offset` on. It serves to read and write, but not to conceal.
    pub fn from_offset(self, offset: usize) -> Self {
        Self {
            address: self.address.wrapping_add(offset as u64),
            bytes: self.bytes.saturating_sub(offset as u64),
            ..self
        }
    }
}

/// Why memory cannot be [published](crate::Transport::publish).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoKey {
    /// The transport has only frames for that.
    Unsupported,
    /// The lock limit or the adapter forbids its registration.
    Unregistered,
}

/// Where a read puts its bytes.
#[derive(Clone, Copy)]
pub enum Target {
    /// Into memory.
    Memory {
        /// It fills this.
        part: RawSpanMut,
        /// All that this read and the next ones fill. An adapter may register it as one.
        buffer: RawSpanMut,
    },
    /// So many come as [`Event::Piece`](crate::Event::Piece)s, for the reader to unpack or combine.
    Pieces(usize),
}

impl Target {
    /// How many bytes are read.
    pub fn bytes(self) -> usize {
        match self {
            Self::Memory { part, .. } => part.len(),
            Self::Pieces(bytes) => bytes,
        }
    }
}

/// How a read or a write has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// It is over already.
    Done,
    /// A later poll brings its token back.
    Pending,
    /// There is no room now: poll, and try again.
    Full,
    /// The bytes must go another way.
    Refused,
}

/// What a long message is expected to take each way, in any one unit. A transport that wants to time one way again
/// states it as cheap.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// As frames.
    pub by_frames: u64,
    /// By reads of memory that is exposed for the purpose, with [`Registration::Once`].
    pub by_reads: u64,
    /// How much to expose at a time for that.
    pub part_bytes: usize,
}

impl Costs {
    /// Those of a peer whose memory cannot be read.
    pub const NO_READS: Self = Self {
        by_frames: 0,
        by_reads: u64::MAX,
        part_bytes: 0,
    };

    /// Whether reads are cheaper.
    pub fn favour_reads(self) -> bool {
        self.by_reads < self.by_frames
    }
}
