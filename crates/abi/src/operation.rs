//! The operations of reductions: which are predefined, and how a C function is applied.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Operation, RecvBuffer, Span, SpanMut};

use crate::buffer::Address;
use crate::callback::{Destructor, Operator, StatefulOperator};
use crate::datatype::Type;
use crate::failure::Outcome;
use crate::scratch::{self, Scratch};

const BLOCK_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub struct UserOperation {
    pub function: Rc<UserFunction>,
    pub commutes: bool,
    /// Each persistent request that will pass its handle again holds a clone.
    pub borrowers: Rc<()>,
}

pub enum UserFunction {
    Ordinary(Operator<c_int>),
    Large(Operator<i64>),
    /// The last function frees the state.
    WithState(StatefulOperator, Address, Destructor),
}

impl Drop for UserFunction {
    fn drop(&mut self) {
        if let Self::WithState(_, state, destroy) = *self {
            // SAFETY: the two were given together, and this is the last use of the state.
            unsafe { destroy(state) }
        }
    }
}

impl From<Operator<c_int>> for UserFunction {
    fn from(function: Operator<c_int>) -> Self {
        Self::Ordinary(function)
    }
}

impl From<Operator<i64>> for UserFunction {
    fn from(function: Operator<i64>) -> Self {
        Self::Large(function)
    }
}

// SAFETY: it is so in `native.c`, and takes any two numbers.
unsafe extern "C" {
    /// The function in `native.c` for a predefined operation on a type that Rust lacks.
    #[link_name = "rmpi_native_reduction"]
    pub safe fn native(op: usize, datatype: usize) -> Option<Operator<c_int>>;
}

/// Defines the look-ups of the predefined operations from one list.
macro_rules! predefined {
    ($($handle:literal $name:literal $operation:ident,)*) => {
        #[inline(always)]
        pub fn of_handle(op: usize) -> Operation {
            match op {
                $($handle => Operation::$operation,)*
                _ => Operation::Custom,
            }
        }

        pub fn predefined_name(op: usize) -> Option<&'static str> {
            match op {
                $($handle => Some($name),)*
                _ => None,
            }
        }
    };
}

predefined! {
    0x20 "MPI_OP_NULL" Custom,
    0x21 "MPI_SUM" Sum,
    0x22 "MPI_MIN" Min,
    0x23 "MPI_MAX" Max,
    0x24 "MPI_PROD" Prod,
    0x28 "MPI_BAND" BitAnd,
    0x29 "MPI_BOR" BitOr,
    0x2a "MPI_BXOR" BitXor,
    0x30 "MPI_LAND" And,
    0x31 "MPI_LOR" Or,
    0x32 "MPI_LXOR" Xor,
    0x38 "MPI_MINLOC" MinLoc,
    0x39 "MPI_MAXLOC" MaxLoc,
    0x3c "MPI_REPLACE" Custom,
    0x3d "MPI_NO_OP" Custom,
}

/// Sets `out` to `left` combined with `right`, all of them packed elements of `datatype`. The C
/// function wants them laid out as the datatype says, and overwrites its right operand.
pub fn apply(
    function: &UserFunction,
    mut type_handle: usize,
    datatype: &Type,
    out: SpanMut,
    left: Span,
    right: Span,
) -> Outcome {
    let count = out.len().checked_div(datatype.size()).unwrap_or(0);
    // SAFETY: both hold `count` elements of the datatype, as the standard promises such a function.
    let mut call = |left: *const u8, right: *mut u8, count: usize| unsafe {
        let left = left.cast_mut();
        match *function {
            UserFunction::WithState(function, state, _) => {
                function(left, right, count as i64, type_handle, state)
            }
            UserFunction::Ordinary(function) => {
                function(left, right, &mut (count as c_int), &mut type_handle)
            }
            UserFunction::Large(function) => {
                function(left, right, &mut (count as i64), &mut type_handle)
            }
        }
    };
    if !datatype.is_dense() || count == 0 {
        let left = Operand::new(datatype, count, left)?;
        let right = Operand::new(datatype, count, right)?;
        for first in (0..count).step_by(c_int::MAX as usize) {
            let offset = first as isize * datatype.extent();
            call(
                left.base.wrapping_offset(offset),
                right.base.wrapping_offset(offset),
                (count - first).min(c_int::MAX as usize),
            );
        }
        right.elements.readable().pack(0, out);
        return Ok(());
    }
    // A block at a time, so that the function finds each copy in the level-1 cache.
    let block_bytes = BLOCK_BYTES.next_multiple_of(datatype.size());
    // A type made of MPI_BYTE may stand for any struct of its size.
    let alignment = scratch::ALIGNMENT.min(1 << datatype.size().trailing_zeros());
    let needs_copy =
        left.as_ptr() == out.span().as_ptr() || !left.as_ptr().addr().is_multiple_of(alignment);
    let spare = Scratch::new(if needs_copy {
        block_bytes.min(out.len())
    } else {
        0
    })?;
    for start in (0..out.len()).step_by(block_bytes) {
        let block = start..out.len().min(start + block_bytes);
        let mut left = left.part(block.clone());
        if needs_copy {
            spare.bytes.copy_from(left);
            left = spare.bytes.span();
        }
        let out = out.part(block.clone());
        out.copy_from(right.part(block));
        call(left.as_ptr(), out.as_ptr(), out.len() / datatype.size());
    }
    Ok(())
}

/// Elements that have been unpacked into scratch memory.
struct Operand<'a> {
    _memory: Scratch,
    /// `elements` points to its layout.
    _datatype: &'a Type,
    base: *mut u8,
    elements: RecvBuffer,
}

impl<'a> Operand<'a> {
    fn new(datatype: &'a Type, count: usize, packed: Span) -> Outcome<Self> {
        let bounds = datatype.true_bounds(count);
        // The function expects a struct's alignment, and may touch the padding after its data.
        let start = bounds.start & !(scratch::ALIGNMENT as isize - 1);
        let end = bounds
            .end
            .saturating_add(datatype.extent().saturating_abs());
        let memory = Scratch::new(end.abs_diff(start))?;
        let base = memory.bytes.as_ptr().wrapping_offset(start.wrapping_neg());
        // SAFETY: the memory covers the elements' bounds. It and the type are kept beside them.
        let elements = unsafe { RecvBuffer::new(base, count, &datatype.layout) }
            .expect("the elements are no larger than their packed bytes");
        elements.unpack(0, packed);
        Ok(Self {
            _memory: memory,
            _datatype: datatype,
            base,
            elements,
        })
    }
}
