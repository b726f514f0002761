//! The predefined operations of accumulates, in a form that a target can find by number and run on any thread.

use std::ffi::c_int;
use std::sync::OnceLock;

use rmpi_engine::{Combine, RawSpanMut, Reducer};
use rustc_hash::FxHashMap;

use crate::callback::Operator;
use crate::constants::{OP_NULL, REPLACE};
use crate::datatype::Type;
use crate::operation;

/// What a function of `native.c` gets at a time.
const BLOCK_BYTES: usize = 1024;

struct Kernels(FxHashMap<u16, Reducer>);

// SAFETY: each reducer is built in, or has a function of `aligned`, which has no state.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

static KERNELS: OnceLock<Kernels> = OnceLock::new();

/// The low bytes of two predefined handles.
#[inline(always)]
pub fn code(op: usize, datatype: usize) -> u16 {
    u16::from_le_bytes([op as u8, datatype as u8])
}

/// It finds none before [`prepare`].
#[inline]
pub fn find(code: u16) -> Option<Reducer> {
    KERNELS.get()?.0.get(&code).copied()
}

pub fn prepare<'a>(predefined: impl Iterator<Item = &'a Type>) {
    let of_type = |datatype: &'a Type| {
        (OP_NULL..REPLACE)
            .filter_map(move |op| Some((code(op, datatype.basic?), reducer(op, datatype)?)))
    };
    KERNELS.get_or_init(|| Kernels(predefined.flat_map(of_type).collect()));
}

/// The bytes that an update takes for one element of a predefined type. They are one block, so a gap within it counts.
#[inline(always)]
pub fn element_bytes(datatype: &Type) -> usize {
    datatype.layout.bounds().len()
}

fn reducer(op: usize, datatype: &Type) -> Option<Reducer> {
    let (operation, bytes) = (operation::of_handle(op), element_bytes(datatype));
    let built_in = datatype.reducers.get(operation as usize).copied().flatten();
    built_in.filter(|_| bytes == datatype.size()).or_else(|| {
        let function = operation::native(op, datatype.basic?)?;
        let combine = Box::leak(aligned(function, bytes, datatype.extent() as usize));
        // SAFETY: the function is never freed.
        Some(unsafe { Reducer::lent(operation, datatype.checked_element(), bytes, combine) })
    })
}

/// Applies `function` to copies of the elements, since a window's need not be aligned, nor have their padding.
fn aligned(function: Operator<c_int>, bytes: usize, extent: usize) -> Box<Combine<'static>> {
    let step = if bytes == extent { BLOCK_BYTES } else { bytes };
    Box::new(move |out, left, right| {
        let mut blocks = [[0u128; BLOCK_BYTES / size_of::<u128>()]; 2];
        // SAFETY: the spans end before the blocks do.
        let [first, second] = blocks.each_mut().map(|it| unsafe { RawSpanMut::of(it) });
        for start in (0..out.len()).step_by(step) {
            let part = start..out.len().min(start + step);
            first.copy_from(left.part(part.clone()));
            second.copy_from(right.part(part.clone()));
            let mut count = (part.len() / bytes) as c_int;
            // SAFETY: both blocks hold so many aligned elements, and these functions ignore the datatype.
            unsafe { function(first.as_ptr(), second.as_ptr(), &mut count, &mut 0) };
            out.part(part.clone())
                .copy_from(second.part(0..part.len()).span());
        }
    })
}
