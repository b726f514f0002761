//! How the core takes a rank's part in a meeting on [shared areas](super::areas).
//!
//! A meeting is a barrier, by a combining tree (Yew et al.) over aligned groups of ranks. Whichever rank reaches a group last
//! compares the group's calls and goes on for it, so nobody waits for a leader's turn on a core. To arrive and to wait for the
//! end are two steps, and a rank that needs nothing of the others leaves out the second.

use std::ops::Range;

use rmpi_transport::{Area, Transport};

use super::plan::{Arrival, Contribution};
use super::tree::distances;
use crate::core::Core;
use crate::envelope::Envelope;
use crate::error::Result;
use crate::reduction::Reducer;

impl Core {
    /// Comes to a meeting for `call`. The last of all ranks ends it.
    pub(super) fn arrive(
        &mut self,
        arrival: Arrival,
        call: &Envelope,
        reducer: &Option<Reducer>,
    ) -> Result<()> {
        let Arrival {
            set: id,
            meeting,
            contribution,
        } = arrival;
        let note = match contribution {
            Contribution::Slices { element_bytes } => call.with_bytes(element_bytes),
            _ => *call,
        };
        self.router.count_movement();
        let set = &self.areas.sets[id];
        let (me, all) = (set.position, set.positions.clone());
        set.board(&self.router, me).post(meeting, note.0);
        if contribution == Contribution::Announcement {
            self.wake_others(id);
        }
        for level in 0..Area::LEVELS {
            // Each member of a group stands for `stride` ranks. The last level takes all that are left.
            let stride = Area::GROUP.pow(level as u32);
            let width = stride * Area::GROUP;
            let group = match me - me % width {
                _ if level + 1 == Area::LEVELS => all.clone(),
                start => all.start.max(start)..all.end.min(start + width),
            };
            let members = (group.start - group.start % stride..group.end).step_by(stride);
            let board = self.areas.sets[id].board(&self.router, group.start);
            if !board.arrive(meeting, level, members.len()) {
                return Ok(());
            }
            for member in members {
                self.check_note(id, meeting, member.max(group.start), &note)?;
            }
            if let Contribution::Operand { bytes: bytes @ 1.. } = contribution {
                self.combine_group(arrival, group.clone(), stride, bytes, reducer)?;
            }
            if group == all {
                break;
            }
        }
        self.areas.sets[id]
            .board(&self.router, all.start)
            .end(meeting);
        self.wake_others(id);
        Ok(())
    }

    /// Leaves the value of each whole subtree within `group` in the buffer of its first rank. Those of up to `stride` ranks
    /// have theirs already.
    fn combine_group(
        &mut self,
        Arrival { set, meeting, .. }: Arrival,
        group: Range<usize>,
        stride: usize,
        bytes: usize,
        reducer: &Option<Reducer>,
    ) -> Result<()> {
        let ranks = self.areas.sets[set].ranks;
        for distance in distances(group.len()).filter(|&it| it >= stride) {
            let lefts = (group.start.next_multiple_of(2 * distance)..group.end - distance)
                .step_by(2 * distance);
            for left in lefts.filter(|left| ranks.min(left + 2 * distance) <= group.end) {
                let [left, right] = [left, left + distance].map(|position| {
                    let area = self.areas.sets[set].area(&self.router, position);
                    // SAFETY: the span ends with this step, and the buffer's owner has arrived before this rank.
                    unsafe { area.buffer(meeting) }.part(0..bytes)
                });
                self.combine(reducer, left, left.span(), right.span())?;
            }
        }
        Ok(())
    }

    fn wake_others(&mut self, id: usize) {
        let set = &self.areas.sets[id];
        for position in set.positions.clone().filter(|&it| it != set.position) {
            self.router.wake(set.peer(position));
        }
    }

    /// Fails unless the rank at `position`, which has come to `meeting`, has done so for the same call.
    #[inline]
    pub(super) fn check_note(
        &self,
        id: usize,
        meeting: u64,
        position: usize,
        mine: &Envelope,
    ) -> Result<()> {
        let set = &self.areas.sets[id];
        let theirs = Envelope(
            set.board(&self.router, position)
                .note(meeting)
                .unwrap_or_default(),
        );
        if theirs.is_same_call(mine) && (theirs.tag(), theirs.bytes()) == (mine.tag(), mine.bytes())
        {
            return Ok(());
        }
        Err(self.p2p.mismatch(set.peer(position), &theirs, Some(*mine)))
    }

    /// For a rank that has passed the closing barrier. Fails if another has come to a meeting that this one never has.
    pub fn check_missed_meetings(&self) -> Result<()> {
        for (_, set) in &self.areas.sets {
            for position in set.positions.clone() {
                if let Some(note) = set.board(&self.router, position).note(set.meetings + 1) {
                    return Err(self.p2p.mismatch(set.peer(position), &Envelope(note), None));
                }
            }
        }
        Ok(())
    }
}
