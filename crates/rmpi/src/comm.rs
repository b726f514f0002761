//! Communicators, and the one way into the engine.

use std::collections::HashSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rmpi_engine::{Call, Communicator, Engine, Predefined, Rank, Request as Handle, Sharer};

use crate::{Access, AnyThread, Error, ErrorKind, OneThread, Result};

/// A group of ranks, and a space in which their messages meet no others.
///
/// It is neither `Send` nor `Sync`. Other threads may compute, or use a [`SharedComm`].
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
/// up. Only one at a time may be in a collective call on it. While any is alive, a deadlock is proved only if all the
/// process's other threads sleep for good.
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
    pub(crate) fn world(rank: Rank) -> Result<Self> {
        let inner = rank.between_calls(|engine| engine.predefined(Predefined::World));
        Ok(Self {
            inner: inner.map_err(Error::from_engine)?,
            access: OneThread::new(rank),
        })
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

    /// Gives a communicator to the `members`, which are numbered in that order, and `None` to any other rank. Only the
    /// members need call it. Ranks that are in several subgroups must make those in the same order.
    ///
    /// ```
    /// let places = rmpi::local(3, |world| Ok(world.subgroup(&[2, 0])?.map(|pair| pair.rank())))?;
    /// assert_eq!(places, [Some(1), None, Some(0)]);
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn subgroup(&self, members: &[usize]) -> Result<Option<Self>> {
        let made = self.collective_call("subgroup", |engine, comm| {
            let mut seen = HashSet::new();
            match members
                .iter()
                .find(|&&it| it >= comm.size() || !seen.insert(it))
            {
                Some(rank) if *rank < comm.size() => {
                    Err(engine.invalid(format_args!("rank {rank} is named twice")))
                }
                Some(rank) => Err(engine.invalid(format_args!("there is no rank {rank}"))),
                None => engine.subgroup(comm.twin(), 0, members),
            }
        })?;
        Ok(made.map(|inner| self.with(inner)))
    }

    /// The same ranks in a space of their own, as a library wants. Collective.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        self.collective_call("duplicate", |engine, comm| engine.duplicate(comm))
            .map(|inner| self.with(inner))
    }

    /// A [`duplicate`](Self::duplicate) for threads and futures.
    #[track_caller]
    pub fn share(&self) -> Result<SharedComm> {
        let sharer = self.access.rank().share(Call::named("share"));
        let sharer = sharer.map_err(Error::from_engine)?;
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

    /// For `mpi_abi::lend`: the rank's engine, and a duplicate of this communicator. Collective.
    #[doc(hidden)]
    #[track_caller]
    pub fn for_lending(&self) -> Result<(Sharer, Arc<Communicator>)> {
        let sharer = self.access.rank().share(Call::named("lend"));
        let duplicate = self.collective_call("lend", |engine, comm| engine.duplicate(comm))?;
        Ok((sharer.map_err(Error::from_engine)?, duplicate))
    }

    pub(crate) fn with(&self, inner: Arc<Communicator>) -> Self {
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

    /// See [`Rank::between_calls`].
    pub(crate) fn between_calls<R>(&self, body: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        self.access.rank().between_calls(body).ok()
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

    /// When this returns, the engine has finished with the memory that a blocking call lent it, or the job has ended.
    #[inline(always)]
    pub(crate) fn serve<R>(
        &self,
        call: Call,
        body: impl FnOnce(&mut Engine, &Arc<Communicator>) -> rmpi_engine::Result<R>,
    ) -> Result<R> {
        let served = self.access.rank().serve(
            call,
            #[inline(always)]
            |engine| body(engine, &self.inner),
        );
        served.map_err(|error| self.failed(error))
    }

    /// Resumes the panic of a reduction, if that is the cause of `error`.
    #[cold]
    fn failed(&self, error: rmpi_engine::Error) -> Error {
        match self.between_calls(|engine| engine.take_panic()).flatten() {
            Some(payload) if !std::thread::panicking() => std::panic::resume_unwind(payload),
            _ => Error::from_engine(error),
        }
    }

    /// Ends the job. `message` reads on from "rank 3 on node7".
    pub(crate) fn abort(&self, message: String, status: i32) {
        // If that is refused, this is inside a reduction or a forked child, where nothing can have been started.
        self.between_calls(|engine| engine.abort(message, status));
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

impl<A: Access> fmt::Debug for Comm<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
