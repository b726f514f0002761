//! Persistent sends and receives: checked arguments, which each start posts anew.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Request, SendMode};

pub use self::Direction::{BufferedSend, Receive, StandardSend, SynchronousSend};
use super::buffered;
use super::point::{message, post_receive, post_send, selector};
use crate::buffer::Elements;
use crate::call::Mpi;
use crate::count;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{Kind, Operation, Pending, Role, Transfer};

#[derive(Clone, Copy)]
pub enum Direction {
    StandardSend,
    SynchronousSend,
    BufferedSend,
    Receive,
}

impl Transfer {
    fn post(&self, mpi: Mpi) -> Outcome<(Request, Role)> {
        let comm = &self.comm;
        Ok(match self.operation {
            Operation::Send(message, mode) => (post_send(mpi, comm, message, mode)?, Role::Send),
            Operation::BufferedSend(message) => {
                buffered::post(mpi, comm, message)?;
                (Request::Done, Role::Send)
            }
            Operation::Receive(from) => {
                let posted = post_receive(mpi, comm.clone(), from, &self.buffer)?;
                (posted.request, posted.role)
            }
        })
    }
}

pub fn init(
    mpi: Mpi,
    buffer: Elements,
    peer: c_int,
    tag: c_int,
    comm: usize,
    request: Pointer<usize>,
    direction: Direction,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    let buffer = mpi.buffer(buffer)?;
    let message = || message(&comm, buffer.data.readable(), peer, tag);
    let operation = match direction {
        StandardSend => Operation::Send(message()?, SendMode::Standard),
        SynchronousSend => Operation::Send(message()?, SendMode::Synchronous),
        BufferedSend => Operation::BufferedSend(message()?),
        Receive => Operation::Receive(selector(&comm, peer, tag)?),
    };
    let mut pending = Pending::new(Request::Done, Role::Inactive, comm.clone());
    pending.extra().kind = Kind::Persistent(Rc::new(Transfer {
        comm,
        buffer,
        operation,
    }));
    mpi.issue(request, || Ok(pending))
}

pub fn start(mpi: Mpi, request: Pointer<usize>) -> Outcome {
    let handle = request.get()?;
    let found = mpi.pending(handle, |pending| (pending.kind(), pending.role))?;
    let (Kind::Persistent(transfer), Role::Inactive) = found else {
        return Err(Class::Request.because("only an inactive persistent request can be started"));
    };
    let (posted, role) = transfer
        .post(mpi)
        .map_err(|it| it.to(transfer.comm.recipient()))?;
    mpi.pending(handle, |pending| {
        pending.request = posted;
        pending.role = role;
        pending.extra().ended = None;
    })
}

pub fn startall(mpi: Mpi, count: c_int, requests: Pointer<usize>) -> Outcome {
    (0..count::checked(count)?).try_for_each(|index| start(mpi, requests.at(index)))
}
