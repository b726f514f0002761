//! Reduce. `Binomial` data goes up a tree, and `ByNode` data up that of [`doubling`]. `Halving` is recursive halving,
//! and then a gather (Rabenseifner). For `Meeting` and `Slices`, see [`in_node`] and [`slices`].

use std::sync::Arc;

use super::halving::{self, Wish};
use super::{
    Algorithm, Collective, Mode, Signature, Steps, algorithm, distances, doubling, in_node, slices,
};
use crate::tuning::MAX_SEGMENT_BYTES;
use crate::{Communicator, Engine, RawSpan, RawSpanMut, RecvBuffer, Reducer, Result, SendBuffer};

impl Engine<'_> {
    /// Leaves the reduction of every rank's `input` in the root's `out`, which may be the same memory.
    pub fn reduce<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        root: usize,
        input: SendBuffer,
        out: RecvBuffer,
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
pub fn reduce(steps: &mut Steps, root: usize, input: SendBuffer, out: RecvBuffer) -> Result<()> {
    let is_root = steps.comm.rank() == root;
    let wanted = is_root.then_some(0..input.len());
    let out_part = |bytes| {
        if is_root {
            out.part(bytes)
        } else {
            RecvBuffer::EMPTY
        }
    };
    match algorithm(steps, Collective::Reduce, input.len())? {
        Algorithm::Meeting => in_node::reduce(steps, input, wanted, out),
        Algorithm::Slices => slices::reduce(steps, input, wanted, out),
        Algorithm::Binomial => {
            halving::in_stretches(steps, input.len(), MAX_SEGMENT_BYTES, |steps, bytes| {
                steps.with_packed(
                    input.part(bytes.clone()),
                    out_part(bytes),
                    |steps, input, out| up_the_tree(steps, root, input, out),
                )
            })
        }
        Algorithm::ByNode => {
            steps.with_packed(input, out_part(0..input.len()), |steps, input, out| {
                doubling::reduce(steps, root, input, out)
            })
        }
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
