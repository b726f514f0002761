//! `MPI_Status`.

use std::ffi::c_int;
use std::mem::offset_of;

use crate::constants::{ANY_SOURCE, ANY_TAG, PROC_NULL};
use crate::failure::Outcome;
use crate::pointer::Pointer;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    envelope: Envelope,
    error: c_int,
    private: Private,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Envelope {
    source: c_int,
    tag: c_int,
}

/// The fields that a program can name.
#[derive(Clone, Copy)]
pub enum Field {
    Source,
    Tag,
    Error,
}

/// The five ints that the standard leaves to the library.
#[derive(Clone, Copy)]
#[repr(C)]
struct Private {
    bytes_low: u32,
    bytes_high: u32,
    cancelled: c_int,
    unused: [c_int; 2],
}

const _: () = assert!(size_of::<Status>() == 32 && align_of::<Status>() == 4);
const _: () = assert!(offset_of!(Status, error) == 8);

impl Status {
    pub const EMPTY: Self = Self::new(ANY_SOURCE, ANY_TAG, 0);
    pub const FROM_PROC_NULL: Self = Self::new(PROC_NULL, ANY_TAG, 0);
    pub const CANCELLED: Self = {
        let mut status = Self::EMPTY;
        status.private.cancelled = 1;
        status
    };

    #[inline(always)]
    const fn new(source: c_int, tag: c_int, bytes: usize) -> Self {
        Self {
            envelope: Envelope { source, tag },
            error: 0,
            private: Private {
                bytes_low: bytes as u32,
                bytes_high: (bytes >> 32) as u32,
                cancelled: 0,
                unused: [0; 2],
            },
        }
    }

    #[inline(always)]
    pub fn of(status: rmpi_engine::Status) -> Self {
        Self::new(status.source as c_int, status.tag as c_int, status.bytes)
    }

    pub fn of_bytes(bytes: usize) -> Self {
        Self::new(ANY_SOURCE, ANY_TAG, bytes)
    }

    pub fn bytes(&self) -> usize {
        self.private.bytes_low as usize | (self.private.bytes_high as usize) << 32
    }

    pub fn is_cancelled(&self) -> bool {
        self.private.cancelled != 0
    }

    pub fn set_bytes(&mut self, bytes: usize) {
        self.private.bytes_low = bytes as u32;
        self.private.bytes_high = (bytes >> 32) as u32;
    }

    pub fn set_cancelled(&mut self, is_cancelled: bool) {
        self.private.cancelled = is_cancelled.into();
    }

    pub fn field(status: Pointer<Self>, field: Field) -> Pointer<c_int> {
        status.field(match field {
            Field::Source => offset_of!(Self, envelope.source),
            Field::Tag => offset_of!(Self, envelope.tag),
            Field::Error => offset_of!(Self, error),
        })
    }

    /// Stores all but the error field, which only the calls on several requests may change.
    #[inline(always)]
    pub fn store(self, status: Pointer<Self>) -> Outcome {
        if status.is_null() {
            return Ok(());
        }
        status
            .field(offset_of!(Self, envelope))
            .set(self.envelope)?;
        status.field(offset_of!(Self, private)).set(self.private)
    }

    /// Stores what the standard gives for a null or inactive request. That includes the error field.
    #[inline(always)]
    pub fn store_empty(status: Pointer<Self>) -> Outcome {
        Self::EMPTY.store(status)?;
        Self::store_error(0, status)
    }

    pub fn store_error(code: c_int, status: Pointer<Self>) -> Outcome {
        if status.is_null() {
            return Ok(());
        }
        Self::field(status, Field::Error).set(code)
    }
}
