//! Messages that have come before their receive: their store, its budget, and those that no receive will ever take.

use smallvec::SmallVec;

use super::receive::Opening;
use super::{Inflow, Messages};
use crate::RawSpan;
use crate::envelope::{Envelope, header, kind};
use crate::matching::Pattern;
use crate::tuning::{REMEMBERED_CALLS, UNMATCHED_OVERHEAD_BYTES};

pub struct Stored {
    pub opening: Opening,
    /// What has arrived of the eager part.
    pub data: SmallVec<[u8; 64]>,
}

/// How many messages were never received, and the first of them in words.
pub type Strays = Option<(u64, String)>;

impl Messages {
    pub(super) fn store(&mut self, opening: Opening, payload: RawSpan) {
        let peer = opening.peer;
        if opening.envelope.is_collective() {
            self.check_against_own_call(&opening);
        }
        if self.contexts.is_dead(opening.envelope.context()) {
            return self.count_stray(&opening);
        }
        let mut data = SmallVec::with_capacity(
            opening
                .eager_bytes
                .min(rmpi_transport::tuning::TCP_EAGER_BYTES),
        );
        payload.inspect(|payload| data.extend_from_slice(payload));
        let id = self.stored.insert(Stored { opening, data });
        self.unmatched.push(opening.pattern(), id);
        if payload.len() < opening.eager_bytes {
            self.peers[peer].inflow = Inflow::Stored(id as u32);
        }
        self.stored_of_collectives += usize::from(opening.envelope.is_collective());
        self.stored_bytes += opening.eager_bytes + UNMATCHED_OVERHEAD_BYTES;
        if self.stored_bytes > self.budget && !self.peers[peer].is_throttled {
            self.throttled.push(peer);
            self.throttle(peer, true);
        }
    }

    /// It takes the parts of a pattern, which then stay in the caller's registers.
    #[inline(never)]
    pub fn has_unmatched(&mut self, context: u64, source: Option<u32>, tag: Option<u32>) -> bool {
        self.unmatched
            .find(&Pattern {
                context,
                source,
                tag,
            })
            .is_some()
    }

    /// Takes a message out of the store. It must have left the queue already.
    pub(super) fn unstore(&mut self, id: usize) -> Stored {
        let stored = self.stored.remove(id);
        if stored.data.len() < stored.opening.eager_bytes {
            self.peers[stored.opening.peer].inflow = Inflow::Nowhere;
        }
        self.stored_of_collectives -= usize::from(stored.opening.envelope.is_collective());
        self.stored_bytes -= stored.opening.eager_bytes + UNMATCHED_OVERHEAD_BYTES;
        // Waiting for half saves a pair of frames for each message near the limit.
        while self.stored_bytes <= self.budget / 2
            && let Some(peer) = self.throttled.pop()
        {
            self.throttle(peer, false);
        }
        stored
    }

    fn throttle(&mut self, peer: usize, is_on: bool) {
        self.peers[peer].is_throttled = is_on;
        let signal = header(if is_on { kind::THROTTLE } else { kind::RESUME }, 0, [0; 3]);
        self.backlog(peer).control.push_back((signal, None));
    }

    /// Notes that this rank begins a collective, and says whether something may have come for it already.
    #[inline(always)]
    pub fn begin_call(&mut self, envelope: &Envelope) -> bool {
        // By fields, and without the message's length: see `Writer::publish` for what a wider load would cost.
        let (noted, call) = (
            &mut self.calls[self.call_count % REMEMBERED_CALLS].0,
            &envelope.0,
        );
        (noted.label, noted.words[0], noted.detail, noted.words[2]) =
            (call.label, call.words[0], call.detail, call.words[2]);
        self.call_count += 1;
        self.stored_of_collectives > 0
    }

    /// Compares the latest collective with what has come for it.
    #[inline(never)]
    pub fn check_early_message(&mut self) {
        let mine = self.calls[(self.call_count - 1) % REMEMBERED_CALLS];
        let early = self.unmatched.find(&Pattern {
            context: mine.context(),
            source: None,
            tag: Some(mine.tag()),
        });
        if let Some(opening) = early.map(|entry| self.stored[entry.id].opening)
            && !opening.envelope.is_same_call(&mine)
        {
            self.fail_mismatch(&opening, Some(mine));
        }
    }

    /// This rank's own arguments to the collective that `message` belongs to.
    fn own_call(&self, message: &Envelope) -> Option<Envelope> {
        let ages = (self.call_count.saturating_sub(REMEMBERED_CALLS)..self.call_count).rev();
        let calls = ages
            .map(|age| &self.calls[age % REMEMBERED_CALLS])
            .filter(|call| call.context() == message.context());
        let mut not_earlier =
            calls.take_while(|call| call.tag().wrapping_sub(message.tag()) as i32 >= 0);
        not_earlier
            .find(|call| call.tag() == message.tag())
            .copied()
    }

    fn check_against_own_call(&mut self, message: &Opening) {
        if let Some(mine) = self
            .own_call(&message.envelope)
            .filter(|mine| !mine.is_same_call(&message.envelope))
        {
            self.fail_mismatch(message, Some(mine));
        }
    }

    fn count_stray(&mut self, message: &Opening) {
        let envelope = &message.envelope;
        if envelope.is_collective() {
            // With equal arguments, only the counts of a variable-count call can have differed.
            return self.fail_mismatch(
                message,
                self.own_call(envelope).map(|mine| mine.with_bytes(0)),
            );
        }
        let words = || {
            let amount = envelope.element().amount(envelope.bytes());
            format!(
                "{amount} from rank {} to rank {}, tag {}",
                message.peer,
                self.rank,
                envelope.tag()
            )
        };
        self.strays.get_or_insert_with(|| (0, words())).0 += 1;
    }

    /// Discards what has come for communicators that have been dropped.
    pub fn forget_dropped(&mut self) {
        while let Some(context) = self.contexts.bury() {
            [context, context + 1]
                .into_iter()
                .for_each(|context| self.discard(context));
        }
    }

    /// Discards all that has come, when the rank leaves.
    pub fn forget_all(&mut self) {
        while let Some((_, stored)) = self.stored.iter().next() {
            self.discard(stored.opening.envelope.context());
        }
    }

    fn discard(&mut self, context: u64) {
        while let Some(id) = self.unmatched.take(&Pattern {
            context,
            source: None,
            tag: None,
        }) {
            let stored = self.unstore(id);
            self.count_stray(&stored.opening);
        }
    }
}
