//! The collectives that only move data.

use std::ffi::c_int;

use rmpi_engine::{Element, Parts, RawSpanMut};

use crate::buffer::{Address, Buffer};
use crate::communicator::Comm;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::request::{self, Pending, Role};
use crate::state::Mpi;

/// The arguments that describe a buffer with a part for each rank.
#[derive(Clone, Copy)]
enum All {
    Even(Address, c_int, usize),
    Varying(Address, Pointer<c_int>, Pointer<c_int>, usize),
}

impl All {
    #[inline(always)]
    fn open(self, mpi: Mpi, comm: &Comm) -> Outcome<(Buffer, Parts)> {
        match self {
            Self::Even(address, count, datatype) => {
                Buffer::even(mpi, address, count, datatype, comm.inner.size())
            }
            Self::Varying(address, counts, offsets, datatype) => {
                Buffer::varying(mpi, address, counts, offsets, datatype, comm.inner.size())
            }
        }
    }
}

/// The buffers of a gather or a scatter, as they are at one rank.
struct Sides {
    all: Buffer,
    parts: Parts,
    /// Absent in place.
    own: Option<Buffer>,
    mine: RawSpanMut,
    element: Element,
}

impl Sides {
    fn open(
        mpi: Mpi,
        comm: &Comm,
        has_all: bool,
        all: All,
        (address, count, datatype): (Address, c_int, usize),
    ) -> Outcome<Self> {
        let own = (!(has_all && address.is_in_place()))
            .then(|| Buffer::new(mpi, address, count, datatype))
            .transpose()?;
        let Buffer { bytes, element, .. } = *own.as_ref().unwrap_or(&Buffer::NONE);
        if !has_all {
            let parts = if matches!(all, All::Even(..)) {
                Parts::Even(bytes.len())
            } else {
                Parts::Varying(Vec::new())
            };
            return Ok(Self {
                all: Buffer::NONE,
                parts,
                own,
                mine: bytes,
                element,
            });
        }
        let (all, parts) = all.open(mpi, comm)?;
        let part = all.bytes.part(parts.of(comm.inner.rank()));
        let mine = if own.is_some() {
            same_length(bytes, part).map(|()| bytes)?
        } else {
            part
        };
        Ok(Self {
            element: all.element,
            all,
            parts,
            own,
            mine,
        })
    }
}

#[inline]
fn same_length(one: RawSpanMut, other: RawSpanMut) -> Outcome {
    if one.len() == other.len() {
        return Ok(());
    }
    Err(Class::Count.because(format_args!(
        "this rank's own part has {} bytes on one side and {} on the other",
        one.len(),
        other.len()
    )))
}

fn gather(
    mpi: Mpi,
    own: (Address, c_int, usize),
    all: All,
    root: Option<c_int>,
    comm: usize,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    let root = root.map(|root| comm.rank(root, Class::Root)).transpose()?;
    let Sides {
        all,
        parts,
        mine,
        element,
        own: _own,
    } = Sides::open(
        mpi,
        &comm,
        root.is_none_or(|root| root == comm.inner.rank()),
        all,
        own,
    )?;
    mpi.call(|engine| match root {
        Some(root) => engine.gather(&comm.inner, root, element, mine.span(), all.bytes, &parts),
        None => engine.allgather(&comm.inner, element, mine.span(), all.bytes, &parts),
    })
    .map(|()| all.unpack_all())
}

fn scatter(mpi: Mpi, all: All, own: (Address, c_int, usize), root: c_int, comm: usize) -> Outcome {
    let comm = mpi.comm(comm)?;
    let root = comm.rank(root, Class::Root)?;
    let Sides {
        all,
        parts,
        own,
        mine,
        element,
    } = Sides::open(mpi, &comm, root == comm.inner.rank(), all, own)?;
    mpi.call(|engine| engine.scatter(&comm.inner, root, element, all.bytes.span(), &parts, mine))
        .map(|()| own.iter().for_each(Buffer::unpack_all))
}

#[inline(always)]
fn alltoall(mpi: Mpi, input: Option<All>, out: All, comm: usize) -> Outcome {
    let comm = mpi.comm(comm)?;
    let (me, (out, received)) = (comm.inner.rank(), out.open(mpi, &comm)?);
    // With varying counts, a rank's type says nothing about that of a rank it exchanges nothing with.
    let element = if matches!(received, Parts::Even(_)) {
        out.element
    } else {
        Element::OPAQUE
    };
    let exchange = |input| {
        mpi.call(|engine| engine.alltoall(&comm.inner, element, input, (out.bytes, &received)))
            .map(|()| out.unpack_all())
    };
    let Some(input) = input else {
        return out
            .snapshot()
            .and_then(|(_memory, copy)| exchange((copy, &received)));
    };
    let (input, sent) = input.open(mpi, &comm)?;
    same_length(
        input.bytes.part(sent.of(me)),
        out.bytes.part(received.of(me)),
    )?;
    exchange((input.bytes.span(), &sent))
}

functions! { mpi;
    fn MPI_Barrier(comm: usize) on comm {
        let comm = mpi.comm(comm)?;
        mpi.call(|engine| engine.barrier(&comm.inner))
    }

    fn MPI_Ibarrier(comm: usize, request: Pointer<usize>) on comm {
        let comm = mpi.comm(comm)?;
        request::issue(mpi, request, || Ok(Pending::new(mpi.call(|engine| engine.ibarrier(&comm.inner))?, Role::Collective, &comm, Buffer::NONE)))
    }

    fn MPI_Bcast(data: Address, count: c_int, datatype: usize, root: c_int, comm: usize) on comm {
        let (comm, data) = (mpi.comm(comm)?, Buffer::new(mpi, data, count, datatype)?);
        let root = comm.rank(root, Class::Root)?;
        mpi.call(|engine| engine.broadcast(&comm.inner, root, data.element, data.bytes))?;
        if root != comm.inner.rank() {
            data.unpack_all();
        }
        Ok(())
    }

    fn MPI_Ibcast(data: Address, count: c_int, datatype: usize, root: c_int, comm: usize, request: Pointer<usize>) on comm {
        let (comm, data) = (mpi.comm(comm)?, Buffer::new(mpi, data, count, datatype)?);
        let root = comm.rank(root, Class::Root)?;
        let role = if root == comm.inner.rank() { Role::Send } else { Role::Collective };
        request::issue(mpi, request, || Ok(Pending::new(mpi.call(|engine| engine.ibroadcast(&comm.inner, root, data.element, data.bytes))?, role, &comm, data)))
    }

    fn MPI_Gather(input: Address, in_count: c_int, in_type: usize, out: Address, count: c_int, out_type: usize, root: c_int, comm: usize) on comm {
        gather(mpi, (input, in_count, in_type), All::Even(out, count, out_type), Some(root), comm)
    }

    fn MPI_Gatherv(
        input: Address, in_count: c_int, in_type: usize,
        out: Address, counts: Pointer<c_int>, offsets: Pointer<c_int>, out_type: usize, root: c_int, comm: usize
    ) on comm {
        gather(mpi, (input, in_count, in_type), All::Varying(out, counts, offsets, out_type), Some(root), comm)
    }

    fn MPI_Allgather(input: Address, in_count: c_int, in_type: usize, out: Address, count: c_int, out_type: usize, comm: usize) on comm {
        gather(mpi, (input, in_count, in_type), All::Even(out, count, out_type), None, comm)
    }

    fn MPI_Allgatherv(
        input: Address, in_count: c_int, in_type: usize,
        out: Address, counts: Pointer<c_int>, offsets: Pointer<c_int>, out_type: usize, comm: usize
    ) on comm {
        gather(mpi, (input, in_count, in_type), All::Varying(out, counts, offsets, out_type), None, comm)
    }

    fn MPI_Scatter(input: Address, count: c_int, in_type: usize, out: Address, out_count: c_int, out_type: usize, root: c_int, comm: usize) on comm {
        scatter(mpi, All::Even(input, count, in_type), (out, out_count, out_type), root, comm)
    }

    fn MPI_Scatterv(
        input: Address, counts: Pointer<c_int>, offsets: Pointer<c_int>, in_type: usize,
        out: Address, out_count: c_int, out_type: usize, root: c_int, comm: usize
    ) on comm {
        scatter(mpi, All::Varying(input, counts, offsets, in_type), (out, out_count, out_type), root, comm)
    }

    fn MPI_Alltoall(input: Address, in_count: c_int, in_type: usize, out: Address, out_count: c_int, out_type: usize, comm: usize) on comm {
        alltoall(mpi, (!input.is_in_place()).then_some(All::Even(input, in_count, in_type)), All::Even(out, out_count, out_type), comm)
    }

    fn MPI_Alltoallv(
        input: Address, in_counts: Pointer<c_int>, in_offsets: Pointer<c_int>, in_type: usize,
        out: Address, out_counts: Pointer<c_int>, out_offsets: Pointer<c_int>, out_type: usize, comm: usize
    ) on comm {
        let input = (!input.is_in_place()).then_some(All::Varying(input, in_counts, in_offsets, in_type));
        alltoall(mpi, input, All::Varying(out, out_counts, out_offsets, out_type), comm)
    }
}
