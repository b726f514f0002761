//! Blocking receives that take their message straight from its sender's queue, past the matching and the general poll.

use rmpi_transport::tuning::SHM_MIN_PIECE_BYTES;

use crate::envelope::{Envelope, kind};
use crate::matching::Pattern;
use crate::messages::{Opening, Origin};
use crate::tuning::DIRECT_POLLS;
use crate::{Destination, Engine, Request, Result};

impl Engine {
    /// Whether nothing else might have a claim to the next message of `pattern`, or need attention.
    #[inline(always)]
    fn is_calm(&mut self, pattern: Pattern) -> bool {
        let messages = &mut self.messages;
        messages.receives.is_empty()
            && messages.sends.is_empty()
            && messages.backlogged.is_empty()
            && !self.is_unusual
            && self.running.is_empty()
            && (messages.unmatched.is_empty()
                || !messages.has_unmatched(pattern.context, pattern.source, pattern.tag))
    }

    /// A second try at [`Self::receive_directly`] for ranks that share cores, once the sender has had a turn.
    #[inline]
    pub(crate) fn receive_after_yielding(
        &mut self,
        pattern: Pattern,
        destination: &Destination,
    ) -> Option<(u32, usize)> {
        let peer = pattern.source? as usize;
        if !(self.fabric.is_crowded() && self.is_calm(pattern) && self.fabric.is_silent(peer)) {
            return None;
        }
        self.give_way_to(peer);
        self.receive_directly(pattern, destination)
    }

    /// The fast path: takes a short message straight from its sender's queue, with no request. It gives up, having
    /// done nothing, unless all is calm and the message comes soon.
    #[inline(always)]
    pub(crate) fn receive_directly(
        &mut self,
        pattern: Pattern,
        destination: &Destination,
    ) -> Option<(u32, usize)> {
        if !self.is_calm(pattern) {
            return None;
        }
        let (peer, mut got) = (pattern.source? as usize, (0, 0));
        let is_taken = self.fabric.take_from(
            peer,
            self.direct_polls(),
            #[inline(always)]
            |header, payload| {
                got = (header.label, payload.len());
                destination.take_whole(pattern.tag, &Envelope(*header), payload)
            },
        );
        if is_taken {
            self.messages.peers[peer].unheard_bytes = 0;
        }
        is_taken.then_some(got)
    }

    #[inline(always)]
    fn direct_polls(&self) -> u32 {
        if self.fabric.is_crowded() {
            1
        } else {
            DIRECT_POLLS
        }
    }

    /// [`Self::post_receive`] for a rank that has nothing to do but wait. It first takes what it can of a message that
    /// comes unasked in several pieces.
    #[inline(always)]
    pub(crate) fn post_awaited_receive(
        &mut self,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
    ) -> Result<Request> {
        if destination.buffer.len() > SHM_MIN_PIECE_BYTES
            && let Some((opening, arrived)) = self.take_pieces(pattern, &destination)
        {
            let id =
                self.messages
                    .adopt_receive(self.call.name, origin, destination, &opening, arrived);
            return Ok(Request::Receive(id));
        }
        self.post_receive(origin, pattern, destination)
    }

    /// Gives the message that has begun to arrive, if one has, and how much has. It stops at a pause or another frame.
    #[inline(never)]
    fn take_pieces(
        &mut self,
        pattern: Pattern,
        destination: &Destination,
    ) -> Option<(Opening, usize)> {
        if !self.is_calm(pattern) {
            return None;
        }
        let (peer, polls, mut begun) = (pattern.source? as usize, self.direct_polls(), None);
        self.fabric.take_from(peer, polls, |header, piece| {
            let opening = Opening::unasked(peer, Envelope(*header));
            if destination.takes_unasked(pattern.tag, &opening.envelope)
                && piece.len() <= opening.eager_bytes
                && !self.messages.should_time(&opening)
            {
                destination.store(0, piece);
                begun = Some((opening, piece.len()));
            }
            begun.is_some()
        });
        let (opening, mut arrived) = begun?;
        while arrived < opening.eager_bytes
            && self.fabric.take_from(peer, polls, |header, piece| {
                let is_next = header.detail as u8 == kind::MORE
                    && piece.len() <= opening.eager_bytes - arrived;
                if is_next {
                    destination.store(arrived, piece);
                    arrived += piece.len();
                }
                is_next
            })
        {}
        self.messages.peers[peer].unheard_bytes = 0;
        Some((opening, arrived))
    }
}
