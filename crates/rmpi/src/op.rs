//! What reductions do.
//!
//! For a given number of ranks, a reduction gives the same bits on every rank and in every run, whatever the
//! placement, the transport or the length: it always splits the ranks at the largest power of two below their number,
//! with lower ranks on the left. Only a NaN's sign and payload may vary. Scans have a fixed order of their own.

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
pub trait Op<T>: sealed::Apply<T> {}

impl<T, O: sealed::Apply<T>> Op<T> for O {}

mod sealed {
    pub trait Apply<T> {
        /// The vectorised form, if there is one.
        fn built_in(&self) -> Option<super::Reducer>;
        fn apply(&self, left: T, right: T) -> T;
    }

    pub trait Integer: super::Number {}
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
        rmpi_engine::zip(out, left, right, |a, b| op.apply(a, b))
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

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident: $bound:path,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl<T: $bound> sealed::Apply<T> for $name {
            #[inline(always)]
            fn built_in(&self) -> Option<Reducer> {
                Some(Reducer::built_in::<T>(Operation::$name))
            }

            fn apply(&self, left: T, right: T) -> T {
                T::apply(Operation::$name, left, right)
            }
        }
    )*};
}

operations! {
    /// The sum of primitive numbers. Integers wrap.
    Sum: Number,
    /// The product of primitive numbers. Integers wrap.
    Prod: Number,
    /// The least of primitive numbers. Any NaN gives NaN, and -0.0 is less than 0.0.
    Min: Number,
    /// The greatest of primitive numbers. Any NaN gives NaN, and 0.0 is greater than -0.0.
    Max: Number,
    /// The bits that are set in every integer.
    BitAnd: sealed::Integer,
    /// The bits that are set in any integer.
    BitOr: sealed::Integer,
    /// The bits that are set in an odd number of integers.
    BitXor: sealed::Integer,
}

macro_rules! integers {
    ($($name:ty)*) => {$(impl sealed::Integer for $name {})*};
}

integers!(u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 usize isize);
