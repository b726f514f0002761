//! An operation on a datatype, as the engine takes it.

use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{
    Combine, Communicator, Element, Engine, Operation, RawSpanMut, RecvBuffer, Reducer, SendBuffer,
};

use crate::buffer::Elements;
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::constants::DATATYPE_NULL;
use crate::datatype::Type;
use crate::ending::{Buffers, Ending, Started};
use crate::entry::{self, Cause};
use crate::failure::{Class, Failure, Outcome};
use crate::operation::{self, UserFunction};

pub struct Reduction {
    pub reducer: Reducer,
    /// What the reducer calls, unless it is built in.
    combine: Option<Rc<Combine<'static>>>,
}

impl Reduction {
    #[inline(always)]
    pub fn new(mpi: Mpi, op: usize, data: Elements) -> Outcome<Self> {
        let predefined = mpi.predefined_type(data.datatype);
        match predefined.and_then(|datatype| Self::built_in(op, datatype)) {
            Some(reduction) => Ok(reduction),
            None => Self::slowly(mpi, op, data.datatype, data.count),
        }
    }

    #[inline(always)]
    fn built_in(op: usize, datatype: &Type) -> Option<Self> {
        Some(Self {
            reducer: (*datatype.reducers.get(operation::of_handle(op) as usize)?)?,
            combine: None,
        })
    }

    #[cold]
    fn slowly(mpi: Mpi, op: usize, type_handle: usize, count: i64) -> Outcome<Self> {
        if type_handle == DATATYPE_NULL && count == 0 {
            return Self::of_nothing(mpi, op);
        }
        let Ok(datatype) = mpi.committed(type_handle) else {
            let remedy = "Pass a datatype that is predefined or committed.";
            return Err(cannot_apply(mpi, Class::Type, op, type_handle, remedy));
        };
        if let Some(reduction) = Self::built_in(op, &datatype) {
            return Ok(reduction);
        }
        let native = || operation::native(op, datatype.basis?.0).map(UserFunction::from);
        let function = mpi
            .ops
            .get(op)
            .map(|op| op.function)
            .or_else(|| native().map(Rc::new));
        let function = function.ok_or_else(|| no_operation(mpi, op, type_handle))?;
        let borrower = datatype.borrowers.clone();
        let element = datatype.checked_element();
        let size = datatype.size();
        let combine: Rc<Combine> = Rc::new(move |out, left, right| {
            // This keeps `type_handle` good, even if the program frees it.
            let _borrower = &borrower;
            let outcome = operation::apply(&function, type_handle, &datatype, out, left, right);
            if let Err(failure) = outcome {
                entry::abort(Cause::Error(failure.0.message));
            }
        });
        // SAFETY: the function stays beside the reducer, and goes with it into any request.
        let reducer = unsafe { Reducer::lent(operation::of_handle(op), element, size, &*combine) };
        Ok(Self {
            reducer: reducer.foreign(),
            combine: Some(combine),
        })
    }

    /// For a count of 0 without a datatype. The ranks still compare their operations.
    fn of_nothing(mpi: Mpi, op: usize) -> Outcome<Self> {
        let operation = operation::of_handle(op);
        if operation == Operation::Custom && mpi.ops.get(op).is_none() {
            return Err(no_operation(mpi, op, DATATYPE_NULL));
        }
        const NOTHING: &Combine = &|_, _, _| {};
        Ok(Self {
            // SAFETY: the function is static.
            reducer: unsafe { Reducer::lent(operation, Element::OPAQUE, 1, NOTHING) },
            combine: None,
        })
    }

    /// Reduces `parts` into the first, by the tree that the engine uses.
    pub fn fold(&self, parts: &[RawSpanMut]) -> Option<RawSpanMut> {
        if parts.len() < 2 {
            return parts.first().copied();
        }
        let (left, right) = parts.split_at(parts.len().next_power_of_two() / 2);
        let (left, right) = (self.fold(left)?, self.fold(right)?);
        self.reducer.combine(left, left.span(), right.span());
        Some(left)
    }

    #[inline(always)]
    pub fn run<E: Ending>(
        self,
        mpi: Mpi,
        comm: &Rc<Comm>,
        Buffers { input, output, .. }: Buffers,
        ending: E,
        algorithm: impl FnOnce(
            &mut Engine,
            &Arc<Communicator>,
            SendBuffer,
            RecvBuffer,
            Reducer,
        ) -> Started<E>,
    ) -> Outcome {
        // The closure takes copies, so that their owners can stay in registers.
        let Self { reducer, combine } = self;
        let sent = input.data.readable();
        let result = output.data;
        let buffers = Buffers {
            input,
            output,
            combine,
        };
        ending.run(
            mpi,
            comm,
            buffers,
            #[inline(always)]
            |engine| algorithm(engine, &comm.inner, sent, result, reducer),
        )
    }
}

/// What an error calls an operation.
pub fn op_name(mpi: Mpi, op: usize) -> &'static str {
    match mpi.ops.get(op) {
        Some(_) => "the program's operation",
        None => operation::predefined_name(op).unwrap_or("a freed or invalid operation"),
    }
}

fn cannot_apply(mpi: Mpi, class: Class, op: usize, datatype: usize, remedy: &str) -> Failure {
    class.because(format_args!(
        "cannot apply {} to {}. {remedy}",
        op_name(mpi, op),
        mpi.type_name(datatype)
    ))
}

pub fn no_operation(mpi: Mpi, op: usize, datatype: usize) -> Failure {
    let remedy = "Pass an operation that MPI defines for it, or one from MPI_Op_create.";
    cannot_apply(mpi, Class::Op, op, datatype, remedy)
}
