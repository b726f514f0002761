//! Gather. `Flat` parts go straight to the root. `Binomial` ones go up a tree within each node, and then among the nodes.

use std::sync::Arc;

use super::{Algorithm, Collective, Mode, Parts, Run, Signature, Steps, Subtree, Teams, algorithm};
use crate::{Communicator, Element, Engine, RecvBuffer, Result, SendBuffer};

impl Engine<'_> {
    /// Puts each rank's `mine` in its part of the root's `all`, where the root's own may lie already. Elsewhere `all`
    /// and any varying parts are not looked at.
    pub fn gather<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        element: Element,
        mine: SendBuffer,
        all: RecvBuffer,
        parts: &Parts,
    ) -> Result<M::Output> {
        let (collective, run) = parts.call(Collective::Gather, Collective::Gatherv, element);
        self.run::<M>(comm, Signature::new(collective, root, run), |steps| {
            gather(steps, root, mine, all, parts)
        })
    }

    /// A [`Self::gather`] of varying parts, in which a rank may leave the end of its part as it was.
    pub fn gather_at_most<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        element: Element,
        mine: SendBuffer,
        all: RecvBuffer,
        parts: &Parts,
    ) -> Result<M::Output> {
        let call = Signature::new(Collective::GatherAtMost, root, Run::new(element, 0));
        self.run::<M>(comm, call, |steps| gather(steps, root, mine, all, parts))
    }
}

#[inline(always)]
pub fn gather(
    steps: &mut Steps,
    root: usize,
    mine: SendBuffer,
    all: RecvBuffer,
    parts: &Parts,
) -> Result<()> {
    if let &Parts::Even(bytes) = parts
        && algorithm(steps, Collective::Gather, bytes)? == Algorithm::Binomial
    {
        up_the_tree(steps, root, mine, all)
    } else if steps.comm.rank() == root {
        // The other parts are on their way meanwhile.
        steps.copy(all.part(parts.of(root)), mine)?;
        steps
            .others()
            .try_for_each(|peer| steps.recv(peer, all.part(parts.of(peer))))
    } else {
        steps.send(root, mine)
    }
}

fn up_the_tree(steps: &mut Steps, root: usize, mine: SendBuffer, all: RecvBuffer) -> Result<()> {
    let (teams, top) = Teams::around(steps.comm, root);
    let tree = Subtree::new(&teams, top);
    let bytes = mine.len();
    let mut held = steps.scratch(tree.len * bytes);
    steps.copy(held, mine)?;
    for child in &tree.children {
        steps.recv(child.rank, held.part(child.parts(bytes)))?;
    }
    steps.wait()?;
    if steps.comm.rank() != root {
        return steps.send(tree.parent.unwrap_or(root), held);
    }
    // The tree ends at the leader of the root's node.
    if let Some(parent) = tree.parent {
        steps.send(parent, held)?;
        held = steps.scratch(teams.ranks * bytes);
        steps.recv(teams.leader(top), held)?;
        steps.wait()?;
    }
    for (ranks, positions) in teams.all_from(top, bytes) {
        steps.copy(all.part(ranks), held.part(positions))?;
    }
    Ok(())
}
