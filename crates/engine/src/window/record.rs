//! What the two ends of a window say to each other. Each direction has two streams of bytes, which frames may cut anywhere.
//!
//! *Requests* are records, each with its data, so that many small operations share a frame. *Replies* are only the data that
//! requests have asked for, in their order.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rmpi_transport::{Header, Key, NoKey, Span};

use super::access::{Kernels, Update};
use super::locks::LockKind;
use crate::layout::Stripe;
use crate::packet::Violation;

/// No [packet](crate::packet) has this bit in its kind.
const FOR_WINDOW: u32 = 0x80;
const IS_REPLY: u32 = 4;
/// The most that one record may touch, so that a peer's mistake cannot make a target allocate without bound.
pub const MAX_RECORD_BYTES: usize = 128 << 10;
pub const HEAD_BYTES: usize = size_of::<Head>();

/// Whether a frame belongs to one of the streams.
#[inline(always)]
pub fn is_for_window(header: &Header) -> bool {
    header.detail & FOR_WINDOW != 0
}

/// The header of a stream's frames.
#[derive(Clone, Copy)]
pub struct Stream {
    /// That of the window's communicator, and the sender's rank in it.
    pub context: u64,
    pub rank: usize,
    pub is_reply: bool,
}

impl Stream {
    pub fn header(self) -> Header {
        Header {
            label: self.rank as u32,
            detail: FOR_WINDOW | Header::CARRIES_DATA | if self.is_reply { IS_REPLY } else { 0 },
            fields: [self.context, 0, 0],
        }
    }

    pub fn of(header: &Header) -> Self {
        Self {
            context: header.fields[0],
            rank: header.label as usize,
            is_reply: header.detail & IS_REPLY != 0,
        }
    }
}

#[derive(Clone)]
pub enum Record {
    /// Its data follows.
    Put(Stripe),
    /// The reply is the stripe's bytes.
    Get(Stripe),
    /// Its operand follows. If it `fetches`, the reply is the old values.
    Update {
        stripe: Stripe,
        update: Update,
        fetches: bool,
    },
    /// The reply is one byte, which says that all earlier records have been served.
    Flush,
    Lock(LockKind),
    Granted,
    Unlock,
    /// Asks for the region that has this offset.
    Describe(isize),
    /// The answer. If there is no such region, it is empty and starts at that offset. A key follows, if there is one.
    Region {
        bytes: Range<isize>,
        unit: usize,
        key: Result<(), NoKey>,
    },
    /// An access to these bytes has come after they were detached.
    Refused(Range<isize>),
    /// The sender has dropped its counter.
    Leave,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    kind: u8,
    flag: u8,
    code: u16,
    count: u32,
    offset: isize,
    bytes: usize,
    stride: isize,
}

mod kind {
    pub const PUT: u8 = 0;
    pub const GET: u8 = 1;
    pub const REDUCE: u8 = 2;
    pub const REPLACE: u8 = 3;
    pub const FETCH: u8 = 4;
    pub const COMPARE_SWAP: u8 = 5;
    pub const FLUSH: u8 = 6;
    pub const LOCK: u8 = 7;
    pub const GRANTED: u8 = 8;
    pub const UNLOCK: u8 = 9;
    pub const DESCRIBE: u8 = 10;
    pub const REGION: u8 = 11;
    pub const REFUSED: u8 = 12;
    pub const LEAVE: u8 = 13;
}

impl Record {
    /// The length of what follows it.
    #[inline(always)]
    pub fn data_bytes(&self) -> usize {
        match self {
            Self::Put(stripe) => stripe.bytes(),
            Self::Update { stripe, update, .. } => update.operand_of(0..stripe.bytes()).len(),
            Self::Region { key: Ok(()), .. } => size_of::<Key>(),
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn head(&self) -> Head {
        let plain = |kind: u8, flag: u8| Head {
            kind,
            flag,
            ..Head::default()
        };
        let with_stripe = |head: Head, it: &Stripe| Head {
            count: it.count as u32,
            offset: it.offset,
            bytes: it.block_bytes,
            stride: it.stride,
            ..head
        };
        let with_range = |head: Head, it: &Range<isize>| Head {
            offset: it.start,
            stride: it.end,
            ..head
        };
        match self {
            Self::Put(stripe) => with_stripe(plain(kind::PUT, 0), stripe),
            Self::Get(stripe) => with_stripe(plain(kind::GET, 0), stripe),
            Self::Update {
                stripe,
                update,
                fetches,
            } => {
                let (kind, code) = match *update {
                    Update::Reduce(code, _) => (kind::REDUCE, code),
                    Update::Replace(bytes) => (kind::REPLACE, bytes.into()),
                    Update::Fetch(bytes) => (kind::FETCH, bytes.into()),
                    Update::CompareSwap => (kind::COMPARE_SWAP, 0),
                };
                with_stripe(
                    Head {
                        code,
                        ..plain(kind, u8::from(*fetches))
                    },
                    stripe,
                )
            }
            Self::Flush => plain(kind::FLUSH, 0),
            Self::Lock(lock) => plain(kind::LOCK, u8::from(*lock == LockKind::Exclusive)),
            Self::Granted => plain(kind::GRANTED, 0),
            Self::Unlock => plain(kind::UNLOCK, 0),
            Self::Describe(offset) => with_range(plain(kind::DESCRIBE, 0), &(*offset..0)),
            Self::Region { bytes, unit, key } => {
                let flag = key.map_or_else(|why| 1 + u8::from(why == NoKey::Unregistered), |()| 0);
                with_range(
                    Head {
                        bytes: *unit,
                        ..plain(kind::REGION, flag)
                    },
                    bytes,
                )
            }
            Self::Refused(bytes) => with_range(plain(kind::REFUSED, 0), bytes),
            Self::Leave => plain(kind::LEAVE, 0),
        }
    }

    /// The record at the start of `bytes`, which have at least its head.
    #[inline(always)]
    pub fn decode(bytes: Span, kernels: Kernels) -> Result<Self, Violation> {
        let head: Head = bytes.read(0);
        let stripe = Stripe {
            offset: head.offset,
            block_bytes: head.bytes,
            count: head.count as usize,
            stride: head.stride,
        };
        let is_bounded =
            (1..=MAX_RECORD_BYTES).contains(&stripe.block_bytes.saturating_mul(stripe.count));
        let update = |update: Update| match update.element_bytes(stripe.bytes()) {
            0 => Err(Violation("an element has bytes")),
            _ => Ok(Self::Update {
                stripe,
                update,
                fetches: head.flag != 0,
            }),
        };
        Ok(match head.kind {
            ..kind::FLUSH if !is_bounded => {
                return Err(Violation("an access is neither empty nor too long"));
            }
            kind::PUT => Self::Put(stripe),
            kind::GET => Self::Get(stripe),
            kind::REDUCE => {
                let reducer = kernels(head.code).ok_or(Violation("an operation is known"))?;
                update(Update::Reduce(head.code, reducer))?
            }
            kind::REPLACE => update(Update::Replace(head.code as u8))?,
            kind::FETCH => update(Update::Fetch(head.code as u8))?,
            kind::COMPARE_SWAP if stripe.count == 1 => update(Update::CompareSwap)?,
            kind::FLUSH => Self::Flush,
            kind::LOCK => {
                Self::Lock([LockKind::Shared, LockKind::Exclusive][usize::from(head.flag != 0)])
            }
            kind::GRANTED => Self::Granted,
            kind::UNLOCK => Self::Unlock,
            kind::DESCRIBE => Self::Describe(head.offset),
            kind::REGION => Self::Region {
                bytes: head.offset..head.stride,
                unit: head.bytes,
                key: [Ok(()), Err(NoKey::Unsupported), Err(NoKey::Unregistered)]
                    [usize::from(head.flag.min(2))],
            },
            kind::REFUSED => Self::Refused(head.offset..head.stride),
            kind::LEAVE => Self::Leave,
            _ => return Err(Violation("a record is of a known kind")),
        })
    }
}
