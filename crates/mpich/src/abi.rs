//! The functions of `libmpi_abi.so.1`. They have the names that this library exports, so the linker cannot bind them.
//! They are looked up when this library is loaded, in the file beside it.

#![allow(non_snake_case, non_upper_case_globals, clippy::too_many_arguments)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use nix::libc;

use crate::pointer::{Address, Pointer};
use crate::status::AbiStatus;

/// Each line gives a function its name here, its symbol and its signature.
macro_rules! import {
    ($($name:ident = $symbol:literal ($($parameter:ident: $type:ty),*) -> $returns:ty;)*) => {
        /// Relaxed is enough, since the loader finishes [`load`] before any thread can call this library.
        mod addresses {
            use super::{AtomicPtr, c_void};
            $(pub static $name: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());)*
        }

        static SYMBOLS: &[(&str, &AtomicPtr<c_void>)] = &[$((concat!($symbol, "\0"), &addresses::$name)),*];

        $(#[inline(always)]
        #[allow(dead_code)]
        pub fn $name($($parameter: $type),*) -> $returns {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $returns;
            // SAFETY: `load` has found the function, whose signature comes from the same table.
            unsafe { transmute::<*mut c_void, Function>(addresses::$name.load(Relaxed))($($parameter),*) }
        })*
    };
}

/// Adds the functions of `abi`'s `private.rs`.
macro_rules! with_private_imports {
    ($($standard:tt)*) => {
        import! {
            note_translation = "rmpi_note_translation" () -> ();
            create_op = "rmpi_create_op"
                (function: Address, state: Address, destroy: Address, commutes: c_int, op: Pointer<usize>) -> c_int;
            create_errhandler = "rmpi_create_errhandler" (function: Address, state: Address) -> usize;
            count_parts = "rmpi_count_parts" (comm: usize, is_among_neighbors: bool, side: usize) -> usize;
            refuse_extension = "rmpi_refuse_extension" (function: Pointer<c_char>) -> c_int;
            $($standard)*
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/imports.rs"));

#[used]
#[unsafe(link_section = ".init_array")]
static LOAD: extern "C" fn() = load;

extern "C" fn load() {
    // A search by name might find MPICH's own library of that ABI.
    let path = own_path().with_file_name("libmpi_abi.so.1");
    let path = CString::new(path.into_os_string().into_vec()).unwrap_or_default();
    // SAFETY: the path is a C string, and the library is rmpi's.
    let library = or_exit(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) });
    for (symbol, address) in SYMBOLS {
        // SAFETY: the library is open, and the name ends with a zero.
        let found = unsafe { libc::dlsym(library, symbol.as_ptr().cast()) };
        address.store(or_exit(found), Relaxed);
    }
    note_translation();
}

/// The file of this library, and not a link to it.
fn own_path() -> std::path::PathBuf {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the address is in a loaded library, so the call succeeds and gives that one's name.
    let name = unsafe {
        libc::dladdr(load as *const c_void, info.as_mut_ptr());
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// Checks what `dlopen` or `dlsym` has just returned.
fn or_exit(found: *mut c_void) -> *mut c_void {
    if found.is_null() {
        // SAFETY: the call has failed, so there is a message.
        let error = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
        eprintln!(
            "rmpi: {error}\n  libmpi.so.12 needs the libmpi_abi.so.1 of the same installation beside it."
        );
        std::process::exit(1);
    }
    found
}
