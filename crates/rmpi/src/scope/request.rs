//! What a program holds of an operation that its scope owns.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::{fmt, panic};

use rmpi_engine::Request as Handle;

use super::{FINISHED, RequestTable, wait};
use crate::{Comm, Pod, Result, Status};

/// An operation under way. Waiting for it gives `T`, which lends its buffer back.
///
/// Dropping or forgetting a request leaves the operation to its scope.
pub struct Request<'scope, T> {
    pub(super) comm: &'scope Comm,
    pub(super) table: &'scope RefCell<RequestTable>,
    pub(super) id: usize,
    pub(super) buffer: NonNull<[u8]>,
    /// Makes the result from the lent buffer, once the operation has ended.
    pub(super) finish: unsafe fn(NonNull<[u8]>, Status) -> T,
}

impl<T> Request<'_, T> {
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
        self.comm
            .call("is_done", |engine, _| {
                engine.poll_until(|engine| engine.is_done(handle))
            })
            .unwrap_or(true)
    }
}

impl<'scope, T: Pod> Request<'scope, (&'scope mut [T], Status)> {
    /// Withdraws the receive, and gives its buffer back. If a message has matched it already, this waits for that
    /// instead, and gives its status too.
    #[track_caller]
    pub fn cancel(self) -> Result<(&'scope mut [T], Option<Status>)> {
        let handle = self.table.borrow().handle(self.id);
        let is_withdrawn = self
            .comm
            .call("cancel", |engine, _| Ok(engine.cancel(handle)))?;
        if is_withdrawn {
            self.table.borrow_mut().operations[self.id].handle = Ok(Handle::Done);
        }
        self.wait()
            .map(|(buffer, status)| (buffer, (!is_withdrawn).then_some(status)))
    }
}

impl<T> Drop for Request<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.id != FINISHED {
            self.table.borrow_mut().orphans.push(self.id);
        }
    }
}

impl<T> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

mod sealed {
    pub trait HasHandle {
        fn handle_in(&self, comm: &super::Comm) -> Option<super::Handle>;
    }
}

/// A [`Request`] of any kind, for [`Scope::wait_any`](super::Scope::wait_any).
pub trait Pending: sealed::HasHandle {}

impl<T> Pending for Request<'_, T> {}

impl<T> sealed::HasHandle for Request<'_, T> {
    fn handle_in(&self, comm: &Comm) -> Option<Handle> {
        Rc::ptr_eq(&self.comm.engine, &comm.engine).then(|| self.table.borrow().handle(self.id))
    }
}
