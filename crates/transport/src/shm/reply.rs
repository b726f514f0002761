//! Reply buffers: bounce buffers that two ranks pass back and forth.
//!
//! Writing to the sender's pool first wins each line back from its last reader, so a line crosses between the cores
//! twice. A rank that has just read a line holds it already. So the buffer that a frame arrives in becomes its
//! receiver's, to answer in. Nothing is ever asked back: a rank that has run out uses its pool.

use crate::span::RawSpanMut;

const UNITS: usize = u64::BITS as usize;
/// Tells the place of a reply buffer from a place in the pool.
pub const MARK: u16 = 1 << 15;

/// One rank's view of the reply buffers that it shares with another.
pub struct ReplyBuffers {
    memory: RawSpanMut,
    unit_shift: u32,
    /// A bit for each unit that only this rank may touch.
    held: u64,
}

impl ReplyBuffers {
    /// The view of side 0 or 1, which start with half each. The memory's length is a power of two.
    pub fn new(memory: RawSpanMut, side: usize) -> Self {
        Self {
            memory,
            unit_shift: (memory.len() / UNITS).ilog2(),
            held: u64::from(u32::MAX) << (side * UNITS / 2),
        }
    }

    /// The lowest place that is free for `len` bytes, so that the same few lines stay in use.
    #[inline]
    pub fn find(&self, len: usize) -> Option<u16> {
        let units = self.units(len);
        if units > UNITS {
            return None;
        }
        // Each bit of `starts` begins a run of `run` units that this rank holds.
        let mut starts = self.held;
        let mut run = 1;
        while run < units && starts != 0 {
            let step = run.min(units - run);
            starts &= starts >> step;
            run += step;
        }
        (starts != 0).then(|| MARK | starts.trailing_zeros() as u16)
    }

    /// The bytes at `place`, unless that is in the pool.
    #[inline(always)]
    pub fn buffer(&self, place: u16, len: usize) -> Option<RawSpanMut> {
        let start = usize::from(place.checked_sub(MARK)?) << self.unit_shift;
        Some(self.memory.part(start..start + len))
    }

    /// Notes that a frame has been sent or taken, which moves its units, if it has any, from one rank to the other.
    #[inline(always)]
    pub fn pass(&mut self, place: u16, len: usize) {
        if let Some(first) = place.checked_sub(MARK) {
            self.held ^= u64::MAX >> (UNITS - self.units(len)) << first;
        }
    }

    #[inline(always)]
    fn units(&self, len: usize) -> usize {
        ((len - 1) >> self.unit_shift) + 1
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_payload_stays_whole_until_it_is_taken_and_no_unit_is_lost() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut memory = vec![0u8; 8 << 10];
            // SAFETY: the memory outlives both views, and is used only through them.
            let memory = unsafe { RawSpanMut::of(&mut memory) };
            let (mut views, mut queues) = (
                [0, 1].map(|side| ReplyBuffers::new(memory, side)),
                [0, 1].map(|_| VecDeque::new()),
            );
            let mut sent = 0;
            for turn in 0..3000 {
                let side = random.usize(..2);
                let len = random.usize(1..=9000) >> random.u8(..6) | 1;
                if let Some(place) = views[side]
                    .find(len)
                    .filter(|_| turn < 2800 && random.bool())
                {
                    (0..len).for_each(|offset| {
                        views[side]
                            .buffer(place, len)
                            .unwrap()
                            .write(offset, sent as u8)
                    });
                    views[side].pass(place, len);
                    queues[1 - side].push_back((place, len, sent as u8));
                    sent += 1;
                } else if let Some((place, len, fill)) = queues[side].pop_front() {
                    let bytes = views[side].buffer(place, len).unwrap().span();
                    assert!(
                        (0..len).all(|offset| bytes.read::<u8>(offset) == fill),
                        "seed {seed}"
                    );
                    views[side].pass(place, len);
                }
            }
            assert!(
                sent > 500 && views[0].held == !views[1].held,
                "seed {seed}: {sent} sent"
            );
        }
    }

    #[test]
    fn an_answer_goes_where_the_question_lay() {
        let mut memory = vec![0u8; 8 << 10];
        // SAFETY: it is never touched.
        let [mut asker, mut answerer] =
            [0, 1].map(|side| ReplyBuffers::new(unsafe { RawSpanMut::of(&mut memory) }, side));
        let place = asker.find(4 << 10).unwrap();
        asker.pass(place, 4 << 10);
        answerer.pass(place, 4 << 10);
        assert_eq!(
            [asker.find(1), answerer.find(8 << 10), answerer.find(8193)],
            [None, Some(place), None]
        );
        assert!(
            (8193..=64 << 10).all(|len| answerer.find(len).is_none()),
            "a fragment may be longer than all the buffers"
        );
    }
}
