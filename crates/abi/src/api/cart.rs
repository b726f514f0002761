//! The functions on Cartesian topologies. Ranks are never reordered.

use std::ffi::c_int;

use rmpi_engine::grid;

use super::communicator::split;
use crate::call::Mpi;
use crate::communicator::{Cart, Comm, Topology};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

fn cart(comm: &Comm) -> Outcome<&Cart> {
    match comm.topology.as_deref() {
        Some(Topology::Cart(cart)) => Ok(cart),
        _ => Err(Class::Topology.because("the communicator has no Cartesian topology")),
    }
}

fn lengths(count: c_int, dims: Pointer<c_int>) -> Outcome<Vec<usize>> {
    let length = |value: c_int| {
        usize::try_from(value).map_err(|_| {
            Class::Dims.because(format_args!("a dimension or their number is {value}"))
        })
    };
    dims.get_all(length(count)?)?
        .into_iter()
        .map(length)
        .collect()
}

fn flags(count: usize, flags: Pointer<c_int>) -> Outcome<Vec<bool>> {
    Ok(flags
        .get_all(count)?
        .into_iter()
        .map(|flag| flag != 0)
        .collect())
}

fn product(lengths: impl IntoIterator<Item = usize>) -> usize {
    lengths.into_iter().fold(1, usize::saturating_mul)
}

/// A grid that fits `comm`, and its number of ranks.
fn read_cart(
    comm: &Comm,
    count: c_int,
    dims: Pointer<c_int>,
    periods: Pointer<c_int>,
) -> Outcome<(Cart, usize)> {
    let dimensions = lengths(count, dims)?;
    let periodic = flags(dimensions.len(), periods)?;
    let ranks = product(dimensions.iter().copied());
    let size = comm.inner.size();
    if !(1..=size).contains(&ranks) {
        return Err(Class::Arg.because(format_args!(
            "a grid of {dimensions:?} does not fit {size} ranks"
        )));
    }
    Ok((
        Cart {
            dimensions,
            periodic,
        },
        ranks,
    ))
}

/// Stores a number for each dimension in an array that has `room`.
fn store(array: Pointer<c_int>, room: c_int, values: &[usize]) -> Outcome {
    if (room.max(0) as usize) < values.len() {
        return Err(Class::Arg.because(format_args!(
            "the grid has {} dimensions, but there is room for {room}",
            values.len()
        )));
    }
    array.set_all(values.iter().map(|&value| value as c_int))
}

pub fn dims_create(_mpi: Mpi, ranks: c_int, count: c_int, dims: Pointer<c_int>) -> Outcome {
    let mut given = lengths(count, dims)?;
    let fixed = product(given.iter().map(|&length| length.max(1)));
    let free = given.iter().filter(|&&length| length == 0).count();
    let factors = usize::try_from(ranks)
        .ok()
        .filter(|ranks| ranks.is_multiple_of(fixed))
        .and_then(|ranks| grid::balanced(ranks / fixed, free));
    let Some(factors) = factors else {
        return Err(Class::Dims.because(format_args!("{ranks} ranks do not fit {given:?}")));
    };
    let unset = given.iter_mut().filter(|length| **length == 0);
    for (length, factor) in unset.zip(factors) {
        *length = factor;
    }
    store(dims, count, &given)
}

pub fn cart_create(
    mpi: Mpi,
    comm: usize,
    count: c_int,
    dims: Pointer<c_int>,
    periods: Pointer<c_int>,
    _reorder: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    let (cart, ranks) = read_cart(&parent, count, dims, periods)?;
    let colour = (parent.inner.rank() < ranks).then_some(0);
    made.set(split(mpi, &parent, colour, 0, Some(Topology::Cart(cart)))?)
}

pub fn cart_map(
    mpi: Mpi,
    comm: usize,
    count: c_int,
    dims: Pointer<c_int>,
    periods: Pointer<c_int>,
    mapped: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let (_, ranks) = read_cart(&comm, count, dims, periods)?;
    mapped.set(comm.rank_among_first(ranks))
}

pub fn cart_sub(mpi: Mpi, comm: usize, remains: Pointer<c_int>, made: Pointer<usize>) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    let Cart {
        dimensions,
        periodic,
    } = cart(&parent)?;
    let coordinates = grid::coordinates(dimensions, parent.inner.rank());
    let mut subgrid = Cart {
        dimensions: Vec::new(),
        periodic: Vec::new(),
    };
    // Ranks share a subgrid if they agree in every dimension that is dropped.
    let mut colour = 0;
    for (index, remains) in flags(dimensions.len(), remains)?.into_iter().enumerate() {
        if remains {
            subgrid.dimensions.push(dimensions[index]);
            subgrid.periodic.push(periodic[index]);
        } else {
            colour = colour * dimensions[index] + coordinates[index];
        }
    }
    let subgrid = Some(Topology::Cart(subgrid));
    made.set(split(mpi, &parent, Some(colour as u64), 0, subgrid)?)
}

pub fn cartdim_get(mpi: Mpi, comm: usize, count: Pointer<c_int>) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    count.set(cart(&comm)?.dimensions.len() as c_int)
}

pub fn cart_get(
    mpi: Mpi,
    comm: usize,
    room: c_int,
    dims: Pointer<c_int>,
    periods: Pointer<c_int>,
    coords: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let Cart {
        dimensions,
        periodic,
    } = cart(&comm)?;
    store(dims, room, dimensions)?;
    periods.set_all(periodic.iter().map(|&wraps| wraps.into()))?;
    let coordinates = grid::coordinates(dimensions, comm.inner.rank());
    store(coords, room, &coordinates)
}

pub fn cart_rank(mpi: Mpi, comm: usize, coords: Pointer<c_int>, rank: Pointer<c_int>) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let Cart {
        dimensions,
        periodic,
    } = cart(&comm)?;
    let coordinates = coords.get_all(dimensions.len())?;
    let found = grid::rank(
        dimensions,
        periodic,
        coordinates.into_iter().map(i128::from),
    )
    .ok_or_else(|| Class::Arg.because("the coordinates lie outside the grid"))?;
    rank.set(found as c_int)
}

pub fn cart_coords(
    mpi: Mpi,
    comm: usize,
    rank: c_int,
    room: c_int,
    coords: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let coordinates = grid::coordinates(&cart(&comm)?.dimensions, comm.checked_rank(rank)?);
    store(coords, room, &coordinates)
}

pub fn cart_shift(
    mpi: Mpi,
    comm: usize,
    dimension: c_int,
    distance: c_int,
    from: Pointer<c_int>,
    to: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let cart = cart(&comm)?;
    if dimension as usize >= cart.dimensions.len() {
        return Err(Class::Arg.because(format_args!("the grid has no dimension {dimension}")));
    }
    let neighbor = |distance: i128| cart.neighbor(comm.inner.rank(), dimension as usize, distance);
    from.set(neighbor(-i128::from(distance)))?;
    to.set(neighbor(distance.into()))
}
