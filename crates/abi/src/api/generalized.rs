//! Generalized requests, which the program completes itself.
//!
//! Each is a receive of an empty message from this rank, and completing it sends that. So it can
//! be waited for together with any other, and another thread can end the wait.

use std::cell::Cell;
use std::rc::Rc;

use rmpi_engine::{Element, Message, RawSpan, RawSpanMut, Selector, SendMode};

use crate::buffer::{Address, Buffer};
use crate::call::Mpi;
use crate::callback::{CancelRequest, FreeRequest, QueryRequest};
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{Generalized, Kind, Pending, Role};
use crate::status::Status;

impl Generalized {
    pub fn query(&self, mpi: Mpi, status: Pointer<Status>) -> Outcome {
        let Self { query, state, .. } = *self;
        let mut answer = Status::EMPTY;
        // SAFETY: the program gave it as the query function, which takes these arguments.
        let call = |answer| query.map_or(0, |query| unsafe { query(state, answer) });
        let code = mpi.call_back(|| Pointer::lend(&mut answer, call));
        answer.store(status)?;
        failure::of_callback(code, "a request's query function")
    }

    pub fn free(&self, mpi: Mpi) -> Outcome {
        let Self { free, state, .. } = *self;
        // SAFETY: the program gave it as the free function, which takes this argument.
        let code = mpi.call_back(|| free.map_or(0, |free| unsafe { free(state) }));
        failure::of_callback(code, "a request's free function")
    }

    pub fn cancel(&self, mpi: Mpi) -> Outcome {
        let Self { cancel, state, .. } = *self;
        let is_complete = self.is_complete.get().into();
        // SAFETY: the program gave it as the cancel function, which takes these arguments.
        let call = || cancel.map_or(0, |cancel| unsafe { cancel(state, is_complete) });
        failure::of_callback(mpi.call_back(call), "a request's cancel function")
    }

    /// Lets go of the request, or leaves that to [`grequest_complete`].
    pub fn abandon(&self, mpi: Mpi, handle: usize) -> Outcome {
        self.is_abandoned.set(true);
        if !self.is_complete.get() {
            return Ok(());
        }
        super::request::let_go(mpi, handle)?;
        self.free(mpi)
    }
}

/// Tells apart the messages of the requests that exist at one time. `MPI_COMM_SELF` has no
/// neighbours, so its twin carries nothing else.
fn tag(handle: usize) -> u32 {
    handle as u32
}

pub fn grequest_start(
    mpi: Mpi,
    query: Option<QueryRequest>,
    free: Option<FreeRequest>,
    cancel: Option<CancelRequest>,
    state: Address,
    request: Pointer<usize>,
) -> Outcome {
    let comm = mpi.comm_self.clone();
    let mut pending = Pending::new(rmpi_engine::Request::Done, Role::Receive, comm);
    pending.extra().kind = Kind::Generalized(Rc::new(Generalized {
        query,
        free,
        cancel,
        state,
        is_complete: Cell::new(false),
        is_abandoned: Cell::new(false),
    }));
    mpi.issue(request, || Ok(pending))?;
    let handle = request.get()?;
    let from = Selector {
        source: Some(0),
        tag: Some(tag(handle)),
    };
    let twin = mpi.comm_self.twin();
    let nothing = Buffer::of_bytes(RawSpanMut::EMPTY).destination();
    let posted = mpi.call(|engine| engine.irecv(twin, from, nothing))?;
    mpi.pending(handle, |pending| pending.request = posted)
}

pub fn grequest_complete(mpi: Mpi, handle: usize) -> Outcome {
    let generalized = match mpi.pending(handle, |pending| pending.kind())? {
        Kind::Generalized(it) if !it.is_complete.replace(true) => it,
        _ => return Err(Class::Request.because("this is no incomplete generalized request")),
    };
    let was_abandoned = generalized.is_abandoned.get();
    let message = Message {
        to: 0,
        tag: tag(handle),
        element: Element::OPAQUE,
        data: RawSpan::EMPTY.into(),
    };
    let twin = mpi.comm_self.twin();
    mpi.call(|engine| engine.send(twin, message, SendMode::Standard))?;
    if was_abandoned {
        generalized.abandon(mpi, handle)?;
    }
    Ok(())
}
