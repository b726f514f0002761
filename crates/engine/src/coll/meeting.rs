//! What the collectives on [shared areas](super::areas) are written in: buffers, and meetings between their uses.
//!
//! A meeting is a barrier, by a combining tree (Yew et al.) over aligned groups of ranks. Whichever rank reaches a group last
//! compares the group's calls and goes on for it, so nobody waits for a leader's turn on a core.

use std::ops::Range;

use rmpi_transport::{Area, RawSpan, RawSpanMut};

use super::plan::Step;
use super::{Steps, distances};
use crate::awaited::{Event, Wait};
use crate::comm::{Communicator, Standing};
use crate::engine::Engine;
use crate::envelope::Envelope;
use crate::error::Result;
use crate::reduction::Reducer;
use crate::tuning::{AREA_CALLS, AREA_RETRY_CALLS, SMALL_BYTES};

/// A blocking call on a communicator that has areas.
pub struct Meeting<'a, 'e> {
    pub engine: &'a mut Engine<'e>,
    pub comm: &'a Communicator,
    call: Envelope,
    reducer: Option<Reducer>,
    /// The id of its areas.
    set: usize,
}

impl<'e> Steps<'_, 'e> {
    /// The way to this communicator's areas, if it has any, or earns them with this call of `bytes`. The call must be
    /// blocking, and within a node.
    pub(super) fn meeting(&mut self, bytes: usize) -> Result<Option<Meeting<'_, 'e>>> {
        let set = match self.comm.standing() {
            Standing::Has(set) => Some(set),
            Standing::Needs(calls) => self.earn(calls.saturating_sub(1 + bytes / SMALL_BYTES))?,
        };
        // This notes the call, so that a rank which has sent messages instead is found out.
        self.wait()?;
        let (comm, call, reducer) = (self.comm, self.envelope, self.reducer);
        let meeting = set.zip(self.engine()).map(|(set, engine)| Meeting {
            engine,
            comm,
            call,
            reducer,
            set,
        });
        Ok(meeting)
    }

    /// Every rank counts alike, and so all ask for areas in the same call.
    #[cold]
    fn earn(&mut self, calls_left: usize) -> Result<Option<usize>> {
        let comm = self.comm;
        if calls_left > 0 {
            comm.set_standing(Standing::Needs(calls_left));
            return Ok(None);
        }
        comm.set_standing(Standing::Needs(AREA_RETRY_CALLS * AREA_CALLS));
        let core = self.core_mut();
        let own = core.areas.claim(&core.router, comm).unwrap_or(u8::MAX);
        let indices = self.exchange_indices(own)?;
        let core = self.core_mut();
        let set = core.areas.add(&core.router, comm, &indices);
        if let Some(set) = set {
            comm.set_standing(Standing::Has(set));
        }
        Ok(set)
    }

    /// Every rank's `own`. Each step doubles how many of those after it a rank has (Bruck et al.).
    fn exchange_indices(&mut self, own: u8) -> Result<Vec<u8>> {
        let (me, size) = self.place();
        let line = self.scratch(size);
        line.copy_from([own][..].into());
        for distance in distances(size) {
            let moved = distance.min(size - distance);
            self.send((me + size - distance) % size, line.span().first(moved))?;
            self.recv(
                (me + distance) % size,
                line.part(distance..distance + moved),
            )?;
            self.wait()?;
        }
        let mut indices = vec![0; size];
        line.span().copy_into(&mut indices);
        indices.rotate_right(me);
        Ok(indices)
    }
}

impl Meeting<'_, '_> {
    #[inline]
    fn area(&self, rank: usize) -> &Area {
        let core = &self.engine.core;
        core.areas.sets[self.set].area(&core.router, rank)
    }

    /// Takes the next `count` turns, and gives the first. The buffers of a turn may be filled before a meeting, worked on
    /// before the next one, and read before the one after.
    pub fn take_turns(&mut self, count: usize) -> usize {
        let turns = &mut self.engine.core.areas.sets[self.set].turns;
        std::mem::replace(turns, *turns + count)
    }

    /// Some bytes of the buffer that `rank` has in `turn`.
    #[inline]
    pub fn buffer(&self, rank: usize, turn: usize, bytes: Range<usize>) -> RawSpanMut {
        // SAFETY: no span outlasts the call, which ends at once if the job has. The algorithms keep to `take_turns`.
        unsafe { self.area(rank).buffer(turn) }.part(bytes)
    }

    /// The size of an element, for a call that cuts its data by that. Its meetings then check that all ranks cut alike.
    pub fn agree_on_element_bytes(&mut self) -> usize {
        let bytes = self.reducer.map_or(1, |reducer| reducer.element_bytes);
        self.call = self.call.with_bytes(bytes);
        bytes
    }

    /// If the operation unwinds, the job ends: the other ranks would wait for this one.
    #[inline]
    pub fn combine(&mut self, out: RawSpanMut, left: RawSpan, right: RawSpan) -> Result<()> {
        let step = Step::Combine { out, left, right };
        let taken = self
            .engine
            .core
            .take_step(step, &self.call, &self.reducer, false);
        taken.map(drop).map_err(|error| self.engine.give_up(error))
    }

    /// Returns when every rank has come, for the same call.
    pub fn meet(&mut self) -> Result<()> {
        self.meet_combining(0, 0)
    }

    /// The same, and it leaves the reduction of the first `bytes` of every rank's buffer of `turn` in that of rank 0.
    pub fn meet_combining(&mut self, turn: usize, bytes: usize) -> Result<()> {
        let (me, size) = (self.comm.rank(), self.comm.size());
        let set = &mut self.engine.core.areas.sets[self.set];
        set.meetings += 1;
        let number = set.meetings;
        self.area(me).post(number, self.call.0);
        // Each member of a group stands for this many ranks.
        let strides = std::iter::successors(Some(1), |stride| Some(stride * Area::GROUP));
        for (level, stride) in strides.take_while(|&stride| stride < size).enumerate() {
            let first = me - me % (stride * Area::GROUP);
            let group = first..size.min(first + stride * Area::GROUP);
            if !self.area(first).arrive(level, group.len().div_ceil(stride)) {
                self.engine.core.areas.start_waiting(self.set, self.call);
                let awaited = Wait::event(Event::Meeting(self.set));
                return self.engine.block(awaited, None);
            }
            group
                .clone()
                .step_by(stride)
                .try_for_each(|rank| self.check(rank))?;
            for distance in distances(group.len()).filter(|&it| it >= stride && bytes > 0) {
                for left in (first..group.end - distance).step_by(2 * distance) {
                    let [left, right] =
                        [left, left + distance].map(|it| self.buffer(it, turn, 0..bytes));
                    self.combine(left, left.span(), right.span())?;
                }
            }
        }
        self.area(0).release(number);
        for (_, &peer) in self
            .comm
            .members()
            .iter()
            .enumerate()
            .filter(|&(rank, _)| rank != me)
        {
            self.engine.core.router.wake(peer as usize);
        }
        Ok(())
    }

    /// Ends the job unless `rank` has come for the same call as this one.
    #[inline]
    fn check(&mut self, rank: usize) -> Result<()> {
        let theirs = Envelope(self.area(rank).note());
        let details = |call: &Envelope| (call.tag(), call.bytes());
        if theirs.is_same_call(&self.call) && details(&theirs) == details(&self.call) {
            return Ok(());
        }
        let peer = self.comm.members()[rank] as usize;
        let error = self.engine.core.p2p.mismatch(peer, &theirs, self.call);
        Err(self.engine.give_up(error))
    }
}
