//! Moves ordered, reliable frames between the ranks of a job, and knows nothing of tags. Internal to rmpi.
//!
//! [`Transport`] is the whole contract. Shared memory, verbs, TCP and the simulated network each implement it, and so
//! does the [`Router`], which passes each call to the transport that reaches the peer.

mod cache;
mod copy;
mod exchange;
mod fault;
mod frame;
mod peer_table;
mod progress;
mod rma;
mod router;
mod setup;
mod shm;
#[cfg(feature = "simulator")]
pub mod sim;
mod span;
mod tcp;
mod topology;
mod tuning;
mod verbs;

use std::ops::ControlFlow;
use std::time::Duration;

use rmpi_control::message::Summary;

pub use cache::Cache;
pub use fault::Fault;
pub use frame::{Event, GRAIN_BYTES, Header, Payload, Peeked, WHOLE_BYTES};
pub use peer_table::PeerTable;
pub use progress::spawn_without_signals;
pub use rma::{Attempt, Claim, Completion, Memory, Region};
pub use router::Router;
pub use span::{RawSpan, RawSpanMut, Span, SpanMut};
pub use topology::{Route, Topology};
#[cfg(feature = "simulator")]
pub use verbs::simulator::fuzz::inject_datagrams;

/// No transport's eager limit is lower, so a message this short needs no look at the [`Capabilities`].
pub const MIN_EAGER_BYTES: usize = 8 << 10;

/// What a transport can do with one message to or from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The longest message that is worth sending before its receive is known to be posted.
    pub eager_bytes: usize,
    /// The most that one frame of the message should carry.
    pub fragment_bytes: usize,
    /// When a [`Transport::get`] would complete, if there is one.
    pub get: Option<Completion>,
    /// Whether there is a [`Transport::put`].
    pub has_put: bool,
    /// Whether there is a [`Transport::send_zero_copy`].
    pub has_zero_copy: bool,
    /// Whether the frames of a [`Payload::Multicast`] share one copy, if they are sent one right after the other.
    pub shares_multicast: bool,
}

/// Takes each event of a poll. `Break` asks for no more frames from that sender in this poll; a transport that has
/// already taken them off the wire hands them over anyway.
pub type Sink<'a> = dyn FnMut(Event) -> ControlFlow<()> + 'a;

/// Frames to one peer arrive once, in order, and without any further call by their sender. No method waits for a peer's
/// program.
///
/// Dropping a transport is its fence: no device or other rank uses the program's memory after that.
pub trait Transport {
    /// What can be done with `message`, which is the whole of a send's data or of a receive's buffer.
    fn capabilities(&self, peer: usize, message: Payload) -> Capabilities;

    /// Reserves a slot, has as much of `payload` as fits written straight into it, and commits it as one frame.
    /// Returns how many bytes that was, or `None` if there is no slot now: poll, and try again.
    ///
    /// A payload is cut only at a multiple of [`GRAIN_BYTES`], and never if it has at most [`WHOLE_BYTES`].
    fn send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault>;

    /// Sends all of `data`, which is no longer than the eager limit, as one frame that the peer's transport reads in
    /// place. It needs no receive. [`Event::PutDone`] brings `token` back when `data` is free again. A transport declines
    /// if it expects a copy to be faster.
    fn send_zero_copy(
        &mut self,
        _peer: usize,
        _header: &Header,
        _data: RawSpan,
        _token: usize,
    ) -> Result<Attempt<()>, Fault> {
        Ok(Attempt::Unavailable)
    }

    /// Hands over some of what has happened. If it hands over nothing, the rank may sleep.
    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault>;

    /// Lets `peer` get from or put to `memory` until [`Self::deregister`]. The region covers all of a source, but
    /// perhaps only the start of a target.
    fn register(&mut self, peer: usize, memory: Memory) -> Option<Region>;

    /// Takes back a region that `peer` is done with.
    fn deregister(&mut self, peer: usize, region_id: u32);

    /// Gets what `claim` asks for from the start of a region of `peer`. A transport declines a get that it expects to be
    /// slower than frames.
    ///
    /// If the get completes later, the transport then sends `fin` as a frame by itself, since the rank may be computing.
    fn get(
        &mut self,
        _peer: usize,
        _source: Region,
        _claim: Claim,
        _fin: &Header,
    ) -> Result<Option<Completion>, Fault> {
        Ok(None)
    }

    /// Starts writing `data` to the start of a region of `peer`, and returns how many bytes are on their way. Later
    /// frames arrive after them. [`Event::PutDone`] brings `token` back.
    fn put(
        &mut self,
        _peer: usize,
        _data: RawSpan,
        _target: Region,
        _token: usize,
    ) -> Result<Attempt<usize>, Fault> {
        Ok(Attempt::Unavailable)
    }

    /// Keeps `memory` registered with the adapter until [`Self::unpin`], so that transfers need not register it.
    fn pin(&mut self, _memory: RawSpanMut) -> Result<(), Fault> {
        Ok(())
    }

    /// Undoes [`Self::pin`].
    fn unpin(&mut self, _memory: RawSpanMut) {}

    /// Makes a new frame, or a free slot towards one of the `backlogged` peers, wake the rank. The caller must poll
    /// once more before it sleeps.
    fn arm(&mut self, backlogged: &[usize]) -> Result<(), Fault>;

    /// How long the rank may sleep even if nothing arrives.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Undoes [`Self::arm`].
    fn disarm(&mut self) {}

    /// Adds this transport's statistics.
    fn summarize(&self, summary: &mut Summary);
}
