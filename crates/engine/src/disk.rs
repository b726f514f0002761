//! What a rank does while a call waits for a disk: it lets other threads communicate, and tells its agent.

use std::path::Path;
use std::time::Instant;

use rmpi_control::message::{FileUse, FromRank};

use crate::engine::Engine;
use crate::error::Result;

impl Engine<'_> {
    /// Runs `body`, which makes system calls on the file at `path` and adds up their bytes, without the lock.
    pub fn on_disk<R>(&mut self, path: &str, body: impl FnOnce(&mut FileUse) -> R) -> Result<R> {
        let slot = self.bootstrap.call_slot();
        slot.wait_for_disk(self.call.name, path);
        let started = self.profile.has_sites().then(Instant::now);
        let mut used = FileUse::default();
        self.settle();
        let result = self.block_elsewhere(|| body(&mut used));
        self.interrupt_sleep();
        slot.wait_for_disk("", "");
        if let Some(started) = started {
            used.disk_ns = started.elapsed().as_nanos() as u64;
            self.profile.count_file(path, used);
        }
        result
    }

    /// Has the agent remove the file at the absolute `path` when the job ends, if it still `exists` then.
    pub fn note_temporary(&mut self, path: &Path, exists: bool) {
        let path = path.into();
        // If the agent is gone, the next wait finds that out.
        let _ = self.bootstrap.tell(&FromRank::Temporary { path, exists });
    }
}
