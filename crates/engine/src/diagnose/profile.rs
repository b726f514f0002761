//! Adds up a rank's waiting time and, for `--report`, that of each place in the program.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rmpi_control::message::{FileUse, PROFILE_ENTRIES, SiteWait, Summary};
use rustc_hash::FxHashMap;

/// Finding a C call's site takes microseconds. So waiting is sampled: the call that completes this much gets all of it.
const QUANTUM: Duration = Duration::from_millis(1);

/// A program may use a million files, so those after this many share a row.
const MAX_FILES: usize = 64;

pub struct Profile {
    started: Instant,
    waited: Duration,
    /// How much of that has been given to sites.
    attributed: Duration,
    /// By the call's name and its site. It is absent without `--report`.
    sites: Option<FxHashMap<(&'static str, String), Duration>>,
    files: FxHashMap<String, FileUse>,
    pub is_translated: bool,
}

impl Profile {
    pub fn new(has_sites: bool) -> Self {
        Self {
            started: Instant::now(),
            waited: Duration::ZERO,
            attributed: Duration::ZERO,
            sites: has_sites.then(FxHashMap::default),
            files: FxHashMap::default(),
            is_translated: false,
        }
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Says whether the caller should [`Self::attribute`] now.
    #[inline]
    pub fn count_wait(&mut self, time: Duration) -> bool {
        self.waited += time;
        self.sites.is_some() && self.waited - self.attributed >= QUANTUM
    }

    /// Whether the job has `--report`.
    pub fn has_sites(&self) -> bool {
        self.sites.is_some()
    }

    pub fn attribute(&mut self, call: &'static str, site: String) {
        if let Some(sites) = &mut self.sites {
            *sites.entry((call, site)).or_default() += self.waited - self.attributed;
        }
        self.attributed = self.waited;
    }

    pub fn count_file(&mut self, path: &str, used: FileUse) {
        let has_room = self.files.len() < MAX_FILES || self.files.contains_key(path);
        let name = if has_room { path } else { "other files" };
        let total = self.files.entry(name.into()).or_default();
        total.read_bytes += used.read_bytes;
        total.written_bytes += used.written_bytes;
        total.disk_ns += used.disk_ns;
    }

    /// The profile's part of a summary. `peers` gives the busiest, if they are wanted.
    pub fn summary(&self, peers: impl FnOnce() -> Vec<(usize, u64)>) -> Summary {
        let entry = |((call, site), time): (&(&str, String), &Duration)| SiteWait {
            call: (*call).into(),
            site: site.clone(),
            waited_ns: time.as_nanos() as u64,
        };
        let mut sites: Vec<SiteWait> = self.sites.iter().flatten().map(entry).collect();
        sites.sort_by_key(|wait| Reverse(wait.waited_ns));
        sites.truncate(PROFILE_ENTRIES);
        Summary {
            elapsed_ns: self.started.elapsed().as_nanos() as u64,
            waited_ns: self.waited.as_nanos() as u64,
            sites,
            is_translated: self.is_translated,
            files: self.files.clone().into_iter().collect(),
            peers: self.sites.is_some().then(peers).unwrap_or_default(),
            ..Summary::default()
        }
    }
}
