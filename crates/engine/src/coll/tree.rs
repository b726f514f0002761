//! Binomial trees: one within each team, and one among the teams' leaders.

use std::ops::Range;

use smallvec::SmallVec;

use super::teams::Teams;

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
