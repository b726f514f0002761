//! Sends, receives and probes.

use std::ffi::c_int;

use rmpi_engine::{Destination, Element, Message, Request, Selector, SendBuffer, SendMode};

use crate::buffer::{Address, Buffer, Elements};
use crate::communicator::Comm;
use crate::constants::{ANY_SOURCE, ANY_TAG, PROC_NULL, UNDEFINED};
use crate::entry::functions;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{self, FINISHED_SEND, Kept, Pending, Role};
use crate::scratch::Scratch;
use crate::state::Mpi;
use crate::status::Status;

/// C messages are matched by length alone.
const UNTYPED: Element = Element::OPAQUE;

#[inline(always)]
fn checked_tag(tag: c_int) -> Outcome<u32> {
    u32::try_from(tag).map_err(|_| Class::Tag.because(format_args!("the tag is {tag}")))
}

/// What is to be sent, unless it is for `MPI_PROC_NULL`.
#[inline(always)]
fn message(comm: &Comm, data: SendBuffer, to: c_int, tag: c_int) -> Outcome<Option<Message>> {
    let tag = checked_tag(tag)?;
    if to == PROC_NULL {
        return Ok(None);
    }
    Ok(Some(Message {
        to: comm.checked_rank(to)?,
        tag,
        element: UNTYPED,
        data,
    }))
}

/// What a receive matches, unless it is from `MPI_PROC_NULL`.
#[inline(always)]
fn selector(comm: &Comm, from: c_int, tag: c_int) -> Outcome<Option<Selector>> {
    let tag = match tag {
        ANY_TAG => None,
        tag => Some(checked_tag(tag)?),
    };
    let source = match from {
        PROC_NULL => return Ok(None),
        ANY_SOURCE => None,
        rank => Some(comm.checked_rank(rank)?),
    };
    Ok(Some(Selector { source, tag }))
}

#[inline(always)]
fn destination(buffer: &Buffer) -> Destination {
    Destination::new(buffer.data, UNTYPED, 1)
}

#[inline(always)]
fn send(mpi: Mpi, data: Elements, to: c_int, tag: c_int, comm: usize, mode: SendMode) -> Outcome {
    mpi.with_buffer(
        data,
        #[inline(always)]
        |buffer| {
            let comm = mpi.comm(comm)?;
            let Some(message) = message(&comm, buffer.data.readable(), to, tag)? else {
                return Ok(());
            };
            mpi.call(
                #[inline(always)]
                |engine| engine.send(&comm.inner, message, mode),
            )
        },
    )
}

#[inline(always)]
fn isend(
    mpi: Mpi,
    data: Elements,
    to: c_int,
    tag: c_int,
    comm: usize,
    mode: SendMode,
    request: Pointer<usize>,
) -> Outcome {
    mpi.with_buffer(
        data,
        #[inline(always)]
        |buffer| {
            let comm = mpi.comm(comm)?;
            let message = message(&comm, buffer.data.readable(), to, tag)?;
            request.set(FINISHED_SEND)?;
            let started = mpi.call(
                #[inline(always)]
                |engine| match message {
                    Some(message) => engine.isend(&comm.inner, message, mode),
                    None => Ok(Request::Done),
                },
            )?;
            if started == Request::Done {
                return Ok(());
            }
            let pending = Pending::new(started, Role::Send, &comm, Kept::buffer(buffer));
            request.set(mpi.requests.add(pending))
        },
    )
}

/// Sends `message` while receiving into `buffer`. Either peer may be `MPI_PROC_NULL`.
#[inline(always)]
fn exchange(
    mpi: Mpi,
    comm: &Comm,
    message: Option<Message>,
    from: Option<Selector>,
    buffer: &Buffer,
    status: Pointer<Status>,
) -> Outcome {
    let comm = &comm.inner;
    let Some(from) = from else {
        mpi.call(|engine| match message {
            Some(message) => engine.send(comm, message, SendMode::Standard),
            None => Ok(()),
        })?;
        return Status::FROM_PROC_NULL.store(status);
    };
    let destination = destination(buffer);
    let result = mpi.call(|engine| {
        Ok(match message {
            Some(message) => engine.sendrecv(comm, message, from, destination),
            None => engine.recv(comm, from, destination),
        })
    })?;
    request::deliver(result, status)
}

functions!(
    #[errors_to(comm)]
    fn MPI_Send(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        to: c_int,
        tag: c_int,
        comm: usize,
    ) -> Outcome {
        let data = data.elements(count, datatype);
        send(mpi, data, to, tag, comm, SendMode::Standard)
    }

    #[errors_to(comm)]
    fn MPI_Rsend(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        to: c_int,
        tag: c_int,
        comm: usize,
    ) -> Outcome {
        let data = data.elements(count, datatype);
        send(mpi, data, to, tag, comm, SendMode::Standard)
    }

    #[errors_to(comm)]
    fn MPI_Ssend(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        to: c_int,
        tag: c_int,
        comm: usize,
    ) -> Outcome {
        let data = data.elements(count, datatype);
        send(mpi, data, to, tag, comm, SendMode::Synchronous)
    }

    #[errors_to(comm)]
    fn MPI_Isend(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        to: c_int,
        tag: c_int,
        comm: usize,
        request: Pointer<usize>,
    ) -> Outcome {
        let data = data.elements(count, datatype);
        isend(mpi, data, to, tag, comm, SendMode::Standard, request)
    }

    #[errors_to(comm)]
    fn MPI_Issend(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        to: c_int,
        tag: c_int,
        comm: usize,
        request: Pointer<usize>,
    ) -> Outcome {
        let data = data.elements(count, datatype);
        isend(mpi, data, to, tag, comm, SendMode::Synchronous, request)
    }

    #[errors_to(comm)]
    fn MPI_Recv(
        mpi: Mpi,
        buffer: Address,
        count: c_int,
        datatype: usize,
        from: c_int,
        tag: c_int,
        comm: usize,
        status: Pointer<Status>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        mpi.with_buffer(
            buffer.elements(count, datatype),
            #[inline(always)]
            |buffer| {
                let Some(from) = selector(&comm, from, tag)? else {
                    return Status::FROM_PROC_NULL.store(status);
                };
                let destination = destination(&buffer);
                let result = mpi.call(
                    #[inline(always)]
                    |engine| Ok(engine.recv(&comm.inner, from, destination)),
                )?;
                request::deliver(result, status)
            },
        )
    }

    #[errors_to(comm)]
    fn MPI_Irecv(
        mpi: Mpi,
        buffer: Address,
        count: c_int,
        datatype: usize,
        from: c_int,
        tag: c_int,
        comm: usize,
        request: Pointer<usize>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        mpi.with_buffer(
            buffer.elements(count, datatype),
            #[inline(always)]
            |buffer| {
                let from = selector(&comm, from, tag)?;
                mpi.issue(
                    request,
                    #[inline(always)]
                    || {
                        let Some(from) = from else {
                            let role = Role::ReceiveFromProcNull;
                            return Ok(Pending::new(Request::Done, role, &comm, None));
                        };
                        let posted = mpi.call(
                            #[inline(always)]
                            |engine| engine.irecv(&comm.inner, from, destination(&buffer)),
                        )?;
                        Ok(Pending::new(
                            posted,
                            Role::Receive,
                            &comm,
                            Kept::buffer(buffer),
                        ))
                    },
                )
            },
        )
    }

    #[errors_to(comm)]
    fn MPI_Sendrecv(
        mpi: Mpi,
        data: Address,
        send_count: c_int,
        send_type: usize,
        to: c_int,
        send_tag: c_int,
        buffer: Address,
        count: c_int,
        datatype: usize,
        from: c_int,
        tag: c_int,
        comm: usize,
        status: Pointer<Status>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let sent = mpi.buffer(data.elements(send_count, send_type))?;
        let message = message(&comm, sent.data.readable(), to, send_tag)?;
        let from = selector(&comm, from, tag)?;
        let buffer = mpi.buffer(buffer.elements(count, datatype))?;
        exchange(mpi, &comm, message, from, &buffer, status)
    }

    #[errors_to(comm)]
    fn MPI_Sendrecv_replace(
        mpi: Mpi,
        buffer: Address,
        count: c_int,
        datatype: usize,
        to: c_int,
        send_tag: c_int,
        from: c_int,
        tag: c_int,
        comm: usize,
        status: Pointer<Status>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let buffer = mpi.buffer(buffer.elements(count, datatype))?;
        let sent = Scratch::copy_of(buffer.data.readable())?;
        let message = message(&comm, sent.bytes.span().into(), to, send_tag)?;
        let from = selector(&comm, from, tag)?;
        exchange(mpi, &comm, message, from, &buffer, status)
    }

    #[errors_to(comm)]
    fn MPI_Probe(
        mpi: Mpi,
        from: c_int,
        tag: c_int,
        comm: usize,
        status: Pointer<Status>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let Some(from) = selector(&comm, from, tag)? else {
            return Status::FROM_PROC_NULL.store(status);
        };
        let found = mpi.call(|engine| engine.probe(&comm.inner, from))?;
        Status::of(found).store(status)
    }

    #[errors_to(comm)]
    fn MPI_Iprobe(
        mpi: Mpi,
        from: c_int,
        tag: c_int,
        comm: usize,
        flag: Pointer<c_int>,
        status: Pointer<Status>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let found = match selector(&comm, from, tag)? {
            Some(from) => mpi
                .call(|engine| engine.try_probe(&comm.inner, from))?
                .map(Status::of),
            None => Some(Status::FROM_PROC_NULL),
        };
        flag.set(found.is_some().into())?;
        found.map_or(Ok(()), |found| found.store(status))
    }

    fn MPI_Get_count(
        mpi: Mpi,
        status: Pointer<Status>,
        datatype: usize,
        count: Pointer<c_int>,
    ) -> Outcome {
        let bytes = status.get()?.bytes();
        let size = mpi.datatype(datatype)?.size();
        if !bytes.is_multiple_of(size) {
            return count.set(UNDEFINED);
        }
        let elements = bytes.checked_div(size).unwrap_or(0);
        count.set(elements.try_into().unwrap_or(UNDEFINED))
    }
);
