//! Requests that no call waits for: those of futures, which must be woken, and those that the program has let go of.

use std::task::Waker;

use slab::Slab;

use crate::engine::Engine;
use crate::error::Result;
use crate::request::Request;

/// A request's entry among those that no call waits for.
#[derive(Debug)]
pub struct Watch(usize);

enum Watcher {
    /// Without a waker once that is due.
    Future(Request, Option<Waker>),
    /// The request, and what it uses.
    Orphan(
        Request,
        #[expect(dead_code, reason = "it is only kept")] Box<dyn Send>,
    ),
}

#[derive(Default)]
pub struct Watchers {
    entries: Slab<Watcher>,
    orphans: usize,
    /// To be woken when the engine is given back.
    pub(super) due: Vec<Waker>,
}

impl Watchers {
    /// The request of some future that has yet to be woken.
    pub fn awaited(&self) -> Option<Request> {
        self.entries.iter().find_map(|(_, watcher)| match watcher {
            Watcher::Future(request, Some(_)) => Some(*request),
            _ => None,
        })
    }

    pub fn has_orphans(&self) -> bool {
        self.orphans > 0
    }
}

impl Engine {
    /// Has `waker` woken when `request`, which is not done, is. The progress thread sees to that if no other does.
    pub fn watch(&mut self, request: Request, waker: &Waker) -> Result<Watch> {
        self.start_helper()?;
        let id = self
            .watchers
            .entries
            .insert(Watcher::Future(request, Some(waker.clone())));
        self.core.notify_when_done(request, id);
        Ok(Watch(id))
    }

    /// Must come before a watched request is ended. Gives the waker back, unless that is due.
    pub fn unwatch(&mut self, watch: &mut Option<Watch>) -> Option<Waker> {
        match self.watchers.entries.remove(watch.take()?.0) {
            Watcher::Future(_, waker) => waker,
            Watcher::Orphan(..) => None,
        }
    }

    /// Lets go of `request`. A receive that has no message is cancelled. Anything else goes on, and keeps `memory` until
    /// it ends.
    pub fn detach(&mut self, request: Request, memory: Box<dyn Send>) {
        if self.has_ended() || self.core.cancel(request) {
            return;
        }
        if self.core.is_done(request) {
            let _ = self.core.collect(request);
            return;
        }
        let id = self
            .watchers
            .entries
            .insert(Watcher::Orphan(request, memory));
        self.core.notify_when_done(request, id);
        self.watchers.orphans += 1;
        self.update_unusual();
    }

    #[inline]
    pub(crate) fn settle_watchers(&mut self) {
        if !self.core.notified.is_empty() || self.has_ended() {
            self.settle_notified();
        }
    }

    /// An id may since have gone to another watcher, which is then woken early or left alone.
    #[cold]
    fn settle_notified(&mut self) {
        let has_ended = self.has_ended();
        if has_ended {
            self.core
                .notified
                .extend(self.watchers.entries.iter().map(|(id, _)| id));
        }
        while let Some(id) = self.core.notified.pop() {
            match self.watchers.entries.get_mut(id) {
                Some(Watcher::Future(_, waker)) => self.watchers.due.extend(waker.take()),
                Some(&mut Watcher::Orphan(request, _))
                    if has_ended || self.core.is_done(request) =>
                {
                    if !has_ended {
                        let _ = self.core.collect(request);
                    }
                    self.watchers.orphans -= 1;
                    self.watchers.entries.remove(id);
                }
                _ => {}
            }
        }
        self.update_unusual();
    }
}
