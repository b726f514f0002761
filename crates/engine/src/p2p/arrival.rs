//! A message as its first packet describes it, and the record that it gets if it is unexpected.

use rmpi_transport::Span;
use smallvec::SmallVec;

use crate::element::Element;
use crate::envelope::Envelope;
use crate::matching::{Pattern, UnexpectedQueue};
use crate::packet::{MAX_EAGER_BYTES, Source};

#[derive(Clone, Copy)]
pub struct Arrival {
    pub peer: usize,
    pub envelope: Envelope,
    pub kind: Kind,
    /// Its number among the peer's messages, from 1, if the job is traced. Otherwise 0.
    pub ordinal: u32,
    /// Its place among all the messages that have come, which wraps around.
    pub number: u32,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// With its send, if that waits for a FIN.
    Eager {
        send: Option<u32>,
    },
    Rts {
        send: u32,
        source: Source,
    },
    /// It has met a receive, which hands it on through this [relay](super::relay).
    Relayed(usize),
}

impl Arrival {
    /// How much data comes without being asked for.
    pub fn eager_bytes(&self) -> usize {
        match self.kind {
            Kind::Eager { .. } => self.envelope.bytes(),
            Kind::Rts { .. } | Kind::Relayed(_) => 0,
        }
    }

    /// See [`Source::Prompt`].
    #[inline]
    pub fn is_prompt(&self) -> bool {
        matches!(
            self.kind,
            Kind::Rts {
                source: Source::Prompt(_),
                ..
            }
        )
    }

    /// The send that waits for an answer to it.
    pub fn send(&self) -> Option<u32> {
        match self.kind {
            Kind::Eager { send } => send,
            Kind::Rts { send, .. } => Some(send),
            Kind::Relayed(_) => None,
        }
    }
}

const TINY_BYTES: usize = 16;
const TINY_SYNCHRONOUS_BYTES: usize = TINY_BYTES - size_of::<u32>();
const INLINE_BYTES: usize = 64;

/// The record of an unexpected message. A flood is made of tiny messages and then of bare RTSs, so those keep only what
/// their place in the queue does not say.
pub enum Unexpected {
    Tiny {
        element: u8,
        len: u8,
        number: u32,
        data: [u8; TINY_BYTES],
    },
    TinySynchronous {
        element: u8,
        len: u8,
        send: u32,
        number: u32,
        data: [u8; TINY_SYNCHRONOUS_BYTES],
    },
    Rts {
        element: u8,
        is_contiguous: bool,
        send: u32,
        number: u32,
        bytes: usize,
    },
    Other(Box<Other>),
}

pub struct Other {
    arrival: Arrival,
    /// What has arrived of an eager message.
    data: SmallVec<[u8; INLINE_BYTES]>,
}

const _: () = assert!(
    UnexpectedQueue::<Unexpected>::ENTRY_BYTES <= 64,
    "a million must fit the default budget"
);

/// What the allocator adds to an allocation.
const ALLOCATION_BYTES: usize = 16;
const _: () = assert!(
    UnexpectedQueue::<Unexpected>::ENTRY_BYTES + size_of::<Other>() + ALLOCATION_BYTES <= 248,
    "that is what the manual says"
);
/// The most that an unexpected message takes besides its data.
pub const MAX_OVERHEAD_BYTES: usize =
    UnexpectedQueue::<Unexpected>::MAX_ENTRY_BYTES + size_of::<Other>() + 2 * ALLOCATION_BYTES;

/// Records whose messages have been received. The allocator would give their pages back to the kernel after each burst,
/// and the next would have to fault them in again.
#[derive(Default)]
pub struct Spares {
    /// By the logarithm of their capacity.
    #[expect(clippy::vec_box, reason = "the allocation is what is kept")]
    classes: [Vec<Box<Other>>; MAX_EAGER_BYTES.ilog2() as usize + 1],
    bytes: usize,
}

impl Spares {
    #[inline]
    fn take(&mut self, arrival: Arrival) -> Box<Other> {
        let bytes = arrival.eager_bytes();
        if let Some(mut other) = self.classes[bytes.max(INLINE_BYTES).ilog2() as usize].pop() {
            self.bytes -= size_of::<Other>() + other.data.capacity();
            if other.data.capacity() >= bytes {
                other.arrival = arrival;
                other.data.clear();
                return other;
            }
        }
        let data = SmallVec::with_capacity(bytes);
        Box::new(Other { arrival, data })
    }

    /// Keeps `record`, if all then take at most `room`.
    #[inline]
    pub fn keep(&mut self, record: Unexpected, room: usize) {
        if let Unexpected::Other(other) = record
            && let bytes = self.bytes + size_of::<Other>() + other.data.capacity()
            && bytes <= room
        {
            self.bytes = bytes;
            self.classes[other.data.capacity().ilog2() as usize].push(other);
        }
    }
}

impl Unexpected {
    /// The record of a message, of which `fragment` has come so far.
    #[inline]
    pub fn new(arrival: Arrival, fragment: Span, spares: &mut Spares) -> Self {
        let element = arrival.envelope.element().0 as u8;
        let (bytes, number) = (arrival.envelope.bytes(), arrival.number);
        let is_plain = !arrival.envelope.is_collective() && arrival.ordinal == 0;
        let is_whole = is_plain && bytes == fragment.len();
        match arrival.kind {
            Kind::Eager { send: None } if is_whole && bytes <= TINY_BYTES => {
                let mut data = [0; TINY_BYTES];
                fragment.copy_into(&mut data);
                Self::Tiny {
                    element,
                    len: bytes as u8,
                    number,
                    data,
                }
            }
            Kind::Eager { send: Some(send) } if is_whole && bytes <= TINY_SYNCHRONOUS_BYTES => {
                let mut data = [0; TINY_SYNCHRONOUS_BYTES];
                fragment.copy_into(&mut data);
                Self::TinySynchronous {
                    element,
                    len: bytes as u8,
                    send,
                    number,
                    data,
                }
            }
            Kind::Rts {
                send,
                source: source @ (Source::Scattered | Source::Contiguous),
            } if is_plain => Self::Rts {
                element,
                is_contiguous: source == Source::Contiguous,
                send,
                number,
                bytes,
            },
            _ => {
                let mut record = Self::Other(spares.take(arrival));
                record.append(fragment);
                record
            }
        }
    }

    /// Adds the next fragment of an eager message.
    pub fn append(&mut self, fragment: Span) {
        let Self::Other(other) = self else {
            unreachable!("the small records are complete from the start")
        };
        let len = other.data.len();
        other.data.reserve(fragment.len());
        // SAFETY: the vector has this much room, and the copy initialises it before the length covers it.
        unsafe {
            rmpi_transport::SpanMut::new(other.data.as_mut_ptr().add(len), fragment.len())
                .copy_from(fragment);
            other.data.set_len(len + fragment.len());
        }
    }

    /// `pattern` is what the record was queued with.
    #[inline]
    pub fn arrival(&self, pattern: Pattern) -> Arrival {
        let (element, bytes, kind, number) = match *self {
            Self::Tiny {
                element,
                len,
                number,
                ..
            } => (element, len.into(), Kind::Eager { send: None }, number),
            Self::TinySynchronous {
                element,
                len,
                send,
                number,
                ..
            } => (
                element,
                len.into(),
                Kind::Eager { send: Some(send) },
                number,
            ),
            Self::Rts {
                element,
                is_contiguous,
                send,
                number,
                bytes,
            } => {
                let source = if is_contiguous {
                    Source::Contiguous
                } else {
                    Source::Scattered
                };
                (element, bytes, Kind::Rts { send, source }, number)
            }
            Self::Other(ref other) => return other.arrival,
        };
        Arrival {
            peer: pattern.source.unwrap_or(0) as usize,
            envelope: Envelope::new(
                pattern.context,
                pattern.tag.unwrap_or(0),
                Element(element.into()),
                bytes,
            ),
            kind,
            ordinal: 0,
            number,
        }
    }

    /// Makes it the record of a message that comes through `relay`. It must not be one of the small records.
    pub fn set_relay(&mut self, relay: usize) {
        if let Self::Other(other) = self {
            other.arrival.kind = Kind::Relayed(relay);
        }
    }

    /// Its envelope and what has come of its data, if it is eager and its sender waits for no answer.
    #[inline(always)]
    pub fn plain_eager(&self, pattern: Pattern) -> Option<(Envelope, &[u8])> {
        let arrival = self.arrival(pattern);
        matches!(arrival.kind, Kind::Eager { send: None }).then(|| (arrival.envelope, self.data()))
    }

    /// What has arrived of its data.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match self {
            Self::Tiny { len, data, .. } => &data[..usize::from(*len)],
            Self::TinySynchronous { len, data, .. } => &data[..usize::from(*len)],
            Self::Rts { .. } => &[],
            Self::Other(other) => &other.data,
        }
    }

    /// How much of an eager message has yet to arrive.
    #[inline]
    pub fn missing(&self) -> usize {
        match self {
            Self::Other(other) => other.arrival.eager_bytes() - other.data.len(),
            _ => 0,
        }
    }

    /// The memory that it takes outside the queue. A prompt message counts for what its fetch will take.
    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        let Self::Other(other) = self else { return 0 };
        let data_bytes = if other.data.spilled() {
            other.data.capacity() + ALLOCATION_BYTES
        } else {
            0
        };
        let fetch_bytes = other.arrival.envelope.bytes() * usize::from(other.arrival.is_prompt());
        size_of::<Other>() + ALLOCATION_BYTES + data_bytes + fetch_bytes
    }
}
