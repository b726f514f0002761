//! The eager protocol: the data goes at once, as an `Eager` packet and then as many `Fragment`s as it takes.
//!
//! A synchronous send also waits for a `Fin`, which its receiver sends when the message is matched.
//!
//! A transport may instead send the whole message as one zero-copy frame. A receive that is posted then has the data read
//! straight into its buffer. Without one, the transport brings the data itself, and it arrives as any other does.

use rmpi_transport::{Attempt, Claim, Fault, Header, Router, Span, Transport};

use super::P2p;
use super::arrival::{Arrival, Kind};
use super::peer::Fragments;
use super::request::SendMode;
use super::state::{RecvState, SendState, State};
use crate::packet::{Packet, Violation, require};

/// The sender's end.
impl P2p {
    /// Sends the message as a zero-copy frame, or else as fragments. Says whether all has gone.
    pub(super) fn push_zero_copy(
        &mut self,
        router: &mut Router,
        id: usize,
        fragment_bytes: usize,
    ) -> Result<bool, Fault> {
        let send = &mut self.sends[id];
        let message = &send.message;
        let attempt = match (message.mode, message.data.contiguous()) {
            (SendMode::Standard, Some(data)) => {
                router.send_zero_copy(message.peer, &message.envelope.0, data, id)?
            }
            _ => Attempt::Unavailable,
        };
        match attempt {
            Attempt::Ok(()) => {
                send.state.go(SendState::Finishing);
                send.holds += 1;
                self.puts += 1;
                Ok(true)
            }
            Attempt::Full => Ok(false),
            Attempt::Unavailable => self.push_eager(router, id, fragment_bytes),
        }
    }

    /// Sends fragments while there is room, and says whether all have gone.
    pub(super) fn push_eager(
        &mut self,
        router: &mut Router,
        id: usize,
        fragment_bytes: usize,
    ) -> Result<bool, Fault> {
        let send = &mut self.sends[id];
        let message = &send.message;
        let is_synchronous = message.mode == SendMode::Synchronous;
        while send.state == SendState::Queued || send.offset < message.data.len() {
            let packet = match send.state {
                SendState::Queued => Packet::Eager {
                    envelope: message.envelope,
                    send: is_synchronous.then_some(id as u32),
                },
                _ => Packet::Fragment,
            };
            let sent = message.with_payload(send.offset..message.data.len(), |payload| {
                router.send(
                    message.peer,
                    &packet.header(),
                    payload.first(fragment_bytes),
                )
            })?;
            let Some(bytes) = sent else { return Ok(false) };
            send.offset += bytes;
            if send.state == SendState::Queued {
                send.state.go(if is_synchronous {
                    SendState::AwaitingFin
                } else {
                    SendState::Finishing
                });
            }
        }
        Ok(true)
    }
}

/// The receiver's end.
impl P2p {
    /// `data` is what has arrived so far. `send` is named if it is synchronous.
    #[inline]
    pub(super) fn on_eager_matched(&mut self, id: usize, send: Option<u32>, data: Span) {
        let receive = &mut self.receives[id];
        receive.state.go(RecvState::Finishing);
        let status = receive.status;
        self.inflow(id).missing = status.bytes;
        if let Some(send) = send {
            self.answer(id, Packet::Fin { send });
        }
        if data.len() < status.bytes {
            self.peers[status.source].fragments = Fragments::Receive(id);
        }
        self.store(id, 0, data);
    }

    /// Matches a zero-copy frame of `bytes`, if its receive is posted. Whatever is wrong with it shows when it comes again
    /// as a whole frame.
    #[inline(never)]
    pub(super) fn claim(&mut self, peer: usize, header: &Header, bytes: usize) -> Option<Claim> {
        let Ok(Packet::Eager {
            envelope,
            send: None,
        }) = Packet::decode(header, Span::EMPTY)
        else {
            return None;
        };
        if envelope.bytes() != bytes || self.peer(peer).fragments != Fragments::None {
            return None;
        }
        let id = self.posted.take(&envelope.pattern(peer))?;
        self.peers[peer].unheard_bytes = 0;
        let ordinal = self.trace.as_mut().map_or(0, |trace| trace.arrived(peer));
        self.accept(
            id,
            &Arrival {
                peer,
                envelope,
                kind: Kind::Eager { send: None },
                ordinal,
            },
        );
        self.receives[id].state.go(RecvState::Getting);
        self.gets += 1;
        Some(self.claim_of(id))
    }

    #[inline]
    pub(super) fn on_fragment(&mut self, peer: usize, fragment: Span) -> Result<(), Violation> {
        let fragments = self.peers[peer].fragments;
        let missing = match fragments {
            Fragments::None => return Err(Violation("a fragment continues an eager message")),
            Fragments::Receive(id) => self.inflow(id).missing,
            Fragments::Unexpected(id) => self.unexpected.get_mut(id).missing(),
            Fragments::Stray(missing) => missing,
        };
        require(
            fragment.len() <= missing,
            "a fragment lies within its message",
        )?;
        match fragments {
            Fragments::Receive(id) => {
                self.store(id, self.receives[id].status.bytes - missing, fragment)
            }
            Fragments::Unexpected(id) => self.unexpected.get_mut(id).append(fragment),
            _ => self.peers[peer].fragments = Fragments::Stray(missing - fragment.len()),
        }
        if fragment.len() == missing {
            self.peers[peer].fragments = Fragments::None;
        }
        Ok(())
    }
}
