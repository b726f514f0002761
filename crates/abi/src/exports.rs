//! The exported functions, which `build/exports.rs` writes.
#![allow(
    non_snake_case,
    unused_mut,
    unused_variables,
    clippy::redundant_closure,
    clippy::useless_conversion,
    reason = "the standard fixes the names, and every function is written in one way"
)]

use std::ffi::{c_char, c_int};

use crate::api;
use crate::api::persistent::{Collective, Side};
use crate::buffer::Address;
use crate::call::Mpi;
use crate::callback::{
    CancelRequest, CopyAttribute, DeleteAttribute, ErrorHandler, FreeRequest, Operator,
    QueryRequest,
};
use crate::constants::COMM_NULL;
use crate::ending::{Later, Now};
use crate::entry::{error_code, shared, unsupported};
use crate::pointer::Pointer;
use crate::status::Status;

const _: () = assert!(
    size_of::<isize>() == size_of::<i64>(),
    "MPI_Aint is taken for an i64"
);

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
