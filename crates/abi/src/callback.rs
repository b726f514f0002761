//! The types of the program's functions that the library calls. Handles are passed as `usize`.
//!
//! Any of them may throw a C++ exception, which Rust cannot catch. So whatever must follow a call is done by a guard's `drop`.

use std::ffi::c_int;

use crate::buffer::Address;
use crate::pointer::Pointer;
use crate::status::Status;

/// `MPI_User_function`: sets the second array to the first combined with the second.
pub type Operator<Count> = unsafe extern "C-unwind" fn(*mut u8, *mut u8, *mut Count, *mut usize);

/// Takes the communicator and the error's code.
pub type ErrorHandler = unsafe extern "C-unwind" fn(*mut usize, *mut c_int, ...);

/// Takes the object, the key, the key's state and the value. It stores a copy, and whether to keep that.
pub type CopyAttribute =
    unsafe extern "C-unwind" fn(usize, c_int, Address, Address, *mut Address, *mut c_int) -> c_int;
/// Takes the object, the key, the value and the key's state.
pub type DeleteAttribute = unsafe extern "C-unwind" fn(usize, c_int, Address, Address) -> c_int;

pub type QueryRequest = unsafe extern "C-unwind" fn(Address, Pointer<Status>) -> c_int;
pub type FreeRequest = unsafe extern "C-unwind" fn(Address) -> c_int;
/// Takes whether the request is complete already.
pub type CancelRequest = unsafe extern "C-unwind" fn(Address, c_int) -> c_int;
