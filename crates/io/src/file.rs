//! The calls on an open file.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use rmpi_engine::{Engine, FileUse};

use crate::disk::{Disk, Mode};
use crate::error::{Outcome, Result, Step};
use crate::group::Group;
use crate::hints::Hints;
use crate::independent;
use crate::open::{self, Opened};
use crate::region::{Access, Cursor};
use crate::two_phase::TwoPhase;

/// A file that the ranks of a group have opened together. A collective call on it fails on all ranks or on none.
pub struct File {
    /// Its ranks.
    pub group: Group,
    pub(crate) disk: Disk,
    pub(crate) path: PathBuf,
    is_one_file: bool,
    /// The first rank's preferred block size.
    block_bytes: usize,
    /// See [`open::aggregators`].
    aggregators: Vec<u32>,
    default_aggregators: usize,
    hints: Mutex<Hints>,
    /// Relaxed is enough, since the engine's lock orders the calls.
    is_atomic: AtomicBool,
}

impl File {
    /// Collective. Only the first rank's `hints` count.
    pub fn open(
        engine: &mut Engine,
        group: Group,
        path: &Path,
        mode: Mode,
        hints: Hints,
    ) -> Result<Self> {
        let Opened {
            disk,
            is_one_file,
            hints,
            block_bytes,
        } = open::open(engine, &group, path, mode, hints)?;
        let (aggregators, default_aggregators) = open::aggregators(engine, &group)?;
        Ok(Self {
            group,
            disk,
            // The program may change its folder before the file is deleted.
            path: std::path::absolute(path).unwrap_or(path.into()),
            is_one_file,
            block_bytes,
            aggregators,
            default_aggregators,
            hints: hints.into(),
            is_atomic: AtomicBool::new(false),
        })
    }

    /// The hints that the program has given.
    pub fn hints(&self) -> Hints {
        *self.hints.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The same, with the defaults for the rest.
    pub fn hints_in_use(&self) -> Hints {
        self.hints().completed(
            self.block_bytes,
            self.default_aggregators,
            self.aggregators.len(),
        )
    }

    /// Takes the first rank's `hints`, within a collective call that has begun with an agreement.
    pub fn set_hints(&self, engine: &mut Engine, hints: Hints) -> Result<()> {
        let hints = self.group.broadcast(engine, 0, hints)?;
        *self.hints.lock().unwrap_or_else(PoisonError::into_inner) = hints;
        Ok(())
    }

    /// Whether each access takes effect as a whole.
    pub fn is_atomic(&self) -> bool {
        self.is_atomic.load(Relaxed)
    }

    /// Collective.
    pub fn set_atomic(&self, engine: &mut Engine, is_atomic: bool) -> Result<()> {
        self.group.check_same(engine, ("atomic", is_atomic), 0)?;
        self.is_atomic.store(is_atomic, Relaxed);
        Ok(())
    }

    /// Reads or writes with no other rank's help, and gives the bytes that were moved.
    pub fn transfer(&self, engine: &mut Engine, access: Access) -> Result<usize> {
        self.group
            .alone(engine, |used| self.transfer_alone(access, used))
    }

    /// The same as a collective call, in which short runs go through the aggregators.
    pub fn transfer_together(&self, engine: &mut Engine, access: Access) -> Result<usize> {
        let hints = self.hints_in_use();
        let long_run_bytes = hints.long_run_bytes[usize::from(access.data.is_write())];
        let may_gather = self.is_one_file && !self.is_atomic() && self.group.comm.size() > 1;
        let (cursor, alone) = if may_gather && access.region.run_bytes() < long_run_bytes {
            (access.region.cursor(), Ok(0))
        } else {
            let moved =
                engine.on_disk(&self.group.name, |used| self.transfer_alone(access, used))?;
            (Cursor::default(), moved)
        };
        let rounds = TwoPhase {
            group: &self.group,
            disk: &self.disk,
            aggregators: &self.aggregators[..hints.aggregators],
            stripe_bytes: hints.buffer_bytes as u64,
            cursor,
            data: access.data,
        };
        Ok(rounds.run(engine, alone.map(drop))? + alone.unwrap_or(0))
    }

    fn transfer_alone(&self, access: Access, used: &mut FileUse) -> Outcome<usize> {
        let mut transfer = || independent::transfer(&self.disk, access, used);
        if self.is_atomic() && access.data.bytes() > 0 {
            return self
                .disk
                .with_lock(access.region.bounds(), access.data.is_write(), transfer);
        }
        transfer()
    }

    /// Its length in bytes.
    pub fn size(&self, engine: &mut Engine) -> Result<u64> {
        self.group.alone(engine, |_| self.disk.size())
    }

    /// The length that the first rank finds once all are here. Collective.
    pub fn size_together(&self, engine: &mut Engine) -> Result<u64> {
        let mut size = 0;
        self.group
            .on_first(engine, "size", |_| self.disk.size().map(|it| size = it))?;
        self.group.broadcast(engine, 0, size)
    }

    /// Collective.
    pub fn resize(&self, engine: &mut Engine, size: u64) -> Result<()> {
        self.group
            .on_first(engine, ("resize", size), |_| self.disk.resize(size))
    }

    /// Makes sure of room for the first `size` bytes. Collective.
    pub fn allocate(&self, engine: &mut Engine, size: u64) -> Result<()> {
        self.group.on_first(engine, ("allocate", size), |used| {
            self.disk.allocate(size, used)
        })
    }

    /// Puts all ranks' writes on the disk, and lets this rank see those that others have put there. Collective.
    pub fn sync(&self, engine: &mut Engine) -> Result<()> {
        let has_other_nodes = engine.nodes() > 1;
        self.group.on_all(engine, "sync", |_| {
            if has_other_nodes {
                self.disk
                    .share_with_other_nodes()
                    .map_err(|it| Step::Sync.failed(it))?;
            }
            self.disk.sync()
        })
    }

    /// Syncs and closes. Collective.
    pub fn close(self, engine: &mut Engine) -> Result<()> {
        self.group
            .on_all(engine, "close", |_| self.disk.sync().and(self.disk.close()))
    }

    /// Collective.
    pub fn close_and_delete(self, engine: &mut Engine) -> Result<()> {
        drop(self.disk);
        self.group
            .on_first(engine, "delete", |_| remove(&self.path))
    }
}

fn remove(path: &Path) -> Outcome {
    std::fs::remove_file(path).map_err(|it| Step::Delete.failed(it))
}

/// Deletes a file, with no other rank's help.
pub fn delete(engine: &mut Engine, path: &Path) -> Result<()> {
    let name = path.display().to_string();
    let outcome = engine.on_disk(&name, |_| remove(path))?;
    outcome.map_err(|fault| fault.at(engine, engine.place().0, &name))
}
