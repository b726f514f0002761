//! Memory that stays registered with the network adapter.

use std::alloc::{self, Layout};

use rmpi_engine::RawSpanMut;

use crate::entry::functions;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::state::Mpi;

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

functions!(
    fn MPI_Alloc_mem(mpi: Mpi, size: isize, _info: usize, pointer: Pointer<*mut u8>) -> Outcome {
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

    fn MPI_Free_mem(mpi: Mpi, memory: *mut u8) -> Outcome {
        if memory.is_null() {
            return Ok(());
        }
        let unknown = || Class::Arg.because("this is not from MPI_Alloc_mem");
        let size = mpi.allocations.borrow_mut().remove(&memory.addr());
        let layout = size.and_then(layout).ok_or_else(unknown)?;
        let mut engine = mpi.engine().map_err(|_| unknown())?;
        // SAFETY: `MPI_Alloc_mem` made it with this layout, and it has just left the table.
        unsafe {
            engine.forget_registered(RawSpanMut::new(memory, layout.size()));
            alloc::dealloc(memory, layout);
        }
        Ok(())
    }
);
