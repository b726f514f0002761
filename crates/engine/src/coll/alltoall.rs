//! Alltoall. Short, even parts use the algorithm of Bruck et al., in logarithmic steps. Others use a pairwise exchange
//! (Thakur et al.), with a few peers at a time.

use super::{Collective, Parts, Signature, Steps, distances};
use crate::tuning::EXCHANGE_PEERS;
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Result};

impl Engine {
    /// Sends each rank its part of `input`, and puts what each sends in its part of `out`, which is other memory.
    pub fn alltoall(
        &mut self,
        comm: &Communicator,
        element: Element,
        (input, sent): (RawSpan, &Parts),
        (out, received): (RawSpanMut, &Parts),
    ) -> Result<()> {
        let (collective, run) = sent.call(Collective::Alltoall, Collective::Alltoallv, element);
        self.run(comm, Signature::new(collective, 0, run), |steps| {
            let (me, size) = steps.place();
            if steps.should_forward(sent) {
                return bruck(steps, run.bytes, input, out);
            }
            let wrapped = |rank: usize| if rank < size { rank } else { rank - size };
            for first in (1..size.max(2)).step_by(EXCHANGE_PEERS) {
                let batch = first..size.min(first + EXCHANGE_PEERS);
                for to in batch.clone().map(|distance| wrapped(me + distance)) {
                    steps.send(to, input.part(sent.of(to)))?;
                }
                if first == 1 {
                    steps.copy(out.part(received.of(me)), input.part(sent.of(me)))?;
                }
                for from in batch.map(|distance| wrapped(me + size - distance)) {
                    steps.recv(from, out.part(received.of(from)))?;
                }
                steps.wait()?;
            }
            Ok(())
        })
    }
}

/// A part that must travel d ranks onwards takes one hop for each bit of d.
fn bruck(steps: &mut Steps, bytes: usize, input: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let [parts, outgoing, incoming] =
        [size, size / 2, size / 2].map(|count| steps.scratch(count * bytes));
    let part = |buffer: RawSpanMut, index: usize| buffer.part(index * bytes..(index + 1) * bytes);
    steps.copy_rotated(parts, input.first(size * bytes), me * bytes)?;
    for distance in distances(size) {
        let hopping = (0..size).filter(|index| index & distance != 0).enumerate();
        let length = hopping.clone().count() * bytes;
        hopping.clone().try_for_each(|(slot, index)| {
            steps.copy(part(outgoing, slot), part(parts, index).span())
        })?;
        steps.send((me + distance) % size, outgoing.span().first(length))?;
        steps.recv((me + size - distance) % size, incoming.part(0..length))?;
        steps.wait()?;
        hopping.clone().try_for_each(|(slot, index)| {
            steps.copy(part(parts, index), part(incoming, slot).span())
        })?;
    }
    (0..size).try_for_each(|index| {
        steps.copy(
            part(out, (me + size - index) % size),
            part(parts, index).span(),
        )
    })
}
