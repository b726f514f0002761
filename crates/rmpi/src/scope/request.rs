//! What a program holds of an operation that its scope owns.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::time::Duration;
use std::{fmt, panic};

use rmpi_engine::{Communicator, Request as Handle};

use super::{FINISHED, RequestTable, wait};
use crate::pending::{HasHandle, Pending};
use crate::{Access, Comm, OneThread, Pod, Result, Status};

/// An operation under way. Waiting for it gives `T`, which lends its buffer back.
///
/// Dropping or forgetting a request leaves the operation to its scope.
pub struct Request<'scope, T, A: Access = OneThread> {
    pub(super) comm: &'scope Comm<A>,
    pub(super) table: &'scope RefCell<RequestTable>,
    pub(super) id: usize,
    pub(super) buffer: NonNull<[u8]>,
    /// Makes the result from the lent buffer, once the operation has ended.
    pub(super) finish: unsafe fn(NonNull<[u8]>, Status) -> T,
}

impl<T, A: Access> Request<'_, T, A> {
    /// Waits for the operation to end.
    #[track_caller]
    #[inline]
    pub fn wait(self) -> Result<T> {
        let this = std::mem::ManuallyDrop::new(self);
        let status = wait(
            this.comm,
            this.table,
            this.id,
            rmpi_engine::Call {
                name: "wait",
                site: Some(panic::Location::caller()),
            },
        )?;
        // SAFETY: the operation has ended, and this request, the only one for the buffer, is used up.
        Ok(unsafe { (this.finish)(this.buffer, status) })
    }

    /// Moves operations along, and says whether [`wait`](Self::wait) would return at once, with a result or an error.
    #[track_caller]
    pub fn is_done(&self) -> bool {
        let handle = self.table.borrow().handle(self.id);
        self.comm.is_done(handle)
    }
}

impl<'scope, T: Pod, A: Access> Request<'scope, (&'scope mut [T], Status), A> {
    /// Withdraws the receive, and gives its buffer back. If a message has matched it already, this waits for that
    /// instead, and gives its status too.
    #[track_caller]
    pub fn cancel(self) -> Result<(&'scope mut [T], Option<Status>)> {
        let handle = self.table.borrow().handle(self.id);
        self.comm
            .call("cancel", |engine, _| engine.cancel(handle))?;
        let (buffer, status) = self.wait()?;
        Ok((buffer, status.unless_cancelled()))
    }
}

impl<T, A: Access> Drop for Request<'_, T, A> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.id != FINISHED {
            self.table.borrow_mut().orphans.push(self.id);
        }
    }
}

impl<T, A: Access> fmt::Debug for Request<'_, T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl<T, A: Access> Pending for Request<'_, T, A> {}

impl<T, A: Access> HasHandle for Request<'_, T, A> {
    fn handle(&self) -> (Handle, &Communicator) {
        (self.table.borrow().handle(self.id), &self.comm.inner)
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
