//! Broadcast.
//!
//! - `Flat`: the root sends to every rank.
//! - `Binomial`: down a tree to one rank of each node, and then [within the nodes](in_node::broadcast).
//! - `Meeting`: the same, where there is only one node.
//! - `TwoTrees`: a pipeline of segments, each half of which goes down a binary tree of its own. A node that has children
//!   in one tree has none in the other, so no port sends more than the data once (Sanders et al.).

use std::sync::Arc;

use super::{
    Algorithm, Blocking, Collective, Mode, Run, Signature, Steps, Teams, algorithm, in_node, tree,
};
use crate::tuning::PIPELINE_BYTES;
use crate::{Communicator, Element, Engine, RecvBuffer, Result};

impl Engine<'_> {
    /// Copies the root's `data` to every rank's. The root's is only read.
    pub fn broadcast<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        element: Element,
        data: RecvBuffer,
    ) -> Result<M::Output> {
        self.run::<M>(
            comm,
            Signature::new(Collective::Broadcast, root, Run::new(element, data.len())),
            #[inline(always)]
            |steps| broadcast(steps, root, data),
        )
    }

    /// Copies the `data` of each node's first rank to its others, as a part of the engine's own `call`.
    pub(crate) fn broadcast_in_nodes(
        &mut self,
        comm: &Arc<Communicator>,
        call: Collective,
        data: RecvBuffer,
    ) -> Result<()> {
        let leader = comm.neighbours()[0];
        let signature = Signature::new(call, 0, Run::new(Element::OPAQUE, 0));
        self.run::<Blocking>(comm, signature, |steps| {
            in_node::broadcast(steps, leader, data)
        })
    }
}

#[inline(always)]
pub fn broadcast(steps: &mut Steps, root: usize, data: RecvBuffer) -> Result<()> {
    let (me, size) = steps.place();
    match algorithm(steps, Collective::Broadcast, data.len())? {
        Algorithm::Flat if me != root => steps.recv(root, data),
        Algorithm::Flat if size == 2 => steps.send(1 - me, data),
        Algorithm::Flat => steps.send_to_others(data),
        Algorithm::Meeting => in_node::broadcast(steps, root, data),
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
fn by_node(steps: &mut Steps, chosen: Algorithm, root: usize, data: RecvBuffer) -> Result<()> {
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
        tree::broadcast(steps, count, leaders.own, leaders.rank, data)?;
    }
    in_node::broadcast(steps, leader, data)
}

/// In each round a segment moves one level down both trees, and the one that has passed all levels is shared in the nodes.
fn two_trees(steps: &mut Steps, leaders: &Leaders, data: RecvBuffer) -> Result<()> {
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
            let half = |it: RecvBuffer| it.part(tree * it.len() / 2..(tree + 1) * it.len() / 2);
            if let Some(passed) = segment(round, level(me)) {
                for child in (2 * me).max(1)..leaders.count.min(2 * me + 2) {
                    steps.send(rank(child), half(passed))?;
                }
            }
            if let Some(next) = segment(round + 1, level(me)).filter(|_| me > 0) {
                steps.recv(rank(me / 2), half(next))?;
            }
        }
        if let Some(complete) = segment(round, levels) {
            in_node::broadcast(steps, leader, complete)?;
        }
        steps.wait()?;
    }
    Ok(())
}
