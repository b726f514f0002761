//! The tree of every reduction, and binomial trees of messages: one within each team, and one among the teams' leaders.

use std::ops::Range;

use smallvec::SmallVec;

use super::primitives::Steps;
use super::teams::Teams;
use crate::{RawSpan, RawSpanMut, RecvBuffer, Result};

/// One rank's part of a tree. It covers consecutive positions from the rank's own on, going round after the last.
pub struct Subtree {
    /// A rank. The root has none.
    pub parent: Option<usize>,
    /// Nearest first.
    pub children: SmallVec<[Child; 8]>,
    /// How many positions it covers.
    pub len: usize,
}

pub struct Child {
    pub rank: usize,
    /// The positions that it covers, counted from its parent's.
    pub offsets: Range<usize>,
}

impl Child {
    /// Where its parts lie among its parent's, if each has `bytes`.
    pub fn parts(&self, bytes: usize) -> Range<usize> {
        self.offsets.start * bytes..self.offsets.end * bytes
    }
}

impl Subtree {
    /// In the tree of this rank's team. Subtrees are cut at multiples of their size, as those of a reduction are,
    /// wherever the team starts.
    #[inline]
    pub fn in_team(teams: &Teams) -> Self {
        let team = teams.members(teams.own);
        let me = teams.position;
        let end_of = |position: usize| team.end.min(position + reach(position, teams.ranks));
        let (parent, end) = match teams.is_leader() {
            true => (None, team.end),
            false => (Some(team.start.max(me - reach(me, 0))), end_of(me)),
        };
        let mut tree = Self {
            parent: parent.map(|position| teams.rank(position)),
            children: SmallVec::new(),
            len: 1,
        };
        while me + tree.len < end {
            let child = me + tree.len;
            tree.adopt(teams.rank(child), end_of(child) - child);
        }
        tree
    }

    /// In the tree of all, whose root is the leader of the team `top`.
    pub fn new(teams: &Teams, top: usize) -> Self {
        let mut tree = Self::in_team(teams);
        if !teams.is_leader() {
            return tree;
        }
        let count = teams.count();
        let index = (teams.own + count - top) % count;
        let own_reach = reach(index, count);
        tree.parent = (index > 0).then(|| teams.leader((teams.own + count - own_reach) % count));
        for distance in distances(own_reach.min(count - index)) {
            let child = (teams.own + distance) % count;
            let covered = teams.round_from(child, distance.min(count - index - distance));
            let len = covered.map(|it| teams.positions(it).len()).sum();
            tree.adopt(teams.leader(child), len);
        }
        tree
    }

    #[inline]
    fn adopt(&mut self, rank: usize, len: usize) {
        let offsets = self.len..self.len + len;
        self.len = offsets.end;
        self.children.push(Child { rank, offsets });
    }
}

/// The distances 1, 2, 4 and so on that are less than `limit`.
pub fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..limit.next_power_of_two().ilog2()).map(|power| 1 << power)
}

/// In a binomial tree of `size` rooted at 0, how many ranks the subtree of `index` could hold. Its parent lies that
/// far below it, and its children lie at each of the [`distances`] below that.
pub fn reach(index: usize, size: usize) -> usize {
    if index == 0 {
        size.next_power_of_two()
    } else {
        1 << index.trailing_zeros()
    }
}

/// Broadcasts down a binomial tree from the first of `size` members, of which this rank is number `me`.
pub fn broadcast(
    steps: &mut Steps,
    size: usize,
    me: usize,
    rank: &dyn Fn(usize) -> usize,
    data: RecvBuffer,
) -> Result<()> {
    let own_reach = reach(me, size);
    if me > 0 {
        steps.recv(rank(me - own_reach), data)?;
        steps.wait()?;
    }
    let mut children = distances(own_reach.min(size - me)).rev();
    children.try_for_each(|distance| steps.send(rank(me + distance), data))
}

/// The largest subtrees of the reduction among `size` ranks that lie within `ranks`.
#[inline]
pub fn subtrees(
    mut ranks: Range<usize>,
    size: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    std::iter::from_fn(move || {
        let start = ranks.start;
        let mut width = reach(start, size);
        // The last subtree of each width may lack ranks.
        if ranks.end < size {
            width = width.min(1 << ranks.len().checked_ilog2()?);
        }
        ranks.start = size.min(start + width);
        Some(start..ranks.start).filter(|subtree| !subtree.is_empty())
    })
}

/// Gives the value of a subtree of the reduction, if that is known.
pub type Terms<'a> = &'a dyn Fn(&Steps, Range<usize>) -> Option<RawSpan>;

/// Leaves the value of the reduction's subtree of `ranks` in `out`, which may be where one of the `terms` lies.
pub fn evaluate(
    steps: &mut Steps,
    ranks: Range<usize>,
    terms: Terms,
    out: RawSpanMut,
) -> Result<()> {
    // Partial results start on a cache line each, and one for each level is under way at a time.
    let stride = out.len().next_multiple_of(64);
    let partials = steps.scratch((distances(ranks.len()).count() + 1) * stride);
    let value = value_of(steps, ranks, terms, out, (partials, stride))?;
    steps.copy(out, value)
}

/// It lies in `place`, unless it is a term.
fn value_of(
    steps: &mut Steps,
    ranks: Range<usize>,
    terms: Terms,
    place: RawSpanMut,
    (partials, stride): (RawSpanMut, usize),
) -> Result<RawSpan> {
    if let Some(value) = terms(steps, ranks.clone()) {
        return Ok(value);
    }
    let middle = ranks.start + ranks.len().next_power_of_two() / 2;
    let mut half = |ranks: Range<usize>, partials: RawSpanMut| {
        value_of(
            steps,
            ranks,
            terms,
            partials.part(0..place.len()),
            (partials, stride),
        )
    };
    let left = half(ranks.start..middle, partials)?;
    let right = half(middle..ranks.end, partials.part(stride..partials.len()))?;
    steps.combine(place, left, right)?;
    Ok(place.span())
}
