//! Gather. Short, even parts go up a binomial tree. Others go straight to the root, which alone knows their lengths.

use super::{Collective, Parts, Signature, Steps, Subtree};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Result};

impl Engine {
    /// Puts each rank's `mine` in its part of the root's `all`, where the root's own may lie already. Elsewhere `all`
    /// and any varying parts are not looked at.
    pub fn gather(
        &mut self,
        comm: &Communicator,
        root: usize,
        element: Element,
        mine: RawSpan,
        all: RawSpanMut,
        parts: &Parts,
    ) -> Result<()> {
        let (collective, run) = parts.call(Collective::Gather, Collective::Gatherv, element);
        self.run(comm, Signature::new(collective, root, run), |steps| {
            if steps.should_forward(parts) {
                up_the_tree(steps, root, mine, all)
            } else if comm.rank() == root {
                steps
                    .others()
                    .try_for_each(|peer| steps.recv(peer, all.part(parts.of(peer))))?;
                steps.copy(all.part(parts.of(root)), mine)
            } else {
                steps.send(root, mine)
            }
        })
    }
}

fn up_the_tree(steps: &mut Steps, root: usize, mine: RawSpan, all: RawSpanMut) -> Result<()> {
    let tree = Subtree::new(steps.place(), root);
    let bytes = mine.len();
    let held = steps.scratch(tree.held * bytes);
    steps.copy(held, mine)?;
    tree.children(bytes)
        .try_for_each(|(child, parts)| steps.recv(child, held.part(parts)))?;
    steps.wait()?;
    match tree.parent {
        Some(parent) => steps.send(parent, held.span()),
        None => steps.copy_rotated(all, held.span(), (tree.held - root) * bytes),
    }
}
