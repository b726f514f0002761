//! The point-to-point calls of the faces: they check the ranks, post to the core, and perhaps wait.

use std::sync::Arc;

use rmpi_control::text;
use rmpi_transport::RawSpanMut;

use crate::awaited::{Event, Wait};
use crate::comm::Communicator;
use crate::element::Element;
use crate::engine::Engine;
use crate::envelope::Envelope;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::SendBuffer;
use crate::matching::Pattern;
use crate::p2p::{Destination, LentVec, Origin, Outgoing, SendMode};
use crate::request::Request;
use crate::status::{Selector, Status};

/// A message to send.
#[derive(Clone, Copy)]
pub struct Message {
    /// A rank of the communicator.
    pub to: usize,
    /// Its tag.
    pub tag: u32,
    /// What its receiver may check.
    pub element: Element,
    /// Its bytes.
    pub data: SendBuffer,
}

/// A message that a matched probe has found, and that only [`Engine::irecv_probed`] can receive.
#[derive(Clone, Copy)]
pub struct Probed {
    pattern: Pattern,
    status: Status,
}

impl Engine<'_> {
    /// Sends, and returns when the data is free again.
    #[inline(always)]
    pub fn send(&mut self, comm: &Communicator, message: Message, mode: SendMode) -> Result<()> {
        match self.post_send(comm, message, mode, false)? {
            Request::Done => Ok(()),
            request => self.wait_out_of_line(request).map(drop),
        }
    }

    /// Starts a send.
    #[inline(always)]
    pub fn isend(
        &mut self,
        comm: &Communicator,
        message: Message,
        mode: SendMode,
    ) -> Result<Request> {
        self.post_send(comm, message, mode, true)
    }

    #[inline(always)]
    fn post_send(
        &mut self,
        comm: &Communicator,
        message: Message,
        mode: SendMode,
        is_overlapped: bool,
    ) -> Result<Request> {
        let Message {
            to,
            tag,
            element,
            data,
        } = message;
        let Some(&peer) = comm.members().get(to) else {
            return Err(self.no_such_rank(comm, "to", to, Some(tag)));
        };
        let envelope = Envelope::new(comm.context(), tag, element, data.len());
        let outgoing = Outgoing {
            peer: peer as usize,
            envelope,
            data,
            mode,
            is_overlapped,
        };
        self.state
            .core
            .post_send(self.call.name, outgoing)
            .map_err(|error| self.give_up(error))
    }

    /// Receives.
    #[inline(always)]
    pub fn recv(
        &mut self,
        comm: &Arc<Communicator>,
        from: Selector,
        destination: Destination,
    ) -> Result<Status> {
        let pattern = self.pattern(comm, from)?;
        if let Some(status) = self.receive_at_once(pattern, &destination.within(comm.context())) {
            let source = from
                .source
                .unwrap_or_else(|| comm.rank_of(status.source as u32));
            return Ok(Status { source, ..status });
        }
        self.post_and_wait(comm, from, destination)
    }

    #[inline(never)]
    fn post_and_wait(
        &mut self,
        comm: &Arc<Communicator>,
        from: Selector,
        destination: Destination,
    ) -> Result<Status> {
        let request = self.irecv(comm, from, destination)?;
        self.wait(request)
    }

    /// Posts a receive.
    #[inline(always)]
    pub fn irecv(
        &mut self,
        comm: &Arc<Communicator>,
        from: Selector,
        destination: Destination,
    ) -> Result<Request> {
        let pattern = self.pattern(comm, from)?;
        let origin = Origin::new(comm, from.source);
        let posted = self.state.core.post_receive(
            self.call.name,
            origin,
            pattern,
            destination.within(comm.context()),
        );
        posted.map_err(|error| self.give_up(error))
    }

    /// Posts a receive of a message that `vector` is made long enough for.
    pub fn irecv_vec(
        &mut self,
        comm: &Arc<Communicator>,
        from: Selector,
        element: Element,
        vector: LentVec,
    ) -> Result<Request> {
        let pattern = self.pattern(comm, from)?;
        let origin = Origin::new(comm, from.source);
        let destination = Destination::new(RawSpanMut::EMPTY, element, vector.element_bytes)
            .within(comm.context());
        let posted = self.state.core.post_receive_into(
            self.call.name,
            origin,
            pattern,
            destination,
            Some(vector),
        );
        posted.map_err(|error| self.give_up(error))
    }

    /// Fails unless `from` names a rank of `comm`, or none.
    pub fn check_source(&self, comm: &Communicator, from: Selector) -> Result<()> {
        self.pattern(comm, from).map(drop)
    }

    /// Sends and receives at once, so that two ranks can do it to each other.
    #[inline(always)]
    pub fn sendrecv(
        &mut self,
        comm: &Arc<Communicator>,
        message: Message,
        from: Selector,
        destination: Destination,
    ) -> Result<Status> {
        // A wrong source must be found before anything is sent.
        self.check_source(comm, from)?;
        let send = self.post_send(comm, message, SendMode::Standard, false)?;
        let received = self.recv(comm, from, destination);
        // Even after a receive that failed, the send must be over before its data goes back to the program.
        self.check_alive()?;
        self.wait(send)?;
        received
    }

    /// Waits for a message, and leaves it to be received.
    pub fn probe(&mut self, comm: &Communicator, from: Selector) -> Result<Status> {
        let pattern = self.pattern(comm, from)?;
        self.block(Wait::event(Event::Message(pattern)), None)?;
        Ok(self.find_unexpected(comm, &pattern).unwrap_or_default())
    }

    /// The message that a receive would get, if it has come.
    pub fn try_probe(&mut self, comm: &Communicator, from: Selector) -> Result<Option<Status>> {
        let pattern = self.pattern(comm, from)?;
        if !self.poll_until(|engine| engine.find_unexpected(comm, &pattern).is_some())? {
            self.polled_in_vain(Wait::event(Event::Message(pattern)))?;
        }
        Ok(self.find_unexpected(comm, &pattern))
    }

    /// Sets aside the message that a probe has just found, with no progress since.
    pub fn set_aside(&mut self, comm: &Communicator, status: Status) -> Probed {
        let pattern = self.core.p2p.set_aside(&Pattern {
            context: comm.context(),
            source: Some(comm.members()[status.source]),
            tag: Some(status.tag),
        });
        let pattern = pattern.expect("the probe has found it");
        Probed { pattern, status }
    }

    /// Posts the receive of a message that was set aside.
    pub fn irecv_probed(&mut self, probed: Probed, destination: Destination) -> Result<Request> {
        let origin = Origin::Named(probed.status.source);
        let posted =
            self.state
                .core
                .post_receive(self.call.name, origin, probed.pattern, destination);
        if let Ok(Request::Receive(id)) = posted {
            self.core.p2p.restore_tag(id, probed.status.tag);
        }
        posted.map_err(|error| self.give_up(error))
    }

    fn find_unexpected(&mut self, comm: &Communicator, pattern: &Pattern) -> Option<Status> {
        let found = self.core.p2p.probe(pattern)?;
        Some(Status {
            source: comm.rank_of(found.peer as u32),
            tag: found.envelope.tag(),
            bytes: found.envelope.bytes(),
        })
    }

    #[inline(always)]
    fn pattern(&self, comm: &Communicator, from: Selector) -> Result<Pattern> {
        let source = match from.source {
            Some(rank) if rank >= comm.size() => {
                return Err(self.no_such_rank(comm, "from", rank, from.tag));
            }
            Some(rank) => Some(comm.members()[rank]),
            None => None,
        };
        Ok(Pattern {
            context: comm.context(),
            source,
            tag: from.tag,
        })
    }

    #[cold]
    pub(crate) fn no_such_rank(
        &self,
        comm: &Communicator,
        direction: &str,
        rank: usize,
        tag: Option<u32>,
    ) -> Error {
        let peer = Selector {
            source: Some(rank),
            tag,
        };
        let size = text::counted(comm.size(), "rank");
        Error::new(
            ErrorKind::InvalidArgument,
            format!(
                "{} {direction} {peer}: the communicator has only {size}",
                self.call.name
            ),
        )
    }
}
