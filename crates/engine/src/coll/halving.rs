//! The bandwidth-optimal core of long reductions: recursive halving (Rabenseifner).
//!
//! The value of each subtree of the reduction is spread over its ranks, in as many pieces as the subtree is wide. To
//! combine two subtrees, the two holders of each piece exchange halves of it, or one hands all of it to the other: see
//! [`Keepers`]. The nearest are combined first, which keeps the large early steps on one node.

use std::ops::Range;

use super::{Steps, distances};
use crate::comm::{Keeper, Keepers};
use crate::tuning::{FAR_SEGMENT_BYTES_PER_RANK, MAX_SEGMENT_BYTES, segment_bytes_per_rank};
use crate::{RawSpan, RawSpanMut, RecvBuffer, Result, SendBuffer};

/// Does `each` for one stretch of whole elements after another. There is one even for no bytes, so that the ranks
/// still compare their arguments.
pub fn in_segments(
    steps: &mut Steps,
    bytes: usize,
    each: impl FnMut(&mut Steps, Range<usize>) -> Result<()>,
) -> Result<()> {
    let per_rank = if !steps.is_blocking {
        // Each step waits for a test, so there must be few.
        MAX_SEGMENT_BYTES
    } else if steps.comm.nodes() == 1 {
        segment_bytes_per_rank(steps.topology().cache, steps.is_oversubscribed())
    } else {
        FAR_SEGMENT_BYTES_PER_RANK
    };
    in_stretches(
        steps,
        bytes,
        MAX_SEGMENT_BYTES.min(per_rank * steps.comm.size()),
        each,
    )
}

/// The same, for stretches of about `length`.
#[inline(always)]
pub fn in_stretches(
    steps: &mut Steps,
    bytes: usize,
    length: usize,
    mut each: impl FnMut(&mut Steps, Range<usize>) -> Result<()>,
) -> Result<()> {
    if bytes <= length {
        return each(steps, 0..bytes);
    }
    let length = length.next_multiple_of(steps.element_bytes());
    (0..bytes).step_by(length).try_for_each(|start| {
        steps.reusing_scratch(|steps| each(steps, start..bytes.min(start + length)))
    })
}

/// One of the pieces of a subtree that is `width` wide. The lowest bit of its number says which half of the data it lies in.
#[derive(Clone, Copy)]
struct Piece {
    number: usize,
    width: usize,
}

/// What passes between this member and the other holder of a piece, when subtrees that are `distance` wide are combined.
struct Transfer {
    distance: usize,
    partner: usize,
    given: Option<Piece>,
    kept: Option<Piece>,
}

/// One member's part in a halving.
pub struct Halving<'a> {
    keepers: &'a Keepers,
    members: usize,
    /// The result has this many pieces, and is held by members below this: the largest power of two among them.
    width: usize,
    element_bytes: usize,
    transfers: Vec<Transfer>,
    /// The pieces of the result that this member holds.
    pieces: Vec<usize>,
}

/// Gives the rank of a member.
pub type Ranks<'a> = &'a dyn Fn(usize) -> usize;

impl<'a> Halving<'a> {
    /// Among the ranks of the communicator.
    pub fn new(steps: &Steps<'a, '_>) -> Self {
        Self::among(
            steps.place(),
            steps.comm.group.keepers(),
            steps.element_bytes(),
        )
    }

    /// For number `me` of some `members`.
    pub fn among(
        (me, members): (usize, usize),
        keepers: &'a Keepers,
        element_bytes: usize,
    ) -> Self {
        let mut halving = Self {
            keepers,
            members,
            width: 1 << members.ilog2(),
            element_bytes,
            transfers: Vec::new(),
            pieces: vec![0],
        };
        distances(members).for_each(|distance| halving.plan(me, members, distance));
        halving
    }

    /// Plans the combination of this member's subtree with its sibling.
    fn plan(&mut self, me: usize, ranks: usize, distance: usize) {
        let sibling = (me ^ distance) & !(distance - 1);
        let side = me & distance;
        let keeper = self.keepers.of(me & !(2 * distance - 1), distance);
        let keeps_all = keeper == [Keeper::Left, Keeper::Right][usize::from(side > 0)];
        for &piece in self.pieces.iter().filter(|_| sibling < ranks) {
            let half = |side: usize| {
                Some(Piece {
                    number: piece + side,
                    width: 2 * distance,
                })
            };
            let whole = Some(Piece {
                number: piece,
                width: distance,
            });
            let (given, kept) = match keeper {
                Keeper::Both => (half(side ^ distance), half(side)),
                _ if keeps_all => (None, whole),
                _ => (whole, None),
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

    /// Where a piece lies in data of `bytes`.
    fn bytes_of(
        &self,
        Piece {
            number: piece,
            width,
        }: Piece,
        bytes: usize,
    ) -> Range<usize> {
        let elements = distances(width).fold(0..bytes / self.element_bytes, |range, distance| {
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

    /// The pieces of a result of `bytes` that have some of `wanted`, in the order of their numbers.
    fn pieces_with(&self, wanted: &Range<usize>, bytes: usize) -> Vec<usize> {
        distances(self.width).fold(vec![0], |pieces, distance| {
            let upper_halves = pieces.iter().map(|piece| piece + distance);
            let has_some = |&number: &usize| {
                let piece = Piece {
                    number,
                    width: 2 * distance,
                };
                common(&self.bytes_of(piece, bytes), wanted).is_some()
            };
            pieces
                .iter()
                .copied()
                .chain(upper_halves)
                .filter(has_some)
                .collect()
        })
    }

    fn level(&self, distance: usize) -> &[Transfer] {
        let first = |distance: usize| self.transfers.partition_point(|it| it.distance < distance);
        &self.transfers[first(distance)..first(2 * distance)]
    }

    /// Starts the transfers that combine subtrees which are `distance` wide. What this member keeps goes to `work`, which
    /// may be `mine` itself.
    pub fn start_halving(
        &self,
        steps: &mut Steps,
        distance: usize,
        rank: Ranks,
        mine: RawSpan,
        work: RawSpanMut,
    ) -> Result<()> {
        for &Transfer { partner, given, .. } in self.level(distance) {
            if let Some(given) = given {
                steps.send(rank(partner), mine.part(self.bytes_of(given, mine.len())))?;
            }
        }
        for &Transfer { partner, kept, .. } in self.level(distance) {
            if let Some(kept) = kept.map(|it| self.bytes_of(it, mine.len())) {
                steps.recv_combined(rank(partner), work.part(kept.clone()), mine.part(kept))?;
            }
        }
        Ok(())
    }

    /// Starts the same transfers the other way, with pieces of the result.
    pub fn start_spreading(
        &self,
        steps: &mut Steps,
        distance: usize,
        rank: Ranks,
        work: RawSpanMut,
    ) -> Result<()> {
        for &Transfer { partner, kept, .. } in self.level(distance) {
            if let Some(kept) = kept {
                steps.send(rank(partner), work.part(self.bytes_of(kept, work.len())))?;
            }
        }
        for &Transfer { partner, given, .. } in self.level(distance) {
            if let Some(given) = given {
                steps.recv(rank(partner), work.part(self.bytes_of(given, work.len())))?;
            }
        }
        Ok(())
    }

    /// Leaves this rank's pieces of the result in `work`, which may be `mine` itself. There must be two ranks.
    pub fn reduce(&self, steps: &mut Steps, mut mine: RawSpan, work: RawSpanMut) -> Result<()> {
        for distance in distances(self.members).filter(|&it| !self.level(it).is_empty()) {
            self.start_halving(steps, distance, &|rank| rank, mine, work)?;
            steps.wait()?;
            mine = work.span();
        }
        Ok(())
    }

    /// Gives every rank all the pieces, by the same way back.
    pub fn spread(&self, steps: &mut Steps, work: RawSpanMut) -> Result<()> {
        distances(self.members).rev().try_for_each(|distance| {
            self.start_spreading(steps, distance, &|rank| rank, work)?;
            steps.wait()
        })
    }

    /// Hands the result's pieces in `work` to the ranks that wish for them. The wishes are in rising order, and count
    /// from `offset` bytes before this segment. This rank's, which is `own`, goes to `out`.
    pub fn deliver(
        &self,
        steps: &mut Steps,
        (work, offset): (RawSpan, usize),
        wishes: &[Wish],
        (own, out): (Range<usize>, RecvBuffer),
    ) -> Result<()> {
        let me = steps.comm.rank();
        let within = |bytes: &Range<usize>| {
            bytes.start.saturating_sub(offset)..bytes.end.saturating_sub(offset)
        };
        let bytes_of = |number: usize| {
            self.bytes_of(
                Piece {
                    number,
                    width: self.width,
                },
                work.len(),
            )
        };
        for &piece in &self.pieces {
            let bytes = bytes_of(piece);
            let first = wishes.partition_point(|wish| within(&wish.bytes).end <= bytes.start);
            let wishes = wishes[first..].iter();
            for wish in wishes.take_while(|wish| within(&wish.bytes).start < bytes.end) {
                if let Some(part) = common(&bytes, &within(&wish.bytes)).filter(|_| wish.rank != me)
                {
                    steps.send(wish.rank, work.part(part))?;
                }
            }
        }
        for piece in self.pieces_with(&within(&own), work.len()) {
            let Some(part) = common(&bytes_of(piece), &within(&own)) else {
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

/// What two ranges share, if anything.
pub fn common(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|it| !it.is_empty())
}

/// Reduces `input`, and gives each rank of `wishes`, which are in rising order, what it wants. This rank's goes to `out`.
pub fn reduce_to(
    steps: &mut Steps,
    input: SendBuffer,
    out: RecvBuffer,
    wishes: &[Wish],
) -> Result<()> {
    let own = wishes.iter().find(|wish| wish.rank == steps.comm.rank());
    let own = own.map_or(0..0, |wish| wish.bytes.clone());
    let halving = Halving::new(steps);
    in_segments(steps, input.len(), |steps, segment| {
        let work = steps.scratch(segment.len());
        let mine = steps.packed(input.part(segment.clone()))?;
        halving.reduce(steps, mine, work)?;
        halving.deliver(
            steps,
            (work.span(), segment.start),
            wishes,
            (own.clone(), out),
        )
    })
}
