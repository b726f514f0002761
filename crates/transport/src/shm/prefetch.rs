//! Hints to the processor's caches. They accept any address, and do nothing except on x86-64.

pub const LINE_BYTES: usize = 64;

/// Starts fetching the line at `_place`.
#[inline(always)]
pub fn prefetch<T>(_place: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction changes nothing but the caches, and never faults.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _place, options(nostack, readonly, preserves_flags));
    }
}

/// Starts taking the line at `_place` away from its readers.
#[inline(always)]
pub fn prefetch_to_write<T>(_place: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _place, options(nostack, readonly, preserves_flags));
    }
}
