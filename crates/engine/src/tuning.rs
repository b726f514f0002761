//! The sizes and times that decide the engine's speed, each with its reason. The transports have their own.
//!
//! Every rank must pick the same algorithm, so what depends on a node may shape a collective only within that node.

use std::time::Duration;

use rmpi_transport::Cache;

/// Polls of one sender's queue before a blocking receive becomes a request: a few round trips across sockets.
pub const FAST_PATH_POLLS: u32 = 256;
/// Yields instead, when ranks share cores. By then the sender has mostly had its turn.
pub const FAST_PATH_YIELDS: u32 = 3;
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
pub const OVERSUBSCRIBED_YIELD: Duration = Duration::from_millis(2);
/// A test that finds nothing takes less processor time than this. If a loop of them takes more each, it also computes.
pub const EMPTY_POLL: Duration = Duration::from_micros(5);
/// The same for a loop that sleeps between its tests, since going to sleep and waking take time too.
pub const SLEEPY_POLL: Duration = Duration::from_micros(200);
/// A frame over TCP can take as much processor time as this many such tests.
pub const EMPTY_POLLS_PER_FRAME: u32 = 8;
/// Such tests between readings of the clock, while they follow each other quickly.
pub const EMPTY_POLLS_PER_CLOCK: u32 = 16;
/// How often a loop of them looks for a query from its agent.
pub const POLLING_CHECK: Duration = Duration::from_millis(10);
/// Non-blocking calls between looks at the bootstrap client, which cost a system call.
pub const POLLS_PER_CHECK: u32 = 4096;

/// A thread that leaves the polling to another looks after this long whether that one still polls. Each nap is twice the
/// last.
pub const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// The longest nap, if the program waits for what the thread may find.
pub const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Otherwise. The end of each nap takes some microseconds from the rank's core.
pub const LONGEST_BACKGROUND_NAP: Duration = Duration::from_millis(5);
/// How often a rank that has threads and no agent looks whether those can still run.
pub const LONE_CENSUS: Duration = Duration::from_millis(250);

/// Rounds that a call which must not block spends on busy transports.
pub const MAX_ROUNDS: usize = 1024;

/// Posted receives, or unexpected messages, that are searched in order before an index pays.
pub const MATCH_SCAN: usize = 16;
/// An unexpected queue that has held more messages than this frees its memory when it is empty.
pub const KEPT_UNEXPECTED: usize = 16 << 10;
/// Unexpected messages' memory is kept for the next ones, up to this part of their budget.
pub const SPARE_SHARE: usize = 8;
/// Sends that are copied after a prompt one has found no receive, and so has cost a copy and a round trip.
pub const COPIED_SENDS: u32 = 16;
/// Idle rounds of progress before a prompt message without a receive is fetched: about the time that its copy would take.
pub const FETCH_ROUNDS: usize = 256;
/// Parts of messages that are exposed to one peer at a time.
pub const EXPOSED_PARTS: usize = rmpi_transport::CHUNKS_UNDER_WAY;
/// The longest write. Frames wait behind it, though no longer than behind a socket's full buffers.
pub const WRITE_BYTES: usize = 2 << 20;
/// What a rank may send to a peer without polling, and so without noticing that it is throttled.
pub const UNHEARD_BYTES: usize = 512 << 10;

/// Ranks of one node that exchange small data all to all in one step, instead of along a tree. So many cores share
/// a cache on most server processors, and when ranks share cores each is scheduled once instead of once a step.
pub const FLAT_RANKS: usize = 8;
/// What a rank may receive in such a step when reducing: about what two more steps would cost.
pub const FLAT_REDUCE_BYTES: usize = 16 << 10;
/// Two ranks reduce this much by swapping all of it. Beyond that, halving the arithmetic is worth a second step.
pub const PAIR_EXCHANGE_BYTES: usize = 128 << 10;
/// Below this, latency matters more than bandwidth: it crosses a link in about a round trip.
pub const SMALL_BYTES: usize = 16 << 10;
/// Below this for each rank, forwarding other ranks' data costs less than a message to each.
pub const SMALL_PART_BYTES: usize = 256;
/// Up to this for each pair of ranks, two more copies within a node cost less than a message between nodes.
pub const NODE_PART_BYTES: usize = 1 << 10;
/// The other nodes that one rank may then exchange with, before logarithmic steps are faster.
pub const HANDLED_NODES: usize = 128;
/// A longer part of an allgather takes about as long as a step of a ring adds.
pub const RING_PART_BYTES: usize = 4 << 10;
/// With a part of more than this many times the mean, a ring is slower than logarithmic steps.
pub const RING_SKEW: usize = 3;
/// What crosses a link in the time that a step of a pipeline adds. A shorter broadcast is not cut into segments.
pub const PIPELINE_BYTES: usize = 32 << 10;
/// A long reduction goes in segments of this much for each rank, so that a rank's share stays in its level-2 cache
/// between being reduced and being sent on. Ranks that share a core share that cache too.
pub fn segment_bytes_per_rank(cache: Cache, is_oversubscribed: bool) -> usize {
    cache.working_bytes() / if is_oversubscribed { 32 } else { 8 }
}
/// Between nodes a share must be large enough for RDMA instead.
pub const FAR_SEGMENT_BYTES_PER_RANK: usize = 4 << 20;
/// The longest segment, which bounds a reduction's scratch memory.
pub const MAX_SEGMENT_BYTES: usize = 32 << 20;
/// Peers that a rank exchanges with at once in an alltoall, to keep links busy without an incast.
pub const EXCHANGE_PEERS: usize = 16;
/// Short calls that earn a communicator its shared areas. Asking for those costs about one call, and their first use a page
/// fault for each rank. A call counts once more for each [`SMALL_BYTES`].
pub const AREA_CALLS: usize = 16;
/// If a rank has had none free, it takes this many times as much until the next try.
pub const AREA_RETRY_FACTOR: usize = 64;
/// Up to this length, the last rank to reach a group reduces all of the group's data. Beyond it, sharing that work is worth
/// a second meeting. If ranks share cores, a meeting costs each a context switch.
pub fn area_combining_bytes(is_oversubscribed: bool) -> usize {
    if is_oversubscribed { 32 << 10 } else { 4 << 10 }
}
/// A team of fewer ranks gains nothing from its areas over a halving by messages.
pub const SMALLEST_TEAM: usize = 3;
/// A broadcast on areas has about this many segments, so that the copies in and out overlap.
pub const AREA_SEGMENTS: usize = 4;
/// Scratch memory that is kept for the next collective.
pub const KEPT_SCRATCH_BYTES: usize = 64 << 20;

/// A shorter access to the program's own memory on this node is faster in a frame than by a system call.
pub const KERNEL_COPY_BYTES: usize = 4 << 10;
/// Puts of up to this length cost an adapter more for each than for their bytes.
pub const SHORT_PUT_BYTES: usize = 1 << 10;
/// So many of those between flushes are written one by one, and any more share frames.
pub const LONE_PUTS: usize = 2;
/// The accesses that avoid frames after their target was twice slow to answer. Its progress thread then costs under a tenth.
pub const BUSY_ACCESSES: u32 = 4096;
/// The longest read or write of a window, and how many may be under way to one target.
pub const WINDOW_TRANSFER_BYTES: usize = 64 << 20;
pub const WINDOW_TRANSFERS: usize = 256;
/// What an origin may have asked of one target, which bounds the memory of that one's replies.
pub const AWAITED_REPLY_BYTES: usize = 256 << 10;
/// Calls in a row that reach mapped memory without the engine, and those that then go through it. Their sum is prime, so
/// that the engine sees every part of a loop.
pub const SHORTCUT_CALLS: u32 = 251;
pub const SAMPLED_CALLS: u32 = 6;
/// Flushes with nothing to wait for between two rounds of progress, and fewer if they only look for a change.
pub const WINDOW_CALLS_PER_POLL: u32 = 64;
pub const WINDOW_LOOKS_PER_POLL: u32 = 8;

/// Collective calls that a rank remembers, to say what it passed when a stray message shows a mismatch.
pub const REMEMBERED_CALLS: usize = 128;
/// Events of a timeline that a rank holds before it hands them to its agent.
pub const TRACE_EVENTS: usize = 4096;
