//! The arithmetic of reductions, compiled for each vector width and chosen at run time.

use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable};

use crate::{Element, Span, SpanMut};

/// What a reduction does, as far as ranks can compare it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[allow(missing_docs)]
#[repr(u64)]
pub enum Operation {
    Sum,
    Prod,
    Min,
    Max,
    BitAnd,
    BitOr,
    BitXor,
    And,
    Or,
    Xor,
    MinLoc,
    MaxLoc,
    Custom,
}

impl Operation {
    pub(crate) const NAMES: [&str; 13] = [
        "Sum",
        "Prod",
        "Min",
        "Max",
        "BitAnd",
        "BitOr",
        "BitXor",
        "logical And",
        "logical Or",
        "logical Xor",
        "MinLoc",
        "MaxLoc",
        "a custom operation",
    ];
}

/// A type with built-in operations.
pub trait Number: Pod {
    /// One step. Floats have only the first four operations.
    fn apply(operation: Operation, left: Self, right: Self) -> Self;

    /// A kernel that is faster than the compiler could make from [`Self::apply`].
    #[inline(always)]
    fn special_kernel(_operation: Operation) -> Option<Kernel> {
        None
    }
}

macro_rules! integers {
    ($($name:ty)*) => {$(
        impl Number for $name {
            #[inline(always)]
            fn apply(operation: Operation, left: Self, right: Self) -> Self {
                match operation {
                    Operation::Sum => left.wrapping_add(right),
                    Operation::Prod => left.wrapping_mul(right),
                    Operation::Min => left.min(right),
                    Operation::BitAnd => left & right,
                    Operation::BitOr => left | right,
                    Operation::BitXor => left ^ right,
                    Operation::And => ((left != 0) & (right != 0)).into(),
                    Operation::Or => ((left != 0) | (right != 0)).into(),
                    Operation::Xor => ((left != 0) ^ (right != 0)).into(),
                    _ => left.max(right),
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($name:ty)*) => {$(
        impl Number for $name {
            #[inline(always)]
            fn apply(operation: Operation, left: Self, right: Self) -> Self {
                // Taking the lesser both ways round gives one value twice, or both zeros, or a NaN and the other
                // operand. Their bits together are then that value, -0.0, or a NaN.
                let min = |a: Self, b: Self| Self::from_bits((if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits());
                match operation {
                    Operation::Sum => left + right,
                    Operation::Prod => left * right,
                    Operation::Min => min(left, right),
                    _ => -min(-left, -right),
                }
            }
        }
    )*};
}

integers!(u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 usize isize);
floats!(f32 f64);

/// Complex numbers have only the first two operations.
#[cfg(feature = "num-complex")]
impl<T: Number + std::ops::Sub<Output = T>> Number for num_complex::Complex<T> {
    #[inline(always)]
    fn apply(operation: Operation, left: Self, right: Self) -> Self {
        let sum = |a, b| T::apply(Operation::Sum, a, b);
        let product = |a, b| T::apply(Operation::Prod, a, b);
        match operation {
            Operation::Sum => Self::new(sum(left.re, right.re), sum(left.im, right.im)),
            _ => Self::new(
                product(left.re, right.re) - product(left.im, right.im),
                sum(product(left.re, right.im), product(left.im, right.re)),
            ),
        }
    }
}

/// Sets the first span to the second combined with the third. All have one length; the first may be one of the others.
pub type Combine<'a> = dyn Fn(SpanMut, Span, Span) + 'a;
pub type Kernel = fn(SpanMut, Span, Span);

/// How to reduce a run of bytes.
#[derive(Clone, Copy)]
pub struct Reducer {
    pub(crate) operation: Operation,
    pub(crate) element: Element,
    pub(crate) element_bytes: usize,
    pub(crate) function: Function,
}

#[derive(Clone, Copy)]
pub(crate) enum Function {
    /// Cannot fail, so it may run on each fragment as it arrives, and on any thread.
    BuiltIn(Kernel),
    /// A user's, which may panic.
    Closure(&'static Combine<'static>),
    /// A user's in C or C++, which may throw.
    Foreign(&'static Combine<'static>),
}

impl Function {
    /// See [`Combine`].
    #[inline(always)]
    pub fn call(self, out: SpanMut, left: Span, right: Span) {
        match self {
            Self::BuiltIn(kernel) => kernel(out, left, right),
            Self::Closure(combine) | Self::Foreign(combine) => combine(out, left, right),
        }
    }
}

impl Reducer {
    /// One of the operations up to [`Operation::Xor`].
    #[inline(always)]
    pub fn built_in<T: Number>(operation: Operation) -> Self {
        macro_rules! dispatch {
            ($($name:ident)*) => {
                match operation {
                    $(Operation::$name => |out, left, right| vectorised(out, left, right, |a, b| T::apply(Operation::$name, a, b)),)*
                    _ => |out, left, right| vectorised(out, left, right, |a, b| T::apply(Operation::Max, a, b)),
                }
            };
        }
        let kernel: Kernel = dispatch!(Sum Prod Min BitAnd BitOr BitXor And Or Xor);
        Self {
            operation,
            element: Element::of::<T>(),
            element_bytes: size_of::<T>(),
            function: Function::BuiltIn(T::special_kernel(operation).unwrap_or(kernel)),
        }
    }

    /// What [`Self::of_code`] knows a built-in operation by.
    #[inline(always)]
    pub fn code(&self) -> u16 {
        (self.element.0 as u16) << 8 | self.operation as u16
    }

    /// The same operation in another process. Every program with a window has all of these, so they have no wide vectors.
    pub fn of_code(code: u16) -> Option<Self> {
        macro_rules! among {
            ($($number:ty),*) => {$(
                if Element::of::<$number>().0 == u64::from(code >> 8) {
                    return Self::plain::<$number>(code as u8);
                }
            )*};
        }
        among!(
            u8, i8, u16, i16, u32, i32, u64, i64, u128, i128, usize, isize, f32, f64
        );
        #[cfg(feature = "half")]
        among!(half::f16, half::bf16);
        #[cfg(feature = "num-complex")]
        among!(num_complex::Complex<f32>, num_complex::Complex<f64>);
        None
    }

    fn plain<T: Number>(operation: u8) -> Option<Self> {
        macro_rules! kernels {
            ($($name:ident)*) => {
                [$((Operation::$name, (|out, left, right| zip(out, left, right, |a, b| T::apply(Operation::$name, a, b))) as Kernel)),*]
            };
        }
        let kernels = kernels!(Sum Prod Min Max BitAnd BitOr BitXor);
        let &(operation, kernel) = kernels.get(usize::from(operation))?;
        Some(Self {
            operation,
            element: Element::of::<T>(),
            element_bytes: size_of::<T>(),
            function: Function::BuiltIn(kernel),
        })
    }

    /// [`Operation::MinLoc`] or [`Operation::MaxLoc`], on elements of a `V` and then an `I` with nothing between or after.
    pub fn locating<V: Pod + PartialOrd, I: Pod + Ord>(operation: Operation) -> Self {
        let kernel: Kernel = match operation {
            Operation::MinLoc => |out, left, right| locate::<V, I>(out, left, right, V::lt),
            _ => |out, left, right| locate::<V, I>(out, left, right, V::gt),
        };
        Self {
            operation,
            element: Element::OPAQUE,
            element_bytes: size_of::<Located<V, I>>(),
            function: Function::BuiltIn(kernel),
        }
    }

    /// Any associative function of whole elements.
    ///
    /// # Safety
    /// `combine` must live until every operation that was given the reducer has finished, or the job has ended.
    pub unsafe fn lent(
        operation: Operation,
        element: Element,
        element_bytes: usize,
        combine: &Combine,
    ) -> Self {
        // SAFETY: only the lifetime changes, and the caller vouches for that.
        let combine =
            unsafe { std::mem::transmute::<&Combine, &'static Combine<'static>>(combine) };
        Self {
            operation,
            element,
            element_bytes: element_bytes.max(1),
            function: Function::Closure(combine),
        }
    }

    /// Says that a lent function is a C program's. It then runs only on the program's threads, and may throw a C++ exception.
    #[must_use]
    pub fn foreign(mut self) -> Self {
        if let Function::Closure(combine) = self.function {
            self.function = Function::Foreign(combine);
        }
        self
    }

    /// See [`Combine`].
    #[inline]
    pub fn combine(&self, out: SpanMut, left: Span, right: Span) {
        self.function.call(out, left, right);
    }
}

/// The [`Combine`] of a function of two elements. If that is simple, the compiler makes vector instructions of it.
#[inline]
pub fn combine_each<T: Pod>(out: SpanMut, left: Span, right: Span, apply: impl Fn(T, T) -> T) {
    // A block of larger elements would only take stack.
    if const { matches!(size_of::<T>(), 1..=16) } {
        vectorised(out, left, right, apply)
    } else {
        zip(out, left, right, apply)
    }
}

/// A [`Combine`] that takes one element at a time.
#[inline(always)]
pub fn zip<T: Pod>(out: SpanMut, left: Span, right: Span, apply: impl Fn(T, T) -> T) {
    for index in 0..out.len().checked_div(size_of::<T>()).unwrap_or(0) {
        let offset = index * size_of::<T>();
        out.write(offset, apply(left.read(offset), right.read(offset)));
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Located<V, I> {
    value: V,
    index: I,
}

/// Keeps the value that `beats` the other, or of two equal ones that with the lower index. It does so without a branch,
/// which such data would mispredict.
#[inline(always)]
fn locate<V: Pod + PartialOrd, I: Pod + Ord>(
    out: SpanMut,
    left: Span,
    right: Span,
    beats: impl Fn(&V, &V) -> bool,
) {
    vectorised(out, left, right, |a: Located<V, I>, b: Located<V, I>| {
        let [first, second] = [a.value, b.value];
        let is_first = beats(&first, &second) | (first == second) & ({ a.index } < { b.index });
        Located {
            value: select_unpredictable(is_first, first, second),
            index: select_unpredictable(is_first, a.index, b.index),
        }
    });
}

/// Reading a whole block before writing it lets the compiler use vectors although the spans may be the same.
#[inline(always)]
fn blocks<T: Pod>(out: SpanMut, left: Span, right: Span, apply: impl Fn(T, T) -> T) {
    const LANES: usize = 32;
    zip(
        out,
        left,
        right,
        |mut block: [T; LANES], other: [T; LANES]| {
            for lane in 0..LANES {
                block[lane] = apply(block[lane], other[lane]);
            }
            block
        },
    );
    let rest = out.len() - out.len() % size_of::<[T; LANES]>()..out.len();
    zip(
        out.part(rest.clone()),
        left.part(rest.clone()),
        right.part(rest),
        apply,
    );
}

#[inline(always)]
fn vectorised<T: Pod>(out: SpanMut, left: Span, right: Span, apply: impl Fn(T, T) -> T) {
    if out.len() == size_of::<T>() {
        return out.write(0, apply(left.read(0), right.read(0)));
    }
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<T: Pod>(out: SpanMut, left: Span, right: Span, apply: impl Fn(T, T) -> T) {
            blocks(out, left, right, apply);
        }
        #[target_feature(enable = "avx2")]
        fn avx2<T: Pod>(out: SpanMut, left: Span, right: Span, apply: impl Fn(T, T) -> T) {
            blocks(out, left, right, apply);
        }
        use std::arch::is_x86_feature_detected as has;
        if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
            // SAFETY: the processor has those features.
            return unsafe { avx512(out, left, right, apply) };
        } else if has!("avx2") {
            // SAFETY: the processor has that feature.
            return unsafe { avx2(out, left, right, apply) };
        }
    }
    blocks(out, left, right, apply);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn min_and_max_define_nan_and_zeros_in_either_order() {
        let rising = [f64::NEG_INFINITY, -1.0, -0.0, 0.0, 2.5, f64::INFINITY];
        for (i, &a) in rising.iter().enumerate() {
            for (j, &b) in rising.iter().enumerate() {
                assert_eq!(
                    f64::apply(Operation::Min, a, b).to_bits(),
                    rising[i.min(j)].to_bits()
                );
                assert_eq!(
                    f64::apply(Operation::Max, a, b).to_bits(),
                    rising[i.max(j)].to_bits()
                );
            }
            for operation in [Operation::Min, Operation::Max] {
                assert!(
                    f64::apply(operation, a, f64::NAN).is_nan()
                        && f64::apply(operation, f64::NAN, a).is_nan()
                );
            }
        }
    }
}
