//! The functions on Cartesian topologies.

use std::ffi::c_int;

use rmpi_engine::grid;

use crate::communicator::{Cart, Comm};
use crate::constants::{PROC_NULL, UNDEFINED};
use crate::entry::functions;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::state::Mpi;

const CART: c_int = 211;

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

functions!(
    fn MPI_Dims_create(_mpi: Mpi, ranks: c_int, count: c_int, dims: Pointer<c_int>) -> Outcome {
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

    #[errors_to(comm)]
    fn MPI_Cart_create(
        mpi: Mpi,
        comm: usize,
        count: c_int,
        dims: Pointer<c_int>,
        periods: Pointer<c_int>,
        _reorder: c_int,
        made: Pointer<usize>,
    ) -> Outcome {
        let parent = mpi.comm(comm)?;
        let dimensions = lengths(count, dims)?;
        let periodic = flags(dimensions.len(), periods)?;
        let ranks = product(dimensions.iter().copied());
        let size = parent.inner.size();
        if !(1..=size).contains(&ranks) {
            return Err(Class::Arg.because(format_args!(
                "a grid of {dimensions:?} does not fit {size} ranks"
            )));
        }
        let colour = (parent.inner.rank() < ranks).then_some(0);
        let cart = Cart {
            dimensions,
            periodic,
        };
        made.set(mpi.split(&parent, colour, 0, Some(cart))?)
    }

    #[errors_to(comm)]
    fn MPI_Cart_sub(
        mpi: Mpi,
        comm: usize,
        remains: Pointer<c_int>,
        made: Pointer<usize>,
    ) -> Outcome {
        let parent = mpi.comm(comm)?;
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
        made.set(mpi.split(&parent, Some(colour as u64), 0, Some(subgrid))?)
    }

    #[errors_to(comm)]
    fn MPI_Topo_test(mpi: Mpi, comm: usize, kind: Pointer<c_int>) -> Outcome {
        let has_cart = mpi.comm(comm)?.cart.is_some();
        kind.set(if has_cart { CART } else { UNDEFINED })
    }

    #[errors_to(comm)]
    fn MPI_Cartdim_get(mpi: Mpi, comm: usize, count: Pointer<c_int>) -> Outcome {
        let comm = mpi.comm(comm)?;
        count.set(cart(&comm)?.dimensions.len() as c_int)
    }

    #[errors_to(comm)]
    fn MPI_Cart_get(
        mpi: Mpi,
        comm: usize,
        room: c_int,
        dims: Pointer<c_int>,
        periods: Pointer<c_int>,
        coords: Pointer<c_int>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let Cart {
            dimensions,
            periodic,
        } = cart(&comm)?;
        store(dims, room, dimensions)?;
        periods.set_all(periodic.iter().map(|&wraps| wraps.into()))?;
        let coordinates = grid::coordinates(dimensions, comm.inner.rank());
        store(coords, room, &coordinates)
    }

    #[errors_to(comm)]
    fn MPI_Cart_rank(
        mpi: Mpi,
        comm: usize,
        coords: Pointer<c_int>,
        rank: Pointer<c_int>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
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

    #[errors_to(comm)]
    fn MPI_Cart_coords(
        mpi: Mpi,
        comm: usize,
        rank: c_int,
        room: c_int,
        coords: Pointer<c_int>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let coordinates = grid::coordinates(&cart(&comm)?.dimensions, comm.checked_rank(rank)?);
        store(coords, room, &coordinates)
    }

    #[errors_to(comm)]
    fn MPI_Cart_shift(
        mpi: Mpi,
        comm: usize,
        dimension: c_int,
        distance: c_int,
        from: Pointer<c_int>,
        to: Pointer<c_int>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let Cart {
            dimensions,
            periodic,
        } = cart(&comm)?;
        if dimension as usize >= dimensions.len() {
            return Err(Class::Arg.because(format_args!("the grid has no dimension {dimension}")));
        }
        let rank = comm.inner.rank();
        let neighbor = |distance: i128| {
            grid::neighbor(dimensions, periodic, rank, dimension as usize, distance)
                .map_or(PROC_NULL, |rank| rank as c_int)
        };
        from.set(neighbor(-i128::from(distance)))?;
        to.set(neighbor(distance.into()))
    }
);
