//! Pointers from C. The standard obliges a caller to pass either null or memory of the length that the other arguments
//! imply, so using one needs only a null check. A null pointer is passed on, and the standard ABI's function refuses it.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;

/// A `void *`, which this library only passes on.
pub type Address = isize;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<'a, T: Copy>(*mut T, PhantomData<&'a T>);

impl<T: Copy> Pointer<'_, T> {
    #[inline(always)]
    pub fn address(self) -> Address {
        self.0.expose_provenance() as Address
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// An element of the array that this points to. Null stays null.
    #[inline(always)]
    pub fn at(self, index: usize) -> Self {
        match self.is_null() {
            true => self,
            false => Self(self.0.wrapping_add(index), PhantomData),
        }
    }

    #[inline(always)]
    pub fn get(self) -> Option<T> {
        // SAFETY: it is not null, so the C caller vouches for it.
        (!self.is_null()).then(|| unsafe { self.0.read() })
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        if !self.is_null() {
            // SAFETY: it is not null, so the C caller vouches for it.
            unsafe { self.0.write(value) }
        }
    }

    /// The elements of an array. There are none if it is null.
    #[inline(always)]
    pub fn all(self, length: impl Into<i64>) -> impl Iterator<Item = T> {
        (0..self.length(length)).filter_map(move |index| self.at(index).get())
    }

    /// How many elements may be touched, of an array that is said to have `length`.
    #[inline(always)]
    pub fn length(self, length: impl Into<i64>) -> usize {
        match self.is_null() {
            true => 0,
            false => length.into().max(0) as usize,
        }
    }

    /// Stands in for this pointer: it is null if this is, and else points to `values`.
    #[inline(always)]
    pub fn replaced_by<U: Copy>(self, values: &mut [U]) -> Pointer<'_, U> {
        match self.is_null() {
            true => None.into(),
            false => Pointer(values.as_mut_ptr(), PhantomData),
        }
    }
}

impl<'a, T: Copy> From<&'a mut T> for Pointer<'a, T> {
    fn from(value: &'a mut T) -> Self {
        Self(value, PhantomData)
    }
}

impl<'a, T: Copy> From<Option<&'a mut T>> for Pointer<'a, T> {
    #[inline(always)]
    fn from(value: Option<&'a mut T>) -> Self {
        value.map_or(Self(std::ptr::null_mut(), PhantomData), Self::from)
    }
}

/// For a `const char *`.
impl<'a> From<&'a CStr> for Pointer<'a, c_char> {
    fn from(text: &'a CStr) -> Self {
        Self(text.as_ptr().cast_mut(), PhantomData)
    }
}

/// For a pointer that C declares as `void *`.
impl<T: Copy> From<Address> for Pointer<'_, T> {
    fn from(address: Address) -> Self {
        Self(
            std::ptr::with_exposed_provenance_mut(address as usize),
            PhantomData,
        )
    }
}
