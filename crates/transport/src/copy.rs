//! Long copies for which the C library's choice of instructions is wrong.
//!
//! It cannot know that a piece belongs to a message too long for the caches. And many of its releases use the string
//! instruction on AMD processors, where that is twenty times slower if the target lies a few bytes further into its page
//! than the source. That is the usual case: shared pieces start on a page, and a large allocation 16 bytes into one.

use crate::span::{Span, SpanMut};

impl SpanMut<'_> {
    /// [`Self::copy_from`], with streaming stores where the processor has them. Those go past the caches, and so need
    /// not read the target's lines first.
    pub fn stream_from(self, source: Span) {
        #[cfg(target_arch = "x86_64")]
        if x86::copy_by_vectors::<true>(self, source) {
            return;
        }
        self.copy_from(source);
    }

    /// Copies `source`, which is long enough for the string instruction, if that should be avoided. Says whether it did.
    #[inline(never)]
    pub(crate) fn copy_without_string_instruction(self, source: Span) -> bool {
        #[cfg(target_arch = "x86_64")]
        if x86::are_vectors_faster(self, source) {
            return x86::copy_by_vectors::<false>(self, source);
        }
        let _ = source;
        false
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, _mm_sfence};
    use std::mem::MaybeUninit;

    use crate::span::{Span, SpanMut};
    use crate::tuning::STRING_COPY_TRAP_BYTES;

    /// A C program may send a struct's padding.
    type Vector = MaybeUninit<__m256i>;
    /// Two cache lines.
    type Block = [Vector; 4];

    /// Only AMD's processors have SSE4a. Those without AVX-512 have no wider way than these vectors in any case.
    pub fn are_vectors_faster(target: SpanMut, source: Span) -> bool {
        let lead = target.as_ptr().addr().wrapping_sub(source.as_ptr().addr()) % 4096;
        is_x86_feature_detected!("sse4a")
            && ((1..STRING_COPY_TRAP_BYTES).contains(&lead) || !is_x86_feature_detected!("avx512f"))
    }

    /// Says whether it could copy.
    pub fn copy_by_vectors<const IS_STREAMING: bool>(target: SpanMut, source: Span) -> bool {
        let are_apart = target.as_ptr().addr().abs_diff(source.as_ptr().addr()) >= source.len();
        if !(are_apart && is_x86_feature_detected!("avx2")) {
            return false;
        }
        let start = (target.as_ptr().addr().wrapping_neg() % size_of::<Block>()).min(source.len());
        let end = source.len() - (source.len() - start) % size_of::<Block>();
        target.copy_from(source.first(start));
        let (from, to) = (
            source.part(start..end).as_ptr(),
            target.part(start..end).as_ptr(),
        );
        // SAFETY: the processor has AVX2. These parts are apart, and the target's is empty or aligned to a block.
        unsafe {
            copy_blocks::<IS_STREAMING>(to.cast(), from.cast(), (end - start) / size_of::<Block>())
        };
        target
            .part(end..source.len())
            .copy_from(source.part(end..source.len()));
        true
    }

    /// # Safety
    /// `from` must be readable for that many blocks, and `to` writable and aligned.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_blocks<const IS_STREAMING: bool>(
        to: *mut Vector,
        from: *const Block,
        blocks: usize,
    ) {
        // SAFETY: the caller's. The fence orders streaming stores before every later one, as ordinary ones would be.
        unsafe {
            for block in 0..blocks {
                for (index, vector) in from.add(block).read_unaligned().into_iter().enumerate() {
                    let place = to.add(4 * block + index);
                    if IS_STREAMING {
                        asm!("vmovntdq [{}], {}", in(reg) place, in(ymm_reg) vector, options(nostack, preserves_flags));
                    } else {
                        // The compiler would turn a loop of plain stores into a call of the C library.
                        place.write_volatile(vector);
                    }
                }
            }
            if IS_STREAMING {
                _mm_sfence();
            }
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
        let ways: [fn(SpanMut, Span); _] = [
            |target, source| target.stream_from(source),
            |target, source| target.copy_from(source),
            // Whichever way this processor prefers.
            #[cfg(target_arch = "x86_64")]
            |target, source| {
                if !x86::copy_by_vectors::<false>(target, source) {
                    target.copy_from(source);
                }
            },
        ];
        for seed in 0..30_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let len = random.usize(..6000) >> random.u8(..6);
            let (from, to) = (random.usize(..BYTES - len), random.usize(..BYTES - len));
            let (mut memory, mut expected) = (pattern.clone(), pattern.clone());
            expected.copy_within(from..from + len, to);
            // SAFETY: the memory outlives the copy.
            let whole = unsafe { SpanMut::of(&mut memory) };
            ways[seed as usize % ways.len()](
                whole.part(to..BYTES),
                whole.span().part(from..from + len),
            );
            assert!(memory == expected, "seed {seed}");
        }
    }
}
