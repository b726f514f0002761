//! Non-blocking operations that own their buffers.

mod owned;
mod point;

use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, mem};

use rmpi_engine::{Communicator, Engine, Request as Handle, Watch};

use self::owned::Disown;
pub use self::owned::{Owned, OwnedMut};
use crate::op::Kept;
use crate::pending::{HasHandle, Pending};
use crate::{Access, AnyThread, Comm, Error, ErrorKind, OneThread, Result, Status};

/// An operation under way, with its buffers. Waiting for it gives `T`, which has them back.
///
/// It borrows nothing, so it can be kept in a struct, and may outlive its communicator. If it is dropped, a receive that
/// has no message yet is withdrawn. Anything else goes on, and its buffers are freed at its end. An operation that fails
/// frees them too.
///
/// ```
/// # use rmpi::Tag;
/// rmpi::local(2, |world| {
///     let peer = 1 - world.rank();
///     let receive = world.start_recv(peer, Tag(0), vec![0; 3])?;
///     drop(world.start_send(peer, Tag(0), vec![world.rank(); 3])?);
///     let (buffer, _status) = receive.wait()?;
///     assert_eq!(buffer, [peer; 3]);
///     Ok(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
pub struct Transfer<T: 'static, A: Access = OneThread> {
    comm: Comm<A>,
    handle: Handle,
    watch: Option<Watch>,
    /// Absent once the result has been taken.
    contents: Option<Leaked<T>>,
    needs_disowning: bool,
}

/// A [`Transfer`] of a [`SharedComm`](crate::SharedComm). It is `Send`, and a future on any executor.
///
/// The first poll that finds it unfinished starts the rank's progress thread, which wakes the task.
pub type SharedTransfer<T> = Transfer<T, AnyThread>;

// SAFETY: the contents are what `T` gives back, or bytes, and a reduction that is `Send` and has no other owner.
unsafe impl<T: Send> Send for SharedTransfer<T> {}
// SAFETY: no method that takes `&self` touches the contents.
unsafe impl<T> Sync for SharedTransfer<T> {}
impl<T, A: Access> Unpin for Transfer<T, A> {}

trait Contents<T> {
    fn finish(self: Box<Self>, status: Status) -> Result<T>;
    /// See [`Disown`].
    fn disown(&mut self) -> bool;
}

struct Buffers<B, T> {
    buffers: B,
    finish: fn(B, Status) -> Result<T>,
    _reduction: Option<Rc<dyn Kept>>,
}

impl<B: Disown, T> Contents<T> for Buffers<B, T> {
    fn finish(self: Box<Self>, status: Status) -> Result<T> {
        (self.finish)(self.buffers, status)
    }

    fn disown(&mut self) -> bool {
        self.buffers.disown()
    }
}

/// A box that may move while the engine points into it.
struct Leaked<T>(NonNull<dyn Contents<T>>);

impl<T> Leaked<T> {
    /// The operation must have ended, as it must before this is dropped.
    fn into_box(self) -> Box<dyn Contents<T>> {
        // SAFETY: it came from a box, and `self` is not dropped.
        unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<T> Drop for Leaked<T> {
    fn drop(&mut self) {
        drop(Self(self.0).into_box());
    }
}

/// The contents of a dropped transfer.
struct Orphan<T>(Option<Leaked<T>>);

/// The engine drops it, at any point of any thread's call, so a panic of the reduction's destructor must stop here.
impl<T> Drop for Orphan<T> {
    fn drop(&mut self) {
        let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(self.0.take()))).map_err(mem::forget);
    }
}

// SAFETY: the buffers have been disowned, so to drop them only frees memory. A reduction is `Send`, and has no other owner.
unsafe impl<T> Send for Orphan<T> {}

impl<A: Access> Comm<A> {
    /// Moves `buffers` to the heap, where they stay until the operation that `post` lends them to has ended.
    #[track_caller]
    pub(crate) fn start<B: Disown + 'static, T: 'static>(
        &self,
        name: &'static str,
        buffers: B,
        reduction: Option<Rc<dyn Kept>>,
        post: impl FnOnce(&mut Engine, &Arc<Communicator>, &mut B) -> rmpi_engine::Result<Handle>,
        finish: fn(B, Status) -> Result<T>,
    ) -> Result<Transfer<T, A>> {
        let mut contents = NonNull::from(Box::leak(Box::new(Buffers {
            buffers,
            finish,
            _reduction: reduction,
        })));
        let leaked = Leaked(contents);
        // SAFETY: nothing else refers to the contents yet.
        let buffers = unsafe { &mut contents.as_mut().buffers };
        let handle = self.call(name, |engine, comm| post(engine, comm, buffers))?;
        Ok(Transfer {
            comm: self.again(),
            handle,
            watch: None,
            contents: Some(leaked),
            needs_disowning: B::IS_NEEDED,
        })
    }
}

impl<T, A: Access> Transfer<T, A> {
    /// Waits for the operation to end.
    #[track_caller]
    pub fn wait(mut self) -> Result<T> {
        self.finish("wait")
    }

    #[track_caller]
    fn finish(&mut self, name: &'static str) -> Result<T> {
        // These are dropped after the call, since that runs the program's code.
        let (mut contents, mut _waker) = (None, None);
        let status = self.comm.call(name, |engine, _| {
            _waker = engine.unwatch(&mut self.watch);
            let status = engine.wait(mem::replace(&mut self.handle, Handle::Done));
            contents = self.contents.take();
            status
        })?;
        let taken = || {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("{name}: the transfer has given its result already"),
            )
        };
        contents
            .ok_or_else(taken)?
            .into_box()
            .finish(Status::new(status))
    }

    /// Moves operations along, and says whether [`wait`](Self::wait) would return at once, with a result or an error.
    #[track_caller]
    pub fn is_done(&self) -> bool {
        self.comm.is_done(self.handle)
    }

    /// Waits for at most `time`, and then says what [`is_done`](Self::is_done) would.
    #[track_caller]
    pub fn wait_for(&self, time: Duration) -> bool {
        let waited = self
            .comm
            .call("wait_for", |engine, _| engine.wait_for(self.handle, time));
        waited.unwrap_or(true)
    }
}

impl<T> Future for SharedTransfer<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<T>> {
        let this = self.get_mut();
        let handle = this.handle;
        let mut _earlier_waker = None;
        let is_done = this.comm.call("await", |engine, _| {
            _earlier_waker = engine.unwatch(&mut this.watch);
            let is_done = engine.poll_until(|engine| engine.is_done(handle))?;
            if !is_done {
                this.watch = Some(engine.watch(handle, context.waker())?);
            }
            Ok(is_done)
        });
        match is_done? {
            true => Poll::Ready(this.finish("await")),
            false => Poll::Pending,
        }
    }
}

impl<T, A: Access> Drop for Transfer<T, A> {
    fn drop(&mut self) {
        // Within a reduction the engine cannot be told, so the buffers must stay for ever.
        let Some(mut contents) = self.contents.take().map(ManuallyDrop::new) else {
            return;
        };
        // SAFETY: the engine points only at the items of such buffers, and this touches only their handles.
        if self.needs_disowning && !unsafe { contents.0.as_mut() }.disown() {
            return;
        }
        self.comm.between_calls(|engine| {
            let waker = engine.unwatch(&mut self.watch);
            engine.detach(
                self.handle,
                Box::new(Orphan(Some(ManuallyDrop::into_inner(contents)))),
            );
            waker
        });
    }
}

impl<T, A: Access> Pending for Transfer<T, A> {}

impl<T, A: Access> HasHandle for Transfer<T, A> {
    fn handle(&self) -> (Handle, &Communicator) {
        (self.handle, &self.comm.inner)
    }

    #[track_caller]
    fn wait_any(&self, handles: &[Handle]) -> Result<usize> {
        self.comm
            .call("wait_any", |engine, _| engine.wait_any(handles))
    }
}

impl<T, A: Access> fmt::Debug for Transfer<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
