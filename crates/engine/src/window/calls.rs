//! The calls of the faces on a window. Each tries its part in the core, and waits for news until that has finished.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use rmpi_transport::{Fault, RawSpanMut, Router};

use super::access::{Access, Need};
use super::link::Hold;
use super::locks::LockKind;
use super::origin::{Failure, Operation, outside};
use super::state::{WindowId, Windows};
use crate::awaited::{Event, Wait};
use crate::engine::Engine;
use crate::envelope::Collective;
use crate::error::Result;
use crate::request::Request;
use crate::tuning::{BUSY_ACCESSES, SPIN, WINDOW_CALLS_PER_POLL, WINDOW_LOOKS_PER_POLL};

/// How far a flush goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Completion {
    /// The program has its buffers back.
    Local,
    /// The accesses have also taken effect at their targets.
    Remote,
}

/// Accesses.
impl Engine<'_> {
    /// Starts an access, which only a flush completes. It may wait for room, and at first contact for its target's size.
    /// Its buffers and their layouts must stay until a flush of either kind.
    #[inline(always)]
    pub fn access(&mut self, window: WindowId, access: &Access) -> Result<()> {
        if !self.access_at_once(window, access)? {
            self.issue(&mut Operation::new(window.0, *access))?;
        }
        Ok(())
    }

    /// The same, but its buffers are free once its request has ended.
    #[inline(always)]
    pub fn start_access(&mut self, window: WindowId, access: &Access) -> Result<Request> {
        if self.access_at_once(window, access)? {
            return Ok(Request::Done);
        }
        self.issue_with_request(Operation::new(window.0, *access))
    }

    /// The same, and it waits for that.
    #[inline(always)]
    pub fn complete_access(&mut self, window: WindowId, access: &Access) -> Result<()> {
        let request = self.start_access(window, access)?;
        if request != Request::Done {
            let waited = self.profile.waited();
            self.wait(request)?;
            self.note_delay(window, Some(access.rank), waited);
        }
        self.end_look()
    }

    #[inline(always)]
    fn access_at_once(&mut self, window: WindowId, access: &Access) -> Result<bool> {
        self.check_rank(window, access.rank)?;
        let windows = &mut self.core.windows;
        windows.note(access);
        if access.bytes() == 0 {
            return Ok(true);
        }
        windows
            .access_mapped(window.0, access)
            .map_err(|reason| self.invalid(reason))
    }

    #[inline(always)]
    fn check_rank(&self, window: WindowId, rank: usize) -> Result<()> {
        let comm = &self.core.windows.all[window.0].comm;
        match rank < comm.size() {
            true => Ok(()),
            false => Err(self.no_such_rank(comm, "at", rank, None)),
        }
    }

    #[inline(never)]
    fn issue(&mut self, operation: &mut Operation) -> Result<()> {
        loop {
            let core = &mut self.core;
            match core.windows.issue(&mut core.router, operation) {
                Ok(None) => return Ok(()),
                Ok(Some(need)) => self.await_news(need)?,
                Err(Failure::Outside(reason)) => return Err(self.invalid(reason)),
                Err(Failure::Transport(fault)) => return Err(self.give_up(self.core.error(fault))),
            }
        }
    }

    #[inline(never)]
    fn issue_with_request(&mut self, mut operation: Operation) -> Result<Request> {
        let id = self.core.windows.add_request(&mut operation);
        let issued = self.issue(&mut operation);
        if issued.is_ok() && !self.is_done(Request::Window(id)) {
            return Ok(Request::Window(id));
        }
        self.core.windows.requests.remove(id);
        issued.map(|()| Request::Done)
    }

    fn await_news(&mut self, need: Need) -> Result<()> {
        let news = self.core.windows.news;
        self.block(Wait::event(Event::Window(need, news)), None)
    }

    /// Tries `step` until it needs nothing more.
    #[inline(always)]
    fn until_done(
        &mut self,
        mut step: impl FnMut(&mut Windows, &mut Router) -> std::result::Result<Option<Need>, Fault>,
    ) -> Result<()> {
        loop {
            let core = &mut self.core;
            match step(&mut core.windows, &mut core.router) {
                Ok(None) => return Ok(()),
                Ok(Some(need)) => self.await_news(need)?,
                Err(fault) => return Err(self.give_up(self.core.error(fault))),
            }
        }
    }
}

/// Completion.
impl Engine<'_> {
    /// Completes this rank's accesses to `rank`, or to all ranks.
    #[inline(always)]
    pub fn flush_window(
        &mut self,
        window: WindowId,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        self.complete(window, rank, completion)?;
        self.end_look()
    }

    #[inline(always)]
    fn complete(
        &mut self,
        window: WindowId,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        rank.map_or(Ok(()), |rank| self.check_rank(window, rank))?;
        if completion == Completion::Remote {
            // SeqCst: pairs with the same in other ranks. Stores to mapped memory come before this rank's later loads.
            fence(Ordering::SeqCst);
        }
        match self.has_accesses(window) {
            true => self.complete_links(window, rank, completion),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn complete_links(
        &mut self,
        window: WindowId,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        let (waited, is_remote) = (self.profile.waited(), completion == Completion::Remote);
        self.core.windows.all[window.0].flushes += 1;
        self.until_done(|windows, router| windows.flush(router, window.0, rank, is_remote))?;
        self.core.windows.all[window.0].flushes -= 1;
        self.core.windows.news += 1;
        self.interrupt_sleep();
        self.note_delay(window, rank, waited);
        match self.core.windows.all[window.0].refused.take() {
            Some((bytes, rank)) => Err(self.invalid(outside(bytes, rank, 1, None) + " any more")),
            None => Ok(()),
        }
    }

    /// If `rank` has kept this one waiting since that had `waited` so long, and the last time too, it is computing
    /// and frames to it are slow.
    fn note_delay(&mut self, window: WindowId, rank: Option<usize>, waited: std::time::Duration) {
        let is_late = self.profile.waited() - waited > SPIN;
        let links = &mut self.core.windows.all[window.0].links;
        let link = match rank {
            Some(rank) => links.get_mut(&rank),
            None if links.len() == 1 => links.values_mut().next(),
            None => None,
        };
        if let Some(link) = link
            && std::mem::replace(&mut link.was_late, is_late)
            && is_late
        {
            link.busy_for = BUSY_ACCESSES;
        }
    }

    /// Whether any access of this rank's may not be complete.
    #[inline(always)]
    pub fn has_accesses(&self, window: WindowId) -> bool {
        !self.core.windows.all[window.0].active.is_empty()
    }

    /// Orders this rank's own loads and stores of a window with those of others.
    pub fn sync_window(&mut self) -> Result<()> {
        // SeqCst: pairs with the same in other ranks.
        fence(Ordering::SeqCst);
        self.end_look()
    }

    /// Ends a call that the program may be spinning on. Such a loop must make progress, and may be a way of waiting.
    #[inline(always)]
    fn end_look(&mut self) -> Result<()> {
        let Windows {
            polling, changes, ..
        } = &mut self.core.windows;
        let is_vain = std::mem::replace(&mut polling.changes, *changes) == *changes;
        polling.debt += if is_vain {
            WINDOW_CALLS_PER_POLL / WINDOW_LOOKS_PER_POLL
        } else {
            1
        };
        if polling.debt >= WINDOW_CALLS_PER_POLL {
            polling.debt = 0;
            self.poll_until(|_| false)?;
        }
        if is_vain {
            self.looked_in_vain()
        } else {
            Ok(())
        }
    }

    #[inline]
    fn looked_in_vain(&mut self) -> Result<()> {
        let Windows {
            polling, traffic, ..
        } = &mut self.core.windows;
        // The looks that have taken a shortcut count as one more.
        let frames = 1 + *traffic - std::mem::replace(&mut polling.traffic, *traffic);
        self.diagnosis
            .polling
            .allow_for(frames.try_into().unwrap_or(u8::MAX));
        self.polled_in_vain(Wait::event(Event::Window(Need::Change, 0)))
    }

    /// Completes every rank's accesses, and returns when all have called it.
    pub fn fence(&mut self, window: WindowId) -> Result<()> {
        self.complete_everywhere(window, Collective::Fence)
    }

    /// The same, for a window that every rank is about to close.
    pub fn last_fence(&mut self, window: WindowId) -> Result<()> {
        self.complete_everywhere(window, Collective::FreeWindow)
    }

    fn complete_everywhere(&mut self, window: WindowId, call: Collective) -> Result<()> {
        let completed = self.complete(window, None, Completion::Remote);
        self.check_alive()?;
        let comm = self.core.windows.all[window.0].comm.clone();
        self.barrier_as(&comm, call).and(completed)
    }

    /// Ends this rank's use of a window, and waits for nobody. It must have nothing under way, unless the job has ended.
    pub fn close_window(&mut self, window: WindowId) {
        if self.ended.is_some() {
            return drop(self.core.windows.all.remove(window.0));
        }
        let core = &mut self.core;
        core.windows.close(&mut core.router, window);
        // The program's next call hears of a failure.
        let _ = self.send_records();
    }

    fn send_records(&mut self) -> Result<()> {
        self.until_done(|windows, router| windows.send(router).map(|_| None))
    }
}

/// Locks.
impl Engine<'_> {
    /// Whether this rank holds or has asked for the lock of `rank`, which must exist, by itself or with all.
    #[inline(always)]
    pub fn is_locked(&mut self, window: WindowId, rank: usize) -> bool {
        let window = &mut self.core.windows.all[window.0];
        *window.hold(rank) != Hold::Free || window.hold_on_all != Hold::Free
    }

    /// Waits for the lock of `rank`. Without a `kind` the program has promised that no other rank is in the way.
    #[inline(always)]
    pub fn lock_window(
        &mut self,
        window: WindowId,
        rank: usize,
        kind: Option<LockKind>,
    ) -> Result<()> {
        self.check_rank(window, rank)?;
        if self.is_locked(window, rank) {
            return Err(self.invalid(format_args!(
                "this rank has locked the window of rank {rank} already"
            )));
        }
        self.acquire(window, rank, kind)
    }

    #[inline(always)]
    fn acquire(&mut self, window: WindowId, rank: usize, kind: Option<LockKind>) -> Result<()> {
        match kind {
            Some(kind) => self.until_done(|windows, _| Ok(windows.lock(window.0, rank, kind)))?,
            None => *self.core.windows.all[window.0].hold(rank) = Hold::Assumed,
        }
        Ok(())
    }

    /// Completes this rank's accesses to `rank`, and lets go of its lock.
    #[inline(always)]
    pub fn unlock_window(&mut self, window: WindowId, rank: usize) -> Result<()> {
        let is_linked = self.has_accesses(window);
        let completed = if is_linked {
            self.complete_links(window, Some(rank), Completion::Remote)
        } else {
            Ok(())
        };
        self.check_alive()?;
        let core = &mut self.core;
        core.windows.unlock(&mut core.router, window.0, rank);
        if core.windows.has_chores() {
            self.send_records()?;
        }
        self.end_look().and(completed)
    }

    /// Takes a shared lock of every rank: of those on this node now, and of each other when it is first accessed.
    pub fn lock_all(&mut self, window: WindowId, kind: Option<LockKind>) -> Result<()> {
        for place in 0..self.core.windows.all[window.0].neighbours.len() {
            self.acquire(
                window,
                self.core.windows.all[window.0].neighbours[place].rank,
                kind,
            )?;
        }
        self.core.windows.all[window.0].hold_on_all = kind.map_or(Hold::Assumed, Hold::Held);
        Ok(())
    }

    /// Completes all this rank's accesses, and lets go of those locks.
    pub fn unlock_all(&mut self, window: WindowId) -> Result<()> {
        let completed = self.complete(window, None, Completion::Remote);
        self.check_alive()?;
        let core = &mut self.core;
        let held = &mut core.windows.all[window.0];
        held.hold_on_all = Hold::Free;
        let ranks = held
            .neighbours
            .iter()
            .map(|it| it.rank)
            .chain(held.links.keys().copied());
        for rank in ranks.collect::<Vec<_>>() {
            core.windows.unlock(&mut core.router, window.0, rank);
        }
        self.send_records()?;
        self.end_look().and(completed)
    }
}

/// Memory.
impl Engine<'_> {
    /// The memory of `rank` and its unit, if this rank can load from it and store to it.
    pub fn window_memory(&self, window: WindowId, rank: usize) -> Option<(RawSpanMut, usize)> {
        self.core.windows.all[window.0].neighbour(rank)?.mapped
    }

    /// Adds `memory` to a dynamic window. It must stay until it is detached, or the window is closed.
    pub fn attach(&mut self, window: WindowId, memory: RawSpanMut) -> Result<()> {
        let start = memory.as_ptr().expose_provenance() as isize;
        let bytes: Range<isize> = start..start.saturating_add_unsigned(memory.len());
        let regions = &mut self.core.windows.all[window.0].regions;
        if let Some(other) = regions.overlapping(&bytes) {
            return Err(self.invalid(format_args!(
                "the memory at {start:#x} overlaps that at {other:#x}, which is attached"
            )));
        }
        regions.insert(bytes);
        Ok(())
    }

    /// Takes the memory at `address` out again.
    pub fn detach_memory(&mut self, window: WindowId, address: usize) -> Result<()> {
        match self.core.windows.all[window.0]
            .regions
            .remove(address as isize)
        {
            true => Ok(()),
            false => Err(self.invalid(format_args!("no memory at {address:#x} is attached"))),
        }
    }
}
