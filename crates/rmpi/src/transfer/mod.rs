//! Non-blocking operations that own their buffers.

mod owned;
mod point;

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, mem};

use rmpi_engine::{Communicator, Engine, Rank, Request as Handle, Watch};

pub use self::owned::{Owned, OwnedMut};
use crate::access::ForThreads;
use crate::op::Kept;
use crate::pending::{HasHandle, Pending};
use crate::{Access, AnyThread, Comm, Error, ErrorKind, OneThread, Result, Status};

/// An operation under way, with its buffers. Waiting for it gives `T`, which has them back.
///
/// It borrows nothing, so it can be kept in a struct, and may outlive its communicator. A receive that is dropped leaves
/// its message for the next receive, in its old place in the order. Anything else goes on, and its buffers are freed at its
/// end. An operation that fails frees them too, and if it has been dropped, [`run`](crate::run) returns its error.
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
}

/// A [`Transfer`] of a [`SharedComm`](crate::SharedComm). It is `Send`, and a future on any executor.
///
/// The first poll that finds it unfinished starts the rank's progress thread, which wakes the task.
pub type SharedTransfer<T> = Transfer<T, AnyThread>;

// SAFETY: the contents are what `T` gives back, or bytes, and a reduction that is `Send` and has no other owner.
unsafe impl<T: Send, A: Access + ForThreads> Send for Transfer<T, A> {}
// SAFETY: no method that takes `&self` touches the contents.
unsafe impl<T, A: Access + ForThreads> Sync for Transfer<T, A> {}
impl<T, A: Access> Unpin for Transfer<T, A> {}

trait Contents<T> {
    fn finish(self: Box<Self>, status: Status) -> Result<T>;
}

struct Buffers<B, T> {
    buffers: B,
    finish: fn(B, Status) -> Result<T>,
    _reduction: Option<Rc<dyn Kept>>,
}

impl<B, T> Contents<T> for Buffers<B, T> {
    fn finish(self: Box<Self>, status: Status) -> Result<T> {
        (self.finish)(self.buffers, status)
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
struct Orphan<T>(#[expect(dead_code, reason = "it is only kept")] Leaked<T>);

// SAFETY: to drop the buffers only frees plain data. A reduction is `Send`, and has no other owner.
unsafe impl<T> Send for Orphan<T> {}

/// A dropped transfer, which gives itself to the engine when it is dropped in turn.
struct Dropped {
    rank: Rank,
    handle: Handle,
    watch: Option<Watch>,
    /// The engine may use it until it has been told.
    orphan: ManuallyDrop<Box<dyn Send>>,
}

impl Drop for Dropped {
    fn drop(&mut self) {
        let _ = self.rank.between_calls(|engine| {
            engine.unwatch(&mut self.watch);
            // SAFETY: it is not used again.
            engine.detach(self.handle, unsafe { ManuallyDrop::take(&mut self.orphan) });
        });
    }
}

impl<A: Access> Comm<A> {
    /// Moves `buffers` to the heap, where they stay until the operation that `post` lends them to has ended.
    #[track_caller]
    pub(crate) fn start<B: 'static, T: 'static>(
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
        })
    }
}

impl<T, A: Access> Transfer<T, A> {
    /// Waits for the operation to end.
    #[track_caller]
    pub fn wait(mut self) -> Result<T> {
        self.finish("wait")
    }

    /// Gives up a receive, and gives its result if that had come. If not, any message stays for the next receive.
    ///
    /// A send is withdrawn too, unless it has gone or a receive has matched it; that takes an answer from its receiver. A
    /// collective cannot be, so this waits for it.
    ///
    /// ```
    /// # use rmpi::Tag;
    /// rmpi::local(1, |world| {
    ///     assert!(world.start_recv(0, Tag(0), vec![0u8])?.cancel()?.is_none());
    ///     let receive = world.start_recv(0, Tag(0), vec![0u8])?;
    ///     world.send(0, Tag(0), &[7u8])?;
    ///     assert_eq!(receive.cancel()?.unwrap().0, [7]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn cancel(mut self) -> Result<Option<T>> {
        let handle = self.handle;
        let must_end = self.comm.call("cancel", |engine, _| match handle {
            Handle::Receive(_) => engine.poll_until(|engine| engine.is_done(handle)),
            _ => engine.cancel(handle).map(|()| true),
        })?;
        if !must_end {
            return Ok(None);
        }
        let (contents, status) = self.end("cancel")?;
        let status = status.unless_cancelled();
        status.map(|it| contents.finish(it)).transpose()
    }

    #[track_caller]
    fn finish(&mut self, name: &'static str) -> Result<T> {
        let (contents, status) = self.end(name)?;
        contents.finish(status)
    }

    /// Waits for the operation, and takes the contents.
    #[track_caller]
    fn end(&mut self, name: &'static str) -> Result<(Box<dyn Contents<T>>, Status)> {
        // It is dropped after the call, since that runs the program's code.
        let mut contents = None;
        let status = self.comm.call(name, |engine, _| {
            engine.unwatch(&mut self.watch);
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
        Ok((contents.ok_or_else(taken)?.into_box(), Status::new(status)))
    }

    /// Moves operations along, and says whether [`wait`](Self::wait) would return at once, with a result or an error.
    #[track_caller]
    pub fn is_done(&self) -> bool {
        self.comm.is_done(self.handle)
    }

    /// Waits for at most `time`, and then says what [`is_done`](Self::is_done) would.
    #[track_caller]
    pub fn wait_for(&self, time: Duration) -> bool {
        let waited = self.comm.call("wait_for", |engine, _| {
            engine.wait_any_for(&[self.handle], time)
        });
        !matches!(waited, Ok(None))
    }
}

impl<T, A: Access + ForThreads> Future for Transfer<T, A> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<T>> {
        let this = self.get_mut();
        let handle = this.handle;
        let is_done = this.comm.call("await", |engine, _| {
            engine.unwatch(&mut this.watch);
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
        let Some(contents) = self.contents.take() else {
            return;
        };
        let rank = self.comm.access.rank();
        rank.drop_when_free(Dropped {
            rank: rank.clone(),
            handle: self.handle,
            watch: self.watch.take(),
            orphan: ManuallyDrop::new(Box::new(Orphan(contents))),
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

    #[track_caller]
    fn wait_any_for(&self, handles: &[Handle], time: Duration) -> Result<Option<usize>> {
        self.comm.call("wait_any_for", |engine, _| {
            engine.wait_any_for(handles, time)
        })
    }
}

impl<T, A: Access> fmt::Debug for Transfer<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
