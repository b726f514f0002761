//! The registered memory through which frames pass, and how much of it the lock limit allows.

use std::ops::Range;

use rmpi_control::system;
use rmpi_verbs::ports::LOCKED_BYTES;

use crate::frame::{GRAIN_BYTES, Header};
use crate::span::RawSpanMut;
use crate::tuning::{
    BOUNCE_BUFFERS, BOUNCE_BYTES, MAX_ENDPOINT_BYTES, RC_CREDITS, RC_FRAME_BYTES, SEND_SLOTS,
    UD_RECEIVES,
};

/// Every datagram lands after this much room for a global route header, whether it had one or not.
pub const GRH_BYTES: usize = 40;
/// Every slot has room for its largest packet, and starts on a cache line.
const UD_SLOT_BYTES: usize = (GRH_BYTES + 4096).next_multiple_of(64);
const RC_SLOT_BYTES: usize = (size_of::<Header>() + RC_FRAME_BYTES).next_multiple_of(64);
const UD_SLOTS: usize = UD_RECEIVES + SEND_SLOTS;
/// The bounce buffers come first, then the slots for UD, and then those for RC.
const UD_START: usize = BOUNCE_BUFFERS * BOUNCE_BYTES;
const RC_START: usize = UD_START + UD_SLOTS * UD_SLOT_BYTES;

/// What an mlx5 adapter locks for its queues, worked out from its provider: at first, for each connection, and for each
/// receive. The first includes rounding the pool up to a page of 64 KiB.
const QUEUE_BYTES: usize = 192 << 10;
const CONNECTION_BYTES: usize = 16 << 10;
const RECEIVE_BYTES: usize = 256;

/// One for a frame, and one for the message that returns credits.
const LEAST_CREDITS: usize = 2;

const _: () =
    assert!(RC_FRAME_BYTES.is_multiple_of(GRAIN_BYTES) && BOUNCE_BYTES.is_multiple_of(GRAIN_BYTES));
const _: () = assert!(*RC_CREDITS.start() >= LEAST_CREDITS);
const _: () = assert!(
    Sizes {
        connections: 16,
        credits: *RC_CREDITS.start()
    }
    .locked_bytes()
        <= LOCKED_BYTES,
    "that is what the manual promises"
);

/// How many RC connections a rank may have, and how many receives it posts for each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizes {
    pub connections: usize,
    pub credits: usize,
}

impl Sizes {
    /// Up to `wanted` connections, within half the lock limit: the rest is for the program's buffers. There are
    /// `needed` in any case, with fewer credits if it comes to that.
    pub fn new(lock_limit: Option<usize>, wanted: usize, needed: usize) -> Self {
        let share = lock_limit.map_or(usize::MAX, |limit| limit / 2);
        let none = Self {
            connections: 0,
            credits: 0,
        };
        let room = |least: usize| {
            let bytes = share.clamp(least, MAX_ENDPOINT_BYTES);
            bytes.saturating_sub(none.locked_bytes())
        };
        let slot_bytes = RC_SLOT_BYTES + RECEIVE_BYTES;
        let most = room(LOCKED_BYTES) / (CONNECTION_BYTES + RC_CREDITS.start() * slot_bytes);
        let connections = wanted.min(most).max(needed);
        let credits =
            |room: usize| (room / connections.max(1)).saturating_sub(CONNECTION_BYTES) / slot_bytes;
        // Under a very low limit, only the least useful credits may take more than half.
        let least = credits(room(LOCKED_BYTES)).clamp(LEAST_CREDITS, *RC_CREDITS.start());
        Self {
            connections,
            credits: credits(room(0)).clamp(least, *RC_CREDITS.end()),
        }
    }

    pub const fn receives(self) -> usize {
        self.connections * self.credits
    }

    const fn pool_bytes(self) -> usize {
        RC_START + (SEND_SLOTS + self.receives()) * RC_SLOT_BYTES
    }

    /// What the pool and the adapter's own queues take of the lock limit.
    pub const fn locked_bytes(self) -> usize {
        self.pool_bytes()
            + QUEUE_BYTES
            + self.connections * CONNECTION_BYTES
            + self.receives() * RECEIVE_BYTES
    }
}

/// The place of one packet in the pool.
#[derive(Clone, Copy)]
pub struct Slot(pub u32);

impl Slot {
    pub const UD_RECEIVES: Range<usize> = 0..UD_RECEIVES;
    pub const UD_SENDS: Range<usize> = UD_RECEIVES..UD_SLOTS;
    /// The receives for RC follow these.
    pub const RC_SENDS: Range<usize> = UD_SLOTS..UD_SLOTS + SEND_SLOTS;

    pub fn all(indices: Range<usize>) -> Vec<Self> {
        indices.map(|index| Self(index as u32)).collect()
    }

    pub fn is_ud(self) -> bool {
        (self.0 as usize) < UD_SLOTS
    }
}

pub struct Pool {
    pages: RawSpanMut,
    _memory: Vec<u8>,
}

impl Pool {
    /// Whole pages, since old kernels hide registered ones from a forked child.
    ///
    /// # Safety
    /// No span of the pool may be used, by a device either, once it is dropped.
    pub unsafe fn new(sizes: Sizes) -> Self {
        let page = system::page_bytes();
        let bytes = sizes.pool_bytes().next_multiple_of(page);
        let mut memory = vec![0u8; bytes + page];
        let start = memory.as_ptr().align_offset(page);
        Self {
            // SAFETY: the vector stays beside the span, and is not touched again.
            pages: unsafe { RawSpanMut::of(&mut memory[start..start + bytes]) },
            _memory: memory,
        }
    }

    pub fn pages(&self) -> RawSpanMut {
        self.pages
    }

    #[inline]
    pub fn slot(&self, slot: Slot) -> RawSpanMut {
        let (start, bytes) = match slot.0 as usize {
            index if slot.is_ud() => (UD_START + index * UD_SLOT_BYTES, UD_SLOT_BYTES),
            index => (RC_START + (index - UD_SLOTS) * RC_SLOT_BYTES, RC_SLOT_BYTES),
        };
        self.pages.part(start..start + bytes)
    }

    /// Where a read lands whose target is not registered.
    pub fn bounce_buffer(&self, index: usize) -> RawSpanMut {
        self.pages
            .part(index * BOUNCE_BYTES..(index + 1) * BOUNCE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_follows_the_lock_limit() {
        let sizes = |limit_mib: Option<usize>, wanted, needed| {
            let sizes = Sizes::new(limit_mib.map(|mib| mib << 20), wanted, needed);
            (
                sizes.connections,
                sizes.credits,
                sizes.locked_bytes().div_ceil(1 << 20),
            )
        };
        assert_eq!(sizes(Some(8), 1, 0), (1, 96, 4));
        assert_eq!(sizes(Some(4), 1, 0), (1, 8, 3));
        assert_eq!(sizes(Some(8), 64, 0), (22, 8, 4));
        assert_eq!(sizes(None, 64, 0), (64, 32, 20));
        assert_eq!(sizes(Some(8), 100, 100), (100, 2, 6));
    }
}
