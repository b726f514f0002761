//! Operations, and the collectives that apply them.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Operation, Parts};

use crate::between_groups::{self, Share};
use crate::buffer::{Address, Elements, too_large};
use crate::call::Mpi;
use crate::callback::Operator;
use crate::communicator::Comm;
use crate::constants::{NO_OP, OP_NULL, REPLACE};
use crate::count::{self, Counts};
use crate::ending::{Buffers, Ending};
use crate::failure::{Class, Failure, Outcome};
use crate::operation::{self, UserFunction, UserOperation};
use crate::packed::{Access, Packed};
use crate::pointer::Pointer;
use crate::reduction::{Reduction, op_name};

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
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || {
            between_groups::reduce::<E>(mpi, comm, out.at(input), out.address, op, Share::All)
        });
    }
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
    let comm = mpi.intracomm(comm)?;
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
    let comm = mpi.intracomm(comm)?;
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
    let comm = mpi.comm(comm)?;
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || {
            between_groups::reduce::<E>(
                mpi,
                comm,
                out.at(input),
                out.address,
                op,
                Share::Root(root),
            )
        });
    }
    let reduction = Reduction::new(mpi, op, out)?;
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
    let counts = counts.get_all(comm.local().size())?;
    let out = (out, counts[comm.local().rank()], datatype).into();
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
    let counts = vec![out.count; comm.local().size()];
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
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || {
            between_groups::reduce::<E>(
                mpi,
                comm.clone(),
                whole.at(input),
                out.address,
                op,
                Share::Parts(counts),
            )
        });
    }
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

pub fn register(
    mpi: Mpi,
    function: Option<UserFunction>,
    commutes: c_int,
    op: Pointer<usize>,
) -> Outcome {
    op.set(
        mpi.ops.add(UserOperation {
            function: function
                .ok_or_else(|| Class::Arg.because("the function is null"))?
                .into(),
            borrowers: Rc::default(),
            commutes: commutes != 0,
        }),
    )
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
    let handle = op.get()?;
    if mpi.ops.with(handle, |_| ()).is_none() || mpi.is_retired(handle) {
        return Err(wrong_op(mpi, handle, "cannot be freed"));
    }
    mpi.retire(handle);
    op.set(OP_NULL)
}
