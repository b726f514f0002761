//! The contexts that a rank has used. None is ever used again, so a late message cannot reach a new communicator.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::communicator::Communicator;
use super::group::Group;

#[derive(Default)]
pub struct Contexts {
    next: u64,
    /// Whether some thread is agreeing on a context with other ranks.
    pub is_agreeing: bool,
    /// With the lowest world rank of each, which tells apart the communicators of one split.
    live: FxHashMap<u64, u32>,
    /// Those of `live` whose communicators have been dropped.
    dropped: Arc<Mutex<Vec<u64>>>,
}

impl Contexts {
    /// The lowest context that this rank can still use.
    pub fn next(&self) -> u64 {
        self.next
    }

    /// Makes a communicator in `context`, which is no lower than [`Self::next`].
    pub fn open(&mut self, context: u64, group: Arc<Group>) -> Arc<Communicator> {
        self.next = context + 2;
        self.live.insert(context, group.lowest_member);
        Arc::new(Communicator::new(context, group, self.dropped.clone()))
    }

    /// Whether no receive can ever be posted in `context` again.
    pub fn is_dead(&self, context: u64) -> bool {
        context < self.next && !self.live.contains_key(&(context & !1))
    }

    pub fn lowest_member(&self, context: u64) -> usize {
        self.live
            .get(&(context & !1))
            .map_or(0, |&member| member as usize)
    }

    /// A context whose communicator has been dropped. It is dead from now on.
    pub fn next_dropped(&mut self) -> Option<u64> {
        let context = self
            .dropped
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop()?;
        self.live.remove(&context);
        Some(context)
    }
}
