//! Barrier. `Flat` is an exchange of all with all, and `Doubling` an allreduce of nothing.

use std::sync::Arc;

use super::{
    Algorithm, Collective, Mode, Run, Signature, Steps, Teams, algorithm, allreduce, doubling,
    on_areas,
};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Result};

impl Engine<'_> {
    /// Ends when every rank has called it.
    pub fn barrier<M: Mode>(&mut self, comm: &Arc<Communicator>) -> Result<M::Output> {
        self.run::<M>(comm, signature(), barrier)
    }
}

pub fn signature() -> Signature {
    Signature::new(Collective::Barrier, 0, Run::new(Element::OPAQUE, 0))
}

#[inline(always)]
pub fn barrier(steps: &mut Steps) -> Result<()> {
    if let Some(mut meeting) = on_areas(steps, Collective::Barrier, 0)? {
        return meeting.meet();
    }
    if algorithm(steps, Collective::Barrier, 0) == Algorithm::Doubling {
        let teams = match steps.comm.nodes() {
            1 => allreduce::teams_in_node(steps),
            _ => Teams::nodes(steps.comm),
        };
        return doubling::allreduce(steps, &teams, RawSpan::EMPTY, RawSpanMut::EMPTY);
    }
    for peer in steps.others() {
        steps.send(peer, RawSpan::EMPTY)?;
    }
    for peer in steps.others().rev() {
        steps.recv(peer, RawSpanMut::EMPTY)?;
    }
    Ok(())
}
