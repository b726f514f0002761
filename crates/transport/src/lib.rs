//! Moves ordered, reliable frames between the ranks of a job, and reaches their memory. It knows nothing of messages.
//! Internal to rmpi.
//!
//! [`Transport`] is the whole contract. Shared memory, verbs, TCP and the simulated network each implement it, and so
//! does the [`Router`], which passes each call to the transport that reaches the peer.

mod copy;
mod cpu_cache;
mod exchange;
mod fault;
mod frame;
mod peer_table;
mod remote;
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
use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::message::Summary;

pub use cpu_cache::Cache;
pub use fault::Fault;
pub use frame::{Event, GRAIN_BYTES, Header, Payload, Peeked, WHOLE_BYTES};
pub use peer_table::PeerTable;
pub use remote::{Costs, Key, Memory, NoKey, Reach, Registration, Start, Target};
pub use router::Router;
pub use shm::{Area, Board, Mapping};
pub use span::{RawSpan, RawSpanMut, Span, SpanMut};
pub use topology::{Route, Topology};
pub use tuning::CHUNKS_UNDER_WAY;
#[cfg(feature = "simulator")]
pub use verbs::simulator::fuzz::inject_datagrams;

/// The name of the registration cache's thread, which runs no code of the program's.
pub const UNMAP_WATCHER: &str = "rmpi-unmaps";

/// No transport's eager limit is lower, so a message this short needs no look at the [`Capabilities`].
pub const MIN_EAGER_BYTES: usize = 8 << 10;

/// What a transport can do with one message to or from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The longest message that is worth sending before its receive is known to be posted.
    pub eager_bytes: usize,
    /// The most that one frame of the message should carry.
    pub fragment_bytes: usize,
    /// What else can move it.
    pub reach: Reach,
    /// How much of a burst of eager messages is better copied into frames than read.
    pub copied_burst_bytes: usize,
}

/// Takes each event of a poll. `Break` asks for no more frames from that sender in this poll; a transport that has
/// already taken them off the wire hands them over anyway.
pub type Sink<'a> = dyn FnMut(Event) -> ControlFlow<()> + 'a;

/// Frames to one peer arrive once and in order, provided that both ranks poll when their descriptors or timeouts ask for
/// it. A transport has no thread and no lock, and no method waits.
///
/// Dropping a transport shuts it down: no device or other rank uses the program's memory after that.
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

    /// Hands over some of what has happened. If it hands over nothing, the rank may sleep.
    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault>;

    /// Whether it has taken frames that it could not deliver if their receivers were to leave now.
    fn holds_frames(&self) -> bool {
        false
    }

    /// What `bytes` from or to `peer` would cost now. It is asked once for each long message.
    fn costs(&mut self, _peer: usize, _bytes: usize) -> Costs {
        Costs::NO_READS
    }

    /// Lets `peer` read or write `memory` until [`Self::conceal`], unless the transport cannot or `registration` forbids.
    fn expose(&mut self, peer: usize, memory: Memory, registration: Registration) -> Option<Key>;

    /// Takes back memory that `peer` is done with.
    fn conceal(&mut self, peer: usize, key: Key);

    /// Lets every rank that the transport reaches, such as `peer`, read and write `memory` until [`Self::withdraw`]. They
    /// need nothing of this rank for that, and a read that has started is never refused.
    fn publish(&mut self, _peer: usize, _memory: RawSpanMut) -> Result<Key, NoKey> {
        Err(NoKey::Unsupported)
    }

    /// Takes back published memory.
    fn withdraw(&mut self, _peer: usize, _key: Key) {}

    /// Reads from the start of the memory of `key`. A pending read may wait for [`Self::submit`].
    fn read(
        &mut self,
        _peer: usize,
        _key: Key,
        _target: Target,
        _token: usize,
    ) -> Result<Start, Fault> {
        Ok(Start::Refused)
    }

    /// Writes `data` to the start of the memory of `key`. It is over when `data` is free again, which between nodes may be
    /// before it has landed. Frames and reads that follow this call come after the data.
    ///
    /// A write of over [`MIN_EAGER_BYTES`] may be refused where shorter ones are not. After [`Start::Full`], room shows as an event.
    fn write(
        &mut self,
        _peer: usize,
        _key: Key,
        _data: RawSpan,
        _token: usize,
    ) -> Result<Start, Fault> {
        Ok(Start::Refused)
    }

    /// Sets off the pending reads, which then share their fixed costs.
    fn submit(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Keeps `memory` registered with the adapter until [`Self::unpin`], so that transfers need not register it.
    fn pin(&mut self, _memory: RawSpanMut) -> Result<(), Fault> {
        Ok(())
    }

    /// Undoes [`Self::pin`].
    fn unpin(&mut self, _memory: RawSpanMut) {}

    /// The shared areas of `peer`, which must be on this node. A node of very many ranks has none.
    fn areas(&self, _peer: usize) -> &[Area] {
        &[]
    }

    /// Ends any sleep of `peer`, after a store to shared memory that its next poll will see.
    fn wake(&mut self, _peer: usize) {}

    /// Those that [`Self::arm`] acts on. Each stays readable until a poll or the next `arm` has dealt with its news.
    fn descriptors(&self) -> Vec<RawFd>;

    /// Makes a new event, or a free slot towards one of the `backlogged` peers, show on a descriptor. The caller must poll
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
