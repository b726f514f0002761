//! Requests and statuses: the Wait and Test families.

use std::ffi::c_int;
use std::mem::offset_of;
use std::rc::Rc;

use rmpi_engine::{Combine, Request};

use crate::buffer::Buffer;
use crate::communicator::Comm;
use crate::failure::{self, Class, Failure, Outcome};
use crate::point::{ANY_SOURCE, ANY_TAG};
use crate::pointer::Pointer;
use crate::state::{Mpi, Table};
use crate::{PROC_NULL, UNDEFINED};

const REQUEST_NULL: usize = 0x180;
/// The one handle of every send that finished as it was posted.
pub const FINISHED_SEND: usize = 0xff8;

/// `MPI_Status`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    from: [c_int; 2],
    error: c_int,
    /// The length's low and high half, and whether the request was cancelled.
    private: [u32; 5],
}

impl Status {
    const EMPTY: Self = Self {
        from: [ANY_SOURCE, ANY_TAG],
        error: 0,
        private: [0; 5],
    };
    pub const FROM_NOWHERE: Self = Self {
        from: [PROC_NULL, ANY_TAG],
        ..Self::EMPTY
    };

    #[inline(always)]
    pub fn of(status: rmpi_engine::Status) -> Self {
        Self {
            from: [status.source as c_int, status.tag as c_int],
            error: 0,
            private: [status.bytes as u32, (status.bytes >> 32) as u32, 0, 0, 0],
        }
    }

    pub fn bytes(&self) -> usize {
        self.private[0] as usize | (self.private[1] as usize) << 32
    }

    /// Stores all but the error field, which only the calls on several requests may change.
    #[inline(always)]
    pub fn store(self, status: Pointer<Self>) -> Outcome {
        if status.is_null() {
            Ok(())
        } else {
            status
                .field(0)
                .set(self.from)
                .and(status.field(offset_of!(Self, private)).set(self.private))
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
pub enum Role {
    Send,
    Receive,
    FromNowhere,
    Cancelled,
    /// One that writes all of its buffer.
    Collective,
}

pub struct Pending {
    request: Request,
    role: Role,
    /// The error handler that its communicator had.
    handler: usize,
    /// What the engine uses until the request ends: the main buffer if it is a copy, and perhaps more.
    kept: Option<Box<Kept>>,
}

struct Kept {
    buffer: Buffer,
    _input: Buffer,
    _combine: Option<Rc<Combine<'static>>>,
}

impl Pending {
    #[inline(always)]
    pub fn new(request: Request, role: Role, comm: &Comm, buffer: Buffer) -> Self {
        Self {
            request,
            role,
            handler: comm.handler(),
            kept: buffer.is_copy().then(|| {
                Box::new(Kept {
                    buffer,
                    _input: Buffer::NONE,
                    _combine: None,
                })
            }),
        }
    }

    pub fn reduction(
        request: Request,
        comm: &Comm,
        input: Buffer,
        out: Buffer,
        combine: Option<Rc<Combine<'static>>>,
    ) -> Self {
        Self {
            request,
            role: Role::Collective,
            handler: comm.handler(),
            kept: Some(Box::new(Kept {
                buffer: out,
                _input: input,
                _combine: combine,
            })),
        }
    }

    /// Waits, and hands over the data and the status.
    #[inline(always)]
    fn finish(self, mpi: Mpi, status: Pointer<Status>) -> Outcome {
        let result = if self.request == Request::Done {
            Ok(Default::default())
        } else {
            mpi.call(
                #[inline(always)]
                |engine| Ok(engine.wait(self.request)),
            )?
        };
        let buffer = self.kept.as_ref().map(|kept| &kept.buffer);
        let outcome = match self.role {
            Role::Receive => deliver(result, buffer, status),
            Role::FromNowhere => Status::FROM_NOWHERE.store(status),
            Role::Cancelled => Status {
                private: [0, 0, 1, 0, 0],
                ..Status::EMPTY
            }
            .store(status),
            Role::Send | Role::Collective => {
                buffer
                    .filter(|_| self.role == Role::Collective)
                    .inspect(|buffer| buffer.unpack_all());
                result
                    .map_err(Failure::from)
                    .and_then(|_| Status::EMPTY.store(status))
            }
        };
        outcome.map_err(|Failure(details)| {
            Failure(Box::new(failure::Details {
                handler: Some(self.handler),
                ..*details
            }))
        })
    }
}

/// Hands over what a receive got. A truncated one has a status too.
#[inline(always)]
pub fn deliver(
    result: rmpi_engine::Result<rmpi_engine::Status>,
    buffer: Option<&Buffer>,
    status: Pointer<Status>,
) -> Outcome {
    if let Some(got) = result
        .as_ref()
        .map_or_else(rmpi_engine::Error::status, |got| Some(*got))
    {
        buffer.inspect(|buffer| buffer.unpack(got.bytes));
        Status::of(got).store(status)?;
    }
    Ok(result.map(drop)?)
}

/// Gives the program a handle for what `start` starts. Nothing is started if there is nowhere to put the handle.
#[inline(always)]
pub fn issue(
    mpi: Mpi,
    request: Pointer<usize>,
    start: impl FnOnce() -> Outcome<Pending>,
) -> Outcome {
    request.set(REQUEST_NULL)?;
    request.set(mpi.requests.add(start()?))
}

/// Lets go of the freed requests that have finished.
fn reap_detached(mpi: Mpi) {
    let Ok(engine) = mpi.engine.try_borrow() else {
        return;
    };
    let finished: Vec<Pending> = mpi
        .detached
        .borrow_mut()
        .extract_if(.., |it| {
            engine.check_alive().is_ok() && engine.is_done(it.request)
        })
        .collect();
    drop(engine);
    // The program has given up its only way to hear of an error.
    finished
        .into_iter()
        .for_each(|pending| drop(pending.finish(mpi, Pointer::NULL)));
}

fn bad(handle: usize) -> Failure {
    Class::Request.because(format_args!("{handle:#x} is no request"))
}

#[inline(always)]
fn with_pending<R>(mpi: Mpi, handle: usize, look: impl FnOnce(&mut Pending) -> R) -> Outcome<R> {
    if handle == FINISHED_SEND {
        return Ok(look(&mut Pending {
            request: Request::Done,
            role: Role::Send,
            handler: 0,
            kept: None,
        }));
    }
    mpi.requests
        .0
        .borrow_mut()
        .get_mut(Table::<Pending, 5>::index(handle))
        .map(look)
        .ok_or_else(|| bad(handle))
}

#[inline(always)]
fn wait(mpi: Mpi, request: Pointer<usize>, status: Pointer<Status>) -> Outcome {
    let handle = request.get()?;
    if handle == REQUEST_NULL || handle == FINISHED_SEND {
        return request.set(REQUEST_NULL).and(Status::EMPTY.store(status));
    }
    // If the engine cannot be entered, the request must keep its buffers.
    drop(mpi.engine()?);
    let pending = mpi.requests.remove(handle).ok_or_else(|| bad(handle))?;
    request.set(REQUEST_NULL)?;
    pending.finish(mpi, status)
}

/// Waits for the requests at `indices`, whose statuses go one after the other.
#[inline(always)]
fn wait_each(
    mpi: Mpi,
    requests: Pointer<usize>,
    indices: impl Iterator<Item = usize>,
    statuses: Pointer<Status>,
) -> Outcome {
    let mut first_failure = None;
    let set_error = |slot: usize, code: c_int| {
        drop(statuses.at(slot).field(offset_of!(Status, error)).set(code))
    };
    for (slot, index) in indices.enumerate() {
        match wait(mpi, requests.at(index), statuses.at(slot)) {
            Ok(()) if first_failure.is_none() => {}
            Ok(()) => set_error(slot, 0),
            Err(failure) if failure.0.handler.is_none() => return Err(failure),
            Err(failure) => {
                (0..slot)
                    .filter(|_| first_failure.is_none())
                    .for_each(|earlier| set_error(earlier, 0));
                set_error(slot, failure.0.class as c_int);
                first_failure.get_or_insert(failure);
            }
        }
    }
    first_failure.map_or(Ok(()), |Failure(details)| {
        Err(Failure(Box::new(failure::Details {
            class: Class::InStatus,
            ..*details
        })))
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    WaitAny,
    TestAny,
    TestAll,
}

/// The indices of the requests that are done, and how many are not null.
fn survey(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    until: Until,
) -> Outcome<(Vec<usize>, usize)> {
    let listed = requests
        .get_all(failure::count(count)?)?
        .into_iter()
        .enumerate()
        .filter(|(_, handle)| *handle != REQUEST_NULL);
    let active = listed.map(|(index, handle)| with_pending(mpi, handle, |it| (index, it.request)));
    let (indices, active): (Vec<usize>, Vec<Request>) = active.collect::<Outcome<_>>()?;
    mpi.call(|engine| {
        match until {
            _ if active.is_empty() => {}
            Until::WaitAny => drop(engine.wait_any(&active)?),
            Until::TestAny => {
                _ = engine.poll_until(|engine| active.iter().any(|&it| engine.is_done(it)))?
            }
            Until::TestAll => {
                _ = engine.poll_until(|engine| active.iter().all(|&it| engine.is_done(it)))?
            }
        }
        Ok((
            indices
                .into_iter()
                .zip(&active)
                .filter(|(_, it)| engine.is_done(**it))
                .map(|(index, _)| index)
                .collect(),
            active.len(),
        ))
    })
}

/// Ends one request if it can. `flag` is set if it did, or if all are null.
fn any(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    until: Until,
    index: Pointer<c_int>,
    flag: Option<Pointer<c_int>>,
    status: Pointer<Status>,
) -> Outcome {
    let (done, active) = survey(mpi, count, requests, until)?;
    index.set(done.first().map_or(UNDEFINED, |&index| index as c_int))?;
    flag.map_or(Ok(()), |flag| {
        flag.set((active == 0 || !done.is_empty()).into())
    })?;
    done.first().map_or_else(
        || {
            if active == 0 {
                Status::EMPTY.store(status)
            } else {
                Ok(())
            }
        },
        |&index| wait(mpi, requests.at(index), status),
    )
}

fn some(
    mpi: Mpi,
    count: c_int,
    requests: Pointer<usize>,
    until: Until,
    done_count: Pointer<c_int>,
    indices: Pointer<c_int>,
    statuses: Pointer<Status>,
) -> Outcome {
    let (done, active) = survey(mpi, count, requests, until)?;
    done_count.set(if active == 0 {
        UNDEFINED
    } else {
        done.len() as c_int
    })?;
    indices.set_all(done.iter().map(|&index| index as c_int))?;
    wait_each(mpi, requests, done.into_iter(), statuses)
}

functions! { mpi;
    fn MPI_Wait(request: Pointer<usize>, status: Pointer<Status>) {
        wait(mpi, request, status)
    }

    fn MPI_Waitall(count: c_int, requests: Pointer<usize>, statuses: Pointer<Status>) {
        wait_each(mpi, requests, 0..failure::count(count)?, statuses)
    }

    fn MPI_Waitany(count: c_int, requests: Pointer<usize>, index: Pointer<c_int>, status: Pointer<Status>) {
        any(mpi, count, requests, Until::WaitAny, index, None, status)
    }

    fn MPI_Waitsome(count: c_int, requests: Pointer<usize>, done: Pointer<c_int>, indices: Pointer<c_int>, statuses: Pointer<Status>) {
        some(mpi, count, requests, Until::WaitAny, done, indices, statuses)
    }

    fn MPI_Test(request: Pointer<usize>, flag: Pointer<c_int>, status: Pointer<Status>) {
        let handle = request.get()?;
        let active = if handle == REQUEST_NULL { Request::Done } else { with_pending(mpi, handle, |it| it.request)? };
        let is_done = mpi.call(|engine| engine.poll_until(|engine| engine.is_done(active)))?;
        flag.set(is_done.into())?;
        if is_done { wait(mpi, request, status) } else { Ok(()) }
    }

    fn MPI_Testall(count: c_int, requests: Pointer<usize>, flag: Pointer<c_int>, statuses: Pointer<Status>) {
        let (done, active) = survey(mpi, count, requests, Until::TestAll)?;
        flag.set((done.len() == active).into())?;
        if done.len() == active { wait_each(mpi, requests, 0..count as usize, statuses) } else { Ok(()) }
    }

    fn MPI_Testany(count: c_int, requests: Pointer<usize>, index: Pointer<c_int>, flag: Pointer<c_int>, status: Pointer<Status>) {
        any(mpi, count, requests, Until::TestAny, index, Some(flag), status)
    }

    fn MPI_Testsome(count: c_int, requests: Pointer<usize>, done: Pointer<c_int>, indices: Pointer<c_int>, statuses: Pointer<Status>) {
        some(mpi, count, requests, Until::TestAny, done, indices, statuses)
    }

    // Only a receive with no message yet is cancelled. The standard lets any other attempt fail.
    fn MPI_Cancel(request: Pointer<usize>) {
        let active = with_pending(mpi, request.get()?, |it| it.request)?;
        if mpi.call(|engine| Ok(engine.cancel(active)))? {
            with_pending(mpi, request.get()?, |it| (it.request, it.role) = (Request::Done, Role::Cancelled))?;
        }
        Ok(())
    }

    fn MPI_Request_free(request: Pointer<usize>) {
        let handle = request.get()?;
        if with_pending(mpi, handle, |it| it.kept.is_some() && matches!(it.role, Role::Receive | Role::Collective))? {
            return Err(Class::Request.because("this request must be waited for, since that is when its data is unpacked"));
        }
        mpi.detached.borrow_mut().extend(mpi.requests.remove(handle));
        // Only now and then, so that freeing many costs little for each.
        if mpi.detached.borrow().len().is_power_of_two() {
            mpi.call(|engine| engine.poll_until(|_| false))?;
            reap_detached(mpi);
        }
        request.set(REQUEST_NULL)
    }
}

functions! { _mpi;
    fn MPI_Test_cancelled(status: Pointer<Status>, flag: Pointer<c_int>) {
        flag.set(status.get()?.private[2] as c_int)
    }
}
