//! The sleep and wake protocol.
//!
//! A sleeper announces itself, fences, and looks once more for work. A waker publishes work, fences, and looks for a
//! sleeper. So at least one sees the other. With `membarrier` the sleeper pays for both fences.

use super::sync::{AtomicBool, AtomicU8, Fences, Ordering};

const AWAKE: u8 = 0;
/// Asleep until a frame comes.
const ASLEEP: u8 = 1;
/// Asleep until a frame comes or a full queue has room.
const BLOCKED: u8 = 2;

/// Tells the other ranks of the node whether its owner sleeps.
#[derive(Default)]
#[repr(C)]
pub struct SleepFlag {
    state: AtomicU8,
    /// Whether some rank sleeps until this one has taken a frame.
    has_blocked_senders: AtomicBool,
}

impl SleepFlag {
    /// Announces that the owner is about to sleep, with frames left for the owners of `full`. It must poll once more.
    pub fn arm<'a>(&self, full: impl Iterator<Item = &'a Self>, fences: Fences) {
        let mut full = full.peekable();
        // Relaxed: the fence below pairs with the one in `must_wake`.
        self.state.store(
            if full.peek().is_some() {
                BLOCKED
            } else {
                ASLEEP
            },
            Ordering::Relaxed,
        );
        for receiver in full {
            // Release: pairs with the Acquire in `has_blocked_senders`, whose caller then sees the state above. A swap
            // keeps that true for every sleeper, and not only for the last.
            receiver.has_blocked_senders.swap(true, Ordering::Release);
        }
        fences.heavy();
    }

    pub fn disarm(&self) {
        // Relaxed: pairs with nothing. A late store costs only a needless wake-up.
        self.state.store(AWAKE, Ordering::Relaxed);
    }

    /// Called after publishing a frame for the owner. True for only one of those who find it asleep.
    #[inline(always)]
    pub fn must_wake(&self, fences: Fences) -> bool {
        fences.light();
        // Relaxed: the fence above pairs with the one in `arm`.
        self.state.load(Ordering::Relaxed) != AWAKE
            && self.state.swap(AWAKE, Ordering::Relaxed) != AWAKE
    }

    /// Called by the owner after taking a frame. If true, it must wake every rank that [`Self::is_blocked`].
    #[inline(always)]
    pub fn has_blocked_senders(&self, fences: Fences) -> bool {
        fences.light();
        // Relaxed: the fence above pairs with the one in `arm`. Acquire: pairs with the Release there.
        self.has_blocked_senders.load(Ordering::Relaxed)
            && self.has_blocked_senders.swap(false, Ordering::Acquire)
    }

    /// Whether the owner sleeps with frames that it could not send.
    pub fn is_blocked(&self) -> bool {
        // Relaxed: ordered by the Acquire in `has_blocked_senders`.
        self.state.load(Ordering::Relaxed) == BLOCKED
    }
}
