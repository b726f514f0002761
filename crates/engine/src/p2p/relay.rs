//! A relay holds a message that one receive takes, and hands on to another. The message stays matchable all the while.
//!
//! That serves a receive that the program gives up after it has matched. It also serves a [prompt](Source::Prompt)
//! message without a receive, which the rank fetches with a receive of its own.

use rmpi_transport::{RawSpanMut, Span};

use super::P2p;
use super::arrival::{Arrival, Kind};
use super::destination::Destination;
use super::request::{Origin, Relay, Stage};
use super::state::RecvState;
use crate::envelope::Envelope;
use crate::packet::Outcome;
#[cfg(doc)]
use crate::packet::Source;
use crate::tuning::FETCH_ROUNDS;

impl P2p {
    fn add_relay(&mut self, peer: usize, bytes: usize, data: Option<Vec<u8>>) -> usize {
        self.charge(peer, bytes);
        let stage = Stage::Arriving(None);
        self.relays.insert(Relay { bytes, data, stage })
    }

    fn remove_relay(&mut self, relay: usize) -> Vec<u8> {
        let Relay { bytes, data, .. } = self.relays.remove(relay);
        self.refund(bytes);
        data.unwrap_or_default()
    }

    /// How many frames have come since the message that a receive has matched.
    pub fn age_of_match(&self, id: usize) -> u32 {
        self.arrivals.wrapping_sub(self.receives[id].number)
    }

    /// Leaves the message of a receive that has matched for the next receive, unless it is too long or of the wrong type.
    /// The receive goes on until it has all the data, and must be ended as usual.
    pub fn give_back(&mut self, id: usize) {
        let receive = &self.receives[id];
        if receive.has_failed() || receive.status.is_cancelled() {
            return;
        }
        let (status, is_done) = (receive.status, receive.state == RecvState::Done);
        let context = receive.pattern.context;
        let envelope = Envelope::new(context, status.tag, receive.element, status.bytes);
        let number = receive.number;
        let awaited = self.receives[id].inflow.as_mut();
        let relay = if let Some(relay) = awaited.and_then(|inflow| inflow.awaits.take()) {
            self.relays[relay].stage = Stage::Arriving(None);
            self.on_arrived(id, status.bytes);
            relay
        } else {
            let relay = self.add_relay(status.source, status.bytes, None);
            match is_done {
                true => self.feed_relay(id, relay),
                false => self.inflow(id).feeds = Some(relay),
            }
            relay
        };
        let arrival = Arrival {
            peer: status.source,
            envelope,
            kind: Kind::Relayed(relay),
            ordinal: 0,
            number,
        };
        match self.posted.take(&envelope.pattern(status.source)) {
            Some(next) => self.on_match(next, &arrival, Span::EMPTY),
            None => self.keep_again(arrival),
        }
    }

    /// Ends a round of progress. Once the rank has been idle for a while, it starts to read the prompt messages that have
    /// no receive, so that their sends can end. Until then the program may still post those. Says whether to poll on.
    #[inline(always)]
    pub fn fetch_prompt(&mut self, has_moved: bool) -> bool {
        !self.unfetched.is_empty() && self.fetch_if_idle(has_moved)
    }

    #[inline(never)]
    fn fetch_if_idle(&mut self, has_moved: bool) -> bool {
        while self
            .unfetched
            .pop_if(|id| !self.unexpected.contains(*id))
            .is_some()
        {}
        self.idle_rounds = if has_moved { 0 } else { self.idle_rounds + 1 };
        if self.idle_rounds < FETCH_ROUNDS {
            return !self.unfetched.is_empty();
        }
        let mut has_fetched = false;
        while let Some(id) = self.unfetched.pop() {
            has_fetched |= self.unexpected.contains(id) && self.fetch(id);
        }
        has_fetched
    }

    #[cold]
    fn fetch(&mut self, unexpected: usize) -> bool {
        let (pattern, record) = self.unexpected.get(unexpected);
        let arrival = record.arrival(pattern);
        if !arrival.is_prompt() {
            return false;
        }
        let mut data = vec![0; arrival.envelope.bytes()];
        // SAFETY: the relay keeps the vector, and leaves it alone until this receive is done.
        let buffer = unsafe { RawSpanMut::of(&mut data) };
        let relay = self.add_relay(arrival.peer, buffer.len(), Some(data));
        self.unexpected.get_mut(unexpected).set_relay(relay);
        // Until now the record has counted for the data.
        self.refund(buffer.len());
        let destination = Destination::of_step(buffer, &arrival.envelope, None);
        let id = self.add_receive("a fetch", Origin::Named(0), pattern, destination, None);
        // The timeline shows it as matched only when the program's receive takes it.
        let ordinal = 0;
        self.on_match(id, &Arrival { ordinal, ..arrival }, Span::EMPTY);
        self.inflow(id).feeds = Some(relay);
        self.rendezvous(id).outcome = Outcome::Unexpected;
        true
    }

    /// Takes the data of the relay's first receive, which is done.
    #[cold]
    pub(super) fn feed_relay(&mut self, id: usize, relay: usize) {
        let Relay { bytes, data, stage } = &mut self.relays[relay];
        let is_fetch = data.is_some();
        data.get_or_insert_with(|| self.receives[id].destination.contents(*bytes));
        match std::mem::replace(stage, Stage::Arrived) {
            Stage::Arriving(Some(next)) => self.hand_on(relay, next),
            Stage::Abandoned => drop(self.remove_relay(relay)),
            Stage::Arriving(None) | Stage::Arrived => {}
        }
        if is_fetch {
            self.forget_receive(id);
        }
    }

    pub(super) fn on_relay_matched(&mut self, id: usize, relay: usize) {
        self.inflow(id).missing = self.relays[relay].bytes;
        if self.relays[relay].stage == Stage::Arrived {
            return self.hand_on(relay, id);
        }
        self.relays[relay].stage = Stage::Arriving(Some(id));
        self.inflow(id).awaits = Some(relay);
    }

    fn hand_on(&mut self, relay: usize, id: usize) {
        let data = self.remove_relay(relay);
        self.inflow(id).awaits = None;
        self.store(id, 0, data[..].into());
    }

    pub(super) fn abandon_relay(&mut self, relay: usize) {
        match self.relays[relay].stage {
            Stage::Arrived => drop(self.remove_relay(relay)),
            _ => self.relays[relay].stage = Stage::Abandoned,
        }
    }
}
