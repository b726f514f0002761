//! Sends and receives.

use std::ffi::c_int;
use std::rc::Rc;

pub use rmpi_engine::SendMode::{Standard, Synchronous};
use rmpi_engine::{Element, Message, Request, Selector, SendBuffer, SendMode};

use crate::buffer::{Buffer, Elements};
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::constants::{ANY_SOURCE, ANY_TAG, PROC_NULL, REQUEST_NULL};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{self, FINISHED_SEND, Pending, Role};
use crate::scratch::Scratch;
use crate::status::Status;

#[inline(always)]
pub fn checked_tag(tag: c_int) -> Outcome<u32> {
    u32::try_from(tag).map_err(|_| Class::Tag.because(format_args!("the tag is {tag}")))
}

/// What is to be sent, unless it is for `MPI_PROC_NULL`. It is matched by length alone.
#[inline(always)]
pub fn message(comm: &Comm, data: SendBuffer, to: c_int, tag: c_int) -> Outcome<Option<Message>> {
    let tag = checked_tag(tag)?;
    if to == PROC_NULL {
        return Ok(None);
    }
    Ok(Some(Message {
        to: comm.checked_rank(to)?,
        tag,
        element: Element::OPAQUE,
        data,
    }))
}

/// What a receive matches, unless it is from `MPI_PROC_NULL`.
#[inline(always)]
pub fn selector(comm: &Comm, from: c_int, tag: c_int) -> Outcome<Option<Selector>> {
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
pub fn post_send(
    mpi: Mpi,
    comm: &Comm,
    message: Option<Message>,
    mode: SendMode,
) -> Outcome<Request> {
    mpi.call(
        #[inline(always)]
        |engine| match message {
            Some(message) => engine.isend(&comm.inner, message, mode),
            None => Ok(Request::Done),
        },
    )
}

#[inline(always)]
pub fn post_receive(
    mpi: Mpi,
    comm: Rc<Comm>,
    from: Option<Selector>,
    buffer: &Buffer,
) -> Outcome<Pending> {
    let Some(from) = from else {
        let role = Role::ReceiveFromProcNull;
        return Ok(Pending::new(Request::Done, role, comm));
    };
    let posted = mpi.call(
        #[inline(always)]
        |engine| engine.irecv(&comm.inner, from, buffer.destination()),
    )?;
    Ok(Pending::new(posted, Role::Receive, comm))
}

#[inline(always)]
pub fn send(
    mpi: Mpi,
    data: Elements,
    to: c_int,
    tag: c_int,
    comm: usize,
    mode: SendMode,
) -> Outcome {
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
pub fn isend(
    mpi: Mpi,
    data: Elements,
    to: c_int,
    tag: c_int,
    comm: usize,
    request: Pointer<usize>,
    mode: SendMode,
) -> Outcome {
    mpi.with_buffer(
        data,
        #[inline(always)]
        |buffer| {
            let comm = mpi.comm(comm)?;
            let message = message(&comm, buffer.data.readable(), to, tag)?;
            request.set(FINISHED_SEND)?;
            let started = post_send(mpi, &comm, message, mode)?;
            if started == Request::Done {
                return Ok(());
            }
            let pending = Pending::new(started, Role::Send, comm);
            request.set(mpi.requests.add(pending.using(buffer)))
        },
    )
}

#[inline(always)]
pub fn recv(
    mpi: Mpi,
    buffer: Elements,
    from: c_int,
    tag: c_int,
    comm: usize,
    status: Pointer<Status>,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    mpi.with_buffer(
        buffer,
        #[inline(always)]
        |buffer| {
            let Some(from) = selector(&comm, from, tag)? else {
                return Status::FROM_PROC_NULL.store(status);
            };
            let destination = buffer.destination();
            let result = mpi.call(
                #[inline(always)]
                |engine| Ok(engine.recv(&comm.inner, from, destination)),
            )?;
            request::deliver(result, status)
        },
    )
}

#[inline(always)]
pub fn irecv(
    mpi: Mpi,
    buffer: Elements,
    from: c_int,
    tag: c_int,
    comm: usize,
    request: Pointer<usize>,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    mpi.with_buffer(
        buffer,
        #[inline(always)]
        |buffer| {
            let from = selector(&comm, from, tag)?;
            // With `Mpi::issue`, the closure's captures would be copied through the stack.
            request.set(REQUEST_NULL)?;
            let pending = post_receive(mpi, comm, from, &buffer)?;
            request.set(mpi.requests.add(pending.using(buffer)))
        },
    )
}

/// The checked arguments of a send and a receive at once. Either peer may be `MPI_PROC_NULL`.
struct Exchange {
    comm: Rc<Comm>,
    message: Option<Message>,
    from: Option<Selector>,
    buffer: Buffer,
    _sent: Sent,
}

/// What the message of an [`Exchange`] lies in.
#[expect(dead_code, reason = "it is only kept")]
enum Sent {
    Buffer(Buffer),
    Copy(Scratch),
}

impl Sent {
    #[inline(always)]
    fn copy_of(buffer: &Buffer) -> Outcome<(SendBuffer, Self)> {
        let copy = Scratch::copy_of(buffer.data.readable())?;
        Ok((copy.bytes.span().into(), Self::Copy(copy)))
    }
}

impl Exchange {
    /// Without `data`, it sends what `buffer` holds now.
    #[inline(always)]
    fn new(
        mpi: Mpi,
        data: Option<Elements>,
        (to, send_tag): (c_int, c_int),
        buffer: Elements,
        (from, tag): (c_int, c_int),
        comm: usize,
    ) -> Outcome<Self> {
        let comm = mpi.comm(comm)?;
        let buffer = mpi.buffer(buffer)?;
        let (data, _sent) = match data {
            Some(data) => {
                let sent = mpi.buffer(data)?;
                if sent.may_overlap(&buffer) && to != PROC_NULL && from != PROC_NULL {
                    Sent::copy_of(&sent)?
                } else {
                    (sent.data.readable(), Sent::Buffer(sent))
                }
            }
            None => Sent::copy_of(&buffer)?,
        };
        Ok(Self {
            message: message(&comm, data, to, send_tag)?,
            from: selector(&comm, from, tag)?,
            comm,
            buffer,
            _sent,
        })
    }

    #[inline(always)]
    fn run(self, mpi: Mpi, status: Pointer<Status>) -> Outcome {
        let Self {
            comm,
            message,
            from,
            buffer,
            _sent,
        } = self;
        let comm = &comm.inner;
        let Some(from) = from else {
            mpi.call(|engine| match message {
                Some(message) => engine.send(comm, message, Standard),
                None => Ok(()),
            })?;
            return Status::FROM_PROC_NULL.store(status);
        };
        let destination = buffer.destination();
        let result = mpi.call(
            #[inline(always)]
            |engine| {
                Ok(match message {
                    Some(message) => engine.sendrecv(comm, message, from, destination),
                    None => engine.recv(comm, from, destination),
                })
            },
        )?;
        request::deliver(result, status)
    }

    fn start(self, mpi: Mpi, request: Pointer<usize>) -> Outcome {
        mpi.issue(request, || {
            let receive = post_receive(mpi, self.comm.clone(), self.from, &self.buffer)?;
            let send = post_send(mpi, &self.comm, self.message, Standard)?;
            Ok(receive.and(vec![send]).keeping(Rc::new(self)))
        })
    }
}

#[inline(always)]
pub fn sendrecv(
    mpi: Mpi,
    data: Elements,
    to: c_int,
    send_tag: c_int,
    buffer: Elements,
    from: c_int,
    tag: c_int,
    comm: usize,
    status: Pointer<Status>,
) -> Outcome {
    Exchange::new(mpi, Some(data), (to, send_tag), buffer, (from, tag), comm)?.run(mpi, status)
}

pub fn sendrecv_replace(
    mpi: Mpi,
    buffer: Elements,
    to: c_int,
    send_tag: c_int,
    from: c_int,
    tag: c_int,
    comm: usize,
    status: Pointer<Status>,
) -> Outcome {
    Exchange::new(mpi, None, (to, send_tag), buffer, (from, tag), comm)?.run(mpi, status)
}

pub fn isendrecv(
    mpi: Mpi,
    data: Elements,
    to: c_int,
    send_tag: c_int,
    buffer: Elements,
    from: c_int,
    tag: c_int,
    comm: usize,
    request: Pointer<usize>,
) -> Outcome {
    Exchange::new(mpi, Some(data), (to, send_tag), buffer, (from, tag), comm)?.start(mpi, request)
}

pub fn isendrecv_replace(
    mpi: Mpi,
    buffer: Elements,
    to: c_int,
    send_tag: c_int,
    from: c_int,
    tag: c_int,
    comm: usize,
    request: Pointer<usize>,
) -> Outcome {
    Exchange::new(mpi, None, (to, send_tag), buffer, (from, tag), comm)?.start(mpi, request)
}
