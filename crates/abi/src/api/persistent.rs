//! Persistent requests: checked arguments, with which each start posts anew.

use std::any::Any;
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Request, SendMode};

pub use self::Direction::{BufferedSend, Receive, StandardSend, SynchronousSend};
use super::point::{message, post_receive, post_send, selector};
use super::{buffered, communicator, info, neighbor};
use crate::buffer::{Address, Elements};
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::constants::{REQUEST_NULL, ROOT};
use crate::count;
use crate::ending::Later;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{Kind, Pending, Role};

#[derive(Clone, Copy)]
pub enum Direction {
    StandardSend,
    SynchronousSend,
    BufferedSend,
    Receive,
}

fn issue(
    mpi: Mpi,
    comm: Rc<Comm>,
    request: Pointer<usize>,
    start: impl Fn() -> Outcome<Pending> + 'static,
) -> Outcome {
    let mut pending = Pending::new(Request::Done, Role::Inactive, comm);
    pending.extra().kind = Kind::Persistent(Rc::new(start));
    mpi.issue(request, || Ok(pending))
}

/// What a persistent request runs under. It outlives the call that has made it.
fn at_start(mpi: Mpi) -> Mpi {
    mpi.named("MPI_Start")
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
    let (mpi, comm, buffer) = (at_start(mpi), mpi.comm(comm)?, mpi.buffer(buffer)?);
    let mode = match direction {
        StandardSend => Some(SendMode::Standard),
        SynchronousSend => Some(SendMode::Synchronous),
        BufferedSend => None,
        Receive => {
            let from = selector(&comm, peer, tag)?;
            return issue(mpi, comm.clone(), request, move || {
                post_receive(mpi, comm.clone(), from, &buffer)
            });
        }
    };
    let message = message(&comm, buffer.data.readable(), peer, tag)?;
    issue(mpi, comm.clone(), request, move || {
        // The message may point to its layout.
        let _kept = &buffer;
        let posted = match mode {
            Some(mode) => post_send(mpi, &comm, message, mode)?,
            None => buffered::post(mpi, &comm, message).map(|()| Request::Done)?,
        };
        Ok(Pending::new(posted, Role::Send, comm.clone()))
    })
}

/// A persistent collective that is being made. Each start makes the non-blocking call with the same handles, so this keeps
/// those good, even if the program frees them.
pub struct Collective {
    mpi: Mpi,
    comm: Rc<Comm>,
    has_arrays: bool,
    kept: Vec<Rc<dyn Any>>,
}

/// Which parts an array describes.
#[derive(Clone, Copy)]
pub enum Side {
    Sent,
    Received,
    /// Those of a reduce-scatter's result.
    Scattered,
}

impl Collective {
    pub fn new(mpi: Mpi, comm: usize, hints: usize) -> Outcome<Self> {
        info::check_hints(hints)?;
        Ok(Self {
            mpi,
            comm: mpi.comm(comm)?,
            has_arrays: true,
            kept: Vec::new(),
        })
    }

    /// Takes a datatype or an operation. One that does not count at this rank may be anything.
    pub fn keep(&mut self, handle: usize) {
        let of_type = self.mpi.types.with(handle, |it| it.borrowers.clone());
        let borrower = of_type.or_else(|| self.mpi.ops.with(handle, |it| it.borrowers.clone()));
        self.kept.extend(borrower.map(|it| it as Rc<dyn Any>));
    }

    /// Only the root's arrays count in a call that has one. The others' may be anything.
    pub fn set_root(&mut self, root: c_int) {
        self.has_arrays = match self.comm.inter {
            Some(_) => root == ROOT,
            None => usize::try_from(root) == Ok(self.comm.inner.rank()),
        };
    }

    /// Copies an array that describes the parts of `buffer`, since mpi4py frees its own before the first start.
    pub fn copy<T: Copy + 'static>(
        &mut self,
        buffer: Address,
        array: Pointer<T>,
        side: Side,
    ) -> Outcome<Pointer<T>> {
        let values = Rc::new(array.get_all(self.parts(buffer, side)?)?);
        if values.is_empty() {
            // A call with a misplaced MPI_IN_PLACE may still look at it, and must then get an error.
            return Ok(Pointer::NULL);
        }
        self.kept.push(values.clone());
        // SAFETY: the request keeps the vector, and a collective reads no more of it than there are parts.
        Ok(unsafe { Pointer::of(&values) })
    }

    /// The same for an alltoallw's datatypes, which it also [keeps](Self::keep).
    pub fn copy_types(
        &mut self,
        buffer: Address,
        types: Pointer<usize>,
        side: Side,
    ) -> Outcome<Pointer<usize>> {
        for datatype in types.get_all(self.parts(buffer, side)?)? {
            self.keep(datatype);
        }
        self.copy(buffer, types, side)
    }

    fn parts(&self, buffer: Address, side: Side) -> Outcome<usize> {
        let is_among_neighbors = self.mpi.function.starts_with("MPI_Neighbor");
        let [sent, received] = neighbor::parts(&self.comm, is_among_neighbors)?;
        Ok(match (side, &self.comm.inter) {
            _ if buffer.is_in_place() || !self.has_arrays => 0,
            (Side::Sent, _) => sent,
            (Side::Scattered, Some(inter)) => inter.local.size(),
            (Side::Received | Side::Scattered, _) => received,
        })
    }

    /// The ranks may start their persistent collectives in any order, so each has a communicator of its own.
    pub fn issue(
        mut self,
        request: Pointer<usize>,
        call: impl Fn(Mpi, usize, Later) -> Outcome + 'static,
    ) -> Outcome {
        let mpi = at_start(self.mpi);
        let own = communicator::duplicate(self.mpi, &self.comm, self.comm.topology.clone())?;
        self.kept.push(mpi.comm(own)?);
        mpi.retire(own);
        issue(mpi, self.comm, request, move || {
            let _kept = &self.kept;
            let mut handle = REQUEST_NULL;
            Pointer::lend(&mut handle, |request| call(mpi, own, Later(request)))?;
            mpi.take_request(handle)
        })
    }
}

pub fn start(mpi: Mpi, request: Pointer<usize>) -> Outcome {
    let handle = request.get()?;
    let found = mpi.pending(handle, |pending| (pending.kind(), pending.role))?;
    let (Kind::Persistent(start), Role::Inactive) = found else {
        return Err(Class::Request.because("only an inactive persistent request can be started"));
    };
    let started = start();
    mpi.pending(handle, |pending| {
        let started = started.map_err(|it| it.to(pending.comm.recipient()))?;
        pending.request = started.request;
        pending.role = started.role;
        pending.extra().ended = None;
        if let Some(mut extra) = started.extra {
            extra.kind = pending.kind();
            pending.extra = Some(extra);
        }
        Ok(())
    })?
}

pub fn startall(mpi: Mpi, count: c_int, requests: Pointer<usize>) -> Outcome {
    (0..count::checked(count)?).try_for_each(|index| start(mpi, requests.at(index)))
}
