//! Which communicators have [shared areas](Area), and the meetings that this rank waits in.
//!
//! A rank has only a few areas. So a communicator gets them only once it has earned them, by many calls or a long one, and
//! only if each of its ranks has one free. Until then its collectives go by messages.

use std::sync::{Arc, Weak};

use rmpi_transport::{Area, Router};
use slab::Slab;

use crate::comm::Communicator;
use crate::envelope::Envelope;

/// The areas of one communicator: one of each of its ranks.
pub struct AreaSet {
    /// It lets go of its areas some time after this has been dropped.
    comm: Weak<()>,
    members: Arc<[u32]>,
    /// Which of each rank's areas it is.
    indices: Box<[u8]>,
    /// How many meetings this rank has come to.
    pub meetings: u64,
    /// How many buffers have been used. Each is filled again only two meetings after it was filled.
    pub turns: usize,
    /// The call in which this rank waits for the end of a meeting.
    pub waiting: Option<Envelope>,
}

impl AreaSet {
    /// That of the communicator's `rank`.
    #[inline]
    pub fn area<'a>(&self, router: &'a Router, rank: usize) -> &'a Area {
        &router.areas(self.members[rank] as usize)[usize::from(self.indices[rank])]
    }

    /// The world ranks that have not come to the current meeting.
    pub fn absent(&self, router: &Router) -> impl Iterator<Item = usize> {
        let ranks = 0..self.members.len();
        let absent = ranks.filter(|&rank| !self.area(router, rank).has_come_to(self.meetings));
        absent.map(|rank| self.members[rank] as usize)
    }
}

#[derive(Default)]
pub struct Areas {
    pub sets: Slab<AreaSet>,
    /// How many of them have a thread waiting.
    waits: usize,
    /// How many waits have ended.
    ended: u64,
}

impl Areas {
    /// Takes one of this rank's areas for `comm`, if one is free.
    pub fn claim(&mut self, router: &Router, comm: &Communicator) -> Option<u8> {
        self.leave_dropped(router);
        let mut own = router.areas(router.topology().rank).iter();
        own.position(|area| area.claim(comm.size()))
            .map(|it| it as u8)
    }

    /// Takes what each rank of `comm` has claimed, or a higher number if it has nothing. Gives the set's id, if all have.
    pub fn add(&mut self, router: &Router, comm: &Communicator, indices: &[u8]) -> Option<usize> {
        let ranks = comm.members().iter().zip(indices);
        let areas =
            ranks.map(|(&rank, &index)| router.areas(rank as usize).get(usize::from(index)));
        if areas.clone().any(|area| area.is_none()) {
            areas.flatten().for_each(Area::leave);
            return None;
        }
        Some(self.sets.insert(AreaSet {
            comm: comm.lifetime(),
            members: comm.group.members.clone(),
            indices: indices.into(),
            meetings: 0,
            turns: 0,
            waiting: None,
        }))
    }

    /// Lets go of the areas of communicators that the program has dropped.
    pub fn leave_dropped(&mut self, router: &Router) {
        self.sets.retain(|_, set| {
            let is_dropped = set.comm.strong_count() == 0;
            if is_dropped {
                (0..set.members.len()).for_each(|rank| set.area(router, rank).leave());
            }
            !is_dropped
        });
    }

    /// Makes each poll look for the end of the current meeting of the set `id`.
    pub fn start_waiting(&mut self, id: usize, call: Envelope) {
        self.sets[id].waiting = Some(call);
        self.waits += 1;
    }

    /// Says whether a wait has ended.
    #[inline]
    pub fn poll(&mut self, router: &mut Router) -> bool {
        self.waits > 0 && self.poll_waits(router)
    }

    fn poll_waits(&mut self, router: &mut Router) -> bool {
        let waits = self.waits;
        for (_, set) in &mut self.sets {
            if set.waiting.is_some() && set.area(router, 0).is_released(set.meetings) {
                router.count_wake_up();
                set.waiting = None;
                self.waits -= 1;
                self.ended += 1;
            }
        }
        self.waits < waits
    }

    /// Rises with each wait that ends.
    #[inline]
    pub fn news(&self) -> u64 {
        self.ended
    }
}
