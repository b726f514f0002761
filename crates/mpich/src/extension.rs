//! What programs and bindings expect of MPICH beyond the standard: its variables, and answers about itself.

#![allow(non_upper_case_globals, reason = "the names are MPICH's")]

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicIsize};

use crate::pointer::{Address, Pointer};

/// These have the standard ABI's values, and so need no translation.
#[unsafe(no_mangle)]
static MPI_UNWEIGHTED: Address = 10;
#[unsafe(no_mangle)]
static MPI_WEIGHTS_EMPTY: Address = 11;
#[unsafe(no_mangle)]
static MPI_T_PVAR_ALL_HANDLES: Address = 1;

// The Fortran bindings store to these, so they are atomics. This library never reads them.
#[unsafe(no_mangle)]
static MPIR_fortran_true: AtomicI32 = AtomicI32::new(1);
#[unsafe(no_mangle)]
static MPIR_fortran_false: AtomicI32 = AtomicI32::new(0);
#[unsafe(no_mangle)]
static MPI_F_STATUS_IGNORE: AtomicIsize = AtomicIsize::new(0);
#[unsafe(no_mangle)]
static MPI_F_STATUSES_IGNORE: AtomicIsize = AtomicIsize::new(0);

type FortranStatus = [AtomicI32; 5];

#[unsafe(no_mangle)]
static MPIR_F08_MPI_STATUS_IGNORE_OBJ: FortranStatus = [const { AtomicI32::new(0) }; 5];
#[unsafe(no_mangle)]
static MPIR_F08_MPI_STATUSES_IGNORE_OBJ: FortranStatus = [const { AtomicI32::new(0) }; 5];
#[unsafe(no_mangle)]
static mut MPI_F08_STATUS_IGNORE: &FortranStatus = &MPIR_F08_MPI_STATUS_IGNORE_OBJ;
#[unsafe(no_mangle)]
static mut MPI_F08_STATUSES_IGNORE: &FortranStatus = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;

/// This is not the standard ABI. mpi4py asks, to choose its module.
pub fn abi_get_version(major: Pointer<c_int>, minor: Pointer<c_int>) -> c_int {
    major.set(-1);
    minor.set(-1);
    0
}

/// The answer whether buffers may be on a GPU.
pub fn no_support() -> c_int {
    0
}

pub fn gpu_query_support(_kind: c_int, is_supported: Pointer<c_int>) -> c_int {
    is_supported.set(no_support());
    0
}
