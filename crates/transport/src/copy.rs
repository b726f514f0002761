//! Long copies for which the C library's choice of instructions is wrong.
//!
//! It cannot know that a fragment belongs to a message too long for the caches. And many of its releases use the string
//! instruction on AMD processors, where before Zen 5 that is twenty times slower if the target lies a few bytes further into its page
//! than the source. That is the usual case: bounce buffers start on a page, and a large allocation 16 bytes into one.

use std::ptr;

/// [`ptr::copy`] for a length at which the C library may use the string instruction.
///
/// # Safety
/// As for [`ptr::copy`].
#[inline(never)]
pub unsafe fn long(source: *const u8, target: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if x86::are_vectors_faster(source, target) && x86::can_use_vectors(source, target, len) {
        // SAFETY: the caller's, and the check above.
        return unsafe { x86::copy::<false>(source, target, len) };
    }
    // SAFETY: the caller's.
    unsafe { ptr::copy(source, target, len) }
}

/// [`ptr::copy`] with non-temporal stores, where the processor has them.
///
/// # Safety
/// As for [`ptr::copy`].
pub unsafe fn non_temporal(source: *const u8, target: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if x86::can_use_vectors(source, target, len) {
        // SAFETY: the caller's, and the check above.
        return unsafe { x86::copy::<true>(source, target, len) };
    }
    // SAFETY: the caller's.
    unsafe { ptr::copy(source, target, len) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, _mm_sfence};
    use std::mem::MaybeUninit;
    use std::ptr;

    use crate::tuning::STRING_COPY_TRAP_BYTES;

    /// A C program may send a struct's padding, which is not initialised.
    type Vector = MaybeUninit<__m256i>;
    /// Two cache lines.
    type Block = [Vector; 4];

    /// Only AMD's processors have SSE4a. Those without AVX-512 have no wider way than these vectors in any case. Zen 5,
    /// the first with VP2INTERSECT, has no slow case.
    pub fn are_vectors_faster(source: *const u8, target: *mut u8) -> bool {
        let lead = target.addr().wrapping_sub(source.addr()) % 4096;
        is_x86_feature_detected!("sse4a")
            && !is_x86_feature_detected!("avx512vp2intersect")
            && ((1..STRING_COPY_TRAP_BYTES).contains(&lead) || !is_x86_feature_detected!("avx512f"))
    }

    pub fn can_use_vectors(source: *const u8, target: *mut u8, len: usize) -> bool {
        len > 0 && target.addr().abs_diff(source.addr()) >= len && is_x86_feature_detected!("avx2")
    }

    /// # Safety
    /// As for [`ptr::copy`], and [`can_use_vectors`] must hold.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy<const IS_NON_TEMPORAL: bool>(
        source: *const u8,
        target: *mut u8,
        len: usize,
    ) {
        let start = (target.addr().wrapping_neg() % size_of::<Block>()).min(len);
        let end = len - (len - start) % size_of::<Block>();
        // SAFETY: every access lies within `len`, and the vectors of the target are aligned. The fence orders
        // non-temporal stores before every later store, as ordinary ones would be.
        unsafe {
            ptr::copy_nonoverlapping(source, target, start);
            for offset in (start..end).step_by(size_of::<Block>()) {
                let block = source.add(offset).cast::<Block>().read_unaligned();
                for (index, vector) in block.into_iter().enumerate() {
                    let place = target.add(offset).cast::<Vector>().add(index);
                    if IS_NON_TEMPORAL {
                        asm!("vmovntdq [{}], {}", in(reg) place, in(ymm_reg) vector, options(nostack, preserves_flags));
                    } else {
                        // The compiler would turn a loop of plain stores into a call of the C library.
                        place.write_volatile(vector);
                    }
                }
            }
            if IS_NON_TEMPORAL {
                _mm_sfence();
            }
            ptr::copy_nonoverlapping(source.add(end), target.add(end), len - end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_any_length_between_any_addresses() {
        const BYTES: usize = 16 << 10;
        let pattern: Vec<u8> = (0..BYTES).map(|index| (index % 251) as u8).collect();
        for seed in 0..30_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let len = random.usize(..6000) >> random.u8(..6);
            let from = random.usize(..BYTES - len);
            let to = random.usize(..BYTES - len);
            let mut expected = pattern.clone();
            expected.copy_within(from..from + len, to);
            let mut memory = pattern.clone();
            let start = memory.as_mut_ptr();
            // SAFETY: both ranges lie within the vector.
            unsafe {
                let (source, target) = (start.add(from), start.add(to));
                match seed % 3 {
                    0 => non_temporal(source, target, len),
                    // Whether or not this processor prefers vectors.
                    #[cfg(target_arch = "x86_64")]
                    1 if x86::can_use_vectors(source, target, len) => {
                        x86::copy::<false>(source, target, len)
                    }
                    _ => long(source, target, len),
                }
            }
            assert!(memory == expected, "seed {seed}");
        }
    }
}
