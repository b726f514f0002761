//! Probes, and the receives of the messages that matched probes find.

use std::ffi::c_int;

use rmpi_engine::Request;

use super::point::selector;
use crate::buffer::Elements;
use crate::call::Mpi;
use crate::completion::{self, Mode};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{Pending, Role};
use crate::state::Message;
use crate::status::Status;

const MESSAGE_NULL: usize = 0x128;
const MESSAGE_NO_PROC: usize = 0x129;

/// Says whether there is a message. With a place for its handle, the probe is a matched one.
fn find(
    mpi: Mpi,
    (from, tag, comm): (c_int, c_int, usize),
    mode: Mode,
    matched: Option<Pointer<usize>>,
    status: Pointer<Status>,
) -> Outcome<bool> {
    let comm = mpi.comm(comm)?;
    let set_message = |handle| matched.map_or(Ok(()), |message| message.set(handle));
    let Some(from) = selector(&comm, from, tag)? else {
        set_message(MESSAGE_NO_PROC)?;
        return Status::FROM_PROC_NULL.store(status).map(|()| true);
    };
    set_message(MESSAGE_NULL)?;
    let found = mpi.call(|engine| {
        let found = match mode {
            Mode::Wait => Some(engine.probe(&comm.inner, from)?),
            _ => engine.try_probe(&comm.inner, from)?,
        };
        Ok(found.map(|found| (found, matched.map(|_| engine.set_aside(&comm.inner, found)))))
    })?;
    let Some((found, probed)) = found else {
        return Ok(false);
    };
    if let Some(probed) = probed {
        set_message(mpi.messages.add(Message { probed, comm }))?;
    }
    Status::of(found).store(status).map(|()| true)
}

pub fn probe(mpi: Mpi, from: c_int, tag: c_int, comm: usize, status: Pointer<Status>) -> Outcome {
    find(mpi, (from, tag, comm), Mode::Wait, None, status).map(drop)
}

pub fn iprobe(
    mpi: Mpi,
    from: c_int,
    tag: c_int,
    comm: usize,
    flag: Pointer<c_int>,
    status: Pointer<Status>,
) -> Outcome {
    flag.set(find(mpi, (from, tag, comm), Mode::Test, None, status)?.into())
}

pub fn mprobe(
    mpi: Mpi,
    from: c_int,
    tag: c_int,
    comm: usize,
    message: Pointer<usize>,
    status: Pointer<Status>,
) -> Outcome {
    find(mpi, (from, tag, comm), Mode::Wait, Some(message), status).map(drop)
}

pub fn improbe(
    mpi: Mpi,
    from: c_int,
    tag: c_int,
    comm: usize,
    flag: Pointer<c_int>,
    message: Pointer<usize>,
    status: Pointer<Status>,
) -> Outcome {
    flag.set(0)?;
    flag.set(find(mpi, (from, tag, comm), Mode::Test, Some(message), status)?.into())
}

fn post(mpi: Mpi, buffer: Elements, message: Pointer<usize>) -> Outcome<Pending> {
    let handle = message.get()?;
    if handle == MESSAGE_NO_PROC {
        message.set(MESSAGE_NULL)?;
        let role = Role::ReceiveFromProcNull;
        return Ok(Pending::new(Request::Done, role, mpi.comm_self.clone()));
    }
    let Some(Message { probed, comm }) = mpi.messages.get(handle) else {
        return Err(Class::Request.because(format_args!("{handle:#x} is no message")));
    };
    let buffer = mpi.buffer(buffer).map_err(|it| it.to(comm.recipient()))?;
    let posted = mpi.call(|engine| engine.irecv_probed(probed, buffer.destination()))?;
    mpi.messages.remove(handle);
    message.set(MESSAGE_NULL)?;
    Ok(Pending::new(posted, Role::Receive, comm).using(buffer))
}

pub fn mrecv(
    mpi: Mpi,
    buffer: Elements,
    message: Pointer<usize>,
    status: Pointer<Status>,
) -> Outcome {
    completion::run(mpi, post(mpi, buffer, message)?, status)
}

pub fn imrecv(
    mpi: Mpi,
    buffer: Elements,
    message: Pointer<usize>,
    request: Pointer<usize>,
) -> Outcome {
    mpi.issue(request, || post(mpi, buffer, message))
}
