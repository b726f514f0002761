//! The collectives of one node's ranks, on their [shared areas](super::meeting). A byte is copied in once, and out once.

use std::ops::Range;

use rmpi_transport::{Area, RawSpan, RawSpanMut};

use super::meeting::Meeting;
use super::{Parts, distances};
use crate::error::Result;
use crate::tuning::{AREA_SEGMENTS, SMALL_BYTES, area_combining_bytes};

/// Some bytes, cut into stretches of one length.
struct Segments {
    bytes: usize,
    length: usize,
}

impl Segments {
    /// There is one even for no bytes, so that the ranks still compare their arguments.
    fn count(&self) -> usize {
        self.bytes.div_ceil(self.length).max(1)
    }

    fn get(&self, index: usize) -> Range<usize> {
        self.bytes.min(index * self.length)..self.bytes.min((index + 1) * self.length)
    }
}

/// The bytes that `part` shares with `range`: where they lie in `part`, and where in `range`.
fn overlap(part: &Range<usize>, range: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
    let (start, end) = (part.start.max(range.start), part.end.min(range.end));
    let within = |it: &Range<usize>| start - it.start..end - it.start;
    (start < end).then(|| (within(part), within(range)))
}

impl Meeting<'_, '_> {
    fn is_oversubscribed(&self) -> bool {
        self.engine.topology().is_oversubscribed
    }

    /// The root fills one buffer while the others empty the one before.
    pub fn broadcast(&mut self, root: usize, data: RawSpanMut) -> Result<()> {
        let length = match self.is_oversubscribed() {
            true => Area::BUFFER_BYTES,
            false => (data.len() / AREA_SEGMENTS).clamp(SMALL_BYTES, Area::BUFFER_BYTES),
        };
        let segments = Segments {
            bytes: data.len(),
            length,
        };
        let first_turn = self.take_turns(segments.count());
        for index in 0..segments.count() {
            let part = data.part(segments.get(index));
            let buffer = self.buffer(root, first_turn + index, 0..part.len());
            if self.comm.rank() == root {
                buffer.copy_from(part.span());
            }
            self.meet()?;
            if self.comm.rank() != root {
                part.copy_from(buffer.span());
            }
        }
        Ok(())
    }

    /// Every rank is the root of a broadcast of its part, which lies in `all` already.
    pub fn allgather(&mut self, all: RawSpanMut, parts: &Parts) -> Result<()> {
        let (me, size) = (self.comm.rank(), self.comm.size());
        let segments = |rank: usize| Segments {
            bytes: parts.of(rank).len(),
            length: Area::BUFFER_BYTES,
        };
        let count = (0..size)
            .map(|rank| segments(rank).count())
            .fold(1, usize::max);
        let first_turn = self.take_turns(count);
        for index in 0..count {
            let part = |rank: usize| all.part(parts.of(rank)).part(segments(rank).get(index));
            let turn = first_turn + index;
            self.buffer(me, turn, 0..part(me).len())
                .copy_from(part(me).span());
            self.meet()?;
            for rank in (me + 1..size).chain(0..me) {
                let part = part(rank);
                part.copy_from(self.buffer(rank, turn, 0..part.len()).span());
            }
        }
        Ok(())
    }

    /// Leaves the `wanted` bytes of the reduction of every rank's `input` in `out`, which may be those of `input` itself.
    pub fn reduce(&mut self, input: RawSpan, wanted: Range<usize>, out: RawSpanMut) -> Result<()> {
        if input.len() > area_combining_bytes(self.is_oversubscribed()) {
            return self.reduce_in_slices(input, wanted, out);
        }
        let turn = self.take_turns(1);
        self.buffer(self.comm.rank(), turn, 0..input.len())
            .copy_from(input);
        self.meet_combining(turn, input.len())?;
        out.copy_from(self.buffer(0, turn, wanted).span());
        Ok(())
    }

    /// In each round a rank copies a segment in, reduces its slice of everyone's segment before that, and copies out the
    /// result of the one before that.
    fn reduce_in_slices(
        &mut self,
        input: RawSpan,
        wanted: Range<usize>,
        out: RawSpanMut,
    ) -> Result<()> {
        let (me, size) = (self.comm.rank(), self.comm.size());
        let element_bytes = self.agree_on_element_bytes();
        let segments = Segments {
            bytes: input.len(),
            length: Area::BUFFER_BYTES / element_bytes * element_bytes,
        };
        let slices = |bytes: usize| Segments {
            bytes,
            length: (bytes / element_bytes).div_ceil(size) * element_bytes,
        };
        let partial_bytes = slices(segments.get(0).len()).length.next_multiple_of(64);
        let partials = self
            .engine
            .workspace()
            .scratch(distances(size).count() * partial_bytes);
        let count = segments.count();
        let first_turn = self.take_turns(count);
        for round in 0..count + 2 {
            let begun = |rounds_ago: usize| {
                let index = round.checked_sub(rounds_ago).filter(|&it| it < count)?;
                Some((segments.get(index), first_turn + index))
            };
            if let Some((segment, turn)) = begun(0) {
                // No other rank needs this one's own slice.
                let own = slices(segment.len()).get(me);
                let data = input.part(segment.clone());
                for part in [0..own.start, own.end..segment.len()] {
                    self.buffer(me, turn, part.clone())
                        .copy_from(data.part(part));
                }
            }
            if let Some((segment, turn)) = begun(1) {
                let bytes = slices(segment.len()).get(me);
                let slice = Slice {
                    mine: input.part(segment).part(bytes.clone()),
                    bytes: bytes.clone(),
                    turn,
                    partial_bytes,
                };
                self.evaluate(&slice, 0..size, self.buffer(me, turn, bytes), partials)?;
            }
            if let Some((segment, turn)) = begun(2) {
                for rank in (me..size).chain(0..me) {
                    let bytes = slices(segment.len()).get(rank);
                    let place = segment.start + bytes.start..segment.start + bytes.end;
                    if let Some((from, to)) = overlap(&place, &wanted) {
                        out.part(to)
                            .copy_from(self.buffer(rank, turn, bytes).span().part(from));
                    }
                }
            }
            if round <= count {
                self.meet()?;
            }
        }
        Ok(())
    }

    /// The value of a slice in the reduction's subtree of `ranks`. It lies in `place`, unless there is only one.
    fn evaluate(
        &mut self,
        slice: &Slice,
        ranks: Range<usize>,
        place: RawSpanMut,
        partials: RawSpanMut,
    ) -> Result<RawSpan> {
        if ranks.len() == 1 {
            return Ok(match ranks.start == self.comm.rank() {
                true => slice.mine,
                false => self
                    .buffer(ranks.start, slice.turn, slice.bytes.clone())
                    .span(),
            });
        }
        let middle = ranks.start + ranks.len().next_power_of_two() / 2;
        let rest = partials.part(slice.partial_bytes..partials.len());
        let left = self.evaluate(slice, ranks.start..middle, place, partials)?;
        let right = self.evaluate(
            slice,
            middle..ranks.end,
            partials.part(0..place.len()),
            rest,
        )?;
        self.combine(place, left, right)?;
        Ok(place.span())
    }
}

/// This rank's share of the reduction of one segment.
struct Slice {
    /// Where it lies in the buffers of `turn`.
    bytes: Range<usize>,
    turn: usize,
    /// This rank's own operand.
    mine: RawSpan,
    /// The room that each partial result has in scratch memory.
    partial_bytes: usize,
}
