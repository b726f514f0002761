//! The receiver's end of a [rendezvous](super::rndv_send). It reads what is exposed to it, and clears the rest with a CTS.

use rmpi_transport::{
    Fault, Memory, Payload, RawSpanMut, Registration, Router, Span, Start, Target, Transport,
};

use super::P2p;
use super::peer::{Holder, Read};
use super::request::Rendezvous;
use super::select::{self, Answer, Need};
use crate::packet::{Content, Outcome, Packet, Part, Source, Violation, Wish, require};

/// The answer to an RTS.
impl P2p {
    pub(super) fn on_rts_matched(&mut self, id: usize, send: u32, source: Source) {
        let inflow = self.inflow(id);
        inflow.missing = inflow.wanted;
        inflow.holds += 1;
        inflow.rendezvous = Some(Rendezvous {
            send,
            source,
            cleared: 0,
            key: None,
            outcome: Outcome::Received,
        });
        let peer = self.receives[id].status.source;
        self.backlog(peer).to_answer.push_back(id);
    }

    pub(super) fn rendezvous(&mut self, id: usize) -> &mut Rendezvous {
        let rendezvous = self.inflow(id).rendezvous.as_mut();
        rendezvous.expect("the receive has matched an RTS")
    }

    /// What a receive wants of its buffer, if a transport may put the message's bytes there.
    fn open_buffer(&mut self, id: usize) -> Option<RawSpanMut> {
        let buffer = self.receives[id].destination.in_place()?;
        (!self.copies_all).then(|| buffer.part(0..self.inflow(id).wanted))
    }

    pub(super) fn answer_rts(&mut self, router: &mut Router, id: usize) {
        let wanted = Part::first(self.inflow(id).wanted);
        let length = self.receives[id].status.bytes;
        if wanted.bytes < length || length == 0 {
            let unwanted = Part {
                offset: wanted.bytes,
                bytes: length - wanted.bytes,
            };
            self.send_fin(id, unwanted);
        }
        if wanted.bytes > 0 {
            self.ask_for(router, id, wanted);
        }
        self.release_receive(id);
    }

    fn ask_for(&mut self, router: &mut Router, id: usize, part: Part) {
        let peer = self.receives[id].status.source;
        let buffer = self.open_buffer(id);
        let need = Need {
            bytes: part.bytes,
            is_in_place: buffer.is_some(),
            is_unattended: self.unattended > 0,
        };
        let like = Payload::Contiguous(buffer.map_or(Span::EMPTY, RawSpanMut::span));
        let reach = router.capabilities(peer, like).reach;
        let costs = || router.costs(peer, part.bytes);
        match select::answer(need, self.rendezvous(id).source, reach, costs) {
            Answer::Read(key) => {
                let receive = id;
                let read = Read { receive, part, key };
                self.backlog(peer).to_read.push_back(read);
            }
            Answer::Clear(wish) => self.send_cts(id, part, wish),
            Answer::ClearToWrite => {
                let expose =
                    |buffer| router.expose(peer, Memory::Writable(buffer), Registration::Once);
                let key = buffer.and_then(expose);
                self.rendezvous(id).key = key;
                self.send_cts(id, part, key.map_or(Wish::Frames, Wish::Written));
            }
        }
    }

    fn send_cts(&mut self, id: usize, part: Part, wish: Wish) {
        let rendezvous = self.rendezvous(id);
        rendezvous.cleared += part.bytes;
        let cts = Packet::Cts {
            send: rendezvous.send,
            receive: id as u32,
            part,
            wish,
        };
        self.answer(id, cts);
    }

    fn send_fin(&mut self, id: usize, part: Part) {
        let Rendezvous { send, outcome, .. } = *self.rendezvous(id);
        let fin = Packet::Fin {
            send,
            part,
            outcome,
        };
        self.answer(id, fin);
    }
}

/// The data.
impl P2p {
    #[inline]
    pub(super) fn on_data(
        &mut self,
        peer: usize,
        id: usize,
        offset: usize,
        content: Content,
        payload: Span,
    ) -> Result<(), Violation> {
        let receive = self.receives.get_mut(id);
        let inflow = receive.filter(|it| it.status.source == peer);
        let inflow = inflow.and_then(|receive| receive.inflow.as_mut());
        let Some((wanted, Some(rendezvous))) = inflow.map(|it| (it.wanted, &mut it.rendezvous))
        else {
            return Err(Violation(
                "data names a receive that has matched an RTS of its sender",
            ));
        };
        let bytes = match content {
            Content::Carried => payload.len(),
            Content::Exposed(key) => key.bytes(),
            Content::Written(bytes) => rendezvous.key.map_or(0, |_| bytes),
        };
        let part = Part { offset, bytes };
        let is_cleared = part.is_within(wanted) && (1..=rendezvous.cleared).contains(&bytes);
        require(is_cleared, "data is sent once, and only as it is cleared")?;
        rendezvous.cleared -= bytes;
        if rendezvous.cleared == 0
            && let Some(key) = rendezvous.key.take()
        {
            self.inflow(id).holds += 1;
            let entry = (key, Holder::Receive(id));
            self.backlog(peer).to_conceal.push(entry);
        }
        match content {
            Content::Carried => self.store(id, offset, payload),
            Content::Written(_) => self.on_arrived(id, bytes),
            Content::Exposed(key) => {
                let receive = id;
                let read = Read { receive, part, key };
                self.backlog(peer).to_read.push_back(read);
            }
        }
        Ok(())
    }

    /// Says whether there was room.
    pub(super) fn start_read(&mut self, router: &mut Router, read: Read) -> Result<bool, Fault> {
        let peer = self.receives[read.receive].status.source;
        let target = match self.open_buffer(read.receive) {
            Some(buffer) => Target::Memory {
                part: buffer.part(read.part.range()),
                buffer,
            },
            None => Target::Pieces(read.part.bytes),
        };
        let token = self.reads.insert(read);
        let start = router.read(peer, read.key, target, token)?;
        match start {
            Start::Pending => {}
            Start::Done => self.end_read(token, Self::on_read),
            Start::Refused => self.end_read(token, Self::on_read_refused),
            Start::Full => _ = self.reads.remove(token),
        }
        Ok(start != Start::Full)
    }

    pub(super) fn end_read(&mut self, token: usize, next: fn(&mut Self, Read)) {
        let read = self.reads.remove(token);
        next(self, read.expect("a transport ends a read once"));
    }

    pub(super) fn on_read(&mut self, read: Read) {
        self.send_fin(read.receive, read.part);
        self.on_arrived(read.receive, read.part.bytes);
    }

    pub(super) fn on_read_refused(&mut self, read: Read) {
        self.send_cts(read.receive, read.part, Wish::Frames);
    }
}
