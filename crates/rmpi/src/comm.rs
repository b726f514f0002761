//! Communicators, and the one way into the engine.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rmpi_engine::{Call, Communicator, Engine, Request as Handle};

use crate::{Access, AnyThread, Error, ErrorKind, OneThread, Result};

/// A group of ranks, and a space in which their messages meet no others.
///
/// It is neither `Send` nor `Sync`, so no call takes a lock until the rank shares a communicator or has a progress
/// thread; other threads may compute, or use a [`SharedComm`].
/// Dropping one involves no other rank. One that outlives [`run`](crate::run) returns errors.
///
/// Every rank of a communicator must make the same collective calls on it, in the same order and with the same root,
/// length, element type and operation. If not, the job ends and says who passed what. A call that fails with
/// [`ErrorKind::InvalidArgument`] has not taken part, and must be made again.
pub struct Comm<A = OneThread> {
    pub(crate) access: A,
    pub(crate) inner: Arc<Communicator>,
}

/// A communicator that any thread of its rank may use, with all the calls of a [`Comm`]. [`Comm::share`] makes one.
///
/// Its clones are the same communicator. Threads take turns with the rank's engine, and one that blocks holds no other
/// up. Only one at a time may be in a collective call on it. While any is alive,
/// rmpi cannot prove that its rank is deadlocked.
///
/// ```
/// # use rmpi::Tag;
/// rmpi::local(2, |world| {
///     let (shared, peer) = (world.share()?, 1 - world.rank());
///     std::thread::scope(|threads| {
///         let receiver = threads.spawn(|| shared.recv_vec::<u8>(peer, Tag(0)));
///         shared.send(peer, Tag(0), b"hello")?;
///         assert_eq!(receiver.join().unwrap()?.0, b"hello");
///         Ok(())
///     })
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
pub type SharedComm = Comm<AnyThread>;

impl Clone for SharedComm {
    fn clone(&self) -> Self {
        self.again()
    }
}

/// What messages to a rank travel over.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// The name of the rank's node.
    pub host: String,
    /// `"shm"`, `"verbs"`, `"rc"`, `"ud"` or `"tcp"`.
    pub transport: &'static str,
    /// This end's RDMA port or network interface.
    pub device: Option<String>,
    /// The rated speed of that port.
    pub gbit_per_s: Option<f64>,
}

impl Comm {
    pub(crate) fn world(mut engine: Engine) -> Self {
        let size = engine.place().1;
        Self {
            inner: engine.predefined(0..size),
            access: OneThread::new(engine),
        }
    }
}

impl<A: Access> Comm<A> {
    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.inner.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.inner.size()
    }

    /// Gives each rank a communicator of the ranks with its `color`, in order of `key` and then of rank. Collective.
    ///
    /// ```
    /// let places = rmpi::local(4, |world| {
    ///     let half = world.split(world.rank() as u32 % 2, 0)?;
    ///     Ok((half.rank(), half.size()))
    /// })?;
    /// assert_eq!(places, [(0, 2), (0, 2), (1, 2), (1, 2)]);
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn split(&self, color: u32, key: usize) -> Result<Self> {
        self.collective_call("split", |engine, comm| {
            engine.split(comm, color.into(), key as u64)
        })
        .map(|inner| self.with(inner))
    }

    /// Gives each rank a communicator of the ranks on its node. Collective.
    #[track_caller]
    pub fn split_by_node(&self) -> Result<Self> {
        self.collective_call("split_by_node", |engine, comm| {
            engine.split(comm, engine.node(), 0)
        })
        .map(|inner| self.with(inner))
    }

    /// The same ranks in a space of their own, as a library wants. Collective.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        self.collective_call("duplicate", |engine, comm| engine.duplicate(comm))
            .map(|inner| self.with(inner))
    }

    /// A [`duplicate`](Self::duplicate) for threads and futures. From now on every call of this rank takes a lock.
    #[track_caller]
    pub fn share(&self) -> Result<SharedComm> {
        let sharer = self.call("share", |engine, _| engine.share())?;
        Ok(Comm {
            inner: self.collective_call("share", |engine, comm| engine.duplicate(comm))?,
            access: AnyThread::new(sharer),
        })
    }

    /// Where `rank` is, and what messages to it really travel over.
    #[track_caller]
    pub fn route(&self, rank: usize) -> Result<Route> {
        self.call("route", |engine, comm| {
            let member = comm
                .members()
                .get(rank)
                .ok_or_else(|| engine.invalid(format_args!("there is no rank {rank}")))?;
            let (host, route) = engine.route(*member as usize);
            Ok(Route {
                host: host.into(),
                transport: route.transport,
                device: route.device,
                gbit_per_s: route.gbit_per_s,
            })
        })
    }

    fn with(&self, inner: Arc<Communicator>) -> Self {
        let access = self.access.child();
        Self { access, inner }
    }

    /// Another handle of this communicator.
    pub(crate) fn again(&self) -> Self {
        Self {
            access: self.access.again(),
            inner: self.inner.clone(),
        }
    }

    /// Keeps other threads out of this communicator's collectives, until the result is dropped.
    #[inline(always)]
    pub(crate) fn take_turn(&self, name: &str) -> Result<Turn<'_>> {
        let flag = self.access.collective_flag();
        // Relaxed: the flag guards no memory. The engine's lock orders the calls.
        if flag.is_some_and(|flag| flag.swap(true, Relaxed)) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!(
                    "{name}: another thread is in a collective call on this communicator; give each thread a duplicate"
                ),
            ));
        }
        Ok(Turn(flag))
    }

    /// A [`Self::call`] that is all of a collective.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn collective_call<R>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Engine, &Arc<Communicator>) -> rmpi_engine::Result<R>,
    ) -> Result<R> {
        let _turn = self.take_turn(name)?;
        self.call(name, body)
    }

    #[track_caller]
    pub(crate) fn is_done(&self, handle: Handle) -> bool {
        self.call("is_done", |engine, _| engine.test(handle))
            .unwrap_or(true)
    }

    /// See [`Engine::between_calls`].
    pub(crate) fn between_calls<R>(&self, body: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        self.access.enter(|engine| engine.between_calls(body))?
    }

    /// Runs `body` as the public call `name`, made where the program called that.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn call<R>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Engine, &Arc<Communicator>) -> rmpi_engine::Result<R>,
    ) -> Result<R> {
        self.serve(
            Call {
                name,
                site: Some(Location::caller()),
            },
            body,
        )
    }

    /// When this returns, the engine has finished with the memory that a blocking call lent it, or has been fenced.
    #[inline(always)]
    pub(crate) fn serve<R>(
        &self,
        call: Call,
        body: impl FnOnce(&mut Engine, &Arc<Communicator>) -> rmpi_engine::Result<R>,
    ) -> Result<R> {
        let served = self.access.enter(
            #[inline(always)]
            |engine| {
                let guard = FenceOnUnwind(engine);
                let result = guard.0.serve(
                    call,
                    #[inline(always)]
                    |engine| body(engine, &self.inner),
                );
                std::mem::forget(guard);
                result.map_err(|error| failed(engine, error))
            },
        );
        served.unwrap_or_else(|| Err(reentered(call.name)))
    }

    /// Ends the job. `message` reads on from "rank 3 on node7".
    pub(crate) fn abort(&self, message: String, status: i32) {
        // If the engine is busy this is inside a reduction, where nothing can have been started.
        self.access.enter(|engine| engine.abort(message, status));
    }
}

/// See [`Comm::take_turn`].
pub(crate) struct Turn<'a>(Option<&'a AtomicBool>);

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(flag) = self.0 {
            flag.store(false, Relaxed);
        }
    }
}

/// The engine is not meant to panic. If it ever does, it must still not keep the caller's memory.
struct FenceOnUnwind<'a>(&'a mut Engine);

impl Drop for FenceOnUnwind<'_> {
    fn drop(&mut self) {
        self.0.abort(" panicked inside rmpi".into(), 101);
    }
}

#[cold]
fn reentered(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format!("{name}: a reduction may not call rmpi"),
    )
}

#[cold]
fn failed(engine: &mut Engine, error: rmpi_engine::Error) -> Error {
    match engine.take_panic() {
        Some(payload) if !std::thread::panicking() => std::panic::resume_unwind(payload),
        _ => Error::from_engine(error),
    }
}

impl<A: Access> fmt::Debug for Comm<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
