//! Where the program has made the current call. C gives no file and line, so it is a place in the machine code.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;

use nix::libc;

// SAFETY: native.c defines it so.
unsafe extern "C" {
    /// The address that this thread's outermost frame in this library returns to, or null.
    safe fn rmpi_return_address() -> *const c_void;
}

struct Search {
    address: u64,
    site: Option<String>,
}

/// "app+0x11e9", which `addr2line -e app 0x11e9` turns into a line.
pub fn of_call() -> Option<String> {
    let mut search = Search {
        // One byte back is within the call instruction.
        address: (rmpi_return_address().addr() as u64).checked_sub(1)?,
        site: None,
    };
    // `dladdr` would wait for a thread that is in `dlopen`, whose constructors may be waiting for this thread's engine.
    // SAFETY: the pointer is to the `Search` that `visit` expects, and outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.site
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
