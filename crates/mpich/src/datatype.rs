//! The datatype functions with constants among their plain ints, and what MPI 3 removed: the bounds' markers and queries.

use std::ffi::c_int;

use crate::abi;
use crate::argument::{Array, Single};
use crate::kind::{Datatype, Distribution, DistributionArgument, Kind, Order};
use crate::pointer::Pointer;

/// MPICH's `MPI_LB` and `MPI_UB`.
const LOWER_MARKER: c_int = 0x4c00_0010;
const UPPER_MARKER: c_int = 0x4c00_0011;

// The standard ABI's combiners.
const SUBARRAY: c_int = 111;
const DARRAY: c_int = 112;

/// A struct with markers becomes one without, resized to the bounds that they set.
pub fn type_create_struct(
    count: c_int,
    lengths: Pointer<c_int>,
    displacements: Pointer<i64>,
    types: Pointer<c_int>,
    newtype: Pointer<c_int>,
) -> c_int {
    let mut newtype = Single::<Datatype>::output(newtype);
    let is_marker = |datatype| [LOWER_MARKER, UPPER_MARKER].contains(&datatype);
    if !types.all(count).any(is_marker) || lengths.is_null() || displacements.is_null() {
        let mut types = Array::<Datatype>::input(types, count);
        return abi::Type_create_struct(
            count,
            lengths,
            displacements,
            types.pointer(),
            newtype.pointer(),
        );
    }
    let fields = || {
        lengths
            .all(count)
            .zip(displacements.all(count))
            .zip(types.all(count))
    };
    let ((mut kept_lengths, mut kept_displacements), mut kept_types): ((Vec<_>, Vec<_>), Vec<_>) =
        fields()
            .filter(|&(_, datatype)| !is_marker(datatype))
            .map(|(place, datatype)| (place, Datatype::to_abi(datatype)))
            .unzip();
    let mut plain = 0;
    let code = abi::Type_create_struct(
        kept_types.len() as c_int,
        lengths.replaced_by(&mut kept_lengths),
        displacements.replaced_by(&mut kept_displacements),
        types.replaced_by(&mut kept_types),
        (&mut plain).into(),
    );
    if code != 0 {
        return code;
    }
    let marked = |marker| {
        let markers =
            fields().filter(move |&((length, _), datatype)| datatype == marker && length > 0);
        markers.map(|((_, displacement), _)| displacement)
    };
    let (mut lower, mut extent) = (0, 0);
    abi::Type_get_extent(plain, (&mut lower).into(), (&mut extent).into());
    let upper = marked(UPPER_MARKER).max().unwrap_or(lower + extent);
    let lower = marked(LOWER_MARKER).min().unwrap_or(lower);
    let code = abi::Type_create_resized(plain, lower, upper.wrapping_sub(lower), newtype.pointer());
    abi::Type_free((&mut plain).into());
    code
}

pub fn type_extent(datatype: c_int, extent: Pointer<i64>) -> c_int {
    abi::Type_get_extent(Datatype::to_abi(datatype), (&mut 0).into(), extent)
}

pub fn type_lb(datatype: c_int, bound: Pointer<i64>) -> c_int {
    abi::Type_get_extent(Datatype::to_abi(datatype), bound, (&mut 0).into())
}

pub fn type_ub(datatype: c_int, bound: Pointer<i64>) -> c_int {
    let mut extent = 0;
    let code = abi::Type_get_extent(Datatype::to_abi(datatype), bound, (&mut extent).into());
    if let (0, Some(lower)) = (code, bound.get()) {
        bound.set(lower + extent);
    }
    code
}

pub fn type_get_contents(
    datatype: c_int,
    integer_room: c_int,
    address_room: c_int,
    type_room: c_int,
    integers: Pointer<c_int>,
    addresses: Pointer<i64>,
    types: Pointer<c_int>,
) -> c_int {
    contents(datatype, integers, types, |datatype, types| {
        abi::Type_get_contents(
            datatype,
            integer_room,
            address_room,
            type_room,
            integers,
            addresses,
            types,
        )
    })
}

#[allow(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn type_get_contents_c(
    datatype: c_int,
    integer_room: i64,
    address_room: i64,
    count_room: i64,
    type_room: i64,
    integers: Pointer<c_int>,
    addresses: Pointer<i64>,
    counts: Pointer<i64>,
    types: Pointer<c_int>,
) -> c_int {
    contents(datatype, integers, types, |datatype, types| {
        abi::Type_get_contents_c(
            datatype,
            integer_room,
            address_room,
            count_room,
            type_room,
            integers,
            addresses,
            counts,
            types,
        )
    })
}

/// Translates what `get` stores.
fn contents(
    datatype: c_int,
    integers: Pointer<c_int>,
    types: Pointer<c_int>,
    get: impl FnOnce(usize, Pointer<usize>) -> c_int,
) -> c_int {
    let datatype = Datatype::to_abi(datatype);
    let (mut integer_count, mut type_count, mut combiner) = (0, 0, 0);
    let mut code = abi::Type_get_envelope_c(
        datatype,
        (&mut integer_count).into(),
        (&mut 0).into(),
        (&mut 0).into(),
        (&mut type_count).into(),
        (&mut combiner).into(),
    );
    if code == 0 {
        code = get(
            datatype,
            Array::<Datatype>::output(types, type_count).pointer(),
        );
    }
    if code != 0 || ![SUBARRAY, DARRAY].contains(&combiner) {
        return code;
    }
    let translate = |first: usize, count: usize, to_mpich: fn(c_int) -> c_int| {
        for place in (first..first + count).map(|index| integers.at(index)) {
            place.set(place.get().map_or(0, to_mpich));
        }
    };
    // Both end with the order. Before it, a distributed array has its distributions, their arguments and its grid.
    let last = integer_count as usize - 1;
    translate(last, 1, Order::to_mpich);
    if combiner == DARRAY {
        let dimensions = integers.at(2).get().unwrap_or(0) as usize;
        translate(last - 3 * dimensions, dimensions, Distribution::to_mpich);
        translate(
            last - 2 * dimensions,
            dimensions,
            DistributionArgument::to_mpich,
        );
    }
    0
}
