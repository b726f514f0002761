//! Non-blocking operations. The scope owns each one, so it does not matter what becomes of its request.

mod request;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{Communicator, Engine, Pool, Request as Handle, SendMode, panic_message};

pub use self::request::Request;
use crate::op::Kept;
use crate::point::{destination, message, selector};
use crate::{
    Access, Comm, Error, ErrorKind, OneThread, Pending, Pod, Result, Source, Status, Tag,
    TagFilter, View, ViewMut,
};

type Posted = rmpi_engine::Result<Handle>;

/// Operations of dropped requests that may pile up before the finished ones are cleared away.
const FIRST_SWEEP: usize = 1024;

/// In place of an id: the operation finished as it was posted, so the request table need not know it.
const FINISHED: usize = usize::MAX;

/// Starts non-blocking operations. See [`Comm::scope`].
///
/// They move along inside any call that the rank makes. A mistake in the arguments shows when one is waited for.
pub struct Scope<'scope, 'env: 'scope, A: Access = OneThread> {
    pub(crate) comm: &'env Comm<A>,
    table: RefCell<RequestTable>,
    /// Invariant, as in [`std::thread::Scope`].
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
pub struct RequestTable {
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
    /// A user's reduction or a view's layout, which the engine uses until the operation ends. It really lives for `'scope`.
    _kept: Option<Rc<dyn Kept>>,
}

impl<A: Access> Comm<A> {
    /// Runs `body`, in which operations can be started that borrow buffers from outside it. Then it waits for those
    /// that remain, and returns the first error that nobody collected.
    ///
    /// If `body` fails or panics, its receives leave their messages for later ones. If anything else is unfinished, the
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
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, A>) -> Result<R>,
    ) -> Result<R> {
        self.try_scope(body)
    }

    /// A [`scope`](Self::scope) whose body has an error type of its own, such as `anyhow::Error`.
    #[inline]
    pub fn try_scope<'env, R, E: From<Error> + fmt::Display>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, A>) -> Result<R, E>,
    ) -> Result<R, E> {
        let spare_table = self.access.spare_table();
        let scope = Scope {
            comm: self,
            table: spare_table.map(Cell::take).unwrap_or_default().into(),
            lifetimes: PhantomData,
        };
        // Wherever a panic comes from, the operations must be dealt with before their buffers go.
        match panic::catch_unwind(AssertUnwindSafe(|| {
            body(&scope).map(|value| (value, scope.finish()))
        })) {
            Ok(Ok((value, finished))) => {
                if let Some(spare_table) = spare_table {
                    spare_table.set(scope.table.take().emptied());
                }
                Ok(finished.map(|()| value)?)
            }
            Ok(Err(error)) => {
                scope.abandon(|| format!(" returned an error: {error:#}"), 1);
                Err(error)
            }
            Err(payload) => {
                scope.abandon(|| format!(" panicked: {}", panic_message(&*payload)), 101);
                panic::resume_unwind(payload)
            }
        }
    }
}

impl<'scope, A: Access> Scope<'scope, '_, A> {
    /// Starts a [`Comm::send`].
    #[track_caller]
    #[inline]
    pub fn isend<T: Pod>(
        &'scope self,
        to: usize,
        tag: Tag,
        data: &'scope [T],
    ) -> Request<'scope, (), A> {
        // SAFETY: the scope ends the operation, or the job, before `'scope` ends.
        let message = unsafe { message(to, tag, data) };
        self.post_plain(
            "isend",
            Ok(()),
            #[inline(always)]
            |engine, comm, ()| engine.isend(comm, message, SendMode::Standard),
        )
    }

    /// Starts a [`Comm::ssend`].
    #[track_caller]
    pub fn issend<T: Pod>(
        &'scope self,
        to: usize,
        tag: Tag,
        data: &'scope [T],
    ) -> Request<'scope, (), A> {
        // SAFETY: the scope ends the operation, or the job, before `'scope` ends.
        let message = unsafe { message(to, tag, data) };
        self.post_plain("issend", Ok(()), |engine, comm, ()| {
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
    ) -> Request<'scope, (&'scope mut [T], Status), A> {
        let buffer = erase(buffer);
        let from = selector(from, tag);
        // SAFETY: the scope ends the operation, or the job, before `'scope` ends, and only then is the buffer lent back.
        let destination = unsafe { destination::<T>(restore(buffer)) };
        let id = self.post(
            "irecv",
            None,
            Ok(()),
            #[inline(always)]
            |engine, comm, ()| engine.irecv(comm, from, destination),
        );
        self.request(id, buffer, |buffer, status| {
            // SAFETY: as above.
            (unsafe { restore(buffer) }, status)
        })
    }

    /// Starts a [`Comm::send_view`].
    #[track_caller]
    pub fn isend_view<T: Pod>(
        &'scope self,
        to: usize,
        tag: Tag,
        view: View<'scope, T>,
    ) -> Request<'scope, (), A> {
        let layout = view.layout().map(Rc::new);
        let kept = layout.as_ref().ok().map(|it| it.clone() as _);
        let id = self.post("isend_view", kept, layout, |engine, comm, layout| {
            // SAFETY: the scope keeps the layout, and ends the operation, or the job, before `'scope` ends.
            engine.isend(
                comm,
                unsafe { view.message(to, tag, &layout) },
                SendMode::Standard,
            )
        });
        self.request(id, erase::<u8>(&mut []), |_, _| ())
    }

    /// Starts a [`Comm::recv_view`]. The slice stays borrowed until the scope ends.
    #[track_caller]
    pub fn irecv_view<T: Pod>(
        &'scope self,
        from: impl Source,
        tag: impl TagFilter,
        view: ViewMut<'scope, T>,
    ) -> Request<'scope, Status, A> {
        let layout = view.layout().map(Rc::new);
        let kept = layout.as_ref().ok().map(|it| it.clone() as _);
        let id = self.post("irecv_view", kept, layout, |engine, comm, layout| {
            // SAFETY: the scope keeps the layout, and ends the operation, or the job, before `'scope` ends.
            engine.irecv(comm, selector(from, tag), unsafe {
                view.destination(&layout)
            })
        });
        self.request(id, erase::<u8>(&mut []), |_, status| status)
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
        crate::wait_any(requests)
    }

    /// Starts an operation with what has been `prepared` for it, unless that has failed.
    #[track_caller]
    #[inline(always)]
    fn post<P>(
        &self,
        name: &'static str,
        kept: Option<Rc<dyn Kept + 'scope>>,
        prepared: Result<P>,
        start: impl FnOnce(&mut Engine, &Arc<Communicator>, P) -> Posted,
    ) -> usize {
        if self.table.borrow().is_cluttered() {
            self.sweep();
        }
        let handle = match prepared {
            _ if self.table.borrow().is_closed => Err(too_late(name)),
            Ok(prepared) => self.comm.call(
                name,
                #[inline(always)]
                |engine, comm| start(engine, comm, prepared),
            ),
            Err(error) => Err(error),
        };
        match &handle {
            Ok(Handle::Done) => return FINISHED,
            Ok(_) => {}
            Err(error) => note_failure(self.comm, Some(error)),
        }
        // Dropping it runs the user's code, which must not be left until the request table itself goes.
        let kept = kept.filter(|_| handle.is_ok());
        let mut table = self.table.borrow_mut();
        table.posted += 1;
        let number = table.posted;
        table.operations.insert(Operation {
            number,
            site: panic::Location::caller(),
            handle,
            // SAFETY: the request table is emptied before `'scope` ends.
            _kept: unsafe {
                std::mem::transmute::<Option<Rc<dyn Kept + 'scope>>, Option<Rc<dyn Kept>>>(kept)
            },
        })
    }

    #[track_caller]
    #[inline(always)]
    pub(crate) fn post_plain<P>(
        &'scope self,
        name: &'static str,
        prepared: Result<P>,
        start: impl FnOnce(&mut Engine, &Arc<Communicator>, P) -> Posted,
    ) -> Request<'scope, (), A> {
        self.request(
            self.post(name, None, prepared, start),
            erase::<u8>(&mut []),
            |_, _| (),
        )
    }

    /// `start` may lend the output to its operation.
    #[track_caller]
    pub(crate) fn post_with_output<T: Pod, P>(
        &'scope self,
        name: &'static str,
        output: &'scope mut [T],
        kept: Option<Rc<dyn Kept + 'scope>>,
        prepared: Result<P>,
        start: impl FnOnce(&mut Engine, &Arc<Communicator>, &mut [T]) -> Posted,
    ) -> Request<'scope, &'scope mut [T], A> {
        let buffer = erase(output);
        let id = self.post(name, kept, prepared, |engine, comm, _prepared| {
            // SAFETY: the scope ends the operation, or the job, before `'scope` ends, and only then is the buffer lent back.
            start(engine, comm, unsafe { restore(buffer) })
        });
        // SAFETY: as above.
        self.request(id, buffer, |buffer, _| unsafe { restore(buffer) })
    }

    #[inline(always)]
    fn request<T>(
        &'scope self,
        id: usize,
        buffer: NonNull<[u8]>,
        finish: unsafe fn(NonNull<[u8]>, Status) -> T,
    ) -> Request<'scope, T, A> {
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
            let is_over =
                |engine: &mut Engine| engine.check_alive().is_err() || engine.is_done(handle);
            let is_done = self.comm.between_calls(is_over) == Some(true);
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
        let handles = (0..operations.bound())
            .filter_map(|id| operations.get(id)?.handle.as_ref().ok().copied());
        let is_clean = self.comm.call("scope", |engine, _| {
            let is_receive = |handle| matches!(handle, Handle::Receive(_));
            if !handles
                .clone()
                .all(|it| is_receive(it) || engine.is_done(it))
            {
                return Ok(false);
            }
            // Those without a message go first, so that they do not take the others'.
            handles.clone().try_for_each(|it| engine.cancel(it))?;
            engine.give_back_all(handles.clone());
            // A message that has begun to arrive must finish before its buffer goes back.
            for handle in handles {
                drop(engine.wait(handle));
                engine.check_alive()?;
            }
            Ok(true)
        });
        note_failure(self.comm, None);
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

/// An operation that could not start, and whose request is dropped, may leave other ranks waiting before its scope ends.
/// A diagnosis then names it.
#[cold]
fn note_failure(comm: &Comm<impl Access>, error: Option<&Error>) {
    comm.between_calls(|engine| engine.set_unreported(error.map(Error::to_string)));
}

/// Ends an operation. If the engine cannot be entered, the operation stays with the scope.
#[inline(always)]
fn wait(
    comm: &Comm<impl Access>,
    table: &RefCell<RequestTable>,
    id: usize,
    call: rmpi_engine::Call,
) -> Result<Status> {
    let handle = table.borrow().handle(id);
    let is_barred = comm.access.rank().is_barred();
    let status = comm.serve(
        call,
        #[inline(always)]
        |engine, _| engine.wait(handle),
    );
    if !is_barred || handle == Handle::Done {
        let operation = table.borrow_mut().operations.remove(id);
        let posted = operation.map(|operation| operation.handle).transpose();
        posted.inspect_err(|_| note_failure(comm, None))?;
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

impl<A: Access> fmt::Debug for Scope<'_, '_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("comm", self.comm)
            .finish_non_exhaustive()
    }
}
