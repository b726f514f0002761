//! The accounts of a rank's unexpected messages, which its [flow control](super::flow) keeps.

use rustc_hash::FxHashMap;

use super::arrival::{Spares, Unexpected};
use crate::packet::Part;
use crate::tuning::SPARE_SHARE;

pub struct Budget {
    /// `RMPI_UNMATCHED_BUDGET`.
    pub limit: usize,
    /// What the unexpected messages take outside their queue.
    pub allocated_bytes: usize,
    /// How many of them belong to collectives.
    pub of_collectives: usize,
    /// The senders that are throttled.
    pub throttled: Vec<usize>,
    pub spares: Spares,
    /// What a FIN would say of each dropped message whose sender still waits, by that peer and its send.
    pub unanswered: FxHashMap<(usize, u32), Part>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            allocated_bytes: 0,
            of_collectives: 0,
            throttled: Vec::new(),
            spares: Spares::default(),
            unanswered: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn recycle(&mut self, record: Unexpected) {
        self.spares.keep(record, self.limit / SPARE_SHARE);
    }
}
