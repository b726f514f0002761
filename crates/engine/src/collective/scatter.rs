//! Scatter. Short, even parts go down a binomial tree. Others come straight from the root.

use super::{Collective, Parts, Signature, Steps, distances, reach};
use crate::{Communicator, Element, Engine, Result, Span, SpanMut};

impl Engine {
    /// Puts each rank's part of the root's `all` in its `mine`, which at the root may be that very part. Elsewhere
    /// `all` and any varying parts are not looked at.
    pub fn scatter(
        &mut self,
        comm: &Communicator,
        root: usize,
        element: Element,
        all: Span,
        parts: &Parts,
        mine: SpanMut,
    ) -> Result<()> {
        let (collective, run) = parts.call(Collective::Scatter, Collective::Scatterv, element);
        self.run(comm, Signature::new(collective, root, run), |steps| {
            if comm.rank() == root {
                steps.copy(mine, all.part(parts.of(root)))?;
            }
            if steps.should_forward(parts) {
                down_the_tree(steps, root, all, mine)
            } else if comm.rank() == root {
                steps.others().try_for_each(|peer| steps.send(peer, all.part(parts.of(peer))))
            } else {
                steps.recv(root, mine)
            }
        })
    }
}

fn down_the_tree(steps: &mut Steps, root: usize, all: Span, mine: SpanMut) -> Result<()> {
    let ((rank, size), bytes) = (steps.place(), mine.len());
    let me = (rank + size - root) % size;
    let (own_reach, held) = (reach(me, size), reach(me, size).min(size - me));
    let subtree = steps.scratch(held * bytes);
    if me == 0 {
        steps.copy_rotated(subtree, all.first(size * bytes), root * bytes)?;
    } else {
        steps.recv((rank + size - own_reach) % size, subtree)?;
        steps.wait()?;
        steps.copy(mine, subtree.span().first(bytes))?;
    }
    let part = |distance: usize| subtree.span().part(distance * bytes..held.min(2 * distance) * bytes);
    distances(held).rev().try_for_each(|distance| steps.send((rank + distance) % size, part(distance)))
}
