//! An allgather in logarithmic steps. Each node's parts go to its leader. The leaders collect twice as many in each step
//! (Bruck et al.), and then broadcast them in their nodes.

use std::ops::Range;

use super::{Parts, Steps, Subtree, Teams, distances, in_node};
use crate::tuning::PIPELINE_BYTES;
use crate::{RecvBuffer, Result};

/// This rank's part lies in `all` already.
///
/// It needs the parts one after the other, node by node. If they do not lie like that in `all`, it works on a copy.
pub fn allgather(steps: &mut Steps, all: RecvBuffer, parts: &Parts) -> Result<()> {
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
        steps.scratch(total).into()
    };
    let stretch = |positions: Range<usize>| {
        lined.part(line.of(positions.start).start..line.of(positions.end - 1).end)
    };
    let me = teams.position;
    steps.copy(stretch(me..me + 1), all.part(part(me)))?;

    if steps.has_areas() {
        in_node::gather(steps, &|it| stretch(it..it + 1), teams.is_leader())?;
    } else {
        let tree = Subtree::in_team(&teams);
        for child in &tree.children {
            steps.recv(
                child.rank,
                stretch(me + child.offsets.start..me + child.offsets.end),
            )?;
        }
        steps.wait()?;
        if let Some(parent) = tree.parent {
            steps.send(parent, stretch(me..me + tree.len))?;
            steps.wait()?;
        }
    }
    among_teams(steps, &teams, &|range| stretch(teams.positions(range)))?;
    for position in (0..teams.ranks).filter(|_| !is_in_place) {
        steps.copy(all.part(part(position)), stretch(position..position + 1))?;
    }
    Ok(())
}

/// Gives every rank the data of all teams, of which each leader has its own. `stretch` is where that of some consecutive
/// teams lies. While the leaders take a step, they broadcast what they had before it in their nodes, if that is long.
pub fn among_teams(
    steps: &mut Steps,
    teams: &Teams,
    stretch: &dyn Fn(Range<usize>) -> RecvBuffer,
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
            ranges(0, moved).try_for_each(|it| steps.send(leader(count - distance), it))?;
            ranges(distance, distance + moved)
                .try_for_each(|it| steps.recv(leader(distance), it))?;
        }
        if has_members
            && ranges(shared, distance).map(RecvBuffer::len).sum::<usize>() > PIPELINE_BYTES
        {
            ranges(shared, distance).try_for_each(|it| in_node::broadcast(steps, leader(0), it))?;
            shared = distance;
        }
        steps.wait()?;
    }
    match shared {
        _ if !has_members => {}
        0 => in_node::broadcast(steps, leader(0), stretch(0..count))?,
        _ => ranges(shared, count).try_for_each(|it| in_node::broadcast(steps, leader(0), it))?,
    }
    Ok(())
}
