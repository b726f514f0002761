//! The functions that ask about a datatype, commit it and free it.

use std::ffi::c_int;
use std::rc::Rc;

use crate::attribute;
use crate::call::Mpi;
use crate::constants::DATATYPE_NULL;
use crate::count::Counts;
use crate::datatype::{Combiner, Contents, Type};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

const TYPECLASS_INTEGER: c_int = 192;
const TYPECLASS_REAL: c_int = 193;
const TYPECLASS_COMPLEX: c_int = 194;

pub fn type_commit(mpi: Mpi, datatype: Pointer<usize>) -> Outcome {
    mpi.datatype(datatype.get()?)?.is_committed.set(true);
    Ok(())
}

pub fn type_free(mpi: Mpi, datatype: Pointer<usize>) -> Outcome {
    let handle = datatype.get()?;
    if mpi.datatype(handle)?.handle.get().is_some() {
        return Err(mpi.wrong_type(handle, "is predefined, and cannot be freed"));
    }
    if mpi.is_retired(handle) {
        return Err(mpi.wrong_type(handle, "has been freed already"));
    }
    attribute::delete_all(mpi, handle)?;
    mpi.retire(handle);
    datatype.set(DATATYPE_NULL)
}

pub fn type_size(mpi: Mpi, datatype: usize, size: Counts) -> Outcome {
    size.set(Some(mpi.datatype(datatype)?.size()))
}

pub fn type_get_extent(
    mpi: Mpi,
    datatype: usize,
    lower_bound: Pointer<i64>,
    extent: Pointer<i64>,
) -> Outcome {
    let datatype = mpi.datatype(datatype)?;
    lower_bound.set(datatype.lower_bound as i64)?;
    extent.set(datatype.extent() as i64)
}

pub fn type_get_true_extent(
    mpi: Mpi,
    datatype: usize,
    lower_bound: Pointer<i64>,
    extent: Pointer<i64>,
) -> Outcome {
    let bounds = mpi.datatype(datatype)?.layout.bounds();
    lower_bound.set(bounds.start as i64)?;
    extent.set(bounds.len() as i64)
}

/// A type whose contents the ordinary functions can give.
fn without_large_counts(mpi: Mpi, datatype: usize) -> Outcome<Rc<Type>> {
    let datatype = mpi.datatype(datatype)?;
    if !datatype.contents.large_counts.is_empty() {
        return Err(Class::Type.because("this datatype has large counts; ask with the _c form"));
    }
    Ok(datatype)
}

pub fn type_get_envelope(
    mpi: Mpi,
    datatype: usize,
    integers: Counts,
    addresses: Counts,
    types: Counts,
    combiner: Pointer<c_int>,
) -> Outcome {
    without_large_counts(mpi, datatype)?;
    Pointer::lend(&mut 0_i64, |none| {
        type_get_envelope_c(
            mpi,
            datatype,
            integers,
            addresses,
            none.into(),
            types,
            combiner,
        )
    })
}

pub fn type_get_envelope_c(
    mpi: Mpi,
    datatype: usize,
    integers: Counts,
    addresses: Counts,
    large_counts: Counts,
    types: Counts,
    combiner: Pointer<c_int>,
) -> Outcome {
    let contents = &mpi.datatype(datatype)?.contents;
    integers.set(Some(contents.integers.len()))?;
    addresses.set(Some(contents.addresses.len()))?;
    large_counts.set(Some(contents.large_counts.len()))?;
    types.set(Some(contents.types.0.len()))?;
    combiner.set(contents.combiner as c_int)
}

pub fn type_get_contents(
    mpi: Mpi,
    datatype: usize,
    integer_room: i64,
    address_room: i64,
    type_room: i64,
    integers: Pointer<c_int>,
    addresses: Pointer<i64>,
    types: Pointer<usize>,
) -> Outcome {
    let datatype = without_large_counts(mpi, datatype)?;
    let rooms = [integer_room, address_room, 0, type_room];
    store_contents(mpi, &datatype.contents, rooms, integers, addresses, types)
}

pub fn type_get_contents_c(
    mpi: Mpi,
    datatype: usize,
    integer_room: i64,
    address_room: i64,
    large_count_room: i64,
    type_room: i64,
    integers: Pointer<c_int>,
    addresses: Pointer<i64>,
    large_counts: Pointer<i64>,
    types: Pointer<usize>,
) -> Outcome {
    let contents = &mpi.datatype(datatype)?.contents;
    let rooms = [integer_room, address_room, large_count_room, type_room];
    store_contents(mpi, contents, rooms, integers, addresses, types)?;
    large_counts.set_all(contents.large_counts.iter().copied())
}

/// A derived type comes back under a new handle, which the program must free.
fn store_contents(
    mpi: Mpi,
    contents: &Contents,
    rooms: [i64; 4],
    integers: Pointer<c_int>,
    addresses: Pointer<i64>,
    types: Pointer<usize>,
) -> Outcome {
    if contents.combiner == Combiner::Named {
        return Err(Class::Type.because("a named datatype has no contents"));
    }
    let needed = [
        contents.integers.len(),
        contents.addresses.len(),
        contents.large_counts.len(),
        contents.types.0.len(),
    ];
    if needed.iter().zip(rooms).any(|(&it, room)| it as i64 > room) {
        return Err(Class::Arg.because(format_args!(
            "the arrays need room for {needed:?} integers, addresses, large counts and datatypes"
        )));
    }
    integers.set_all(contents.integers.iter().copied())?;
    addresses.set_all(contents.addresses.iter().copied())?;
    types.set_all(contents.types.0.iter().map(|it| mpi.type_handle(it)))
}

pub fn type_match_size(mpi: Mpi, class: c_int, size: c_int, found: Pointer<usize>) -> Outcome {
    let class = match class {
        TYPECLASS_INTEGER => "INTEGER",
        TYPECLASS_REAL => "REAL",
        TYPECLASS_COMPLEX => "COMPLEX",
        _ => return Err(Class::Arg.because(format_args!("{class} is no class of types"))),
    };
    let handle = mpi.named_type(&format!("{class}{size}"));
    found.set(
        handle.ok_or_else(|| {
            Class::Arg.because(format_args!("there is no {class} of {size} bytes"))
        })?,
    )
}

/// Only the predefined pairs exist. For any other the standard has it give `MPI_DATATYPE_NULL`.
pub fn type_get_value_index(mpi: Mpi, value: usize, index: usize, pair: Pointer<usize>) -> Outcome {
    let name = |handle: usize| {
        let datatype = mpi.datatype(handle);
        datatype.map(|datatype| datatype.basis.map_or("", |(_, name)| name))
    };
    let name = match (name(value)?, name(index)?) {
        (value, index) if value == index => format!("2{value}"),
        (value, index) => format!("{value}_{index}"),
    };
    let is_pair = |&handle: &usize| {
        let found = mpi.predefined_type(handle);
        found.is_some_and(|datatype| datatype.signature.elements == 2)
    };
    pair.set(
        mpi.named_type(&name)
            .filter(is_pair)
            .unwrap_or(DATATYPE_NULL),
    )
}
