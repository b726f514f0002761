//! One rank: how it joins its job, serves a face's calls, and leaves the job or ends it.

use std::any::Any;
use std::io;
use std::panic::Location;
use std::time::{Duration, Instant};

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::{Failure, FromRank, Profile, RdmaSummary, Summary};
use rmpi_control::settings::{Progress, Settings};
use rmpi_control::system::{self, clock_ns};
use rmpi_transport::{Fault, RawSpanMut, Route, Router, Topology, Transport};

use crate::coll::Workspace;
use crate::core::Core;
use crate::diagnose::{Awaited, Sites, Trace};
use crate::error::{Error, ErrorKind, Result, panic_message};
use crate::polling::Polling;
use crate::threads::{Threads, Watchers};
use crate::tuning::TRACE_EVENTS;

/// The core, with what a blocking call needs around it. It takes no lock unless other threads use it.
pub struct Engine {
    /// First, so that no device touches memory that the other fields free.
    pub(crate) core: Core,
    pub(crate) threads: Threads,
    /// After the core, since they keep memory that it uses.
    pub(crate) watchers: Watchers,
    pub(crate) bootstrap: Bootstrap,
    /// Scratch memory and requests of the blocking collective, kept from one to the next.
    pub(crate) workspace: Workspace,
    pub(crate) call: Call,
    /// Once set, every call fails with it.
    ended: Option<Error>,
    /// See [`Self::set_unreported`].
    pub(crate) unreported: Option<String>,
    /// When the current call stops waiting.
    pub(crate) deadline: Option<Instant>,
    /// See [`Self::update_unusual`].
    pub(crate) is_unusual: bool,
    pub(crate) is_traced: bool,
    /// Polls since the last look at the bootstrap client, by a rank that never blocks.
    pub(crate) unchecked_polls: u32,
    started: Instant,
    pub(crate) waited: Duration,
    pub(crate) polling: Polling,
    /// Under `--report`.
    pub(crate) sites: Option<Sites>,
    /// See [`Self::locate_calls_with`].
    pub(crate) locator: Locator,
}

/// Finds the site of this thread's current call.
type Locator = fn() -> Option<String>;

/// The call of a face that the engine is serving.
#[derive(Clone, Copy)]
pub struct Call {
    /// "recv", "MPI_Recv".
    pub name: &'static str,
    /// Where the program made it.
    pub site: Option<&'static Location<'static>>,
}

impl Call {
    /// The site as "file:line".
    pub(crate) fn place(&self) -> Option<String> {
        self.site
            .map(|site| format!("{}:{}", site.file(), site.line()))
    }

    /// The same, or else what `locator` finds, or nothing.
    pub(crate) fn locate(&self, locator: Locator) -> String {
        self.place().or_else(locator).unwrap_or_default()
    }
}

impl Engine {
    /// Joins the job that this process was started in.
    pub fn join() -> Result<Self> {
        let bootstrap = Bootstrap::join()
            .map_err(|error| Error::new(ErrorKind::Startup, system::explain(&error)))?;
        Self::start(bootstrap, Settings::from_environment())
    }

    /// Meets the other ranks, through `bootstrap`.
    pub fn start(
        mut bootstrap: Bootstrap,
        settings: std::result::Result<Settings, String>,
    ) -> Result<Self> {
        let is_traced = bootstrap.welcome().traced;
        let opened = settings.map_err(Fault::from).and_then(|settings| {
            let router = Router::open(&mut bootstrap, &settings)?;
            let trace = is_traced.then(|| Trace::new(clock_ns));
            Ok((Core::new(router, &settings, trace), settings))
        });
        let (core, settings) = opened.map_err(|fault| {
            bootstrap.give_up(Failure {
                message: format!(": {}", fault.message()),
                is_echo: false,
            });
            Error::new(ErrorKind::Startup, fault.message())
        })?;
        let mut engine = Self::new(core, bootstrap);
        engine.sites = settings.is_profiled.then(Sites::default);
        if settings.progress == Progress::Thread {
            engine
                .start_helper()
                .map_err(|error| engine.give_up(error))?;
            engine.swap_out();
        }
        Ok(engine)
    }

    fn new(core: Core, bootstrap: Bootstrap) -> Self {
        let is_traced = bootstrap.welcome().traced;
        Self {
            core,
            threads: Threads::default(),
            watchers: Watchers::default(),
            bootstrap,
            workspace: Workspace::default(),
            call: Call {
                name: "start",
                site: None,
            },
            ended: None,
            unreported: None,
            deadline: None,
            is_unusual: is_traced,
            is_traced,
            unchecked_polls: 0,
            started: Instant::now(),
            waited: Duration::ZERO,
            polling: Polling::new(),
            sites: None,
            locator: || None,
        }
    }

    /// An engine that knows this one's place in the job, and can do nothing.
    pub(crate) fn stand_in(&self) -> io::Result<Self> {
        let router = Router::without_transports(self.topology().clone());
        let core = Core::new(router, &Settings::default(), None);
        Ok(Self::new(core, self.bootstrap.stand_in()?))
    }

    /// For a face whose calls come without a site. `locator` is used only for a diagnosis, and may be slow.
    pub fn locate_calls_with(&mut self, locator: fn() -> Option<String>) {
        self.locator = locator;
    }

    /// Notes why an operation could not start, while the program has not been told. A diagnosis then names that.
    pub fn set_unreported(&mut self, error: Option<String>) {
        self.unreported = error;
    }

    /// Notes whether a call has more to do than its own work, so that the fast path tests one flag.
    pub(crate) fn update_unusual(&mut self) {
        self.is_unusual = self.is_traced
            || self.has_ended()
            || self.threads.needs_swap()
            || self.watchers.has_orphans();
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// Runs `body` as `call`. A face makes every call through here.
    #[inline(always)]
    pub fn serve<R>(&mut self, call: Call, body: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.call = call;
        if self.is_unusual {
            self.begin_unusual_call()?;
        }
        self.bootstrap.call_slot().enter(call.name);
        let result = body(self);
        self.bootstrap.call_slot().leave();
        if self.is_unusual {
            self.end_unusual_call();
        }
        result
    }

    #[cold]
    fn begin_unusual_call(&mut self) -> Result<()> {
        if self.is_busy() {
            return Err(self.invalid("a reduction may not call rmpi"));
        }
        self.swap_in();
        if let Some(trace) = self.core.p2p.trace() {
            trace.begin_call();
        }
        self.check_alive().inspect_err(|_| self.end_unusual_call())
    }

    #[cold]
    fn end_unusual_call(&mut self) {
        self.end_traced_call();
        self.settle_watchers();
        self.swap_out();
    }

    /// Runs `body`, which must not block, outside a call: it is not traced, and the job may have ended. Within a
    /// reduction it does nothing.
    #[inline]
    pub fn between_calls<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> Option<R> {
        if self.is_busy() {
            return None;
        }
        if self.is_unusual {
            self.swap_in();
        }
        let result = body(self);
        if self.is_unusual {
            self.settle_watchers();
            self.swap_out();
        }
        Some(result)
    }

    #[cold]
    fn end_traced_call(&mut self) {
        if let Some(trace) = self.core.p2p.trace() {
            trace.end_call(self.call.name, || self.call.place().unwrap_or_default());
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
        self.between_calls(|engine| engine.core.panic.take())?
    }

    #[inline(always)]
    pub(crate) fn topology(&self) -> &Topology {
        self.core.router.topology()
    }

    /// This rank's number in the world, and the world's size.
    pub fn place(&self) -> (usize, usize) {
        (self.topology().rank, self.topology().size())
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

    /// Must succeed before kept memory is freed.
    pub fn forget_registered(&mut self, memory: RawSpanMut) -> bool {
        self.between_calls(|engine| engine.core.router.unpin(memory))
            .is_some()
    }

    /// Passes the closing barrier, and only then takes the transports down: a peer may need them until that moment.
    pub fn finalize(&mut self) -> Result<()> {
        self.bootstrap
            .start_closing()
            .map_err(|error| self.stopped(error))?;
        self.block_until(Awaited::Release, |engine| engine.bootstrap.is_released())?;
        self.poll_until(|_| false)?;
        let unreceived = self.core.p2p.drop_all_unexpected();
        self.core.p2p.check().map_err(|error| self.give_up(error))?;
        self.end_traced_call();
        self.flush_trace(1);
        *self.core.p2p.trace() = None;
        if let Some(sites) = self.sites.take() {
            let profile = Profile {
                sites: sites.longest(),
                peers: self.core.p2p.busiest_peers(),
            };
            self.bootstrap
                .tell(&FromRank::Profile(profile))
                .map_err(|error| self.stopped(error))?;
        }
        let mut summary = Summary {
            elapsed_ns: self.started.elapsed().as_nanos() as u64,
            waited_ns: self.waited.as_nanos() as u64,
            unreceived,
            ..Summary::default()
        };
        self.core.router.summarize(&mut summary);
        self.end(Error::new(
            ErrorKind::Finalized,
            "this rank has already left its job",
        ));
        self.bootstrap
            .leave(summary)
            .map_err(|error| Error::new(ErrorKind::Aborted, error.to_string()))
    }

    /// Ends the job because the program has failed. `message` reads on from "rank 3 on node7". When this returns,
    /// nothing touches the program's buffers any more.
    pub fn abort(&mut self, message: String, status: i32) {
        self.between_calls(|engine| engine.abort_now(message, status));
    }

    /// See [`Bootstrap::aborter`].
    pub fn aborter(&self) -> Box<dyn Fn(i32) + Send + Sync> {
        self.bootstrap.aborter()
    }

    fn abort_now(&mut self, message: String, status: i32) {
        if self.ended.is_none() {
            self.flush_trace(1);
            let error = Error::new(
                ErrorKind::Aborted,
                format!("the job has ended: rank {}{message}", self.topology().rank),
            );
            self.bootstrap.fail(
                Failure {
                    message,
                    is_echo: false,
                },
                status,
            );
            self.end(error);
        }
    }

    /// Ends the job for a reason that the engine has found itself.
    #[cold]
    pub(crate) fn give_up(&mut self, error: Error) -> Error {
        if let Some(payload) = &self.core.panic {
            self.abort_now(
                format!(" panicked in a reduction: {}", panic_message(&**payload)),
                101,
            );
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
    fn end(&mut self, error: Error) -> Error {
        self.core.router.fence();
        self.is_unusual = true;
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
