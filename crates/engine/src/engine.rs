//! One call's hold on its rank: how it begins and ends, lets go of the lock in between, and ends the job.

use std::any::Any;
use std::io;
use std::ops::{Deref, DerefMut};
use std::panic::Location;

use rmpi_control::message::{Failure, FromRank, RdmaSummary, Summary};
use rmpi_transport::{RawSpanMut, Route, Topology, Transport};

use crate::coll::Workspace;
use crate::diagnose::TracedCall;
use crate::error::{Error, ErrorKind, Result, panic_message};
use crate::state::{Shared, State};
use crate::threads::{Guard, Refusal};
use crate::tuning::TRACE_EVENTS;

/// The engine, as one call has it. It lies on the caller's stack, with all that belongs to that call.
pub struct Engine<'a> {
    pub(crate) state: Guard<'a, State>,
    pub(crate) shared: &'a Shared,
    pub(crate) call: Call,
    /// The scratch memory and the requests of a blocking collective, once it needs any.
    pub(crate) workspace: Option<Box<Workspace>>,
    pub(crate) traced: TracedCall,
}

/// A call of a face.
#[derive(Clone, Copy)]
pub struct Call {
    /// "recv", "MPI_Recv".
    pub name: &'static str,
    /// Where the program made it.
    pub site: Option<&'static Location<'static>>,
}

impl Call {
    /// One whose site only [`Engine::locate_calls_with`] can give.
    #[inline(always)]
    pub const fn named(name: &'static str) -> Self {
        Self { name, site: None }
    }

    /// The site as "file:line".
    pub(crate) fn place(&self) -> Option<String> {
        self.site
            .map(|site| format!("{}:{}", site.file(), site.line()))
    }
}

impl Deref for Engine<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Engine<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// The lock.
impl<'a> Engine<'a> {
    #[inline(always)]
    pub(crate) fn lock(shared: &'a Shared, call: Call) -> std::result::Result<Self, Refusal> {
        Ok(Self {
            state: shared.lock.lock()?,
            shared,
            call,
            workspace: None,
            traced: TracedCall::NONE,
        })
    }

    /// Runs `body`. If that unwinds, the job ends before the caller has its memory back.
    #[inline(always)]
    pub(crate) fn guarded<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> R {
        struct OnUnwind<'e, 'a>(&'e mut Engine<'a>);
        impl Drop for OnUnwind<'_, '_> {
            fn drop(&mut self) {
                self.0.on_unwind();
            }
        }
        let guard = OnUnwind(self);
        let result = body(guard.0);
        std::mem::forget(guard);
        result
    }

    /// A C++ exception from a reduction may reach the caller without harm, if its call has nothing under way.
    #[cold]
    fn on_unwind(&mut self) {
        self.core.call_note.leave();
        let workspace = self.workspace.as_ref();
        if std::thread::panicking() {
            self.abort(" panicked inside rmpi".into(), 101);
        } else if !workspace.is_some_and(|it| it.may_be_abandoned()) {
            let message = format!(": an operation threw an exception in {}", self.call.name);
            self.abort(message, 1);
        }
        self.settle();
        self.rouse_progress_thread();
    }

    #[inline(always)]
    pub(crate) fn unlock(self) {
        if self.shared.is_unusual() {
            self.unlock_unusually();
        }
    }

    #[cold]
    fn unlock_unusually(mut self) {
        self.end_traced_call();
        self.settle();
        let mut due = self.watchers.take_due();
        due.to_drop.extend(self.shared.take_dropped());
        self.rouse_progress_thread();
        let has_ended = self.ended.is_some();
        let is_another = |id| id != std::thread::current().id();
        let thread = self
            .progress_thread
            .take_if(|it| has_ended && is_another(it.handle.thread().id()));
        self.shared.set_unusual(self.is_unusual());
        drop(self);
        due.run();
        if let Some(thread) = thread {
            // It contains its panics.
            let _ = thread.handle.join();
        }
    }

    /// Lets other threads in through `let_go`. Anything may have happened when this returns.
    pub(crate) fn without_lock<R>(
        &mut self,
        let_go: impl FnOnce(&mut Guard<'a, State>) -> R,
    ) -> Result<R> {
        self.shared.set_unusual(true);
        let was_paused = self.state.core.call_note.hand_over();
        let result = let_go(&mut self.state);
        self.shared.set_unusual(true);
        let note = &mut self.state.core.call_note;
        note.enter(self.call.name);
        if was_paused {
            note.pause();
        }
        self.check_alive().map(|()| result)
    }

    /// Runs `body` without the lock. It may block, so another thread must poll meanwhile.
    pub(crate) fn block_elsewhere<R>(&mut self, body: impl FnOnce() -> R) -> Result<R> {
        self.waiters.leave();
        self.rouse_progress_thread();
        self.without_lock(|state| state.unlocked(body))
    }

    /// Passes the news on during a call, and lets in a thread that wants the lock.
    #[inline(always)]
    pub(crate) fn share_news(&mut self) -> Result<()> {
        if self.shared.is_unusual() || self.state.is_wanted() {
            self.share_news_slowly()?;
        }
        Ok(())
    }

    #[cold]
    fn share_news_slowly(&mut self) -> Result<()> {
        self.settle();
        let mut due = self.watchers.take_due();
        due.to_drop.extend(self.shared.take_dropped());
        if !due.is_empty() {
            self.block_elsewhere(|| due.run())?;
        } else if self.state.is_wanted() {
            self.without_lock(Guard::step_aside)?;
        } else {
            self.shared.set_unusual(self.is_unusual());
            return Ok(());
        }
        self.interrupt_sleep();
        Ok(())
    }
}

/// What a face may ask.
impl Engine<'_> {
    /// For a face whose calls come without a site. `locator` is used only for a diagnosis, and may be slow.
    pub fn locate_calls_with(&mut self, locator: fn() -> Option<String>) {
        self.diagnosis.locator = Some(locator);
    }

    /// Where the program has made this call, or nothing.
    pub(crate) fn site(&self) -> String {
        let located = || self.diagnosis.locator?();
        self.call.place().or_else(located).unwrap_or_default()
    }

    /// Notes why an operation could not start, while the program has not been told. A diagnosis then names that.
    pub fn set_unreported(&mut self, error: Option<String>) {
        self.diagnosis.not_started = error;
    }

    /// An error in the arguments of the current call.
    #[cold]
    pub fn invalid(&self, reason: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{}: {reason}", self.call.name),
        )
    }

    /// The panic that made the last call fail, for the face to resume.
    pub fn take_panic(&mut self) -> Option<Box<dyn Any + Send>> {
        self.core.panic.take()
    }

    #[inline(always)]
    pub(crate) fn topology(&self) -> &Topology {
        self.core.router.topology()
    }

    /// This rank's number in the world, and the world's size.
    pub fn place(&self) -> (usize, usize) {
        (self.topology().rank, self.topology().size())
    }

    /// The number of the job's nodes.
    pub fn nodes(&self) -> usize {
        self.topology().nodes()
    }

    /// Notes for `--report` that the program was built for MPICH.
    pub fn note_translation(&mut self) {
        self.profile.is_translated = true;
    }

    /// Tells the user something once, however many ranks say it.
    pub fn warn(&mut self, warning: String) {
        // If the agent is gone, the next wait finds that out.
        let _ = self.bootstrap.tell(&FromRank::Warning(warning));
    }

    /// The name of a world rank's node, and what messages to it travel over.
    pub fn route(&self, rank: usize) -> (&str, Route) {
        (self.topology().host(rank), self.core.router.route(rank))
    }

    /// How long messages have gone over verbs so far, if the job uses that.
    pub fn rdma_summary(&self) -> Option<RdmaSummary> {
        let mut summary = Summary::default();
        self.core.router.summarize(&mut summary);
        summary.rdma
    }

    /// Whether there is no launcher to tell the user of a failure.
    pub fn is_alone(&self) -> bool {
        self.bootstrap.is_alone()
    }

    /// See [`Bootstrap::aborter`](crate::Bootstrap::aborter).
    pub fn aborter(&self) -> Box<dyn Fn(i32) + Send + Sync> {
        self.bootstrap.aborter()
    }

    /// Keeps `memory` registered with the adapter, if there is one, until [`Self::forget_registered`].
    pub fn keep_registered(&mut self, memory: RawSpanMut) -> Result<()> {
        let pinned = self.core.router.pin(memory);
        pinned.map_err(|fault| {
            Error::new(
                ErrorKind::Transport,
                format!("{}: {}", self.call.name, fault.message()),
            )
        })
    }

    /// Must come before kept memory is freed.
    pub fn forget_registered(&mut self, memory: RawSpanMut) {
        self.core.router.unpin(memory);
    }
}

/// The timeline.
impl Engine<'_> {
    pub(crate) fn begin_traced_call(&mut self) {
        if let Some(trace) = self.state.core.p2p.trace() {
            self.traced = trace.begin_call();
        }
    }

    pub(crate) fn end_traced_call(&mut self) {
        let traced = std::mem::replace(&mut self.traced, TracedCall::NONE);
        if let Some(trace) = self.state.core.p2p.trace() {
            trace.end_call(traced, self.call.name, || {
                self.call.place().unwrap_or_default()
            });
        }
        self.flush_trace(TRACE_EVENTS);
    }

    /// Hands the traced events to the agent, if there are at least `threshold`.
    pub(crate) fn flush_trace(&mut self, threshold: usize) {
        let Some(trace) = self.core.p2p.trace() else {
            return;
        };
        for batch in trace.take_events(threshold).chunks(TRACE_EVENTS) {
            // If the agent is gone, the next wait finds that out.
            let _ = self.bootstrap.tell(&FromRank::Trace(batch.to_vec()));
        }
    }
}

/// The end of the job.
impl Engine<'_> {
    /// Ends the job because the program has failed. `message` reads on from "rank 3 on node7". When this returns,
    /// nothing touches the program's buffers any more.
    pub fn abort(&mut self, message: String, status: i32) {
        if self.ended.is_none() {
            self.flush_trace(1);
            let error = Error::new(
                ErrorKind::Aborted,
                format!("the job has ended: rank {}{message}", self.topology().rank),
            );
            let is_echo = false;
            self.bootstrap.fail(Failure { message, is_echo }, status);
            self.end(error);
        }
    }

    /// Ends the job for a reason that the engine has found itself.
    #[cold]
    pub(crate) fn give_up(&mut self, error: Error) -> Error {
        if let Some(payload) = &self.core.panic {
            let message = format!(" panicked in a reduction: {}", panic_message(&**payload));
            self.abort(message, 101);
            return self.end(error);
        }
        let mut message = error.message().to_owned();
        if let (ErrorKind::CollectiveMismatch, Some(place)) = (error.kind(), self.call.place()) {
            message += &format!(
                "\n  Rank {} noticed this in {}, at {place}.",
                self.topology().rank,
                self.call.name
            );
        }
        self.flush_trace(1);
        self.bootstrap.give_up(Failure {
            message: format!(": {message}"),
            is_echo: error.is_echo(),
        });
        self.end(Error::new(error.kind(), message))
    }

    /// Somebody else has ended the job.
    #[cold]
    pub(crate) fn stopped(&mut self, reason: io::Error) -> Error {
        self.end(Error::new(
            ErrorKind::Aborted,
            format!("the job has ended: {reason}"),
        ))
    }

    /// Every error after which an operation may still be under way comes through here. The first is kept.
    pub(crate) fn end(&mut self, error: Error) -> Error {
        self.interrupt_sleep();
        self.core.router.shut_down();
        self.shared.set_unusual(true);
        self.ended.get_or_insert(error).clone()
    }

    /// Fails if the job has ended. Then no request may be used any more.
    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        self.ended
            .as_ref()
            .map_or(Ok(()), |error| Err(error.clone()))
    }
}
