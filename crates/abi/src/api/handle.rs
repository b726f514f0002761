//! Handles and statuses as ints. A handle is a small number already.

use std::ffi::c_int;

use crate::failure::Outcome;
use crate::pointer::Pointer;
use crate::status::Status;

/// One that does not fit becomes 0, which is no handle.
pub fn to_int(handle: usize) -> c_int {
    handle.try_into().unwrap_or(0)
}

pub fn from_int(number: c_int) -> usize {
    number as usize
}

pub fn status_c2f(status: Pointer<Status>, ints: Pointer<c_int>) -> Outcome {
    ints.field(0).set(status.get()?)
}

pub fn status_f2c(ints: Pointer<c_int>, status: Pointer<Status>) -> Outcome {
    status.set(ints.field(0).get()?)
}
