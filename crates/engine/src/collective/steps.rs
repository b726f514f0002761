//! The verbs that algorithms are written in. A blocking call takes each step at once; a non-blocking one records them
//! as a [`super::Schedule`]. No algorithm looks at data, so the same code serves both.

use std::panic::{self, AssertUnwindSafe};

use rmpi_transport::tuning::VERBS_EAGER_BYTES;

use super::Workspace;
use crate::envelope::Envelope;
use crate::matching::Pattern;
use crate::messages::{Meanwhile, Origin};
use crate::reduction::{Function, Kernel};
use crate::tuning::{DIRECT_RANKS, SMALL_PART_BYTES};
use crate::waiting::Awaited;
use crate::{
    Communicator, Destination, Engine, Parts, RawSpan, RawSpanMut, Reducer, Request, Result,
    panic_message,
};

/// Peers here are world ranks.
#[derive(Clone, Copy)]
pub enum Step {
    Send(usize, RawSpan),
    Receive(usize, RawSpanMut, Option<(Kernel, RawSpan)>),
    Wait,
    Copy(RawSpanMut, RawSpan),
    Combine(RawSpanMut, RawSpan, RawSpan),
}

pub struct Steps<'a> {
    pub(super) engine: &'a mut Engine,
    pub comm: &'a Communicator,
    pub(super) envelope: Envelope,
    pub(super) reducer: Option<Reducer>,
    pub(super) recording: Option<&'a mut (Vec<Step>, Workspace)>,
    /// See [`Self::note_call`].
    pub(super) is_noted: bool,
}

impl Steps<'_> {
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

    /// Whether the ranks are so few and so close that each should talk to all.
    #[inline]
    pub fn is_close_knit(&self) -> bool {
        self.comm.size() <= 2 || self.comm.nodes == 1 && self.comm.size() <= DIRECT_RANKS
    }

    /// Whether the ranks are all on one node, and take turns on its cores.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.comm.nodes == 1 && self.engine.fabric.is_crowded()
    }

    /// Whether parts are so short, and ranks so many, that passing on others' parts beats a message to each rank.
    #[inline]
    pub fn should_forward(&self, parts: &Parts) -> bool {
        self.comm.size() > DIRECT_RANKS && matches!(parts, Parts::Even(..=SMALL_PART_BYTES))
    }

    pub fn element_bytes(&self) -> usize {
        self.reducer.map_or(1, |reducer| reducer.element_bytes)
    }

    #[inline]
    fn workspace(&mut self) -> &mut Workspace {
        self.recording
            .as_mut()
            .map_or(&mut self.engine.workspace, |(_, workspace)| workspace)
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

    /// Starts a send. `data` must stay as it is until the next wait.
    #[inline(always)]
    pub fn send(&mut self, to: usize, data: RawSpan) -> Result<()> {
        self.take(Step::Send(self.comm.members()[to] as usize, data))
    }

    /// Starts a send to each of `peers`. Those on this node read one copy.
    pub fn multicast(
        &mut self,
        mut peers: impl Iterator<Item = usize>,
        data: RawSpan,
    ) -> Result<()> {
        if self.recording.is_some() {
            return peers.try_for_each(|peer| self.send(peer, data));
        }
        self.engine.fabric.repeat(data);
        for peer in peers {
            self.send(peer, data)?;
            // Left in the backlog, it would be copied for each of them later.
            let member = self.comm.members()[peer] as usize;
            if data.len() > SMALL_PART_BYTES && self.engine.fabric.shares_memory(member) {
                self.engine.wait_for_backlog(member)?;
            }
        }
        self.engine.fabric.repeat(RawSpan::EMPTY);
        Ok(())
    }

    /// Starts a receive, which the next wait ends.
    #[inline(always)]
    pub fn recv(&mut self, from: usize, buffer: RawSpanMut) -> Result<()> {
        self.take(Step::Receive(
            self.comm.members()[from] as usize,
            buffer,
            None,
        ))
    }

    /// Starts a receive that leaves in `out` the message combined with `mine`, the lower rank's on the left.
    #[inline(always)]
    pub fn recv_combined(&mut self, from: usize, out: RawSpanMut, mine: RawSpan) -> Result<()> {
        let peer = self.comm.members()[from] as usize;
        match self.reducer.map(|reducer| reducer.function) {
            // A long message from another node is better put in a window first.
            Some(Function::BuiltIn(kernel))
                if out.len() <= VERBS_EAGER_BYTES || self.engine.fabric.shares_memory(peer) =>
            {
                self.take(Step::Receive(peer, out, Some((kernel, mine))))
            }
            _ => self.recv_then_combine(from, out, mine),
        }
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

    /// Trades `mine` with `partner`, and leaves their combination in `out`, which may be `mine` itself.
    #[inline(always)]
    pub fn trade(&mut self, partner: usize, out: RawSpanMut, mine: RawSpan) -> Result<()> {
        self.send(partner, mine)?;
        let may_be_sending = self.recording.is_some() || !self.engine.workspace.pending.is_empty();
        match may_be_sending && out.span().as_ptr() == mine.as_ptr() {
            true => self.recv_then_combine(partner, out, mine)?,
            false => self.recv_combined(partner, out, mine)?,
        }
        self.wait()
    }

    /// Ends every send and receive so far.
    #[inline(always)]
    pub fn wait(&mut self) -> Result<()> {
        let Workspace {
            pending, deferred, ..
        } = &self.engine.workspace;
        if self.recording.is_none() && pending.is_empty() && deferred.is_empty() {
            return self.note_call();
        }
        self.wait_slowly()
    }

    #[inline(never)]
    fn wait_slowly(&mut self) -> Result<()> {
        self.take(Step::Wait)?;
        while let Some((out, left, right)) = self.workspace().deferred.pop() {
            self.combine(out, left, right)?;
        }
        Ok(())
    }

    #[inline]
    pub fn copy(&mut self, target: RawSpanMut, source: RawSpan) -> Result<()> {
        self.take(Step::Copy(target, source))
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

    #[inline]
    pub fn combine(&mut self, out: RawSpanMut, left: RawSpan, right: RawSpan) -> Result<()> {
        self.take(Step::Combine(out, left, right))
    }

    /// Lets the rank compare this call with what comes for it. That need not delay the sends that a call opens with.
    #[inline(always)]
    fn note_call(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_noted, true)
            && self.engine.messages.begin_call(&self.envelope)
        {
            self.engine.messages.check_early_message();
            self.engine.settle()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn take(&mut self, step: Step) -> Result<()> {
        if !matches!(step, Step::Send(..)) {
            self.note_call()?;
        }
        if let Some((steps, _)) = &mut self.recording {
            steps.push(step);
            return Ok(());
        }
        match self
            .engine
            .take_step(step, &self.envelope, &self.reducer, true)?
        {
            Request::Done => {}
            request => self.engine.workspace.pending.push(request),
        }
        Ok(())
    }
}

impl Engine {
    /// Takes one step, and returns the request that it leaves pending. Only a blocking collective waits here.
    #[inline(always)]
    pub(super) fn take_step(
        &mut self,
        step: Step,
        envelope: &Envelope,
        reducer: &Option<Reducer>,
        is_blocking: bool,
    ) -> Result<Request> {
        match step {
            Step::Send(peer, data) => {
                let meanwhile = match is_blocking {
                    true if envelope.is_exchange() => Meanwhile::Exchanges,
                    true => Meanwhile::Waits,
                    false => Meanwhile::Computes,
                };
                return self.post_send(
                    peer,
                    &envelope.with_bytes(data.len()),
                    data,
                    false,
                    meanwhile,
                );
            }
            Step::Receive(peer, buffer, fold) => {
                let pattern = envelope.pattern(peer);
                let destination = Destination {
                    buffer,
                    expected: envelope.with_bytes(buffer.len()),
                    element_bytes: 1,
                    fold,
                };
                if !is_blocking || self.receive_directly(pattern, &destination).is_none() {
                    return self.post_step(pattern, destination, is_blocking);
                }
            }
            Step::Wait => self.wait_for_pending(envelope)?,
            Step::Copy(target, source) if source.len() >= self.messages.uncached_bytes => {
                target.stream_from(source)
            }
            Step::Copy(target, source) => target.copy_from(source),
            Step::Combine(out, left, right) => match reducer.map(|reducer| reducer.function) {
                Some(Function::BuiltIn(kernel)) => kernel(out, left, right),
                Some(Function::Lent(combine)) if !out.is_empty() => {
                    self.guard(|| combine(out, left, right))?
                }
                _ => {}
            },
        }
        Ok(Request::Done)
    }

    #[inline(never)]
    fn post_step(
        &mut self,
        pattern: Pattern,
        destination: Destination,
        is_blocking: bool,
    ) -> Result<Request> {
        // Nobody looks at a step's status.
        let origin = Origin::Named(0);
        if !is_blocking {
            return self.post_receive(origin, pattern, destination);
        }
        if self.receive_after_yielding(pattern, &destination).is_some() {
            return Ok(Request::Done);
        }
        self.post_awaited_receive(origin, pattern, destination)
    }

    #[inline(never)]
    fn wait_for_pending(&mut self, call: &Envelope) -> Result<()> {
        // Other operations that are under way may need what lies behind a premature frame.
        let is_alone = self.messages.receives.len() + self.messages.sends.len()
            == self.workspace.pending.len();
        self.messages.awaited_call = (is_alone && self.running.is_empty()).then_some(*call);
        while let Some(request) = self.workspace.pending.pop() {
            self.wait(request)?;
        }
        self.messages.awaited_call = None;
        Ok(())
    }

    fn wait_for_backlog(&mut self, peer: usize) -> Result<()> {
        let Some(&last) = self.workspace.pending.last() else {
            return Ok(());
        };
        self.block_until(Awaited::Requests(&[last]), |engine| {
            engine.is_done(last) || !engine.messages.backlogged.contains(&peer)
        })
    }

    /// Runs the user's code. A panic must not unwind past operations that are still under way.
    fn guard(&mut self, code: impl FnOnce()) -> Result<()> {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(code)) {
            self.abort(
                format!(" panicked in a reduction: {}", panic_message(&*payload)),
                101,
            );
            self.panic = Some(payload);
        }
        self.check_alive()
    }
}
