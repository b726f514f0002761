//! The receiver's side of a message.

use rmpi_control::diagnosis;
use rmpi_transport::Fabric;

use super::{Backlog, Inflow, Messages, Origin};
use crate::envelope::{Envelope, Offer, header, kind};
use crate::matching::Pattern;
use crate::reduction::Kernel;
use crate::{Element, ErrorKind, Span, SpanMut};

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

/// Where a message is to go, and what it must be.
#[derive(Clone, Copy)]
pub struct Destination {
    pub(crate) buffer: SpanMut,
    /// A collective's own envelope, with the exact length expected. Otherwise only the element counts.
    pub(crate) expected: Envelope,
    pub(crate) element_bytes: usize,
    /// If set, the buffer gets the message combined with this span, straight from the transport's memory.
    pub(crate) fold: Option<(Kernel, Span)>,
}

impl Destination {
    /// `buffer`, for a whole number of elements of `element_bytes` each.
    #[inline]
    pub fn new(buffer: SpanMut, element: Element, element_bytes: usize) -> Self {
        Self { buffer, expected: Envelope::new(0, 0, element, buffer.len()), element_bytes, fold: None }
    }

    /// Whether the message is of the right kind. It may still be too long.
    #[inline(always)]
    pub(crate) fn suits(&self, message: &Envelope) -> bool {
        if self.expected.is_collective() {
            return message.is_same_call(&self.expected) && message.bytes() == self.buffer.len();
        }
        let is_whole = message.bytes() == self.buffer.len() || message.bytes().is_multiple_of(self.element_bytes);
        is_whole && message.element().fits(self.expected.element())
    }

    #[inline(always)]
    pub(crate) fn holds_whole(&self, message: &Envelope) -> bool {
        message.bytes() <= self.buffer.len() && self.suits(message)
    }

    /// Stores a piece that lies within the buffer.
    #[inline(always)]
    pub(crate) fn store(&self, offset: usize, piece: Span) {
        let range = offset..offset + piece.len();
        match self.fold {
            Some((kernel, mine)) => kernel(self.buffer.part(range.clone()), mine.part(range), piece),
            None => self.buffer.part(range).copy_from(piece),
        }
    }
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
    #[inline]
    pub fn pattern(&self) -> Pattern {
        Pattern { context: self.envelope.context(), source: Some(self.peer as u32), tag: Some(self.envelope.tag()) }
    }
}

pub struct Receive {
    pub origin: Origin,
    pub pattern: Pattern,
    pub destination: Destination,
    /// Its age among the posted receives, which counts until it has a message.
    pub age: u64,
    pub message: Option<Opening>,
    /// How much of the message goes to the buffer. The rest is taken and dropped.
    wanted: usize,
    arrived: usize,
    cleared: usize,
    /// Open windows, and one more while something is left to clear.
    holds: usize,
    /// Whether a `CLEAR` may still be in the backlog.
    is_offered: bool,
}

impl Receive {
    /// Takes a piece of the message. `None` means that the peer has broken the protocol.
    #[inline]
    pub(super) fn accept(&mut self, offset: usize, piece: Span) -> Option<()> {
        let end = offset.checked_add(piece.len())?;
        (end <= self.message.as_ref()?.envelope.bytes()).then_some(())?;
        if offset < self.wanted {
            self.destination.store(offset, piece.first(self.wanted - offset));
        }
        self.arrived += piece.len();
        Some(())
    }
}

impl Messages {
    /// Whether a receive has its message, and its sender has been told so.
    #[inline]
    pub fn is_received(&self, id: usize) -> bool {
        let receive = &self.receives[id];
        let Some(message) = &receive.message else { return false };
        let is_told = || self.peers[message.peer].backlog.as_ref().is_none_or(|backlog| backlog.control.is_empty());
        receive.arrived >= message.envelope.bytes() && receive.holds == 0 && (!receive.is_offered || is_told())
    }

    #[inline(always)]
    pub fn post_receive(&mut self, origin: Origin, pattern: Pattern, destination: Destination) -> usize {
        let (id, stored) =
            (self.receives.vacant_key(), if self.unmatched.is_empty() { None } else { self.unmatched.take(&pattern) });
        let age = if stored.is_none() { self.posted.push(pattern, id) } else { 0 };
        self.receives.insert(Receive {
            origin,
            pattern,
            destination,
            age,
            message: None,
            wanted: 0,
            arrived: 0,
            cleared: 0,
            holds: 0,
            is_offered: false,
        });
        if let Some(stored) = stored {
            self.join_stored(id, stored);
        }
        id
    }

    fn join_stored(&mut self, id: usize, stored: usize) {
        let stored = self.unstore(stored);
        Span::during(&stored.data, |data| self.join(id, &stored.opening, data));
    }

    /// The commonest frame: a whole message that suits the oldest receive. Says whether this was one.
    #[inline(always)]
    pub(super) fn complete_oldest(&mut self, peer: usize, envelope: &Envelope, payload: &[u8]) -> bool {
        let is_whole = envelope.kind() == kind::START && envelope.bytes() == payload.len() && self.trace.is_none();
        is_whole
            && self.posted.take_oldest(
                #[inline(always)]
                |pattern, id| {
                    let opening =
                        Opening { peer, envelope: *envelope, offered_by: None, eager_bytes: payload.len(), ordinal: 0 };
                    let receive = &mut self.receives[id];
                    let is_match = pattern.accepts(&opening.pattern()) && receive.destination.holds_whole(envelope);
                    if is_match {
                        Span::during(payload, |payload| receive.destination.store(0, payload));
                        (receive.message, receive.arrived) = (Some(opening), payload.len());
                    }
                    is_match
                },
            )
    }

    #[inline]
    pub(super) fn on_opening(&mut self, peer: usize, envelope: &Envelope, mut payload: &[u8]) -> Option<()> {
        let ordinal = self.trace.as_mut().map_or(0, |trace| trace.arrived(peer));
        let mut opening =
            Opening { peer, envelope: *envelope, offered_by: None, eager_bytes: envelope.bytes(), ordinal };
        if envelope.kind() == kind::OFFER {
            let offer: Offer = bytemuck::try_pod_read_unaligned(payload).ok()?;
            (opening.offered_by, opening.eager_bytes, payload) =
                (Some(offer.send as u32), offer.eager_bytes as usize, &[]);
        }
        (payload.len() <= opening.eager_bytes && opening.eager_bytes <= envelope.bytes()).then_some(())?;
        match self.posted.take(&opening.pattern()) {
            Some(id) => Span::during(payload, |data| self.join(id, &opening, data)),
            None => self.store(opening, payload),
        }
        Some(())
    }

    /// Gives a receive its message, of which `data` has arrived so far.
    #[inline]
    fn join(&mut self, id: usize, opening: &Opening, data: Span) {
        let receive = &mut self.receives[id];
        let (peer, is_suited) = (opening.peer, receive.destination.suits(&opening.envelope));
        receive.message = Some(*opening);
        receive.wanted = if is_suited { opening.envelope.bytes().min(receive.destination.buffer.len()) } else { 0 };
        receive.accept(0, data);
        if !is_suited && opening.envelope.is_collective() {
            let mine = receive.destination.expected;
            return self.fail_mismatch(opening, Some(mine));
        }
        if opening.offered_by.is_some() {
            (receive.cleared, receive.holds, receive.is_offered) = (opening.eager_bytes, 1, true);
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

    pub(super) fn on_more(&mut self, peer: usize, payload: &[u8]) -> Option<()> {
        let (arrived, eager_bytes) = match self.peers[peer].inflow {
            Inflow::Nowhere => return Some(()),
            Inflow::Receive(id) => {
                // Whatever is cleared comes after the eager part, so that is all that has arrived.
                let receive = self.receives.get_mut(id as usize)?;
                Span::during(payload, |piece| receive.accept(receive.arrived, piece))?;
                (receive.arrived, receive.message.as_ref()?.eager_bytes)
            }
            Inflow::Stored(id) => {
                let stored = self.stored.get_mut(id as usize)?;
                stored.data.extend_from_slice(payload);
                (stored.data.len(), stored.opening.eager_bytes)
            }
        };
        if arrived == eager_bytes {
            self.peers[peer].inflow = Inflow::Nowhere;
        }
        (arrived <= eager_bytes).then_some(())
    }

    pub(super) fn on_placed(&mut self, peer: usize, id: usize, window: u32, bytes: usize) -> Option<()> {
        let receive = self.receives.get_mut(id).filter(|receive| receive.holds > 0)?;
        receive.arrived = receive.arrived.checked_add(bytes)?;
        self.backlog(peer).finished_windows.push((id, window));
        Some(())
    }

    /// Clears as much of the offered messages from `peer` as there are windows for. Without any, it asks for frames.
    pub(super) fn clear_receives(&mut self, peer: usize, backlog: &mut Backlog, fabric: &mut Fabric) {
        for (id, window) in backlog.finished_windows.drain(..) {
            fabric.withdraw(window);
            self.receives[id].holds = self.receives[id].holds.saturating_sub(1);
            backlog.open_windows = backlog.open_windows.saturating_sub(1);
        }
        while let Some(&id) = backlog.to_clear.front() {
            let receive = &mut self.receives[id];
            let Some(Opening { envelope, offered_by: Some(send), .. }) = receive.message else { return };
            let rest = receive.cleared..envelope.bytes();
            let may_expose = rest.len() > rmpi_transport::tuning::ALWAYS_EAGER_BYTES
                && receive.wanted == rest.end
                && receive.destination.fold.is_none();
            let window =
                may_expose.then(|| fabric.expose(peer, receive.destination.buffer.part(rest.clone()))).flatten();
            if may_expose && window.is_none() && backlog.open_windows > 0 {
                return; // This goes on when one of them is finished.
            }
            let bytes = window.map_or(rest.len(), |window| window.bytes as usize);
            backlog.control.push_back((header(kind::CLEAR, send as usize, [id, rest.start, bytes]), window));
            backlog.open_windows += usize::from(window.is_some());
            receive.holds += usize::from(window.is_some());
            receive.cleared += bytes;
            if receive.cleared == rest.end {
                receive.holds -= 1;
                backlog.to_clear.pop_front();
            }
        }
    }
}
