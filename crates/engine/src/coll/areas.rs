//! Which communicators have [shared areas](Area), and what this rank waits for on them.
//!
//! A rank has only a few areas. So a communicator gets them only once it has [earned](super::earning) them, and only if each
//! of its ranks has one free. Until then its collectives go by messages.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Weak;

use rmpi_transport::{Area, Board, Router, Transport};
use slab::Slab;

use crate::comm::Communicator;
use crate::envelope::Envelope;

/// What a rank can wait for on areas.
#[derive(Clone, Copy)]
pub enum Goal {
    /// The end of this meeting.
    End(u64),
    /// The note of the rank at this position.
    Note { meeting: u64, position: usize },
}

/// One rank's area.
pub struct Member {
    /// A world rank.
    pub peer: u32,
    index: u8,
}

/// The areas that one communicator has on this node.
pub struct AreaSet {
    /// It lets go of its areas some time after this has been dropped.
    comm: Weak<()>,
    pub members: Box<[Member]>,
    /// The members' positions in the communicator, and this rank's.
    pub positions: Range<usize>,
    pub position: usize,
    /// The ranks of the communicator, on all nodes.
    pub ranks: usize,
    /// How many meetings this rank's calls have planned.
    pub meetings: u64,
    /// The non-blocking calls that have not finished. A rank comes to meetings in order, so only the first may take steps.
    pub queue: VecDeque<usize>,
    /// What the call whose turn it is waits for.
    pub waiting: Option<(Goal, Envelope)>,
}

impl AreaSet {
    /// The world rank at `position`.
    #[inline]
    pub fn peer(&self, position: usize) -> usize {
        self.members[position - self.positions.start].peer as usize
    }

    #[inline]
    pub fn area<'a>(&self, router: &'a Router, position: usize) -> &'a Area {
        let Member { peer, index } = self.members[position - self.positions.start];
        &router.areas(peer as usize)[usize::from(index)]
    }

    #[inline]
    pub fn board<'a>(&self, router: &'a Router, position: usize) -> &'a Board {
        &self.area(router, position).board
    }

    #[inline]
    pub fn has_reached(&self, router: &Router, goal: Goal) -> bool {
        match goal {
            Goal::End(meeting) => self.board(router, self.positions.start).has_ended(meeting),
            Goal::Note { meeting, position } => {
                self.board(router, position).note(meeting).is_some()
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_none() && self.queue.is_empty()
    }

    /// The world ranks that `goal` still needs.
    pub fn absent(&self, router: &Router, goal: Goal) -> impl Iterator<Item = usize> {
        let (meeting, needed) = match goal {
            Goal::End(meeting) => (meeting, self.positions.clone()),
            Goal::Note { meeting, position } => (meeting, position..position + 1),
        };
        let absent = needed.filter(move |&it| self.board(router, it).note(meeting).is_none());
        absent.map(|position| self.peer(position))
    }
}

#[derive(Default)]
pub struct Areas {
    pub sets: Slab<AreaSet>,
    /// The sets that have a call waiting.
    waits: Vec<usize>,
    /// How many waits have ended.
    ended: u64,
}

impl Areas {
    /// Takes one of this rank's areas for `comm`, if one is free.
    pub fn claim(&mut self, router: &Router, comm: &Communicator) -> Option<u8> {
        self.leave_dropped(router);
        let users = comm.group.own_node().len();
        let mut own = router.areas(router.topology().rank).iter();
        own.position(|it| it.board.claim(users)).map(|it| it as u8)
    }

    /// Takes what each rank of `comm` has claimed. Gives the set's id, if all have an area.
    pub fn add(
        &mut self,
        router: &Router,
        comm: &Communicator,
        claims: &[Option<u8>],
    ) -> Option<usize> {
        let group = &comm.group;
        let ranks = group.by_node[group.own_node()].iter();
        let members = ranks.filter_map(|&rank| {
            Some(Member {
                peer: group.members[rank],
                index: claims[rank]?,
            })
        });
        if claims.contains(&None) {
            members.for_each(|it| it.leave(router));
            return None;
        }
        Some(self.sets.insert(AreaSet {
            comm: comm.lifetime(),
            members: members.collect(),
            positions: group.own_node(),
            position: group.position,
            ranks: comm.size(),
            meetings: 0,
            queue: VecDeque::new(),
            waiting: None,
        }))
    }

    /// Lets go of the areas of communicators that the program has dropped.
    pub fn leave_dropped(&mut self, router: &Router) {
        self.sets.retain(|_, set| {
            let is_dropped = set.comm.strong_count() == 0;
            if is_dropped {
                set.members.iter().for_each(|it| it.leave(router));
            }
            !is_dropped
        });
    }

    /// Says whether `call` may go on past `goal`. If not, each poll looks for that from now on.
    pub fn pass(&mut self, router: &Router, id: usize, goal: Goal, call: Envelope) -> bool {
        let set = &mut self.sets[id];
        if set.waiting.is_none() && !set.has_reached(router, goal) {
            set.waiting = Some((goal, call));
            self.waits.push(id);
        }
        set.waiting.is_none()
    }

    #[inline(always)]
    pub fn has_waits(&self) -> bool {
        !self.waits.is_empty()
    }

    /// Says whether a wait has ended. If that was a non-blocking call's, it adds its schedule to `woken`.
    pub fn poll(&mut self, router: &mut Router, woken: &mut Vec<usize>) -> bool {
        let ended = self.ended;
        self.waits.retain(|&id| {
            let set = &mut self.sets[id];
            if set
                .waiting
                .is_some_and(|(goal, _)| !set.has_reached(router, goal))
            {
                return true;
            }
            set.waiting = None;
            router.count_movement();
            woken.extend(set.queue.front());
            self.ended += 1;
            false
        });
        self.ended > ended
    }

    /// Rises with each wait that ends.
    #[inline]
    pub fn news(&self) -> u64 {
        self.ended
    }
}

impl Member {
    fn leave(&self, router: &Router) {
        router.areas(self.peer as usize)[usize::from(self.index)]
            .board
            .leave();
    }
}
