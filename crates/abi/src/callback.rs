//! The types of the program's functions that the library calls. Handles are passed as `usize`.
//!
//! Any of them may throw a C++ exception, which Rust cannot catch. So whatever must follow a call is done by a guard's `drop`.

use std::ffi::c_int;

use crate::buffer::Address;
use crate::pointer::Pointer;
use crate::status::Status;

/// `MPI_User_function`: sets the second array to the first combined with the second.
pub type Operator<Count> = unsafe extern "C-unwind" fn(*mut u8, *mut u8, *mut Count, *mut usize);

/// The same for `private.rs`: it takes the count and the datatype by value, and then its state.
pub type StatefulOperator = unsafe extern "C-unwind" fn(*mut u8, *mut u8, i64, usize, Address);
pub type Destructor = unsafe extern "C" fn(Address);

/// For `private.rs`. It takes the object, the error's code and its state.
pub type StatefulHandler = unsafe extern "C-unwind" fn(usize, c_int, usize);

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
