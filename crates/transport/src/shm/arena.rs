//! Hands out room in a rank's staging area, for payloads too long for a slot.
//!
//! A cursor goes round the area, so room is mostly freed in the order it was taken. It steps over what another, slow
//! receiver still holds.

use std::collections::VecDeque;
use std::ops::Range;

/// Room is counted in pairs of cache lines.
pub const UNIT_BYTES: usize = 128;

/// Room that a frame holds until its receiver has taken it.
struct Lease {
    start: u16,
    end: u16,
    receiver: u32,
    ticket: u64,
}

pub enum Room {
    /// Free from this unit on.
    At(u16),
    /// The receiver itself must take a frame first.
    HeldByReceiver,
    HeldByOthers,
}

pub struct Arena {
    units: usize,
    cursor: usize,
    /// In the order in which the cursor will meet them.
    leases: VecDeque<Lease>,
}

impl Arena {
    pub fn new(bytes: usize) -> Self {
        Self {
            units: bytes / UNIT_BYTES,
            cursor: 0,
            leases: VecDeque::with_capacity(bytes / UNIT_BYTES),
        }
    }

    /// Finds room for a payload to `receiver`. `is_consumed` tells whether a receiver has taken a ticket's frame.
    #[inline]
    pub fn find(
        &mut self,
        bytes: usize,
        receiver: usize,
        mut is_consumed: impl FnMut(usize, u64) -> bool,
    ) -> Room {
        let units = bytes.div_ceil(UNIT_BYTES);
        let mut steps_left = self.leases.len();
        loop {
            let ahead = self
                .leases
                .front()
                .filter(|lease| usize::from(lease.start) >= self.cursor);
            if self.cursor + units <= ahead.map_or(self.units, |lease| lease.start.into()) {
                return Room::At(self.cursor as u16);
            }
            match ahead {
                None => self.cursor = 0,
                Some(lease) if is_consumed(lease.receiver as usize, lease.ticket) => {
                    drop(self.leases.pop_front())
                }
                Some(lease) if lease.receiver as usize == receiver => return Room::HeldByReceiver,
                Some(_) if steps_left == 0 => return Room::HeldByOthers,
                Some(lease) => {
                    let (start, end) = (lease.start, lease.end);
                    let sharers = self
                        .leases
                        .iter()
                        .take_while(|lease| lease.start == start)
                        .count();
                    self.cursor = end.into();
                    self.leases.rotate_left(sharers);
                    steps_left -= 1;
                }
            }
        }
    }

    /// The bytes that a further payload of this length is likely to get.
    #[inline]
    pub fn next_room(&self, bytes: usize) -> Range<usize> {
        let start = if self.cursor + bytes.div_ceil(UNIT_BYTES) <= self.units {
            self.cursor * UNIT_BYTES
        } else {
            0
        };
        start..start + bytes
    }

    /// Takes the room that [`Self::find`] has just found, or shares the room that was taken last.
    #[inline]
    pub fn lease(&mut self, start: u16, bytes: usize, receiver: usize, ticket: u64) {
        self.cursor = usize::from(start) + bytes.div_ceil(UNIT_BYTES);
        self.leases.push_back(Lease {
            start,
            end: self.cursor as u16,
            receiver: receiver as u32,
            ticket,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_never_given_twice_and_a_stalled_receiver_blocks_nobody() {
        for seed in 0..20 {
            let (mut random, mut arena) = (fastrand::Rng::with_seed(seed), Arena::new(512 << 10));
            let mut held: Vec<(usize, u64, Range<usize>)> = Vec::new();
            let mut served = 0;
            for ticket in 0..5000 {
                // Receiver 0 gets the first frames and never takes one.
                let receiver = if ticket < 5 { 0 } else { random.usize(1..4) };
                let bytes = random.usize(81..=32 << 10);
                if let Room::At(unit) = arena.find(bytes, receiver, |rank, ticket| {
                    held.iter().all(|it| (it.0, it.1) != (rank, ticket))
                }) {
                    let room =
                        usize::from(unit) * UNIT_BYTES..usize::from(unit) * UNIT_BYTES + bytes;
                    assert!(room.end <= 512 << 10, "seed {seed}");
                    assert!(
                        held.iter()
                            .all(|it| it.2.end <= room.start || room.end <= it.2.start),
                        "seed {seed}"
                    );
                    let sharers = (1..4).filter(|&other| other != receiver && random.u8(..4) == 0);
                    for receiver in [receiver].into_iter().chain(sharers) {
                        arena.lease(unit, bytes, receiver, ticket);
                        held.push((receiver, ticket, room.clone()));
                    }
                    served += 1;
                } else {
                    let taker = random.usize(1..4);
                    held.retain(|it| it.0 != taker);
                }
            }
            assert!(served > 3000, "seed {seed}: only {served}");
        }
    }
}
