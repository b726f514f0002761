//! What a rank keeps of its windows, and the sending of their streams.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rmpi_control::message::Volume;
use rmpi_transport::{Fault, Key, Mapping, NoKey, RawSpanMut, Router, Transport};
use rustc_hash::FxHashMap;

use super::access::Kernels;
use super::link::{Hold, Link};
use super::locks::{Locks, Ticket};
use super::memory::Memory;
use super::record::{Record, Stream};
use super::regions::Regions;
use super::select::Path;
use crate::comm::Communicator;
use crate::error::Error;
use crate::pool::Pool;

/// A window that is open.
#[derive(Clone, Copy, Debug)]
pub struct WindowId(pub(crate) usize);

pub struct Window {
    pub comm: Arc<Communicator>,
    pub is_dynamic: bool,
    pub kernels: Kernels,
    /// This rank's memory, the bytes of it that may be accessed, and what displacements in it count.
    pub memory: Memory,
    pub regions: Regions,
    pub unit: usize,
    /// By which the ranks of this node reach that memory, and by which the others do. Each has such a peer.
    pub keys: [Result<(usize, Key), NoKey>; 2],
    /// The most that a frame to each of the two should carry.
    pub frame_bytes: [usize; 2],
    /// The ranks of this node, this one included, in rising order.
    pub neighbours: Vec<Neighbour>,
    /// What their locks lie in, and the memory of a window that was allocated.
    pub _mapping: Arc<Mapping>,
    /// By rank.
    pub links: FxHashMap<usize, Link>,
    /// The ranks whose links may have accesses that are not complete.
    pub active: Vec<usize>,
    /// The calls that wait for those.
    pub flushes: usize,
    /// What stands for the hold on each rank of another node, until this rank first turns to that.
    pub hold_on_all: Hold,
    /// The bytes and the rank of an access that its target has refused, until a flush reports that.
    pub refused: Option<(Range<isize>, usize)>,
    /// How many have not closed it: this rank and, at the owner of a counter, those of other nodes.
    pub users: usize,
    /// Whether any rank may send it accesses in frames.
    pub is_served: bool,
}

pub struct Neighbour {
    pub rank: usize,
    pub locks: NonNull<Locks>,
    /// Its memory and its unit, if this rank has that mapped.
    pub mapped: Option<(RawSpanMut, usize)>,
    pub hold: Hold,
}

impl Neighbour {
    #[inline]
    pub fn locks(&self) -> &Locks {
        // SAFETY: its window keeps the mapping.
        unsafe { self.locks.as_ref() }
    }
}

impl Window {
    /// Where `rank` is among the neighbours, if it is one.
    #[inline(always)]
    pub fn place_of(&self, rank: usize) -> Option<usize> {
        let guess = rank.wrapping_sub(self.neighbours[0].rank);
        match self.neighbours.get(guess) {
            Some(neighbour) if neighbour.rank == rank => Some(guess),
            _ => self
                .neighbours
                .binary_search_by_key(&rank, |it| it.rank)
                .ok(),
        }
    }

    #[inline(always)]
    pub fn neighbour(&self, rank: usize) -> Option<&Neighbour> {
        self.neighbours.get(self.place_of(rank)?)
    }

    /// That of `neighbour`, which is mapped at `span`.
    #[inline(always)]
    pub fn memory_of(&self, neighbour: &Neighbour, span: RawSpanMut) -> Memory {
        Memory {
            base: span.as_ptr().expose_provenance(),
            locks: neighbour.locks,
            ..self.memory
        }
    }

    pub fn own_locks(&self) -> &Locks {
        // SAFETY: it keeps the mapping.
        unsafe { self.memory.locks.as_ref() }
    }

    /// The link to `rank`, which is made at its first use.
    #[inline]
    pub fn link(&mut self, rank: usize) -> &mut Link {
        self.links.entry(rank).or_insert_with(|| {
            let is_near = self
                .neighbours
                .binary_search_by_key(&rank, |it| it.rank)
                .is_ok();
            Link {
                peer: self.comm.members()[rank] as usize,
                is_near,
                frame_bytes: self.frame_bytes[usize::from(!is_near)],
                ..Link::default()
            }
        })
    }
}

/// A request in the queue of a lock on this node.
pub struct Queued {
    pub window: usize,
    /// The lock's rank, and the rank that wants it. One of them is this one.
    pub target: usize,
    pub origin: usize,
    pub ticket: Ticket,
}

/// A read or a write that a transport has under way.
pub struct Transfer {
    pub window: usize,
    pub rank: usize,
    pub request: Option<usize>,
}

/// An access that the program has a request for.
pub struct Pending {
    /// Its replies and transfers that are under way, and one more while it is being issued.
    pub parts: usize,
    /// The world rank of its target.
    pub peer: u32,
}

#[derive(Default)]
pub struct Windows {
    pub(super) all: Pool<Window>,
    pub(super) by_context: FxHashMap<u64, usize>,
    /// The window and the rank of each link that has something to send.
    pub(super) backlog: Vec<(usize, usize)>,
    pub(super) queued: Vec<Queued>,
    /// The windows whose lock this rank has released for another, and whose neighbours it has yet to wake.
    pub(super) released: Vec<usize>,
    pub(super) transfers: Pool<Transfer>,
    /// Whether one has found no room, and the transport has had no news since. A lost packet can make that last for seconds.
    pub(super) is_out_of_room: bool,
    pub(crate) requests: Pool<Pending>,
    /// How many of them are [served](Window::is_served).
    pub(super) served: usize,
    /// Rises with all that a call on a window can wait for.
    pub(super) news: u64,
    /// What they have added to the router's tally, and how many records they have served.
    pub(super) traffic: u64,
    pub(crate) served_records: u64,
    /// The accesses that were more than another look at the same place.
    pub(super) changes: u64,
    pub(super) polling: Polling,
    pub(super) volumes: [Volume; Path::NAMES.len()],
    /// Something found while polling that ends the job.
    pub(super) fatal: Option<Error>,
    /// Where the operand of an update is packed.
    pub(super) stage: Vec<u8>,
}

/// Tells a loop that waits for a flag from one that does work.
#[derive(Default)]
pub struct Polling {
    /// The rank and the displacement of the last access, if that only looked, and what it compared with.
    pub last_look: Option<(usize, isize, u8)>,
    /// [`Windows::changes`] at the last call that completed accesses.
    pub changes: u64,
    /// [`Windows::traffic`] at the last call that found nothing new.
    pub traffic: u64,
    /// How overdue a round of progress is.
    pub debt: u32,
}

impl Windows {
    #[inline(always)]
    pub fn news(&self) -> u64 {
        self.news
    }

    /// Whether a round of progress has anything to do for them but take frames.
    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.backlog.is_empty()
            || !self.queued.is_empty()
            || !self.released.is_empty()
            || self.fatal.is_some()
    }

    /// Whether other ranks may need this one to poll.
    #[inline(always)]
    pub fn are_served(&self) -> bool {
        self.served > 0
    }

    /// The world ranks to which something waits to go.
    pub fn backlogged(&self) -> impl Iterator<Item = usize> {
        self.backlog
            .iter()
            .map(|&(window, rank)| self.all[window].comm.members()[rank] as usize)
    }

    /// How much work waits for a transport, and not for a rank.
    pub fn transport_work(&self) -> usize {
        self.backlog.len() + self.transfers.len() + usize::from(self.is_out_of_room)
    }

    /// What must be added to a count of all frames, so that it leaves out those of a loop which only polls a window.
    pub fn activity_beyond_frames(&self) -> u64 {
        self.changes.wrapping_sub(self.traffic)
    }

    /// The paths that have been used, for `--report`.
    pub fn summary(&self) -> Vec<(String, Volume)> {
        let all = Path::NAMES.iter().zip(self.volumes);
        let used = all.filter(|(_, volume)| volume.bytes > 0);
        used.map(|(&name, volume)| (name.into(), volume)).collect()
    }

    /// The ranks for which a window has any state.
    #[cfg(test)]
    pub fn peers_kept(&self, id: usize) -> usize {
        self.all[id].neighbours.len() + self.all[id].links.len()
    }

    pub fn take_fatal(&mut self) -> Option<Error> {
        self.fatal.take()
    }

    /// The link to `rank`, whose streams the next round of progress will send.
    #[inline]
    pub(super) fn outgoing(&mut self, window: usize, rank: usize) -> &mut Link {
        let link = self.all[window].link(rank);
        if !std::mem::replace(&mut link.is_backlogged, true) {
            self.backlog.push((window, rank));
        }
        link
    }

    /// Queues a record that has no data.
    pub(super) fn tell(&mut self, window: usize, rank: usize, record: &Record) {
        self.outgoing(window, rank)
            .requests
            .add_record(record, |_| {});
    }

    /// Sends what waits, as far as there is room. Says whether anything has gone.
    pub fn send(&mut self, router: &mut Router) -> Result<bool, Fault> {
        let before = router.tally().sent;
        for position in (0..self.backlog.len()).rev() {
            let (id, rank) = self.backlog[position];
            let window = &mut self.all[id];
            let link = window.links.get_mut(&rank).expect("the link has been made");
            let header = |is_reply| {
                Stream {
                    context: window.comm.context(),
                    rank: window.comm.rank(),
                    is_reply,
                }
                .header()
            };
            // A refusal must come before the reply of the flush that reports it.
            let is_sent =
                link.requests
                    .send(router, link.peer, &header(false), link.frame_bytes)?
                    && link
                        .replies
                        .send(router, link.peer, &header(true), link.frame_bytes)?;
            if is_sent {
                link.is_backlogged = false;
                self.backlog.swap_remove(position);
                self.remove_if_unused(router, id);
            }
        }
        let frames = router.tally().sent - before;
        self.traffic += frames;
        self.news += frames;
        Ok(frames > 0)
    }

    /// Forgets a window that all its users have closed, once its last records have gone.
    #[inline]
    pub(super) fn remove_if_unused(&mut self, router: &mut Router, id: usize) {
        if self.all[id].users == 0 && self.backlog.iter().all(|it| it.0 != id) {
            self.remove(router, id);
        }
    }

    #[cold]
    fn remove(&mut self, router: &mut Router, id: usize) {
        self.withdraw(router, id);
        self.queued.retain(|it| it.window != id);
        self.released.retain(|&it| it != id);
        if let Some(window) = self.all.remove(id) {
            self.by_context.remove(&window.comm.context());
            self.served -= usize::from(window.is_served);
        }
    }

    /// Takes this rank's memory out of a window.
    pub(super) fn withdraw(&mut self, router: &mut Router, id: usize) {
        let window = &mut self.all[id];
        window.regions = Regions::default();
        let keys = std::mem::replace(&mut window.keys, [Err(NoKey::Unsupported); 2]);
        for (peer, key) in keys.into_iter().flatten() {
            router.withdraw(peer, key);
        }
    }
}
