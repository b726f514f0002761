//! Communicators, and the one way into the engine.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::{fmt, rc::Rc};

use rmpi_engine::{Call, Communicator, Engine};

use crate::scope::RequestTable;
use crate::{Error, ErrorKind, Result};

/// A group of ranks, and a space in which their messages meet no others.
///
/// It is neither `Send` nor `Sync`, so no call takes a lock; other threads may compute. Dropping one involves no other
/// rank. One that outlives [`run`](crate::run) returns errors.
///
/// Every rank of a communicator must make the same collective calls on it, in the same order and with the same root,
/// length, element type and operation. If not, the job ends and says who passed what. A call that fails with
/// [`ErrorKind::InvalidArgument`] has not taken part, and must be made again.
pub struct Comm {
    pub(crate) engine: Rc<RefCell<Engine>>,
    pub(crate) inner: Rc<Communicator>,
    pub(crate) spare_table: Cell<RequestTable>,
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
        let inner = engine.predefined(0..engine.place().1);
        Self {
            engine: Rc::new(engine.into()),
            inner,
            spare_table: Cell::default(),
        }
    }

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
    pub fn split(&self, color: u32, key: usize) -> Result<Comm> {
        self.call("split", |engine, comm| {
            engine.split(comm, color.into(), key as u64)
        })
        .map(|inner| self.with(inner))
    }

    /// Gives each rank a communicator of the ranks on its node. Collective.
    #[track_caller]
    pub fn split_by_node(&self) -> Result<Comm> {
        self.call("split_by_node", |engine, comm| {
            engine.split(comm, engine.node(), 0)
        })
        .map(|inner| self.with(inner))
    }

    /// The same ranks in a space of their own, as a library wants. Collective.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Comm> {
        self.call("duplicate", |engine, comm| engine.duplicate(comm))
            .map(|inner| self.with(inner))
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

    fn with(&self, inner: Rc<Communicator>) -> Self {
        Self {
            engine: self.engine.clone(),
            inner,
            spare_table: Cell::default(),
        }
    }

    /// Runs `body` as the public call `name`, made where the program called that.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn call<R>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Engine, &Rc<Communicator>) -> rmpi_engine::Result<R>,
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
        body: impl FnOnce(&mut Engine, &Rc<Communicator>) -> rmpi_engine::Result<R>,
    ) -> Result<R> {
        let Ok(mut engine) = self.engine.try_borrow_mut() else {
            return Err(reentered(call.name));
        };
        let guard = FenceOnUnwind(&mut engine);
        let result = guard.0.serve(
            call,
            #[inline(always)]
            |engine| body(engine, &self.inner),
        );
        std::mem::forget(guard);
        result.map_err(|error| failed(&mut engine, error))
    }

    /// Ends the job. `message` read on from "rank 3 on node7".
    pub(crate) fn abort(&self, message: String, status: i32) {
        // If the engine is busy this is inside a reduction, where nothing can have been started.
        if let Ok(mut engine) = self.engine.try_borrow_mut() {
            engine.abort(message, status);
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

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
