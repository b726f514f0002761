//! The contexts that a rank has used. None is ever used again, so a late message cannot reach a new communicator.
//!
//! The ranks of a new communicator each propose a context, and take the highest. No two proposals of a job are equal, so
//! any number of these agreements may be under way at once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::communicator::Communicator;
use super::group::Group;
use crate::envelope::CONTEXTS_EACH;

/// The communicators that need no agreement. A rank may open one at any time, so none of them is ever dead.
#[derive(Clone, Copy)]
pub enum Predefined {
    /// All ranks.
    World,
    /// Only this one.
    Alone,
    /// All ranks again, for the C libraries of a Rust program.
    SecondWorld,
}

const PREDEFINED_CONTEXTS: u64 = 3 * CONTEXTS_EACH;

/// What a diagnosis needs to know of a communicator.
pub struct Live {
    pub group: Arc<Group>,
    /// If so, the program does not number its peers as `group` does.
    pub has_second_group: bool,
}

#[derive(Default)]
pub struct Contexts {
    /// The lowest context that this rank has neither used nor proposed.
    next: u64,
    /// This rank's proposals in the agreements that are under way.
    proposals: BTreeSet<u64>,
    live: FxHashMap<u64, Live>,
    /// Those of `live` whose communicators have been dropped.
    dropped: Arc<Mutex<Vec<u64>>>,
}

impl Contexts {
    /// Begins an agreement. World `rank` of `size` may propose only every `size`th communicator's context.
    pub fn propose(&mut self, rank: usize, size: usize) -> u64 {
        let round = self
            .next
            .max(PREDEFINED_CONTEXTS)
            .next_multiple_of(size as u64 * CONTEXTS_EACH);
        let proposal = round + rank as u64 * CONTEXTS_EACH;
        self.next = proposal + CONTEXTS_EACH;
        self.proposals.insert(proposal);
        proposal
    }

    pub fn end_agreement(&mut self, proposal: u64) {
        self.proposals.remove(&proposal);
    }

    pub fn open(&mut self, context: u64, group: Arc<Group>) -> Arc<Communicator> {
        self.next = self.next.max(context + CONTEXTS_EACH);
        let live = Live {
            group: group.clone(),
            has_second_group: false,
        };
        self.live.insert(context, live);
        Arc::new(Communicator::new(context, group, self.dropped.clone()))
    }

    pub fn note_second_group(&mut self, context: u64) {
        if let Some(live) = self.live.get_mut(&context) {
            live.has_second_group = true;
        }
    }

    pub fn find(&self, context: u64) -> Option<&Live> {
        self.live.get(&(context - context % CONTEXTS_EACH))
    }

    /// Whether no receive can ever be posted in `context` again.
    pub fn is_dead(&self, context: u64) -> bool {
        let lowest_future = *self.proposals.first().unwrap_or(&self.next);
        (PREDEFINED_CONTEXTS..lowest_future).contains(&context) && self.find(context).is_none()
    }

    /// It tells apart the communicators of one split.
    pub fn lowest_member(&self, context: u64) -> usize {
        self.find(context)
            .map_or(0, |live| live.group.lowest_member as usize)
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
