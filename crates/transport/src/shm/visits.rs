//! Single copies by the kernel, straight from or to the memory of another rank of the node.
//!
//! They need the right to trace that rank. Wherever one fails, for that or any other reason, the caller sends frames.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc::{self, iovec};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::door::Door;
use crate::tuning::{MAX_BULK_BYTES, SHM_PID_TRUSTED};
use crate::{RawSpan, RawSpanMut};

/// How to find a rank. In another PID namespace, or once the rank has died, its id may be a stranger's, so a random
/// number at a known address must confirm it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Process {
    pid: i32,
    badge: u64,
    badge_address: u64,
}

/// This rank's random number, at an address that stays.
pub struct Badge(Box<u64>);

impl Badge {
    pub fn new(random: u64) -> Self {
        Self(Box::new(random))
    }

    pub fn process(&self) -> Process {
        let badge_address = (&raw const *self.0).expose_provenance() as u64;
        Process {
            pid: Pid::this().as_raw(),
            badge: *self.0,
            badge_address,
        }
    }
}

impl Process {
    /// Fills `target` from `address` on, and says whether all of it came.
    fn read(&self, address: u64, target: RawSpanMut) -> bool {
        // SAFETY: the span is writable, and the kernel checks the other side.
        self.copy(address, target.span(), |own, theirs| unsafe {
            libc::process_vm_readv(self.pid, own, 1, theirs, 1, 0)
        })
    }

    fn write(&self, address: u64, source: RawSpan) -> bool {
        // SAFETY: the span is readable. The other side, which may be a thread of this process, has lent its memory.
        self.copy(address, source, |own, theirs| unsafe {
            libc::process_vm_writev(self.pid, own, 1, theirs, 1, 0)
        })
    }

    /// The kernel cuts one call short at 2 GiB.
    fn copy(&self, address: u64, own: RawSpan, call: impl Fn(&iovec, &iovec) -> isize) -> bool {
        (0..own.len()).step_by(MAX_BULK_BYTES).all(|offset| {
            let iov_len = MAX_BULK_BYTES.min(own.len() - offset);
            let at = |start: *const u8| iovec {
                iov_base: start.wrapping_add(offset).cast_mut().cast(),
                iov_len,
            };
            call(
                &at(own.as_ptr()),
                &at(std::ptr::without_provenance(address as usize)),
            ) == iov_len as isize
        })
    }

    fn has_badge(&self) -> bool {
        let mut found = [!self.badge];
        // SAFETY: the span is not used after the call.
        self.read(self.badge_address, unsafe { RawSpanMut::of(&mut found) })
            && found == [self.badge]
    }
}

struct Neighbour {
    process: Process,
    door: &'static Door,
    /// When it last showed its badge.
    confirmed: Option<Instant>,
    is_refused: bool,
}

/// One rank's visits to the others. Dropping it fences theirs.
pub struct Visits {
    rank: usize,
    door: &'static Door,
    /// By rank.
    neighbours: FxHashMap<usize, Neighbour>,
    _badge: Badge,
}

impl Visits {
    pub fn new(
        (rank, door, badge): (usize, &'static Door, Badge),
        others: impl Iterator<Item = (usize, &'static Door, Process)>,
    ) -> Self {
        let neighbour = |(rank, door, process)| {
            (
                rank,
                Neighbour {
                    process,
                    door,
                    confirmed: None,
                    is_refused: false,
                },
            )
        };
        Self {
            rank,
            door,
            neighbours: others.map(neighbour).collect(),
            _badge: badge,
        }
    }

    /// Whether the kernel lets this rank copy from and to `peer`.
    pub fn reaches(&mut self, peer: usize) -> bool {
        self.neighbours
            .get(&peer)
            .is_some_and(|it| it.confirmed.is_some() && !it.is_refused)
            || self.confirm(peer).is_some()
    }

    fn confirm(&mut self, peer: usize) -> Option<&Neighbour> {
        let neighbour = self.neighbours.get_mut(&peer).filter(|it| !it.is_refused)?;
        if neighbour
            .confirmed
            .is_none_or(|time| time.elapsed() > SHM_PID_TRUSTED)
        {
            let now = Instant::now();
            if !neighbour.process.has_badge() {
                tracing::debug!(
                    rank = self.rank,
                    peer,
                    "the kernel does not copy between these ranks"
                );
                neighbour.is_refused = true;
                return None;
            }
            neighbour.confirmed = Some(now);
        }
        Some(neighbour)
    }

    /// Fills `target` from an address of `peer`, and says whether that worked.
    pub fn get(&mut self, peer: usize, address: u64, target: RawSpanMut) -> bool {
        self.confirm(peer)
            .is_some_and(|it| it.process.read(address, target) && it.door.is_open())
    }

    /// Writes `source` to an address of `peer`, and says whether that worked.
    pub fn put(&mut self, peer: usize, address: u64, source: RawSpan) -> bool {
        let own = self.door;
        self.confirm(peer)
            .and_then(|it| own.write_to(peer, it.door, || it.process.write(address, source)))
            == Some(true)
    }

    /// See [`Door::settle`]. The loan is that of `owner`, who may be this rank.
    pub fn settle(&self, owner: usize, loan: u64) -> bool {
        self.neighbours
            .get(&owner)
            .map_or(self.door, |it| it.door)
            .settle(loan)
    }

    /// No other rank writes to this one's memory after this, or trusts what it has read there.
    pub fn fence(&self) {
        self.door.close();
        // Only a rank that this one has confirmed was given a window. If it is killed while it writes, it never says
        // so.
        for Neighbour { process, door, .. } in
            self.neighbours.values().filter(|it| it.confirmed.is_some())
        {
            let is_gone =
                || nix::sys::signal::kill(Pid::from_raw(process.pid), None) == Err(Errno::ESRCH);
            while door.is_writing_to(self.rank) && !is_gone() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl Drop for Visits {
    fn drop(&mut self) {
        self.fence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks 0 and 1 as threads would have them. `disguise` changes what rank 0 is told of rank 1.
    fn pair(disguise: fn(Process) -> Process) -> [Visits; 2] {
        let doors: &'static [Door; 2] = Box::leak(Box::default());
        let badges = [Badge::new(10), Badge::new(11)];
        let processes = [badges[0].process(), disguise(badges[1].process())];
        let mut ranks = 0..;
        badges.map(|badge| {
            let rank = ranks.next().unwrap();
            Visits::new(
                (rank, &doors[rank], badge),
                [(1 - rank, &doors[1 - rank], processes[1 - rank])].into_iter(),
            )
        })
    }

    /// Whether rank 0 can read and write a number of rank 1, and the two ranks' numbers after that.
    fn visit(visitor: &mut Visits) -> (bool, bool, [u64; 2]) {
        let mut numbers = [0, 7];
        // SAFETY: the span is not used after the copies.
        let span = unsafe { RawSpanMut::of(&mut numbers) };
        let address = span.as_ptr().expose_provenance() as u64 + 8;
        let got = visitor.get(1, address, span.part(0..8));
        (
            got,
            RawSpan::during(&8u64.to_ne_bytes(), |source| {
                visitor.put(1, address, source)
            }),
            numbers,
        )
    }

    #[test]
    fn a_fenced_rank_is_neither_written_nor_believed() {
        let [mut visitor, owner] = pair(|process| process);
        assert_eq!(visit(&mut visitor), (true, true, [7, 8]));
        owner.fence();
        assert!(matches!(visit(&mut visitor), (false, false, [_, 7])));
    }

    #[test]
    fn a_stranger_with_the_same_id_is_left_alone() {
        let [mut visitor, _owner] = pair(|process| Process {
            badge: 12,
            ..process
        });
        assert_eq!(visit(&mut visitor), (false, false, [0, 7]));
    }

    #[test]
    fn an_address_that_is_not_mapped_is_only_a_failure() {
        let [mut visitor, _owner] = pair(|process| process);
        assert!(!RawSpan::during(&[1], |source| visitor.put(1, 8, source)) && visitor.reaches(1));
    }

    #[test]
    fn a_fence_does_not_wait_for_a_writer_that_was_killed() {
        let [mut owner, writer] = pair(|process| process);
        assert!(owner.reaches(1));
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        owner.neighbours.get_mut(&1).unwrap().process.pid = child.id() as i32;
        assert_eq!(
            writer.door.write_to(0, owner.door, || owner.fence()),
            Some(())
        );
    }
}
