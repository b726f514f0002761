//! Reduce-scatter. `Flat`: two ranks exchange each other's parts. `Doubling`: an allreduce, of which each rank keeps its
//! part. `Halving`: recursive halving (Thakur et al.), and then the pieces go to their owners. For `Meeting` and
//! `Slices`, see [`in_node`] and [`slices`].

use std::sync::Arc;

use super::halving::{self, Wish};
use super::{
    Algorithm, Collective, Mode, Parts, Signature, Steps, algorithm, allreduce, in_node, slices,
};
use crate::tuning::MAX_SEGMENT_BYTES;
use crate::{Communicator, Engine, RecvBuffer, Reducer, Result, SendBuffer};

impl Engine<'_> {
    /// Reduces every rank's `input`, and leaves each rank's part of the result in its `out`, which is other memory.
    pub fn reduce_scatter<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        input: SendBuffer,
        parts: &Parts,
        out: RecvBuffer,
        reducer: Reducer,
    ) -> Result<M::Output> {
        self.run::<M>(
            comm,
            Signature::reducing(
                Collective::ReduceScatter,
                parts.digest(comm.size()),
                input.len(),
                reducer,
            ),
            |steps| reduce_scatter(steps, input, parts, out),
        )
    }
}

#[inline(always)]
fn reduce_scatter(
    steps: &mut Steps,
    input: SendBuffer,
    parts: &Parts,
    out: RecvBuffer,
) -> Result<()> {
    let (me, size) = steps.place();
    match algorithm(steps, Collective::ReduceScatter, input.len())? {
        Algorithm::Meeting => in_node::reduce(steps, input, Some(parts.of(me)), out),
        Algorithm::Slices => slices::reduce(steps, input, Some(parts.of(me)), out),
        Algorithm::Flat => {
            let [mine, theirs] = [me, 1 - me].map(|rank| input.part(parts.of(rank)));
            halving::in_stretches(
                steps,
                mine.len().max(theirs.len()),
                MAX_SEGMENT_BYTES,
                |steps, bytes| {
                    let within = |len: usize| bytes.start.min(len)..bytes.end.min(len);
                    steps.send(1 - me, theirs.part(within(theirs.len())))?;
                    let own = within(mine.len());
                    steps.with_packed(mine.part(own.clone()), out.part(own), |steps, mine, out| {
                        steps.recv_combined(1 - me, out, mine)
                    })
                },
            )
        }
        Algorithm::Doubling if size == 1 => steps.copy(out, input),
        Algorithm::Doubling => {
            let all = steps.scratch(input.len());
            allreduce::allreduce(steps, input, all.into())?;
            steps.wait()?;
            steps.copy(out, all.part(parts.of(me)))
        }
        _ => {
            let wish = |rank| Wish {
                rank,
                bytes: parts.of(rank),
            };
            let wishes: Vec<Wish> = (0..size).map(wish).collect();
            halving::reduce_to(steps, input, out, &wishes)
        }
    }
}
