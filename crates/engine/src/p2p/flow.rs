//! Unexpected messages, and the flow control that keeps them within a budget.
//!
//! A receiver that is over its budget throttles each sender whose message it has to keep, and that sender then sends
//! only RTSs. Those are always kept, so every message stays matchable.

use rmpi_transport::Span;

use super::P2p;
use super::arrival::{Arrival, Kind, MAX_OVERHEAD_BYTES, Unexpected};
use super::destination::Destination;
use super::peer::Fragments;
use crate::envelope::{Envelope, PROBED_CONTEXT};
use crate::error::Error;
use crate::matching::Pattern;
use crate::packet::{Outcome, Packet, Part};
use crate::request::Request;
use crate::status::Status;
use crate::tuning::UNHEARD_BYTES;

/// The sender's end.
impl P2p {
    pub(super) fn may_send_eagerly(&self, peer: usize) -> bool {
        !self.is_eager_forbidden && !self.is_throttled_by(peer)
    }

    pub fn is_throttled_by(&self, peer: usize) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.is_throttling)
    }

    /// Counts a message to `peer` that has been posted as `request`, and says whether it is time to poll. A rank that only
    /// sends would never learn that it is throttled.
    #[inline(always)]
    pub fn must_listen_after(&mut self, peer: usize, mut bytes: usize, request: Request) -> bool {
        if matches!(request, Request::Send(id) if self.sends[id].offset == 0 && self.sends[id].needs_receive())
        {
            bytes = 0;
        }
        let unheard_bytes = &mut self.peer(peer).unheard_bytes;
        *unheard_bytes += bytes + MAX_OVERHEAD_BYTES;
        let must_listen = *unheard_bytes > UNHEARD_BYTES;
        if must_listen {
            *unheard_bytes = 0;
        }
        must_listen
    }
}

/// The receiver's end.
impl P2p {
    /// Keeps a message that has no receive, and of which `fragment` has come.
    pub(super) fn keep_unexpected(&mut self, arrival: Arrival, fragment: Span) {
        let Arrival { peer, envelope, .. } = arrival;
        if envelope.is_collective()
            && let Err(error) = self.mismatches.check_message(peer, &envelope)
        {
            self.fail(error);
        }
        let missing = arrival.eager_bytes() - fragment.len();
        if self.contexts.is_dead(envelope.context()) {
            return self.drop_stray(&arrival, missing);
        }
        let record = self.make_record(arrival, fragment);
        let id = self.unexpected.push(envelope.pattern(peer), record);
        if missing > 0 {
            self.peers[peer].fragments = Fragments::Unexpected(id);
        }
        if arrival.is_prompt() {
            self.unfetched.push(id);
        }
        self.check_budget(peer);
    }

    /// Keeps a message that has come back from a receive, in the place that it would have had.
    pub(super) fn keep_again(&mut self, arrival: Arrival) {
        let record = self.make_record(arrival, Span::EMPTY);
        let age = |number: u32| self.arrivals.wrapping_sub(number);
        let is_older =
            |pattern, other: &Unexpected| age(other.arrival(pattern).number) > age(arrival.number);
        let pattern = arrival.envelope.pattern(arrival.peer);
        self.unexpected.insert(pattern, record, is_older);
        self.check_budget(arrival.peer);
    }

    #[inline]
    fn make_record(&mut self, arrival: Arrival, fragment: Span) -> Unexpected {
        let record = Unexpected::new(arrival, fragment, &mut self.budget.spares);
        self.budget.allocated_bytes += record.allocated_bytes();
        self.budget.of_collectives += usize::from(arrival.envelope.is_collective());
        self.news += 1;
        record
    }

    /// Throttles `peer`, whose message has been kept, if the budget is used up.
    #[inline]
    fn check_budget(&mut self, peer: usize) {
        if self.unexpected_bytes() > self.budget.limit && !self.peers[peer].is_throttled {
            self.budget.throttled.push(peer);
            self.throttle(peer, true);
        }
    }

    /// Counts `bytes` that are kept for a message of `peer` outside its record, until [`Self::refund`].
    pub(super) fn charge(&mut self, peer: usize, bytes: usize) {
        self.budget.allocated_bytes += bytes;
        self.check_budget(peer);
    }

    #[inline]
    pub(super) fn refund(&mut self, bytes: usize) {
        self.budget.allocated_bytes -= bytes;
        // The throttle ends only at half the budget, or each message near the limit would cost two packets.
        while !self.budget.throttled.is_empty()
            && self.unexpected_bytes() <= self.budget.limit / 2
            && let Some(peer) = self.budget.throttled.pop()
        {
            self.throttle(peer, false);
        }
    }

    fn unexpected_bytes(&self) -> usize {
        self.unexpected.bytes() + self.budget.allocated_bytes
    }

    fn throttle(&mut self, peer: usize, is_on: bool) {
        self.peers[peer].is_throttled = is_on;
        self.tell(peer, Packet::Throttle { is_on });
    }

    #[inline]
    fn remove_unexpected(&mut self, id: usize) -> (Arrival, Unexpected) {
        let (pattern, record) = self.unexpected.remove(id);
        let arrival = record.arrival(pattern);
        self.budget.of_collectives -= usize::from(arrival.envelope.is_collective());
        self.refund(record.allocated_bytes());
        (arrival, record)
    }

    /// Gives a new receive its message if that has come already, and says whether it had.
    #[inline(never)]
    pub(super) fn match_unexpected(&mut self, receive: usize) -> bool {
        let Some(id) = self.unexpected.find(&self.receives[receive].pattern) else {
            return false;
        };
        let (arrival, record) = self.remove_unexpected(id);
        self.on_match(receive, &arrival, record.data().into());
        self.budget.recycle(record);
        true
    }

    /// Stores an unexpected message, if it is whole, suits `destination`, and leaves nothing to answer. The status has a
    /// world rank.
    #[inline(never)]
    pub fn take_unexpected(&mut self, id: usize, destination: Destination) -> Option<Status> {
        let (pattern, record) = self.unexpected.get(id);
        let (envelope, data) = record.plain_eager(pattern)?;
        if !self.budget.throttled.is_empty()
            || !destination.take_whole(None, &envelope.0, data.into())
        {
            return None;
        }
        let status = Status {
            source: pattern.source? as usize,
            tag: envelope.tag(),
            bytes: data.len(),
        };
        self.budget.allocated_bytes -= record.allocated_bytes();
        self.budget.of_collectives -= usize::from(envelope.is_collective());
        self.budget.recycle(self.unexpected.remove(id).1);
        Some(status)
    }

    /// The message that a receive of `pattern` would get, if it has come.
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Arrival> {
        let id = self.unexpected.find(pattern)?;
        let (pattern, record) = self.unexpected.get(id);
        Some(record.arrival(pattern))
    }

    /// Hides the message that a receive of `pattern` would get from all receives but one of the pattern returned.
    pub fn set_aside(&mut self, pattern: &Pattern) -> Option<Pattern> {
        let id = self.unexpected.find(pattern)?;
        let (found, record) = self.unexpected.remove(id);
        self.probed = self.probed.wrapping_add(1);
        let hidden = Pattern {
            context: PROBED_CONTEXT,
            tag: Some(self.probed),
            ..found
        };
        let is_partial = record.missing() > 0;
        let is_prompt = record.arrival(found).is_prompt();
        let id = self.unexpected.push(hidden, record);
        if is_partial {
            self.peers[found.source? as usize].fragments = Fragments::Unexpected(id);
        }
        self.unfetched.extend(is_prompt.then_some(id));
        Some(hidden)
    }

    /// Drops the message of `send` from `peer`, and says so, unless a receive or a matched probe has it.
    pub(super) fn on_cancel(&mut self, peer: usize, send: u32, context: u64) {
        if let Some(part) = self.budget.unanswered.remove(&(peer, send)) {
            let outcome = Outcome::Cancelled;
            return self.tell(
                peer,
                Packet::Fin {
                    send,
                    part,
                    outcome,
                },
            );
        }
        let found = self.unexpected.find_any(|pattern, record| {
            (pattern.context, pattern.source) == (context, Some(peer as u32))
                && record.arrival(pattern).send() == Some(send)
        });
        let Some(id) = found else { return };
        let (arrival, record) = self.remove_unexpected(id);
        self.discard(&arrival, record.missing(), Outcome::Cancelled);
    }

    /// Throws a message away, of which `missing` bytes are still to come, and lets its send end.
    fn discard(&mut self, arrival: &Arrival, missing: usize, outcome: Outcome) {
        if missing > 0 {
            self.peers[arrival.peer].fragments = Fragments::Stray(missing);
        }
        let part = Part::first(arrival.envelope.bytes() - arrival.eager_bytes());
        match (arrival.kind, arrival.send()) {
            (Kind::Relayed(relay), _) => self.abandon_relay(relay),
            (_, Some(send)) if outcome == Outcome::Cancelled || arrival.is_prompt() => {
                let fin = Packet::Fin {
                    send,
                    part,
                    outcome,
                };
                self.tell(arrival.peer, fin);
            }
            // Any other send may end only once it is received, so it waits, and a diagnosis shows that.
            (_, Some(send)) => _ = self.budget.unanswered.insert((arrival.peer, send), part),
            (_, None) => {}
        }
    }

    /// Gives a receive the tag that its message had before it was set aside.
    pub fn restore_tag(&mut self, receive: usize, tag: u32) {
        self.receives[receive].status.tag = tag;
    }

    /// Every unexpected message, in the order of arrival.
    pub fn unexpected(&self) -> impl Iterator<Item = Arrival> {
        self.unexpected
            .iter()
            .map(|(pattern, record)| record.arrival(pattern))
    }

    /// The budget, if it is used up.
    pub fn exhausted_budget(&self) -> Option<usize> {
        (!self.budget.throttled.is_empty()).then_some(self.budget.limit)
    }
}

/// Messages that show a mistake of the program.
impl P2p {
    /// Notes that this rank begins a collective, and compares that with what has come for it already.
    #[inline(always)]
    pub fn begin_collective(&mut self, call: &Envelope) -> Result<(), Error> {
        self.mismatches.remember(call);
        if self.budget.of_collectives > 0 {
            self.check_early_message()
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn check_early_message(&mut self) -> Result<(), Error> {
        let mine = self.mismatches.latest();
        if let Some(early) = self.probe(&Pattern {
            context: mine.context(),
            source: None,
            tag: Some(mine.tag()),
        }) && !early.envelope.is_same_call(&mine)
        {
            return Err(self
                .mismatches
                .error(early.peer, &early.envelope, Some(mine)));
        }
        Ok(())
    }

    /// The error of a collective for which `peer` has passed `theirs`, and this rank `mine`.
    pub fn mismatch(&self, peer: usize, theirs: &Envelope, mine: Option<Envelope>) -> Error {
        let mine = mine.filter(|mine| mine.tag() == theirs.tag());
        self.mismatches.error(peer, theirs, mine)
    }

    /// Drops a message that no receive can ever take, and of which `missing` bytes are still to come.
    fn drop_stray(&mut self, arrival: &Arrival, missing: usize) {
        let Arrival { peer, envelope, .. } = *arrival;
        self.discard(arrival, missing, Outcome::Unexpected);
        if envelope.is_collective() {
            self.fail(self.mismatches.stray_error(peer, &envelope));
        } else {
            self.strays.count(peer, &envelope);
        }
    }

    fn drop_unexpected(&mut self, id: usize) {
        let (arrival, record) = self.remove_unexpected(id);
        self.drop_stray(&arrival, record.missing());
    }

    /// Drops what has come for communicators that the program has dropped.
    pub fn drop_orphans(&mut self) {
        while let Some(context) = self.contexts.next_dropped() {
            for context in [context, context + 1] {
                while let Some(id) = self.unexpected.find(&Pattern {
                    context,
                    source: None,
                    tag: None,
                }) {
                    self.drop_unexpected(id);
                }
            }
        }
    }

    /// Drops all that has come, when the rank leaves. Returns how many messages were never received, and the first.
    pub fn drop_all_unexpected(&mut self) -> Option<(u64, String)> {
        while let Some(id) = self.unexpected.oldest() {
            self.drop_unexpected(id);
        }
        self.strays.take()
    }
}
