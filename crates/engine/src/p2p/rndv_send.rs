//! The sender's end of a rendezvous. It announces its message with an RTS, and the data moves once that is matched.
//!
//! The receiver answers for every byte: with a FIN once it has read it or does not want it, or with a CTS. What a CTS
//! clears goes in `Data` packets, which carry it, say that it has been written, or expose it. The receiver answers for
//! exposed data as it does for the RTS.

use rmpi_transport::{
    Capabilities, Fault, Key, Memory, RawSpan, Reach, Registration, Router, Start, Transport,
};

use super::P2p;
use super::backlog::send_control;
use super::peer::{Cleared, ExposedPart, Holder};
use super::request::Outgoing;
use super::select::{self, Protocol, Way};
use super::state::{SendState, State};
use crate::packet::{Content, Outcome, Packet, Part, Source, Violation, Wish, require};
use crate::tuning::{COPIED_SENDS, EXPOSED_PARTS, WRITE_BYTES};

/// The RTS, and the answers to it.
impl P2p {
    /// What the RTS of `message` will say, or `None` if it goes eagerly.
    pub(super) fn choose_source(
        &mut self,
        router: &mut Router,
        message: &Outgoing,
        capabilities: Capabilities,
    ) -> Option<Source> {
        let protocol = select::protocol(
            message,
            self.may_send_eagerly(message.peer),
            capabilities,
            &mut self.bursts,
            &mut self.peers[message.peer].copied_sends,
        );
        let data = message.data.contiguous();
        let mut key =
            || router.expose(message.peer, Memory::Readable(data?), Registration::Lasting);
        let bare = data.map_or(Source::Scattered, |_| Source::Contiguous);
        match protocol {
            Protocol::Eager => None,
            Protocol::Prompt => key().map(Source::Prompt),
            Protocol::Exposed => Some(key().map_or(bare, Source::Exposed)),
            Protocol::Rendezvous => Some(bare),
        }
    }

    /// Sends the RTS, and says whether there was room.
    pub(super) fn push_rts(
        &mut self,
        router: &mut Router,
        id: usize,
        source: Source,
    ) -> Result<bool, Fault> {
        let send = &mut self.sends[id];
        let rts = Packet::Rts {
            envelope: send.message.envelope,
            send: id as u32,
            source,
        };
        let is_sent = send_control(router, send.message.peer, &rts)?;
        if is_sent {
            send.state.go(SendState::Announced);
            send.unanswered = send.message.data.len();
            self.news += 1;
        }
        Ok(is_sent)
    }

    pub(super) fn on_fin(
        &mut self,
        peer: usize,
        id: usize,
        part: Part,
        outcome: Outcome,
    ) -> Result<(), Violation> {
        self.on_answer(peer, id, part)?;
        match outcome {
            Outcome::Received => {}
            Outcome::Unexpected => self.peers[peer].copied_sends = COPIED_SENDS,
            Outcome::Cancelled => self.sends[id].is_cancelled = true,
        }
        self.finish_send(id);
        Ok(())
    }

    pub(super) fn on_cts(
        &mut self,
        peer: usize,
        id: usize,
        receive: u32,
        part: Part,
        wish: Wish,
    ) -> Result<(), Violation> {
        require(part.bytes > 0, "a CTS clears something")?;
        self.on_answer(peer, id, part)?;
        self.sends[id].holds += 1;
        self.backlog(peer).cleared.push_back(Cleared {
            send: id,
            receive,
            wish,
            way: None,
            unsent: part,
            written: 0,
        });
        Ok(())
    }

    /// Notes that `peer` has answered for `part` of a send, and so has no more use for the key to that.
    fn on_answer(&mut self, peer: usize, id: usize, part: Part) -> Result<(), Violation> {
        let send = self.sends.get_mut(id).filter(|it| it.message.peer == peer);
        let send = send.ok_or(Violation("a CTS or a FIN names a send to its sender"))?;
        let is_first = matches!(send.state, SendState::AwaitingFin | SendState::Announced);
        let is_open = part.is_within(send.message.data.len()) && part.bytes <= send.unanswered;
        require(
            is_open && (is_first || part.bytes > 0),
            "a CTS or a FIN answers for bytes that have no answer yet",
        )?;
        if is_first {
            send.state.go(SendState::Finishing);
        }
        send.unanswered -= part.bytes;
        if part.offset == 0 || send.unanswered == 0 {
            self.conceal_source(id);
        }
        let exposed = &mut self.peers[peer].exposed;
        let is_answered = |it: &ExposedPart| (it.send, it.offset) == (id, part.offset);
        if let Some(position) = exposed.iter().position(is_answered) {
            let entry = (exposed.remove(position).key, Holder::Send(id));
            self.backlog(peer).to_conceal.push(entry);
        }
        Ok(())
    }

    /// Has the key in the RTS of a send concealed, if there is one.
    pub(super) fn conceal_source(&mut self, id: usize) {
        let send = &mut self.sends[id];
        if let Some(key) = send.source.and_then(Source::key) {
            send.source = Some(Source::Contiguous);
            send.holds += 1;
            let peer = send.message.peer;
            self.backlog(peer).to_conceal.push((key, Holder::Send(id)));
        }
    }
}

/// The data that a CTS has cleared.
impl P2p {
    /// Moves it while there is room, and says whether all of it has gone.
    pub(super) fn push_cleared(
        &mut self,
        router: &mut Router,
        cleared: &mut Cleared,
    ) -> Result<bool, Fault> {
        let message = self.sends[cleared.send].message;
        let peer = message.peer;
        let capabilities = message.with_payload(0..message.data.len(), |whole| {
            router.capabilities(peer, whole)
        });
        let way = *cleared.way.get_or_insert_with(|| {
            let costs = || router.costs(peer, cleared.unsent.bytes);
            select::way(cleared.wish, capabilities.reach, costs)
        });
        let is_unblocked = match (way, message.data.contiguous()) {
            (Way::Written(key), Some(data)) => self.write(router, cleared, data, key)?,
            (Way::Exposed(bytes), Some(data)) if capabilities.reach == Reach::Adapter => {
                self.expose(router, cleared, data, bytes)?
            }
            _ => true,
        };
        if !is_unblocked || !report_written(router, peer, cleared)? {
            return Ok(false);
        }
        while cleared.unsent.bytes > 0 {
            let header = cleared.data(Content::Carried).header();
            let sent = message.with_payload(cleared.unsent.range(), |payload| {
                router.send(peer, &header, payload.first(capabilities.fragment_bytes))
            })?;
            let Some(bytes) = sent else { return Ok(false) };
            cleared.advance(bytes);
        }
        Ok(true)
    }

    /// Says whether it has no need to wait for room. If a write is refused, the rest is left for frames.
    fn write(
        &mut self,
        router: &mut Router,
        cleared: &mut Cleared,
        data: RawSpan,
        key: Key,
    ) -> Result<bool, Fault> {
        let peer = self.sends[cleared.send].message.peer;
        while cleared.unsent.bytes > 0 {
            let next = data.part(cleared.unsent.range()).first(WRITE_BYTES);
            match router.write(peer, key.from_offset(cleared.written), next, cleared.send)? {
                Start::Done => {}
                Start::Pending => {
                    self.sends[cleared.send].holds += 1;
                    self.writes += 1;
                }
                Start::Full => return Ok(false),
                Start::Refused => break,
            }
            cleared.advance(next.len());
            cleared.written += next.len();
        }
        cleared.way = Some(Way::Frames);
        Ok(true)
    }

    /// The same for parts of `part_bytes` that the receiver reads. Registering one overlaps the read of the one before.
    fn expose(
        &mut self,
        router: &mut Router,
        cleared: &mut Cleared,
        data: RawSpan,
        part_bytes: usize,
    ) -> Result<bool, Fault> {
        let id = cleared.send;
        let peer = self.sends[id].message.peer;
        while cleared.unsent.bytes > 0 {
            if self.peers[peer].exposed.len() >= EXPOSED_PARTS {
                return Ok(false);
            }
            let next = data.part(cleared.unsent.range()).first(part_bytes);
            let Some(key) = router.expose(peer, Memory::Readable(next), Registration::Once) else {
                cleared.way = Some(Way::Frames);
                break;
            };
            self.peers[peer].exposed.push(ExposedPart {
                send: id,
                offset: cleared.unsent.offset,
                key,
            });
            self.sends[id].holds += 1;
            self.sends[id].unanswered += next.len();
            self.tell(peer, cleared.data(Content::Exposed(key)));
            self.flush_control(router, peer)?;
            cleared.advance(next.len());
        }
        Ok(true)
    }
}

/// Tells the receiver what has been written, if anything has. Says whether there was room.
fn report_written(router: &mut Router, peer: usize, cleared: &mut Cleared) -> Result<bool, Fault> {
    let packet = Packet::Data {
        receive: cleared.receive,
        offset: cleared.unsent.offset - cleared.written,
        content: Content::Written(cleared.written),
    };
    if cleared.written > 0 && send_control(router, peer, &packet)? {
        cleared.written = 0;
    }
    Ok(cleared.written == 0)
}

impl Cleared {
    /// The packet for its next bytes.
    fn data(&self, content: Content) -> Packet {
        Packet::Data {
            receive: self.receive,
            offset: self.unsent.offset,
            content,
        }
    }

    fn advance(&mut self, bytes: usize) {
        self.unsent.offset += bytes;
        self.unsent.bytes -= bytes;
    }
}
