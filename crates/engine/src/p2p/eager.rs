//! The eager protocol: the data goes at once, as an `Eager` packet and then as many `Fragment`s as it takes.
//!
//! A synchronous send also waits for a `Fin`, which its receiver sends when the message is matched.

use rmpi_transport::{Fault, Router, Span, Transport};

use super::P2p;
use super::peer::Fragments;
use super::request::SendMode;
use super::state::{SendState, State};
use crate::packet::{Outcome, Packet, Part, Violation, require};

/// The sender's end.
impl P2p {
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
        let status = self.receives[id].status;
        self.inflow(id).missing = status.bytes;
        if let Some(send) = send {
            let fin = Packet::Fin {
                send,
                part: Part::default(),
                outcome: Outcome::Received,
            };
            self.answer(id, fin);
        }
        if data.len() < status.bytes {
            self.peers[status.source].fragments = Fragments::Receive(id);
        }
        self.store(id, 0, data);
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
