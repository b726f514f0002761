//! The primitives under the lock and the waiters. The model check compiles those files again on loom's.

use std::sync::Once;
use std::sync::atomic::compiler_fence;
pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
pub use std::sync::{Condvar, Mutex, MutexGuard};
pub use std::thread::{sleep, yield_now};

use nix::libc;
use rmpi_control::system::membarrier;

/// Calls in a row that the owner of a lock makes before the lock is biased to it again. Taking the bias away costs as much
/// as some hundreds of them.
pub const CALLS_FOR_BIAS: u32 = 1024;

/// How many forks lie between the first process and this one.
static FORKS: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub fn forks() -> usize {
    // Relaxed: pairs with nothing. It changes only while its process has one thread.
    FORKS.load(Ordering::Relaxed)
}

/// A number other than zero that no other living thread has, not even in the process that this one was forked from.
#[inline(always)]
pub fn this_thread() -> usize {
    thread_pointer().wrapping_add(forks())
}

/// A `thread_local!` would cost a shared library a function call.
#[inline(always)]
fn thread_pointer() -> usize {
    let pointer: usize;
    // SAFETY: it only reads the address of this thread's control block.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            pointer = libc::pthread_self() as usize;
        }
    }
    pointer
}

/// Must come before a lock is used. Says whether the process has [`heavy_fence`].
pub fn prepare() -> bool {
    extern "C" fn count_fork() {
        // Relaxed: see `forks`.
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static HAS_HANDLER: Once = Once::new();
    // SAFETY: the handler only adds to a number.
    HAS_HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
}

#[inline(always)]
pub fn light_fence() {
    // SeqCst: pairs with `heavy_fence`, whose system call turns a compiler fence into a real one.
    compiler_fence(Ordering::SeqCst);
}

pub fn heavy_fence() {
    // After the registration it can fail only for want of kernel memory, which passes.
    while !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        yield_now();
    }
}
