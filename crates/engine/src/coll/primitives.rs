//! What algorithms are written in. A blocking call takes each step at once; a non-blocking one records them as a
//! [`super::Schedule`]. No algorithm looks at data, so the same code serves both.

use rmpi_transport::{
    Capabilities, GRAIN_BYTES, Payload, RawSpan, RawSpanMut, Topology, Transport,
};

use super::plan::Step;
use super::workspace::Workspace;
use crate::awaited::{Event, Wait};
use crate::comm::Communicator;
use crate::core::Core;
use crate::engine::Engine;
use crate::envelope::Envelope;
use crate::error::Result;
use crate::p2p::{Combination, Destination, select};
use crate::reduction::{Function, Reducer};
use crate::request::Request;
use crate::tuning::SMALL_PART_BYTES;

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

    /// Absent while steps are recorded.
    #[inline]
    pub(super) fn engine(&mut self) -> Option<&mut Engine<'e>> {
        match &mut self.driver {
            Driver::Blocking(engine) => Some(engine),
            Driver::Recording(..) => None,
        }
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
    pub fn send(&mut self, to: usize, data: RawSpan) -> Result<()> {
        self.take(Step::Send {
            peer: self.peer(to),
            data,
            multicast: None,
        })
    }

    /// Starts a send to each of `ranks`. A transport may let them all read one copy.
    pub fn multicast(&mut self, ranks: impl Iterator<Item = usize>, data: RawSpan) -> Result<()> {
        let multicast = Some(self.core_mut().new_multicast());
        for rank in ranks {
            let pending = self.pending().len();
            self.take(Step::Send {
                peer: self.peer(rank),
                data,
                multicast,
            })?;
            // A send that stayed in the backlog would be copied for its own receiver later, so it is worth a wait.
            if data.len() > SMALL_PART_BYTES
                && self
                    .capabilities(rank, Payload::Contiguous(data))
                    .shares_multicast
                && let Some(&Request::Send(id)) = self.pending().get(pending)
                && let Driver::Blocking(engine) = &mut self.driver
            {
                engine.block(Wait::event(Event::Departure(id)), None)?;
            }
        }
        Ok(())
    }

    /// Starts a receive, which the next wait ends.
    #[inline(always)]
    pub fn recv(&mut self, from: usize, buffer: RawSpanMut) -> Result<()> {
        self.take(Step::Receive {
            peer: self.peer(from),
            buffer,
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
                    buffer: out,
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
    pub fn copy(&mut self, target: RawSpanMut, source: RawSpan) -> Result<()> {
        self.take(Step::Copy { target, source })
    }

    /// Copies `source` from `start` to its end, and then the rest.
    pub fn copy_rotated(
        &mut self,
        target: RawSpanMut,
        source: RawSpan,
        start: usize,
    ) -> Result<()> {
        self.copy(target, source.part(start..source.len()))?;
        self.copy(
            target.part(source.len() - start..source.len()),
            source.first(start),
        )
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
