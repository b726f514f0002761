//! Packing into a program's own buffer. The packed form is the bytes that a message would carry.

use std::ffi::c_char;
use std::rc::Rc;

use rmpi_engine::{RawSpanMut, Span};

use crate::buffer::{Address, Elements};
use crate::call::Mpi;
use crate::count::{self, Counts};
use crate::datatype::{Type, external};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::scratch::Scratch;
use crate::state::type_for_count;

/// The next `len` bytes of a buffer of `size`. It moves `position` past them.
fn advance(buffer: Address, size: i64, position: Counts, len: usize) -> Outcome<RawSpanMut> {
    let start = count::checked(position.get(0)?)?;
    let left = count::checked(size)?.saturating_sub(start);
    if len > left {
        return Err(Class::Truncate.because(format_args!(
            "{len} bytes are needed, but the packed buffer has only {left} left"
        )));
    }
    if len > 0 && buffer.as_ptr().is_null() {
        return Err(Class::Buffer.because("the packed buffer is null"));
    }
    position.set(Some(start + len))?;
    Ok(match len {
        0 => RawSpanMut::EMPTY,
        _ => buffer.span(start as isize, len),
    })
}

pub fn pack(
    mpi: Mpi,
    data: Elements,
    out: Address,
    size: i64,
    position: Counts,
    comm: usize,
) -> Outcome {
    mpi.comm(comm)?;
    let buffer = mpi.buffer(data)?;
    let slot = advance(out, size, position, buffer.data.len())?;
    buffer.data.readable().pack(0, slot);
    Ok(())
}

pub fn unpack(
    mpi: Mpi,
    input: Address,
    size: i64,
    position: Counts,
    out: Elements,
    comm: usize,
) -> Outcome {
    mpi.comm(comm)?;
    let buffer = mpi.buffer(out)?;
    let packed = advance(input, size, position, buffer.data.len())?;
    buffer.data.unpack(0, packed.span());
    Ok(())
}

fn type_of(mpi: Mpi, datatype: usize, count: i64) -> Outcome<Rc<Type>> {
    mpi.datatype(type_for_count(datatype, count::checked(count)?))
}

fn store_size(count: i64, element_bytes: usize, size: Counts) -> Outcome {
    let limit = match size {
        Counts::Ints(_) => i32::MAX.into(),
        Counts::Large(_) => i64::MAX,
    };
    let bytes = count::checked(count)?.saturating_mul(element_bytes);
    if bytes > limit as usize {
        return Err(Class::ValueTooLarge.because(format_args!("the size is over {limit} bytes")));
    }
    size.set(Some(bytes))
}

pub fn pack_size(mpi: Mpi, count: i64, datatype: usize, comm: usize, size: Counts) -> Outcome {
    mpi.comm(comm)?;
    store_size(count, type_of(mpi, datatype, count)?.size(), size)
}

fn check_representation(name: Pointer<c_char>) -> Outcome {
    if name.get_text()? != b"external32" {
        return Err(Class::UnsupportedDatarep.because("the only representation is external32"));
    }
    Ok(())
}

fn to_vec(bytes: RawSpanMut) -> Vec<u8> {
    let mut vector = Vec::new();
    bytes.span().append_to(&mut vector);
    vector
}

pub fn pack_external(
    mpi: Mpi,
    representation: Pointer<c_char>,
    data: Elements,
    out: Address,
    size: i64,
    position: Counts,
) -> Outcome {
    check_representation(representation)?;
    let buffer = mpi.buffer(data)?;
    let native = to_vec(Scratch::copy_of(buffer.data.readable())?.bytes);
    let datatype = type_of(mpi, data.datatype, data.count)?;
    let converted = external::export(external::words(&datatype, data.count as usize), &native)?;
    advance(out, size, position, converted.len())?.copy_from(Span::from(&converted[..]));
    Ok(())
}

pub fn unpack_external(
    mpi: Mpi,
    representation: Pointer<c_char>,
    input: Address,
    size: i64,
    position: Counts,
    out: Elements,
) -> Outcome {
    check_representation(representation)?;
    let buffer = mpi.buffer(out)?;
    let datatype = type_of(mpi, out.datatype, out.count)?;
    let count = out.count as usize;
    let packed = advance(
        input,
        size,
        position,
        count * datatype.signature.external_bytes,
    )?;
    let native = external::import(external::words(&datatype, count), &to_vec(packed));
    buffer.data.unpack(0, Span::from(&native[..]));
    Ok(())
}

pub fn pack_external_size(
    mpi: Mpi,
    representation: Pointer<c_char>,
    count: i64,
    datatype: usize,
    size: Counts,
) -> Outcome {
    check_representation(representation)?;
    store_size(
        count,
        type_of(mpi, datatype, count)?.signature.external_bytes,
        size,
    )
}
