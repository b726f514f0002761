//! What a rank keeps for each rank of its node, and how it finds a frame's payload.

use super::pool::UNIT_BYTES;
use super::prefetch::{LINE_BYTES, prefetch};
use super::queue::{Body, Content, Writer, Writers};
use super::reply::ReplyBuffers;
use super::ring::{End, Incoming};
use super::segment::Parts;
use super::sleep::SleepFlag;
use super::sync::Fences;
use super::wakeup::WakeupSocket;
use crate::frame::Header;
use crate::span::{RawSpanMut, Span};
use crate::tuning::SHM_RECEIVER_PREFETCH_BYTES;

pub struct Peer {
    pub channel: Channel,
    pub sleep_flag: &'static SleepFlag,
    /// The bounce buffers that it sends from.
    pub pool: RawSpanMut,
    /// The id of its wake-up socket.
    pub socket: u64,
    /// Its index on the node.
    pub index: usize,
}

/// Where frames to a peer go.
#[allow(
    clippy::large_enum_variant,
    reason = "a box would add a load to the fast path"
)]
pub enum Channel {
    Ring(End<'static>, ReplyBuffers),
    SharedQueue(Writer<'static>),
}

impl Peer {
    /// The peer with `index` on the node, as the rank with index `me` sees it.
    pub fn new(
        Parts {
            pool,
            mailbox,
            rings,
        }: Parts,
        me: usize,
        index: usize,
        socket: u64,
    ) -> Self {
        let side = usize::from(me > index);
        let channel = match rings {
            Some((rings, replies)) => {
                Channel::Ring(rings.end(side), ReplyBuffers::new(replies, side))
            }
            None => Channel::SharedQueue(mailbox.shared_queue.writer(Writers::Many)),
        };
        Self {
            channel,
            sleep_flag: &mailbox.sleep_flag.0,
            pool,
            socket,
            index,
        }
    }

    #[inline]
    pub fn writer(&mut self) -> &mut Writer<'static> {
        match &mut self.channel {
            Channel::Ring(end, _) => &mut end.writer,
            Channel::SharedQueue(writer) => writer,
        }
    }

    /// Sends a frame with a ticket from [`Self::writer`]. `me` is the sender's index on the node.
    #[inline]
    pub fn publish(&mut self, ticket: u64, header: &Header, content: Content, me: usize) {
        match &mut self.channel {
            Channel::Ring(end, _) => end.publish(ticket, header, content),
            Channel::SharedQueue(writer) => writer.publish(ticket, header, content, me as u16),
        }
    }

    /// Follows every frame to the peer.
    #[inline(always)]
    pub fn wake(&self, own_socket: &WakeupSocket, fences: Fences) {
        if self.sleep_flag.must_wake(fences) {
            own_socket.wake(self.socket);
        }
    }

    /// Shows `take` the next frame in the peer's ring, if there is one, and removes it if that returns true.
    #[inline(always)]
    pub fn pop(&mut self, take: impl FnOnce(&Header, Span) -> bool) -> Option<bool> {
        let Channel::Ring(end, replies) = &mut self.channel else {
            return None;
        };
        end.pop(
            #[inline(always)]
            |frame| match frame {
                Incoming::Fastbox(header, bytes) => take(header, bytes),
                Incoming::Queued(body) => {
                    let len = body.len as usize;
                    let payload = match replies.buffer(body.place, len) {
                        Some(buffer) => buffer.span(),
                        None => payload(body, self.pool),
                    };
                    if len > SHM_RECEIVER_PREFETCH_BYTES {
                        for offset in (0..SHM_RECEIVER_PREFETCH_BYTES).step_by(LINE_BYTES) {
                            prefetch(payload.as_ptr().wrapping_add(offset));
                        }
                    }
                    let is_taken = take(&body.header, payload);
                    if is_taken {
                        replies.pass(body.place, len);
                    }
                    is_taken
                }
            },
        )
    }
}

#[inline(always)]
pub fn pool_buffer(pool: RawSpanMut, place: u16, len: usize) -> RawSpanMut {
    let start = usize::from(place) * UNIT_BYTES;
    pool.part(start..start + len)
}

/// The payload of a frame that has no reply buffer.
#[inline(always)]
pub fn payload(body: &Body, senders_pool: RawSpanMut) -> Span<'_> {
    match body.inline() {
        Some(bytes) => bytes.into(),
        None => pool_buffer(senders_pool, body.place, body.len as usize).span(),
    }
}
