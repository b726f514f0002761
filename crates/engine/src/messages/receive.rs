//! The receiver's side of a message.

use std::rc::Rc;
use std::time::{Duration, Instant};

use rmpi_control::diagnosis;
use rmpi_transport::{Bulk, Fabric, Fault};

use super::{Backlog, Inflow, Messages};
use crate::envelope::{Envelope, Offer, Source, header, kind};
use crate::matching::Pattern;
use crate::{Communicator, Destination, ErrorKind, RawSpan};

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
    pub source: Source,
    /// Its number among the peer's messages, when tracing.
    pub ordinal: u64,
}

impl Opening {
    /// That of a message which comes whole without a go-ahead.
    #[inline(always)]
    pub fn unasked(peer: usize, envelope: Envelope) -> Self {
        Self {
            peer,
            envelope,
            offered_by: None,
            eager_bytes: envelope.bytes(),
            source: Source::default(),
            ordinal: 0,
        }
    }

    pub fn status(&self, source: usize) -> Status {
        Status {
            source,
            tag: self.envelope.tag(),
            bytes: self.envelope.bytes(),
        }
    }

    #[inline(always)]
    pub fn pattern(&self) -> Pattern {
        self.envelope.pattern(self.peer)
    }
}

pub struct Receive {
    /// The call that posted it.
    pub call: &'static str,
    pub origin: Origin,
    pub pattern: Pattern,
    pub destination: Destination,
    pub stage: Stage,
}

/// How a receive comes by its sender's rank in the communicator.
pub enum Origin {
    Named(usize),
    AnyOf(Rc<Communicator>),
}

impl Origin {
    #[inline(always)]
    pub fn new(comm: &Rc<Communicator>, source: Option<usize>) -> Self {
        source.map_or_else(|| Self::AnyOf(comm.clone()), Self::Named)
    }

    /// The rank, if `peer` is the world rank that has matched.
    #[inline(always)]
    pub fn rank(&self, peer: usize) -> usize {
        match self {
            Self::Named(rank) => *rank,
            Self::AnyOf(comm) => comm.rank_of(peer as u32),
        }
    }
}

#[repr(usize)]
pub enum Stage {
    /// It has no message yet, and this age among the posted receives.
    Posted(u64),
    /// Its message has come, and fitted. The source is a world rank.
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
    pub(super) holds: usize,
    /// The time spent on copying it, if that is being timed.
    copying: Option<Duration>,
}

impl Transfer {
    /// Notes that nothing is left to clear, and that this rank has copied `taken` bytes itself.
    pub(super) fn finish_clearing(&mut self, taken: usize) {
        (self.arrived, self.holds) = (self.arrived + taken, self.holds - 1);
    }
}

impl Receive {
    /// See [`Destination::take_whole`].
    #[inline(always)]
    fn take_whole(&mut self, peer: usize, envelope: &Envelope, payload: RawSpan) -> bool {
        let is_taken = self.pattern.source.unwrap_or(peer as u32) == peer as u32
            && self
                .destination
                .take_whole(self.pattern.tag, envelope, payload);
        if is_taken {
            self.stage = Stage::Whole(Status {
                source: peer,
                tag: envelope.tag(),
                bytes: payload.len(),
            });
        }
        is_taken
    }

    pub(super) fn transfer(&mut self) -> Option<(&mut Transfer, &Destination)> {
        let Stage::Matched(transfer) = &mut self.stage else {
            return None;
        };
        Some((transfer, &self.destination))
    }
}

impl Messages {
    /// Takes a piece of a receive's message: the next, or one at an offset. Says how much has arrived, and how much
    /// comes unasked. `None` means that the peer has broken the protocol.
    #[inline]
    pub(super) fn accept(
        &mut self,
        id: usize,
        offset: Option<usize>,
        piece: RawSpan,
    ) -> Option<(usize, usize)> {
        let (transfer, destination) = self.receives.get_mut(id)?.transfer()?;
        let (
            offset,
            Opening {
                peer,
                envelope,
                eager_bytes,
                ..
            },
        ) = (offset.unwrap_or(transfer.arrived), transfer.opening);
        (offset.checked_add(piece.len())? <= envelope.bytes()).then_some(())?;
        let start = transfer.copying.map(|time| (time, Instant::now()));
        if offset < transfer.wanted {
            let piece = piece.first(transfer.wanted - offset);
            if transfer.wanted >= self.uncached_bytes && destination.fold.is_none() {
                destination
                    .buffer
                    .part(offset..transfer.wanted)
                    .stream_from(piece);
            } else {
                destination.store(offset, piece);
            }
        }
        transfer.copying = start.map(|(time, start)| time + start.elapsed());
        transfer.arrived += piece.len();
        let arrived = transfer.arrived;
        if let Some(time) = transfer.copying.filter(|_| arrived == envelope.bytes()) {
            self.on_timed(peer, &envelope, time);
        }
        Some((arrived, eager_bytes))
    }

    /// Whether a receive has its message, and its sender has been told so.
    #[inline(always)]
    pub fn is_received(&self, id: usize) -> bool {
        match &self.receives[id].stage {
            Stage::Posted(_) => false,
            Stage::Whole(_) => true,
            Stage::Matched(Transfer {
                opening,
                arrived,
                holds,
                ..
            }) => {
                // Otherwise its `CLEAR` may still be in the backlog.
                let is_told = || {
                    self.peers[opening.peer]
                        .backlog
                        .as_ref()
                        .is_none_or(|it| !it.owes_an_answer())
                };
                *arrived >= opening.envelope.bytes()
                    && *holds == 0
                    && (opening.offered_by.is_none() || is_told())
            }
        }
    }

    #[inline(always)]
    pub fn post_receive(
        &mut self,
        call: &'static str,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
    ) -> usize {
        let stage = Stage::Posted(self.posted.next_age());
        let id = self.receives.insert(Receive {
            call,
            origin,
            pattern,
            destination,
            stage,
        });
        if self.unmatched.is_empty() || !self.join_stored(id) {
            self.posted.push(pattern, id);
        }
        id
    }

    /// Takes over a receive that holds the first `arrived` bytes of a message which comes unasked, and fits.
    #[inline]
    pub fn adopt_receive(
        &mut self,
        call: &'static str,
        origin: Origin,
        destination: Destination,
        &opening: &Opening,
        arrived: usize,
    ) -> usize {
        let (peer, wanted) = (opening.peer, opening.eager_bytes);
        let stage = match arrived == wanted {
            true => Stage::Whole(opening.status(peer)),
            false => Stage::Matched(Transfer {
                opening,
                wanted,
                arrived,
                cleared: wanted,
                holds: 0,
                copying: None,
            }),
        };
        let id = self.receives.insert(Receive {
            call,
            origin,
            pattern: opening.pattern(),
            destination,
            stage,
        });
        if arrived < wanted {
            self.peers[peer].inflow = Inflow::Receive(id as u32);
        }
        id
    }

    /// Lets go of a receive that is done, or no longer posted.
    #[inline(always)]
    pub fn end_receive(&mut self, id: usize) {
        // Nothing else in it needs dropping.
        self.receives[id].origin = Origin::Named(0);
        self.receives.forget(id);
    }

    /// Gives a new receive its message if that has come already, and says whether it had.
    #[inline(never)]
    fn join_stored(&mut self, id: usize) -> bool {
        let Some(stored) = self.unmatched.take(&self.receives[id].pattern) else {
            return false;
        };
        let mut stored = self.unstore(stored);
        // The rank may be about to compute, and would tell the sender of a read's end only after that. So the sender
        // writes.
        if !self.peers[stored.opening.peer].is_near {
            stored.opening.source = Source::default();
        }
        RawSpan::during(&stored.data, |data| {
            let Opening { peer, envelope, .. } = &stored.opening;
            if self.trace.is_some() || !self.receives[id].take_whole(*peer, envelope, data) {
                self.join(id, &stored.opening, data);
            }
        });
        true
    }

    /// The commonest frame: a whole message that suits the oldest receive. Says whether this was one.
    #[inline(always)]
    pub(super) fn complete_oldest(
        &mut self,
        peer: usize,
        envelope: &Envelope,
        payload: RawSpan,
    ) -> bool {
        self.trace.is_none()
            && self.posted.take_oldest(
                #[inline(always)]
                |id| self.receives[id].take_whole(peer, envelope, payload),
            )
    }

    #[inline]
    pub(super) fn on_opening(
        &mut self,
        peer: usize,
        envelope: &Envelope,
        mut payload: RawSpan,
    ) -> Option<()> {
        let ordinal = self.trace.as_mut().map_or(0, |trace| trace.arrived(peer));
        let mut opening = Opening {
            ordinal,
            ..Opening::unasked(peer, *envelope)
        };
        if envelope.kind() != kind::START {
            let offer: Offer = payload.inspect(bytemuck::try_pod_read_unaligned).ok()?;
            (
                opening.offered_by,
                opening.eager_bytes,
                opening.source,
                payload,
            ) = (
                Some(offer.send),
                offer.eager_bytes as usize,
                offer.source,
                RawSpan::EMPTY,
            );
            if offer.loan != 0 {
                self.backlog(peer).to_claim = Some((opening, offer.loan));
                return Some(());
            }
        }
        (payload.len() <= opening.eager_bytes && opening.eager_bytes <= envelope.bytes())
            .then_some(())?;
        match self.posted.take(&opening.pattern()) {
            Some(id) => self.join(id, &opening, payload),
            None => self.store(opening, payload),
        }
        Some(())
    }

    /// Gives a receive its message, of which `data` has arrived so far.
    #[inline]
    pub(super) fn join(&mut self, id: usize, opening: &Opening, data: RawSpan) {
        let Destination {
            buffer,
            expected: mine,
            ..
        } = self.receives[id].destination;
        let (peer, is_suited) = (
            opening.peer,
            self.receives[id].destination.suits(&opening.envelope),
        );
        let wanted = if is_suited {
            opening.envelope.bytes().min(buffer.len())
        } else {
            0
        };
        self.receives[id].stage = Stage::Matched(Transfer {
            opening: *opening,
            wanted,
            arrived: 0,
            cleared: opening.eager_bytes,
            holds: opening.offered_by.is_some().into(),
            copying: (wanted == opening.envelope.bytes() && self.should_time(opening))
                .then_some(Duration::ZERO),
        });
        self.accept(id, None, data);
        if !is_suited && opening.envelope.is_collective() {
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
                theirs += &format!(
                    " and sent {}",
                    message.envelope.element().amount(message.envelope.bytes())
                );
                format!(
                    "{} and expected {}",
                    mine.call_words(),
                    mine.element().amount(mine.bytes())
                )
            }
            Some(mine) => mine.call_words(),
            None => "nothing that matches it".into(),
        };
        self.fail(
            ErrorKind::CollectiveMismatch,
            diagnosis::mismatched((self.rank, &mine), (message.peer, &theirs)),
        );
    }

    pub(super) fn on_more(&mut self, peer: usize, payload: RawSpan) -> Option<()> {
        let (arrived, eager_bytes) = match self.peers[peer].inflow {
            Inflow::Nowhere => return Some(()),
            // Whatever is cleared comes after the eager part, so that is all that has arrived.
            Inflow::Receive(id) => self.accept(id as usize, None, payload)?,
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

    pub(super) fn on_placed(
        &mut self,
        peer: usize,
        id: usize,
        window: u32,
        bytes: usize,
    ) -> Option<()> {
        let (transfer, _) = self
            .receives
            .get_mut(id)?
            .transfer()
            .filter(|(transfer, _)| transfer.holds > 0)?;
        transfer.arrived = transfer.arrived.checked_add(bytes)?;
        self.backlog(peer).finished_windows.push((id, window));
        Some(())
    }

    pub(super) fn on_get_done(&mut self, id: usize) {
        let Some((transfer, _)) = self.receives[id].transfer() else {
            return;
        };
        let Opening {
            peer,
            envelope,
            offered_by: Some(send),
            ..
        } = transfer.opening
        else {
            return;
        };
        transfer.finish_clearing(envelope.bytes());
        self.gets -= 1;
        let backlog = self.backlog(peer);
        backlog.open_windows = backlog.open_windows.saturating_sub(1);
        backlog.control.push_back((
            header(kind::TAKEN, send as usize, [id, 0, envelope.bytes()]),
            None,
        ));
    }

    /// Clears as much of the offered messages from `peer` as there are windows for. Without any, it asks for frames.
    pub(super) fn clear_receives(
        &mut self,
        peer: usize,
        backlog: &mut Backlog,
        fabric: &mut Fabric,
    ) -> Result<(), Fault> {
        for (id, window) in backlog.finished_windows.drain(..) {
            fabric.withdraw(peer, window);
            if let Some((transfer, _)) = self.receives.get_mut(id).and_then(Receive::transfer) {
                transfer.holds = transfer.holds.saturating_sub(1);
            }
            backlog.open_windows = backlog.open_windows.saturating_sub(1);
        }
        while let Some(&id) = backlog.to_clear.front() {
            let Some((transfer, destination)) = self.receives[id].transfer() else {
                break;
            };
            let Opening {
                envelope,
                offered_by: Some(send),
                source,
                ..
            } = transfer.opening
            else {
                break;
            };
            let rest = transfer.cleared..envelope.bytes();
            let may_expose = rest.len() > rmpi_transport::tuning::ALWAYS_EAGER_BYTES
                && transfer.wanted == rest.end
                && destination.fold.is_none();
            if may_expose && source.address != 0 && fabric.shares_memory(peer) {
                backlog.to_clear.pop_front();
                self.fetch(id, backlog, fabric)?;
                continue;
            }
            // Another peer's window is not worth waiting for, since that rank may be computing.
            let will_have_room =
                backlog.open_windows > 0 || self.gets > 0 && !fabric.shares_memory(peer);
            if may_expose && source.address != 0 && rest.start == 0 {
                match fabric.get(
                    peer,
                    (source.address, source.key),
                    destination.buffer.part(rest.clone()),
                    id,
                )? {
                    Bulk::Started(_) => {
                        (backlog.open_windows, self.gets) =
                            (backlog.open_windows + 1, self.gets + 1);
                        backlog.to_clear.pop_front();
                        continue;
                    }
                    Bulk::Full if will_have_room => break,
                    _ => {}
                }
            }
            let window = may_expose
                .then(|| fabric.expose(peer, destination.buffer.part(rest.clone())))
                .flatten();
            if may_expose && window.is_none() && will_have_room {
                break; // This goes on when one of them is finished.
            }
            let bytes = window.map_or(rest.len(), |window| window.bytes as usize);
            backlog.control.push_back((
                header(kind::CLEAR, send as usize, [id, rest.start, bytes]),
                window,
            ));
            backlog.open_windows += usize::from(window.is_some());
            transfer.holds += usize::from(window.is_some());
            transfer.cleared += bytes;
            if transfer.cleared == rest.end {
                transfer.finish_clearing(0);
                backlog.to_clear.pop_front();
            }
        }
        Ok(())
    }
}
