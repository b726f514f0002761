//! Where the program has made the current call. C gives no file and line, so it is a place in the machine code.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;

use nix::libc;

/// How the names of the libraries begin that only pass a call on: `libmpi.so.12`, and MPICH's Fortran and C++ bindings. Their
/// tables for unwinding are known to be sound, and the program's are never used.
const BINDINGS: [&str; 6] = [
    "libmpi.so",
    "libmpich.so",
    "libmpifort",
    "libmpichfort",
    "libmpicxx",
    "libmpichcxx",
];

// SAFETY: native.c defines it so.
#[allow(improper_ctypes, reason = "C only passes the site on")]
unsafe extern "C" {
    safe fn rmpi_walk_callers(
        goes_on: extern "C" fn(u64, &mut Option<String>) -> c_int,
        site: &mut Option<String>,
    );
}

struct Search {
    address: u64,
    site: Option<String>,
}

/// "app+0x11e9", which `addr2line -e app 0x11e9` turns into a line. A place in mpi4py's module would tell nobody anything.
pub fn of_call() -> Option<String> {
    let mut site = None;
    rmpi_walk_callers(locate, &mut site);
    site.filter(|site| !site.starts_with("MPI."))
}

/// Leaves the place of a return address in `site`, and says whether that is only a binding.
extern "C" fn locate(address: u64, site: &mut Option<String>) -> c_int {
    let mut search = Search {
        // One byte back is within the call instruction.
        address: address.wrapping_sub(1),
        site: None,
    };
    // `dladdr` would wait for a thread that is in `dlopen`, whose constructors may be waiting for this thread's engine.
    // SAFETY: the pointer is to the `Search` that `visit` expects, and outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    *site = search.site;
    let is_binding = |site: &String| BINDINGS.iter().any(|it| site.starts_with(it));
    site.as_ref().is_some_and(is_binding).into()
}

/// # Safety
/// Only for `dl_iterate_phdr`, with a [`Search`] as its data.
unsafe extern "C" fn visit(
    file: *mut libc::dl_phdr_info,
    _size: usize,
    search: *mut c_void,
) -> c_int {
    // SAFETY: the loader describes a loaded file, with its name and so many segments.
    let (search, base, name, segments) = unsafe {
        let file = &*file;
        let segments = std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into());
        (
            &mut *search.cast::<Search>(),
            file.dlpi_addr,
            CStr::from_ptr(file.dlpi_name),
            segments,
        )
    };
    let offset = search.address.wrapping_sub(base);
    let holds = |it: &libc::Elf64_Phdr| {
        it.p_type == libc::PT_LOAD && offset.wrapping_sub(it.p_vaddr) < it.p_memsz
    };
    if !segments.iter().any(holds) {
        return 0;
    }
    // The program itself has no name here.
    let path = match name.to_string_lossy() {
        name if name.is_empty() => std::env::current_exe().unwrap_or_default(),
        name => Path::new(&*name).into(),
    };
    search.site = Some(format!(
        "{}+{offset:#x}",
        path.file_name().unwrap_or_default().display()
    ));
    1
}
