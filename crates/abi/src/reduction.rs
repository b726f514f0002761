//! Operations, and the collectives that apply them.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{
    Combine, Communicator, Element, Engine, Operation, Parts, RawSpan, RawSpanMut, Reducer, Span,
    SpanMut,
};

use crate::buffer::{self, Address, Buffer, Direction};
use crate::datatype::{DATATYPE_NULL, Type};
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{self, Pending};
use crate::state::{self, Mpi};

const OP_NULL: usize = 0x20;

/// `MPI_User_function`: sets the second array to the first combined with the second.
pub type UserFunction = unsafe extern "C" fn(*mut u8, *mut u8, *mut c_int, *mut usize);

unsafe extern "C" {
    safe fn rmpi_native_reduction(op: usize, datatype: usize) -> Option<UserFunction>;
}

#[inline(always)]
fn predefined(op: usize) -> Operation {
    match op {
        0x21 => Operation::Sum,
        0x22 => Operation::Min,
        0x23 => Operation::Max,
        0x24 => Operation::Prod,
        0x28 => Operation::BitAnd,
        0x29 => Operation::BitOr,
        0x2a => Operation::BitXor,
        0x30 => Operation::And,
        0x31 => Operation::Or,
        0x32 => Operation::Xor,
        0x38 => Operation::MinLoc,
        0x39 => Operation::MaxLoc,
        _ => Operation::Custom,
    }
}

/// One rank's arguments to a reduction.
struct Reduction {
    reducer: Reducer,
    /// What the reducer calls, unless it is built in.
    combine: Option<Rc<Combine<'static>>>,
    datatype: usize,
}

impl Reduction {
    #[inline(always)]
    fn new(mpi: Mpi, op: usize, datatype: usize) -> Outcome<Self> {
        let kind = mpi
            .predefined_types
            .get(datatype.wrapping_sub(DATATYPE_NULL))
            .and_then(Option::as_ref);
        let operation = predefined(op);
        match kind.and_then(|kind| kind.reducers.get(operation as usize)) {
            Some(&Some(reducer)) => Ok(Self {
                reducer,
                combine: None,
                datatype,
            }),
            _ => Self::through_c(mpi, operation, op, datatype),
        }
    }

    #[cold]
    fn through_c(mpi: Mpi, operation: Operation, op: usize, datatype: usize) -> Outcome<Self> {
        let kind = mpi.committed(datatype)?;
        let function = mpi
            .ops
            .get(op)
            .or_else(|| rmpi_native_reduction(op, datatype));
        let function = function.ok_or_else(|| {
            Class::Op.because(format_args!("{op:#x} is no operation on this datatype"))
        })?;
        let layout = kind.clone();
        let combine: Rc<Combine> = Rc::new(move |out, left, right| {
            if let Err(failure) = apply(function, datatype, &layout, out, left, right) {
                state::abort(format!(": {}", failure.0.words), 1);
            }
        });
        // SAFETY: the function stays beside the reducer, and goes with it into any request.
        let reducer = unsafe {
            Reducer::lent(
                operation,
                kind.element.unwrap_or(Element::OPAQUE),
                kind.size,
                &*combine,
            )
        };
        Ok(Self {
            reducer,
            combine: Some(combine),
            datatype,
        })
    }

    /// The output, and the input unless that is the output too.
    #[inline(always)]
    fn buffers(
        &self,
        mpi: Mpi,
        input: Address,
        out: Address,
        count: c_int,
    ) -> Outcome<(Buffer, RawSpan, Buffer)> {
        let out = Buffer::new(mpi, out, count, self.datatype)?;
        if input.is_in_place() {
            return Ok((Buffer::NONE, out.bytes.span(), out));
        }
        let input = Buffer::new(mpi, input, count, self.datatype)?;
        let bytes = input.bytes.span();
        Ok((input, bytes, out))
    }
}

/// Runs a C function on packed elements. It wants them laid out as the datatype says, and works in place.
fn apply(
    function: UserFunction,
    mut datatype: usize,
    kind: &Type,
    out: SpanMut,
    left: Span,
    right: Span,
) -> Outcome {
    let count = out.len().checked_div(kind.size).unwrap_or(0);
    // SAFETY: both hold `count` elements of the datatype, which is what the standard gives such a function.
    let mut call = |left: *mut u8, right: *mut u8| unsafe {
        function(left, right, &mut (count as c_int), &mut datatype)
    };
    if kind.is_dense && left.as_ptr() != out.span().as_ptr() {
        out.copy_from(right);
        call(left.as_ptr().cast_mut(), out.as_ptr());
        return Ok(());
    }
    // The function may touch the padding that a struct has after its data, and expects its alignment.
    let (first, end) = kind.true_bounds(count);
    let (first, end) = (first & !15, end.saturating_add(kind.extent.abs()));
    let spread = |packed: Span| {
        let (memory, bytes) = buffer::allocate(end.abs_diff(first))?;
        // SAFETY: the bounds cover `count` elements, and the vector outlives the address. The span is only read.
        let (address, packed) = unsafe {
            (
                Address::within(bytes.as_ptr(), first),
                SpanMut::new(packed.as_ptr().cast_mut(), packed.len()),
            )
        };
        address.transfer(kind, (0, count), packed, Direction::Unpack);
        Outcome::Ok((memory, address))
    };
    let ((_left_memory, left), (_right_memory, right)) = (spread(left)?, spread(right)?);
    call(left.as_ptr(), right.as_ptr());
    right.transfer(kind, (0, count), out, Direction::Pack);
    Ok(())
}

/// A reduction that gives every rank as much as it put in.
#[inline(always)]
fn reduce_all(
    mpi: Mpi,
    (input, out, count): (Address, Address, c_int),
    reduction: Reduction,
    comm: usize,
    algorithm: impl FnOnce(
        &mut Engine,
        &Communicator,
        RawSpan,
        RawSpanMut,
        Reducer,
    ) -> rmpi_engine::Result<()>,
) -> Outcome {
    let (comm, (_input, bytes, out)) =
        (mpi.comm(comm)?, reduction.buffers(mpi, input, out, count)?);
    let (target, reducer) = (out.bytes, reduction.reducer);
    mpi.call(
        #[inline(always)]
        |engine| algorithm(engine, &comm.inner, bytes, target, reducer),
    )
    .map(|()| out.unpack_all())
}

fn reduce_scatter(
    mpi: Mpi,
    input: Address,
    out: Address,
    count_of: impl Fn(usize) -> Outcome<c_int>,
    reduction: Reduction,
    comm: usize,
) -> Outcome {
    let (comm, kind) = (mpi.comm(comm)?, mpi.committed(reduction.datatype)?);
    let counts = (0..comm.inner.size())
        .map(|rank| failure::count(count_of(rank)?))
        .collect::<Outcome<Vec<usize>>>()?;
    let all = Buffer::counted(
        mpi,
        if input.is_in_place() { out } else { input },
        counts.iter().sum(),
        reduction.datatype,
    )?;
    let (_memory, bytes) = if input.is_in_place() {
        all.snapshot()?
    } else {
        (Vec::new(), all.bytes.span())
    };
    let (out, parts) = (
        Buffer::counted(mpi, out, counts[comm.inner.rank()], reduction.datatype)?,
        Parts::packed(counts.iter().map(|count| count * kind.size)),
    );
    mpi.call(|engine| {
        engine.reduce_scatter(&comm.inner, bytes, &parts, out.bytes, reduction.reducer)
    })
    .map(|()| out.unpack_all())
}

functions! { mpi;
    fn MPI_Allreduce(input: Address, out: Address, count: c_int, datatype: usize, op: usize, comm: usize) on comm {
        reduce_all(mpi, (input, out, count), Reduction::new(mpi, op, datatype)?, comm, Engine::allreduce)
    }

    fn MPI_Scan(input: Address, out: Address, count: c_int, datatype: usize, op: usize, comm: usize) on comm {
        reduce_all(mpi, (input, out, count), Reduction::new(mpi, op, datatype)?, comm, Engine::scan)
    }

    fn MPI_Exscan(input: Address, out: Address, count: c_int, datatype: usize, op: usize, comm: usize) on comm {
        // Rank 0 gets nothing, and need not have an output.
        let out = if mpi.comm(comm)?.inner.rank() == 0 && !input.is_in_place() { input } else { out };
        let (reduction, comm) = (Reduction::new(mpi, op, datatype)?, mpi.comm(comm)?);
        let (_input, bytes, out) = reduction.buffers(mpi, input, out, count)?;
        mpi.call(|engine| engine.exclusive_scan(&comm.inner, bytes, out.bytes, reduction.reducer))?;
        out.unpack(if comm.inner.rank() == 0 { 0 } else { usize::MAX });
        Ok(())
    }

    fn MPI_Iallreduce(input: Address, out: Address, count: c_int, datatype: usize, op: usize, comm: usize, request: Pointer<usize>) on comm {
        let (reduction, comm) = (Reduction::new(mpi, op, datatype)?, mpi.comm(comm)?);
        let (input, bytes, out) = reduction.buffers(mpi, input, out, count)?;
        request::issue(mpi, request, || {
            let started = mpi.call(|engine| engine.iallreduce(&comm.inner, bytes, out.bytes, reduction.reducer))?;
            Ok(Pending::reduction(started, &comm, input, out, reduction.combine))
        })
    }

    fn MPI_Reduce(input: Address, out: Address, count: c_int, datatype: usize, op: usize, root: c_int, comm: usize) on comm {
        let (reduction, comm) = (Reduction::new(mpi, op, datatype)?, mpi.comm(comm)?);
        let root = comm.rank(root, Class::Root)?;
        let (_input, bytes, out) = match root == comm.inner.rank() {
            true => reduction.buffers(mpi, input, out, count)?,
            false => Buffer::new(mpi, input, count, datatype).map(|input| (input.bytes.span(), input)).map(|(bytes, input)| (input, bytes, Buffer::NONE))?,
        };
        mpi.call(|engine| engine.reduce(&comm.inner, root, bytes, out.bytes, reduction.reducer)).map(|()| out.unpack_all())
    }

    fn MPI_Reduce_scatter(input: Address, out: Address, counts: Pointer<c_int>, datatype: usize, op: usize, comm: usize) on comm {
        reduce_scatter(mpi, input, out, |rank| counts.at(rank).get(), Reduction::new(mpi, op, datatype)?, comm)
    }

    fn MPI_Reduce_scatter_block(input: Address, out: Address, count: c_int, datatype: usize, op: usize, comm: usize) on comm {
        reduce_scatter(mpi, input, out, |_| Ok(count), Reduction::new(mpi, op, datatype)?, comm)
    }

    fn MPI_Reduce_local(input: Address, out: Address, count: c_int, datatype: usize, op: usize) {
        let (input, out) = (Buffer::new(mpi, input, count, datatype)?, Buffer::new(mpi, out, count, datatype)?);
        Reduction::new(mpi, op, datatype)?.reducer.combine(out.bytes, input.bytes.span(), out.bytes.span());
        out.unpack_all();
        Ok(())
    }

    // Lower ranks are always on the left, so it does not matter whether the function commutes.
    fn MPI_Op_create(function: Option<UserFunction>, _commutes: c_int, op: Pointer<usize>) {
        op.set(mpi.ops.add(function.ok_or_else(|| Class::Arg.because("the function is null"))?))
    }

    fn MPI_Op_free(op: Pointer<usize>) {
        mpi.ops.remove(op.get()?).ok_or_else(|| Class::Op.because("this is no operation that can be freed"))?;
        op.set(OP_NULL)
    }
}
