//! Adds up the waiting time of each place in the program, for `--report`.

use std::cmp::Reverse;
use std::time::Duration;

use rmpi_control::message::{PROFILE_ENTRIES, SiteWait};
use rustc_hash::FxHashMap;

/// Finding a C call's site takes microseconds. So waiting is sampled: the call that completes this much gets all of it.
const QUANTUM: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Sites {
    unattributed: Duration,
    /// By the call's name and its site.
    waits: FxHashMap<(&'static str, String), Duration>,
}

impl Sites {
    pub fn add(&mut self, time: Duration, call: &'static str, site: impl FnOnce() -> String) {
        self.unattributed += time;
        if self.unattributed >= QUANTUM {
            *self.waits.entry((call, site())).or_default() +=
                std::mem::take(&mut self.unattributed);
        }
    }

    /// The sites that have waited longest.
    pub fn longest(self) -> Vec<SiteWait> {
        let entry = |((call, site), time): ((&str, _), Duration)| SiteWait {
            call: call.into(),
            site,
            waited_ns: time.as_nanos() as u64,
        };
        let mut waits: Vec<SiteWait> = self.waits.into_iter().map(entry).collect();
        waits.sort_by_key(|wait| Reverse(wait.waited_ns));
        waits.truncate(PROFILE_ENTRIES);
        waits
    }
}
