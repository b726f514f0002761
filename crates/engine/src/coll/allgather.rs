//! Allgather.
//!
//! - `Flat`: every rank sends to every other.
//! - `Meeting`: each rank copies its part into its shared area, and all the others out of theirs.
//! - `Bruck`: see [`bruck`].
//! - `Ring`: the parts go round a ring (Thakur et al.), which leaves each node only once.

use std::ops::Range;
use std::sync::Arc;

use super::{
    Algorithm, Collective, Mode, Parts, Run, Signature, Steps, Teams, algorithm, bruck, in_node,
};
use crate::tuning::RING_SKEW;
use crate::{Communicator, Element, Engine, RecvBuffer, Result, SendBuffer};

impl Engine<'_> {
    /// Puts each rank's `mine` in its part of every rank's `all`, where it may lie already.
    pub fn allgather<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        element: Element,
        mine: SendBuffer,
        all: RecvBuffer,
        parts: &Parts,
    ) -> Result<M::Output> {
        let (collective, run) = parts.call(Collective::Allgather, Collective::Allgatherv, element);
        self.gather_all::<M>(comm, collective, run, mine, all, parts)
    }

    pub(crate) fn gather_all<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        collective: Collective,
        run: Run,
        mine: SendBuffer,
        all: RecvBuffer,
        parts: &Parts,
    ) -> Result<M::Output> {
        let digest = if matches!(parts, Parts::Varying(_)) {
            parts.digest(comm.size())
        } else {
            0
        };
        self.run::<M>(comm, Signature::new(collective, digest, run), |steps| {
            allgather(steps, mine, all, parts)
        })
    }
}

#[inline(always)]
pub fn allgather(
    steps: &mut Steps,
    mine: SendBuffer,
    all: RecvBuffer,
    parts: &Parts,
) -> Result<()> {
    let (me, size) = steps.place();
    let part = |rank: usize| all.part(parts.of(rank));
    let (collective, bytes) = match parts {
        Parts::Even(bytes) => (Collective::Allgather, *bytes),
        Parts::Varying(ranges) => {
            let mean = ranges.iter().map(Range::len).sum::<usize>() / size;
            match ranges.iter().any(|range| range.len() > RING_SKEW * mean) {
                true => (Collective::Allgatherv, mean),
                false => (Collective::Allgather, mean),
            }
        }
    };
    let chosen = algorithm(steps, collective, bytes)?;
    match (chosen, size) {
        (Algorithm::Flat, 2) => steps.send(1 - me, mine)?,
        (Algorithm::Flat, _) => steps.send_to_others(mine)?,
        _ => {}
    }
    steps.copy(part(me), mine)?;
    match chosen {
        Algorithm::Flat => steps
            .others()
            .rev()
            .try_for_each(|peer| steps.recv(peer, part(peer))),
        Algorithm::Meeting => in_node::gather(steps, &part, true),
        Algorithm::Bruck => bruck::allgather(steps, all, parts),
        _ => ring(steps, &part),
    }
}

fn ring(steps: &mut Steps, part: &dyn Fn(usize) -> RecvBuffer) -> Result<()> {
    let nodes = Teams::nodes(steps.comm);
    let before =
        |distance: usize| nodes.rank((nodes.position + nodes.ranks - distance) % nodes.ranks);
    for turn in 0..nodes.ranks - 1 {
        steps.send(before(nodes.ranks - 1), part(before(turn)))?;
        steps.recv(before(1), part(before(turn + 1)))?;
        steps.wait()?;
    }
    Ok(())
}
