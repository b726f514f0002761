//! `libmpi_abi.so`: the MPI 5.0 standard ABI as a thin face on rmpi's engine. It checks arguments, keeps handles, and
//! packs derived datatypes. `include/mpi.h` lists what is here.
#![allow(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the standard fixes names and signatures"
)]

/// Defines exported functions. A body gets the state as `$mpi`, and its error goes to the handler of the communicator
/// named after `on`.
macro_rules! functions {
    ($mpi:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) $(on $comm:ident)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> std::ffi::c_int {
            let comm = [$($comm,)? crate::communicator::COMM_NULL][0];
            crate::state::enter(stringify!($name), comm, #[inline(always)] |$mpi| $body)
        }
    )*};
}

mod buffer;
mod cart;
mod collective;
mod communicator;
mod datatype;
mod environment;
mod failure;
mod group;
mod point;
mod pointer;
mod reduction;
mod request;
mod state;

/// `MPI_UNDEFINED`.
const UNDEFINED: std::ffi::c_int = -32766;
/// `MPI_PROC_NULL`.
const PROC_NULL: std::ffi::c_int = -3;
