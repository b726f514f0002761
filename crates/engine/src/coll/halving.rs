//! The bandwidth-optimal core of long reductions: recursive halving (Rabenseifner).
//!
//! The value of each subtree of the reduction is spread over its ranks, in as many pieces as the subtree is wide. To
//! combine two subtrees, the two holders of each piece exchange halves of it, or one hands all of it to the other: see
//! [`Keepers`]. The nearest are combined first, which keeps the large early steps on one node.

use std::ops::Range;

use super::{Steps, distances, sharing};
use crate::comm::{Keeper, Keepers, Spread};
use crate::tuning::{FAR_SEGMENT_BYTES_PER_RANK, MAX_SEGMENT_BYTES, segment_bytes_per_rank};
use crate::{RawSpan, RawSpanMut, Result};

/// Does `each` for one stretch of whole elements after another. There is one even for no bytes, so that the ranks
/// still compare their arguments.
pub fn in_segments(
    steps: &mut Steps,
    bytes: usize,
    mut each: impl FnMut(&mut Steps, Range<usize>) -> Result<()>,
) -> Result<()> {
    let per_rank = if !steps.is_blocking {
        // Each step waits for a test, so there must be few.
        MAX_SEGMENT_BYTES
    } else if steps.comm.nodes() == 1 {
        segment_bytes_per_rank(steps.topology().cache, steps.is_oversubscribed())
    } else {
        FAR_SEGMENT_BYTES_PER_RANK
    };
    let length = (per_rank * steps.comm.size())
        .min(MAX_SEGMENT_BYTES)
        .next_multiple_of(steps.element_bytes());
    (0..bytes.max(1)).step_by(length).try_for_each(|start| {
        steps.reusing_scratch(|steps| each(steps, start..bytes.min(start + length)))
    })
}

/// What passes between this rank and the other holder of a piece, when subtrees that are `distance` wide are combined.
struct Transfer {
    distance: usize,
    partner: usize,
    given: Option<Range<usize>>,
    kept: Option<Range<usize>>,
}

/// This rank's part in the halving of one segment.
pub struct Halving<'a> {
    keepers: &'a Keepers,
    /// The result has this many pieces, and is held by ranks below this: the largest power of two among the ranks.
    width: usize,
    elements: usize,
    element_bytes: usize,
    transfers: Vec<Transfer>,
    /// The pieces of the result that this rank holds.
    pieces: Vec<usize>,
}

impl<'a> Halving<'a> {
    pub fn new(steps: &Steps<'a, '_>, bytes: usize) -> Self {
        let (me, ranks) = steps.place();
        let mut halving = Self {
            keepers: steps.comm.group.keepers(),
            width: 1 << ranks.ilog2(),
            elements: bytes / steps.element_bytes(),
            element_bytes: steps.element_bytes(),
            transfers: Vec::new(),
            pieces: vec![0],
        };
        distances(ranks).for_each(|distance| halving.plan(me, ranks, distance));
        halving
    }

    /// Plans the combination of this rank's subtree with its sibling.
    fn plan(&mut self, me: usize, ranks: usize, distance: usize) {
        let sibling = (me ^ distance) & !(distance - 1);
        let side = me & distance;
        let keeper = self.keepers.of(me & !(2 * distance - 1), distance);
        let keeps_all = keeper == [Keeper::Left, Keeper::Right][usize::from(side > 0)];
        for &piece in self.pieces.iter().filter(|_| sibling < ranks) {
            let half = |side: usize| Some(self.bytes_of(piece + side, 2 * distance));
            let (given, kept) = match keeper {
                Keeper::Both => (half(side ^ distance), half(side)),
                _ if keeps_all => (None, Some(self.bytes_of(piece, distance))),
                _ => (Some(self.bytes_of(piece, distance)), None),
            };
            let partner = self.holder(sibling, distance, piece);
            self.transfers.push(Transfer {
                distance,
                partner,
                given,
                kept,
            });
        }
        match keeper {
            Keeper::Both => self.pieces.iter_mut().for_each(|piece| *piece += side),
            _ if !keeps_all => self.pieces.clear(),
            _ if distance == self.width => {}
            _ => {
                let upper_halves: Vec<_> = self.pieces.iter().map(|it| it + distance).collect();
                self.pieces.extend(upper_halves);
            }
        }
    }

    /// The bytes of one of `pieces` pieces. The lowest bit of its number says which half of the segment it lies in.
    fn bytes_of(&self, piece: usize, pieces: usize) -> Range<usize> {
        let elements = distances(pieces).fold(0..self.elements, |range, distance| {
            let middle = range.start + range.len() / 2;
            if piece & distance == 0 {
                range.start..middle
            } else {
                middle..range.end
            }
        });
        elements.start * self.element_bytes..elements.end * self.element_bytes
    }

    /// The rank that holds a piece of the subtree of `width` ranks from `start`.
    fn holder(&self, start: usize, width: usize, piece: usize) -> usize {
        distances(width).rev().fold(start, |start, distance| {
            match self.keepers.of(start, distance) {
                Keeper::Both => start + (piece & distance),
                Keeper::Left => start,
                Keeper::Right => start + distance,
            }
        })
    }

    /// The pieces of the result that have some of `bytes`, in the order of their numbers.
    fn pieces_with(&self, bytes: &Range<usize>) -> Vec<usize> {
        distances(self.width).fold(vec![0], |pieces, distance| {
            let upper_halves = pieces.iter().map(|piece| piece + distance);
            let has_some =
                |&piece: &usize| common(&self.bytes_of(piece, 2 * distance), bytes).is_some();
            pieces
                .iter()
                .copied()
                .chain(upper_halves)
                .filter(has_some)
                .collect()
        })
    }

    fn levels(&self) -> impl DoubleEndedIterator<Item = &[Transfer]> {
        self.transfers.chunk_by(|a, b| a.distance == b.distance)
    }

    /// Leaves this rank's pieces of the result in `work`, which may be `mine` itself. There must be two ranks.
    pub fn reduce(&self, steps: &mut Steps, mut mine: RawSpan, work: RawSpanMut) -> Result<()> {
        for level in self.levels() {
            for Transfer { partner, given, .. } in level {
                if let Some(given) = given.clone() {
                    steps.send(*partner, mine.part(given))?;
                }
            }
            for Transfer { partner, kept, .. } in level {
                if let Some(kept) = kept.clone() {
                    steps.recv_combined(*partner, work.part(kept.clone()), mine.part(kept))?;
                }
            }
            steps.wait()?;
            mine = work.span();
        }
        Ok(())
    }

    /// Gives every rank all the pieces: at once among few ranks of one node, and otherwise by the same way back.
    pub fn spread(&self, steps: &mut Steps, work: RawSpanMut) -> Result<()> {
        if steps.comm.spread() == Spread::Few && steps.is_blocking {
            let held = |rank: usize| match rank < self.width {
                true => work.part(self.bytes_of(rank, self.width)),
                false => RawSpanMut::EMPTY,
            };
            return sharing::share(steps, steps.others(), &held);
        }
        for level in self.levels().rev() {
            for Transfer { partner, kept, .. } in level {
                if let Some(kept) = kept.clone() {
                    steps.send(*partner, work.span().part(kept))?;
                }
            }
            for Transfer { partner, given, .. } in level {
                if let Some(given) = given.clone() {
                    steps.recv(*partner, work.part(given))?;
                }
            }
            steps.wait()?;
        }
        Ok(())
    }

    /// Hands the result's pieces in `work` to the ranks that wish for them. The wishes are in rising order, and count
    /// from `offset` bytes before this segment. This rank's, which is `own`, goes to `out`.
    pub fn deliver(
        &self,
        steps: &mut Steps,
        (work, offset): (RawSpan, usize),
        wishes: &[Wish],
        (own, out): (Range<usize>, RawSpanMut),
    ) -> Result<()> {
        let me = steps.comm.rank();
        let within = |bytes: &Range<usize>| {
            bytes.start.saturating_sub(offset)..bytes.end.saturating_sub(offset)
        };
        for &piece in &self.pieces {
            let bytes = self.bytes_of(piece, self.width);
            let first = wishes.partition_point(|wish| within(&wish.bytes).end <= bytes.start);
            let wishes = wishes[first..].iter();
            for wish in wishes.take_while(|wish| within(&wish.bytes).start < bytes.end) {
                if let Some(part) = common(&bytes, &within(&wish.bytes)).filter(|_| wish.rank != me)
                {
                    steps.send(wish.rank, work.part(part))?;
                }
            }
        }
        for piece in self.pieces_with(&within(&own)) {
            let Some(part) = common(&self.bytes_of(piece, self.width), &within(&own)) else {
                continue;
            };
            let target = out.part(offset + part.start - own.start..offset + part.end - own.start);
            match self.holder(0, self.width, piece) {
                holder if holder == me => steps.copy(target, work.part(part))?,
                holder => steps.recv(holder, target)?,
            }
        }
        Ok(())
    }
}

/// The bytes of a result that a rank wants.
pub struct Wish {
    pub rank: usize,
    pub bytes: Range<usize>,
}

fn common(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|it| !it.is_empty())
}

/// Reduces `input`, and gives each rank of `wishes`, which are in rising order, what it wants. This rank's goes to `out`.
pub fn reduce_to(
    steps: &mut Steps,
    input: RawSpan,
    out: RawSpanMut,
    wishes: &[Wish],
) -> Result<()> {
    let own = wishes.iter().find(|wish| wish.rank == steps.comm.rank());
    let own = own.map_or(0..0, |wish| wish.bytes.clone());
    in_segments(steps, input.len(), |steps, segment| {
        let halving = Halving::new(steps, segment.len());
        let work = steps.scratch(segment.len());
        halving.reduce(steps, input.part(segment.clone()), work)?;
        halving.deliver(
            steps,
            (work.span(), segment.start),
            wishes,
            (own.clone(), out),
        )
    })
}
