//! Keeps the agent's note of the call that a rank is in, by which a crash is blamed on that call.
//!
//! A crash may be any thread's, and the agent cannot tell whose. So the note stands only while the call may touch the
//! program's memory, and not while it waits.

use rmpi_control::call_slot::CallSlot;

pub struct CallNote {
    slot: CallSlot,
    /// What [`Self::pause`] has taken out of the slot, or zero.
    paused: u64,
}

impl From<CallSlot> for CallNote {
    fn from(slot: CallSlot) -> Self {
        Self { slot, paused: 0 }
    }
}

impl Default for CallNote {
    fn default() -> Self {
        CallSlot::unread(0).into()
    }
}

impl CallNote {
    #[inline(always)]
    pub fn enter(&mut self, call: &str) {
        self.slot.enter(call);
    }

    #[inline(always)]
    pub fn leave(&mut self) {
        self.slot.leave();
        self.paused = 0;
    }

    #[inline]
    pub fn pause(&mut self) {
        self.paused |= self.slot.take();
    }

    /// Comes before another thread may take the lock, whose news must not resume this call. Says whether it was paused.
    pub fn hand_over(&mut self) -> bool {
        std::mem::take(&mut self.paused) != 0
    }

    /// Follows any news, and costs little if the note is not paused.
    #[inline(always)]
    pub fn resume(&mut self) {
        if self.paused != 0 {
            self.slot.restore(std::mem::take(&mut self.paused));
        }
    }
}
