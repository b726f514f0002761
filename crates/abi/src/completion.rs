//! How a request is completed.
//!
//! Another thread may cancel a request at any time. So the engine's request and the table's note of it end together,
//! while the thread has both the engine and the state.

use rmpi_engine::{Engine, Request};

use crate::call::Mpi;
use crate::constants::REQUEST_NULL;
use crate::failure::{Failure, Outcome};
use crate::pointer::Pointer;
use crate::request::{FINISHED_SEND, Kind, Pending, Role};
use crate::status::Status;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Wait,
    Test,
    /// A test that leaves a finished request to be completed again.
    Inspect,
}

/// What the request of `handle` waits for, which is [`Request::Done`] if it has finished. A null
/// or inactive request gives nothing.
#[inline(always)]
pub fn unfinished(mpi: Mpi, engine: &Engine, handle: usize) -> Outcome<Option<Request>> {
    match handle {
        REQUEST_NULL => Ok(None),
        FINISHED_SEND => Ok(Some(Request::Done)),
        _ => mpi.pending(handle, |pending| {
            (pending.role != Role::Inactive).then(|| pending.unfinished(engine))
        }),
    }
}

/// Waits for a request, stores its status and, unless it is only inspected, lets go of it.
#[inline(always)]
pub fn complete(mpi: Mpi, request: Pointer<usize>, status: Pointer<Status>, mode: Mode) -> Outcome {
    let handle = request.get()?;
    if handle == REQUEST_NULL {
        return Status::store_empty(status);
    }
    if handle == FINISHED_SEND {
        if mode != Mode::Inspect {
            request.set(REQUEST_NULL)?;
        }
        return Status::EMPTY.store(status);
    }
    let plain = mpi.pending(handle, |pending| {
        pending.extra.is_none().then_some(pending.request)
    })?;
    let Some(active) = plain.filter(|_| mode != Mode::Inspect) else {
        return complete_slowly(mpi, request, status, mode);
    };
    // Only two words leave the engine, which then stay in registers. The communicator must be dropped outside.
    let (outcome, _comm) = mpi.call(
        #[inline(always)]
        |engine| {
            let ended = engine.wait(active);
            let _lock = mpi.lock();
            Ok(match mpi.take_request(handle) {
                Ok(pending) => (pending.report(ended, status), Some(pending.comm)),
                Err(failure) => (Err(failure), None),
            })
        },
    )?;
    request.set(REQUEST_NULL)?;
    outcome
}

/// Completes a request that the program never sees.
pub fn run(mpi: Mpi, pending: Pending, status: Pointer<Status>) -> Outcome {
    Pointer::lend(&mut mpi.requests.add(pending), |request| {
        complete_slowly(mpi, request, status, Mode::Wait)
    })
}

#[inline(never)]
fn complete_slowly(
    mpi: Mpi,
    request: Pointer<usize>,
    status: Pointer<Status>,
    mode: Mode,
) -> Outcome {
    let handle = request.get()?;
    collect(mpi, handle)?;
    let (kind, finish, comm) = mpi.pending(handle, |pending| {
        let finish = pending.extra().finish.take();
        (pending.kind(), finish, pending.comm.clone())
    })?;
    let finished = finish.map_or(Ok(()), |finish| finish());
    if let (Mode::Inspect, Err(Failure(details))) = (mode, &finished) {
        // The call that completes the request must fail too.
        let again = Failure::new(details.code, &details.message);
        mpi.pending(handle, |pending| {
            pending.extra().finish = Some(Box::new(|| Err(again)));
        })?;
    }
    let reported = match &kind {
        Kind::Generalized(generalized) => generalized.query(mpi, status),
        _ => mpi.pending(handle, |pending| {
            let ended = pending.extra().ended.clone();
            pending.report(ended.expect("it has been collected"), status)
        })?,
    };
    let released = match kind {
        _ if mode == Mode::Inspect => Ok(()),
        Kind::Persistent(_) => mpi.pending(handle, |pending| {
            pending.role = Role::Inactive;
            pending.extra().ended = None;
        }),
        Kind::Ordinary => mpi.take_request(handle).and(request.set(REQUEST_NULL)),
        Kind::Generalized(generalized) => {
            mpi.take_request(handle)?;
            request.set(REQUEST_NULL)?;
            generalized.free(mpi)
        }
    };
    let outcome = finished.and(reported).and(released);
    outcome.map_err(|failure| failure.to(comm.recipient()))
}

/// Waits for the engine's requests, and notes how they have ended, unless that has been done.
fn collect(mpi: Mpi, handle: usize) -> Outcome {
    mpi.call(|engine| {
        // Another thread may inspect the same request, so this is read only with the engine in hand.
        let lock = mpi.lock();
        let unended = mpi.pending(handle, |pending| {
            let active = pending.request;
            let extra = pending.extra();
            extra
                .ended
                .is_none()
                .then(|| (active, extra.others.clone()))
        });
        drop(lock);
        let Ok(Some((active, others))) = unended else {
            return Ok(unended.map(drop));
        };
        let mut error = None;
        for other in others {
            error = error.or(engine.wait(other).err());
            engine.check_alive()?;
        }
        let ended = engine.wait(active);
        let _lock = mpi.lock();
        Ok(mpi.pending(handle, |pending| {
            pending.request = Request::Done;
            pending.extra().others.clear();
            pending.extra().ended = Some(error.map_or(ended, Err));
        }))
    })?
}
