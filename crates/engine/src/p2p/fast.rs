//! The short cut for a small message: straight to the transport, and straight from it into its receive's buffer.
//!
//! Each function either does just what the general path would, or declines having done nothing.

use rmpi_transport::{Fault, Header, MIN_EAGER_BYTES, Payload, Peeked, Router, Span, Transport};

use super::P2p;
use super::destination::Destination;
use super::request::{Outgoing, Receive, SendMode};
use super::state::{RecvState, State};
use crate::envelope::Envelope;
use crate::matching::Pattern;
use crate::request::Request;
use crate::status::Status;

/// See [`P2p::short_cut`].
pub enum ShortCut {
    /// Its message has come, and has this id.
    Unexpected(usize),
    /// It may watch its sender's queue: nothing else needs progress, or has a claim to its message.
    Peek,
    None,
}

impl P2p {
    /// Starts a send. A small one needs no record, if nothing is queued before it and the transport has room.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        router: &mut Router,
        call: &'static str,
        message: Outgoing,
    ) -> Result<Request, Fault> {
        let are_sends_watched = self.are_sends_watched;
        let peer = self.peer(message.peer);
        peer.sent_bytes += message.data.len() as u64;
        let is_clear = !(are_sends_watched | peer.is_throttling | peer.is_backlogged);
        let mut sent = None;
        if let Some(bytes) = message.data.contiguous()
            && bytes.len() <= MIN_EAGER_BYTES
            && message.mode == SendMode::Standard
            && is_clear
        {
            sent = router.send(
                message.peer,
                &message.envelope.0,
                Payload::Contiguous(bytes),
            )?;
            if sent == Some(bytes.len()) {
                return Ok(Request::Done);
            }
        }
        // A copy, made only here. Passing `message` itself would put it in memory on the fast path too.
        let Outgoing {
            peer,
            envelope,
            data,
            mode,
            is_overlapped,
        } = message;
        let envelope = envelope.with_bytes(data.len());
        self.queue_send(
            router,
            call,
            Outgoing {
                peer,
                envelope,
                data,
                mode,
                is_overlapped,
            },
            sent,
        )
    }

    /// The commonest frame: a whole message that suits the oldest receive. Says whether this was one.
    #[inline(always)]
    pub(super) fn complete_oldest(&mut self, peer: usize, header: &Header, payload: Span) -> bool {
        let mut owner = None;
        let is_taken = self.trace.is_none()
            && self.posted.take_oldest(
                #[inline(always)]
                |id| {
                    owner = self.receives[id].owner;
                    self.receives[id].take_whole(peer, header, payload, self.arrivals)
                },
            );
        if is_taken {
            self.on_done(owner);
        }
        is_taken
    }

    /// What a blocking receive can do without a record.
    #[inline(always)]
    pub fn short_cut(&mut self, pattern: Pattern) -> ShortCut {
        let is_idle = !self.has_work();
        if !self.unexpected.is_empty()
            && let Some(id) = self.find_unexpected(pattern.context, pattern.source, pattern.tag)
        {
            ShortCut::Unexpected(id)
        } else if is_idle {
            ShortCut::Peek
        } else {
            ShortCut::None
        }
    }

    /// It takes the parts of a pattern, which then stay in the caller's registers.
    #[inline(never)]
    fn find_unexpected(
        &mut self,
        context: u64,
        source: Option<u32>,
        tag: Option<u32>,
    ) -> Option<usize> {
        self.unexpected.find(&Pattern {
            context,
            source,
            tag,
        })
    }

    /// One try of such a receive, at the head of its sender's queue. If that is taken, `status` gets its tag and length.
    #[inline(always)]
    pub fn receive_at_once(
        &mut self,
        router: &mut Router,
        peer: usize,
        retries: u32,
        tag: Option<u32>,
        destination: &Destination,
        status: &mut Status,
    ) -> Peeked {
        let peeked = router.peek(
            peer,
            retries,
            #[inline(always)]
            |header, payload| {
                status.tag = header.label;
                status.bytes = payload.len();
                destination.take_whole(tag, header, payload)
            },
        );
        if peeked == Peeked::Taken {
            self.peer(peer).unheard_bytes = 0;
        }
        peeked
    }
}

impl Receive {
    /// Completes a posted receive with a frame, if [`Destination::take_whole`] takes that.
    #[inline(always)]
    fn take_whole(&mut self, peer: usize, header: &Header, payload: Span, number: u32) -> bool {
        let is_taken = self.pattern.source.unwrap_or(peer as u32) == peer as u32
            && self
                .destination
                .take_whole(self.pattern.tag, header, payload);
        if is_taken {
            self.status = Status {
                source: peer,
                tag: header.label,
                bytes: payload.len(),
            };
            self.element = Envelope(*header).element();
            self.number = number;
            self.state.go(RecvState::Done);
        }
        is_taken
    }
}
