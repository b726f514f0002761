//! Arguments that are ints in a function's ordinary form, and 64 bits wide in its large-count form.

use std::ffi::c_int;

use crate::constants::UNDEFINED;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

/// A count, which must not be negative.
#[inline(always)]
pub fn checked(count: impl Into<i64>) -> Outcome<usize> {
    let count = count.into();
    usize::try_from(count).map_err(|_| negative(count))
}

#[cold]
fn negative(count: i64) -> crate::failure::Failure {
    Class::Count.because(format_args!("the count is {count}"))
}

/// A number that knows which form it was passed to.
#[derive(Clone, Copy)]
pub struct Count {
    pub value: i64,
    pub is_large: bool,
}

impl From<c_int> for Count {
    fn from(value: c_int) -> Self {
        Self {
            value: value.into(),
            is_large: false,
        }
    }
}

impl From<i64> for Count {
    fn from(value: i64) -> Self {
        Self {
            value,
            is_large: true,
        }
    }
}

/// A pointer to one such number, or to an array of them.
#[derive(Clone, Copy)]
pub enum Counts {
    Ints(Pointer<c_int>),
    Large(Pointer<i64>),
}

impl From<Pointer<c_int>> for Counts {
    #[inline(always)]
    fn from(pointer: Pointer<c_int>) -> Self {
        Self::Ints(pointer)
    }
}

impl From<Pointer<i64>> for Counts {
    #[inline(always)]
    fn from(pointer: Pointer<i64>) -> Self {
        Self::Large(pointer)
    }
}

impl Counts {
    #[inline]
    pub fn get(self, index: usize) -> Outcome<i64> {
        match self {
            Self::Ints(pointer) => pointer.at(index).get().map(i64::from),
            Self::Large(pointer) => pointer.at(index).get(),
        }
    }

    pub fn get_all(self, len: usize) -> Outcome<Vec<i64>> {
        (0..len).map(|index| self.get(index)).collect()
    }

    /// Stores `value`, or `MPI_UNDEFINED` if there is none or it does not fit.
    pub fn set(self, value: Option<usize>) -> Outcome {
        match self {
            Self::Ints(pointer) => pointer.set(or_undefined(value)),
            Self::Large(pointer) => pointer.set(or_undefined(value)),
        }
    }
}

fn or_undefined<T: TryFrom<usize> + From<c_int>>(value: Option<usize>) -> T {
    let fitting = value.and_then(|value| value.try_into().ok());
    fitting.unwrap_or(UNDEFINED.into())
}
