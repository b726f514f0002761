//! The rendezvous protocol: the sender announces a message with an RTS, and its data moves once it is matched.
//!
//! The receiver then takes one of three ways:
//!
//! - It gets the data from the region in the RTS, and a `Fin` follows.
//! - It registers its buffer, a part at a time, and sends a `Cts` with each region. The sender puts the part there, and
//!   follows it with a `PutFin`.
//! - It sends a `Cts` without a region, and the sender answers with `Data` fragments.
//!
//! Where a registration, a get or a put is refused, the rest goes the next way down.

use rmpi_transport::{
    Attempt, Claim, Completion, Fault, Memory, Payload, Region, Router, Span, Transport,
};

use super::P2p;
use super::backlog::send_control;
use super::peer::{Holder, Part, Target};
use super::request::{Inflow, Receive, Rendezvous, Send};
use super::select::{self, Protocol, Transfer};
use super::state::{RecvState, SendState, State};
use crate::packet::{Cts, Packet, Source, Violation, require};

/// The sender's end.
impl P2p {
    /// Sends the RTS, and says whether there was room.
    pub(super) fn push_rts(
        &mut self,
        router: &mut Router,
        id: usize,
        protocol: Protocol,
    ) -> Result<bool, Fault> {
        let send = &mut self.sends[id];
        let peer = send.message.peer;
        let data = send.message.data.contiguous();
        // A try that finds no room keeps its registration for the next.
        if protocol == Protocol::RendezvousWithGet
            && send.source_region.is_none()
            && let Some(data) = data
        {
            send.source_region = router.register(peer, Memory::Source(data));
        }
        let source = match (send.source_region, data) {
            (Some(region), _) => Source::Registered(region),
            (None, Some(_)) => Source::Contiguous,
            (None, None) => Source::Scattered,
        };
        let is_sent = send_control(
            router,
            peer,
            &Packet::Rts {
                envelope: send.message.envelope,
                send: id as u32,
                source,
            },
        )?;
        if is_sent {
            send.state.go(SendState::AwaitingCts);
        }
        Ok(is_sent)
    }

    /// The send that an answer of `peer` names.
    fn answered_send(&mut self, peer: usize, id: usize) -> Result<&mut Send, Violation> {
        let send = self
            .sends
            .get_mut(id)
            .filter(|send| send.message.peer == peer);
        send.ok_or(Violation("a CTS or a FIN names a send to its sender"))
    }

    /// After any answer the receiver has no more use for the region in the RTS.
    fn release_source(&mut self, peer: usize, id: usize) {
        if let Some(region) = self.sends[id].source_region.take() {
            self.sends[id].holds += 1;
            self.backlog(peer)
                .to_deregister
                .push((region.id, Holder::Send(id)));
        }
    }

    pub(super) fn on_fin(&mut self, peer: usize, id: usize) -> Result<(), Violation> {
        let send = self.answered_send(peer, id)?;
        let is_first_answer = matches!(send.state, SendState::AwaitingFin | SendState::AwaitingCts);
        require(is_first_answer, "a FIN is the only answer to its send")?;
        send.state.go(SendState::Finishing);
        self.release_source(peer, id);
        self.finish_send(id);
        Ok(())
    }

    pub(super) fn on_cts(&mut self, peer: usize, cts: Cts) -> Result<(), Violation> {
        let id = cts.send as usize;
        let send = self.answered_send(peer, id)?;
        let is_awaited = matches!(
            send.state,
            SendState::AwaitingCts | SendState::PartlyCleared
        );
        require(is_awaited, "a CTS answers an RTS")?;
        let is_next =
            cts.offset == send.offset && cts.bytes <= send.message.data.len() - send.offset;
        require(is_next, "a CTS asks for the next part of its message")?;
        send.state.go(if cts.is_last {
            SendState::Finishing
        } else {
            SendState::PartlyCleared
        });
        send.offset += cts.bytes;
        send.holds += 1;
        self.release_source(peer, id);
        self.backlog(peer).parts.push_back(Part {
            send: id,
            receive: cts.receive,
            unsent: cts.offset..cts.offset + cts.bytes,
            target: cts.target,
            put_bytes: cts.target.map(|_| 0),
        });
        Ok(())
    }

    /// Sends a part that has been cleared while there is room, and says whether all of it has gone.
    pub(super) fn push_part(
        &mut self,
        router: &mut Router,
        part: &mut Part,
    ) -> Result<bool, Fault> {
        let message = self.sends[part.send].message;
        let peer = message.peer;
        while !part.unsent.is_empty()
            && let (Some(target), Some(data)) = (part.target, message.data.contiguous())
        {
            match router.put(peer, data.part(part.unsent.clone()), target, part.send)? {
                Attempt::Ok(bytes) => {
                    part.unsent.start += bytes;
                    part.target = Some(target.from_offset(bytes));
                    part.put_bytes = part.put_bytes.map(|earlier| earlier + bytes);
                    self.sends[part.send].holds += 1;
                    self.puts += 1;
                }
                Attempt::Full => return Ok(false),
                Attempt::Unavailable => part.target = None,
            }
        }
        let capabilities = message.with_payload(0..message.data.len(), |whole| {
            router.capabilities(peer, whole)
        });
        while !part.unsent.is_empty() {
            let header = Packet::Data {
                receive: part.receive,
                offset: part.unsent.start,
            }
            .header();
            let sent = message.with_payload(part.unsent.clone(), |payload| {
                router.send(peer, &header, payload.first(capabilities.fragment_bytes))
            })?;
            let Some(bytes) = sent else { return Ok(false) };
            part.unsent.start += bytes;
        }
        match part.put_bytes {
            Some(bytes) => send_control(
                router,
                peer,
                &Packet::PutFin {
                    receive: part.receive,
                    bytes,
                },
            ),
            None => Ok(true),
        }
    }

    pub(super) fn on_put_done(&mut self, id: usize) {
        self.puts -= 1;
        self.release_send(id);
    }
}

/// The receiver's end.
impl P2p {
    pub(super) fn on_rts_matched(&mut self, id: usize, send: u32, source: Source) {
        self.receives[id].state.go(RecvState::Answering);
        let inflow = self.inflow(id);
        inflow.missing = inflow.wanted;
        inflow.rendezvous = Some(Rendezvous {
            send,
            source,
            cleared: 0,
        });
        self.backlog(self.receives[id].status.source)
            .to_answer
            .push_back(id);
    }

    fn rendezvous(&mut self, id: usize) -> &mut Rendezvous {
        self.inflow(id)
            .rendezvous
            .as_mut()
            .expect("the receive has matched an RTS")
    }

    /// Asks for the data of a receive.
    pub(super) fn answer_rts(&mut self, router: &mut Router, id: usize) -> Result<(), Fault> {
        let peer = self.receives[id].status.source;
        let wanted = self.inflow(id).wanted;
        if wanted == 0 {
            self.send_fin(id);
        }
        while self.receives[id].state == RecvState::Answering {
            let Rendezvous {
                source, cleared, ..
            } = *self.rendezvous(id);
            let buffer = self.receives[id]
                .destination
                .in_place()
                .filter(|_| !self.copies_all);
            let rest = buffer.map(|buffer| buffer.part(cleared..wanted));
            let like = Payload::Contiguous(rest.map_or(Span::EMPTY, |rest| rest.span()));
            let capabilities = router.capabilities(peer, like);
            match select::transfer(wanted - cleared, source, rest.is_some(), capabilities) {
                Transfer::Get(source) => self.start_get(router, id, source)?,
                Transfer::Put => {
                    let region = rest.and_then(|rest| router.register(peer, Memory::Target(rest)));
                    self.send_cts(id, region);
                }
                Transfer::Fragments => self.send_cts(id, None),
            }
        }
        Ok(())
    }

    /// All that a receive wants of its message, none of which has come.
    pub(super) fn claim_of(&mut self, id: usize) -> Claim {
        let inflow = self.inflow(id);
        let bytes = inflow.wanted;
        inflow.missing = bytes;
        let buffer = self.receives[id]
            .destination
            .in_place()
            .filter(|_| !self.copies_all);
        Claim {
            bytes,
            target: buffer.map(|buffer| buffer.part(0..bytes)),
            token: id,
            is_unattended: self.unattended > 0,
        }
    }

    fn start_get(&mut self, router: &mut Router, id: usize, source: Region) -> Result<(), Fault> {
        let peer = self.receives[id].status.source;
        let fin = Packet::Fin {
            send: self.rendezvous(id).send,
        };
        match router.get(peer, source, self.claim_of(id), &fin.header())? {
            Some(Completion::Immediate) => self.send_fin(id),
            Some(Completion::Deferred) => {
                self.receives[id].state.go(RecvState::Getting);
                self.gets += 1;
            }
            None => self.rendezvous(id).source = Source::Contiguous,
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn on_get_data(&mut self, id: usize, offset: usize, bytes: Span) {
        self.store(id, offset, bytes);
    }

    #[inline(never)]
    pub(super) fn on_get_done(&mut self, id: usize) {
        self.gets -= 1;
        self.receives[id].state.go(RecvState::Finishing);
        self.inflow(id).missing = 0;
        self.finish_receive(id);
    }

    /// Tells the sender that the receive has all that it wants.
    fn send_fin(&mut self, id: usize) {
        self.receives[id].state.go(RecvState::Finishing);
        self.inflow(id).missing = 0;
        let send = self.rendezvous(id).send;
        self.answer(id, Packet::Fin { send });
    }

    /// Clears the part that `target` covers or, without one, all the rest.
    fn send_cts(&mut self, id: usize, target: Option<Region>) {
        let wanted = self.inflow(id).wanted;
        let rendezvous = self.rendezvous(id);
        let offset = rendezvous.cleared;
        let bytes = target.map_or(wanted - offset, |region| region.bytes as usize);
        rendezvous.cleared += bytes;
        // The sender deregisters its region at the first answer.
        rendezvous.source = Source::Contiguous;
        let cts = Cts {
            send: rendezvous.send,
            receive: id as u32,
            offset,
            bytes,
            target,
            is_last: offset + bytes == wanted,
        };
        if let Some(region) = target {
            self.inflow(id).holds += 1;
            self.peers[self.receives[id].status.source]
                .targets
                .push_back(Target {
                    receive: id,
                    region,
                });
        }
        if cts.is_last {
            self.receives[id].state.go(RecvState::Finishing);
        }
        self.answer(id, Packet::Cts(cts));
    }

    #[inline]
    pub(super) fn on_data(
        &mut self,
        peer: usize,
        id: usize,
        offset: usize,
        fragment: Span,
    ) -> Result<(), Violation> {
        let Some(Receive {
            inflow:
                Some(Inflow {
                    missing,
                    rendezvous: Some(rendezvous),
                    ..
                }),
            ..
        }) = self
            .receives
            .get(id)
            .filter(|receive| receive.status.source == peer)
        else {
            return Err(Violation(
                "data names a receive that has matched an RTS of its sender",
            ));
        };
        let is_cleared = offset < rendezvous.cleared
            && fragment.len() <= (rendezvous.cleared - offset).min(*missing);
        require(is_cleared, "data is sent once, and only when it is cleared")?;
        self.store(id, offset, fragment);
        Ok(())
    }

    pub(super) fn on_put_fin(
        &mut self,
        peer: usize,
        id: usize,
        bytes: usize,
    ) -> Result<(), Violation> {
        let target = self.peers[peer]
            .targets
            .pop_front()
            .filter(|target| target.receive == id);
        let Target { region, .. } = target.ok_or(Violation(
            "regions are finished in the order in which they were cleared",
        ))?;
        self.backlog(peer)
            .to_deregister
            .push((region.id, Holder::Receive(id)));
        let inflow = self.inflow(id);
        require(
            bytes <= inflow.missing.min(region.bytes as usize),
            "puts lie within their region",
        )?;
        inflow.missing -= bytes;
        Ok(())
    }
}
