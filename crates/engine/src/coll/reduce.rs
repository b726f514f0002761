//! Reduce. `Binomial` data goes up a tree, and `ByNode` data up that of [`doubling`]. `Halving` is recursive halving,
//! and then a gather (Rabenseifner).

use std::sync::Arc;

use super::halving::{self, Wish};
use super::{
    Algorithm, Collective, Mode, Signature, Steps, algorithm, distances, doubling, on_areas,
};
use crate::{Communicator, Engine, RawSpan, RawSpanMut, Reducer, Result};

impl Engine<'_> {
    /// Leaves the reduction of every rank's `input` in the root's `out`, which may be the same memory.
    pub fn reduce<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        input: RawSpan,
        out: RawSpanMut,
        reducer: Reducer,
    ) -> Result<M::Output> {
        self.run::<M>(
            comm,
            Signature::reducing(Collective::Reduce, root, input.len(), reducer),
            |steps| reduce(steps, root, input, out),
        )
    }
}

#[inline(always)]
pub fn reduce(steps: &mut Steps, root: usize, input: RawSpan, out: RawSpanMut) -> Result<()> {
    let wanted = 0..input.len() * usize::from(steps.comm.rank() == root);
    if let Some(mut meeting) = on_areas(steps, Collective::Reduce, input.len())? {
        return meeting.reduce(input, wanted, out);
    }
    match algorithm(steps, Collective::Reduce, input.len()) {
        Algorithm::Binomial => up_the_tree(steps, root, input, out),
        Algorithm::ByNode => doubling::reduce(steps, root, input, out),
        _ => {
            let bytes = 0..input.len();
            halving::reduce_to(steps, input, out, &[Wish { rank: root, bytes }])
        }
    }
}

/// A subtree's value is held by the root if that is in it, and otherwise by its first rank.
fn up_the_tree(steps: &mut Steps, root: usize, mut mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let holder = |rank: usize, width: usize| {
        if root / width == rank / width {
            root
        } else {
            rank / width * width
        }
    };
    let mut work = Some(out).filter(|_| me == root);
    for distance in distances(size).filter(|distance| (me ^ distance) / distance * distance < size)
    {
        if holder(me, 2 * distance) != me {
            return steps.send(holder(me, 2 * distance), mine);
        }
        let work = *work.get_or_insert_with(|| steps.scratch(mine.len()));
        steps.recv_combined(holder(me ^ distance, distance), work, mine)?;
        steps.wait()?;
        mine = work.span();
    }
    steps.copy(out, mine)
}
