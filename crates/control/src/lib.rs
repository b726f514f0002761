//! The control plane that ranks and the launcher share. Internal to rmpi: nothing here is a stable interface.

// This code runs inside the user's process, which may trap floating-point exceptions or read their flags.
#![cfg_attr(not(test), deny(clippy::float_arithmetic, clippy::cast_precision_loss))]

pub mod bootstrap;
pub mod bootstrap_server;
pub mod call_slot;
pub mod codec;
pub mod diagnosis;
pub mod exchange;
pub mod exit;
pub mod framing;
pub mod gate;
pub mod message;
pub mod network;
mod pmi;
pub mod settings;
pub mod supervisor;
pub mod system;
pub mod termination;
pub mod text;

/// The most ranks in a job. It also bounds what a host list may expand to.
pub const MAX_RANKS: usize = 1_000_000;
/// The most ranks on a node, so that a local rank fits in 16 bits.
pub const MAX_LOCAL_RANKS: usize = u16::MAX as usize;

/// Whether `work` raises a floating-point exception flag in this thread.
#[cfg(test)]
fn raises_floating_point_flag<T>(work: impl FnOnce() -> T) -> bool {
    // SAFETY: these are the declarations of <fenv.h>, and both functions accept any argument.
    unsafe extern "C" {
        safe fn feclearexcept(flags: std::ffi::c_int) -> std::ffi::c_int;
        safe fn fetestexcept(flags: std::ffi::c_int) -> std::ffi::c_int;
    }
    // The value of FE_ALL_EXCEPT differs between processors, and the C library ignores other bits.
    const ALL_FLAGS: std::ffi::c_int = !0;
    feclearexcept(ALL_FLAGS);
    std::hint::black_box(work());
    fetestexcept(ALL_FLAGS) != 0
}
