//! The bandwidth-optimal core of long reductions: recursive halving in binary blocks (Rabenseifner).
//!
//! The ranks form blocks of falling powers of two, as 13 = 8 + 4 + 1. Each block halves nearest first, which evaluates
//! its subtree and keeps the large early steps on one node. Then each hands its pieces to the next larger block, on
//! the right. That leaves the result in pieces on the ranks of the largest.

use std::ops::Range;

use super::{Steps, distances, sharing};
use crate::tuning::{FAR_SEGMENT_BYTES_PER_RANK, MAX_SEGMENT_BYTES, segment_bytes_per_rank};
use crate::{RawSpan, RawSpanMut, Result};

/// Does `each` for one stretch of whole elements after another. There is one even for no bytes, so that the ranks
/// still compare their arguments.
pub fn in_segments(
    steps: &mut Steps,
    bytes: usize,
    mut each: impl FnMut(&mut Steps, Range<usize>) -> Result<()>,
) -> Result<()> {
    let per_rank = if steps.comm.is_on_one_node() {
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

pub struct Blocks {
    ranks: usize,
    elements: usize,
    element_bytes: usize,
}

impl Blocks {
    pub fn new(steps: &Steps, bytes: usize) -> Self {
        Self {
            ranks: steps.comm.size(),
            elements: bytes / steps.element_bytes(),
            element_bytes: steps.element_bytes(),
        }
    }

    /// The block that `rank` is in.
    fn around(&self, rank: usize) -> Range<usize> {
        let length = 1 << (rank ^ self.ranks).ilog2();
        rank / length * length..(rank / length + 1) * length
    }

    /// The bytes that `rank` holds once it has halved among `among` ranks.
    fn piece(&self, rank: usize, among: usize) -> Range<usize> {
        let elements = distances(among).fold(0..self.elements, |range, distance| {
            let middle = range.start + range.len() / 2;
            if rank & distance == 0 {
                range.start..middle
            } else {
                middle..range.end
            }
        });
        elements.start * self.element_bytes..elements.end * self.element_bytes
    }

    /// The rank of the next smaller block whose piece contains that of `rank`.
    fn smaller_partner(&self, rank: usize) -> Option<usize> {
        let next = Some(self.around(rank).end).filter(|&next| next < self.ranks)?;
        Some(next + rank % self.around(next).len())
    }

    /// The ranks of the next larger block whose pieces lie in that of `rank`, and those pieces.
    fn larger_partners(&self, rank: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let own = self.around(rank);
        let larger = own
            .start
            .checked_sub(1)
            .map_or(0..0, |last| self.around(last));
        larger
            .clone()
            .skip(rank - own.start)
            .step_by(own.len())
            .map(move |partner| (partner, self.piece(partner, larger.len())))
    }

    /// Who holds which bytes of the result after [`Self::reduce`].
    pub fn holders(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let largest = self.around(0);
        largest
            .clone()
            .map(move |rank| (rank, self.piece(rank, largest.len())))
    }

    /// Leaves each holder's piece of the result in its `work`, which may be `mine` itself. There must be two ranks.
    pub fn reduce(&self, steps: &mut Steps, mut mine: RawSpan, work: RawSpanMut) -> Result<()> {
        let me = steps.comm.rank();
        let among = self.around(me).len();
        for distance in distances(among) {
            let partner = me ^ distance;
            let kept = self.piece(me, 2 * distance);
            steps.send(partner, mine.part(self.piece(partner, 2 * distance)))?;
            steps.recv_combined(partner, work.part(kept.clone()), mine.part(kept))?;
            steps.wait()?;
            mine = work.span();
        }
        if let Some(partner) = self.smaller_partner(me) {
            steps.recv_combined(
                partner,
                work.part(self.piece(me, among)),
                mine.part(self.piece(me, among)),
            )?;
            steps.wait()?;
        }
        for (partner, piece) in self.larger_partners(me) {
            steps.send(partner, mine.part(piece))?;
        }
        steps.wait()
    }

    /// Gives every rank all the pieces: at once among few ranks of one node, and otherwise by the same way back.
    pub fn spread(&self, steps: &mut Steps, me: usize, work: RawSpanMut) -> Result<()> {
        if self.ranks > 2 && steps.suits_flat() {
            let holders = self.around(0).len();
            let held = |rank: usize| {
                if rank < holders {
                    work.part(self.piece(rank, holders))
                } else {
                    RawSpanMut::EMPTY
                }
            };
            return sharing::share(steps, steps.others(), &held);
        }
        let among = self.around(me).len();
        for (partner, piece) in self.larger_partners(me) {
            steps.recv(partner, work.part(piece))?;
        }
        steps.wait()?;
        if let Some(partner) = self.smaller_partner(me) {
            steps.send(partner, work.span().part(self.piece(me, among)))?;
        }
        for distance in distances(among).rev() {
            steps.send(
                me ^ distance,
                work.span().part(self.piece(me, 2 * distance)),
            )?;
            steps.recv(
                me ^ distance,
                work.part(self.piece(me ^ distance, 2 * distance)),
            )?;
            steps.wait()?;
        }
        Ok(())
    }
}

/// Reduces `input`, and gives each rank of `wishes` the bytes that it wants. This rank's go to `out`.
pub fn reduce_to(
    steps: &mut Steps,
    input: RawSpan,
    out: RawSpanMut,
    wishes: &[(usize, Range<usize>)],
) -> Result<()> {
    let me = steps.comm.rank();
    let own_wish = wishes
        .iter()
        .find(|(rank, _)| *rank == me)
        .map(|(_, wish)| wish.clone());
    in_segments(steps, input.len(), |steps, segment| {
        let blocks = Blocks::new(steps, segment.len());
        let work = steps.scratch(segment.len());
        blocks.reduce(steps, input.part(segment.clone()), work)?;
        let common = |piece: &Range<usize>, wish: &Range<usize>| {
            Some(
                wish.start.max(segment.start + piece.start)
                    ..wish.end.min(segment.start + piece.end),
            )
            .filter(|it| !it.is_empty())
        };
        if let Some((_, piece)) = blocks.holders().find(|(holder, _)| *holder == me) {
            for (rank, part) in wishes
                .iter()
                .filter_map(|(rank, wish)| Some((*rank, common(&piece, wish)?)))
            {
                steps.send(
                    rank,
                    work.span()
                        .part(part.start - segment.start..part.end - segment.start),
                )?;
            }
        }
        let Some(wish) = &own_wish else { return Ok(()) };
        for (holder, part) in blocks
            .holders()
            .filter_map(|(holder, piece)| Some((holder, common(&piece, wish)?)))
        {
            steps.recv(
                holder,
                out.part(part.start - wish.start..part.end - wish.start),
            )?;
        }
        Ok(())
    })
}
