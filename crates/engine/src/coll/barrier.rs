//! Barrier. Few ranks of one node make a flat exchange of all with all. Others use recursive doubling with no data.

use std::rc::Rc;

use super::{Collective, Run, Signature, Steps, allreduce};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Request, Result};

impl Engine {
    /// Returns when every rank has called it.
    pub fn barrier(&mut self, comm: &Communicator) -> Result<()> {
        self.run(comm, signature(), barrier)
    }

    /// Starts a [`Self::barrier`].
    pub fn ibarrier(&mut self, comm: &Rc<Communicator>) -> Result<Request> {
        self.start_schedule(comm, signature(), barrier)
    }
}

pub fn signature() -> Signature {
    Signature::new(Collective::Barrier, 0, Run::new(Element::OPAQUE, 0))
}

#[inline(always)]
pub fn barrier(steps: &mut Steps) -> Result<()> {
    if !steps.suits_flat() {
        return allreduce::doubling(steps, RawSpan::EMPTY, RawSpanMut::EMPTY);
    }
    for peer in steps.others() {
        steps.send(peer, RawSpan::EMPTY)?;
    }
    for peer in steps.others().rev() {
        steps.recv(peer, RawSpanMut::EMPTY)?;
    }
    Ok(())
}
