//! The primitives under the queues, the sleep flag, the boards and CMA. The model check compiles those files again on loom's.

use std::sync::atomic::compiler_fence;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};

use nix::libc;
use rmpi_control::system::membarrier;

pub use crate::tuning::SHM_SLOTS as SLOTS;

/// A cell with loom's interface.
#[repr(transparent)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[cfg(test)]
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A light and a heavy fence that together order like two SeqCst ones.
#[derive(Clone, Copy)]
pub struct Fences {
    /// Set only if [`register_for_fences`] succeeded in every rank of the node.
    pub has_membarrier: bool,
}

/// Lets other processes fence this one. It is slow once there are threads.
pub fn register_for_fences() -> bool {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED)
}

impl Fences {
    #[inline(always)]
    pub fn light(self) {
        // SeqCst: pairs with `heavy`, whose system call turns a compiler fence into a real one.
        if self.has_membarrier {
            compiler_fence(Ordering::SeqCst)
        } else {
            fence(Ordering::SeqCst)
        }
    }

    pub fn heavy(self) {
        // SeqCst: pairs with `light`.
        fence(Ordering::SeqCst);
        // After a registration it can fail only for want of kernel memory, which passes.
        while self.has_membarrier && !membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED) {
            std::thread::yield_now();
        }
    }
}

/// Comes before a load from a shared cache line, which a simulated core pays for.
#[inline(always)]
pub fn note_load<T>(_line: &T) {
    #[cfg(feature = "simulator")]
    crate::sim::charge(|caches| caches.load(std::ptr::from_ref(_line).addr()));
}

/// The same for a store.
#[inline(always)]
pub fn note_store<T>(_line: &T) {
    #[cfg(feature = "simulator")]
    crate::sim::charge(|caches| caches.store(std::ptr::from_ref(_line).addr()));
}
