//! Barrier. `Flat` is an exchange of all with all, and the others are an allreduce of nothing.

use std::sync::Arc;

use super::{
    Algorithm, Blocking, Collective, Mode, Run, Signature, Steps, Teams, algorithm, doubling,
    in_node,
};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, RecvBuffer, Result};

impl Engine<'_> {
    /// Ends when every rank has called it.
    pub fn barrier<M: Mode>(&mut self, comm: &Arc<Communicator>) -> Result<M::Output> {
        self.run::<M>(comm, signature(), barrier)
    }

    /// A barrier as a part of the engine's own `call`.
    pub(crate) fn barrier_as(&mut self, comm: &Arc<Communicator>, call: Collective) -> Result<()> {
        self.run::<Blocking>(
            comm,
            Signature::new(call, 0, Run::new(Element::OPAQUE, 0)),
            barrier,
        )
    }
}

pub fn signature() -> Signature {
    Signature::new(Collective::Barrier, 0, Run::new(Element::OPAQUE, 0))
}

#[inline(always)]
pub fn barrier(steps: &mut Steps) -> Result<()> {
    match algorithm(steps, Collective::Barrier, 0)? {
        Algorithm::Flat => {}
        Algorithm::Meeting => {
            return in_node::reduce(steps, RawSpan::EMPTY.into(), Some(0..0), RecvBuffer::EMPTY);
        }
        _ => {
            let (teams, _) = Teams::around(steps.comm, 0);
            return doubling::allreduce(steps, &teams, RawSpan::EMPTY, RawSpanMut::EMPTY);
        }
    }
    for peer in steps.others() {
        steps.send(peer, RawSpan::EMPTY)?;
    }
    for peer in steps.others().rev() {
        steps.recv(peer, RawSpanMut::EMPTY)?;
    }
    Ok(())
}
