//! Non-blocking operations. The scope owns each one, so it does not matter what becomes of its request.

mod request;

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::rc::Rc;

use rmpi_engine::{
    Combine, Communicator, Element, Engine, Pool, RawSpanMut, Request as Handle, SendMode,
    panic_message,
};

pub use self::request::{Pending, Request};
use crate::op::{self, Op};
use crate::point::{destination, message, selector};
use crate::{Comm, Error, ErrorKind, Pod, Result, Source, Status, Tag, TagFilter};

/// Operations of dropped requests that may pile up before the finished ones are cleared away.
const FIRST_SWEEP: usize = 1024;

/// In place of an id: the operation finished as it was posted, so the request table need not know it.
const FINISHED: usize = usize::MAX;

/// Starts non-blocking operations. See [`Comm::scope`].
///
/// They move along inside any call that the rank makes. A mistake in the arguments shows when one is waited for.
pub struct Scope<'scope, 'env: 'scope> {
    comm: &'env Comm,
    table: RefCell<RequestTable>,
    /// Invariant, as in [`std::thread::Scope`].
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
pub(crate) struct RequestTable {
    operations: Pool<Operation>,
    posted: u64,
    /// Whether the body has ended. Dropping a user's reduction runs the user's code after that, and nothing would
    /// wait for an operation that it started.
    is_closed: bool,
    /// The operations whose requests were dropped, and how many of them the last sweep left.
    orphans: Vec<usize>,
    survivors: usize,
    /// The earliest error that nobody collected, and its operation's number.
    first_error: Option<(u64, Error)>,
}

struct Operation {
    number: u64,
    /// Where it was started.
    site: &'static panic::Location<'static>,
    handle: Result<Handle>,
    /// A user's reduction, which the engine may call until the operation ends. It really lives for `'scope`.
    _combine: Option<Rc<Combine<'static>>>,
}

impl Comm {
    /// Runs `body`, in which operations can be started that borrow buffers from outside it. Then it waits for those
    /// that remain, and returns the first error that nobody collected.
    ///
    /// If `body` fails or panics, receives that have no message yet are withdrawn. If anything else is unfinished, the
    /// job ends with `body`'s error as its cause. Either way nothing touches the buffers afterwards.
    ///
    /// ```
    /// # use rmpi::Tag;
    /// rmpi::local(2, |world| {
    ///     let (peer, edge, mut halo) = (1 - world.rank(), [world.rank(); 4], [0; 4]);
    ///     world.scope(|s| {
    ///         let request = s.irecv(peer, Tag(0), &mut halo);
    ///         s.isend(peer, Tag(0), &edge);
    ///         let (halo, _status) = request.wait()?;
    ///         assert_eq!(halo, [peer; 4]);
    ///         Ok(())
    ///     })
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    ///
    /// A lent buffer cannot be touched,
    ///
    /// ```compile_fail,E0506
    /// # fn f(world: &rmpi::Comm) -> rmpi::Result<()> {
    /// let mut data = [0];
    /// world.scope(|s| {
    ///     std::mem::forget(s.isend(1, rmpi::Tag(0), &data));
    ///     data[0] = 1;
    ///     Ok(())
    /// })
    /// # }
    /// ```
    ///
    /// and must outlive the scope.
    ///
    /// ```compile_fail,E0597
    /// # fn f(world: &rmpi::Comm) -> rmpi::Result<()> {
    /// world.scope(|s| {
    ///     let mut data = [0];
    ///     s.irecv(1, rmpi::Tag(0), &mut data);
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope {
            comm: self,
            table: self.spare_table.take().into(),
            lifetimes: PhantomData,
        };
        // Wherever a panic comes from, the operations must be dealt with before their buffers go.
        match panic::catch_unwind(AssertUnwindSafe(|| {
            body(&scope).map(|value| (value, scope.finish()))
        })) {
            Ok(Ok((value, finished))) => {
                self.spare_table.set(scope.table.take().emptied());
                finished.map(|()| value)
            }
            Ok(Err(error)) => {
                scope.abandon(|| format!(" returned an error: {error}"), 1);
                Err(error)
            }
            Err(payload) => {
                scope.abandon(|| format!(" panicked: {}", panic_message(&*payload)), 101);
                panic::resume_unwind(payload)
            }
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a [`Comm::send`].
    #[track_caller]
    #[inline]
    pub fn isend<T: Pod>(
        &'scope self,
        to: usize,
        tag: Tag,
        data: &'scope [T],
    ) -> Request<'scope, ()> {
        // SAFETY: the scope ends or fences the operation before `'scope` ends.
        let message = unsafe { message(to, tag, data) };
        self.post_plain(
            "isend",
            #[inline(always)]
            |engine, comm| engine.isend(comm, message, SendMode::Standard),
        )
    }

    /// Starts a [`Comm::ssend`].
    #[track_caller]
    pub fn issend<T: Pod>(
        &'scope self,
        to: usize,
        tag: Tag,
        data: &'scope [T],
    ) -> Request<'scope, ()> {
        // SAFETY: the scope ends or fences the operation before `'scope` ends.
        let message = unsafe { message(to, tag, data) };
        self.post_plain("issend", |engine, comm| {
            engine.isend(comm, message, SendMode::Synchronous)
        })
    }

    /// Starts a [`Comm::recv`]. Waiting gives the whole buffer back, so a loop can post it again.
    #[track_caller]
    #[inline]
    pub fn irecv<T: Pod>(
        &'scope self,
        from: impl Source,
        tag: impl TagFilter,
        buffer: &'scope mut [T],
    ) -> Request<'scope, (&'scope mut [T], Status)> {
        let buffer = erase(buffer);
        let from = selector(from, tag);
        // SAFETY: the scope ends or fences the operation before `'scope` ends, and only then is the buffer lent back.
        let destination = unsafe { destination::<T>(restore(buffer)) };
        let id = self.post(
            "irecv",
            None,
            #[inline(always)]
            |engine, comm| engine.irecv(comm, from, destination),
        );
        self.request(id, buffer, |buffer, status| {
            // SAFETY: as above.
            (unsafe { restore(buffer) }, status)
        })
    }

    /// Starts a [`Comm::barrier`].
    #[track_caller]
    pub fn ibarrier(&'scope self) -> Request<'scope, ()> {
        self.post_plain("ibarrier", |engine, comm| engine.ibarrier(comm))
    }

    /// Starts a [`Comm::broadcast`].
    #[track_caller]
    pub fn ibroadcast<T: Pod>(
        &'scope self,
        root: usize,
        data: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T]> {
        self.post_in_place("ibroadcast", data, None, |engine, comm, data| {
            engine.ibroadcast(comm, root, Element::of::<T>(), data)
        })
    }

    /// Starts a [`Comm::allreduce`]. `op` may run inside any later call of this rank.
    #[track_caller]
    pub fn iallreduce<T: Pod>(
        &'scope self,
        data: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T]> {
        let (built_in, combine) = op::combiner(op);
        let combine: Rc<Combine<'scope>> = Rc::new(combine);
        // SAFETY: the request table keeps the function until the operation has ended, and is emptied before `'scope` ends.
        let (reducer, combine) = unsafe {
            (
                op::reducer::<T>(built_in, &*combine),
                std::mem::transmute::<Rc<Combine<'scope>>, Rc<Combine<'static>>>(combine),
            )
        };
        self.post_in_place("iallreduce", data, Some(combine), |engine, comm, data| {
            engine.iallreduce(comm, data.span(), data, reducer)
        })
    }

    /// Waits until one of `requests` is done, and gives its index. Waiting for that one then returns at once.
    ///
    /// ```
    /// # use rmpi::Tag;
    /// rmpi::local(1, |world| {
    ///     let mut never = [0u8];
    ///     world.scope(|s| {
    ///         let (receive, barrier) = (s.irecv(0, Tag(0), &mut never), s.ibarrier());
    ///         assert_eq!(s.wait_any(&[&receive, &barrier])?, 1);
    ///         assert!(receive.cancel()?.1.is_none());
    ///         Ok(())
    ///     })
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn wait_any(&self, requests: &[&dyn Pending]) -> Result<usize> {
        let handles: Option<Vec<Handle>> = requests
            .iter()
            .map(|request| request.handle_in(self.comm))
            .collect();
        let Some(handles) = handles.filter(|handles| !handles.is_empty()) else {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "wait_any: give one request or more, all of this rank",
            ));
        };
        self.comm
            .call("wait_any", |engine, _| engine.wait_any(&handles))
    }

    #[track_caller]
    #[inline(always)]
    fn post(
        &self,
        name: &'static str,
        combine: Option<Rc<Combine<'static>>>,
        start: impl FnOnce(&mut Engine, &Rc<Communicator>) -> rmpi_engine::Result<Handle>,
    ) -> usize {
        if self.table.borrow().is_cluttered() {
            self.sweep();
        }
        let handle = if self.table.borrow().is_closed {
            Err(too_late(name))
        } else {
            self.comm.call(name, start)
        };
        if matches!(handle, Ok(Handle::Done)) {
            return FINISHED;
        }
        // Dropping it runs the user's code, which must not be left until the request table itself goes.
        let combine = combine.filter(|_| handle.is_ok());
        let mut table = self.table.borrow_mut();
        table.posted += 1;
        let number = table.posted;
        table.operations.insert(Operation {
            number,
            site: panic::Location::caller(),
            handle,
            _combine: combine,
        })
    }

    #[track_caller]
    #[inline(always)]
    fn post_plain(
        &'scope self,
        name: &'static str,
        start: impl FnOnce(&mut Engine, &Rc<Communicator>) -> rmpi_engine::Result<Handle>,
    ) -> Request<'scope, ()> {
        self.request(
            self.post(name, None, start),
            erase::<u8>(&mut []),
            |_, _| (),
        )
    }

    #[track_caller]
    fn post_in_place<T: Pod>(
        &'scope self,
        name: &'static str,
        data: &'scope mut [T],
        combine: Option<Rc<Combine<'static>>>,
        start: impl FnOnce(&mut Engine, &Rc<Communicator>, RawSpanMut) -> rmpi_engine::Result<Handle>,
    ) -> Request<'scope, &'scope mut [T]> {
        let buffer = erase(data);
        // SAFETY: the scope ends or fences the operation before `'scope` ends, and only then is the buffer lent back.
        let data = unsafe { RawSpanMut::of::<T>(restore(buffer)) };
        let id = self.post(name, combine, |engine, comm| start(engine, comm, data));
        // SAFETY: as above.
        self.request(id, buffer, |buffer, _| unsafe { restore(buffer) })
    }

    #[inline(always)]
    fn request<T>(
        &'scope self,
        id: usize,
        buffer: NonNull<[u8]>,
        finish: unsafe fn(NonNull<[u8]>, Status) -> T,
    ) -> Request<'scope, T> {
        Request {
            comm: self.comm,
            table: &self.table,
            id,
            buffer,
            finish,
        }
    }

    /// Waits for an operation that nobody else will, and keeps its error.
    #[inline(always)]
    fn settle(&self, id: usize, name: &'static str) {
        let Operation { number, site, .. } = self.table.borrow().operations[id];
        if let Err(error) = wait(
            self.comm,
            &self.table,
            id,
            rmpi_engine::Call {
                name,
                site: Some(site),
            },
        ) {
            let earlier = self
                .table
                .borrow_mut()
                .first_error
                .take()
                .filter(|(earlier, _)| *earlier < number);
            self.table.borrow_mut().first_error = earlier.or(Some((number, error)));
        }
    }

    /// Keeps a long-lived scope from growing with every request that was dropped.
    #[cold]
    fn sweep(&self) {
        let mut orphans = std::mem::take(&mut self.table.borrow_mut().orphans);
        orphans.retain(|&id| {
            let handle = self.table.borrow().handle(id);
            let is_done = self.comm.engine.try_borrow_mut().is_ok_and(|mut engine| {
                engine.between_calls(|it| it.check_alive().is_err() || it.is_done(handle))
            });
            if is_done {
                self.settle(id, "scope");
            }
            !is_done
        });
        let mut table = self.table.borrow_mut();
        table.survivors = orphans.len();
        table.orphans.append(&mut orphans);
    }

    fn finish(&self) -> Result<()> {
        self.table.borrow_mut().is_closed = true;
        let bound = self.table.borrow().operations.bound();
        for id in (0..bound).filter(|&id| self.table.borrow().operations.get(id).is_some()) {
            self.settle(id, "scope waiting");
        }
        self.table
            .borrow_mut()
            .first_error
            .take()
            .map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Lets go of every operation without waiting. No user code runs until the engine has forgotten the buffers.
    fn abandon(&self, cause: impl FnOnce() -> String, status: i32) {
        self.table.borrow_mut().is_closed = true;
        let operations = std::mem::take(&mut self.table.borrow_mut().operations);
        let mut handles = (0..operations.bound())
            .filter_map(|id| operations.get(id)?.handle.as_ref().ok().copied());
        let is_clean = self.comm.call("scope", |engine, _| {
            Ok(handles.all(|handle| {
                engine.cancel(handle)
                    || engine.is_done(handle) && {
                        drop(engine.wait(handle));
                        true
                    }
            }))
        });
        if matches!(is_clean, Ok(false)) {
            let message =
                panic::catch_unwind(AssertUnwindSafe(cause)).unwrap_or_else(|_| " failed".into());
            self.comm.abort(message, status);
        }
    }
}

impl RequestTable {
    /// A new table with this one's memory, so that a scope in a loop allocates nothing.
    fn emptied(mut self) -> Self {
        self.operations.clear();
        self.orphans.clear();
        Self {
            operations: self.operations,
            orphans: self.orphans,
            ..Self::default()
        }
    }

    #[inline(always)]
    fn is_cluttered(&self) -> bool {
        self.orphans.len() >= FIRST_SWEEP + 2 * self.survivors && !self.is_closed
    }

    /// An operation that could not start counts as done.
    #[inline(always)]
    fn handle(&self, id: usize) -> Handle {
        match self.operations.get(id) {
            Some(Operation {
                handle: Ok(handle), ..
            }) => *handle,
            _ => Handle::Done,
        }
    }
}

#[cold]
fn too_late(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format!("{name}: its scope is ending; start operations in the scope's body"),
    )
}

/// Ends an operation. If the engine cannot be entered, the operation stays with the scope.
#[inline(always)]
fn wait(
    comm: &Comm,
    table: &RefCell<RequestTable>,
    id: usize,
    call: rmpi_engine::Call,
) -> Result<Status> {
    let handle = table.borrow().handle(id);
    let is_busy = comm.engine.try_borrow_mut().is_err();
    let status = comm.serve(
        call,
        #[inline(always)]
        |engine, _| engine.wait(handle),
    );
    if !is_busy || handle == Handle::Done {
        let operation = table.borrow_mut().operations.remove(id);
        operation.map(|operation| operation.handle).transpose()?;
    }
    status.map(Status::new)
}

#[inline(always)]
fn erase<T>(buffer: &mut [T]) -> NonNull<[u8]> {
    let len = buffer.len();
    NonNull::slice_from_raw_parts(NonNull::from(buffer).cast(), len)
}

/// # Safety
/// `buffer` must come from [`erase`] of a `[T]` that is still borrowed, and that nothing else uses from now on.
#[inline(always)]
unsafe fn restore<'a, T>(buffer: NonNull<[u8]>) -> &'a mut [T] {
    // SAFETY: the caller's. The length was kept in elements.
    unsafe { NonNull::slice_from_raw_parts(buffer.cast(), buffer.len()).as_mut() }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("comm", self.comm)
            .finish_non_exhaustive()
    }
}
