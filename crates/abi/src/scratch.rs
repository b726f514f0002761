//! Memory for the copies that the library makes of a program's data.

use std::mem::MaybeUninit;

use rmpi_engine::{RawSpanMut, SendBuffer};

use crate::failure::{Class, Outcome};

/// Enough for any C type, `long double` included.
pub const ALIGNMENT: usize = 16;

const _: () = assert!(align_of::<u128>() == ALIGNMENT && size_of::<u128>() == ALIGNMENT);

/// Bytes that stay where they are when this value moves. They start uninitialised, so that making
/// them costs nothing for each byte.
pub struct Scratch {
    _memory: Vec<MaybeUninit<u128>>,
    /// Whoever copies this span keeps the scratch memory for as long as it is used.
    pub bytes: RawSpanMut,
}

impl Scratch {
    pub fn new(len: usize) -> Outcome<Self> {
        let mut memory = Vec::<MaybeUninit<u128>>::new();
        if memory.try_reserve_exact(len.div_ceil(ALIGNMENT)).is_err() {
            return Err(
                Class::NoMem.because(format_args!("there is no memory for a copy of {len} bytes"))
            );
        }
        // SAFETY: the capacity covers `len` bytes. Nothing else uses the vector, which is kept
        // beside the span.
        let bytes = unsafe { RawSpanMut::new(memory.as_mut_ptr().cast(), len) };
        Ok(Self {
            _memory: memory,
            bytes,
        })
    }

    /// The packed bytes of `data`, for a call that is about to overwrite them.
    pub fn copy_of(data: impl Into<SendBuffer>) -> Outcome<Self> {
        let data = data.into();
        let copy = Self::new(data.len())?;
        data.pack(0, copy.bytes);
        Ok(copy)
    }
}
