//! The values from `mpi.h.in` that several files need, without their `MPI_` prefix.

use std::ffi::c_int;

pub const ANY_SOURCE: c_int = -1;
pub const ANY_TAG: c_int = -2;
pub const PROC_NULL: c_int = -3;
pub const ROOT: c_int = -4;
pub const UNDEFINED: c_int = -32766;

pub const THREAD_SINGLE: c_int = 0;
pub const THREAD_FUNNELED: c_int = 1024;
pub const THREAD_SERIALIZED: c_int = 2048;
pub const THREAD_MULTIPLE: c_int = 4096;

pub const OP_NULL: usize = 0x20;
pub const REPLACE: usize = 0x3c;
pub const NO_OP: usize = 0x3d;
pub const COMM_NULL: usize = 0x100;
pub const COMM_WORLD: usize = 0x101;
pub const COMM_SELF: usize = 0x102;
pub const GROUP_NULL: usize = 0x108;
pub const GROUP_EMPTY: usize = 0x109;
pub const WIN_NULL: usize = 0x110;
pub const FILE_NULL: usize = 0x118;
pub const INFO_NULL: usize = 0x130;
pub const ERRHANDLER_NULL: usize = 0x140;
pub const ERRORS_ARE_FATAL: usize = 0x141;
pub const ERRORS_RETURN: usize = 0x143;
pub const REQUEST_NULL: usize = 0x180;
pub const DATATYPE_NULL: usize = 0x200;
pub const BYTE: usize = 0x247;

/// The standard keeps the handles below this for predefined objects.
pub const PREDEFINED_HANDLES: usize = 0x400;

pub const IDENT: c_int = 201;
pub const CONGRUENT: c_int = 202;
pub const SIMILAR: c_int = 203;
pub const UNEQUAL: c_int = 204;
