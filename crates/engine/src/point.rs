//! Point-to-point calls.

use std::rc::Rc;

use rmpi_control::text;
use rmpi_transport::tuning::ALWAYS_EAGER_BYTES;

use crate::envelope::Envelope;
use crate::matching::Pattern;
use crate::messages::{Meanwhile, Origin, Outgoing};
use crate::tuning::{UNHEARD_BYTES, UNMATCHED_OVERHEAD_BYTES};
use crate::waiting::Awaited;
use crate::{
    Communicator, Destination, Element, Engine, Error, ErrorKind, RawSpan, Request, Result, Status,
};

/// Which messages a receive or a probe is for. `None` is a wildcard.
#[derive(Clone, Copy)]
pub struct Selector {
    /// A rank of the communicator.
    pub source: Option<usize>,
    /// A tag.
    pub tag: Option<u32>,
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let source = self
            .source
            .map_or("any rank".into(), |rank| format!("rank {rank}"));
        write!(
            f,
            "{source}, {}",
            self.tag
                .map_or("any tag".into(), |tag| format!("tag {tag}"))
        )
    }
}

impl Engine {
    /// Sends, and returns when `data` is free again. A synchronous send also waits for its receive.
    #[inline(always)]
    pub fn send(
        &mut self,
        comm: &Communicator,
        to: usize,
        tag: u32,
        element: Element,
        data: RawSpan,
        is_sync: bool,
    ) -> Result<()> {
        match self.start_send(comm, (to, tag, element, data), is_sync, Meanwhile::Waits)? {
            Request::Done => Ok(()),
            request => self.wait_slowly(request).map(drop),
        }
    }

    /// Starts a send.
    #[inline(always)]
    pub fn isend(
        &mut self,
        comm: &Communicator,
        to: usize,
        tag: u32,
        element: Element,
        data: RawSpan,
        is_sync: bool,
    ) -> Result<Request> {
        self.start_send(comm, (to, tag, element, data), is_sync, Meanwhile::Computes)
    }

    #[inline(always)]
    fn start_send(
        &mut self,
        comm: &Communicator,
        (to, tag, element, data): (usize, u32, Element, RawSpan),
        is_sync: bool,
        meanwhile: Meanwhile,
    ) -> Result<Request> {
        let Some(&peer) = comm.members().get(to) else {
            return Err(self.no_such_rank(comm, "to", to, Some(tag)));
        };
        self.post_send(
            peer as usize,
            &Envelope::new(comm.context, tag, element, data.len()),
            data,
            is_sync,
            meanwhile,
        )
    }

    #[inline(always)]
    pub(crate) fn post_send(
        &mut self,
        peer: usize,
        envelope: &Envelope,
        data: RawSpan,
        is_sync: bool,
        meanwhile: Meanwhile,
    ) -> Result<Request> {
        let mut pushed = None;
        if data.len() <= ALWAYS_EAGER_BYTES && !is_sync && self.messages.is_way_clear(peer) {
            pushed = self
                .fabric
                .try_send(peer, &envelope.0, data)
                .map_err(|fault| self.fault(fault))?;
            if pushed == Some(data.len()) {
                return self.count_unheard(peer, data.len()).map(|()| Request::Done);
            }
        }
        self.queue_send(
            Outgoing {
                call: self.call.name,
                peer,
                envelope: *envelope,
                data,
                is_sync,
                meanwhile,
            },
            pushed,
        )
    }

    #[inline(never)]
    fn queue_send(&mut self, outgoing: Outgoing, mut pushed: Option<usize>) -> Result<Request> {
        if let Some(id) = self
            .messages
            .send_directly(&mut self.fabric, &outgoing)
            .map_err(|fault| self.fault(fault))?
        {
            return Ok(Request::Send(id));
        }
        let Outgoing {
            peer,
            envelope,
            data,
            is_sync,
            meanwhile,
            ..
        } = outgoing;
        let eager_bytes = self.fabric.eager_bytes(peer, data);
        // The receiver can start on the first piece while the rest is being queued.
        if data.len() > ALWAYS_EAGER_BYTES
            && eager_bytes == data.len()
            && !is_sync
            && self.messages.is_way_clear(peer)
        {
            let piece = data.first(meanwhile.piece_bytes(&self.fabric, peer, data));
            pushed = self
                .fabric
                .try_send(peer, &envelope.0, piece)
                .map_err(|fault| self.fault(fault))?;
        }
        let id = self
            .messages
            .queue_send(&mut self.fabric, outgoing, pushed)
            .map_err(|fault| self.fault(fault))?;
        self.count_unheard(peer, eager_bytes)
            .map(|()| id.map_or(Request::Done, Request::Send))
    }

    #[inline(always)]
    fn count_unheard(&mut self, peer: usize, bytes: usize) -> Result<()> {
        let unheard_bytes = &mut self.messages.peers[peer].unheard_bytes;
        *unheard_bytes += bytes + UNMATCHED_OVERHEAD_BYTES;
        if *unheard_bytes > UNHEARD_BYTES {
            self.listen_for_throttle(peer)
        } else {
            Ok(())
        }
    }

    /// Receives.
    #[inline(always)]
    pub fn recv(
        &mut self,
        comm: &Rc<Communicator>,
        from: Selector,
        destination: Destination,
    ) -> Result<Status> {
        let (pattern, destination) = (self.pattern(comm, from)?, destination.within(comm.context));
        if let (Some(source), Some((tag, bytes))) =
            (from.source, self.receive_directly(pattern, &destination))
        {
            return Ok(Status { source, tag, bytes });
        }
        self.recv_slowly(comm, from, pattern, destination)
    }

    #[inline(never)]
    fn recv_slowly(
        &mut self,
        comm: &Rc<Communicator>,
        from: Selector,
        pattern: Pattern,
        destination: Destination,
    ) -> Result<Status> {
        if let (Some(source), Some((tag, bytes))) = (
            from.source,
            self.receive_after_yielding(pattern, &destination),
        ) {
            return Ok(Status { source, tag, bytes });
        }
        let request =
            self.post_awaited_receive(Origin::new(comm, from.source), pattern, destination)?;
        self.wait(request)
    }

    /// Posts a receive.
    #[inline(always)]
    pub fn irecv(
        &mut self,
        comm: &Rc<Communicator>,
        from: Selector,
        destination: Destination,
    ) -> Result<Request> {
        let pattern = self.pattern(comm, from)?;
        self.post_receive(
            Origin::new(comm, from.source),
            pattern,
            destination.within(comm.context),
        )
    }

    #[inline(always)]
    pub(crate) fn post_receive(
        &mut self,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
    ) -> Result<Request> {
        let id = self
            .messages
            .post_receive(self.call.name, origin, pattern, destination);
        // The go-ahead should be on its way while the program computes.
        self.settle()?;
        Ok(Request::Receive(id))
    }

    /// Sends and receives at once, so that two ranks can do it to each other.
    #[inline]
    pub fn sendrecv(
        &mut self,
        comm: &Rc<Communicator>,
        (to, tag, element, data): (usize, u32, Element, RawSpan),
        from: Selector,
        destination: Destination,
    ) -> Result<Status> {
        self.pattern(comm, from)?;
        let send = self.start_send(comm, (to, tag, element, data), false, Meanwhile::Exchanges)?;
        let received = self.recv(comm, from, destination);
        self.check_alive()
            .and_then(|()| self.wait(send))
            .and(received)
    }

    /// Waits for a message, and leaves it to be received.
    pub fn probe(&mut self, comm: &Communicator, from: Selector) -> Result<Status> {
        let (pattern, mut status) = (self.pattern(comm, from)?, None);
        self.block_until(Awaited::Message(pattern), |engine| {
            status = engine.peek(comm, &pattern);
            status.is_some()
        })?;
        Ok(status.unwrap_or_default())
    }

    /// The message that a receive would get, if it has come.
    pub fn try_probe(&mut self, comm: &Communicator, from: Selector) -> Result<Option<Status>> {
        let pattern = self.pattern(comm, from)?;
        self.poll_until(|engine| engine.peek(comm, &pattern).is_some())?;
        Ok(self.peek(comm, &pattern))
    }

    fn peek(&mut self, comm: &Communicator, pattern: &Pattern) -> Option<Status> {
        let entry = self.messages.unmatched.find(pattern)?;
        let opening = &self.messages.stored[entry.id].opening;
        Some(opening.status(comm.rank_of(opening.peer as u32)))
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
            context: comm.context,
            source,
            tag: from.tag,
        })
    }

    #[cold]
    fn no_such_rank(
        &self,
        comm: &Communicator,
        direction: &str,
        rank: usize,
        tag: Option<u32>,
    ) -> Error {
        let (peer, size) = (
            Selector {
                source: Some(rank),
                tag,
            },
            text::counted(comm.size(), "rank"),
        );
        Error::new(
            ErrorKind::InvalidArgument,
            format!(
                "{} {direction} {peer}: the communicator has only {size}",
                self.call.name
            ),
        )
    }
}
