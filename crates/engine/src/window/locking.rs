//! Who holds a window's [lock](super::locks), and who waits for it.
//!
//! A rank of the owner's node takes a ticket itself. For any other the owner takes one, and says when it is granted.

use std::sync::atomic::{Ordering, fence};

use rmpi_transport::{Router, Transport};

use super::access::Need;
use super::link::Hold;
use super::locks::LockKind;
use super::record::Record;
use super::state::{Queued, Window, Windows};
use crate::packet::{Violation, require};

impl Window {
    /// This rank's hold on the lock of `rank`.
    #[inline(always)]
    pub fn hold(&mut self, rank: usize) -> &mut Hold {
        match self.place_of(rank) {
            Some(place) => &mut self.neighbours[place].hold,
            None => &mut self.link(rank).hold,
        }
    }

    fn wake_neighbours(&self, router: &mut Router) {
        for neighbour in self
            .neighbours
            .iter()
            .filter(|it| it.rank != self.comm.rank())
        {
            router.wake(self.comm.members()[neighbour.rank] as usize);
        }
    }
}

impl Windows {
    /// Asks for the lock of `rank`, unless this rank has. Says what it needs if it does not hold that yet.
    #[inline(always)]
    pub fn lock(&mut self, id: usize, rank: usize, kind: LockKind) -> Option<Need> {
        let window = &mut self.all[id];
        let (origin, need) = (
            window.comm.rank(),
            Need::Lock(window.comm.members()[rank], kind),
        );
        match *window.hold(rank) {
            Hold::Held(_) | Hold::Assumed => return None,
            Hold::Asked(_) => return Some(need),
            Hold::Free => {}
        }
        match window
            .place_of(rank)
            .map(|place| &mut window.neighbours[place])
        {
            Some(neighbour) => {
                let ticket = neighbour.locks().request(kind);
                if neighbour.locks().is_granted(ticket) {
                    neighbour.hold = Hold::Held(kind);
                    return None;
                }
                self.queued.push(Queued {
                    window: id,
                    target: rank,
                    origin,
                    ticket,
                });
            }
            None => self.tell(id, rank, &Record::Lock(kind)),
        }
        *self.all[id].hold(rank) = Hold::Asked(kind);
        Some(need)
    }

    /// Lets go of the lock of `rank`, if this rank holds it. Its accesses there must be complete.
    #[inline(always)]
    pub fn unlock(&mut self, router: &mut Router, id: usize, rank: usize) {
        let window = &mut self.all[id];
        let Hold::Held(kind) = std::mem::take(window.hold(rank)) else {
            // SeqCst: as in a flush. The release of a lock that was really taken is such a fence itself.
            return fence(Ordering::SeqCst);
        };
        match window.neighbour(rank).map(|it| it.locks().release(kind)) {
            Some(true) => window.wake_neighbours(router),
            Some(false) => {}
            None => self.tell(id, rank, &Record::Unlock),
        }
    }

    pub(super) fn on_lock(
        &mut self,
        id: usize,
        origin: usize,
        kind: LockKind,
    ) -> Result<(), Violation> {
        let window = &mut self.all[id];
        let hold = std::mem::replace(&mut window.link(origin).peers_hold, Hold::Asked(kind));
        require(hold == Hold::Free, "a rank asks for one lock at a time")?;
        let (target, ticket) = (window.comm.rank(), window.own_locks().request(kind));
        self.queued.push(Queued {
            window: id,
            target,
            origin,
            ticket,
        });
        Ok(())
    }

    pub(super) fn on_unlock(&mut self, id: usize, origin: usize) -> Result<(), Violation> {
        let window = &mut self.all[id];
        let Hold::Held(kind) = std::mem::take(&mut window.link(origin).peers_hold) else {
            return Err(Violation("only the holder of a lock releases it"));
        };
        self.released
            .extend(window.own_locks().release(kind).then_some(id));
        Ok(())
    }

    /// Looks for the requests whose turn has come, and says whether there were any.
    pub fn grant(&mut self, router: &mut Router) -> bool {
        for id in self.released.drain(..) {
            self.all[id].wake_neighbours(router);
        }
        let before = self.queued.len();
        for position in (0..before).rev() {
            let Queued {
                window: id,
                target,
                origin,
                ticket,
            } = self.queued[position];
            let window = &mut self.all[id];
            if !window
                .neighbour(target)
                .is_some_and(|it| it.locks().is_granted(ticket))
            {
                continue;
            }
            self.queued.swap_remove(position);
            router.count_movement();
            self.traffic += 2;
            self.news += 1;
            if origin == window.comm.rank() {
                *window.hold(target) = Hold::Held(ticket.kind);
            } else {
                window.link(origin).peers_hold = Hold::Held(ticket.kind);
                self.tell(id, origin, &Record::Granted);
            }
        }
        self.queued.len() < before
    }

    /// Names the holders of the locks on this node that some rank waits for, as far as this rank knows them.
    pub fn holders(&self) -> Vec<String> {
        let mut hints = Vec::new();
        for window in self.all.values() {
            let me = window.comm.rank();
            let own = window.neighbours.iter().map(|it| (me, it.rank, it.hold));
            let others = window
                .links
                .iter()
                .map(|(&rank, link)| (rank, me, link.peers_hold));
            for (holder, target, hold) in own.chain(others) {
                if let Hold::Held(kind) = hold
                    && window
                        .neighbour(target)
                        .is_some_and(|it| it.locks().is_wanted(kind))
                {
                    let [holder, target] = [holder, target].map(|it| window.comm.members()[it]);
                    hints.push(format!(
                        "Rank {holder} holds {} of rank {target}.",
                        kind.name()
                    ));
                }
            }
        }
        hints
    }
}
