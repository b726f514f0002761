//! Sends, receives and probes.

use std::ffi::c_int;

use rmpi_engine::{Destination, Element, Engine, RawSpan, Request, Selector};

use crate::buffer::{Address, Buffer};
use crate::communicator::Comm;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{self, Pending, Role, Status};
use crate::state::Mpi;
use crate::{PROC_NULL, UNDEFINED};

pub const ANY_SOURCE: c_int = -1;
pub const ANY_TAG: c_int = -2;

#[inline(always)]
fn checked_tag(tag: c_int) -> Outcome<u32> {
    u32::try_from(tag).map_err(|_| Class::Tag.because(format_args!("the tag is {tag}")))
}

/// The rank and the tag of a send, unless it goes nowhere.
#[inline(always)]
fn recipient(comm: &Comm, to: c_int, tag: c_int) -> Outcome<Option<(usize, u32)>> {
    let tag = checked_tag(tag)?;
    (to != PROC_NULL)
        .then(|| Ok((comm.rank(to, Class::Rank)?, tag)))
        .transpose()
}

/// What a receive wants, unless it is from nowhere.
#[inline(always)]
fn selector(comm: &Comm, from: c_int, tag: c_int) -> Outcome<Option<Selector>> {
    let tag = (tag != ANY_TAG).then(|| checked_tag(tag)).transpose()?;
    (from != PROC_NULL)
        .then(|| {
            Ok(Selector {
                source: (from != ANY_SOURCE)
                    .then(|| comm.rank(from, Class::Rank))
                    .transpose()?,
                tag,
            })
        })
        .transpose()
}

#[inline(always)]
fn message(to: usize, tag: u32, data: RawSpan) -> rmpi_engine::Message {
    rmpi_engine::Message {
        to,
        tag,
        element: Element::OPAQUE,
        data: data.into(),
    }
}

#[inline(always)]
fn mode(is_sync: bool) -> rmpi_engine::SendMode {
    if is_sync {
        rmpi_engine::SendMode::Synchronous
    } else {
        rmpi_engine::SendMode::Standard
    }
}

/// C messages are matched by length alone.
#[inline(always)]
fn destination(buffer: &Buffer) -> Destination {
    Destination::new(buffer.bytes, Element::OPAQUE, 1)
}

#[inline(always)]
fn start_send(
    engine: &mut Engine,
    comm: &Comm,
    recipient: Option<(usize, u32)>,
    data: RawSpan,
    is_sync: bool,
) -> rmpi_engine::Result<Request> {
    let Some((to, tag)) = recipient else {
        return Ok(Request::Done);
    };
    engine.isend(&comm.inner, message(to, tag, data), mode(is_sync))
}

#[inline(always)]
fn send(mpi: Mpi, data: Buffer, to: c_int, tag: c_int, comm: usize, is_sync: bool) -> Outcome {
    let comm = mpi.comm(comm)?;
    let Some((to, tag)) = recipient(&comm, to, tag)? else {
        return Ok(());
    };
    let bytes = data.bytes.span();
    mpi.call(
        #[inline(always)]
        |engine| engine.send(&comm.inner, message(to, tag, bytes), mode(is_sync)),
    )
}

#[inline(always)]
fn isend(
    mpi: Mpi,
    data: Buffer,
    to: c_int,
    tag: c_int,
    comm: usize,
    is_sync: bool,
    request: Pointer<usize>,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    let (recipient, bytes) = (recipient(&comm, to, tag)?, data.bytes.span());
    request.set(request::FINISHED_SEND)?;
    match mpi.call(
        #[inline(always)]
        |engine| start_send(engine, &comm, recipient, bytes, is_sync),
    )? {
        Request::Done => Ok(()),
        started => request.set(
            mpi.requests
                .add(Pending::new(started, Role::Send, &comm, data)),
        ),
    }
}

/// Sends `data` to `recipient`, if there is one, while receiving.
fn exchange(
    mpi: Mpi,
    comm: &Comm,
    outgoing: Option<((usize, u32), RawSpan)>,
    from: Option<Selector>,
    buffer: &Buffer,
    status: Pointer<Status>,
) -> Outcome {
    let received = mpi.call(|engine| {
        Ok(match (outgoing, from) {
            (Some(((to, tag), data)), Some(from)) => Some(engine.sendrecv(
                &comm.inner,
                message(to, tag, data),
                from,
                destination(buffer),
            )),
            (None, Some(from)) => Some(engine.recv(&comm.inner, from, destination(buffer))),
            (Some(((to, tag), data)), None) => engine
                .send(&comm.inner, message(to, tag, data), mode(false))
                .map(|()| None)?,
            (None, None) => None,
        })
    })?;
    received.map_or_else(
        || Status::FROM_NOWHERE.store(status),
        |received| request::deliver(received, Some(buffer), status),
    )
}

functions! { mpi;
    fn MPI_Send(data: Address, count: c_int, datatype: usize, to: c_int, tag: c_int, comm: usize) on comm {
        send(mpi, Buffer::new(mpi, data, count, datatype)?, to, tag, comm, false)
    }

    fn MPI_Rsend(data: Address, count: c_int, datatype: usize, to: c_int, tag: c_int, comm: usize) on comm {
        send(mpi, Buffer::new(mpi, data, count, datatype)?, to, tag, comm, false)
    }

    fn MPI_Ssend(data: Address, count: c_int, datatype: usize, to: c_int, tag: c_int, comm: usize) on comm {
        send(mpi, Buffer::new(mpi, data, count, datatype)?, to, tag, comm, true)
    }

    fn MPI_Isend(data: Address, count: c_int, datatype: usize, to: c_int, tag: c_int, comm: usize, request: Pointer<usize>) on comm {
        isend(mpi, Buffer::new(mpi, data, count, datatype)?, to, tag, comm, false, request)
    }

    fn MPI_Issend(data: Address, count: c_int, datatype: usize, to: c_int, tag: c_int, comm: usize, request: Pointer<usize>) on comm {
        isend(mpi, Buffer::new(mpi, data, count, datatype)?, to, tag, comm, true, request)
    }

    fn MPI_Recv(buffer: Address, count: c_int, datatype: usize, from: c_int, tag: c_int, comm: usize, status: Pointer<Status>) on comm {
        let comm = mpi.comm(comm)?;
        let buffer = Buffer::new(mpi, buffer, count, datatype)?;
        let Some(from) = selector(&comm, from, tag)? else { return Status::FROM_NOWHERE.store(status) };
        let destination = destination(&buffer);
        request::deliver(mpi.call(#[inline(always)] |engine| Ok(engine.recv(&comm.inner, from, destination)))?, Some(&buffer), status)
    }

    fn MPI_Irecv(buffer: Address, count: c_int, datatype: usize, from: c_int, tag: c_int, comm: usize, request: Pointer<usize>) on comm {
        let (comm, buffer) = (mpi.comm(comm)?, Buffer::new(mpi, buffer, count, datatype)?);
        let from = selector(&comm, from, tag)?;
        request::issue(mpi, request, #[inline(always)] || match from {
            Some(from) => Ok(Pending::new(mpi.call(#[inline(always)] |engine| engine.irecv(&comm.inner, from, destination(&buffer)))?, Role::Receive, &comm, buffer)),
            None => Ok(Pending::new(Request::Done, Role::FromNowhere, &comm, Buffer::NONE)),
        })
    }

    fn MPI_Sendrecv(
        data: Address, send_count: c_int, send_type: usize, to: c_int, send_tag: c_int,
        buffer: Address, count: c_int, datatype: usize, from: c_int, tag: c_int, comm: usize, status: Pointer<Status>
    ) on comm {
        let (comm, data) = (mpi.comm(comm)?, Buffer::new(mpi, data, send_count, send_type)?);
        let outgoing = recipient(&comm, to, send_tag)?.zip(Some(data.bytes.span()));
        exchange(mpi, &comm, outgoing, selector(&comm, from, tag)?, &Buffer::new(mpi, buffer, count, datatype)?, status)
    }

    fn MPI_Sendrecv_replace(
        buffer: Address, count: c_int, datatype: usize, to: c_int, send_tag: c_int, from: c_int, tag: c_int, comm: usize,
        status: Pointer<Status>
    ) on comm {
        let (comm, buffer) = (mpi.comm(comm)?, Buffer::new(mpi, buffer, count, datatype)?);
        let (_memory, data) = buffer.snapshot()?;
        exchange(mpi, &comm, recipient(&comm, to, send_tag)?.zip(Some(data)), selector(&comm, from, tag)?, &buffer, status)
    }

    fn MPI_Probe(from: c_int, tag: c_int, comm: usize, status: Pointer<Status>) on comm {
        let comm = mpi.comm(comm)?;
        let Some(from) = selector(&comm, from, tag)? else { return Status::FROM_NOWHERE.store(status) };
        Status::of(mpi.call(|engine| engine.probe(&comm.inner, from))?).store(status)
    }

    fn MPI_Iprobe(from: c_int, tag: c_int, comm: usize, flag: Pointer<c_int>, status: Pointer<Status>) on comm {
        let comm = mpi.comm(comm)?;
        let found = match selector(&comm, from, tag)? {
            Some(from) => mpi.call(|engine| engine.try_probe(&comm.inner, from))?.map(Status::of),
            None => Some(Status::FROM_NOWHERE),
        };
        flag.set(found.is_some().into())?;
        found.map_or(Ok(()), |found| found.store(status))
    }

    fn MPI_Get_count(status: Pointer<Status>, datatype: usize, count: Pointer<c_int>) {
        let (bytes, size) = (status.get()?.bytes(), mpi.datatype(datatype)?.size);
        let whole = bytes.is_multiple_of(size).then(|| bytes.checked_div(size).unwrap_or(0));
        count.set(whole.and_then(|count| count.try_into().ok()).unwrap_or(UNDEFINED))
    }
}
