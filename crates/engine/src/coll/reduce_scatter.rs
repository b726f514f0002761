//! Reduce-scatter. Short data: an allreduce, of which each rank keeps its part. Long data: recursive halving
//! (Thakur et al.), and then the pieces go to their owners.

use super::{Collective, Parts, Signature, allreduce, halving};
use crate::tuning::SMALL_BYTES;
use crate::{Communicator, Engine, RawSpan, RawSpanMut, Reducer, Result};

impl Engine {
    /// Reduces every rank's `input`, and leaves each rank's part of the result in its `out`, which is other memory.
    pub fn reduce_scatter(
        &mut self,
        comm: &Communicator,
        input: RawSpan,
        parts: &Parts,
        out: RawSpanMut,
        reducer: Reducer,
    ) -> Result<()> {
        self.run(
            comm,
            Signature::reducing(
                Collective::ReduceScatter,
                parts.digest(comm.size()),
                input.len(),
                reducer,
            ),
            |steps| {
                if input.len() > SMALL_BYTES && comm.size() > 1 {
                    let wishes: Vec<_> = (0..comm.size())
                        .map(|rank| (rank, parts.of(rank)))
                        .collect();
                    return halving::reduce_to(steps, input, out, &wishes);
                }
                let all = steps.scratch(input.len());
                allreduce::allreduce(steps, input, all)?;
                steps.wait()?;
                steps.copy(out, all.span().part(parts.of(comm.rank())))
            },
        )
    }
}
