//! Pointers from C. Only a C caller can make one, and the standard obliges it to pass either null
//! or memory of the length that the other arguments imply. So using one needs only a null check.

use std::ffi::{CStr, c_char, c_int};

use crate::buffer::Address;
use crate::failure::{Class, Outcome};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<T: Copy>(*mut T);

impl<T: Copy> Pointer<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// Shows `visit` a pointer to `value`, which it must not keep.
    pub fn lend<R>(value: &mut T, visit: impl FnOnce(Self) -> R) -> R {
        visit(Self(value))
    }

    /// # Safety
    /// It may only be read, and only while `values` stay where they are.
    pub unsafe fn of(values: &[T]) -> Self {
        Self(values.as_ptr().cast_mut())
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn addr(self) -> usize {
        self.0.addr()
    }

    #[inline(always)]
    fn checked(self) -> Outcome<*mut T> {
        if self.is_null() {
            Err(Class::Arg.because("an argument is a null pointer"))
        } else {
            Ok(self.0)
        }
    }

    /// An element of the array that this points to. Null stays null.
    #[inline(always)]
    pub fn at(self, index: usize) -> Self {
        if self.is_null() {
            self
        } else {
            Self(self.0.wrapping_add(index))
        }
    }

    #[inline(always)]
    pub fn get(self) -> Outcome<T> {
        let pointer = self.checked()?;
        // SAFETY: it is not null, so the C caller vouches for it.
        Ok(unsafe { pointer.read() })
    }

    #[inline(always)]
    pub fn set(self, value: T) -> Outcome {
        let pointer = self.checked()?;
        // SAFETY: it is not null, so the C caller vouches for it.
        unsafe { pointer.write(value) };
        Ok(())
    }

    /// A field that starts `bytes` into the value.
    #[inline(always)]
    pub fn field<F: Copy>(self, bytes: usize) -> Pointer<F> {
        Pointer(Pointer(self.0.cast::<u8>()).at(bytes).0.cast())
    }

    pub fn get_all(self, count: usize) -> Outcome<Vec<T>> {
        (0..count).map(|index| self.at(index).get()).collect()
    }

    pub fn set_all(self, values: impl IntoIterator<Item = T>) -> Outcome {
        values
            .into_iter()
            .enumerate()
            .try_for_each(|(index, value)| self.at(index).set(value))
    }
}

impl Pointer<c_char> {
    pub fn get_text(self) -> Outcome<Vec<u8>> {
        let pointer = self.checked()?;
        // SAFETY: it is not null, so the C caller vouches for a string that ends with a zero.
        Ok(unsafe { CStr::from_ptr(pointer) }.to_bytes().into())
    }

    /// Stores as much of `text` as fits in `room` with its zero, and gives the length of that.
    pub fn set_text(self, text: impl AsRef<[u8]>, room: usize) -> Outcome<c_int> {
        let text = text.as_ref();
        let kept = &text[..text.len().min(room - 1)];
        self.set_all(kept.iter().chain(&[0]).map(|&byte| byte as c_char))?;
        Ok(kept.len() as c_int)
    }
}

/// For an argument that C declares as `void *`.
impl<T: Copy> From<Address> for Pointer<T> {
    fn from(address: Address) -> Self {
        Self(address.as_ptr().cast())
    }
}
