//! The Wait and Test families, and the other ways to end a request.

use std::ffi::c_int;

use rmpi_engine::Request;

use crate::call::Mpi;
pub use crate::completion::Mode::{Inspect, Test, Wait};
use crate::completion::{self, Mode, complete};
use crate::constants::{REQUEST_NULL, UNDEFINED};
use crate::count;
use crate::failure::{Class, Failure, Outcome};
use crate::pointer::Pointer;
use crate::request::{FINISHED_SEND, Kind};
use crate::request_array::{Found, RequestArray};
use crate::status::Status;

#[inline(always)]
pub fn wait(mpi: Mpi, request: Pointer<usize>, status: Pointer<Status>) -> Outcome {
    complete(mpi, request, status, Wait)
}

/// Completes `count` requests. The one at `request_at(slot)` gets the status in that slot.
#[inline(always)]
fn complete_each(
    mpi: Mpi,
    count: usize,
    request_at: impl Fn(usize) -> Outcome<Pointer<usize>>,
    statuses: Pointer<Status>,
    mode: Mode,
) -> Outcome {
    // The standard has the error fields written only if some request fails, and then all of them.
    let mut first_failure: Option<Failure> = None;
    for slot in 0..count {
        match complete(mpi, request_at(slot)?, statuses.at(slot), mode) {
            Ok(()) if first_failure.is_none() => {}
            Ok(()) => Status::store_error(0, statuses.at(slot))?,
            // A failure that has no request's recipient is one of this call, such as a bad handle.
            Err(failure) if failure.0.recipient.is_none() => return Err(failure),
            Err(failure) => {
                Status::store_error(failure.0.code, statuses.at(slot))?;
                if first_failure.is_none() {
                    (0..slot)
                        .try_for_each(|earlier| Status::store_error(0, statuses.at(earlier)))?;
                    first_failure = Some(failure);
                }
            }
        }
    }
    let Some(mut failure) = first_failure else {
        return Ok(());
    };
    failure.0.code = Class::InStatus as c_int;
    Err(failure)
}

#[inline(always)]
pub fn waitall(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    statuses: Pointer<Status>,
) -> Outcome {
    let request_at = |slot| Ok(requests.at(slot));
    complete_each(mpi, count::checked(count)?, request_at, statuses, Wait)
}

pub fn all(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    flag: Pointer<c_int>,
    statuses: Pointer<Status>,
    mode: Mode,
) -> Outcome {
    let are_done = RequestArray::new(mpi, count, requests)?.test_all()?;
    flag.set(are_done.into())?;
    let done = if are_done { count as usize } else { 0 };
    complete_each(mpi, done, |slot| Ok(requests.at(slot)), statuses, mode)
}

pub fn waitany(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    index: Pointer<c_int>,
    status: Pointer<Status>,
) -> Outcome {
    Pointer::lend(&mut 0, |flag| {
        any(mpi, count, requests, index, flag, status, Wait)
    })
}

pub fn any(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    index: Pointer<c_int>,
    flag: Pointer<c_int>,
    status: Pointer<Status>,
    mode: Mode,
) -> Outcome {
    let found = RequestArray::new(mpi, count, requests)?.find_done(mode)?;
    flag.set((!matches!(found, Found::Unfinished(_))).into())?;
    match found {
        Found::Done { index: done } => {
            index.set(done as c_int)?;
            complete(mpi, requests.at(done), status, mode)
        }
        Found::Unfinished(_) => index.set(UNDEFINED),
        Found::OnlyNull => {
            index.set(UNDEFINED)?;
            Status::store_empty(status)
        }
    }
}

pub fn some(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    done_count: Pointer<c_int>,
    indices: Pointer<c_int>,
    statuses: Pointer<Status>,
    mode: Mode,
) -> Outcome {
    let array = RequestArray::new(mpi, count, requests)?;
    let done = match array.find_done(mode)? {
        Found::Done { .. } => array.list_done(indices)?,
        Found::Unfinished(_) => 0,
        Found::OnlyNull => return done_count.set(UNDEFINED),
    };
    done_count.set(done as c_int)?;
    let request_at = |slot| Ok(requests.at(indices.at(slot).get()? as usize));
    complete_each(mpi, done, request_at, statuses, mode)
}

#[inline(always)]
fn test_one(
    mpi: Mpi,
    request: Pointer<usize>,
    flag: Pointer<c_int>,
    status: Pointer<Status>,
    mode: Mode,
) -> Outcome {
    let handle = request.get()?;
    let mut state = Ok(None);
    let is_done = mpi.call(|engine| {
        let is_done = engine.poll_until(|engine| {
            let _lock = mpi.lock();
            state = completion::unfinished(mpi, engine, handle);
            !matches!(state, Ok(Some(request)) if request != Request::Done)
        })?;
        if let (false, Ok(Some(request))) = (is_done, &state) {
            engine.tested_in_vain(*request)?;
        }
        Ok(is_done)
    })?;
    state?;
    flag.set(is_done.into())?;
    if is_done {
        complete(mpi, request, status, mode)?;
    }
    Ok(())
}

#[inline(always)]
pub fn test(
    mpi: Mpi,
    request: Pointer<usize>,
    flag: Pointer<c_int>,
    status: Pointer<Status>,
) -> Outcome {
    test_one(mpi, request, flag, status, Test)
}

pub fn request_get_status(
    mpi: Mpi,
    mut handle: usize,
    flag: Pointer<c_int>,
    status: Pointer<Status>,
) -> Outcome {
    Pointer::lend(&mut handle, |request| {
        test_one(mpi, request, flag, status, Inspect)
    })
}

/// A send or a receive is cancelled unless it has matched, or has gone eagerly. The standard lets any other attempt fail.
pub fn cancel(mpi: Mpi, request: Pointer<usize>) -> Outcome {
    let handle = request.get()?;
    if handle == FINISHED_SEND {
        return Ok(());
    }
    if let Kind::Generalized(generalized) = mpi.pending(handle, |pending| pending.kind())? {
        return generalized.cancel(mpi);
    }
    mpi.call(|engine| {
        let _lock = mpi.lock();
        // A thread that waits for it may have completed it meanwhile.
        let request = mpi.requests.with(handle, |pending| pending.request);
        request.map_or(Ok(()), |request| engine.cancel(request))
    })
}

pub fn request_free(mpi: Mpi, request: Pointer<usize>) -> Outcome {
    let handle = request.get()?;
    if handle == FINISHED_SEND {
        return request.set(REQUEST_NULL);
    }
    let (kind, has_work_left) = mpi.pending(handle, |pending| {
        let extra = pending.extra.as_ref();
        (pending.kind(), extra.is_some_and(|it| it.finish.is_some()))
    })?;
    if has_work_left {
        return Err(Class::Request
            .because("this request must be waited for, since that is when it gives its result"));
    }
    request.set(REQUEST_NULL)?;
    match kind {
        Kind::Generalized(generalized) => generalized.abandon(mpi, handle),
        _ => let_go(mpi, handle),
    }
}

/// Lets a request go on without its handle.
pub fn let_go(mpi: Mpi, handle: usize) -> Outcome {
    mpi.freed.borrow_mut().push(mpi.take_request(handle)?);
    if !mpi.freed.borrow().is_sweep_due() {
        return Ok(());
    }
    mpi.call(|engine| {
        engine.poll_until(|_| false)?;
        let _lock = mpi.lock();
        mpi.freed.borrow_mut().sweep(engine);
        Ok(())
    })
}
