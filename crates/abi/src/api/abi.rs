//! What the ABI leaves open: the sizes of some C types, and Fortran's types. Those are fixed at gfortran's defaults.

use std::ffi::c_int;

use super::info::{self, Info};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

pub fn abi_get_version(major: Pointer<c_int>, minor: Pointer<c_int>) -> Outcome {
    major.set(1)?;
    minor.set(0)
}

pub fn abi_get_info(made: Pointer<usize>) -> Outcome {
    let mut info = Info::default();
    for name in ["aint", "count", "offset"] {
        info.put(format!("mpi_{name}_size"), "8");
    }
    info::register(info, made)
}

pub fn abi_get_fortran_info(made: Pointer<usize>) -> Outcome {
    let mut info = Info::default();
    for name in ["logical", "integer", "real"] {
        info.put(format!("mpi_{name}_size"), "4");
    }
    info.put("mpi_double_precision_size", "8");
    for (name, sizes) in [
        ("logical", &[1, 2, 4, 8, 16][..]),
        ("integer", &[1, 2, 4, 8, 16]),
        ("real", &[2, 4, 8, 16]),
        ("complex", &[4, 8, 16, 32]),
    ] {
        for size in sizes {
            info.put(format!("mpi_{name}{size}_supported"), "true");
        }
    }
    info.put("mpi_double_complex_supported", "true");
    info::register(info, made)
}

pub fn abi_get_fortran_booleans(
    size: c_int,
    true_value: Pointer<u8>,
    false_value: Pointer<u8>,
    is_set: Pointer<c_int>,
) -> Outcome {
    if ![1, 2, 4, 8, 16].contains(&size) {
        return Err(Class::Arg.because(format_args!("there is no logical of {size} bytes")));
    }
    true_value.set_all((0..size).map(|index| u8::from(index == 0)))?;
    false_value.set_all((0..size).map(|_| 0))?;
    is_set.set(1)
}

pub fn abi_set_fortran_info(_info: usize) -> Outcome {
    Err(Class::Abi.because("Fortran's types are set already"))
}

pub fn abi_set_fortran_booleans(_size: c_int, _true: Pointer<u8>, _false: Pointer<u8>) -> Outcome {
    Err(Class::Abi.because("Fortran's logical values are set already"))
}
