//! Scatter. `Flat` parts come straight from the root. `Binomial` ones go down a tree among the nodes, and then within each.

use std::sync::Arc;

use super::{Algorithm, Collective, Mode, Parts, Signature, Steps, Subtree, Teams, algorithm};
use crate::{Communicator, Element, Engine, RecvBuffer, Result, SendBuffer};

impl Engine<'_> {
    /// Puts each rank's part of the root's `all` in its `mine`, which at the root may be that very part. Elsewhere
    /// `all` and any varying parts are not looked at.
    pub fn scatter<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        element: Element,
        all: SendBuffer,
        parts: &Parts,
        mine: RecvBuffer,
    ) -> Result<M::Output> {
        let (collective, run) = parts.call(Collective::Scatter, Collective::Scatterv, element);
        self.run::<M>(comm, Signature::new(collective, root, run), |steps| {
            scatter(steps, root, all, parts, mine)
        })
    }
}

#[inline(always)]
pub fn scatter(
    steps: &mut Steps,
    root: usize,
    all: SendBuffer,
    parts: &Parts,
    mine: RecvBuffer,
) -> Result<()> {
    if let &Parts::Even(bytes) = parts
        && algorithm(steps, Collective::Scatter, bytes)? == Algorithm::Binomial
    {
        down_the_tree(steps, root, all, mine)
    } else if steps.comm.rank() == root {
        for peer in steps.others() {
            steps.send(peer, all.part(parts.of(peer)))?;
        }
        steps.copy(mine, all.part(parts.of(root)))
    } else {
        steps.recv(root, mine)
    }
}

fn down_the_tree(steps: &mut Steps, root: usize, all: SendBuffer, mine: RecvBuffer) -> Result<()> {
    let (teams, top) = Teams::around(steps.comm, root);
    let tree = Subtree::new(&teams, top);
    let bytes = mine.len();
    let is_root = steps.comm.rank() == root;
    let held = steps.scratch(tree.len * bytes);
    if is_root {
        // The tree starts at the leader of the root's node.
        let ordered = tree
            .parent
            .map_or(held, |_| steps.scratch(teams.ranks * bytes));
        for (ranks, positions) in teams.all_from(top, bytes) {
            steps.copy(ordered.part(positions), all.part(ranks))?;
        }
        if tree.parent.is_some() {
            steps.send(teams.leader(top), ordered)?;
        }
        // In place this is no copy, and the root's memory may be read-only.
        steps.copy(mine, all.part(root * bytes..(root + 1) * bytes))?;
    }
    if !is_root || tree.parent.is_some() {
        steps.recv(tree.parent.unwrap_or(root), held)?;
        steps.wait()?;
    }
    for child in tree.children.iter().rev() {
        steps.send(child.rank, held.part(child.parts(bytes)))?;
    }
    if is_root {
        Ok(())
    } else {
        steps.copy(mine, held.part(0..bytes))
    }
}
