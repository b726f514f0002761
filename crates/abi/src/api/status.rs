//! The functions that read and write a status.

use std::ffi::c_int;

use crate::buffer::too_large;
use crate::call::Mpi;
use crate::count::{self, Counts};
use crate::failure::Outcome;
use crate::pointer::Pointer;
pub use crate::status::Field::{Error, Source, Tag};
use crate::status::{Field, Status};

pub fn get_count(mpi: Mpi, status: Pointer<Status>, datatype: usize, count: Counts) -> Outcome {
    let bytes = status.get()?.bytes();
    let size = mpi.datatype(datatype)?.size();
    let whole = bytes.checked_div(size).unwrap_or(0);
    count.set(bytes.is_multiple_of(size).then_some(whole))
}

pub fn get_elements(mpi: Mpi, status: Pointer<Status>, datatype: usize, count: Counts) -> Outcome {
    count.set(mpi.datatype(datatype)?.elements_in(status.get()?.bytes()))
}

fn change(status: Pointer<Status>, change: impl FnOnce(&mut Status)) -> Outcome {
    let mut changed = status.get()?;
    change(&mut changed);
    status.set(changed)
}

pub fn status_set_elements(
    mpi: Mpi,
    status: Pointer<Status>,
    datatype: usize,
    count: i64,
) -> Outcome {
    let bytes = mpi.datatype(datatype)?.bytes_of(count::checked(count)?);
    let bytes = bytes.ok_or_else(too_large)?;
    change(status, |status| status.set_bytes(bytes))
}

pub fn test_cancelled(status: Pointer<Status>, flag: Pointer<c_int>) -> Outcome {
    flag.set(status.get()?.is_cancelled().into())
}

pub fn status_set_cancelled(status: Pointer<Status>, flag: c_int) -> Outcome {
    change(status, |status| status.set_cancelled(flag != 0))
}

pub fn get(status: Pointer<Status>, value: Pointer<c_int>, field: Field) -> Outcome {
    value.set(Status::field(status, field).get()?)
}

pub fn set(status: Pointer<Status>, value: c_int, field: Field) -> Outcome {
    Status::field(status, field).set(value)
}
