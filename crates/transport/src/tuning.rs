//! The sizes and times that decide the transports' speed, each with its reason.

use std::time::Duration;

/// A transport that takes only part of a payload takes a multiple of this, so that no number is cut in two.
pub const GRAIN_BYTES: usize = 16;
/// No transport cuts a payload of up to this much.
pub const WHOLE_BYTES: usize = 32;
/// Any transport sends this much without waiting for the receiver.
pub const ALWAYS_EAGER_BYTES: usize = 8 << 10;
/// The C library may copy more than this with the string instruction.
pub const STRING_COPY_BYTES: usize = 2 << 10;
/// On AMD processors that instruction crawls if the target is ahead of the source, within a page, by less than this.
pub const STRING_COPY_TRAP_BYTES: usize = 128;

/// The level-2 cache of one core, and the sizes that follow from it. It is the largest cache that a rank has to itself,
/// however many cores its node has. A job takes the smallest of its ranks', so that all of them agree.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    bytes: usize,
    uncached_bytes: usize,
    /// Whether ranks of this node take turns on a core.
    is_shared: bool,
}

impl Cache {
    /// What to assume if the kernel does not say: the middle of the range below.
    pub const USUAL_BYTES: usize = 1 << 20;
    /// What other data is assumed to hold of level 3, which is shared with other ranks and often other guests.
    const TAKEN_LEVEL3_BYTES: usize = 16 << 20;

    /// Server cores have from 512 KiB to 2 MiB. A larger figure is for a group of cores, or a hypervisor's invention.
    pub fn new(level2_bytes: usize, level3_bytes: Option<usize>, is_shared: bool) -> Self {
        let bytes = 1 << level2_bytes.clamp(512 << 10, 2 << 20).ilog2();
        let free_bytes = level3_bytes.map_or(usize::MAX, |all| {
            all.saturating_sub(Self::TAKEN_LEVEL3_BYTES)
        });
        let uncached_bytes = (free_bytes / 2).clamp(8 * bytes, 32 * bytes);
        Self {
            bytes,
            uncached_bytes,
            is_shared,
        }
    }

    /// Its size, as a power of two.
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// A copy this long goes past the caches. Source and target cannot both stay in level 3, so ordinary stores would
    /// read each line from memory only to overwrite it. A level 3 of over 64 of these caches is shared by too many cores
    /// to count on. This is the one size on which a node's ranks need not agree.
    #[inline]
    pub fn uncached_bytes(self) -> usize {
        self.uncached_bytes
    }

    /// How much data a rank works on at once. Below the usual size, steps would be too short for what each costs.
    #[inline]
    pub fn working_bytes(self) -> usize {
        self.bytes.max(Self::USUAL_BYTES)
    }

    /// A rank's staging area, on a node of this many ranks. It had better not fit the cache: a line that has sunk to
    /// level 3 is overwritten sooner than one that its reader still holds. Many ranks get less, to stay under 4 MiB
    /// each. Ranks that take turns on a core read through one cache, and there half of it is the better size.
    pub fn arena_bytes(self, ranks: usize) -> usize {
        let most = if ranks <= 4 * SHM_GROUP {
            2 << 20
        } else {
            1 << 20
        };
        if self.is_shared {
            self.working_bytes() / 2
        } else {
            most.min(2 * self.bytes)
        }
    }

    /// The tray of a pair on a node of this many ranks. A rank's halves of all its trays are at most another arena.
    pub fn tray_bytes(self, ranks: usize) -> usize {
        2 * self.arena_bytes(ranks) / ranks.clamp(2, 4 * SHM_GROUP).next_power_of_two()
    }
}

/// A message goes through shared memory in about eighths, so that the receiver starts while the sender is still copying.
#[inline]
pub fn shm_piece_bytes(message_bytes: usize) -> usize {
    (message_bytes / 8 / SHM_MIN_PIECE_BYTES * SHM_MIN_PIECE_BYTES)
        .clamp(SHM_MIN_PIECE_BYTES, SHM_MAX_PIECE_BYTES)
}

/// Slots in a shared-memory queue: a burst of small messages fits, and a queue still takes only four pages.
pub const SHM_SLOTS: usize = 128;
/// Ranks in one aligned group of this size all have private queues to each other. Eight cores share a cache on
/// most server processors, and an idle poll of that many queues costs less than one cache miss.
pub const SHM_GROUP: usize = 8;
/// Up to this length, a rank prefetches the room for its next payload. The string instruction takes whole lines without
/// reading them, so that a prefetch only adds traffic.
pub const SHM_PREPARED_BYTES: usize = STRING_COPY_BYTES;
/// A receiver asks for this much of a longer payload before it matches the frame: about as many lines as a core can
/// wait for at once.
pub const SHM_PREFETCHED_BYTES: usize = 1 << 10;
/// Smaller pieces cost more in flags than they gain in overlap.
pub const SHM_MIN_PIECE_BYTES: usize = 16 << 10;
/// Long enough for the string-copy instruction to reach full speed, and any arena is still eight deep.
pub const SHM_MAX_PIECE_BYTES: usize = 64 << 10;
/// Copying this much takes longer than a round trip, so the receiver's go-ahead for the rest costs no time.
pub const SHM_EAGER_BYTES: usize = 128 << 10;
/// How long a neighbour's process id is taken to be still its own: far less than a node needs to use up all the others.
pub const SHM_PID_TRUSTED: Duration = Duration::from_millis(10);

/// A shorter piece is copied in less time than streaming stores take to reach memory.
pub const SHM_STREAMING_BYTES: usize = 4 << 10;
/// How much faster than ordinary stores streaming ones must be in a trial. It times them without the receiver's traffic
/// to memory, and times ordinary ones on lines that are cold, or that streaming has just pushed out of the caches.
pub const SHM_STREAMING_HANDICAP: f64 = 1.5;
/// The longest piece for a tray between cores that share no cache. A longer one is read faster from memory.
pub const SHM_FAR_TRAY_BYTES: usize = SHM_MIN_PIECE_BYTES;
/// A trial costs about one piece, so it takes under 1% of the time.
pub const SHM_PIECES_PER_TRIAL: u32 = 256;
/// An interrupt or a page fault can spoil one trial, but seldom three in a row.
pub const SHM_TRIALS_TO_SWITCH: u32 = 3;

/// Below this, two copies cost less than a round trip and two registrations (about 16 µs + 63 µs a MiB each).
pub const VERBS_EAGER_BYTES: usize = 128 << 10;
/// The payload of one RC frame.
pub const RC_FRAME_BYTES: usize = 8 << 10;
/// Receives posted to the queue that all RC connections share. With the next four, this keeps a rank under
/// [`rmpi_control::ports::LOCKED_BYTES`], the adapter's own queues included.
pub const RC_RECEIVES: usize = 96;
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
/// Users' memory that a rank registers at once in each direction.
pub const BULK_BUDGET_BYTES: usize = 8 << 20;
/// A longer message is registered in chunks of this much, so that registering overlaps the wire.
pub const BULK_CHUNK_BYTES: usize = 2 << 20;
/// Reads that one connection may have outstanding: what an mlx5 adapter allows, and enough to cover a round trip.
pub const RC_READS: u8 = 16;
/// The most for one RDMA transfer or copy by the kernel, so that even a slow link shows progress well within the peer
/// timeout.
pub const MAX_BULK_BYTES: usize = 64 << 20;

/// Datagrams that may be under way to one peer: with three of a handshake, they fit a 32-bit acknowledgement mask.
pub const UD_MAX_WINDOW: usize = 28;
/// The window at first. Thirty such senders fit one receiver's queue.
pub const UD_FIRST_WINDOW: usize = 8;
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
/// What goes unasked of a longer message: about a round trip's worth at 25 Gb/s. The rest is spared a copy.
pub const TCP_PREFIX_BYTES: usize = TCP_FRAME_BYTES;
/// The longest put. Frames wait behind it, though no longer than behind a socket's full buffers.
pub const TCP_WINDOW_BYTES: usize = 2 << 20;

/// How often the timer thread looks in while something is unacknowledged.
pub const BUSY_TICK: Duration = Duration::from_millis(5);
/// How often it does otherwise, to answer peers while the rank computes.
pub const IDLE_TICK: Duration = Duration::from_millis(200);
