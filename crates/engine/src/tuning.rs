//! The sizes and times that decide the engine's speed, each with its reason. The transports have their own.
//!
//! Every rank must pick the same algorithm, so what depends on a node may shape a collective only within that node.

use std::time::Duration;

use rmpi_transport::tuning::Cache;

/// Polls of one sender's queue before a blocking receive becomes a request: a few round trips across sockets.
pub const DIRECT_POLLS: u32 = 256;
/// Yields instead, when ranks share cores. By then the sender has mostly had its turn.
pub const DIRECT_YIELDS: u32 = 3;
/// Idle polls between looks at the clock.
pub const POLLS_PER_CLOCK: u32 = 32;
/// Fewer with a network. Its polls are slower, and may be keeping the kernel from the very work that the rank waits
/// for.
pub const NETWORK_POLLS_PER_CLOCK: u32 = 4;
/// How long a rank with a core of its own spins before it yields: several times what a context switch costs.
pub const SPIN: Duration = Duration::from_micros(20);
/// How long it yields before it sleeps. In a guest, waking a halted core can take a millisecond.
pub const YIELD: Duration = Duration::from_millis(10);
/// Less when ranks share cores: those seldom halt, and each yield takes time from a rank that works.
pub const CROWDED_YIELD: Duration = Duration::from_millis(2);
/// Non-blocking calls between looks at the link, which cost a system call.
pub const POLLS_PER_CHECK: u32 = 4096;

/// Waiting receives, or unmatched messages, that are searched in order before an index pays.
pub const MATCH_SCAN: usize = 16;
/// What an unmatched message costs besides its payload, with its place in the indices.
pub const UNMATCHED_OVERHEAD_BYTES: usize = 320;
/// What a rank may send to a peer without reading anything from it, and so without noticing that it is throttled.
pub const UNHEARD_BYTES: usize = 512 << 10;

/// A shorter message is staged in less time than a system call and its answer take.
pub const DIRECT_MIN_BYTES: usize = 16 << 10;
/// Messages that are timed each way. An interrupt or a page fault seldom spoils three in a row.
pub const DIRECT_SAMPLES: usize = 3;
/// Messages that the kernel gets to try, of a kind that takes this long to stage. One is enough if an interrupt would
/// be lost in it.
pub fn direct_trials(staging: Duration) -> usize {
    if staging < Duration::from_micros(250) {
        DIRECT_SAMPLES
    } else {
        1
    }
}
/// The kernel's first two copies take up to this many times as long as later ones, so a smaller loss settles nothing.
pub const DIRECT_COLD: f32 = 2.0;
/// Messages that the kernel copies before staging is timed again: after a win, and after each timing that confirms it.
/// A new win counts for little. It may be over a program's first messages, which take twice as long as later ones.
pub const DIRECT_GRANTS: [usize; 3] = [8, 64, 2048];
/// Staged messages between trials, after a win and after each loss. In the end a trial costs under 1%, even where the
/// kernel is four times slower.
pub const DIRECT_PAUSES: [u32; 4] = [256, 64, 256, 1024];
/// How much faster than staging the kernel's copy must be. It leaves data that fits a cache in the other core's, so the
/// program pays more for its next use of both buffers, which no timing of the copy shows. Where ranks share cores,
/// nothing stays in a cache anyway.
pub fn direct_handicap(message_bytes: usize, cache: Cache, is_crowded: bool) -> f32 {
    if message_bytes <= cache.bytes() && !is_crowded {
        1.5
    } else {
        1.05
    }
}
/// What the receiver copies of a message that both ranks copy. It starts about a page's time before the sender can.
pub fn receivers_share(message_bytes: usize) -> usize {
    (message_bytes / 2 / 4096 + 1) * 4096
}
/// How long a lent message waits to be claimed: a round trip across sockets, and about what staging it would take.
pub fn loan_patience(message_bytes: usize) -> Duration {
    Duration::from_nanos(1000 + message_bytes as u64 / 16)
}

/// Ranks of one node that exchange small data all to all in one step, instead of along a tree. Up to here they have
/// private queues, and when they share cores each is scheduled once instead of once a step.
pub const DIRECT_RANKS: usize = rmpi_transport::tuning::SHM_GROUP;
/// What a rank may receive in such a step when reducing: about what two more steps would cost.
pub const DIRECT_REDUCE_BYTES: usize = 16 << 10;
/// Below this, latency matters more than bandwidth: it crosses a link in about a round trip.
pub const SMALL_BYTES: usize = 16 << 10;
/// Below this for each rank, forwarding other ranks' data costs less than a message to each.
pub const SMALL_PART_BYTES: usize = 256;
/// A long reduction goes in segments of this much for each rank, so that a rank's share stays in its level-2 cache
/// between being reduced and being sent on. Ranks that share a core share that cache too.
pub fn segment_bytes_per_rank(cache: Cache, is_crowded: bool) -> usize {
    cache.working_bytes() / if is_crowded { 32 } else { 8 }
}
/// Between nodes a share must be large enough for RDMA instead.
pub const FAR_SEGMENT_BYTES_PER_RANK: usize = 4 << 20;
/// The longest segment, which bounds a reduction's scratch memory.
pub const MAX_SEGMENT_BYTES: usize = 32 << 20;
/// What a rank hands to the others of its node before it takes theirs: at most half its arena, so that it seldom
/// waits for room.
pub fn sharing_round_bytes(cache: Cache) -> usize {
    cache.working_bytes() / 4
}
/// Peers that a rank exchanges with at once in an alltoall, to keep links busy without an incast.
pub const EXCHANGE_WINDOW: usize = 16;
/// Scratch memory that is kept for the next collective.
pub const KEPT_SCRATCH_BYTES: usize = 64 << 20;

/// Collective calls that a rank remembers, to say what it passed when a stray message shows a mismatch.
pub const REMEMBERED_CALLS: usize = 128;
/// Events of a timeline that a rank holds before it hands them to its agent.
pub const TRACE_EVENTS: usize = 4096;
