//! The words of the transport contract.

use bytemuck::{Pod, Zeroable};

use crate::RawSpan;

/// The fixed part of a frame. Its meaning is the engine's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The part that tends to differ from one frame to the next. The rest tends to repeat, and may be left out.
    pub label: u32,
    /// Its two low bits are the flags below.
    pub detail: u32,
    /// The rest.
    pub words: [u64; 3],
}

impl Header {
    /// The statistics count this frame as a message.
    pub const OPENS_MESSAGE: u32 = 1;
    /// The statistics count this frame's payload.
    pub const CARRIES_DATA: u32 = 2;

    /// Whether all but the label is the same. It has no branch, and reads only whole words.
    #[inline(always)]
    pub fn repeats(&self, other: &Self) -> bool {
        let differs = |index: usize| self.words[index] ^ other.words[index];
        differs(0) | differs(1) | differs(2) | u64::from(self.detail ^ other.detail) == 0
    }

    #[inline(always)]
    pub(crate) fn count(&self, payload_bytes: usize, volume: &mut rmpi_control::message::Volume) {
        volume.messages += u64::from(self.detail & Self::OPENS_MESSAGE);
        volume.bytes += if self.detail & Self::CARRIES_DATA == 0 {
            0
        } else {
            payload_bytes as u64
        };
    }
}

/// What a poll finds.
pub enum Event<'a> {
    /// The next frame from a rank, with its payload, which is lent only until the event has been dealt with.
    Frame(usize, &'a Header, RawSpan),
    /// The put that was started with this token no longer needs its memory.
    PutDone(usize),
    /// The get that was started with this token has all its bytes.
    GetDone(usize),
    /// Some of a put has gone out or come in, on a network whose puts move only while it is called.
    Progress,
}

/// What the taker of an event says.
#[derive(Clone, Copy, PartialEq)]
pub enum Reply {
    /// It is dealt with, and more from the same sender are welcome now.
    More,
    /// It is dealt with.
    Enough,
    /// Leave the frame where it is, which holds up those behind it from the same sender.
    Later,
}

/// Memory of one rank that another may write to, or read.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    /// Its start.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// What the adapter asks for.
    pub key: u32,
    /// Names it to its owner.
    pub id: u32,
}

/// How an attempt at a bulk transfer went.
#[derive(Debug, PartialEq, Eq)]
pub enum Bulk {
    /// This many bytes are on their way. Frames that are sent after a put arrive after it.
    Started(usize),
    /// All the bytes are there.
    Done,
    /// Try again after a poll.
    Full,
    /// Send the bytes as frames.
    Unavailable,
}

/// A failure that ends the job. It is one pointer wide, so that results on the fast path stay in registers.
#[derive(Debug, Clone)]
pub struct Fault(Box<(String, Option<usize>)>);

impl Fault {
    /// A failure on the way to `peer`, which may only mean that the peer has died.
    #[cold]
    pub fn towards(peer: usize, words: String) -> Self {
        Self(Box::new((words, Some(peer))))
    }

    /// What happened, and what to do.
    pub fn message(&self) -> &str {
        &self.0.0
    }

    /// See [`Self::towards`].
    pub fn peer(&self) -> Option<usize> {
        self.0.1
    }
}

impl From<String> for Fault {
    #[cold]
    fn from(words: String) -> Self {
        Self(Box::new((words, None)))
    }
}

impl From<std::io::Error> for Fault {
    #[cold]
    fn from(error: std::io::Error) -> Self {
        error.to_string().into()
    }
}
