//! Operations, and the collectives that apply them.

use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{
    Blocking, Combine, Communicator, Element, Engine, NonBlocking, Parts, RawSpan, RawSpanMut,
    Reducer,
};

use crate::buffer::{Address, Elements};
use crate::constants::OP_NULL;
use crate::entry::{self, Cause, functions};
use crate::failure::{self, Class, Outcome};
use crate::operation::{self, UserFunction};
use crate::packed::{Access, Packed};
use crate::pointer::Pointer;
use crate::request::{Kept, Pending, Role};
use crate::scratch::Scratch;
use crate::state::Mpi;

/// An operation on a datatype.
struct Reduction {
    reducer: Reducer,
    /// What the reducer calls, unless it is built in.
    combine: Option<Rc<Combine<'static>>>,
}

impl Reduction {
    #[inline(always)]
    fn new(mpi: Mpi, op: usize, datatype: usize) -> Outcome<Self> {
        let built_in = mpi
            .predefined_type(datatype)
            .and_then(|datatype| datatype.reducers.get(operation::of_handle(op) as usize));
        match built_in {
            Some(&Some(reducer)) => Ok(Self {
                reducer,
                combine: None,
            }),
            _ => Self::through_c(mpi, op, datatype),
        }
    }

    #[cold]
    fn through_c(mpi: Mpi, op: usize, type_handle: usize) -> Outcome<Self> {
        let datatype = mpi.committed(type_handle)?;
        let function = mpi
            .ops
            .get(op)
            .or_else(|| operation::native(op, type_handle));
        let function = function.ok_or_else(|| {
            Class::Op.because(format_args!("{op:#x} is no operation on this datatype"))
        })?;
        let element = datatype.element.unwrap_or(Element::OPAQUE);
        let size = datatype.size();
        let combine: Rc<Combine> = Rc::new(move |out, left, right| {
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
}

/// One rank's buffers in a reduction.
struct Operands {
    /// In place, this is a view of `out`.
    input: Packed,
    out: Packed,
}

impl Operands {
    /// `out` has the count and the type of `input`.
    #[inline(always)]
    fn new(mpi: Mpi, input: Elements, out: Address) -> Outcome<Self> {
        let out = Elements {
            address: out,
            ..input
        };
        if input.address.is_in_place() {
            let out = mpi.packed(out, Access::Read)?;
            let input = Packed::uncopied(out.bytes, out.element);
            return Ok(Self { input, out });
        }
        let out = mpi.packed(out, Access::Overwrite)?;
        let input = mpi.packed(input, Access::Read)?;
        Ok(Self { input, out })
    }
}

/// A reduction that gives every rank as much as it put in.
#[inline(always)]
fn reduce_all(
    mpi: Mpi,
    input: Elements,
    out: Address,
    op: usize,
    comm: usize,
    algorithm: impl FnOnce(
        &mut Engine,
        &Arc<Communicator>,
        RawSpan,
        RawSpanMut,
        Reducer,
    ) -> rmpi_engine::Result<()>,
) -> Outcome {
    let reduction = Reduction::new(mpi, op, input.datatype)?;
    let comm = mpi.comm(comm)?;
    let Operands { input, out } = Operands::new(mpi, input, out)?;
    // The closure takes copies, so that their owners can stay in registers.
    let input_bytes = input.bytes.span();
    let out_bytes = out.bytes;
    let reducer = reduction.reducer;
    mpi.call(
        #[inline(always)]
        |engine| algorithm(engine, &comm.inner, input_bytes, out_bytes, reducer),
    )?;
    out.unpack();
    Ok(())
}

fn reduce_scatter(
    mpi: Mpi,
    input: Address,
    out: Address,
    count_of: impl Fn(usize) -> Outcome<c_int>,
    datatype: usize,
    op: usize,
    comm: usize,
) -> Outcome {
    let reduction = Reduction::new(mpi, op, datatype)?;
    let comm = &mpi.comm(comm)?.inner;
    let element_bytes = mpi.committed(datatype)?.size();
    let counts = (0..comm.size())
        .map(|rank| failure::count(count_of(rank)?))
        .collect::<Outcome<Vec<usize>>>()?;
    let source = if input.is_in_place() { out } else { input };
    let all = mpi.packed_large(source, counts.iter().sum(), datatype, Access::Read)?;
    // In place, the result would overwrite input that is still needed.
    let copy = if input.is_in_place() && !all.is_copy() {
        Some(Scratch::copy_of(all.bytes.span())?)
    } else {
        None
    };
    let input = copy.as_ref().map_or(all.bytes, |copy| copy.bytes).span();
    let out = mpi.packed_large(out, counts[comm.rank()], datatype, Access::Overwrite)?;
    let parts = Parts::packed(counts.iter().map(|count| count * element_bytes));
    mpi.call(|engine| {
        engine.reduce_scatter::<Blocking>(comm, input, &parts, out.bytes, reduction.reducer)
    })?;
    out.unpack();
    Ok(())
}

functions!(
    #[errors_to(comm)]
    fn MPI_Allreduce(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
        comm: usize,
    ) -> Outcome {
        let input = input.elements(count, datatype);
        reduce_all(mpi, input, out, op, comm, Engine::allreduce::<Blocking>)
    }

    #[errors_to(comm)]
    fn MPI_Scan(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
        comm: usize,
    ) -> Outcome {
        let input = input.elements(count, datatype);
        reduce_all(mpi, input, out, op, comm, Engine::scan::<Blocking>)
    }

    #[errors_to(comm)]
    fn MPI_Exscan(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
        comm: usize,
    ) -> Outcome {
        let comm = &mpi.comm(comm)?.inner;
        let reduction = Reduction::new(mpi, op, datatype)?;
        // Rank 0 gets no result and need not pass an output, so its input stands in for one.
        let has_result = comm.rank() > 0;
        let out = if has_result || input.is_in_place() {
            out
        } else {
            input
        };
        let Operands { input, out } = Operands::new(mpi, input.elements(count, datatype), out)?;
        mpi.call(|engine| {
            engine.exclusive_scan::<Blocking>(
                comm,
                input.bytes.span(),
                out.bytes,
                reduction.reducer,
            )
        })?;
        if has_result {
            out.unpack();
        }
        Ok(())
    }

    #[errors_to(comm)]
    fn MPI_Iallreduce(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
        comm: usize,
        request: Pointer<usize>,
    ) -> Outcome {
        let Reduction { reducer, combine } = Reduction::new(mpi, op, datatype)?;
        let comm = mpi.comm(comm)?;
        let Operands { input, out } = Operands::new(mpi, input.elements(count, datatype), out)?;
        mpi.issue(request, || {
            let started = mpi.call(|engine| {
                engine.allreduce::<NonBlocking>(&comm.inner, input.bytes.span(), out.bytes, reducer)
            })?;
            let kept = Box::new(Kept::Output {
                output: out,
                _input: input,
                _combine: combine,
            });
            Ok(Pending::new(started, Role::Collective, &comm, Some(kept)))
        })
    }

    #[errors_to(comm)]
    fn MPI_Reduce(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
        root: c_int,
        comm: usize,
    ) -> Outcome {
        let reduction = Reduction::new(mpi, op, datatype)?;
        let comm = mpi.comm(comm)?;
        let root = comm.checked_root(root)?;
        let input = input.elements(count, datatype);
        let Operands { input, out } = if root == comm.inner.rank() {
            Operands::new(mpi, input, out)?
        } else {
            Operands {
                input: mpi.packed(input, Access::Read)?,
                out: Packed::NONE,
            }
        };
        let input_bytes = input.bytes.span();
        mpi.call(|engine| {
            engine.reduce::<Blocking>(&comm.inner, root, input_bytes, out.bytes, reduction.reducer)
        })?;
        out.unpack();
        Ok(())
    }

    #[errors_to(comm)]
    fn MPI_Reduce_scatter(
        mpi: Mpi,
        input: Address,
        out: Address,
        counts: Pointer<c_int>,
        datatype: usize,
        op: usize,
        comm: usize,
    ) -> Outcome {
        let count_of = |rank| counts.at(rank).get();
        reduce_scatter(mpi, input, out, count_of, datatype, op, comm)
    }

    #[errors_to(comm)]
    fn MPI_Reduce_scatter_block(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
        comm: usize,
    ) -> Outcome {
        reduce_scatter(mpi, input, out, |_| Ok(count), datatype, op, comm)
    }

    fn MPI_Reduce_local(
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
        datatype: usize,
        op: usize,
    ) -> Outcome {
        let input = mpi.packed(input.elements(count, datatype), Access::Read)?;
        let out = mpi.packed(out.elements(count, datatype), Access::Read)?;
        let reduction = Reduction::new(mpi, op, datatype)?;
        reduction
            .reducer
            .combine(out.bytes, input.bytes.span(), out.bytes.span());
        out.unpack();
        Ok(())
    }

    // Lower ranks are always on the left, so it does not matter whether the function commutes.
    fn MPI_Op_create(
        mpi: Mpi,
        function: Option<UserFunction>,
        _commutes: c_int,
        op: Pointer<usize>,
    ) -> Outcome {
        let function = function.ok_or_else(|| Class::Arg.because("the function is null"))?;
        op.set(mpi.ops.add(function))
    }

    fn MPI_Op_free(mpi: Mpi, op: Pointer<usize>) -> Outcome {
        if mpi.ops.remove(op.get()?).is_none() {
            return Err(Class::Op.because("this is no operation that can be freed"));
        }
        op.set(OP_NULL)
    }
);
