//! Memory that stays registered with the network adapter, and addresses as numbers.

use std::alloc::{self, Layout};

use rmpi_engine::RawSpanMut;

use crate::buffer::Address;
use crate::call::Mpi;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

const PAGE_BYTES: usize = 4096;
const CACHE_LINE_BYTES: usize = 64;

fn layout(bytes: usize) -> Option<Layout> {
    let alignment = if bytes < PAGE_BYTES {
        CACHE_LINE_BYTES
    } else {
        PAGE_BYTES
    };
    Layout::from_size_align(bytes.max(1), alignment).ok()
}

pub fn alloc_mem(mpi: Mpi, size: i64, _info: usize, pointer: Pointer<*mut u8>) -> Outcome {
    let Some(layout) = usize::try_from(size).ok().and_then(layout) else {
        return Err(Class::Arg.because(format_args!("the size is {size}")));
    };
    let size = size as usize;
    // SAFETY: the layout's size is not zero.
    let memory = unsafe { alloc::alloc(layout) };
    if memory.is_null() {
        return Err(Class::NoMem.because(format_args!("there is no memory for {size} bytes")));
    }
    mpi.allocations.borrow_mut().insert(memory.addr(), size);
    if size >= PAGE_BYTES {
        // SAFETY: the memory stays until `MPI_Free_mem`, which deregisters it first.
        let span = unsafe { RawSpanMut::new(memory, size) };
        // Past the lock limit it is ordinary memory, which is all that the standard promises.
        let _ = mpi.call(|engine| engine.keep_registered(span));
    }
    pointer.set(memory)
}

pub fn free_mem(mpi: Mpi, memory: Address) -> Outcome {
    let memory = memory.as_ptr();
    if memory.is_null() {
        return Ok(());
    }
    let size = mpi.allocations.borrow_mut().remove(&memory.addr());
    let layout = size
        .and_then(layout)
        .ok_or_else(|| Class::Arg.because("this is not from MPI_Alloc_mem"))?;
    // SAFETY: `MPI_Alloc_mem` made it with this layout, and it has just left the table.
    let span = unsafe { RawSpanMut::new(memory, layout.size()) };
    mpi.between_calls(|engine| engine.forget_registered(span))?;
    // SAFETY: as above.
    unsafe { alloc::dealloc(memory, layout) };
    Ok(())
}

pub fn get_address(location: Address, address: Pointer<i64>) -> Outcome {
    address.set(location.as_ptr().expose_provenance() as i64)
}

pub fn aint_add(base: i64, displacement: i64) -> i64 {
    base.wrapping_add(displacement)
}

pub fn aint_diff(first: i64, second: i64) -> i64 {
    first.wrapping_sub(second)
}
