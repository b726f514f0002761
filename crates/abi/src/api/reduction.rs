//! Operations, and the collectives that apply them.

use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{
    Combine, Communicator, Element, Engine, Operation, Parts, RecvBuffer, Reducer, SendBuffer,
};

use crate::buffer::{Address, Elements, too_large};
use crate::call::Mpi;
use crate::callback::Operator;
use crate::communicator::Comm;
use crate::constants::{DATATYPE_NULL, NO_OP, OP_NULL, REPLACE};
use crate::count::{self, Counts};
use crate::datatype::Type;
use crate::ending::{Buffers, Ending, Started};
use crate::entry::{self, Cause};
use crate::failure::{Class, Failure, Outcome};
use crate::operation::{self, UserFunction, UserOperation};
use crate::packed::{Access, Packed};
use crate::pointer::Pointer;

/// An operation on a datatype.
struct Reduction {
    reducer: Reducer,
    /// What the reducer calls, unless it is built in.
    combine: Option<Rc<Combine<'static>>>,
}

impl Reduction {
    #[inline(always)]
    fn new(mpi: Mpi, op: usize, data: Elements) -> Outcome<Self> {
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
        let function = mpi.ops.get(op).map(|op| op.function).or_else(native);
        let function = function.ok_or_else(|| no_operation(mpi, op, type_handle))?;
        let borrower = datatype.borrowers.clone();
        let element = datatype.checked_element();
        let size = datatype.size();
        let combine: Rc<Combine> = Rc::new(move |out, left, right| {
            // This keeps `type_handle` good, even if the program frees it.
            let _borrower = &borrower;
            let outcome = operation::apply(function, type_handle, &datatype, out, left, right);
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

    #[inline(always)]
    fn run<E: Ending>(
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
fn op_name(mpi: Mpi, op: usize) -> &'static str {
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

/// The buffers of a rank that gets as much as it puts in. In place, the input is a view of the output.
#[inline(always)]
fn with_result(mpi: Mpi, input: Address, out: Elements) -> Outcome<Buffers> {
    if input.is_in_place() {
        let out = mpi.packed(out)?;
        return Ok(Buffers::new(Packed::view(out.data, out.element), out));
    }
    let output = mpi.packed(out)?;
    let input = mpi.packed(out.at(input))?;
    let input = input.same_or_apart(output.data, &output, Access::Read)?;
    Ok(Buffers::new(input, output))
}

#[inline(always)]
pub fn allreduce<E: Ending>(
    mpi: Mpi,
    input: Address,
    out: Elements,
    op: usize,
    comm: usize,
    ending: E,
) -> Outcome {
    let reduction = Reduction::new(mpi, op, out)?;
    let comm = mpi.comm(comm)?;
    let buffers = with_result(mpi, input, out)?;
    reduction.run(
        mpi,
        &comm,
        buffers,
        ending,
        #[inline(always)]
        |engine, comm, input, out, reducer| engine.allreduce::<E::Mode>(comm, input, out, reducer),
    )
}

pub fn scan<E: Ending>(
    mpi: Mpi,
    input: Address,
    out: Elements,
    op: usize,
    comm: usize,
    ending: E,
) -> Outcome {
    let reduction = Reduction::new(mpi, op, out)?;
    let comm = mpi.comm(comm)?;
    let buffers = with_result(mpi, input, out)?;
    reduction.run(
        mpi,
        &comm,
        buffers,
        ending,
        |engine, comm, input, out, reducer| engine.scan::<E::Mode>(comm, input, out, reducer),
    )
}

pub fn exscan<E: Ending>(
    mpi: Mpi,
    input: Address,
    out: Elements,
    op: usize,
    comm: usize,
    ending: E,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    let reduction = Reduction::new(mpi, op, out)?;
    // Rank 0 gets no result, and need not pass an output.
    let buffers = match comm.inner.rank() {
        0 => Buffers::new(mpi.packed(source(input, out))?, Packed::NONE),
        _ => with_result(mpi, input, out)?,
    };
    reduction.run(
        mpi,
        &comm,
        buffers,
        ending,
        |engine, comm, input, out, reducer| {
            engine.exclusive_scan::<E::Mode>(comm, input, out, reducer)
        },
    )
}

/// Where the input is, given that it may be in place.
fn source(input: Address, out: Elements) -> Elements {
    if input.is_in_place() {
        out
    } else {
        out.at(input)
    }
}

#[inline(always)]
pub fn reduce<E: Ending>(
    mpi: Mpi,
    input: Address,
    out: Elements,
    op: usize,
    root: c_int,
    comm: usize,
    ending: E,
) -> Outcome {
    let reduction = Reduction::new(mpi, op, out)?;
    let comm = mpi.comm(comm)?;
    let root = comm.checked_root(root)?;
    let buffers = if root == comm.inner.rank() {
        with_result(mpi, input, out)?
    } else {
        Buffers::new(mpi.packed(out.at(input))?, Packed::NONE)
    };
    reduction.run(
        mpi,
        &comm,
        buffers,
        ending,
        |engine, comm, input, out, reducer| {
            engine.reduce::<E::Mode>(comm, root, input, out, reducer)
        },
    )
}

pub fn reduce_scatter(
    mpi: Mpi,
    input: Address,
    out: Address,
    counts: Counts,
    datatype: usize,
    op: usize,
    comm: usize,
    ending: impl Ending,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    let counts = counts.get_all(comm.inner.size())?;
    let out = (out, counts[comm.inner.rank()], datatype).into();
    scatter_reduced(mpi, input, out, &counts, op, &comm, ending)
}

pub fn reduce_scatter_block(
    mpi: Mpi,
    input: Address,
    out: Elements,
    op: usize,
    comm: usize,
    ending: impl Ending,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    let counts = vec![out.count; comm.inner.size()];
    scatter_reduced(mpi, input, out, &counts, op, &comm, ending)
}

fn scatter_reduced<E: Ending>(
    mpi: Mpi,
    input: Address,
    out: Elements,
    counts: &[i64],
    op: usize,
    comm: &Rc<Comm>,
    ending: E,
) -> Outcome {
    let count = counts.iter().try_fold(0_i64, |sum, &count| {
        count::checked(count)?;
        sum.checked_add(count).ok_or_else(too_large)
    })?;
    let whole = Elements { count, ..out };
    let reduction = Reduction::new(mpi, op, whole)?;
    let all = mpi.packed(source(input, whole))?;
    let element_bytes = all.data.len().checked_div(count as usize).unwrap_or(0);
    let parts = Parts::packed(counts.iter().map(|&count| count as usize * element_bytes));
    let output = mpi.packed(out)?;
    // In place too, the result would overwrite input that is still needed.
    let buffers = Buffers::new(all.apart_from(&output, Access::Read)?, output);
    reduction.run(
        mpi,
        comm,
        buffers,
        ending,
        |engine, comm, input, out, reducer| {
            engine.reduce_scatter::<E::Mode>(comm, input, &parts, out, reducer)
        },
    )
}

pub fn reduce_local(mpi: Mpi, input: Address, out: Elements, op: usize) -> Outcome {
    let input = mpi.packed(out.at(input))?;
    let reduction = Reduction::new(mpi, op, out)?;
    let out = mpi.packed(out)?;
    let input = input.same_or_apart(out.data, &out, Access::Read)?;
    let dense = |buffer: Packed| match buffer.data.contiguous() {
        Some(_) => Ok(buffer),
        None => buffer.copied(Access::Read),
    };
    let (input, out) = (dense(input)?, dense(out)?);
    if let Some((left, right)) = input.data.contiguous().zip(out.data.contiguous()) {
        mpi.call_back(|| reduction.reducer.combine(right, left.span(), right.span()));
    }
    out.unpack();
    Ok(())
}

/// Lower ranks are always on the left, so it makes no difference whether the function commutes.
pub fn op_create(
    mpi: Mpi,
    function: Option<Operator<c_int>>,
    commutes: c_int,
    op: Pointer<usize>,
) -> Outcome {
    register(mpi, function.map(UserFunction::from), commutes, op)
}

pub fn op_create_c(
    mpi: Mpi,
    function: Option<Operator<i64>>,
    commutes: c_int,
    op: Pointer<usize>,
) -> Outcome {
    register(mpi, function.map(UserFunction::from), commutes, op)
}

fn register(
    mpi: Mpi,
    function: Option<UserFunction>,
    commutes: c_int,
    op: Pointer<usize>,
) -> Outcome {
    op.set(mpi.ops.add(UserOperation {
        function: function.ok_or_else(|| Class::Arg.because("the function is null"))?,
        commutes: commutes != 0,
    }))
}

fn wrong_op(mpi: Mpi, op: usize, predicate: &str) -> Failure {
    Class::Op.because(format_args!("{} {predicate}", op_name(mpi, op)))
}

pub fn op_commutative(mpi: Mpi, op: usize, flag: Pointer<c_int>) -> Outcome {
    let commutes = match mpi.ops.get(op) {
        Some(op) => op.commutes,
        None if [REPLACE, NO_OP].contains(&op) => false,
        None if operation::of_handle(op) != Operation::Custom => true,
        None => return Err(wrong_op(mpi, op, "cannot be used here")),
    };
    flag.set(commutes.into())
}

pub fn op_free(mpi: Mpi, op: Pointer<usize>) -> Outcome {
    if mpi.ops.remove(op.get()?).is_none() {
        return Err(wrong_op(mpi, op.get()?, "cannot be freed"));
    }
    op.set(OP_NULL)
}
