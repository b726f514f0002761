//! Short reductions, team first: up a binomial tree within each team, and then among the teams' leaders.
//!
//! Only whole subtrees of the reduction may be combined, so a message carries a partial result for each largest subtree
//! of the ranks that it covers. For ranks 7 to 13 those are r7, r8 + ... + r11, and r12 + r13.

use std::iter::Peekable;
use std::ops::Range;

use super::{Steps, Subtree, Teams, distances, reach};
use crate::{RawSpan, RawSpanMut, Result};

/// The largest subtrees of the reduction among `size` ranks that lie within `ranks`.
#[inline]
fn subtrees(mut ranks: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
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

/// The partial results of consecutive ranks.
struct Partials {
    ranks: Range<usize>,
    /// One for each of their [`subtrees`].
    values: RawSpan,
    /// Where a result goes if there is only one.
    out: RawSpanMut,
}

impl Partials {
    /// Takes in the partial results of this rank's children.
    #[inline]
    fn collect(
        steps: &mut Steps,
        teams: &Teams,
        tree: &Subtree,
        mine: RawSpan,
        out: RawSpanMut,
    ) -> Result<Self> {
        let me = teams.position;
        let mut partials = Self {
            ranks: me..me + 1,
            values: mine,
            out,
        };
        for child in &tree.children {
            let theirs = me + child.offsets.start..me + child.offsets.end;
            partials.merge(steps, child.rank, theirs, Way::Receive)?;
        }
        Ok(partials)
    }

    /// Takes in those of the neighbouring ranks `theirs`, from `peer`.
    #[inline]
    fn merge(
        &mut self,
        steps: &mut Steps,
        peer: usize,
        theirs: Range<usize>,
        way: Way,
    ) -> Result<()> {
        let both = self.ranks.start.min(theirs.start)..self.ranks.end.max(theirs.end);
        let size = steps.comm.size();
        let is_one = |ranks: &Range<usize>| subtrees(ranks.clone(), size).nth(1).is_none();
        self.values = if is_one(&self.ranks) && is_one(&theirs) && is_one(&both) {
            match way {
                Way::Exchange => steps.exchange_combined(peer, self.out, self.values)?,
                Way::Receive => steps.recv_combined(peer, self.out, self.values)?,
            }
            steps.wait()?;
            self.out.span()
        } else {
            if way == Way::Exchange {
                steps.send(peer, self.values)?;
            }
            self.merge_lists(steps, peer, theirs, both.clone())?
        };
        self.ranks = both;
        Ok(())
    }

    #[inline(never)]
    fn merge_lists(
        &self,
        steps: &mut Steps,
        peer: usize,
        theirs: Range<usize>,
        both: Range<usize>,
    ) -> Result<RawSpan> {
        let size = steps.comm.size();
        let bytes = self.out.len();
        let count = |ranks: &Range<usize>| subtrees(ranks.clone(), size).count();
        let place = move |index: usize| index * bytes..(index + 1) * bytes;
        let received = steps.scratch(count(&theirs) * bytes);
        steps.recv(peer, received)?;
        steps.wait()?;
        let results = match count(&both) {
            1 => self.out,
            count => steps.scratch(count * bytes),
        };
        let mut lists = [(self.ranks.clone(), self.values), (theirs, received.span())];
        lists.sort_by_key(|(ranks, _)| ranks.start);
        let terms = lists.into_iter().flat_map(|(ranks, values)| {
            subtrees(ranks, size).zip((0..).map(move |index| values.part(place(index))))
        });
        let mut terms = terms.peekable();
        for (index, subtree) in subtrees(both, size).enumerate() {
            let result = results.part(place(index));
            let value = evaluate(steps, subtree, &mut terms, Some(result), bytes)?;
            steps.copy(result, value)?;
        }
        Ok(results.span())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Receive,
    Exchange,
}

/// The value of `subtree`, from the next `terms`, which are subtrees with their values. It lies in `place` unless it is
/// one of those.
fn evaluate(
    steps: &mut Steps,
    subtree: Range<usize>,
    terms: &mut Peekable<impl Iterator<Item = (Range<usize>, RawSpan)>>,
    place: Option<RawSpanMut>,
    bytes: usize,
) -> Result<RawSpan> {
    if let Some((_, value)) = terms.next_if(|(ranks, _)| *ranks == subtree) {
        return Ok(value);
    }
    let middle = subtree.start + subtree.len().next_power_of_two() / 2;
    let left = evaluate(steps, subtree.start..middle, terms, None, bytes)?;
    let right = evaluate(steps, middle..subtree.end, terms, None, bytes)?;
    let result = place.unwrap_or_else(|| steps.scratch(bytes));
    steps.combine(result, left, right)?;
    Ok(result.span())
}

/// The leaders use recursive doubling (Thakur et al.), and then hand the result down their teams' trees.
pub fn allreduce(steps: &mut Steps, teams: &Teams, mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let tree = Subtree::in_team(teams);
    let mut partials = Partials::collect(steps, teams, &tree, mine, out)?;
    // The first teams pair up, which leaves a power of two of them.
    let pairs = teams.count() - (1 << teams.count().ilog2());
    let is_paired = teams.own < 2 * pairs;
    let partner = || teams.leader(teams.own ^ 1);
    let parent = tree
        .parent
        .or_else(|| (is_paired && teams.own % 2 == 1).then(partner));
    if let Some(parent) = parent {
        steps.send(parent, partials.values)?;
        steps.wait()?;
        steps.recv(parent, out)?;
        steps.wait()?;
    } else {
        if is_paired {
            partials.merge(steps, partner(), teams.members(teams.own + 1), Way::Receive)?;
        }
        let me = teams.own - pairs.min(teams.own / 2);
        let first_team = |index: usize| index + pairs.min(index);
        for distance in distances(teams.count() - pairs) {
            let block = (me ^ distance) & !(distance - 1);
            let theirs = teams.positions(first_team(block)..first_team(block + distance));
            let peer = teams.leader(first_team(me ^ distance));
            partials.merge(steps, peer, theirs, Way::Exchange)?;
        }
        steps.copy(out, partials.values)?;
        if is_paired {
            steps.send(partner(), out.span())?;
        }
    }
    let mut children = tree.children.iter().rev();
    children.try_for_each(|child| steps.send(child.rank, out.span()))
}

/// The leaders go up a binomial tree to rank 0, which hands the result to `root`.
pub fn reduce(steps: &mut Steps, root: usize, mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let teams = Teams::runs(steps.comm);
    let tree = Subtree::new(&teams, 0);
    let is_root = teams.position == root;
    let work = if is_root {
        out
    } else {
        steps.scratch(mine.len())
    };
    let partials = Partials::collect(steps, &teams, &tree, mine, work)?;
    if is_root && root == 0 {
        return steps.copy(out, partials.values);
    }
    steps.send(tree.parent.unwrap_or(root), partials.values)?;
    if is_root {
        steps.wait()?;
        steps.recv(0, out)?;
    }
    Ok(())
}
