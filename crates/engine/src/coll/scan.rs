//! Scans, by the prefix network of Brent and Kung ("A regular layout for parallel adders", 1982): a sweep up a binary
//! tree and a sweep down, in logarithmic steps and two messages a rank on average.
//!
//! Counting ranks from 1, rank i first sums the block of as many ranks as its lowest set bit, ending at itself. Then
//! it puts the prefix of the rank before that block on the left. The order is the same for every length.

use std::sync::Arc;

use super::{Collective, Mode, Signature, Steps, distances, halving};
use crate::{Communicator, Engine, RawSpan, RawSpanMut, RecvBuffer, Reducer, Result, SendBuffer};

impl Engine<'_> {
    /// Leaves in `out` the reduction of the inputs of the ranks up to this one. The two may be the same memory.
    pub fn scan<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        input: SendBuffer,
        out: RecvBuffer,
        reducer: Reducer,
    ) -> Result<M::Output> {
        self.run::<M>(
            comm,
            Signature::reducing(Collective::Scan, 0, input.len(), reducer),
            |steps| {
                halving::in_segments(steps, input.len(), |steps, segment| {
                    steps.with_packed(input.part(segment.clone()), out.part(segment), scan)
                })
            },
        )
    }

    /// The same without this rank's own input. Rank 0's `out` is not looked at.
    pub fn exclusive_scan<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        input: SendBuffer,
        out: RecvBuffer,
        reducer: Reducer,
    ) -> Result<M::Output> {
        let me = comm.rank();
        let size = comm.size();
        self.run::<M>(
            comm,
            Signature::reducing(Collective::ExclusiveScan, 0, input.len(), reducer),
            |steps| {
                halving::in_segments(steps, input.len(), |steps, segment| {
                    let inclusive = steps.scratch(segment.len());
                    let mine = steps.packed(input.part(segment.clone()))?;
                    scan(steps, mine, inclusive)?;
                    if me + 1 < size {
                        steps.send(me + 1, inclusive.span())?;
                    }
                    if me > 0 {
                        steps.recv(me - 1, out.part(segment))
                    } else {
                        Ok(())
                    }
                })
            },
        )
    }
}

fn scan(steps: &mut Steps, mut mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let block = 1 << (me + 1).trailing_zeros();
    for distance in distances(block) {
        steps.recv_combined(me - distance, out, mine)?;
        steps.wait()?;
        mine = out.span();
    }
    if me + block < size {
        steps.send(me + block, mine)?;
        steps.wait()?;
    }
    match me.checked_sub(block) {
        Some(before) => steps.recv_combined(before, out, mine)?,
        None => steps.copy(out, mine)?,
    }
    steps.wait()?;
    distances(block)
        .rev()
        .filter(|distance| me + distance < size)
        .try_for_each(|distance| steps.send(me + distance, out.span()))
}
