//! The kinds of values whose constants differ between the two interfaces. Any other value of a kind, such as a handle that
//! the program has made, is the same number in both.

use std::ffi::c_int;

pub trait Kind {
    type Mpich: Copy;
    type Abi: Copy + PartialEq;
    /// No function gives this, so it shows that a result was not stored.
    const UNSET: Self::Abi;

    fn to_abi(value: Self::Mpich) -> Self::Abi;
    fn to_mpich(value: Self::Abi) -> Self::Mpich;
}

#[allow(clippy::all)]
mod listed {
    use super::{Kind, c_int};

    include!(concat!(env!("OUT_DIR"), "/kinds.rs"));
}
pub use listed::*;

/// A file's access mode, or the assertions of an epoch.
pub struct Mode;

impl Kind for Mode {
    type Mpich = c_int;
    type Abi = c_int;
    const UNSET: c_int = c_int::MIN;

    fn to_abi(value: c_int) -> c_int {
        bit_by_bit(value, ModeBit::to_abi)
    }

    fn to_mpich(value: c_int) -> c_int {
        bit_by_bit(value, ModeBit::to_mpich)
    }
}

fn bit_by_bit(bits: c_int, translate: impl Fn(c_int) -> c_int) -> c_int {
    match bits & bits.wrapping_neg() {
        0 => 0,
        lowest => translate(lowest) | bit_by_bit(bits ^ lowest, translate),
    }
}

/// An error's class or code. Those that a program adds follow `MPI_ERR_LASTCODE`, which differs.
pub struct ErrorCode;

impl Kind for ErrorCode {
    type Mpich = c_int;
    type Abi = c_int;
    const UNSET: c_int = c_int::MIN;

    fn to_abi(code: c_int) -> c_int {
        swap_added(code).unwrap_or_else(|| ErrorClass::to_abi(code))
    }

    #[inline(always)]
    fn to_mpich(code: c_int) -> c_int {
        #[cold]
        fn failure(code: c_int) -> c_int {
            swap_added(code).unwrap_or_else(|| ErrorClass::to_mpich(code))
        }
        if code == 0 { 0 } else { failure(code) }
    }
}

/// Gives the code at the same distance from the other interface's `MPI_ERR_LASTCODE`.
fn swap_added(code: c_int) -> Option<c_int> {
    const STANDARD: c_int = 16383;
    const MPICH: c_int = 0x3fff_ffff;
    let follows = |last: c_int| code > last && code - last < MPICH - STANDARD;
    let swap = |from, to| follows(from).then(|| code - from + to);
    swap(STANDARD, MPICH).or_else(|| swap(MPICH, STANDARD))
}
