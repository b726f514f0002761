//! The Wait and Test families, and the other ways to end a request.

use std::ffi::c_int;

use rmpi_engine::Request;

use crate::constants::{REQUEST_NULL, UNDEFINED};
use crate::entry::functions;
use crate::failure::{self, Class, Failure, Outcome};
use crate::pointer::Pointer;
use crate::request::{FINISHED_SEND, Role};
use crate::request_array::{Found, Mode, RequestArray};
use crate::state::Mpi;
use crate::status::Status;

#[inline(always)]
fn wait(mpi: Mpi, request: Pointer<usize>, status: Pointer<Status>) -> Outcome {
    let handle = request.get()?;
    if handle == REQUEST_NULL || handle == FINISHED_SEND {
        request.set(REQUEST_NULL)?;
        return Status::EMPTY.store(status);
    }
    // If the engine cannot be entered, the request must stay in the table and keep its buffers.
    drop(mpi.engine()?);
    let pending = mpi.take_request(handle)?;
    request.set(REQUEST_NULL)?;
    let result = match pending.request {
        Request::Done => Ok(Default::default()),
        active => mpi.call(
            #[inline(always)]
            |engine| Ok(engine.wait(active)),
        )?,
    };
    pending.complete(result, status)
}

/// Waits for `count` requests. The one at `request_at(slot)` gets the status in that slot.
#[inline(always)]
fn wait_each(
    mpi: Mpi,
    count: usize,
    request_at: impl Fn(usize) -> Outcome<Pointer<usize>>,
    statuses: Pointer<Status>,
) -> Outcome {
    // The standard has the error fields written only if some request fails, and then all of them.
    let mut first_failure: Option<Failure> = None;
    for slot in 0..count {
        match wait(mpi, request_at(slot)?, statuses.at(slot)) {
            Ok(()) if first_failure.is_none() => {}
            Ok(()) => Status::store_error(0, statuses.at(slot))?,
            // A failure that has no request's handler is one of this call, such as a bad handle.
            Err(failure) if failure.0.handler.is_none() => return Err(failure),
            Err(failure) => {
                Status::store_error(failure.0.class as c_int, statuses.at(slot))?;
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
    failure.0.class = Class::InStatus;
    Err(failure)
}

#[inline(always)]
fn wait_all(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    statuses: Pointer<Status>,
) -> Outcome {
    wait_each(
        mpi,
        failure::count(count)?,
        |slot| Ok(requests.at(slot)),
        statuses,
    )
}

/// Ends the request that `MPI_Waitany` or `MPI_Testany` has found, if it has.
fn end_found(
    mpi: Mpi,
    found: Found,
    requests: Pointer<usize>,
    index: Pointer<c_int>,
    status: Pointer<Status>,
) -> Outcome {
    match found {
        Found::Done { index: done } => {
            index.set(done as c_int)?;
            wait(mpi, requests.at(done), status)
        }
        Found::Unfinished(_) => index.set(UNDEFINED),
        Found::OnlyNull => {
            index.set(UNDEFINED)?;
            Status::EMPTY.store(status)
        }
    }
}

fn end_some(
    mpi: Mpi,
    mode: Mode,
    count: c_int,
    requests: Pointer<usize>,
    done_count: Pointer<c_int>,
    indices: Pointer<c_int>,
    statuses: Pointer<Status>,
) -> Outcome {
    let array = RequestArray::new(mpi, count, requests)?;
    let done = match array.find_done(mode)? {
        Found::Done { .. } => array.list_done(indices)?,
        Found::Unfinished(_) => 0,
        Found::OnlyNull => return done_count.set(UNDEFINED),
    };
    done_count.set(done as c_int)?;
    let request_at = |slot| Ok(requests.at(indices.at(slot).get()? as usize));
    wait_each(mpi, done, request_at, statuses)
}

/// Ends the freed requests that have finished.
fn sweep_freed(mpi: Mpi) -> Outcome {
    mpi.call(|engine| {
        engine.poll_until(|_| false)?;
        mpi.freed.borrow_mut().sweep(|request| {
            let is_done = engine.check_alive().is_ok() && engine.is_done(request);
            if is_done {
                // The program has given up its only way to hear of an error.
                let _ = engine.wait(request);
            }
            is_done
        });
        Ok(())
    })
}

functions!(
    fn MPI_Wait(mpi: Mpi, request: Pointer<usize>, status: Pointer<Status>) -> Outcome {
        wait(mpi, request, status)
    }

    fn MPI_Waitall(
        mpi: Mpi,
        count: c_int,
        requests: Pointer<usize>,
        statuses: Pointer<Status>,
    ) -> Outcome {
        wait_all(mpi, count, requests, statuses)
    }

    fn MPI_Waitany(
        mpi: Mpi,
        count: c_int,
        requests: Pointer<usize>,
        index: Pointer<c_int>,
        status: Pointer<Status>,
    ) -> Outcome {
        let found = RequestArray::new(mpi, count, requests)?.find_done(Mode::Wait)?;
        end_found(mpi, found, requests, index, status)
    }

    fn MPI_Waitsome(
        mpi: Mpi,
        count: c_int,
        requests: Pointer<usize>,
        done: Pointer<c_int>,
        indices: Pointer<c_int>,
        statuses: Pointer<Status>,
    ) -> Outcome {
        end_some(mpi, Mode::Wait, count, requests, done, indices, statuses)
    }

    fn MPI_Test(
        mpi: Mpi,
        request: Pointer<usize>,
        flag: Pointer<c_int>,
        status: Pointer<Status>,
    ) -> Outcome {
        let active = match request.get()? {
            REQUEST_NULL => Request::Done,
            handle => mpi.request(handle)?,
        };
        let is_done = mpi.call(|engine| engine.poll_until(|engine| engine.is_done(active)))?;
        flag.set(is_done.into())?;
        if is_done {
            wait(mpi, request, status)?;
        }
        Ok(())
    }

    fn MPI_Testall(
        mpi: Mpi,
        count: c_int,
        requests: Pointer<usize>,
        flag: Pointer<c_int>,
        statuses: Pointer<Status>,
    ) -> Outcome {
        let are_done = RequestArray::new(mpi, count, requests)?.test_all()?;
        flag.set(are_done.into())?;
        if are_done {
            wait_all(mpi, count, requests, statuses)?;
        }
        Ok(())
    }

    fn MPI_Testany(
        mpi: Mpi,
        count: c_int,
        requests: Pointer<usize>,
        index: Pointer<c_int>,
        flag: Pointer<c_int>,
        status: Pointer<Status>,
    ) -> Outcome {
        let found = RequestArray::new(mpi, count, requests)?.find_done(Mode::Test)?;
        let is_done = !matches!(found, Found::Unfinished(_));
        flag.set(is_done.into())?;
        end_found(mpi, found, requests, index, status)
    }

    fn MPI_Testsome(
        mpi: Mpi,
        count: c_int,
        requests: Pointer<usize>,
        done: Pointer<c_int>,
        indices: Pointer<c_int>,
        statuses: Pointer<Status>,
    ) -> Outcome {
        end_some(mpi, Mode::Test, count, requests, done, indices, statuses)
    }

    // Only a receive with no message yet is cancelled. The standard lets any other attempt fail.
    fn MPI_Cancel(mpi: Mpi, request: Pointer<usize>) -> Outcome {
        let handle = request.get()?;
        let active = mpi.request(handle)?;
        if mpi.call(|engine| Ok(engine.cancel(active)))? {
            mpi.requests.with(handle, |pending| {
                pending.request = Request::Done;
                pending.role = Role::Cancelled;
            });
        }
        Ok(())
    }

    fn MPI_Request_free(mpi: Mpi, request: Pointer<usize>) -> Outcome {
        let handle = request.get()?;
        if handle == FINISHED_SEND {
            return request.set(REQUEST_NULL);
        }
        if mpi
            .requests
            .with(handle, |pending| pending.must_be_completed())
            == Some(true)
        {
            return Err(Class::Request.because(
                "this request must be waited for, since that is when its data is unpacked",
            ));
        }
        mpi.freed.borrow_mut().push(mpi.take_request(handle)?);
        request.set(REQUEST_NULL)?;
        if mpi.freed.borrow().is_sweep_due() {
            sweep_freed(mpi)?;
        }
        Ok(())
    }

    fn MPI_Test_cancelled(_mpi: Mpi, status: Pointer<Status>, flag: Pointer<c_int>) -> Outcome {
        flag.set(status.get()?.is_cancelled().into())
    }
);
