//! The sleep and wake protocol.
//!
//! A sleeper announces itself, fences, and looks once more for work. A waker publishes work, fences, and looks for a
//! sleeper. So at least one sees the other. With `membarrier` the sleeper pays for both fences.

use super::sync::{AtomicBool, AtomicU8, Fences, Ordering};

const AWAKE: u8 = 0;
/// Asleep until a frame comes.
const ASLEEP: u8 = 1;
/// Asleep until a frame comes or a full queue has room.
const WANTS_ROOM: u8 = 2;

/// What the node knows about one rank's sleep.
#[derive(Default)]
#[repr(C)]
pub struct Bell {
    state: AtomicU8,
    /// Some rank sleeps until this one has taken a frame.
    is_room_wanted: AtomicBool,
}

impl Bell {
    /// Announces that the owner is about to sleep, with frames left for the owners of `full`. It must poll once more.
    pub fn arm<'a>(&self, full: impl Iterator<Item = &'a Bell>, fences: Fences) {
        let mut full = full.peekable();
        // Relaxed: the fence below pairs with the one in `must_ring`.
        self.state.store(
            if full.peek().is_some() {
                WANTS_ROOM
            } else {
                ASLEEP
            },
            Ordering::Relaxed,
        );
        for bell in full {
            // Release: pairs with the Acquire in `must_offer_room`, whose caller then sees the state above. A swap
            // keeps that true for every sleeper, and not only for the last.
            bell.is_room_wanted.swap(true, Ordering::Release);
        }
        fences.heavy();
    }

    pub fn disarm(&self) {
        // Relaxed: pairs with nothing. A late store costs only a needless ring.
        self.state.store(AWAKE, Ordering::Relaxed);
    }

    /// Called after publishing a frame for the owner. True for only one of those who find it asleep.
    #[inline(always)]
    pub fn must_ring(&self, fences: Fences) -> bool {
        fences.light();
        // Relaxed: the fence above pairs with the one in `arm`.
        self.state.load(Ordering::Relaxed) != AWAKE
            && self.state.swap(AWAKE, Ordering::Relaxed) != AWAKE
    }

    /// Called by the owner after taking a frame. If true, it must ring all whose [`Self::wants_room`] is.
    #[inline(always)]
    pub fn must_offer_room(&self, fences: Fences) -> bool {
        fences.light();
        // Relaxed: the fence above pairs with the one in `arm`. Acquire: pairs with the Release there.
        self.is_room_wanted.load(Ordering::Relaxed)
            && self.is_room_wanted.swap(false, Ordering::Acquire)
    }

    pub fn wants_room(&self) -> bool {
        // Relaxed: ordered by the Acquire in `must_offer_room`.
        self.state.load(Ordering::Relaxed) == WANTS_ROOM
    }
}
