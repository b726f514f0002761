//! Allgather. Few ranks of one node send to each other, and read one copy. Among more, short parts use the doubling of
//! Bruck et al., and long ones go round a ring (Thakur et al.), which leaves each node only once.

use super::{Collective, Parts, Run, Signature, Steps, distances, sharing};
use crate::tuning::SMALL_BYTES;
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Result};

impl Engine {
    /// Puts each rank's `mine` in its part of every rank's `all`, where it may lie already.
    pub fn allgather(
        &mut self,
        comm: &Communicator,
        element: Element,
        mine: RawSpan,
        all: RawSpanMut,
        parts: &Parts,
    ) -> Result<()> {
        all.part(parts.of(comm.rank())).copy_from(mine);
        let (collective, run) = parts.call(Collective::Allgather, Collective::Allgatherv, element);
        self.gather_all(comm, collective, run, all, parts)
    }

    pub(crate) fn gather_all(
        &mut self,
        comm: &Communicator,
        collective: Collective,
        run: Run,
        all: RawSpanMut,
        parts: &Parts,
    ) -> Result<()> {
        let digest = if matches!(parts, Parts::Varying(_)) {
            parts.digest(comm.size())
        } else {
            0
        };
        self.run(comm, Signature::new(collective, digest, run), |steps| {
            let (me, size) = steps.place();
            let part = |rank: usize| all.part(parts.of(rank % size));
            let total: usize = (0..size).map(|rank| part(rank).len()).sum();
            let is_short = total <= size * SMALL_BYTES / 4;
            if size <= 2 || is_short && steps.suits_flat() {
                steps.multicast(steps.others(), part(me).span())?;
                return steps
                    .others()
                    .rev()
                    .try_for_each(|peer| steps.recv(peer, part(peer)));
            } else if is_short {
                return bruck(steps, total, &part);
            } else if steps.suits_flat() {
                return sharing::share(steps, steps.others(), &part);
            }
            for turn in 0..size - 1 {
                steps.send((me + 1) % size, part(me + size - turn).span())?;
                steps.recv((me + size - 1) % size, part(me + size - turn - 1))?;
                steps.wait()?;
            }
            Ok(())
        })
    }
}

/// Each rank collects the parts from its own onwards, twice as many in each step.
fn bruck(steps: &mut Steps, total: usize, part: &dyn Fn(usize) -> RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let collected = steps.scratch(total);
    let order = Parts::packed((me..me + size).map(|rank| part(rank).len()));
    let stretch = |first: usize, count: usize| {
        collected.part(order.of(first).start..order.of(first + count - 1).end)
    };
    steps.copy(collected, part(me).span())?;
    for distance in distances(size) {
        let count = distance.min(size - distance);
        steps.send((me + size - distance) % size, stretch(0, count).span())?;
        steps.recv((me + distance) % size, stretch(distance, count))?;
        steps.wait()?;
    }
    (1..size).try_for_each(|index| steps.copy(part(me + index), stretch(index, 1).span()))
}
