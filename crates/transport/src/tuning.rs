//! The sizes and times that decide the transports' speed, each with its reason.

use std::time::Duration;

use crate::cpu_cache::Cache;

/// The C library may copy more than this with the string instruction.
pub const STRING_COPY_BYTES: usize = 2 << 10;
/// On AMD processors that instruction crawls if the target is ahead of the source, within a page, by less than this.
pub const STRING_COPY_TRAP_BYTES: usize = 128;

/// Slots in a shared-memory queue: a burst of small messages fits, and a queue still takes only four pages.
pub const SHM_SLOTS: usize = 128;
/// Ranks in one aligned group of this size all have per-peer rings to each other. Eight cores share a cache on most
/// server processors, and an idle poll of that many rings costs less than one cache miss.
pub const SHM_GROUP: usize = 8;
/// A rank's shared areas: enough for the world, the node, and a grid's rows and columns.
pub const AREAS: usize = 4;
/// The buffers of an area. The root of a broadcast may be one less than so many calls ahead of the slowest rank.
pub const AREA_TURNS: usize = 4;
/// Those buffers, and what is copied to and from them, stay in a level-2 cache.
pub const AREA_BUFFER_BYTES: usize = 128 << 10;
/// Groups of groups of groups make 512 ranks, which is more than any node has cores.
pub const AREA_LEVELS: usize = 3;
/// Up to this length, a sender prefetches the bounce buffer for its next payload. The string instruction takes whole
/// lines without reading them, so beyond this a prefetch only adds traffic.
pub const SHM_SENDER_PREFETCH_BYTES: usize = STRING_COPY_BYTES;
/// A receiver prefetches this much of a longer payload before it matches the frame: about as many lines as a core can
/// wait for at once.
pub const SHM_RECEIVER_PREFETCH_BYTES: usize = 1 << 10;
/// Shorter fragments cost more in frames than they gain in overlap.
pub const SHM_MIN_FRAGMENT_BYTES: usize = 16 << 10;
/// Long enough for the string instruction to reach full speed, and the smallest pool still holds eight.
pub const SHM_MAX_FRAGMENT_BYTES: usize = 64 << 10;
/// Copying this much takes so long that the round trip of a rendezvous is lost in it.
pub const SHM_EAGER_BYTES: usize = 128 << 10;

/// A message goes in about eighths, so that the receiver copies out while the sender is still copying in.
#[inline]
pub fn shm_fragment_bytes(message_bytes: usize) -> usize {
    let eighth = message_bytes / 8 / SHM_MIN_FRAGMENT_BYTES * SHM_MIN_FRAGMENT_BYTES;
    eighth.clamp(SHM_MIN_FRAGMENT_BYTES, SHM_MAX_FRAGMENT_BYTES)
}

/// The largest pool of bounce buffers. With the reply buffers, it keeps a rank's shared memory under 4 MiB.
pub const SHM_MAX_POOL_BYTES: usize = 2 << 20;

/// A rank's pool of bounce buffers, on a node of this many ranks.
pub fn shm_pool_bytes(cache: Cache, ranks: usize, is_oversubscribed: bool) -> usize {
    if is_oversubscribed {
        // Ranks that take turns on a core read through one cache, so the pool should fit it.
        return cache.working_bytes() / 2;
    }
    // The pool should not fit the cache: a line that has sunk to level 3 is overwritten sooner than one that its reader
    // still holds.
    let most = if ranks <= 4 * SHM_GROUP {
        SHM_MAX_POOL_BYTES
    } else {
        SHM_MAX_POOL_BYTES / 2
    };
    most.min(2 * cache.bytes())
}

/// The reply buffers of two ranks. A rank's halves of all those that it shares are at most another pool.
pub fn shm_reply_bytes(pool_bytes: usize, ranks: usize) -> usize {
    2 * pool_bytes / ranks.clamp(2, 4 * SHM_GROUP).next_power_of_two()
}

/// A shorter fragment is copied in less time than non-temporal stores take to reach memory.
pub const SHM_NON_TEMPORAL_BYTES: usize = 4 << 10;
/// What the time of non-temporal stores counts for in a trial. It is taken without the receiver's traffic to memory,
/// while ordinary stores are timed on lines that are cold, or that the trial has just pushed out of the caches.
pub const SHM_NON_TEMPORAL_HANDICAP_PERCENT: u64 = 150;
/// The longest fragment for a reply buffer between cores that share no cache. A longer one is read faster from memory.
pub const SHM_FAR_REPLY_BYTES: usize = SHM_MIN_FRAGMENT_BYTES;
/// A trial costs about one fragment, so it takes under 1% of the time.
pub const SHM_FRAGMENTS_PER_TRIAL: u32 = 256;

/// Timings that it takes to trust a result. An interrupt or a page fault seldom spoils three in a row.
pub const SAMPLES: usize = 3;

/// A shorter message goes through bounce buffers in less time than a system call takes.
pub const CMA_MIN_BYTES: usize = 16 << 10;
/// How long a neighbour's process id is taken to be still its own: far less than a node needs to use up all the others.
pub const CMA_PID_TRUSTED: Duration = Duration::from_millis(10);
/// Messages between trials of the slower method, at first and at most. In the end the trials cost under 1%.
pub const CMA_TRIAL_PERIODS: std::ops::RangeInclusive<u32> = 16..=1024;
/// A method's first message can take this many times as long as later ones. Only a larger loss ends a trial early.
pub const CMA_COLD_FACTOR: u64 = 3;

/// What the time of CMA counts for. It leaves data that fits a cache in the other core's, so the program pays more for
/// its next use of both buffers, which no timing of the copy shows. On a busy core that is outweighed: it also pays for
/// copying into bounce buffers, which their timing does not show either.
pub fn cma_handicap_percent(message_bytes: usize, cache: Cache, is_busy: bool) -> u64 {
    if message_bytes <= cache.bytes() / 2 && !is_busy {
        175
    } else {
        100
    }
}

/// What the receiver reads of a message when the sender writes the rest. It starts about a page's time earlier.
pub fn cma_receivers_share(message_bytes: usize) -> usize {
    ((message_bytes / 2 / 4096 + 1) * 4096).min(message_bytes)
}

/// A send of up to this much must not need its receive. Beyond it, the round trip of a rendezvous adds under a tenth.
pub const VERBS_EAGER_BYTES: usize = 128 << 10;
/// The payload of one RC frame.
pub const RC_FRAME_BYTES: usize = 8 << 10;
/// Receives for each RC connection. The least covers a round trip at 100 Gb/s. Half of the most is a burst of three
/// eager messages, and more would only cycle through the caches.
pub const RC_CREDITS: std::ops::RangeInclusive<usize> = 8..=96;
/// What a rank locks for itself if it may lock any amount: 64 connections then hold two eager messages each.
pub const MAX_ENDPOINT_BYTES: usize = 20 << 20;
/// Receive slots that are posted again in one call, unless the rank is idle before that.
pub const RECEIVE_BATCH: usize = 8;
/// Receives posted for datagrams.
pub const UD_RECEIVES: usize = 256;
/// Registered slots for outgoing frames, for RC and again for UD.
pub const SEND_SLOTS: usize = 64;
/// Sends that one RC connection may have outstanding: half the slots, so that one stalled peer leaves some.
pub const RC_SEND_DEPTH: usize = 32;
/// The inline size asked for: a header and a payload of up to three cache lines.
pub const INLINE_BYTES: usize = 224;
/// A peer earns an RC connection with this much traffic, counting a frame as at least [`PROMOTION_FRAME_BYTES`].
pub const PROMOTION_BYTES: usize = 64 << 10;
/// So 64 small frames earn a connection, and a few collectives at start-up do not.
pub const PROMOTION_FRAME_BYTES: usize = 1 << 10;
/// Giving a connection back and making another takes about as long as this many datagrams.
pub const EVICTION_DATAGRAMS: usize = 512;
/// Buffers for reads whose target is not registered. Together they cover a round trip at 400 Gb/s twice, and one fits
/// the level-1 cache.
pub const BOUNCE_BUFFERS: usize = 8;
pub const BOUNCE_BYTES: usize = 32 << 10;
/// The chunks in which a message may be registered for one use, so that registering overlaps the wire.
pub const CHUNK_BYTES: [usize; 6] = [128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20];
/// Of a message's chunks, one is on the wire, one is being registered by the receiver, and one by the sender.
pub const CHUNKS_UNDER_WAY: usize = 3;
/// What is registered and copied at start-up to measure their costs: enough to show the cost of each byte.
pub const COST_SAMPLE_BYTES: usize = 1 << 20;
/// The uses after which a buffer is cached. A buffer that is received into and then sent on has two.
pub const CACHE_USES: std::ops::RangeInclusive<u32> = 3..=16;
/// An address whose entry went before it had paid for itself needs this many times the uses, up to the second figure.
pub const CACHE_BACKOFF: u32 = 4;
pub const CACHE_MAX_BACKOFF: u32 = 1024;
/// Cached registrations. To search this many for the oldest still costs less than the registration that replaces it.
pub const CACHE_ENTRIES: usize = 2048;
/// Buffers whose uses are counted.
pub const CACHE_CANDIDATES: usize = 4 * CACHE_ENTRIES;
/// What a read adds to a message's way: its request, and fetching that from memory.
pub const READ_DELAY: Duration = Duration::from_nanos(1500);
/// The pause between looks for the answer to the look-up of an address, which takes a turn of the agent.
pub const LOOK_UP_PAUSE: Duration = Duration::from_micros(200);
/// The class that RoCE sites usually make lossless: DSCP 26, with congestion notification.
pub const ROCE_TRAFFIC_CLASS: u8 = 106;
/// How long a port may be down. RC gives up soon after this.
pub const OUTAGE_GRACE: Duration = Duration::from_secs(4);
/// How long a datagram has to show that two ports share a fabric: time for seven resends.
pub const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between looks for it.
pub const HELLO_PAUSE: Duration = Duration::from_micros(200);
/// Reads that one connection may have outstanding: what an mlx5 adapter allows, and enough to cover a round trip.
pub const RC_READS: u8 = 16;
/// The most for one RDMA transfer or CMA call, so that even a slow link shows progress well within the peer
/// timeout.
pub const MAX_READ_BYTES: usize = 64 << 20;

/// Datagrams that may be under way to one peer: with a few of a handshake, they fit a 32-bit acknowledgement mask.
pub const UD_MAX_IN_FLIGHT: usize = 28;
/// The limit at first. Thirty such senders fit one receiver's queue.
pub const UD_FIRST_IN_FLIGHT: usize = 8;
/// How long an acknowledgement waits for a reply to ride on.
pub const UD_ACK_DELAY: Duration = Duration::from_millis(2);
/// The shortest wait before a resend: longer than a delayed acknowledgement and a scheduler tick.
pub const UD_MIN_TIMEOUT: Duration = Duration::from_millis(10);
/// The longest, since a silent peer may only be stopped.
pub const UD_MAX_TIMEOUT: Duration = Duration::from_secs(1);

/// The payload of one TCP write: few system calls, and a frame is still in the level-2 cache for the copy that follows.
/// It fits two of the kernel's 64 KiB packets, headers and all. Writes of a megabyte move data more slowly.
pub const TCP_FRAME_BYTES: usize = 120 << 10;
/// About what a socket's buffers hold anyway.
pub const TCP_EAGER_BYTES: usize = 512 << 10;
