//! Reduce-scatter. `Flat`: two ranks exchange each other's parts. `Doubling`: an allreduce, of which each rank keeps its
//! part. `Halving`: recursive halving (Thakur et al.), and then the pieces go to their owners.

use std::sync::Arc;

use super::halving::{self, Wish};
use super::{Algorithm, Collective, Mode, Parts, Signature, algorithm, allreduce, on_areas};
use crate::{Communicator, Engine, RawSpan, RawSpanMut, Reducer, Result};

impl Engine<'_> {
    /// Reduces every rank's `input`, and leaves each rank's part of the result in its `out`, which is other memory.
    pub fn reduce_scatter<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        input: RawSpan,
        parts: &Parts,
        out: RawSpanMut,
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
            |steps| {
                let me = comm.rank();
                if let Some(mut meeting) = on_areas(steps, Collective::ReduceScatter, input.len())?
                {
                    return meeting.reduce(input, parts.of(me), out);
                }
                match algorithm(steps, Collective::ReduceScatter, input.len()) {
                    Algorithm::Flat => {
                        steps.send(1 - me, input.part(parts.of(1 - me)))?;
                        steps.recv_combined(1 - me, out, input.part(parts.of(me)))
                    }
                    Algorithm::Doubling => {
                        let all = steps.scratch(input.len());
                        allreduce::allreduce(steps, input, all)?;
                        steps.wait()?;
                        steps.copy(out, all.span().part(parts.of(me)))
                    }
                    _ => {
                        let wish = |rank| Wish {
                            rank,
                            bytes: parts.of(rank),
                        };
                        let wishes: Vec<Wish> = (0..comm.size()).map(wish).collect();
                        halving::reduce_to(steps, input, out, &wishes)
                    }
                }
            },
        )
    }
}
