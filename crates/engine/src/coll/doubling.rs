//! Short reductions, team first: within each team, on its shared areas or up a binomial tree, and then among the teams' leaders.
//!
//! Only whole subtrees of the reduction may be combined, so a message carries a partial result for each largest subtree
//! of the ranks that it covers. For ranks 7 to 13 those are r7, r8 + ... + r11, and r12 + r13.

use std::ops::Range;

use super::tree::{evaluate, subtrees};
use super::{Steps, Subtree, Teams, distances, in_node};
use crate::{RawSpan, RawSpanMut, Result};

/// The partial results of consecutive ranks.
struct Partials {
    ranks: Range<usize>,
    /// One for each of their [`subtrees`].
    values: RawSpan,
    /// Where a result goes if there is only one.
    out: RawSpanMut,
}

impl Partials {
    /// Takes in the partial results of this rank's children. On areas only a leader has any, and the others are done.
    #[inline]
    fn collect(
        steps: &mut Steps,
        teams: &Teams,
        tree: &Subtree,
        mine: RawSpan,
        out: RawSpanMut,
    ) -> Result<Option<Self>> {
        let me = teams.position;
        let mut partials = Self {
            ranks: me..me + 1,
            values: mine,
            out,
        };
        if steps.has_areas() {
            let meeting = in_node::combine(steps, mine.into())?;
            if !teams.is_leader() {
                return Ok(None);
            }
            steps.await_end(meeting)?;
            partials.ranks = teams.members(teams.own);
            let own = subtrees(partials.ranks.clone(), teams.ranks);
            let values = steps.scratch(own.clone().count() * mine.len());
            for (index, subtree) in own.enumerate() {
                let value = steps.buffer(subtree.start, meeting).part(0..mine.len());
                steps.copy(values.part(index * mine.len()..values.len()), value)?;
            }
            partials.values = values.span();
        }
        let collected = partials.ranks.len();
        for child in tree
            .children
            .iter()
            .filter(|it| it.offsets.start >= collected)
        {
            let theirs = me + child.offsets.start..me + child.offsets.end;
            partials.merge(steps, child.rank, theirs, Way::Receive)?;
        }
        Ok(Some(partials))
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
        let lists = [(self.ranks.clone(), self.values), (theirs, received.span())];
        let term = |_: &Steps, wanted: Range<usize>| {
            lists.iter().find_map(|(ranks, values)| {
                let index = subtrees(ranks.clone(), size).position(|it| it == wanted)?;
                Some(values.part(place(index)))
            })
        };
        for (index, subtree) in subtrees(both, size).enumerate() {
            evaluate(steps, subtree, &term, results.part(place(index)))?;
        }
        Ok(results.span())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Receive,
    Exchange,
}

/// The leaders use recursive doubling (Thakur et al.), and then hand the result to their teams.
pub fn allreduce(steps: &mut Steps, teams: &Teams, mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let tree = Subtree::in_team(teams);
    if let Some(partials) = Partials::collect(steps, teams, &tree, mine, out)? {
        complete(steps, teams, tree.parent, partials)?;
    }
    if steps.has_areas() {
        return in_node::broadcast(steps, teams.leader(teams.own), out.into());
    }
    let mut children = tree.children.iter().rev();
    children.try_for_each(|child| steps.send(child.rank, out))
}

/// Leaves the whole result in the `out` of `partials`. A rank with a `parent` gets it from there.
fn complete(
    steps: &mut Steps,
    teams: &Teams,
    parent: Option<usize>,
    mut partials: Partials,
) -> Result<()> {
    let out = partials.out;
    // The first teams pair up, which leaves a power of two of them.
    let pairs = teams.count() - (1 << teams.count().ilog2());
    let is_paired = teams.own < 2 * pairs;
    let partner = || teams.leader(teams.own ^ 1);
    let parent = parent.or_else(|| (is_paired && teams.own % 2 == 1).then(partner));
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
    Ok(())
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
    if let Some(partials) = Partials::collect(steps, &teams, &tree, mine, work)? {
        if is_root && root == 0 {
            return steps.copy(out, partials.values);
        }
        steps.send(tree.parent.unwrap_or(root), partials.values)?;
    }
    if is_root {
        steps.wait()?;
        steps.recv(0, out)?;
    }
    Ok(())
}
