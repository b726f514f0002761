//! What reductions do.
//!
//! For a given number of ranks, a reduction gives the same bits on every rank and in every run, whatever the
//! placement, the transport or the length: it always splits the ranks at the largest power of two below their number,
//! with lower ranks on the left. Only a NaN's sign and payload may vary. Scans have a fixed order of their own.
//!
//! The numbers are the primitive ones, `f16` and `bf16` with the `half` feature, and for [`Sum`] and [`Prod`] the `Complex`
//! of `f32` or `f64` with the `num-complex` feature. Arrays of numbers are reduced element by element.

use std::rc::Rc;

use rmpi_engine::{Combine, Element, Number, Operation, Reducer};

use crate::Pod;

/// One of the operations here, or any associative `Fn(T, T) -> T`. A function need not commute: lower ranks are always
/// on its left. If it panics the job ends, and it may not call rmpi.
///
/// ```
/// let firsts = rmpi::local(3, |world| world.allreduce_one(world.rank() + 10, |left: usize, _| left))?;
/// assert_eq!(firsts, [10; 3]);
/// # Ok::<(), rmpi::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is no operation on `{T}`",
    note = "pass a closure instead, such as `|left, right| left + right`"
)]
pub trait Op<T>: sealed::Apply<T> {}

impl<T, O: sealed::Apply<T>> Op<T> for O {}

/// An operation that another rank can apply, and so a window takes: any here but [`MinLoc`] and [`MaxLoc`].
#[diagnostic::on_unimplemented(
    message = "a window cannot apply `{Self}` to `{T}`",
    note = "use `compare_exchange`, or get and put the element inside `exclusive`"
)]
pub trait BuiltIn<T>: Op<T> + sealed::Named {}

impl<T, O: Op<T> + sealed::Named> BuiltIn<T> for O {}

mod sealed {
    #[diagnostic::on_unimplemented(
        message = "a window cannot apply `{Self}`",
        note = "use `compare_exchange`, or get and put the element inside `exclusive`"
    )]
    pub trait Named {}

    #[diagnostic::on_unimplemented(
        message = "`{Self}` is no operation on `{T}`",
        note = "pass a closure instead, such as `|left, right| left + right`"
    )]
    pub trait Apply<T> {
        /// The vectorised form, if there is one.
        fn built_in(&self) -> Option<super::Reducer>;
        /// Called only if there is none.
        fn apply(&self, left: T, _right: T) -> T {
            left
        }
    }

    #[diagnostic::on_unimplemented(
        message = "`Sum` and `Prod` do not know `{Self}`",
        note = "pass a closure instead, such as `|left, right| left + right`"
    )]
    pub trait Summable {
        type Number: super::Number;
    }

    #[diagnostic::on_unimplemented(
        message = "`Min` and `Max` do not know `{Self}`",
        note = "pass a closure instead, such as `|left, right| left + right`"
    )]
    pub trait Ordered: Summable {}

    #[diagnostic::on_unimplemented(
        message = "the bitwise operations do not know `{Self}`",
        note = "pass a closure instead, such as `|left, right| left + right`"
    )]
    pub trait Integer: Ordered {}

    /// A primitive number. `Bits` is the same for all those of one size.
    pub trait Primitive: crate::Pod + PartialOrd {
        type Bits;
    }
}

impl<T, F: Fn(T, T) -> T> sealed::Apply<T> for F {
    #[inline]
    fn built_in(&self) -> Option<Reducer> {
        None
    }

    #[inline]
    fn apply(&self, left: T, right: T) -> T {
        self(left, right)
    }
}

/// `op` as a function of runs of bytes.
#[inline]
pub(crate) fn combiner<T: Pod>(
    op: impl Op<T>,
) -> (
    Option<Reducer>,
    impl Fn(rmpi_engine::SpanMut, rmpi_engine::Span, rmpi_engine::Span),
) {
    (op.built_in(), move |out, left, right| {
        rmpi_engine::combine_each(out, left, right, |a, b| op.apply(a, b))
    })
}

/// The reducer for what [`combiner`] gave.
///
/// # Safety
/// As for [`Reducer::lent`].
#[inline]
pub(crate) unsafe fn reducer<T: Pod>(built_in: Option<Reducer>, combine: &Combine) -> Reducer {
    // SAFETY: the caller's.
    built_in.unwrap_or_else(|| unsafe {
        Reducer::lent(
            Operation::Custom,
            Element::of::<T>(),
            size_of::<T>(),
            combine,
        )
    })
}

/// Anything that is only kept alive.
pub(crate) trait Kept {}

impl<T> Kept for T {}

/// The operation of a non-blocking call.
pub(crate) struct Reduction<'a> {
    /// It may be used for as long as `function` is kept.
    pub reducer: Reducer,
    pub function: Option<Rc<dyn Kept + 'a>>,
}

impl<'a> Reduction<'a> {
    pub fn new<T: Pod>(op: impl Op<T> + 'a) -> Self {
        let (built_in, combine) = combiner(op);
        if let Some(reducer) = built_in {
            return Self {
                reducer,
                function: None,
            };
        }
        let function = Rc::new(combine);
        Self {
            // SAFETY: only an unsafe call can give a reducer to an operation, and that must keep the function.
            reducer: unsafe { reducer::<T>(None, &*function) },
            function: Some(function),
        }
    }
}

/// The operation of a collective that reduces nothing.
pub(crate) struct Unused;

impl Unused {
    #[inline(always)]
    pub fn reducer() -> Reducer {
        Reducer::built_in::<u8>(Operation::Sum)
    }
}

impl<T> sealed::Apply<T> for Unused {
    #[inline(always)]
    fn built_in(&self) -> Option<Reducer> {
        Some(Self::reducer())
    }
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident: $bound:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl sealed::Named for $name {}

        impl<T: sealed::$bound> sealed::Apply<T> for $name {
            #[inline(always)]
            fn built_in(&self) -> Option<Reducer> {
                Some(Reducer::built_in::<T::Number>(Operation::$name))
            }
        }
    )*};
}

operations! {
    /// The sum of numbers. Integers wrap.
    Sum: Summable,
    /// The product of numbers. Integers wrap.
    Prod: Summable,
    /// The least of numbers. Any NaN gives NaN, and -0.0 is less than 0.0.
    Min: Ordered,
    /// The greatest of numbers. Any NaN gives NaN, and 0.0 is greater than -0.0.
    Max: Ordered,
    /// The bits that are set in every integer.
    BitAnd: Integer,
    /// The bits that are set in any integer.
    BitOr: Integer,
    /// The bits that are set in an odd number of integers.
    BitXor: Integer,
}

macro_rules! numbers {
    ($traits:tt for $($name:ty),*) => {$(
        impl sealed::Summable for $name {
            type Number = Self;
        }
        numbers!(@ $traits $name);
    )*};
    (@ [$($more:ident),*] $name:ty) => {$(impl sealed::$more for $name {})*};
}

numbers!([Ordered, Integer] for u8, i8, u16, i16, u32, i32, u64, i64, u128, i128, usize, isize);
numbers!([Ordered] for f32, f64);
#[cfg(feature = "half")]
numbers!([Ordered] for half::f16, half::bf16);
#[cfg(feature = "num-complex")]
numbers!([] for num_complex::Complex<f32>, num_complex::Complex<f64>);

impl<T: sealed::Summable, const N: usize> sealed::Summable for [T; N] {
    type Number = T::Number;
}
impl<T: sealed::Ordered, const N: usize> sealed::Ordered for [T; N] {}
impl<T: sealed::Integer, const N: usize> sealed::Integer for [T; N] {}

/// A value and where it was found, for [`MinLoc`] and [`MaxLoc`]. Both are primitive numbers of one size.
///
/// ```
/// use rmpi::{Located, op::MaxLoc};
///
/// rmpi::local(3, |world| {
///     let mine = Located { value: [1.5, 4.0, 4.0][world.rank()], index: world.rank() };
///     assert_eq!(world.allreduce_one(mine, MaxLoc)?, Located { value: 4.0, index: 1 });
///     Ok(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Zeroable)]
#[repr(C)]
pub struct Located<V, I> {
    /// What is compared.
    pub value: V,
    /// Of equal values, that with the lower index wins.
    pub index: I,
}

// SAFETY: two numbers of one size leave no padding.
unsafe impl<V: sealed::Primitive, I: sealed::Primitive<Bits = V::Bits>> Pod for Located<V, I> {}

macro_rules! primitives {
    ($($bits:ty: $($name:ty)*;)*) => {$($(
        impl sealed::Primitive for $name {
            type Bits = $bits;
        }
        const _: () = assert!(size_of::<$name>() == size_of::<$bits>());
    )*)*};
}

primitives!(u8: u8 i8; u16: u16 i16; u32: u32 i32 f32; u64: u64 i64 f64 usize isize; u128: u128 i128;);

/// The [`Located`] with the least value. With a NaN among the values, it may be any of them.
#[derive(Clone, Copy, Debug)]
pub struct MinLoc;
/// The [`Located`] with the greatest value. With a NaN among the values, it may be any of them.
#[derive(Clone, Copy, Debug)]
pub struct MaxLoc;

impl<V: sealed::Primitive, I: sealed::Primitive + Ord> sealed::Apply<Located<V, I>> for MinLoc {
    fn built_in(&self) -> Option<Reducer> {
        Some(Reducer::locating::<V, I>(Operation::MinLoc))
    }
}

impl<V: sealed::Primitive, I: sealed::Primitive + Ord> sealed::Apply<Located<V, I>> for MaxLoc {
    fn built_in(&self) -> Option<Reducer> {
        Some(Reducer::locating::<V, I>(Operation::MaxLoc))
    }
}
