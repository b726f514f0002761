//! Buffered sends. Their copies are on the heap; the program's buffer only sets how much they may take.

use std::cell::Cell;
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Message, Request, SendMode};

use super::point::{message, post_send};
use crate::buffer::{Address, Elements};
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::constants::COMM_NULL;
use crate::count::{self, Counts};
use crate::ending::{Ending, Later, Now};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{Backlog, FINISHED_SEND, Pending, Role};
use crate::scratch::Scratch;
use crate::state::Attached;

const BUFFER_AUTOMATIC: usize = 2;
/// Stands for the process where a communicator could own a buffer.
const PROCESS: usize = COMM_NULL;

/// A message's copy, which counts as used until it is dropped.
struct Share {
    copy: Scratch,
    used: Rc<Cell<usize>>,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.set(self.used.get() - self.copy.bytes.len());
    }
}

impl Attached {
    fn room(&self) -> usize {
        self.size.unwrap_or(usize::MAX) - self.used.get()
    }

    fn needs_sweep(&self, bytes: usize) -> bool {
        self.room() < bytes || self.sends.is_sweep_due()
    }
}

fn with_attached<R>(mpi: Mpi, owner: usize, visit: impl FnOnce(&mut Attached) -> R) -> Outcome<R> {
    let result = mpi.attached.borrow_mut().get_mut(&owner).map(visit);
    result.ok_or_else(|| Class::Buffer.because("no buffer is attached; call MPI_Buffer_attach"))
}

/// Copies `message`, and starts to send the copy.
pub fn post(mpi: Mpi, comm: &Rc<Comm>, message: Option<Message>) -> Outcome {
    let Some(message) = message else {
        return Ok(());
    };
    let has_own = mpi.attached.borrow().contains_key(&comm.handle.get());
    let owner = if has_own { comm.handle.get() } else { PROCESS };
    let bytes = message.data.len();
    if with_attached(mpi, owner, |attached| attached.needs_sweep(bytes))? {
        mpi.call(|engine| {
            engine.poll_until(|_| false)?;
            let _lock = mpi.lock();
            Ok(with_attached(mpi, owner, |it| it.sends.sweep(engine)))
        })??;
    }
    let (room, used) = with_attached(mpi, owner, |it| (it.room(), it.used.clone()))?;
    if room < bytes {
        return Err(Class::Buffer.because(format_args!(
            "the attached buffer has {room} bytes left, and the message has {bytes}"
        )));
    }
    let copy = Scratch::copy_of(message.data)?;
    let data = copy.bytes.span().into();
    used.set(used.get() + bytes);
    let share = Share { copy, used };
    let message = Some(Message { data, ..message });
    let started = post_send(mpi, comm, message, SendMode::Standard)?;
    if started != Request::Done {
        // The program takes this send for complete, so it must need no further call.
        let is_moving = mpi.call(|engine| engine.keep_moving());
        let pending = Pending::new(started, Role::Send, comm.clone()).keeping(Rc::new(share));
        match mpi.attached.borrow_mut().get_mut(&owner) {
            Some(attached) => attached.sends.push(pending),
            // Another thread has detached it meanwhile.
            None => mpi.freed.borrow_mut().push(pending),
        }
        is_moving?;
    }
    Ok(())
}

/// Lets the sends from the buffer of a communicator that is being freed go on.
pub fn abandon(mpi: Mpi, comm: usize) {
    if let Some(mut attached) = mpi.attached.borrow_mut().remove(&comm) {
        for pending in attached.sends.take() {
            mpi.freed.borrow_mut().push(pending);
        }
    }
}

pub fn bsend(mpi: Mpi, data: Elements, to: c_int, tag: c_int, comm: usize) -> Outcome {
    let comm = mpi.comm(comm)?;
    let buffer = mpi.buffer(data)?;
    post(mpi, &comm, message(&comm, buffer.data.readable(), to, tag)?)
}

pub fn ibsend(
    mpi: Mpi,
    data: Elements,
    to: c_int,
    tag: c_int,
    comm: usize,
    request: Pointer<usize>,
) -> Outcome {
    request.set(FINISHED_SEND)?;
    bsend(mpi, data, to, tag, comm)
}

fn attach(mpi: Mpi, owner: usize, address: Address, size: i64) -> Outcome {
    let is_automatic = address.as_ptr().addr() == BUFFER_AUTOMATIC;
    let size = (!is_automatic).then(|| count::checked(size)).transpose()?;
    let mut all = mpi.attached.borrow_mut();
    if all.contains_key(&owner) {
        return Err(Class::Buffer.because("a buffer is attached already"));
    }
    let attached = Attached {
        address,
        size,
        used: Rc::default(),
        sends: Backlog::default(),
    };
    all.insert(owner, attached);
    Ok(())
}

/// Without a buffer it gives null and 0, as programs that detach to be safe expect.
fn detach(mpi: Mpi, owner: usize, address: Pointer<Address>, size: Counts) -> Outcome {
    flush(mpi, owner, Now)?;
    let given = with_attached(mpi, owner, |it| (it.address, it.size.unwrap_or(0)));
    let (given_address, given_size) = given.unwrap_or((Address::NULL, 0));
    abandon(mpi, owner);
    address.set(given_address)?;
    size.set(Some(given_size))
}

fn flush(mpi: Mpi, owner: usize, ending: impl Ending) -> Outcome {
    ending.run_request(mpi, || {
        let take = |attached: &mut Attached| {
            // No sweep can find these sends any more, so their room is given back now.
            attached.used = Rc::default();
            attached.sends.take()
        };
        let sends = with_attached(mpi, owner, take).unwrap_or_default();
        let requests = sends.iter().map(|send| send.request).collect();
        let all = Pending::new(Request::Done, Role::Send, mpi.comm_self.clone());
        Ok(all.and(requests).keeping(Rc::new(sends)))
    })
}

pub fn buffer_attach(mpi: Mpi, address: Address, size: i64) -> Outcome {
    attach(mpi, PROCESS, address, size)
}

pub fn buffer_detach(mpi: Mpi, address: Pointer<Address>, size: Counts) -> Outcome {
    detach(mpi, PROCESS, address, size)
}

pub fn buffer_flush(mpi: Mpi) -> Outcome {
    flush(mpi, PROCESS, Now)
}

pub fn buffer_iflush(mpi: Mpi, request: Pointer<usize>) -> Outcome {
    flush(mpi, PROCESS, Later(request))
}

pub fn comm_attach_buffer(mpi: Mpi, comm: usize, address: Address, size: i64) -> Outcome {
    mpi.comm(comm)?;
    attach(mpi, comm, address, size)
}

pub fn comm_detach_buffer(
    mpi: Mpi,
    comm: usize,
    address: Pointer<Address>,
    size: Counts,
) -> Outcome {
    mpi.comm(comm)?;
    detach(mpi, comm, address, size)
}

pub fn comm_flush_buffer(mpi: Mpi, comm: usize) -> Outcome {
    mpi.comm(comm)?;
    flush(mpi, comm, Now)
}

pub fn comm_iflush_buffer(mpi: Mpi, comm: usize, request: Pointer<usize>) -> Outcome {
    mpi.comm(comm)?;
    flush(mpi, comm, Later(request))
}
