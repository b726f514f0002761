//! Barrier: among a few close ranks, one exchange of all with all; otherwise an allreduce of nothing.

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
        self.schedule(comm, signature(), barrier)
    }
}

fn signature() -> Signature {
    Signature::new(Collective::Barrier, 0, Run::new(Element::OPAQUE, 0))
}

#[inline(always)]
fn barrier(steps: &mut Steps) -> Result<()> {
    if !steps.is_close_knit() {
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
