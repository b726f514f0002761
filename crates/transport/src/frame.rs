//! A frame is what a transport carries: a header of fixed size, and a payload.

use bytemuck::{Pod, Zeroable};
use rmpi_control::message::Volume;

use crate::span::{Span, SpanMut};

/// A transport cuts a payload only at a multiple of this, so that a reduction never gets half of a number.
pub const GRAIN_BYTES: usize = 16;
/// No transport cuts a payload of up to this much.
pub const WHOLE_BYTES: usize = 32;

const _: () = assert!(GRAIN_BYTES.is_multiple_of(size_of::<u128>()) && GRAIN_BYTES <= WHOLE_BYTES);

/// The fixed part of a frame. Its meaning is the engine's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The part that tends to differ from one frame to the next. A transport may leave out the rest where it repeats.
    pub label: u32,
    /// Its two low bits are [`Self::OPENS_MESSAGE`] and [`Self::CARRIES_DATA`].
    pub detail: u32,
    /// The remaining fields.
    pub fields: [u64; 3],
}

impl Header {
    /// The statistics count this frame as a message.
    pub const OPENS_MESSAGE: u32 = 1;
    /// The statistics count this frame's payload.
    pub const CARRIES_DATA: u32 = 2;

    /// Whether all but the label is the same. It is on the fast path, so it has no branch.
    #[inline(always)]
    pub fn repeats(&self, other: &Self) -> bool {
        let differs = |index: usize| self.fields[index] ^ other.fields[index];
        differs(0) | differs(1) | differs(2) | u64::from(self.detail ^ other.detail) == 0
    }

    #[inline(always)]
    pub(crate) fn count(&self, payload_bytes: usize, volume: &mut Volume) {
        volume.messages += u64::from(self.detail & Self::OPENS_MESSAGE);
        if self.detail & Self::CARRIES_DATA != 0 {
            volume.bytes += payload_bytes as u64;
        }
    }
}

/// The bytes for a frame to carry.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// Bytes that lie together.
    Contiguous(Span<'a>),
    /// Bytes that are gathered as they are sent.
    Packed {
        /// How many there are.
        len: usize,
        /// Fills a slot with as many of the first bytes as it holds.
        pack: &'a dyn Fn(SpanMut),
    },
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self::Contiguous(bytes.into())
    }
}

impl<'a> Payload<'a> {
    /// The number of bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Contiguous(bytes) => bytes.len(),
            Self::Packed { len, .. } => len,
        }
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they lie together.
    #[inline(always)]
    pub(crate) fn contiguous(self) -> Option<Span<'a>> {
        match self {
            Self::Contiguous(bytes) => Some(bytes),
            Self::Packed { .. } => None,
        }
    }

    /// Up to `limit` bytes from the start.
    #[inline(always)]
    pub fn first(self, limit: usize) -> Self {
        match self {
            Self::Contiguous(bytes) => Self::Contiguous(bytes.first(limit)),
            Self::Packed { len, pack } => Self::Packed {
                len: len.min(limit),
                pack,
            },
        }
    }

    /// Writes the bytes to the start of `slot`.
    #[inline(always)]
    pub(crate) fn write_to(self, slot: SpanMut) {
        match self {
            Self::Contiguous(bytes) => slot.copy_from(bytes),
            Self::Packed { len, pack } => pack(slot.part(0..len)),
        }
    }

    /// Writes the bytes to the start of `slot`.
    #[inline(always)]
    pub(crate) fn write_to_slice(self, slot: &mut [u8]) {
        // SAFETY: the span is gone before the borrow of `slot` ends.
        self.write_to(unsafe { SpanMut::of(slot) });
    }

    /// Writes the bytes after those in `buffer`.
    pub(crate) fn append_to(self, buffer: &mut Vec<u8>) {
        if let Some(bytes) = self.contiguous() {
            return bytes.append_to(buffer);
        }
        let start = buffer.len();
        buffer.resize(start + self.len(), 0);
        self.write_to_slice(&mut buffer[start..]);
    }
}

/// What a poll finds.
pub enum Event<'a> {
    /// The next frame from a rank.
    Frame {
        /// The sender.
        peer: usize,
        /// Its header.
        header: &'a Header,
        /// Its payload, still in the transport's memory.
        payload: Span<'a>,
    },
    /// The next bytes of a read of [`Target::Pieces`](crate::Target::Pieces). Like a payload, they are cut only at
    /// multiples of [`GRAIN_BYTES`].
    Piece {
        /// The read's.
        token: usize,
        /// Their place in what is read.
        offset: usize,
        /// They are in the transport's memory.
        bytes: Span<'a>,
    },
    /// The read with this token has all its bytes.
    Read(usize),
    /// The read into memory with this token has failed, and its bytes must come another way.
    ReadRefused(usize),
    /// The write with this token no longer needs its data.
    Written(usize),
    /// A part of a long read or write has gone out or come in.
    Progress,
}

/// What came of a look at the next frame from one peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peeked {
    /// The frame was taken.
    Taken,
    /// No frame has come yet.
    Empty,
    /// The frame was left for a poll, or only a poll can tell whether there is one.
    Declined,
}
