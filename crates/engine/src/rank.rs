//! One rank: how it joins its job, lets the faces' calls in, and leaves.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::{Failure, Summary};
use rmpi_control::settings::{Progress, Settings};
use rmpi_control::system::{self, clock_ns};
use rmpi_transport::{Fault, Router, Transport};

use crate::awaited::{Event, Wait};
use crate::core::Core;
use crate::diagnose::{Profile, Trace};
use crate::engine::{Call, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::state::{Shared, State};
use crate::threads::{Bell, Refusal};

/// A handle of a rank's engine. A face lets only one thread at a time use these, and gives others a [`Sharer`].
#[derive(Clone)]
pub struct Rank(Arc<Shared>);

/// The right of any thread to make calls. While there is one, a deadlock needs proof that no other thread can run.
#[derive(Clone)]
pub struct Sharer {
    rank: Rank,
    _count: Arc<()>,
}

impl Deref for Sharer {
    type Target = Rank;

    #[inline(always)]
    fn deref(&self) -> &Rank {
        &self.rank
    }
}

impl Rank {
    /// Joins the job that this process was started in.
    pub fn join() -> Result<Self> {
        let bootstrap = Bootstrap::join()
            .map_err(|error| Error::new(ErrorKind::Startup, system::explain(&error)))?;
        Self::start(bootstrap, Settings::from_environment())
    }

    /// The same rank in a [trial](Bootstrap::for_trial), with transports of its own. All ranks must call this.
    pub fn start_trial(&self) -> Result<Self> {
        let bootstrap = self.between_calls(|engine| engine.bootstrap.for_trial())?;
        let bootstrap =
            bootstrap.map_err(|error| Error::new(ErrorKind::Startup, system::explain(&error)))?;
        Self::start(bootstrap, Settings::from_environment())
    }

    /// Meets the other ranks, through `bootstrap`.
    pub fn start(
        mut bootstrap: Bootstrap,
        settings: std::result::Result<Settings, String>,
    ) -> Result<Self> {
        bootstrap.add_to_identifier(env!("RMPI_SOURCE_HASH"));
        let trace = bootstrap.welcome().traced.then(|| Trace::new(clock_ns));
        let opened = settings.map_err(Fault::from).and_then(|settings| {
            let router = Router::open(&mut bootstrap, &settings)?;
            Ok((Core::new(router, &settings, trace), settings))
        });
        let (mut core, settings) = opened.map_err(|fault| {
            bootstrap.give_up(Failure {
                message: format!(": {}", fault.message()),
                is_echo: false,
            });
            Error::new(ErrorKind::Startup, fault.message())
        })?;
        core.call_note = bootstrap.call_slot().into();
        let needs_thread = core.router.has_network() || settings.progress == Progress::Thread;
        let profile = Profile::new(settings.is_profiled);
        let rank = Self(Shared::new(State::new(core, bootstrap, profile)));
        if needs_thread {
            rank.between_calls(|engine| {
                let started = engine.start_progress_thread(settings.progress);
                started.map_err(|error| engine.give_up(error))
            })??;
        }
        Ok(rank)
    }

    /// Runs `body` as `call`. A face makes every call through here. When it returns, the engine has finished with the
    /// memory that a blocking call has lent it.
    #[inline(always)]
    pub fn serve<R>(&self, call: Call, body: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        let mut engine = Engine::lock(&self.0, call).map_err(|it| refused(call.name, it))?;
        if self.0.is_unusual()
            && let Err(error) = begin_unusual_call(&mut engine)
        {
            engine.unlock();
            return Err(error);
        }
        engine.core.call_note.enter(call.name);
        // With nothing to drop in a panic, the result needs no address, and stays in registers.
        let result = ManuallyDrop::new(engine.guarded(body));
        engine.core.call_note.leave();
        engine.unlock();
        ManuallyDrop::into_inner(result)
    }

    /// Runs `body`, which must not block, outside a call: it is not traced, and the job may have ended.
    #[inline]
    pub fn between_calls<R>(&self, body: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        const CALL: Call = Call::named("rmpi");
        let mut engine = Engine::lock(&self.0, CALL).map_err(|it| refused(CALL.name, it))?;
        engine.interrupt_sleep();
        let result = engine.guarded(body);
        engine.unlock();
        Ok(result)
    }

    /// Whether this thread can make no call, because it is within a reduction or in a forked child.
    #[inline(always)]
    pub fn is_barred(&self) -> bool {
        self.0.lock.refusal().is_some()
    }

    /// Whether this process is a forked child of the rank's.
    pub fn is_in_child(&self) -> bool {
        self.0.lock.refusal() == Some(Refusal::Forked)
    }

    /// Drops `value`, whose destructor makes calls, as soon as this thread can make them. In a forked child that is never.
    pub fn drop_when_free<T: Send + 'static>(&self, value: T) {
        match self.0.lock.refusal() {
            None => drop(value),
            Some(Refusal::Reentered) => self.0.drop_later(Box::new(value)),
            Some(Refusal::Forked) => std::mem::forget(value),
        }
    }

    /// Lets other threads make calls.
    pub fn share(&self, call: Call) -> Result<Sharer> {
        self.serve(call, |engine| {
            if engine.bell.is_none() {
                let bell = Bell::new().map_err(|error| {
                    let message =
                        format!("cannot prepare for threads: {}", system::explain(&error));
                    Error::new(ErrorKind::Startup, message)
                })?;
                engine.bell = Some(bell.into());
            }
            Ok(Sharer {
                rank: self.clone(),
                _count: self.0.sharers.clone(),
            })
        })
    }
}

#[cold]
fn begin_unusual_call(engine: &mut Engine) -> Result<()> {
    engine.interrupt_sleep();
    engine.begin_traced_call();
    engine.check_alive()
}

#[cold]
fn refused(call: &str, refusal: Refusal) -> Error {
    let message = match refusal {
        Refusal::Reentered => format!("{call}: a reduction may not call rmpi"),
        Refusal::Forked => format!(
            "{call}: this process is a forked child of a rank, and has no part in the job\n  \
             Let the parent communicate, and pass it the child's results through a pipe or a file."
        ),
    };
    Error::new(ErrorKind::InvalidArgument, message)
}

impl Engine<'_> {
    /// Gives every rank of the job each one's `bytes`, over the control plane.
    pub fn exchange(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let exchanged = self.bootstrap.exchange(bytes, Vec::new());
        let (digest, _) = exchanged.map_err(|error| self.stopped(error))?;
        Ok(digest.classes.values().cloned().collect())
    }

    /// Passes the closing barrier, and only then takes the transports down: a peer may need them until that moment. In
    /// between, `collect` may end the requests that the program has let go of.
    pub fn finalize(&mut self, collect: impl FnOnce(&mut Self)) -> Result<()> {
        // An agent ends the barrier only when no frame is under way. A PMI server would let a peer leave before.
        if self.bootstrap.is_under_pmi() {
            self.block(Wait::event(Event::Drained), None)?;
            self.core.may_peers_leave = true;
        }
        let entered = self.bootstrap.start_closing();
        entered.map_err(|error| self.stopped(error))?;
        self.diagnosis.is_closing = true;
        self.block(Wait::event(Event::Release), None)?;
        self.poll_until(|_| false)?;
        self.settle();
        collect(self);
        let unreceived = self.core.p2p.drop_all_unexpected();
        let checked = self.core.p2p.check().and(self.core.check_missed_meetings());
        checked.map_err(|error| self.give_up(error))?;
        self.end_traced_call();
        self.flush_trace(1);
        *self.core.p2p.trace() = None;
        let mut summary = Summary {
            unreceived,
            one_sided: self.core.windows.summary(),
            ..self.profile.summary(|| self.core.p2p.busiest_peers())
        };
        self.core.router.summarize(&mut summary);
        self.end(Error::new(
            ErrorKind::Finalized,
            "this rank has already left its job",
        ));
        let left = self.bootstrap.leave(summary);
        left.map_err(|error| Error::new(ErrorKind::Aborted, error.to_string()))?;
        self.watchers.error().map_or(Ok(()), |error| {
            let message = format!(
                "an operation that the program had let go of has failed: {}",
                error.message()
            );
            Err(Error::new(error.kind(), message))
        })
    }
}
