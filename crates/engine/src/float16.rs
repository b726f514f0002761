//! Reductions of 16-bit floats. Each step is done in `f32` and rounded to the nearest, so every path gives the same bits.

use half::{bf16, f16};

use crate::reduction::{Kernel, Number, Operation};

impl Number for bf16 {
    /// The library's conversions branch, and so would not be vectorised.
    #[inline(always)]
    fn apply(operation: Operation, left: Self, right: Self) -> Self {
        let widen = |number: Self| f32::from_bits(u32::from(number.to_bits()) << 16);
        let bits = f32::apply(operation, widen(left), widen(right)).to_bits();
        // A NaN's low bits are zero, as those of its operands are, so it is not rounded up to infinity.
        Self::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

impl Number for f16 {
    #[inline(always)]
    fn apply(operation: Operation, left: Self, right: Self) -> Self {
        Self::from_f32(f32::apply(operation, left.to_f32(), right.to_f32()))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn special_kernel(operation: Operation) -> Option<Kernel> {
        x86::kernel(operation)
    }
}

/// The library converts one number at a time: a sum takes 50 instructions an element with that, and 2 with this kernel.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::{__m128i, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    use super::*;
    use crate::reduction::zip;
    use crate::{Span, SpanMut};

    const OPERATIONS: [Operation; 4] = [
        Operation::Sum,
        Operation::Prod,
        Operation::Min,
        Operation::Max,
    ];

    pub fn kernel(operation: Operation) -> Option<Kernel> {
        let kernels: [Kernel; 4] = [checked::<0>, checked::<1>, checked::<2>, checked::<3>];
        let index = OPERATIONS.iter().position(|&it| it == operation)?;
        (has!("f16c") && has!("avx2")).then_some(kernels[index])
    }

    fn checked<const INDEX: usize>(out: SpanMut, left: Span, right: Span) {
        // SAFETY: `kernel` gives this function only where the processor has the features.
        unsafe { convert_and_apply::<INDEX>(out, left, right) }
    }

    #[target_feature(enable = "f16c,avx2")]
    fn convert_and_apply<const INDEX: usize>(out: SpanMut, left: Span, right: Span) {
        let operation = OPERATIONS[INDEX];
        let eight = |left: __m128i, right: __m128i| {
            let left: [f32; 8] = cast(_mm256_cvtph_ps(left));
            let right: [f32; 8] = cast(_mm256_cvtph_ps(right));
            let mut results = [0.0; 8];
            for lane in 0..8 {
                results[lane] = f32::apply(operation, left[lane], right[lane]);
            }
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(results))
        };
        let whole = out.len() - out.len() % size_of::<__m128i>();
        for offset in (0..whole).step_by(size_of::<__m128i>()) {
            out.write(offset, eight(left.read(offset), right.read(offset)));
        }
        let rest = whole..out.len();
        let one = |left, right| f16::apply(operation, left, right);
        zip(
            out.part(rest.clone()),
            left.part(rest.clone()),
            right.part(rest),
            one,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Reducer, Span, SpanMut};

    /// Every number meets a few others, in the vector loop and in the one for the rest.
    fn agrees<T: Number>(widen: fn(T) -> f32, narrow: fn(f32) -> T) {
        let mut random = fastrand::Rng::with_seed(1);
        let left: Vec<u16> = (0..=u16::MAX).cycle().take(200_003).collect();
        let right: Vec<u16> = left
            .iter()
            .map(|&it| it ^ random.u16(..) >> random.u8(..16))
            .collect();
        for operation in [
            Operation::Sum,
            Operation::Prod,
            Operation::Min,
            Operation::Max,
        ] {
            let mut out = vec![0u16; left.len()];
            // SAFETY: the vectors are left alone during the call.
            unsafe {
                Reducer::built_in::<T>(operation).combine(
                    SpanMut::of(&mut out),
                    Span::of(&left),
                    Span::of(&right),
                );
            }
            for index in 0..out.len() {
                let [out, left, right] =
                    [&out, &left, &right].map(|it| widen(bytemuck::cast(it[index])));
                let expected = widen(narrow(f32::apply(operation, left, right)));
                let is_same =
                    out.to_bits() == expected.to_bits() || out.is_nan() && expected.is_nan();
                assert!(is_same, "{operation:?} of {left} and {right} gives {out}");
            }
        }
    }

    #[test]
    fn the_kernels_round_as_the_library_does() {
        agrees(f16::to_f32, f16::from_f32);
        agrees(bf16::to_f32, bf16::from_f32);
    }
}
