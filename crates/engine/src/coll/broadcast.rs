//! Broadcast.
//!
//! - `Flat`: the root sends to every rank.
//! - `Binomial`: down a tree to one rank of each node, and then within the nodes, where all read one copy of long data.
//! - `TwoTrees`: a pipeline of segments, each half of which goes down a binary tree of its own. A node that has children
//!   in one tree has none in the other, so no port sends more than the data once (Sanders et al.).

use std::sync::Arc;

use super::{
    Algorithm, Collective, Mode, Run, Signature, Steps, Teams, algorithm, distances, on_areas,
    reach, sharing,
};
use crate::tuning::{PIPELINE_BYTES, SMALL_BYTES};
use crate::{Communicator, Element, Engine, RawSpanMut, Result};

impl Engine<'_> {
    /// Copies the root's `data` to every rank's. The root's is only read.
    pub fn broadcast<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        element: Element,
        data: RawSpanMut,
    ) -> Result<M::Output> {
        self.run::<M>(
            comm,
            Signature::new(Collective::Broadcast, root, Run::new(element, data.len())),
            #[inline(always)]
            |steps| broadcast(steps, root, data),
        )
    }
}

#[inline(always)]
pub fn broadcast(steps: &mut Steps, root: usize, data: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    match algorithm(steps, Collective::Broadcast, data.len()) {
        Algorithm::Flat if me != root => steps.recv(root, data),
        Algorithm::Flat if size == 2 => steps.send(1 - me, data.span()),
        Algorithm::Flat => steps.multicast(steps.others(), data.span()),
        chosen => by_node(steps, chosen, root, data),
    }
}

/// One rank of each node, counted from the root, which stands for its own.
struct Leaders<'a> {
    count: usize,
    /// The index of this rank's node.
    own: usize,
    rank: &'a dyn Fn(usize) -> usize,
}

#[inline(never)]
fn by_node(steps: &mut Steps, chosen: Algorithm, root: usize, data: RawSpanMut) -> Result<()> {
    if let Some(mut meeting) = on_areas(steps, Collective::Broadcast, data.len())? {
        return meeting.broadcast(root, data);
    }
    let nodes = Teams::nodes(steps.comm);
    let count = nodes.count();
    let top = steps.comm.group.node_of[root] as usize;
    let leaders = Leaders {
        count,
        own: (nodes.own + count - top) % count,
        rank: &|index| match index {
            0 => root,
            _ => nodes.leader((top + index) % count),
        },
    };
    if chosen == Algorithm::TwoTrees {
        return two_trees(steps, &leaders, data);
    }
    let leader = (leaders.rank)(leaders.own);
    if leader == steps.comm.rank() {
        binomial(steps, count, leaders.own, leaders.rank, data)?;
    }
    in_node(steps, leader, data)
}

/// Broadcasts from `leader` to the other ranks of its node.
pub(super) fn in_node(steps: &mut Steps, leader: usize, data: RawSpanMut) -> Result<()> {
    let group = &*steps.comm.group;
    let nodes = Teams::nodes(steps.comm);
    let team = &group.by_node[nodes.members(nodes.own)];
    let me = group.rank;
    if data.len() > SMALL_BYTES && team.len() > 2 && steps.is_blocking {
        let part = |rank: usize| {
            if rank == leader {
                data
            } else {
                RawSpanMut::EMPTY
            }
        };
        return sharing::share(
            steps,
            team.iter().copied().filter(|&rank| rank != me),
            &part,
        );
    }
    let [first, own] = [leader, me].map(|rank| team.partition_point(|&other| other < rank));
    let rank = |index: usize| team[(first + index) % team.len()];
    binomial(
        steps,
        team.len(),
        (own + team.len() - first) % team.len(),
        &rank,
        data,
    )
}

/// Broadcasts from the first of `size` members, of which this rank is number `me`.
fn binomial(
    steps: &mut Steps,
    size: usize,
    me: usize,
    rank: &dyn Fn(usize) -> usize,
    data: RawSpanMut,
) -> Result<()> {
    let own_reach = reach(me, size);
    if me > 0 {
        steps.recv(rank(me - own_reach), data)?;
        steps.wait()?;
    }
    let mut children = distances(own_reach.min(size - me)).rev();
    children.try_for_each(|distance| steps.send(rank(me + distance), data.span()))
}

/// In each round a segment moves one level down both trees, and the one that has passed all levels is shared in the nodes.
fn two_trees(steps: &mut Steps, leaders: &Leaders, data: RawSpanMut) -> Result<()> {
    // Each tree is a heap below the root, with the children of i at 2i and 2i + 1. The second has the nodes in reverse.
    let turn = |tree: usize, index: usize| [index, (leaders.count - index) % leaders.count][tree];
    let level = |index: usize| (usize::BITS - index.leading_zeros()) as usize;
    let levels = level(leaders.count - 1);
    // This length balances the cost of the rounds with that of filling the pipeline.
    let length = (data.len() / levels).saturating_mul(PIPELINE_BYTES).isqrt();
    let length = 1 << length.ilog2();
    let segments = data.len().div_ceil(length);
    let segment = |round: usize, level: usize| {
        let start = round.checked_sub(level).filter(|&it| it < segments)? * length;
        Some(data.part(start..data.len().min(start + length)))
    };
    let leader = (leaders.rank)(leaders.own);
    let trees = if leader == steps.comm.rank() {
        0..2
    } else {
        0..0
    };
    for round in 0..segments + levels {
        for tree in trees.clone() {
            let me = turn(tree, leaders.own);
            let rank = |index: usize| (leaders.rank)(turn(tree, index));
            let half = |it: RawSpanMut| it.part(tree * it.len() / 2..(tree + 1) * it.len() / 2);
            if let Some(passed) = segment(round, level(me)) {
                for child in (2 * me).max(1)..leaders.count.min(2 * me + 2) {
                    steps.send(rank(child), half(passed).span())?;
                }
            }
            if let Some(next) = segment(round + 1, level(me)).filter(|_| me > 0) {
                steps.recv(rank(me / 2), half(next))?;
            }
        }
        if let Some(complete) = segment(round, levels) {
            in_node(steps, leader, complete)?;
        }
        steps.wait()?;
    }
    Ok(())
}
