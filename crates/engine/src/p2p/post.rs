//! The start and the end of a send and of a receive.

use rmpi_transport::{Fault, Router, Span};

use super::P2p;
use super::arrival::{Arrival, Kind};
use super::destination::{Destination, LentVec};
use super::request::{Inflow, Origin, Outgoing, Receive, Send};

use super::state::{RecvState, SendState, State};
use crate::element::Element;
use crate::error::Error;
use crate::matching::Pattern;
use crate::packet::Packet;
use crate::request::Request;
use crate::status::Status;

impl P2p {
    /// Starts a send that the fast path has not finished. That has opened it with `sent` bytes, if it has opened it.
    #[inline(never)]
    pub(super) fn queue_send(
        &mut self,
        router: &mut Router,
        call: &'static str,
        message: Outgoing,
        sent: Option<usize>,
    ) -> Result<Request, Fault> {
        if let Some(trace) = &mut self.trace {
            trace.sent(message.peer, message.data.len());
        }
        let mut send = Send {
            call,
            message,
            state: SendState::Queued,
            owner: None,
            offset: 0,
            source: None,
            unanswered: 0,
            holds: 1,
            is_cancelled: false,
        };
        if let Some(bytes) = sent {
            send.state.go(SendState::Finishing);
            send.offset = bytes;
        }
        let id = self.sends.insert(send);
        self.start_send(router, id)?;
        if self.is_sent(id) {
            self.end_send(id);
            return Ok(Request::Done);
        }
        Ok(Request::Send(id))
    }

    /// Posts a receive. If it has matched at once, the caller should flush, since it may have an answer to send.
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        call: &'static str,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
        vector: Option<LentVec>,
    ) -> (usize, bool) {
        let id = self.add_receive(call, origin, pattern, destination, vector);
        let has_matched = !self.unexpected.is_empty() && self.match_unexpected(id);
        if !has_matched {
            self.posted.push(pattern, id);
        }
        (id, has_matched)
    }

    /// The record of a receive that is in no queue yet.
    #[inline(always)]
    pub(super) fn add_receive(
        &mut self,
        call: &'static str,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
        vector: Option<LentVec>,
    ) -> usize {
        self.receives.insert(Receive {
            call,
            origin,
            pattern,
            destination,
            vector,
            state: RecvState::Posted,
            ticket: self.posted.next_ticket(),
            owner: None,
            status: Status::default(),
            element: Element::OPAQUE,
            number: 0,
            inflow: None,
        })
    }

    /// Gives a receive its message, of which `data` has arrived so far.
    #[inline]
    pub(super) fn on_match(&mut self, id: usize, arrival: &Arrival, data: Span) {
        self.accept(id, arrival);
        match arrival.kind {
            Kind::Eager { send } => self.on_eager_matched(id, send, data),
            Kind::Rts { send, source } => self.on_rts_matched(id, send, source),
            Kind::Relayed(relay) => self.on_relay_matched(id, relay),
        }
    }

    /// Notes in a receive which message it has, and how much of that it wants.
    #[inline]
    fn accept(&mut self, id: usize, arrival: &Arrival) {
        let Arrival {
            peer,
            envelope,
            ordinal,
            number,
            ..
        } = *arrival;
        let receive = &mut self.receives[id];
        if let Some(vector) = receive.vector {
            receive.destination.allocate(vector, &envelope);
        }
        let destination = receive.destination;
        receive.status = Status {
            source: peer,
            tag: envelope.tag(),
            bytes: envelope.bytes(),
        };
        receive.element = envelope.element();
        receive.number = number;
        receive.state.go(RecvState::Matched);
        receive.inflow = Some(Inflow {
            wanted: destination.wanted(&envelope),
            ..Inflow::default()
        });
        if envelope.is_collective() && !destination.suits(&envelope) {
            self.fail(
                self.mismatches
                    .error(peer, &envelope, Some(destination.expected)),
            );
        }
        if let Some(trace) = self.trace.as_mut().filter(|_| ordinal > 0) {
            trace.matched(peer, ordinal.into());
        }
    }

    /// Stores the part of a fragment that a receive wants, and counts all of it as arrived.
    #[inline]
    pub(super) fn store(&mut self, id: usize, offset: usize, fragment: Span) {
        self.copy_in(id, offset, fragment);
        self.on_arrived(id, fragment.len());
    }

    /// Counts `bytes` of a receive's message as arrived.
    #[inline]
    pub(super) fn on_arrived(&mut self, id: usize, bytes: usize) {
        self.inflow(id).missing -= bytes;
        self.finish_receive(id);
    }

    #[inline]
    pub(super) fn copy_in(&mut self, id: usize, offset: usize, fragment: Span) {
        let Receive {
            destination,
            inflow: Some(inflow),
            ..
        } = &mut self.receives[id]
        else {
            unreachable!("only a matched receive gets data");
        };
        if offset < inflow.wanted {
            let fragment = fragment.first(inflow.wanted - offset);
            match destination
                .in_place()
                .filter(|_| inflow.wanted >= self.non_temporal_bytes)
            {
                Some(buffer) => buffer
                    .part(offset..inflow.wanted)
                    .copy_non_temporal(fragment),
                None => destination.store(offset, fragment),
            }
        }
    }

    /// The progress of a receive that has matched.
    #[inline]
    pub(super) fn inflow(&mut self, id: usize) -> &mut Inflow {
        self.receives[id]
            .inflow
            .as_mut()
            .expect("the receive has matched")
    }

    /// Ends one of a send's holds.
    #[inline]
    pub(super) fn release_send(&mut self, id: usize) {
        self.sends[id].holds -= 1;
        self.finish_send(id);
    }

    /// Ends one of a receive's holds.
    pub(super) fn release_receive(&mut self, id: usize) {
        self.inflow(id).holds -= 1;
        self.finish_receive(id);
    }

    /// Makes a send done, if nothing of it is left.
    #[inline]
    pub(super) fn finish_send(&mut self, id: usize) {
        let send = &mut self.sends[id];
        if send.state == SendState::Finishing && send.holds == 0 && send.unanswered == 0 {
            send.state.go(SendState::Done);
            let owner = send.owner;
            self.on_done(owner);
        }
    }

    /// Makes a receive done, if nothing of it is left.
    #[inline]
    pub(super) fn finish_receive(&mut self, id: usize) {
        let receive = &mut self.receives[id];
        if let Some(Inflow {
            missing: 0,
            holds: 0,
            feeds,
            ..
        }) = receive.inflow
        {
            receive.state.go(RecvState::Done);
            let owner = receive.owner;
            self.on_done(owner);
            if let Some(relay) = feeds {
                self.feed_relay(id, relay);
            }
        }
    }

    #[inline(always)]
    pub(super) fn on_done(&mut self, owner: Option<u32>) {
        self.news += 1;
        if let Some(owner) = owner {
            self.woken.push(owner);
        }
    }

    /// Rises with all that a call can wait for: a request that is done, an unexpected message, an RTS that has gone.
    #[inline(always)]
    pub fn news(&self) -> u64 {
        self.news
    }

    /// Makes [`Self::next_woken`] give `owner` once `request` is done.
    pub fn set_owner(&mut self, request: Request, owner: usize) {
        match request {
            Request::Send(id) => self.sends[id].owner = Some(owner as u32),
            Request::Receive(id) => self.receives[id].owner = Some(owner as u32),
            Request::Done | Request::Collective(_) | Request::Window(_) => {}
        }
    }

    #[inline(always)]
    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    pub fn next_woken(&mut self) -> Option<usize> {
        self.woken.pop().map(|owner| owner as usize)
    }

    pub fn send(&self, id: usize) -> &Send {
        &self.sends[id]
    }

    pub fn receive(&self, id: usize) -> &Receive {
        &self.receives[id]
    }

    #[inline(always)]
    pub fn is_sent(&self, id: usize) -> bool {
        self.sends[id].state == SendState::Done
    }

    #[inline(always)]
    pub fn is_received(&self, id: usize) -> bool {
        self.receives[id].state == RecvState::Done
    }

    /// Lets go of a send that is done.
    #[inline(always)]
    pub fn end_send(&mut self, id: usize) -> Status {
        assert!(self.is_sent(id));
        let status = match self.sends[id].is_cancelled {
            true => Status::CANCELLED,
            false => Status::default(),
        };
        if self.sends.forget(id) {
            self.shrink();
        }
        status
    }

    /// Lets go of a receive that is done, and gives its result.
    #[inline(always)]
    pub fn end_receive(&mut self, id: usize) -> Result<Status, Error> {
        let receive = &self.receives[id];
        assert!(receive.state == RecvState::Done);
        let status = Status {
            source: receive.origin.rank(receive.status.source),
            ..receive.status
        };
        let result = match receive.has_failed() {
            true => Err(receive
                .destination
                .refusal(receive.call, receive.element, status)),
            false => Ok(status),
        };
        self.forget_receive(id);
        result
    }

    /// Asks for a send back. If it has not been matched, it becomes done soon, and ends as [cancelled](Status::CANCELLED).
    pub fn withdraw_send(&mut self, id: usize) {
        let send = &mut self.sends[id];
        let Outgoing { peer, envelope, .. } = send.message;
        match send.state {
            SendState::Queued => {
                send.state.go(SendState::Finishing);
                send.is_cancelled = true;
                let sends = &mut self.peers[peer].backlog.sends;
                let mut ends = (0..sends.len()).flat_map(|at| [at, sends.len() - 1 - at]);
                if let Some(position) = ends.find(|&position| sends[position] == id) {
                    sends.remove(position);
                }
                self.conceal_source(id);
                self.release_send(id);
            }
            SendState::AwaitingFin | SendState::Announced => {
                let (send, context) = (id as u32, envelope.context());
                self.tell(peer, Packet::Cancel { send, context });
            }
            SendState::Finishing | SendState::Done => {}
        }
    }

    /// Makes a receive that has no message yet done, and says whether it was one.
    pub fn withdraw_receive(&mut self, id: usize) -> bool {
        let Receive {
            state: RecvState::Posted,
            pattern,
            ticket,
            ..
        } = self.receives[id]
        else {
            return false;
        };
        self.posted.cancel(pattern, ticket);
        let receive = &mut self.receives[id];
        receive.state.go(RecvState::Done);
        // It has no sender whose rank could be looked up.
        receive.origin = Origin::Named(Status::CANCELLED.source);
        receive.status = Status::CANCELLED;
        self.on_done(None);
        true
    }

    #[inline(always)]
    pub(super) fn forget_receive(&mut self, id: usize) {
        // Its origin is all that needs dropping, and to drop the whole record would first copy it.
        self.receives[id].origin = Origin::Named(0);
        if self.receives.forget(id) {
            self.shrink();
        }
    }

    /// Gives back the memory that the queues have taken for a burst of requests.
    #[cold]
    fn shrink(&mut self) {
        self.posted.shrink();
        self.woken.shrink_to_fit();
        let peers: Vec<usize> = self.peers.iter().map(|(rank, _)| rank).collect();
        for rank in peers {
            self.peers[rank].backlog.shrink();
        }
    }
}
