//! Starting, ending, and the questions that need no communicator. Several may be asked before `MPI_Init`.

use std::alloc::{self, Layout};
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use rmpi_engine::{Element, Engine, RawSpanMut, system};

use crate::communicator::{COMM_NULL, Comm};
use crate::datatype;
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::state::{self, Funneled, STATE, State, Table};

const THREAD_FUNNELED: c_int = 1024;
const PAGE_BYTES: usize = 4096;

static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn rmpi_buffer_lines();
}

fn init(required: c_int) -> Outcome<c_int> {
    let mut engine = Engine::join()?;
    rmpi_buffer_lines();
    let ((rank, size), thread_level) = (engine.place(), required.clamp(0, THREAD_FUNNELED));
    let predefined_types = datatype::predefined();
    let dense = |index: usize| match &predefined_types[index] {
        Some(kind) if kind.is_dense => (kind.size, kind.element.unwrap_or(Element::OPAQUE)),
        _ => (0, Element::OPAQUE),
    };
    let state = State {
        world: Comm::new(engine.predefined(0..size), None, None),
        alone: Comm::new(engine.predefined(rank..rank + 1), None, None),
        engine: engine.into(),
        dense_types: std::array::from_fn(dense),
        predefined_types,
        thread_level,
        comms: Table::new(),
        groups: Table::new(),
        types: Table::new(),
        ops: Table::new(),
        requests: Table::new(),
        detached: Default::default(),
        allocations: Default::default(),
    };
    STATE.get_or_init(|| Funneled(state));
    Ok(thread_level)
}

/// Defines exported functions that work without the state.
macro_rules! anytime {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> c_int {
            state::code(stringify!($name), COMM_NULL, $body)
        }
    )*};
}

fn error_words(code: c_int) -> Outcome<&'static str> {
    failure::describe(code)
        .ok_or_else(|| Class::Arg.because(format_args!("{code} is no error code")))
}

anytime! {
    fn MPI_Init(_argc: *mut c_int, _argv: *mut c_void) {
        init(0).map(drop)
    }

    fn MPI_Init_thread(_argc: *mut c_int, _argv: *mut c_void, required: c_int, provided: Pointer<c_int>) {
        init(required).and_then(|level| provided.set(level))
    }

    fn MPI_Initialized(flag: Pointer<c_int>) {
        flag.set(STATE.get().is_some().into())
    }

    fn MPI_Finalized(flag: Pointer<c_int>) {
        // Relaxed: it pairs with nothing, as only the flag itself is shared.
        flag.set(IS_FINALIZED.load(Ordering::Relaxed).into())
    }

    fn MPI_Get_version(version: Pointer<c_int>, subversion: Pointer<c_int>) {
        version.set(5).and(subversion.set(0))
    }

    fn MPI_Abi_get_version(major: Pointer<c_int>, minor: Pointer<c_int>) {
        major.set(1).and(minor.set(0))
    }

    fn MPI_Get_library_version(text: Pointer<c_char>, length: Pointer<c_int>) {
        text.set_text(concat!("rmpi ", env!("CARGO_PKG_VERSION")), 8192, length)
    }

    fn MPI_Get_processor_name(name: Pointer<c_char>, length: Pointer<c_int>) {
        name.set_text(&system::hostname(), 256, length)
    }

    fn MPI_Error_string(code: c_int, text: Pointer<c_char>, length: Pointer<c_int>) {
        error_words(code).and_then(|words| text.set_text(words, 512, length))
    }

    fn MPI_Error_class(code: c_int, class: Pointer<c_int>) {
        error_words(code).and_then(|_| class.set(code))
    }

    // It is for profiling libraries, and the standard has the MPI library itself do nothing.
    fn MPI_Pcontrol(_level: c_int) {
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn MPI_Abort(_comm: usize, status: c_int) -> c_int {
    // A status of zero would hide the failure.
    state::abort(
        format!(" called MPI_Abort with status {status}"),
        if status as u8 == 0 { 1 } else { status },
    )
}

#[unsafe(no_mangle)]
extern "C" fn MPI_Wtime() -> f64 {
    system::clock_ns() as f64 / 1e9
}

#[unsafe(no_mangle)]
extern "C" fn MPI_Wtick() -> f64 {
    nix::time::ClockId::CLOCK_MONOTONIC
        .res()
        .map_or(1e-9, |tick| std::time::Duration::from(tick).as_secs_f64())
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(
        bytes.max(1),
        if bytes < PAGE_BYTES { 64 } else { PAGE_BYTES },
    )
    .ok()
}

functions! { mpi;
    fn MPI_Query_thread(provided: Pointer<c_int>) {
        provided.set(mpi.thread_level)
    }

    fn MPI_Finalize() {
        mpi.call(Engine::finalize)?;
        // Relaxed: see `MPI_Finalized`.
        IS_FINALIZED.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn MPI_Alloc_mem(size: isize, _info: usize, pointer: Pointer<*mut u8>) {
        let layout = usize::try_from(size).ok().and_then(layout).ok_or_else(|| Class::Arg.because(format_args!("the size is {size}")))?;
        // SAFETY: the layout's size is not zero.
        let memory = unsafe { alloc::alloc(layout) };
        if memory.is_null() {
            return Err(Class::NoMem.because(format_args!("there is no memory for {size} bytes")));
        }
        mpi.allocations.borrow_mut().insert(memory.addr(), size as usize);
        if size as usize >= PAGE_BYTES {
            // SAFETY: it only names the memory to the adapter, and `MPI_Free_mem` takes that back.
            let span = unsafe { RawSpanMut::new(memory, size as usize) };
            // Past the lock limit it is ordinary memory, which is all that the standard promises.
            let _ = mpi.call(|engine| engine.keep_registered(span));
        }
        pointer.set(memory)
    }

    fn MPI_Free_mem(memory: *mut u8) {
        let bytes = mpi.allocations.borrow_mut().remove(&memory.addr());
        let (Some(layout), Ok(mut engine)) = (bytes.and_then(layout), mpi.engine.try_borrow_mut()) else {
            return if memory.is_null() { Ok(()) } else { Err(Class::Arg.because("this is not from MPI_Alloc_mem")) };
        };
        // SAFETY: `MPI_Alloc_mem` made it with this layout, and it has just left the table.
        unsafe {
            engine.forget_registered(RawSpanMut::new(memory, layout.size()));
            alloc::dealloc(memory, layout);
        }
        Ok(())
    }
}
