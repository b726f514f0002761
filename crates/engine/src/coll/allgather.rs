//! Allgather.
//!
//! - `Flat` and `Sharing`: every rank sends to every other, and all read one copy, of long parts a piece at a time.
//! - `Bruck`: each node's parts go up a tree to its leader. The leaders collect twice as many in each step (Bruck et al.),
//!   and then broadcast them in their nodes.
//! - `Ring`: the parts go round a ring (Thakur et al.), which leaves each node only once.

use std::ops::Range;
use std::sync::Arc;

use super::{
    Algorithm, Collective, Mode, Parts, Run, Signature, Steps, Subtree, Teams, algorithm,
    broadcast, distances, on_areas, sharing,
};
use crate::tuning::{PIPELINE_BYTES, RING_SKEW};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Result};

impl Engine<'_> {
    /// Puts each rank's `mine` in its part of every rank's `all`, where it may lie already.
    pub fn allgather<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        element: Element,
        mine: RawSpan,
        all: RawSpanMut,
        parts: &Parts,
    ) -> Result<M::Output> {
        let (collective, run) = parts.call(Collective::Allgather, Collective::Allgatherv, element);
        self.gather_all::<M>(comm, collective, run, mine, all, parts)
    }

    pub(crate) fn gather_all<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        collective: Collective,
        run: Run,
        mine: RawSpan,
        all: RawSpanMut,
        parts: &Parts,
    ) -> Result<M::Output> {
        let digest = if matches!(parts, Parts::Varying(_)) {
            parts.digest(comm.size())
        } else {
            0
        };
        self.run::<M>(comm, Signature::new(collective, digest, run), |steps| {
            allgather(steps, mine, all, parts)
        })
    }
}

#[inline(always)]
pub fn allgather(steps: &mut Steps, mine: RawSpan, all: RawSpanMut, parts: &Parts) -> Result<()> {
    let (me, size) = steps.place();
    let part = |rank: usize| all.part(parts.of(rank));
    let (collective, bytes) = match parts {
        Parts::Even(bytes) => (Collective::Allgather, *bytes),
        Parts::Varying(ranges) => {
            let mean = ranges.iter().map(Range::len).sum::<usize>() / size;
            match ranges.iter().any(|range| range.len() > RING_SKEW * mean) {
                true => (Collective::Allgatherv, mean),
                false => (Collective::Allgather, mean),
            }
        }
    };
    if let Some(mut meeting) = on_areas(steps, collective, bytes)? {
        part(me).copy_from(mine);
        return meeting.allgather(all, parts);
    }
    let chosen = algorithm(steps, collective, bytes);
    match (chosen, size) {
        (Algorithm::Flat, 2) => steps.send(1 - me, mine)?,
        (Algorithm::Flat, _) => steps.multicast(steps.others(), mine)?,
        _ => {}
    }
    steps.copy(part(me), mine)?;
    match chosen {
        Algorithm::Flat => steps
            .others()
            .rev()
            .try_for_each(|peer| steps.recv(peer, part(peer))),
        Algorithm::Sharing => sharing::share(steps, steps.others(), &part),
        Algorithm::Bruck => by_node(steps, all, parts),
        _ => ring(steps, &part),
    }
}

fn ring(steps: &mut Steps, part: &dyn Fn(usize) -> RawSpanMut) -> Result<()> {
    let nodes = Teams::nodes(steps.comm);
    let before =
        |distance: usize| nodes.rank((nodes.position + nodes.ranks - distance) % nodes.ranks);
    for turn in 0..nodes.ranks - 1 {
        steps.send(before(nodes.ranks - 1), part(before(turn)).span())?;
        steps.recv(before(1), part(before(turn + 1)))?;
        steps.wait()?;
    }
    Ok(())
}

/// It needs the parts one after the other, node by node. If they do not lie like that in `all`, it works on a copy.
fn by_node(steps: &mut Steps, all: RawSpanMut, parts: &Parts) -> Result<()> {
    let (teams, _) = Teams::around(steps.comm, 0);
    let part = |position: usize| parts.of(teams.rank(position));
    let (line, is_in_place) = match *parts {
        Parts::Even(bytes) => (Parts::Even(bytes), teams.is_in_order()),
        Parts::Varying(_) => {
            let line = Parts::packed((0..teams.ranks).map(|position| part(position).len()));
            let is_in_place =
                (0..teams.ranks).all(|it| part(it).is_empty() || part(it) == line.of(it));
            (line, is_in_place)
        }
    };
    let total = line.of(teams.ranks - 1).end;
    let lined = if is_in_place {
        all.part(0..total)
    } else {
        steps.scratch(total)
    };
    let stretch = |positions: Range<usize>| {
        lined.part(line.of(positions.start).start..line.of(positions.end - 1).end)
    };
    let me = teams.position;
    steps.copy(stretch(me..me + 1), all.span().part(part(me)))?;

    let tree = Subtree::in_team(&teams);
    for child in &tree.children {
        steps.recv(
            child.rank,
            stretch(me + child.offsets.start..me + child.offsets.end),
        )?;
    }
    steps.wait()?;
    if let Some(parent) = tree.parent {
        steps.send(parent, stretch(me..me + tree.len).span())?;
        steps.wait()?;
    }
    among_teams(steps, &teams, &|range| stretch(teams.positions(range)))?;
    for position in (0..teams.ranks).filter(|_| !is_in_place) {
        steps.copy(
            all.part(part(position)),
            stretch(position..position + 1).span(),
        )?;
    }
    Ok(())
}

/// Gives every rank the data of all teams, of which each leader has its own. `stretch` is where that of some consecutive
/// teams lies. While the leaders take a step, they broadcast what they had before it in their nodes, if that is long.
pub(super) fn among_teams(
    steps: &mut Steps,
    teams: &Teams,
    stretch: &dyn Fn(Range<usize>) -> RawSpanMut,
) -> Result<()> {
    let count = teams.count();
    let leader = |distance: usize| teams.leader((teams.own + distance) % count);
    let ranges = |first: usize, end: usize| {
        teams
            .round_from(teams.own + first, end - first)
            .map(stretch)
    };
    let has_members = teams.members(teams.own).len() > 1;
    let mut shared = 0;
    for distance in distances(count) {
        let moved = distance.min(count - distance);
        if teams.is_leader() {
            ranges(0, moved).try_for_each(|it| steps.send(leader(count - distance), it.span()))?;
            ranges(distance, distance + moved)
                .try_for_each(|it| steps.recv(leader(distance), it))?;
        }
        if has_members
            && ranges(shared, distance).map(RawSpanMut::len).sum::<usize>() > PIPELINE_BYTES
        {
            ranges(shared, distance).try_for_each(|it| broadcast::in_node(steps, leader(0), it))?;
            shared = distance;
        }
        steps.wait()?;
    }
    match shared {
        _ if !has_members => {}
        0 => broadcast::in_node(steps, leader(0), stretch(0..count))?,
        _ => ranges(shared, count).try_for_each(|it| broadcast::in_node(steps, leader(0), it))?,
    }
    Ok(())
}
