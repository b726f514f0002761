//! One rank's view of a communicator.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use super::group::Group;
use crate::tuning::{AREA_CALLS, FLAT_RANKS};

/// How a communicator's ranks lie, as far as the choice of an algorithm goes.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Spread {
    Alone,
    /// Two ranks, anywhere.
    Pair,
    /// Up to [`FLAT_RANKS`] on one node.
    Few,
    /// More on one node.
    Many,
    Nodes,
}

/// Whether a communicator has [shared areas](rmpi_transport::Area).
#[derive(Clone, Copy)]
pub enum Standing {
    /// It asks for them after so many more calls.
    Needs(usize),
    /// With their id.
    Has(usize),
}

/// A group of ranks, and a context in which their messages meet no others.
pub struct Communicator {
    context: u64,
    /// The next four come from the group, so that the fast path need not go through that.
    members: Arc<[u32]>,
    rank: usize,
    nodes: usize,
    spread: Spread,
    pub(crate) group: Arc<Group>,
    /// Collective calls begun on it. Relaxed is enough, since only the thread that has the engine uses it.
    calls: AtomicU32,
    /// Its [`Standing`], with an id as its complement. Relaxed is enough, for the same reason.
    standing: AtomicI32,
    /// See [`Self::lifetime`].
    lifetime: OnceLock<Arc<()>>,
    twin: OnceLock<Arc<Self>>,
    /// Dropping needs no engine, which may be busy: it only leaves the context here.
    dropped: Arc<Mutex<Vec<u64>>>,
}

impl Communicator {
    pub(super) fn new(context: u64, group: Arc<Group>, dropped: Arc<Mutex<Vec<u64>>>) -> Self {
        Self {
            context,
            members: group.members.clone(),
            rank: group.rank,
            nodes: group.nodes(),
            spread: match (group.members.len(), group.nodes()) {
                (..=1, _) => Spread::Alone,
                (2, _) => Spread::Pair,
                (..=FLAT_RANKS, 1) => Spread::Few,
                (_, 1) => Spread::Many,
                _ => Spread::Nodes,
            },
            group,
            calls: AtomicU32::new(0),
            standing: AtomicI32::new(AREA_CALLS as i32),
            lifetime: OnceLock::new(),
            twin: OnceLock::new(),
            dropped,
        }
    }

    /// This rank's number in it.
    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of its ranks.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Each of its ranks' number in the world.
    #[inline(always)]
    pub fn members(&self) -> &[u32] {
        &self.members
    }

    /// The same ranks, for a face's own messages, which then meet none of the program's. It needs no agreement, and
    /// works only while this one lives.
    pub fn twin(&self) -> &Arc<Self> {
        // It is kept, since dropping it would discard the messages that have come early for its next use.
        let make = || {
            Arc::new(Self::new(
                self.context + 2,
                self.group.clone(),
                self.dropped.clone(),
            ))
        };
        self.twin.get_or_init(make)
    }

    pub(super) fn with_group(&self, group: Arc<Group>) -> Arc<Self> {
        Arc::new(Self::new(self.context, group, self.dropped.clone()))
    }

    /// The ranks that can share memory with this one, in rising order. It is one of them.
    pub fn neighbours(&self) -> &[usize] {
        &self.group.by_node[self.group.own_node()]
    }

    /// Whether both belong to one engine.
    pub fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.dropped, &other.dropped)
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> u64 {
        self.context
    }

    #[inline(always)]
    pub(crate) fn nodes(&self) -> usize {
        self.nodes
    }

    #[inline(always)]
    pub(crate) fn spread(&self) -> Spread {
        self.spread
    }

    /// The number of a new collective call.
    #[inline(always)]
    pub(crate) fn next_call(&self) -> u32 {
        let number = self.calls.load(Relaxed);
        self.calls.store(number.wrapping_add(1), Relaxed);
        number
    }

    #[inline]
    pub(crate) fn standing(&self) -> Standing {
        match self.standing.load(Relaxed) {
            calls @ 0.. => Standing::Needs(calls as usize),
            id => Standing::Has(!id as usize),
        }
    }

    pub(crate) fn set_standing(&self, standing: Standing) {
        let number = match standing {
            Standing::Needs(calls) => calls as i32,
            Standing::Has(id) => !(id as i32),
        };
        self.standing.store(number, Relaxed);
    }

    /// What has no strong count once this is dropped.
    pub(crate) fn lifetime(&self) -> Weak<()> {
        Arc::downgrade(self.lifetime.get_or_init(Arc::default))
    }

    /// The number in it of a world rank that belongs to it.
    #[inline(always)]
    pub(crate) fn rank_of(&self, world_rank: u32) -> usize {
        if self.members.get(world_rank as usize) == Some(&world_rank) {
            return world_rank as usize;
        }
        self.group.rank_of(world_rank)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let mut dropped = self.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        dropped.push(self.context);
    }
}
