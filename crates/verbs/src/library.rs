//! Finds the functions of libibverbs.

use std::ffi::{CStr, CString, c_void};
use std::ops::Deref;

use nix::libc;
use rmpi_control::system;

use crate::sys::{Functions, IBV_FORK_UNNEEDED};

const SONAME: &CStr = c"libibverbs.so.1";

/// libibverbs, ready to be called. It is never unloaded.
#[derive(Clone, Copy)]
pub struct Library(Functions);

impl Library {
    /// Loads the system's library. Its functions are looked up in the global scope, so a preloaded one comes first.
    pub fn load() -> Result<Self, String> {
        let failure = system::load_library(SONAME, libc::RTLD_GLOBAL).err();
        let address_of = |name: &str| {
            let name = CString::new(name).unwrap_or_default();
            // SAFETY: the name is a C string.
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
        };
        // SAFETY: these names are libibverbs' own.
        unsafe { Self::with(address_of) }.map_err(|missing| {
            format!(
                "cannot load libibverbs: {}\n  Install libibverbs1 and ibverbs-providers (rdma-core), or pass \
                 --transport shm,tcp.",
                failure.unwrap_or(missing)
            )
        })
    }

    /// Whether a forked child gets registered pages. Otherwise the library hides them, and all else on those pages.
    pub fn is_fork_safe(&self) -> bool {
        // SAFETY: the call takes nothing.
        let is_unneeded =
            |status: unsafe extern "C" fn() -> _| unsafe { status() } == IBV_FORK_UNNEEDED;
        self.ibv_is_fork_initialized.is_some_and(is_unneeded)
    }

    /// The library whose functions `address_of` gives by name.
    ///
    /// # Safety
    /// An address must be null, or that of the libibverbs function of that name.
    pub unsafe fn with(address_of: impl Fn(&str) -> *mut c_void) -> Result<Self, String> {
        // SAFETY: the caller's.
        let functions = unsafe { Functions::find(address_of) };
        functions
            .map(Self)
            .map_err(|name| format!("it has no {name}"))
    }
}

impl Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.0
    }
}
