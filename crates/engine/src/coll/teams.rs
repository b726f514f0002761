//! A communicator's ranks in teams, each of which works within itself before its first rank, its leader, goes outside.
//!
//! The ranks stand in a line, team after team. A rank's place in that line is its position.

use std::ops::Range;

use crate::comm::Communicator;

#[derive(Clone, Copy)]
pub struct Teams<'a> {
    /// The rank at each position, unless that is the position itself.
    order: Option<&'a [usize]>,
    starts: Starts<'a>,
    pub ranks: usize,
    /// This rank's position, and its team.
    pub position: usize,
    pub own: usize,
}

#[derive(Clone, Copy)]
enum Starts<'a> {
    /// At each position.
    Every,
    At(&'a [usize]),
}

impl<'a> Teams<'a> {
    /// Each rank by itself.
    #[inline]
    pub fn singles(comm: &Communicator) -> Self {
        Self {
            order: None,
            starts: Starts::Every,
            ranks: comm.size(),
            position: comm.rank(),
            own: comm.rank(),
        }
    }

    /// The runs of consecutive ranks that share a node. A reduction needs its ranks in order.
    pub fn runs(comm: &'a Communicator) -> Self {
        let starts = &comm.group.run_starts;
        Self {
            starts: Starts::At(starts),
            own: starts.partition_point(|&start| start <= comm.rank()) - 1,
            ..Self::singles(comm)
        }
    }

    pub fn nodes(comm: &'a Communicator) -> Self {
        let group = &*comm.group;
        Self {
            order: (!group.is_in_order()).then_some(&group.by_node),
            starts: Starts::At(&group.node_starts),
            ranks: comm.size(),
            position: group.position,
            own: group.node_of[comm.rank()] as usize,
        }
    }

    /// The nodes or, if there is only one, each rank by itself; and the team of `rank`.
    pub fn around(comm: &'a Communicator, rank: usize) -> (Self, usize) {
        match comm.nodes() {
            1 => (Self::singles(comm), rank),
            _ => (Self::nodes(comm), comm.group.node_of[rank] as usize),
        }
    }

    #[inline]
    pub fn count(&self) -> usize {
        match self.starts {
            Starts::Every => self.ranks,
            Starts::At(starts) => starts.len() - 1,
        }
    }

    /// The positions of some consecutive teams.
    #[inline]
    pub fn positions(&self, teams: Range<usize>) -> Range<usize> {
        let start = |team: usize| match self.starts {
            Starts::Every => self.ranks.min(team),
            Starts::At(starts) => starts[team],
        };
        start(teams.start)..start(teams.end)
    }

    /// The positions of one.
    #[inline]
    pub fn members(&self, team: usize) -> Range<usize> {
        self.positions(team..team + 1)
    }

    #[inline]
    pub fn rank(&self, position: usize) -> usize {
        self.order.map_or(position, |order| order[position])
    }

    #[inline]
    pub fn leader(&self, team: usize) -> usize {
        self.rank(self.members(team).start)
    }

    #[inline]
    pub fn is_leader(&self) -> bool {
        self.position == self.members(self.own).start
    }

    /// Whether each rank's position is its number.
    pub fn is_in_order(&self) -> bool {
        self.order.is_none()
    }

    /// Lines up the parts of some `teams`, each rank's of `bytes`. Gives for each stretch of consecutive ranks where it
    /// lies in the order of the ranks, and where in the line.
    pub fn line_up(
        &self,
        teams: impl Iterator<Item = Range<usize>>,
        bytes: usize,
    ) -> Vec<(Range<usize>, Range<usize>)> {
        let mut stretches = Vec::new();
        let mut end = 0;
        let mut add = |first: usize, count: usize| {
            end += count * bytes;
            stretches.push((
                first * bytes..(first + count) * bytes,
                end - count * bytes..end,
            ));
        };
        for positions in teams.map(|teams| self.positions(teams)) {
            match self.order {
                None => add(positions.start, positions.len()),
                Some(order) => order[positions]
                    .chunk_by(|&rank, &next| next == rank + 1)
                    .for_each(|ranks| add(ranks[0], ranks.len())),
            }
        }
        stretches
    }

    /// [`Self::line_up`] for all teams, from `first` on.
    pub fn all_from(&self, first: usize, bytes: usize) -> Vec<(Range<usize>, Range<usize>)> {
        self.line_up(self.round_from(first, self.count()), bytes)
    }

    /// `count` teams from `first` on, going round after the last: as one range, or as two.
    pub fn round_from(
        &self,
        first: usize,
        count: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let teams = self.count();
        let first = first % teams;
        let ranges = [
            first..teams.min(first + count),
            0..(first + count).saturating_sub(teams),
        ];
        ranges.into_iter().filter(|range| !range.is_empty())
    }
}
