//! Hands out a sender's bounce buffers, which carry the payloads that are too long for a slot of a queue.
//!
//! A cursor goes round the pool, so buffers are mostly freed in the order in which they were taken. It steps over those
//! that a slow receiver still holds. Half of the pool is common, and each receiver has an equal share of the other half
//! reserved. So receivers that compute cannot starve one that is waiting.

use std::collections::VecDeque;
use std::ops::Range;

/// Bounce buffers are measured in pairs of cache lines.
pub const UNIT_BYTES: usize = 128;

/// A bounce buffer that a frame holds until its receiver has taken it.
struct Held {
    start: u16,
    end: u16,
    receiver: u16,
    ticket: u64,
}

impl Held {
    fn units(&self) -> usize {
        usize::from(self.end - self.start)
    }
}

/// What the pool has for a payload.
pub enum Room {
    /// A buffer at this unit, which may be shorter than the payload.
    At { start: u16, bytes: usize },
    /// Nothing until the receiver itself has taken a frame.
    HeldByReceiver,
    /// Nothing until some other receiver has.
    HeldByOthers,
}

/// Receivers are known by their index on the node.
pub struct Pool {
    units: usize,
    cursor: usize,
    /// In the order in which the cursor will meet them.
    held: VecDeque<Held>,
    /// The units in `held`: in all, and by receiver.
    used: usize,
    used_by: Vec<usize>,
    /// Any receiver gets a buffer while no more than this is used in all.
    common: usize,
    /// Beyond that, it gets one while it holds no more than this itself.
    reserved: usize,
}

impl Pool {
    pub fn new(bytes: usize, ranks: usize) -> Self {
        let units = bytes / UNIT_BYTES;
        Self {
            units,
            cursor: 0,
            held: VecDeque::with_capacity(units),
            used: 0,
            used_by: vec![0; ranks],
            // With two ranks there is no third to protect.
            common: if ranks > 2 { units / 2 } else { usize::MAX },
            reserved: units / 2 / ranks,
        }
    }

    /// The most units that `receiver` may be given now.
    #[inline]
    fn allowance(&self, receiver: usize) -> usize {
        let own = self.reserved.saturating_sub(self.used_by[receiver]);
        own.max(self.common.saturating_sub(self.used))
    }

    /// Finds a buffer for a payload to `receiver`. `is_consumed` tells whether a receiver has taken a ticket's frame.
    #[inline]
    pub fn find(
        &mut self,
        bytes: usize,
        receiver: usize,
        mut is_consumed: impl FnMut(usize, u64) -> bool,
    ) -> Room {
        let mut units = bytes.div_ceil(UNIT_BYTES);
        if self.allowance(receiver) < units {
            self.free_consumed(&mut is_consumed);
            if self.allowance(receiver) < units && self.used_by[receiver] > 0 {
                return Room::HeldByReceiver;
            }
            units = units.min(self.allowance(receiver));
        }
        let mut steps_left = self.held.len();
        while units > 0 {
            let ahead = self
                .held
                .front()
                .filter(|held| usize::from(held.start) >= self.cursor);
            if self.cursor + units <= ahead.map_or(self.units, |held| held.start.into()) {
                return Room::At {
                    start: self.cursor as u16,
                    bytes: bytes.min(units * UNIT_BYTES),
                };
            }
            match ahead {
                None => self.cursor = 0,
                Some(held) if is_consumed(held.receiver.into(), held.ticket) => self.free_next(),
                Some(held) if usize::from(held.receiver) == receiver => {
                    return Room::HeldByReceiver;
                }
                // A whole round has found no gap of this length.
                Some(_) if steps_left == 0 => {
                    units /= 2;
                    steps_left = self.held.len();
                }
                Some(&Held { end, .. }) => {
                    self.held.rotate_left(1);
                    self.cursor = end.into();
                    steps_left -= 1;
                }
            }
        }
        Room::HeldByOthers
    }

    #[inline]
    fn free_next(&mut self) {
        let Some(freed) = self.held.pop_front() else {
            return;
        };
        self.used_by[usize::from(freed.receiver)] -= freed.units();
        self.used -= freed.units();
    }

    /// Frees every buffer that can be, not only those that the cursor has met.
    fn free_consumed(&mut self, is_consumed: &mut impl FnMut(usize, u64) -> bool) {
        self.held.retain(|held| {
            let is_free = is_consumed(held.receiver.into(), held.ticket);
            if is_free {
                self.used_by[usize::from(held.receiver)] -= held.units();
                self.used -= held.units();
            }
            !is_free
        });
    }

    /// The bytes that a further payload of this length is likely to get.
    #[inline]
    pub fn next_room(&self, bytes: usize) -> Range<usize> {
        let fits = self.cursor + bytes.div_ceil(UNIT_BYTES) <= self.units;
        let start = if fits { self.cursor * UNIT_BYTES } else { 0 };
        start..start + bytes
    }

    /// Takes the buffer that [`Self::find`] has just found.
    #[inline]
    pub fn take(&mut self, start: u16, bytes: usize, receiver: usize, ticket: u64) {
        let units = bytes.div_ceil(UNIT_BYTES);
        self.used += units;
        self.used_by[receiver] += units;
        self.cursor = usize::from(start) + units;
        self.held.push_back(Held {
            start,
            end: self.cursor as u16,
            receiver: receiver as u16,
            ticket,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL_BYTES: usize = 512 << 10;

    #[test]
    fn no_buffer_is_given_twice_and_no_unit_is_lost() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut pool = Pool::new(POOL_BYTES, 4);
            let mut held: Vec<(usize, u64, Range<usize>)> = Vec::new();
            let mut served = 0;
            for ticket in 0..5000 {
                // Receiver 0 gets the first frames and never takes one.
                let receiver = if ticket < 5 { 0 } else { random.usize(1..4) };
                let is_consumed =
                    |rank, ticket| held.iter().all(|it| (it.0, it.1) != (rank, ticket));
                let Room::At { start, bytes } =
                    pool.find(random.usize(81..=32 << 10), receiver, is_consumed)
                else {
                    held.retain(|it| it.0 != receiver);
                    continue;
                };
                let room = usize::from(start) * UNIT_BYTES..usize::from(start) * UNIT_BYTES + bytes;
                assert!(room.end <= POOL_BYTES, "seed {seed}");
                assert!(
                    held.iter()
                        .all(|it| it.2.end <= room.start || room.end <= it.2.start),
                    "seed {seed}"
                );
                pool.take(start, bytes, receiver, ticket);
                held.push((receiver, ticket, room));
                served += 1;
            }
            assert!(served > 3000, "seed {seed}: only {served}");
            let used = pool.used;
            pool.free_consumed(&mut |_, _| false);
            assert_eq!(pool.used, used, "seed {seed}");
            pool.free_consumed(&mut |_, _| true);
            assert_eq!(
                (pool.used, &pool.used_by[..]),
                (0, &[0; 4][..]),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn receivers_that_compute_leave_long_buffers_to_one_that_does_not() {
        for ranks in [3, 8, 32] {
            let mut pool = Pool::new(POOL_BYTES, ranks);
            for stalled in 1..ranks {
                while let Room::At { start, bytes } = pool.find(16 << 10, stalled, |_, _| false) {
                    pool.take(start, bytes, stalled, 0);
                }
            }
            for ticket in 0..100 {
                let Room::At { start, bytes } = pool.find(64 << 10, 0, |receiver, _| receiver == 0)
                else {
                    panic!("{ranks} ranks: no buffer");
                };
                assert!(
                    bytes >= (POOL_BYTES / 2 / ranks).min(64 << 10),
                    "{ranks} ranks: only {bytes} bytes"
                );
                pool.take(start, bytes, 0, ticket);
            }
        }
    }
}
