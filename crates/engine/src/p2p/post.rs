//! The start and the end of a send and of a receive.

use rmpi_transport::{Fault, Router, Span};

use super::P2p;
use super::arrival::{Arrival, Kind};
use super::destination::{Destination, LentVec};
use super::request::{Inflow, Origin, Outgoing, Receive, Send};

use super::state::{RecvState, SendState, State};
use crate::error::Error;
use crate::matching::Pattern;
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
            source_region: None,
            holds: 1,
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
        let id = self.receives.insert(Receive {
            call,
            origin,
            pattern,
            destination,
            vector,
            state: RecvState::Posted,
            ticket: self.posted.next_ticket(),
            owner: None,
            status: Status::default(),
            inflow: None,
        });
        let has_matched = !self.unexpected.is_empty() && self.match_unexpected(id);
        if !has_matched {
            self.posted.push(pattern, id);
        }
        (id, has_matched)
    }

    /// Gives a receive its message, of which `data` has arrived so far.
    #[inline]
    pub(super) fn on_match(&mut self, id: usize, arrival: &Arrival, data: Span) {
        self.accept(id, arrival);
        match arrival.kind {
            Kind::Eager { send } => self.on_eager_matched(id, send, data),
            Kind::Rts { send, source } => self.on_rts_matched(id, send, source),
        }
    }

    /// Notes in a receive which message it has, and how much of that it wants.
    #[inline]
    pub(super) fn accept(&mut self, id: usize, arrival: &Arrival) {
        let Arrival {
            peer,
            envelope,
            ordinal,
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
        let wanted = destination.wanted(&envelope);
        receive.inflow = Some(Inflow {
            element: envelope.element(),
            wanted,
            missing: 0,
            holds: 0,
            rendezvous: None,
        });
        if envelope.is_collective() && !destination.suits(&envelope) {
            self.fail(
                self.mismatches
                    .error(peer, &envelope, Some(destination.expected)),
            );
        }
        if let Some(trace) = &mut self.trace {
            trace.matched(peer, ordinal);
        }
    }

    /// Stores the part of a fragment that a receive wants, and counts all of it as arrived.
    #[inline]
    pub(super) fn store(&mut self, id: usize, offset: usize, fragment: Span) {
        let Receive {
            destination,
            inflow: Some(inflow),
            ..
        } = &mut self.receives[id]
        else {
            unreachable!("only a matched receive gets data");
        };
        inflow.missing -= fragment.len();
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
        self.finish_receive(id);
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
        if send.state == SendState::Finishing && send.holds == 0 {
            send.state.go(SendState::Done);
            let owner = send.owner;
            self.on_done(owner);
        }
    }

    /// Makes a receive done, if nothing of it is left.
    #[inline]
    pub(super) fn finish_receive(&mut self, id: usize) {
        let receive = &mut self.receives[id];
        if receive.state == RecvState::Finishing
            && matches!(
                receive.inflow,
                Some(Inflow {
                    missing: 0,
                    holds: 0,
                    ..
                })
            )
        {
            receive.state.go(RecvState::Done);
            let owner = receive.owner;
            self.on_done(owner);
        }
    }

    #[inline(always)]
    pub(super) fn on_done(&mut self, owner: Option<u32>) {
        self.completions += 1;
        if let Some(owner) = owner {
            self.woken.push(owner);
        }
    }

    /// Rises whenever a send or a receive becomes done, and whenever that wakes its owner.
    #[inline(always)]
    pub fn completions(&self) -> u64 {
        self.completions
    }

    /// Makes [`Self::next_woken`] give `owner` once `request` is done.
    pub fn set_owner(&mut self, request: Request, owner: usize) {
        match request {
            Request::Send(id) => self.sends[id].owner = Some(owner as u32),
            Request::Receive(id) => self.receives[id].owner = Some(owner as u32),
            Request::Done | Request::Collective(_) => {}
        }
    }

    #[inline(always)]
    pub fn next_woken(&mut self) -> Option<usize> {
        let owner = self.woken.pop()?;
        self.completions += 1;
        Some(owner as usize)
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
    pub fn end_send(&mut self, id: usize) {
        assert!(self.is_sent(id));
        self.sends.forget(id);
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
        let result = match receive.inflow {
            Some(Inflow {
                element, wanted, ..
            }) if !receive.destination.has_taken(element, status.bytes, wanted) => {
                Err(receive.destination.refusal(receive.call, element, status))
            }
            _ => Ok(status),
        };
        self.forget_receive(id);
        result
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
        receive.origin = Origin::Named(0);
        self.on_done(None);
        true
    }

    #[inline(always)]
    fn forget_receive(&mut self, id: usize) {
        // Its origin is all that needs dropping, and to drop the whole record would first copy it.
        self.receives[id].origin = Origin::Named(0);
        self.receives.forget(id);
    }
}
