//! Scatter. Short, even parts go down a binomial tree. Others come straight from the root.

use super::{Collective, Parts, Signature, Steps, Subtree};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Result};

impl Engine {
    /// Puts each rank's part of the root's `all` in its `mine`, which at the root may be that very part. Elsewhere
    /// `all` and any varying parts are not looked at.
    pub fn scatter(
        &mut self,
        comm: &Communicator,
        root: usize,
        element: Element,
        all: RawSpan,
        parts: &Parts,
        mine: RawSpanMut,
    ) -> Result<()> {
        let (collective, run) = parts.call(Collective::Scatter, Collective::Scatterv, element);
        self.run(comm, Signature::new(collective, root, run), |steps| {
            if comm.rank() == root {
                steps.copy(mine, all.part(parts.of(root)))?;
            }
            if steps.should_forward(parts) {
                down_the_tree(steps, root, all, mine)
            } else if comm.rank() == root {
                steps
                    .others()
                    .try_for_each(|peer| steps.send(peer, all.part(parts.of(peer))))
            } else {
                steps.recv(root, mine)
            }
        })
    }
}

fn down_the_tree(steps: &mut Steps, root: usize, all: RawSpan, mine: RawSpanMut) -> Result<()> {
    let tree = Subtree::new(steps.place(), root);
    let bytes = mine.len();
    let held = steps.scratch(tree.held * bytes);
    if let Some(parent) = tree.parent {
        steps.recv(parent, held)?;
        steps.wait()?;
        steps.copy(mine, held.span().first(bytes))?;
    } else {
        steps.copy_rotated(held, all.first(held.len()), root * bytes)?;
    }
    tree.children(bytes)
        .rev()
        .try_for_each(|(child, parts)| steps.send(child, held.span().part(parts)))
}
