//! The locks of one rank's window. They lie in shared memory, so that the ranks of its node take them without it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Updates of elements that start in one aligned stretch of this length exclude each other. A long update pays little for
/// the locks, and updates of a large table seldom meet.
pub const ZONE_BYTES: usize = 16 << 10;
const ZONE_LOCKS: usize = 7;
/// Looks at a zone's lock before a rank gives its core to the holder.
const SPINS: u64 = 64;

/// How a rank's window is locked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockKind {
    /// Beside other shared locks.
    Shared,
    /// Alone.
    Exclusive,
}

impl LockKind {
    /// What it adds to a counter: exclusive locks count in the low half, and shared ones in the high.
    fn weight(self) -> u64 {
        match self {
            Self::Shared => 1 << 32,
            Self::Exclusive => 1,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shared => "a shared lock",
            Self::Exclusive => "the exclusive lock",
        }
    }
}

/// All zeros is unlocked.
///
/// The window's own lock is a ticket lock for readers and writers (Mellor-Crummey and Scott, "Scalable reader-writer
/// synchronization for shared-memory multiprocessors", 1991). It is granted in the order of the requests, so none starves.
#[repr(C, align(128))]
pub struct Locks {
    requests: AtomicU64,
    releases: AtomicU64,
    zones: [Zone; ZONE_LOCKS],
}

#[repr(C, align(128))]
struct Zone(AtomicBool);

/// A place in the queue of a window's lock.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub kind: LockKind,
    earlier_requests: u64,
}

impl Locks {
    #[inline]
    pub fn request(&self, kind: LockKind) -> Ticket {
        // SeqCst, here and in the next two functions: either a requester sees a release, or the releaser sees the request.
        let earlier_requests = self.requests.fetch_add(kind.weight(), SeqCst);
        Ticket {
            kind,
            earlier_requests,
        }
    }

    #[inline]
    pub fn is_granted(&self, ticket: Ticket) -> bool {
        let releases = self.releases.load(SeqCst);
        match ticket.kind {
            LockKind::Shared => releases as u32 == ticket.earlier_requests as u32,
            LockKind::Exclusive => releases == ticket.earlier_requests,
        }
    }

    /// Says whether another rank may be waiting for this.
    #[inline]
    pub fn release(&self, kind: LockKind) -> bool {
        let releases = self.releases.fetch_add(kind.weight(), SeqCst);
        self.is_wanted_after(releases, kind)
    }

    /// Whether a holder of `kind` keeps another rank waiting.
    pub fn is_wanted(&self, kind: LockKind) -> bool {
        self.is_wanted_after(self.releases.load(SeqCst), kind)
    }

    #[inline]
    fn is_wanted_after(&self, releases: u64, kind: LockKind) -> bool {
        let others = self
            .requests
            .load(SeqCst)
            .wrapping_sub(releases)
            .wrapping_sub(kind.weight());
        match kind {
            LockKind::Shared => others as u32 != 0,
            LockKind::Exclusive => others != 0,
        }
    }

    /// Runs `update` while no other touches an element that starts in the same zone as `offset`. A holder only copies or
    /// combines one zone's elements, so the wait is short.
    #[inline(always)]
    pub fn in_zone(&self, offset: usize, update: impl FnOnce()) {
        let lock = &self.zones[offset / ZONE_BYTES % ZONE_LOCKS].0;
        // Acquire: pairs with the Release below.
        while lock.swap(true, Acquire) {
            await_free(lock);
        }
        update();
        lock.store(false, Release);
    }
}

#[cold]
fn await_free(lock: &AtomicBool) {
    for look in 0u64.. {
        // Relaxed: pairs with nothing. The swap that follows decides.
        match (lock.load(Relaxed), look) {
            (false, _) => break,
            (true, ..SPINS) => std::hint::spin_loop(),
            (true, _) => std::thread::yield_now(),
        }
    }
}
