//! The receiver's side of a message.

use std::rc::Rc;

use rmpi_control::diagnosis;
use rmpi_transport::Fabric;

use super::{Backlog, Inflow, Messages};
use crate::envelope::{Envelope, Offer, header, kind};
use crate::matching::Pattern;
use crate::{Communicator, Destination, ErrorKind, Span};

/// What a receive got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// The sender's rank in the communicator.
    pub source: usize,
    /// The message's tag.
    pub tag: u32,
    /// The message's length.
    pub bytes: usize,
}

/// How a message begins.
#[derive(Clone, Copy)]
pub struct Opening {
    pub peer: usize,
    pub envelope: Envelope,
    /// The send that waits for a `CLEAR`, if one does.
    pub offered_by: Option<u32>,
    pub eager_bytes: usize,
    /// Its number among the peer's messages, when tracing.
    pub ordinal: u64,
}

impl Opening {
    pub fn status(&self, comm: &Communicator) -> Status {
        Status { source: comm.rank_of(self.peer as u32), tag: self.envelope.tag(), bytes: self.envelope.bytes() }
    }

    #[inline(always)]
    pub fn pattern(&self) -> Pattern {
        self.envelope.pattern(self.peer)
    }
}

pub struct Receive {
    /// The call that posted it.
    pub call: &'static str,
    /// Absent inside a collective.
    pub comm: Option<Rc<Communicator>>,
    pub pattern: Pattern,
    pub destination: Destination,
    pub stage: Stage,
}

#[repr(usize)]
pub enum Stage {
    /// It has no message yet, and this age among the posted receives.
    Posted(u64),
    /// Its message came in one frame, and fitted. The source is a world rank.
    Whole(Status),
    Matched(Transfer),
}

/// A message on its way into a receive.
pub struct Transfer {
    pub opening: Opening,
    /// How much of it goes to the buffer. The rest is taken and dropped.
    wanted: usize,
    arrived: usize,
    cleared: usize,
    /// Open windows, and one more while something is left to clear.
    holds: usize,
}

impl Receive {
    /// See [`Destination::take_whole`].
    #[inline(always)]
    fn take_whole(&mut self, peer: usize, envelope: &Envelope, payload: Span) -> bool {
        let is_taken = self.pattern.source.unwrap_or(peer as u32) == peer as u32
            && self.destination.take_whole(self.pattern.tag, envelope, payload);
        if is_taken {
            self.stage = Stage::Whole(Status { source: peer, tag: envelope.tag(), bytes: payload.len() });
        }
        is_taken
    }

    fn transfer(&mut self) -> Option<(&mut Transfer, &Destination)> {
        let Stage::Matched(transfer) = &mut self.stage else { return None };
        Some((transfer, &self.destination))
    }

    /// Takes a piece of the message: the next, or one at an offset. `None` means that the peer has broken the protocol.
    #[inline]
    pub(super) fn accept(&mut self, offset: Option<usize>, piece: Span) -> Option<&Transfer> {
        let (transfer, destination) = self.transfer()?;
        let offset = offset.unwrap_or(transfer.arrived);
        (offset.checked_add(piece.len())? <= transfer.opening.envelope.bytes()).then_some(())?;
        if offset < transfer.wanted {
            destination.store(offset, piece.first(transfer.wanted - offset));
        }
        transfer.arrived += piece.len();
        Some(transfer)
    }
}

impl Messages {
    /// Whether a receive has its message, and its sender has been told so.
    #[inline(always)]
    pub fn is_received(&self, id: usize) -> bool {
        match &self.receives[id].stage {
            Stage::Posted(_) => false,
            Stage::Whole(_) => true,
            Stage::Matched(Transfer { opening, arrived, holds, .. }) => {
                // Otherwise its `CLEAR` may still be in the backlog.
                let is_told = || self.peers[opening.peer].backlog.as_ref().is_none_or(|it| it.control.is_empty());
                *arrived >= opening.envelope.bytes() && *holds == 0 && (opening.offered_by.is_none() || is_told())
            }
        }
    }

    #[inline(always)]
    pub fn post_receive(
        &mut self,
        call: &'static str,
        comm: Option<Rc<Communicator>>,
        pattern: Pattern,
        destination: Destination,
    ) -> usize {
        let id = self.receives.insert(Receive { call, comm, pattern, destination, stage: Stage::Posted(0) });
        if self.unmatched.is_empty() || !self.join_stored(id) {
            self.receives[id].stage = Stage::Posted(self.posted.push(pattern, id));
        }
        id
    }

    /// Gives a new receive its message if that has come already, and says whether it had.
    #[inline(never)]
    fn join_stored(&mut self, id: usize) -> bool {
        let Some(stored) = self.unmatched.take(&self.receives[id].pattern) else { return false };
        let stored = self.unstore(stored);
        Span::during(&stored.data, |data| {
            let Opening { peer, envelope, .. } = &stored.opening;
            if self.trace.is_some() || !self.receives[id].take_whole(*peer, envelope, data) {
                self.join(id, &stored.opening, data);
            }
        });
        true
    }

    /// The commonest frame: a whole message that suits the oldest receive. Says whether this was one.
    #[inline(always)]
    pub(super) fn complete_oldest(&mut self, peer: usize, envelope: &Envelope, payload: Span) -> bool {
        self.trace.is_none()
            && self.posted.take_oldest(
                #[inline(always)]
                |id| self.receives[id].take_whole(peer, envelope, payload),
            )
    }

    #[inline]
    pub(super) fn on_opening(&mut self, peer: usize, envelope: &Envelope, mut payload: Span) -> Option<()> {
        let ordinal = self.trace.as_mut().map_or(0, |trace| trace.arrived(peer));
        let mut opening =
            Opening { peer, envelope: *envelope, offered_by: None, eager_bytes: envelope.bytes(), ordinal };
        if envelope.kind() == kind::OFFER {
            let offer: Offer = payload.inspect(bytemuck::try_pod_read_unaligned).ok()?;
            (opening.offered_by, opening.eager_bytes, payload) =
                (Some(offer.send as u32), offer.eager_bytes as usize, Span::EMPTY);
        }
        (payload.len() <= opening.eager_bytes && opening.eager_bytes <= envelope.bytes()).then_some(())?;
        match self.posted.take(&opening.pattern()) {
            Some(id) => self.join(id, &opening, payload),
            None => self.store(opening, payload),
        }
        Some(())
    }

    /// Gives a receive its message, of which `data` has arrived so far.
    #[inline]
    fn join(&mut self, id: usize, opening: &Opening, data: Span) {
        let receive = &mut self.receives[id];
        let (peer, is_suited) = (opening.peer, receive.destination.suits(&opening.envelope));
        receive.stage = Stage::Matched(Transfer {
            opening: *opening,
            wanted: if is_suited { opening.envelope.bytes().min(receive.destination.buffer.len()) } else { 0 },
            arrived: 0,
            cleared: opening.eager_bytes,
            holds: opening.offered_by.is_some().into(),
        });
        receive.accept(None, data);
        if !is_suited && opening.envelope.is_collective() {
            let mine = receive.destination.expected;
            return self.fail_mismatch(opening, Some(mine));
        }
        if opening.offered_by.is_some() {
            self.backlog(peer).to_clear.push_back(id);
        }
        if data.len() < opening.eager_bytes {
            self.peers[peer].inflow = Inflow::Receive(id as u32);
        }
        if let Some(trace) = &mut self.trace {
            trace.matched(peer, opening.ordinal);
        }
    }

    /// Ends the job because a collective's message does not fit this rank's call, if that is still known.
    #[cold]
    pub(super) fn fail_mismatch(&mut self, message: &Opening, mine: Option<Envelope>) {
        let mut theirs = message.envelope.call_words();
        let mine = match mine {
            Some(mine) if mine.is_same_call(&message.envelope) => {
                theirs += &format!(" and sent {}", message.envelope.element().amount(message.envelope.bytes()));
                format!("{} and expected {}", mine.call_words(), mine.element().amount(mine.bytes()))
            }
            Some(mine) => mine.call_words(),
            None => "nothing that matches it".into(),
        };
        self.fail(ErrorKind::CollectiveMismatch, diagnosis::mismatched((self.rank, &mine), (message.peer, &theirs)));
    }

    pub(super) fn on_more(&mut self, peer: usize, payload: Span) -> Option<()> {
        let (arrived, eager_bytes) = match self.peers[peer].inflow {
            Inflow::Nowhere => return Some(()),
            Inflow::Receive(id) => {
                // Whatever is cleared comes after the eager part, so that is all that has arrived.
                let transfer = self.receives.get_mut(id as usize)?.accept(None, payload)?;
                (transfer.arrived, transfer.opening.eager_bytes)
            }
            Inflow::Stored(id) => {
                let stored = self.stored.get_mut(id as usize)?;
                payload.inspect(|payload| stored.data.extend_from_slice(payload));
                (stored.data.len(), stored.opening.eager_bytes)
            }
        };
        if arrived == eager_bytes {
            self.peers[peer].inflow = Inflow::Nowhere;
        }
        (arrived <= eager_bytes).then_some(())
    }

    pub(super) fn on_placed(&mut self, peer: usize, id: usize, window: u32, bytes: usize) -> Option<()> {
        let (transfer, _) = self.receives.get_mut(id)?.transfer().filter(|(transfer, _)| transfer.holds > 0)?;
        transfer.arrived = transfer.arrived.checked_add(bytes)?;
        self.backlog(peer).finished_windows.push((id, window));
        Some(())
    }

    /// Clears as much of the offered messages from `peer` as there are windows for. Without any, it asks for frames.
    pub(super) fn clear_receives(&mut self, peer: usize, backlog: &mut Backlog, fabric: &mut Fabric) {
        for (id, window) in backlog.finished_windows.drain(..) {
            fabric.withdraw(window);
            if let Some((transfer, _)) = self.receives.get_mut(id).and_then(Receive::transfer) {
                transfer.holds = transfer.holds.saturating_sub(1);
            }
            backlog.open_windows = backlog.open_windows.saturating_sub(1);
        }
        while let Some(&id) = backlog.to_clear.front() {
            let Some((transfer, destination)) = self.receives[id].transfer() else { return };
            let Opening { envelope, offered_by: Some(send), .. } = transfer.opening else { return };
            let rest = transfer.cleared..envelope.bytes();
            let may_expose = rest.len() > rmpi_transport::tuning::ALWAYS_EAGER_BYTES
                && transfer.wanted == rest.end
                && destination.fold.is_none();
            let window = may_expose.then(|| fabric.expose(peer, destination.buffer.part(rest.clone()))).flatten();
            if may_expose && window.is_none() && backlog.open_windows > 0 {
                return; // This goes on when one of them is finished.
            }
            let bytes = window.map_or(rest.len(), |window| window.bytes as usize);
            backlog.control.push_back((header(kind::CLEAR, send as usize, [id, rest.start, bytes]), window));
            backlog.open_windows += usize::from(window.is_some());
            transfer.holds += usize::from(window.is_some());
            transfer.cleared += bytes;
            if transfer.cleared == rest.end {
                transfer.holds -= 1;
                backlog.to_clear.pop_front();
            }
        }
    }
}
