//! What algorithms are written in. A blocking call takes each step at once; a non-blocking one records them as a
//! [`super::Schedule`]. No algorithm looks at data, so the same code serves both.

use rmpi_transport::{
    Area, Capabilities, GRAIN_BYTES, Payload, RawSpan, RawSpanMut, Topology, Transport,
};

use super::areas::Goal;
use super::plan::{Arrival, Contribution, Step};
use super::workspace::Workspace;
use crate::awaited::{Event, Wait};
use crate::comm::Communicator;
use crate::core::Core;
use crate::engine::Engine;
use crate::envelope::Envelope;
use crate::error::Result;
use crate::layout::{RecvBuffer, SendBuffer};
use crate::p2p::{Combination, Destination, select};
use crate::reduction::{Function, Reducer};
use crate::request::Request;

pub enum Driver<'a, 'e> {
    Blocking(&'a mut Engine<'e>),
    Recording(&'a mut Core, &'a mut Recording),
}

pub struct Recording {
    pub steps: Vec<Step>,
    pub workspace: Box<Workspace>,
}

pub struct Steps<'a, 'e> {
    driver: Driver<'a, 'e>,
    pub comm: &'a Communicator,
    pub(super) envelope: Envelope,
    pub(super) reducer: Option<Reducer>,
    /// Whether the rank waits for each step, and so takes the next at once.
    pub is_blocking: bool,
    /// The id of the shared areas, once the call has [entered](Self::enter_areas) them.
    pub(super) areas: Option<usize>,
    /// See [`Self::note_call`].
    is_noted: bool,
}

impl Engine<'_> {
    /// This call's workspace.
    #[inline]
    pub(super) fn workspace(&mut self) -> &mut Workspace {
        let spare = &mut self.state.core.spare_workspace;
        self.workspace
            .get_or_insert_with(|| spare.take().unwrap_or_default())
    }
}

impl Engine<'_> {
    fn await_goal(&mut self, set: usize, goal: Goal, call: Envelope) -> Result<()> {
        if self.watch_briefly(|core| core.areas.sets[set].has_reached(&core.router, goal)) {
            return Ok(());
        }
        let Core { areas, router, .. } = &mut self.core;
        areas.pass(router, set, goal, call);
        self.block(Wait::event(Event::Meeting(set)), None)
    }
}

/// What an algorithm is chosen by.
impl<'a, 'e> Steps<'a, 'e> {
    #[inline(always)]
    pub(super) fn new(
        driver: Driver<'a, 'e>,
        comm: &'a Communicator,
        envelope: Envelope,
        reducer: Option<Reducer>,
    ) -> Self {
        Self {
            is_blocking: matches!(driver, Driver::Blocking(_)),
            driver,
            comm,
            envelope,
            reducer,
            areas: None,
            is_noted: false,
        }
    }

    #[inline(always)]
    fn core(&self) -> &Core {
        match &self.driver {
            Driver::Blocking(engine) => &engine.core,
            Driver::Recording(core, _) => core,
        }
    }

    #[inline(always)]
    pub(super) fn core_mut(&mut self) -> &mut Core {
        match &mut self.driver {
            Driver::Blocking(engine) => &mut engine.core,
            Driver::Recording(core, _) => core,
        }
    }

    #[inline]
    pub(super) fn is_recording(&self) -> bool {
        matches!(self.driver, Driver::Recording(..))
    }

    #[inline(always)]
    pub fn topology(&self) -> &Topology {
        self.core().router.topology()
    }

    /// What the transport to `rank` can do with `message`.
    #[inline]
    pub fn capabilities(&self, rank: usize, message: Payload) -> Capabilities {
        self.core().router.capabilities(self.peer(rank), message)
    }

    /// This rank, and the number of ranks.
    #[inline]
    pub fn place(&self) -> (usize, usize) {
        (self.comm.rank(), self.comm.size())
    }

    /// The other ranks, starting after this one, so that not all turn to the same rank first.
    #[inline]
    pub fn others(&self) -> impl DoubleEndedIterator<Item = usize> + Clone + use<> {
        let (me, size) = self.place();
        (me + 1..me + size).map(move |rank| if rank < size { rank } else { rank - size })
    }

    /// Whether the ranks are all on one node, and take turns on its cores.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.comm.nodes() == 1 && self.topology().is_oversubscribed
    }

    pub fn element_bytes(&self) -> usize {
        self.reducer.map_or(1, |reducer| reducer.element_bytes)
    }
}

/// What an algorithm does.
impl Steps<'_, '_> {
    #[inline(always)]
    fn workspace(&mut self) -> &mut Workspace {
        match &mut self.driver {
            Driver::Blocking(engine) => engine.workspace(),
            Driver::Recording(_, recording) => &mut recording.workspace,
        }
    }

    /// The requests that a blocking call has yet to wait for.
    #[inline(always)]
    fn pending(&self) -> &[Request] {
        match &self.driver {
            Driver::Blocking(Engine {
                workspace: Some(workspace),
                ..
            }) => &workspace.pending,
            _ => &[],
        }
    }

    /// Sets the operation of a call whose signature has none.
    pub fn reduce_with(&mut self, reducer: Reducer) {
        self.reducer = Some(reducer);
    }

    /// Memory that lasts until the collective ends.
    pub fn scratch(&mut self, bytes: usize) -> RawSpanMut {
        self.workspace().scratch(bytes)
    }

    /// Runs `part`, and lets later steps use its scratch memory again.
    pub fn reusing_scratch(&mut self, part: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mark = self.workspace().mark;
        part(self)?;
        self.wait()?;
        self.workspace().mark = mark;
        Ok(())
    }

    #[inline(always)]
    fn peer(&self, rank: usize) -> usize {
        self.comm.members()[rank] as usize
    }

    /// Starts a send. `data` must stay as it is until the next wait.
    #[inline(always)]
    pub fn send(&mut self, to: usize, data: impl Into<SendBuffer>) -> Result<()> {
        self.take(Step::Send {
            peer: self.peer(to),
            data: data.into(),
        })
    }

    /// Starts a send to every other rank.
    pub fn send_to_others(&mut self, data: impl Into<SendBuffer> + Copy) -> Result<()> {
        self.others().try_for_each(|rank| self.send(rank, data))
    }

    /// Starts a receive, which the next wait ends.
    #[inline(always)]
    pub fn recv(&mut self, from: usize, buffer: impl Into<RecvBuffer>) -> Result<()> {
        self.take(Step::Receive {
            peer: self.peer(from),
            buffer: buffer.into(),
            combination: None,
        })
    }

    /// Starts a receive that leaves in `out` the message combined with `mine`, the lower rank's on the left.
    #[inline(always)]
    pub fn recv_combined(&mut self, from: usize, out: RawSpanMut, mine: RawSpan) -> Result<()> {
        let peer = self.peer(from);
        let capabilities = || self.capabilities(from, Payload::Contiguous(out.span()));
        match self.reducer.map(|reducer| reducer.function) {
            // A user's operation runs only in its caller's thread, and a poll cannot stop for its panic.
            Some(Function::BuiltIn(kernel))
                if self.has_whole_elements_in_fragments()
                    && select::combines_fragments(out.len(), self.is_blocking, capabilities) =>
            {
                self.take(Step::Receive {
                    peer,
                    buffer: out.into(),
                    combination: Some(Combination {
                        kernel,
                        mode: None,
                        operand: mine,
                        is_operand_left: from > self.comm.rank(),
                    }),
                })
            }
            _ => self.recv_then_combine(from, out, mine),
        }
    }

    #[inline(always)]
    fn has_whole_elements_in_fragments(&self) -> bool {
        self.element_bytes() <= GRAIN_BYTES && self.element_bytes().is_power_of_two()
    }

    /// The same, but `out` is left alone until the wait.
    #[inline(never)]
    fn recv_then_combine(&mut self, from: usize, out: RawSpanMut, mine: RawSpan) -> Result<()> {
        let theirs = self.scratch(out.len());
        let (left, right) = if from < self.comm.rank() {
            (theirs.span(), mine)
        } else {
            (mine, theirs.span())
        };
        self.workspace().deferred.push((out, left, right));
        self.recv(from, theirs)
    }

    /// Exchanges `mine` with `partner`, and leaves their combination in `out`, which may be `mine` itself.
    #[inline(always)]
    pub fn exchange_combined(
        &mut self,
        partner: usize,
        out: RawSpanMut,
        mine: RawSpan,
    ) -> Result<()> {
        self.send(partner, mine)?;
        let has_sent = matches!(self.driver, Driver::Blocking(_)) && self.pending().is_empty();
        if has_sent || out.span().as_ptr() != mine.as_ptr() {
            self.recv_combined(partner, out, mine)?;
        } else {
            self.recv_then_combine(partner, out, mine)?;
        }
        self.wait()
    }

    /// Ends every send and receive so far.
    #[inline(always)]
    pub fn wait(&mut self) -> Result<()> {
        if let Driver::Blocking(Engine { workspace, .. }) = &self.driver
            && workspace
                .as_ref()
                .is_none_or(|it| it.pending.is_empty() && it.deferred.is_empty())
        {
            return self.note_call();
        }
        self.wait_for_pending()
    }

    #[inline(never)]
    fn wait_for_pending(&mut self) -> Result<()> {
        self.take(Step::Wait)?;
        if let Driver::Blocking(engine) = &mut self.driver {
            while let Some(request) = engine.workspace().pending.pop() {
                engine.wait(request)?;
            }
        }
        while let Some((out, left, right)) = self.workspace().deferred.pop() {
            self.combine(out, left, right)?;
        }
        Ok(())
    }

    #[inline]
    pub fn copy(
        &mut self,
        target: impl Into<RecvBuffer>,
        source: impl Into<SendBuffer>,
    ) -> Result<()> {
        let source = source.into();
        self.copy_part(target.into(), source, source.len())
    }

    /// A copy that is one of many, which together pass `whole_bytes` through this node's caches.
    #[inline]
    pub fn copy_part(
        &mut self,
        target: RecvBuffer,
        source: SendBuffer,
        whole_bytes: usize,
    ) -> Result<()> {
        self.take(Step::Copy {
            target,
            source,
            whole_bytes,
        })
    }

    /// The packed bytes of `data`: where they lie, or in scratch memory.
    #[inline(always)]
    pub fn packed(&mut self, data: SendBuffer) -> Result<RawSpan> {
        if let Some(bytes) = data.contiguous() {
            return Ok(bytes);
        }
        let copy = self.scratch(data.len());
        self.copy(copy, data).map(|()| copy.span())
    }

    /// Runs `part` on the packed bytes of `input`, and with room for those of `out`, which it must fill.
    #[inline(always)]
    pub fn with_packed(
        &mut self,
        input: SendBuffer,
        out: RecvBuffer,
        part: impl FnOnce(&mut Self, RawSpan, RawSpanMut) -> Result<()>,
    ) -> Result<()> {
        let input = self.packed(input)?;
        let room = out.contiguous().unwrap_or_else(|| self.scratch(out.len()));
        part(self, input, room)?;
        if out.contiguous().is_none() {
            self.wait()?;
            self.copy(out, room)?;
        }
        Ok(())
    }

    /// Copies a matrix of `rows` rows, whose cells have `cell_bytes` each, so that its columns become rows.
    pub fn transpose(
        &mut self,
        target: RawSpanMut,
        source: RawSpan,
        rows: usize,
        cell_bytes: usize,
    ) -> Result<()> {
        self.take(Step::Transpose {
            target,
            source,
            rows,
            cell_bytes,
        })
    }

    #[inline]
    pub fn combine(&mut self, out: RawSpanMut, left: RawSpan, right: RawSpan) -> Result<()> {
        self.workspace().is_combining = true;
        self.take(Step::Combine { out, left, right })?;
        self.workspace().is_combining = false;
        Ok(())
    }

    /// Lets the rank compare this call with the messages that come for it. It is put off until the first step that is
    /// no send, so that it does not delay the sends that a call opens with.
    #[inline(always)]
    fn note_call(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_noted, true) {
            return Ok(());
        }
        match &mut self.driver {
            Driver::Blocking(engine) => engine
                .core
                .p2p
                .begin_collective(&self.envelope)
                .map_err(|error| engine.give_up(error)),
            Driver::Recording(core, _) => core.p2p.begin_collective(&self.envelope),
        }
    }

    #[inline(always)]
    fn take(&mut self, step: Step) -> Result<()> {
        if !matches!(step, Step::Send { .. }) {
            self.note_call()?;
        }
        let engine = match &mut self.driver {
            Driver::Blocking(engine) => engine,
            Driver::Recording(_, recording) => {
                recording.steps.push(step);
                return Ok(());
            }
        };
        if let Step::Pass(set, goal) = step {
            engine.await_goal(set, goal, self.envelope)?;
        }
        if let Step::Receive {
            peer,
            buffer,
            combination,
        } = step
            && let destination = Destination::of_step(buffer, &self.envelope, combination)
            && engine
                .receive_at_once(self.envelope.pattern(peer), &destination)
                .is_some()
        {
            return Ok(());
        }
        match engine
            .core
            .take_step(step, &self.envelope, &self.reducer, false)
        {
            Ok(Request::Done) => {}
            Ok(request) => engine.workspace().pending.push(request),
            Err(error) => return Err(engine.give_up(error)),
        }
        Ok(())
    }
}

/// What an algorithm does on [shared areas](super::areas). A rank fills its buffer for a meeting before it arrives there. The
/// others may read that until they arrive at the next meeting.
impl Steps<'_, '_> {
    /// Lets the call use the areas of this id, after the non-blocking calls that have come before it.
    #[inline]
    pub(super) fn enter_areas(&mut self, set: usize) -> Result<()> {
        self.areas = Some(set);
        match &mut self.driver {
            Driver::Blocking(engine) if !engine.core.areas.sets[set].is_idle() => {
                engine.block(Wait::event(Event::Meeting(set)), None)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn has_areas(&self) -> bool {
        self.areas.is_some()
    }

    #[inline]
    fn set(&self) -> usize {
        self.areas.expect("the call has entered its areas")
    }

    /// Gives the number of the next meeting, once nobody uses what was there in its turn.
    #[inline]
    pub fn open_meeting(&mut self) -> Result<u64> {
        let set = self.set();
        let meeting = self.core().areas.sets[set].meetings + 1;
        self.core_mut().areas.sets[set].meetings = meeting;
        self.await_end((meeting + 1).saturating_sub(Area::TURNS))?;
        Ok(meeting)
    }

    /// The buffer that the rank at `position` has for `meeting`.
    #[inline]
    pub fn buffer(&self, position: usize, meeting: u64) -> RawSpanMut {
        let Core { areas, router, .. } = self.core();
        // SAFETY: no step is taken after the job has ended, and the algorithms keep to the rule above.
        unsafe {
            areas.sets[self.set()]
                .area(router, position)
                .buffer(meeting)
        }
    }

    #[inline]
    pub fn arrive(&mut self, meeting: u64, contribution: Contribution) -> Result<()> {
        let set = self.set();
        self.take(Step::Arrive(Arrival {
            set,
            meeting,
            contribution,
        }))
    }

    /// Waits until all ranks of the node have arrived.
    #[inline]
    pub fn await_end(&mut self, meeting: u64) -> Result<()> {
        self.take(Step::Pass(self.set(), Goal::End(meeting)))
    }

    /// Waits for the [announcement](Contribution::Announcement) of the rank at `position`.
    #[inline]
    pub fn await_note(&mut self, position: usize, meeting: u64) -> Result<()> {
        self.take(Step::Pass(self.set(), Goal::Note { meeting, position }))
    }
}
