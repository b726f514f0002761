//! `libmpi_abi.so`: the MPI 5.0 standard ABI as a thin face on rmpi's engine. It checks arguments,
//! keeps handles, and describes derived datatypes as layouts. `include/mpi.h` lists what is here.
//!
//! The exported functions are in `api/`, and come in through `entry.rs`. They find their
//! objects in `state.rs`. The files that define those objects know nothing of the state.
#![allow(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the standard fixes names and signatures"
)]

mod api;
mod buffer;
mod communicator;
mod constants;
mod datatype;
mod entry;
mod failure;
mod group;
mod operation;
mod packed;
mod pointer;
mod request;
mod request_array;
mod scratch;
mod state;
mod status;
mod table;
