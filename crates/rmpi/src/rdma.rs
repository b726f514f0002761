//! What a rank can learn of its use of RDMA while it runs.

use std::time::Duration;

use crate::{Access, Comm, Result};

/// How this rank's long messages have gone over verbs so far. `rmpirun --report` prints the sums for a job.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RdmaStatistics {
    /// Bytes that its adapter has read from a sender's buffer straight into a receive's.
    pub zero_copy_bytes: u64,
    /// Long buffers that were registered already.
    pub cache_hits: u64,
    /// Long buffers that were not.
    pub cache_misses: u64,
    /// Why there is no registration cache.
    pub cache_off: Option<String>,
    /// Registrations of the program's memory.
    pub registrations: u64,
    /// Those that the lock limit or the adapter refused, so that the data was copied.
    pub failed_registrations: u64,
    /// How often it had to stop sending until a receiver caught up.
    pub stalls: u64,
    /// What it took at start-up to register and deregister one page.
    pub registration_time: Duration,
    /// What each further MiB took.
    pub registration_time_per_mib: Duration,
    /// How many bytes it may lock, if there is a limit.
    pub lock_limit: Option<u64>,
}

impl<A: Access> Comm<A> {
    /// The counts of this rank, on all its communicators, or `None` if the job does not use verbs.
    ///
    /// ```
    /// let statistics = rmpi::local(2, |world| world.rdma_statistics())?;
    /// assert_eq!(statistics, [None, None]);
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn rdma_statistics(&self) -> Result<Option<RdmaStatistics>> {
        let summary = self.call("rdma_statistics", |engine, _| Ok(engine.rdma_summary()))?;
        Ok(summary.map(|it| RdmaStatistics {
            zero_copy_bytes: it.zero_copy_bytes,
            cache_hits: it.cache_hits,
            cache_misses: it.cache_misses,
            cache_off: it.cache_off,
            registrations: it.registrations,
            failed_registrations: it.failed_registrations,
            stalls: it.stalls,
            registration_time: Duration::from_nanos(it.registration_ns),
            registration_time_per_mib: Duration::from_nanos(it.registration_ns_per_mib),
            lock_limit: it.lock_limit,
        }))
    }
}
