//! Requests that no call waits for: those of futures, which must be woken, and *orphans*, which the program has let go of.

use std::panic::{self, AssertUnwindSafe};
use std::task::Waker;

use crate::core::Core;
use crate::error::Error;
use crate::pool::Pool;
use crate::request::Request;

/// A future's entry among the requests that no call waits for.
#[derive(Debug)]
pub struct Watch(usize);

enum Watcher {
    /// Without a waker once that is due.
    Future(Request, Option<Waker>),
    /// The request, and what it uses.
    Orphan(Request, Box<dyn Send>),
}

/// Code of the program's that is due to run. It may call rmpi, so it must run without the lock.
#[derive(Default)]
pub struct Due {
    wakers: Vec<Waker>,
    pub to_drop: Vec<Box<dyn Send>>,
}

impl Due {
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.to_drop.is_empty()
    }

    pub fn run(self) {
        // A panic here is no fault of the call that has found the news, and has been printed.
        fn contain(code: impl FnOnce()) {
            let _ = panic::catch_unwind(AssertUnwindSafe(code)).map_err(std::mem::forget);
        }
        for waker in self.wakers {
            contain(|| waker.wake());
        }
        for memory in self.to_drop {
            contain(|| drop(memory));
        }
    }
}

#[derive(Default)]
pub struct Watchers {
    entries: Pool<Watcher>,
    /// How many are futures that have yet to be woken.
    futures: usize,
    due: Due,
    /// That of the first orphan that has failed.
    error: Option<Error>,
}

impl Watchers {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.due.is_empty()
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn has_futures(&self) -> bool {
        self.futures > 0
    }

    /// The request of some future that has yet to be woken.
    pub fn awaited(&self) -> Option<Request> {
        self.entries.values().find_map(|watcher| match watcher {
            Watcher::Future(request, Some(_)) => Some(*request),
            _ => None,
        })
    }

    /// The first error that the program has had no request to hear of.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// See [`Self::error`].
    pub fn note_error(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    /// Has `waker` woken when `request`, which is not done, is.
    pub fn watch(&mut self, core: &mut Core, request: Request, waker: Waker) -> Watch {
        let id = self.entries.insert(Watcher::Future(request, Some(waker)));
        self.futures += 1;
        core.notify_when_done(request, id);
        Watch(id)
    }

    /// Must come before a watched request is ended.
    pub fn unwatch(&mut self, Watch(id): Watch) {
        if let Some(Watcher::Future(_, Some(waker))) = self.entries.remove(id) {
            self.futures -= 1;
            self.due.to_drop.push(Box::new(waker));
        }
    }

    /// Keeps `memory` until `request` is done, and then ends that.
    pub fn adopt(&mut self, core: &mut Core, request: Request, memory: Box<dyn Send>) {
        if core.is_done(request) {
            return self.end_orphan(core, request, memory);
        }
        let id = self.entries.insert(Watcher::Orphan(request, memory));
        core.notify_when_done(request, id);
    }

    fn end_orphan(&mut self, core: &mut Core, request: Request, memory: Box<dyn Send>) {
        if let Err(error) = core.collect(request) {
            self.note_error(error);
        }
        self.drop_later(memory);
    }

    pub fn drop_later(&mut self, memory: Box<dyn Send>) {
        self.due.to_drop.push(memory);
    }

    /// Deals with the requests that have become done. An id may since have gone to another watcher, which is then woken
    /// early or left alone.
    pub fn settle(&mut self, core: &mut Core) {
        while let Some(id) = core.next_notified() {
            match self.entries.get(id) {
                Some(Watcher::Future(..)) => self.wake(id),
                Some(&Watcher::Orphan(request, _)) if core.is_done(request) => {
                    if let Some(Watcher::Orphan(_, memory)) = self.entries.remove(id) {
                        self.end_orphan(core, request, memory);
                    }
                }
                _ => {}
            }
        }
    }

    /// Wakes every future and lets go of every orphan, since the job has ended.
    pub fn settle_all(&mut self) {
        for id in 0..self.entries.bound() {
            if let Some(Watcher::Future(..)) = self.entries.get(id) {
                self.wake(id);
            } else if let Some(Watcher::Orphan(_, memory)) = self.entries.remove(id) {
                self.drop_later(memory);
            }
        }
    }

    fn wake(&mut self, id: usize) {
        if let Watcher::Future(_, waker) = &mut self.entries[id]
            && let Some(waker) = waker.take()
        {
            self.futures -= 1;
            self.due.wakers.push(waker);
        }
    }

    pub fn take_due(&mut self) -> Due {
        std::mem::take(&mut self.due)
    }
}
