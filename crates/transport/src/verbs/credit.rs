//! Credits, which keep an RC sender from ever finding no receive posted. The adapter would pause, and send again.
//!
//! Each connection has a quota of the shared receives. The receiver counts those that it has posted again, and tells
//! that count with every message of its own, or by a datagram if it has none to send.

/// The part of a count that fits beside the kind in a message's immediate data.
pub const COUNT_MASK: u32 = (1 << 24) - 1;

/// The sender's end. Counts wrap around.
#[derive(Default)]
pub struct Credits {
    pub quota: u32,
    sent: u32,
    freed: u32,
}

impl Credits {
    #[inline]
    pub fn left(&self) -> u32 {
        self.quota - self.sent.wrapping_sub(self.freed)
    }

    #[inline]
    pub fn spend(&mut self) {
        self.sent = self.sent.wrapping_add(1);
    }

    /// Takes the receiver's count. A count that a newer one has overtaken wraps to more than was sent, and is ignored.
    #[inline]
    pub fn update(&mut self, freed: u32) {
        let more = freed.wrapping_sub(self.freed) & COUNT_MASK;
        if more <= self.sent.wrapping_sub(self.freed) {
            self.freed = self.freed.wrapping_add(more);
        }
    }
}

/// The receiver's end.
#[derive(Default)]
pub struct Receives {
    received: u32,
    freed: u32,
    told: u32,
}

impl Receives {
    #[inline]
    pub fn on_received(&mut self) {
        self.received = self.received.wrapping_add(1);
    }

    #[inline]
    pub fn on_freed(&mut self) {
        self.freed = self.freed.wrapping_add(1);
    }

    /// Whether the count should not wait for a message to ride on: half the quota is free, or the sender is stuck.
    #[inline]
    pub fn is_due(&self, quota: u32) -> bool {
        let untold = self.freed.wrapping_sub(self.told);
        untold >= quota / 2 || untold > 0 && self.received.wrapping_sub(self.told) >= quota
    }

    /// The count, for a message that is about to go.
    #[inline]
    pub fn count(&self) -> u32 {
        self.freed & COUNT_MASK
    }

    #[inline]
    pub fn on_told(&mut self) {
        self.told = self.freed;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_wrap_around_and_an_old_one_changes_nothing() {
        let start = u32::MAX - 2;
        let mut credits = Credits {
            quota: 8,
            sent: start,
            freed: start,
        };
        (0..6).for_each(|_| credits.spend());
        credits.update(start.wrapping_add(5) & COUNT_MASK);
        assert_eq!(credits.left(), 7);
        credits.update(start.wrapping_add(1) & COUNT_MASK);
        assert_eq!(credits.left(), 7);
    }
}
