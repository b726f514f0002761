//! The threads that are blocked in calls. One of them, the *poller*, polls and sleeps for all. Each of the others parks
//! until what it waits for has come, or until it is to be the next poller.

use std::sync::Arc;

use super::parker::Parker;
use super::sync::this_thread;

/// `W` is what a thread waits for.
pub struct Waiters<W> {
    poller: Option<usize>,
    parked: Vec<(W, Arc<Parker>)>,
}

impl<W> Default for Waiters<W> {
    fn default() -> Self {
        Self {
            poller: None,
            parked: Vec::new(),
        }
    }
}

impl<W> Waiters<W> {
    /// Whether some thread polls, or is about to.
    pub fn is_attended(&self) -> bool {
        self.poller.is_some() || self.has_parked()
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    /// What the parked threads wait for.
    pub fn parked(&self) -> impl Iterator<Item = &W> {
        self.parked.iter().map(|(awaited, _)| awaited)
    }

    /// Makes this thread the poller, unless another is. Says whether it is. Either way it must [`Self::leave`] in the end.
    pub fn try_to_poll(&mut self) -> bool {
        *self.poller.get_or_insert(this_thread()) == this_thread()
    }

    fn resign(&mut self) {
        self.poller.take_if(|poller| *poller == this_thread());
    }

    /// Enters this thread as parked, until it is woken or calls [`Self::unpark`]. If it was the poller, there is now none,
    /// so it may park only for a while.
    pub fn park(&mut self, awaited: W) -> Arc<Parker> {
        self.resign();
        let parker = Arc::<Parker>::default();
        self.parked.push((awaited, parker.clone()));
        parker
    }

    /// For a thread that has stopped parking without being woken.
    pub fn unpark(&mut self, parker: &Arc<Parker>) {
        self.parked.retain(|(_, other)| !Arc::ptr_eq(other, parker));
    }

    /// Wakes the threads for which something `has_come`.
    pub fn wake(&mut self, mut has_come: impl FnMut(&W) -> bool) {
        for (_, parker) in self.parked.extract_if(.., |(awaited, _)| has_come(awaited)) {
            parker.wake();
        }
    }

    /// For a thread whose wait is over. If that leaves nobody to poll, it wakes a thread that will.
    pub fn leave(&mut self) {
        self.resign();
        if self.poller.is_none()
            && let Some((_, parker)) = self.parked.pop()
        {
            parker.wake();
        }
    }
}
