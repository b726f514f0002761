//! Gives the transport the work that waits for it, as far as it has room.

use rmpi_transport::{Fault, Router, Transport};

use super::P2p;
use super::peer::{Backlog, Holder};
use super::state::SendState;
use crate::packet::Packet;

/// Sends a packet that carries no data, and says whether there was room.
pub fn send_control(router: &mut Router, peer: usize, packet: &Packet) -> Result<bool, Fault> {
    Ok(router
        .send(peer, &packet.header(), packet.body().as_bytes().into())?
        .is_some())
}

impl P2p {
    /// The backlog of `peer`, which the next flush will look at.
    #[inline]
    pub(super) fn backlog(&mut self, peer: usize) -> &mut Backlog {
        if !std::mem::replace(&mut self.peer(peer).is_backlogged, true) {
            self.backlogged.push(peer);
        }
        &mut self.peers[peer].backlog
    }

    /// Queues a packet that no request waits for.
    pub(super) fn tell(&mut self, peer: usize, packet: Packet) {
        self.backlog(peer).control.push_back((packet, None));
    }

    /// Queues the answer of a receive, which is not done until that has gone: its rank may then compute for long.
    pub(super) fn answer(&mut self, receive: usize, packet: Packet) {
        self.inflow(receive).holds += 1;
        let peer = self.receives[receive].status.source;
        self.backlog(peer)
            .control
            .push_back((packet, Some(receive)));
    }

    /// Flushes every backlog, and says whether anything moved.
    pub fn flush(&mut self, router: &mut Router) -> Result<bool, Fault> {
        let moves = |p2p: &Self, router: &Router| {
            (router.tally().sent, p2p.writes, p2p.reads.len(), p2p.news)
        };
        let before = moves(self, router);
        self.flush_from(router, 0)?;
        Ok(moves(self, router) != before)
    }

    /// Queues a send, and gives it to the transport at once unless an earlier send is still waiting for room.
    pub(super) fn start_send(&mut self, router: &mut Router, id: usize) -> Result<(), Fault> {
        let peer = self.sends[id].message.peer;
        let listed = self.backlogged.len();
        let sends = &mut self.backlog(peer).sends;
        sends.push_back(id);
        if sends.len() > 1 {
            Ok(())
        } else if self.backlogged.len() > listed {
            self.flush_from(router, listed)
        } else {
            self.flush_peer(router, peer).map(drop)
        }
    }

    /// Flushes the backlogged peers from this position in their list on.
    fn flush_from(&mut self, router: &mut Router, mut position: usize) -> Result<(), Fault> {
        while let Some(&peer) = self.backlogged.get(position) {
            if self.flush_peer(router, peer)? {
                self.peers[peer].is_backlogged = false;
                self.backlogged.swap_remove(position);
            } else {
                position += 1;
            }
        }
        Ok(())
    }

    /// Says whether the peer can leave the list.
    fn flush_peer(&mut self, router: &mut Router, peer: usize) -> Result<bool, Fault> {
        while let Some((key, holder)) = self.peers[peer].backlog.to_conceal.pop() {
            router.conceal(peer, key);
            match holder {
                Holder::Send(id) => self.release_send(id),
                Holder::Receive(id) => self.release_receive(id),
            }
        }
        let has_answered = self.flush_answers(router, peer)?;
        if !self.flush_control(router, peer)? {
            return Ok(false);
        }
        while let Some(&id) = self.peers[peer].backlog.sends.front() {
            if !self.push_send(router, id)? {
                return Ok(false);
            }
            self.peers[peer].backlog.sends.pop_front();
            self.release_send(id);
        }
        while let Some(mut cleared) = self.peers[peer].backlog.cleared.pop_front() {
            if !self.push_cleared(router, &mut cleared)? {
                self.peers[peer].backlog.cleared.push_front(cleared);
                return Ok(false);
            }
            self.release_send(cleared.send);
        }
        Ok(has_answered && self.peers[peer].backlog.control.is_empty())
    }

    /// Answers the RTSs that receives have matched, and starts their reads. Says whether there was room for all.
    fn flush_answers(&mut self, router: &mut Router, peer: usize) -> Result<bool, Fault> {
        let reads = self.reads.len();
        let has_room = loop {
            let backlog = &mut self.peers[peer].backlog;
            if let Some(read) = backlog.to_read.pop_front() {
                if !self.start_read(router, read)? {
                    self.peers[peer].backlog.to_read.push_front(read);
                    break false;
                }
            } else if let Some(id) = backlog.to_answer.pop_front() {
                self.answer_rts(router, id);
            } else {
                break true;
            }
            // The sender should not wait for the next receive's read.
            self.flush_control(router, peer)?;
        };
        if self.reads.len() > reads {
            router.submit()?;
        }
        Ok(has_room)
    }

    pub(super) fn flush_control(
        &mut self,
        router: &mut Router,
        peer: usize,
    ) -> Result<bool, Fault> {
        while let Some(&(packet, receive)) = self.peers[peer].backlog.control.front() {
            if !send_control(router, peer, &packet)? {
                return Ok(false);
            }
            self.peers[peer].backlog.control.pop_front();
            if let Some(id) = receive {
                self.release_receive(id);
            }
        }
        Ok(true)
    }

    /// Sends all that goes of a message without an answer, and says whether there was room.
    fn push_send(&mut self, router: &mut Router, id: usize) -> Result<bool, Fault> {
        let message = self.sends[id].message;
        let capabilities = message.with_payload(0..message.data.len(), |payload| {
            router.capabilities(message.peer, payload)
        });
        // The choice is made only now, so that a throttle also holds for the sends that were in the backlog.
        if self.sends[id].state == SendState::Queued && self.sends[id].source.is_none() {
            self.sends[id].source = self.choose_source(router, &message, capabilities);
        }
        match self.sends[id].source {
            Some(source) => self.push_rts(router, id, source),
            None => self.push_eager(router, id, capabilities.fragment_bytes),
        }
    }
}
