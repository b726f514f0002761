//! The MPI 5.0 standard ABI as a thin face on rmpi's engine. It checks arguments, keeps handles, and describes derived
//! datatypes as layouts. C programs get it as `libmpi_abi.so`. A Rust program needs only [`lend()`].
//!
//! `functions.txt` lists every function, and `exports.rs` is made from it. A call comes in through
//! `entry.rs` to its function in `api/`, which finds its objects in `state.rs`.
#![allow(
    clippy::too_many_arguments,
    reason = "the standard fixes the signatures"
)]

mod api;
mod attribute;
mod between_groups;
mod buffer;
mod call;
mod callback;
mod communicator;
mod completion;
mod constants;
mod count;
mod datatype;
mod ending;
mod entry;
mod errors;
mod exchange;
mod exports;
mod failure;
mod file;
mod group;
mod identity;
mod kernels;
mod keyval;
mod lend;
mod operation;
mod overlap;
mod packed;
mod per_rank;
mod pointer;
mod private;
mod reduction;
mod request;
mod request_array;
mod retired;
mod scratch;
mod shared_pointer;
mod site;
mod state;
mod status;
mod table;
mod window;

pub use lend::{Lent, MPI_Comm, lend};
