//! Point-to-point calls, and their requests.

use std::rc::Rc;

use rmpi_control::text;
use rmpi_transport::tuning::SHM_EAGER_BYTES;

use crate::envelope::{Envelope, kind};
use crate::matching::Pattern;
use crate::messages::{Origin, Receive};
use crate::tuning::{DIRECT_POLLS, UNHEARD_BYTES, UNMATCHED_OVERHEAD_BYTES};
use crate::waiting::Awaited;
use crate::{Communicator, Destination, Element, Engine, Error, ErrorKind, Result, Span, Status};

/// An operation that the engine owns until [`Engine::wait`] or [`Engine::cancel`] ends it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Request {
    /// One that finished as it was posted.
    Done,
    /// A send.
    Send(usize),
    /// A receive.
    Receive(usize),
    /// A collective.
    Collective(usize),
}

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
        let source = self.source.map_or("any rank".into(), |rank| format!("rank {rank}"));
        write!(f, "{source}, {}", self.tag.map_or("any tag".into(), |tag| format!("tag {tag}")))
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
        data: Span,
        is_sync: bool,
    ) -> Result<()> {
        match self.isend(comm, to, tag, element, data, is_sync)? {
            Request::Done => Ok(()),
            request => self.block_on(request).and_then(|()| self.collect(request)).map(drop),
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
        data: Span,
        is_sync: bool,
    ) -> Result<Request> {
        let Some(&peer) = comm.members().get(to) else {
            return Err(self.no_such_rank(comm, "to", Selector { source: Some(to), tag: Some(tag) }));
        };
        self.post_send(peer as usize, &Envelope::new(comm.context, tag, element, data.len()), data, is_sync)
    }

    #[inline(always)]
    pub(crate) fn post_send(&mut self, peer: usize, envelope: &Envelope, data: Span, is_sync: bool) -> Result<Request> {
        let posted = self.messages.post_send(&mut self.fabric, self.call.name, peer, envelope, data, is_sync);
        let request = posted.map_err(|fault| self.fault(fault))?.map_or(Request::Done, Request::Send);
        // This comes last, when the message is already on its way.
        let unheard_bytes = &mut self.messages.peers[peer].unheard_bytes;
        *unheard_bytes += data.len().min(SHM_EAGER_BYTES) + UNMATCHED_OVERHEAD_BYTES;
        if *unheard_bytes > UNHEARD_BYTES {
            self.listen_for_throttle(peer)?;
        }
        Ok(request)
    }

    /// Receives.
    #[inline(always)]
    pub fn recv(&mut self, comm: &Rc<Communicator>, from: Selector, destination: Destination) -> Result<Status> {
        let pattern = self.pattern(comm, from)?;
        if let (Some(source), Some((tag, bytes))) = (from.source, self.receive_directly(&pattern, &destination)) {
            return Ok(Status { source, tag, bytes });
        }
        self.recv_by_request(comm, from, destination)
    }

    fn recv_by_request(&mut self, comm: &Rc<Communicator>, from: Selector, destination: Destination) -> Result<Status> {
        let request = self.irecv(comm, from, destination)?;
        self.wait(request)
    }

    /// The fast path: takes a short message straight from its sender's queue, with no request. It gives up, having
    /// done nothing, if anything else might have a claim or need attention, or if the message is slow to come.
    #[inline(always)]
    pub(crate) fn receive_directly(&mut self, pattern: &Pattern, destination: &Destination) -> Option<(u32, usize)> {
        let messages = &mut self.messages;
        let is_calm = messages.receives.is_empty() && messages.sends.is_empty() && messages.backlogged.is_empty();
        if !is_calm
            || messages.trace.is_some()
            || !self.running.is_empty()
            || !messages.unmatched.is_empty() && messages.unmatched.find(pattern).is_some()
        {
            return None;
        }
        let (peer, mut got) = (pattern.source? as usize, None);
        for _ in 0..DIRECT_POLLS {
            let polled = self.fabric.poll_from(
                peer,
                #[inline(always)]
                |header, payload| {
                    let message = Envelope(*header);
                    let is_wanted = message.kind() == kind::START
                        && message.context() == pattern.context
                        && pattern.tag.is_none_or(|tag| tag == message.tag());
                    if is_wanted && message.bytes() == payload.len() && destination.holds_whole(&message) {
                        Span::during(payload, |payload| destination.store(0, payload));
                        got = Some((message.tag(), payload.len()));
                    }
                    got.is_some()
                },
            );
            if polled.is_some() || self.fabric.is_crowded() {
                break;
            }
            std::hint::spin_loop();
        }
        got.inspect(|_| messages.peers[peer].unheard_bytes = 0)
    }

    /// Posts a receive.
    #[inline(always)]
    pub fn irecv(&mut self, comm: &Rc<Communicator>, from: Selector, destination: Destination) -> Result<Request> {
        let pattern = self.pattern(comm, from)?;
        self.post_receive(Some(comm.clone()), pattern, destination)
    }

    #[inline(always)]
    pub(crate) fn post_receive(
        &mut self,
        comm: Option<Rc<Communicator>>,
        pattern: Pattern,
        destination: Destination,
    ) -> Result<Request> {
        let id = self.messages.post_receive(Origin { call: self.call.name, comm }, pattern, destination);
        // The go-ahead should be on its way while the program computes.
        self.settle()?;
        Ok(Request::Receive(id))
    }

    /// Sends and receives at once, so that two ranks can do it to each other.
    #[inline]
    pub fn sendrecv(
        &mut self,
        comm: &Rc<Communicator>,
        (to, tag, element, data): (usize, u32, Element, Span),
        from: Selector,
        destination: Destination,
    ) -> Result<Status> {
        self.pattern(comm, from)?;
        let send = self.isend(comm, to, tag, element, data, false)?;
        let received = self.recv(comm, from, destination);
        self.check_alive().and_then(|()| self.wait(send)).and(received)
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
        let message = &self.messages.stored[entry.id].opening;
        Some(Status {
            source: comm.rank_of(message.peer as u32),
            tag: message.envelope.tag(),
            bytes: message.envelope.bytes(),
        })
    }

    /// Whether [`Self::wait`] would return at once.
    #[inline(always)]
    pub fn is_done(&self, request: Request) -> bool {
        match request {
            Request::Done => true,
            Request::Send(id) => self.messages.sends[id].is_done(),
            Request::Receive(id) => self.messages.is_received(id),
            Request::Collective(id) => self.schedules[id].is_done(),
        }
    }

    /// Waits for a request and ends it. Only a receive has a status that means anything.
    #[inline(always)]
    pub fn wait(&mut self, request: Request) -> Result<Status> {
        if !self.is_done(request) {
            self.block_on(request)?;
        }
        self.collect(request)
    }

    fn block_on(&mut self, request: Request) -> Result<()> {
        self.block_until(Awaited::Requests(&[request]), |engine| engine.is_done(request))
    }

    /// Waits until one of `requests` is done, and gives its index. There must be at least one.
    pub fn wait_any(&mut self, requests: &[Request]) -> Result<usize> {
        let mut found = None;
        self.block_until(Awaited::Requests(requests), |engine| {
            found = requests.iter().position(|&request| engine.is_done(request));
            found.is_some()
        })?;
        Ok(found.unwrap_or_default())
    }

    /// Ends a receive that has no message yet, and says whether it was one.
    pub fn cancel(&mut self, request: Request) -> bool {
        let Request::Receive(id) = request else { return false };
        let Receive { pattern, age, message: None, .. } = self.messages.receives[id] else { return false };
        self.messages.posted.withdraw(pattern, age);
        self.messages.receives.remove(id);
        true
    }

    /// Ends a request that is done.
    #[inline(always)]
    pub(crate) fn collect(&mut self, request: Request) -> Result<Status> {
        match request {
            Request::Done => {}
            Request::Send(id) => drop(self.messages.sends.remove(id)),
            Request::Collective(id) => drop(self.schedules.remove(id)),
            Request::Receive(id) => {
                let result = outcome(&self.messages.receives[id]);
                self.messages.receives.remove(id);
                return result;
            }
        }
        Ok(Status::default())
    }

    #[inline(always)]
    fn pattern(&self, comm: &Communicator, from: Selector) -> Result<Pattern> {
        let world_rank =
            |rank: usize| comm.members().get(rank).copied().ok_or_else(|| self.no_such_rank(comm, "from", from));
        Ok(Pattern { context: comm.context, source: from.source.map(world_rank).transpose()?, tag: from.tag })
    }

    #[cold]
    fn no_such_rank(&self, comm: &Communicator, direction: &str, peer: Selector) -> Error {
        let size = text::counted(comm.size(), "rank");
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{} {direction} {peer}: the communicator has only {size}", self.call.name),
        )
    }
}

#[inline(always)]
fn outcome(receive: &Receive) -> Result<Status> {
    let (Some(comm), Some(message)) = (&receive.origin.comm, &receive.message) else { return Ok(Status::default()) };
    let status = Status {
        source: comm.rank_of(message.peer as u32),
        tag: message.envelope.tag(),
        bytes: message.envelope.bytes(),
    };
    if receive.destination.holds_whole(&message.envelope) {
        return Ok(status);
    }
    Err(misfit(receive, &message.envelope, status))
}

#[cold]
fn misfit(receive: &Receive, message: &Envelope, status: Status) -> Error {
    let Destination { buffer, expected, element_bytes, .. } = receive.destination;
    let (theirs, mine) = (message.element(), expected.element());
    let (kind, words) = if !theirs.fits(mine) {
        (ErrorKind::TypeMismatch, format!("{} came, but {} was expected", theirs.amount(status.bytes), mine.name()))
    } else if !receive.destination.suits(message) {
        (
            ErrorKind::TypeMismatch,
            format!("{} bytes came, which is no whole number of {element_bytes}-byte elements", status.bytes),
        )
    } else {
        (
            ErrorKind::Truncated,
            format!("{} came, but the buffer holds only {}", mine.amount(status.bytes), mine.amount(buffer.len())),
        )
    };
    let from = Selector { source: Some(status.source), tag: Some(status.tag) };
    Error::new(kind, format!("{} from {from}: {words}", receive.origin.call))
        .with_status(Status { bytes: status.bytes.min(buffer.len()), ..status })
}
