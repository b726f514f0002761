//! The one difference between a collective and its non-blocking form.

use std::rc::Rc;

use rmpi_engine::{Blocking, Combine, Engine, Mode, NonBlocking};

use crate::call::Mpi;
use crate::communicator::Comm;
use crate::completion;
use crate::failure::Outcome;
use crate::packed::Packed;
use crate::pointer::Pointer;
use crate::request::{Pending, Role};

/// What the engine uses during a collective.
pub struct Buffers {
    pub input: Packed,
    /// It is unpacked at the end.
    pub output: Packed,
    pub combine: Option<Rc<Combine<'static>>>,
}

impl Buffers {
    #[inline(always)]
    pub fn new(input: Packed, output: Packed) -> Self {
        Self {
            input,
            output,
            combine: None,
        }
    }
}

/// What the engine's call gives.
pub type Started<E> = rmpi_engine::Result<<<E as Ending>::Mode as Mode>::Output>;

/// [`Now`] or [`Later`].
pub trait Ending: Sized {
    type Mode: Mode;
    const IS_BLOCKING: bool;

    /// Makes a collective call of the engine.
    fn run(
        self,
        mpi: Mpi,
        comm: &Rc<Comm>,
        buffers: Buffers,
        call: impl FnOnce(&mut Engine) -> Started<Self>,
    ) -> Outcome;

    /// Starts an operation that has a request in either form.
    fn run_request(self, mpi: Mpi, start: impl FnOnce() -> Outcome<Pending>) -> Outcome;
}

/// The call returns when its operation has ended.
pub struct Now;
/// The call stores a request here.
pub struct Later(pub Pointer<usize>);

impl Ending for Now {
    type Mode = Blocking;
    const IS_BLOCKING: bool = true;

    #[inline(always)]
    fn run(
        self,
        mpi: Mpi,
        _comm: &Rc<Comm>,
        buffers: Buffers,
        call: impl FnOnce(&mut Engine) -> Started<Self>,
    ) -> Outcome {
        // Taken apart, so that the fields can stay in registers.
        let Buffers {
            input: _input,
            output,
            combine: _combine,
        } = buffers;
        mpi.call(call)?;
        output.unpack();
        Ok(())
    }

    fn run_request(self, mpi: Mpi, start: impl FnOnce() -> Outcome<Pending>) -> Outcome {
        completion::run(mpi, start()?, Pointer::NULL)
    }
}

impl Ending for Later {
    type Mode = NonBlocking;
    const IS_BLOCKING: bool = false;

    fn run(
        self,
        mpi: Mpi,
        comm: &Rc<Comm>,
        buffers: Buffers,
        call: impl FnOnce(&mut Engine) -> Started<Self>,
    ) -> Outcome {
        mpi.issue(self.0, || {
            let pending = Pending::new(mpi.call(call)?, Role::Collective, comm.clone());
            Ok(holding(pending, buffers))
        })
    }

    fn run_request(self, mpi: Mpi, start: impl FnOnce() -> Outcome<Pending>) -> Outcome {
        mpi.issue(self.0, start)
    }
}

fn holding(pending: Pending, buffers: Buffers) -> Pending {
    if buffers.output.is_backed() {
        let buffers = Rc::new(buffers);
        pending.finishing(move || {
            buffers.output.unpack();
            Ok(())
        })
    } else if buffers.input.is_backed() || buffers.combine.is_some() {
        pending.keeping(Rc::new(buffers))
    } else {
        pending
    }
}
