//! An alltoall in which no rank knows who will send to it: the non-blocking consensus of Hoefler, Siebert and Lumsdaine
//! ("Scalable communication protocols for dynamic sparse data exchange", 2010).
//!
//! A rank enters a barrier once all its sends have been matched, and receives until that barrier is over.

use std::sync::Arc;

use super::{Collective, NonBlocking, Run, Signature};
use crate::awaited::{Awaited, Event};
use crate::matching::Pattern;
use crate::p2p::{Destination, Origin, Outgoing, SendMode};
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, Request, Result};

impl Engine<'_> {
    /// Sends each of `parts` to its rank. `room` gives memory for each part that comes, from its source and its bytes.
    pub fn sparse_alltoall(
        &mut self,
        comm: &Arc<Communicator>,
        element: Element,
        parts: &[(usize, RawSpan)],
        room: &mut dyn FnMut(usize, usize) -> RawSpanMut,
    ) -> Result<()> {
        if let Some(&(rank, _)) = parts.iter().find(|(rank, _)| *rank >= comm.size()) {
            return Err(self.no_such_rank(comm, "to", rank, None));
        }
        let name = self.call.name;
        let call = Signature::new(Collective::SparseAlltoall, 0, Run::new(element, 0)).begin(comm);
        let begun = self.core.p2p.begin_collective(&call);
        begun.map_err(|error| self.give_up(error))?;
        let mut sends = Vec::new();
        for &(rank, data) in parts {
            let message = Outgoing {
                peer: comm.members()[rank] as usize,
                envelope: call.with_bytes(data.len()),
                data: data.into(),
                mode: SendMode::Synchronous,
                is_overlapped: false,
            };
            let posted = self.core.post_send(name, message);
            sends.push(posted.map_err(|error| self.give_up(error))?);
        }
        let from_any = Pattern {
            source: None,
            ..call.pattern(0)
        };
        let mut receive_until_done = |engine: &mut Self, request: Request| loop {
            let awaited = Awaited {
                requests: &[request][..],
                event: Some(Event::Message(from_any)),
            };
            engine.block(awaited, None)?;
            let Some(found) = engine.core.p2p.probe(&from_any) else {
                return engine.wait(request);
            };
            let buffer = room(comm.rank_of(found.peer as u32), found.envelope.bytes());
            let destination = Destination::of_step(buffer, &call, None);
            let posted = engine.core.post_receive(
                name,
                Origin::Named(0),
                call.pattern(found.peer),
                destination,
            );
            let receive = posted.map_err(|error| engine.give_up(error))?;
            engine.wait(receive)?;
        };
        for send in sends {
            receive_until_done(self, send)?;
        }
        let barrier = self.barrier::<NonBlocking>(comm)?;
        receive_until_done(self, barrier).map(drop)
    }
}
