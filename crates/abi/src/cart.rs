//! Cartesian topologies.

use std::ffi::c_int;

use rmpi_engine::grid;

use crate::communicator::{self, Comm};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::{PROC_NULL, UNDEFINED};

const CART: c_int = 211;

#[derive(Clone)]
pub struct Cart {
    dimensions: Vec<usize>,
    periodic: Vec<bool>,
}

fn cart(comm: &Comm) -> Outcome<&Cart> {
    comm.cart
        .as_ref()
        .ok_or_else(|| Class::Topology.because("the communicator has no Cartesian topology"))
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

functions! { _mpi;
    fn MPI_Dims_create(ranks: c_int, count: c_int, dims: Pointer<c_int>) {
        let given = lengths(count, dims)?;
        let (fixed, free) = (product(given.iter().map(|&length| length.max(1))), given.iter().filter(|&&length| length == 0).count());
        let factors = usize::try_from(ranks).ok().filter(|ranks| ranks % fixed == 0).and_then(|ranks| grid::balanced(ranks / fixed, free));
        let mut factors = factors.ok_or_else(|| Class::Dims.because(format_args!("{ranks} ranks do not fit {given:?}")))?.into_iter();
        dims.set_all(given.iter().map(|&length| if length == 0 { factors.next().unwrap_or(1) } else { length } as c_int))
    }
}

functions! { mpi;
    fn MPI_Cart_create(comm: usize, count: c_int, dims: Pointer<c_int>, periods: Pointer<c_int>, _reorder: c_int, made: Pointer<usize>) on comm {
        let (parent, dimensions) = (mpi.comm(comm)?, lengths(count, dims)?);
        let (ranks, periodic) = (product(dimensions.iter().copied()), flags(dimensions.len(), periods)?);
        if !(1..=parent.inner.size()).contains(&ranks) {
            return Err(Class::Arg.because(format_args!("a grid of {dimensions:?} does not fit {} ranks", parent.inner.size())));
        }
        made.set(communicator::split(mpi, &parent, (parent.inner.rank() < ranks).then_some(0), 0, Some(Cart { dimensions, periodic }))?)
    }

    fn MPI_Cart_sub(comm: usize, remains: Pointer<c_int>, made: Pointer<usize>) on comm {
        let parent = mpi.comm(comm)?;
        let Cart { dimensions, periodic } = cart(&parent)?;
        let (remains, coordinates) = (flags(dimensions.len(), remains)?, grid::coordinates(dimensions, parent.inner.rank()));
        let (kept, dropped): (Vec<usize>, Vec<usize>) = (0..dimensions.len()).partition(|&index| remains[index]);
        let colour = dropped.iter().fold(0, |colour, &index| colour * dimensions[index] + coordinates[index]);
        let (dimensions, periodic) = kept.iter().map(|&index| (dimensions[index], periodic[index])).unzip();
        made.set(communicator::split(mpi, &parent, Some(colour as u64), 0, Some(Cart { dimensions, periodic }))?)
    }

    fn MPI_Topo_test(comm: usize, kind: Pointer<c_int>) on comm {
        kind.set(if mpi.comm(comm)?.cart.is_some() { CART } else { UNDEFINED })
    }

    fn MPI_Cartdim_get(comm: usize, count: Pointer<c_int>) on comm {
        count.set(cart(&*mpi.comm(comm)?)?.dimensions.len() as c_int)
    }

    fn MPI_Cart_get(comm: usize, room: c_int, dims: Pointer<c_int>, periods: Pointer<c_int>, coords: Pointer<c_int>) on comm {
        let comm = mpi.comm(comm)?;
        let Cart { dimensions, periodic } = cart(&comm)?;
        store(dims, room, dimensions)?;
        periods.set_all(periodic.iter().map(|&wraps| wraps.into()))?;
        store(coords, room, &grid::coordinates(dimensions, comm.inner.rank()))
    }

    fn MPI_Cart_rank(comm: usize, coords: Pointer<c_int>, rank: Pointer<c_int>) on comm {
        let comm = mpi.comm(comm)?;
        let Cart { dimensions, periodic } = cart(&comm)?;
        let found = grid::rank(dimensions, periodic, coords.get_all(dimensions.len())?.into_iter().map(i128::from));
        rank.set(found.ok_or_else(|| Class::Arg.because("the coordinates lie outside the grid"))? as c_int)
    }

    fn MPI_Cart_coords(comm: usize, rank: c_int, room: c_int, coords: Pointer<c_int>) on comm {
        let comm = mpi.comm(comm)?;
        store(coords, room, &grid::coordinates(&cart(&comm)?.dimensions, comm.rank(rank, Class::Rank)?))
    }

    fn MPI_Cart_shift(comm: usize, dimension: c_int, distance: c_int, from: Pointer<c_int>, to: Pointer<c_int>) on comm {
        let comm = mpi.comm(comm)?;
        let Cart { dimensions, periodic } = cart(&comm)?;
        if dimension as usize >= dimensions.len() {
            return Err(Class::Arg.because(format_args!("the grid has no dimension {dimension}")));
        }
        let neighbor = |by: i128| grid::neighbor(dimensions, periodic, comm.inner.rank(), dimension as usize, by).map_or(PROC_NULL, |rank| rank as c_int);
        from.set(neighbor(-i128::from(distance))).and(to.set(neighbor(distance.into())))
    }
}
