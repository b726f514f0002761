//! The collectives that only move data.

use std::ffi::c_int;

use rmpi_engine::{Blocking, Element, NonBlocking, Parts, RawSpanMut};

use crate::buffer::{Address, Elements};
use crate::communicator::Comm;
use crate::entry::functions;
use crate::failure::{self, Class, Outcome};
use crate::packed::{Access, Packed, Run};
use crate::pointer::Pointer;
use crate::request::{Kept, Pending, Role};
use crate::scratch::Scratch;
use crate::state::Mpi;

/// The arguments that describe a buffer with a part for each rank.
#[derive(Clone, Copy)]
enum PerRank {
    /// The count is that of one part.
    Even(Elements),
    Varying {
        address: Address,
        counts: Pointer<c_int>,
        offsets: Pointer<c_int>,
        datatype: usize,
    },
}

impl PerRank {
    #[inline(always)]
    fn even(address: Address, count: c_int, datatype: usize) -> Self {
        Self::Even(address.elements(count, datatype))
    }

    #[inline(always)]
    fn varying(
        address: Address,
        counts: Pointer<c_int>,
        offsets: Pointer<c_int>,
        datatype: usize,
    ) -> Self {
        Self::Varying {
            address,
            counts,
            offsets,
            datatype,
        }
    }

    #[inline(always)]
    fn is_in_place(self) -> bool {
        match self {
            Self::Even(Elements { address, .. }) | Self::Varying { address, .. } => {
                address.is_in_place()
            }
        }
    }

    #[inline(always)]
    fn open(self, mpi: Mpi, comm: &Comm, access: Access) -> Outcome<(Packed, Parts)> {
        let ranks = comm.inner.size();
        match self {
            Self::Even(part) => {
                let count = failure::count(part.count)? * ranks;
                let buffer = mpi.packed_large(part.address, count, part.datatype, access)?;
                let parts = Parts::Even(buffer.bytes.len() / ranks);
                Ok((buffer, parts))
            }
            Self::Varying {
                address,
                counts,
                offsets,
                datatype,
            } => {
                let datatype = mpi.committed(datatype)?;
                let run = |rank: usize| {
                    Ok(Run {
                        first: offsets.at(rank).get()? as isize,
                        count: failure::count(counts.at(rank).get()?)?,
                    })
                };
                let runs = (0..ranks).map(run).collect::<Outcome<Vec<_>>>()?;
                Packed::of_runs(address, &runs, datatype, access)
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Gather,
    Scatter,
}

/// The buffers of a gather or a scatter, as they are at one rank.
struct Sides {
    /// Every rank's part. It is empty except at a root.
    all: Packed,
    parts: Parts,
    /// This rank's part. In place, it is a view into `all`.
    own: Packed,
    element: Element,
}

impl Sides {
    /// Without a `root`, every rank is one.
    fn open(
        mpi: Mpi,
        comm: &Comm,
        direction: Direction,
        root: Option<usize>,
        all: PerRank,
        own: Elements,
    ) -> Outcome<Self> {
        let (own_access, all_access) = match direction {
            Direction::Gather => (Access::Read, Access::Overwrite),
            Direction::Scatter => (Access::Overwrite, Access::Read),
        };
        let rank = comm.inner.rank();
        if root.is_some_and(|root| root != rank) {
            let own = mpi.packed(own, own_access)?;
            let parts = match all {
                PerRank::Even(_) => Parts::Even(own.bytes.len()),
                PerRank::Varying { .. } => Parts::Varying(Vec::new()),
            };
            return Ok(Self {
                all: Packed::NONE,
                parts,
                element: own.element,
                own,
            });
        }
        let own = if own.address.is_in_place() {
            None
        } else {
            Some(mpi.packed(own, own_access)?)
        };
        let (all, parts) = all.open(mpi, comm, all_access)?;
        let own_part = all.bytes.part(parts.of(rank));
        let own = match own {
            Some(own) => {
                check_own_part(own.bytes, own_part)?;
                own
            }
            None => {
                if direction == Direction::Gather {
                    all.pack(parts.of(rank));
                }
                Packed::uncopied(own_part, all.element)
            }
        };
        Ok(Self {
            element: all.element,
            all,
            parts,
            own,
        })
    }
}

#[inline]
fn check_own_part(one: RawSpanMut, other: RawSpanMut) -> Outcome {
    if one.len() == other.len() {
        return Ok(());
    }
    Err(Class::Count.because(format_args!(
        "this rank's own part has {} bytes on one side and {} on the other",
        one.len(),
        other.len()
    )))
}

/// Without a `root`, it is an allgather.
fn gather(mpi: Mpi, own: Elements, all: PerRank, root: Option<c_int>, comm: usize) -> Outcome {
    let comm = mpi.comm(comm)?;
    let root = root.map(|root| comm.checked_root(root)).transpose()?;
    let Sides {
        all,
        parts,
        own,
        element,
    } = Sides::open(mpi, &comm, Direction::Gather, root, all, own)?;
    let own_bytes = own.bytes.span();
    mpi.call(|engine| match root {
        Some(root) => {
            engine.gather::<Blocking>(&comm.inner, root, element, own_bytes, all.bytes, &parts)
        }
        None => engine.allgather::<Blocking>(&comm.inner, element, own_bytes, all.bytes, &parts),
    })?;
    all.unpack();
    Ok(())
}

fn scatter(mpi: Mpi, all: PerRank, own: Elements, root: c_int, comm: usize) -> Outcome {
    let comm = mpi.comm(comm)?;
    let root = comm.checked_root(root)?;
    let Sides {
        all,
        parts,
        own,
        element,
    } = Sides::open(mpi, &comm, Direction::Scatter, Some(root), all, own)?;
    let all_bytes = all.bytes.span();
    mpi.call(|engine| {
        engine.scatter::<Blocking>(&comm.inner, root, element, all_bytes, &parts, own.bytes)
    })?;
    own.unpack();
    Ok(())
}

#[inline(always)]
fn alltoall(mpi: Mpi, input: PerRank, out: PerRank, comm: usize) -> Outcome {
    let comm = mpi.comm(comm)?;
    let access = if input.is_in_place() {
        Access::Read
    } else {
        Access::Overwrite
    };
    let (out, received) = out.open(mpi, &comm, access)?;
    let element = match received {
        Parts::Even(_) => out.element,
        // Two ranks that exchange nothing may pass different types, so types are not compared.
        Parts::Varying(_) => Element::OPAQUE,
    };
    let exchange = |input| {
        mpi.call(|engine| {
            engine.alltoall::<Blocking>(&comm.inner, element, input, (out.bytes, &received))
        })?;
        out.unpack();
        Ok(())
    };
    if input.is_in_place() {
        let (copy, sent) = copy_parts(out.bytes, &received, comm.inner.size())?;
        return exchange((copy.bytes.span(), &sent));
    }
    let (input, sent) = input.open(mpi, &comm, Access::Read)?;
    let rank = comm.inner.rank();
    check_own_part(
        input.bytes.part(sent.of(rank)),
        out.bytes.part(received.of(rank)),
    )?;
    exchange((input.bytes.span(), &sent))
}

/// A copy of the `parts` of `bytes`. It leaves out the gaps between them, which may be far larger.
fn copy_parts(bytes: RawSpanMut, parts: &Parts, ranks: usize) -> Outcome<(Scratch, Parts)> {
    if let Parts::Even(len) = *parts {
        return Ok((Scratch::copy_of(bytes.span())?, Parts::Even(len)));
    }
    let lengths = (0..ranks).map(|rank| parts.of(rank).len());
    let copy = Scratch::new(lengths.clone().sum())?;
    let copied_parts = Parts::packed(lengths);
    for rank in 0..ranks {
        let part = bytes.part(parts.of(rank)).span();
        copy.bytes.part(copied_parts.of(rank)).copy_from(part);
    }
    Ok((copy, copied_parts))
}

/// The root of a broadcast reads its buffer, and every other rank overwrites its own.
#[inline(always)]
fn broadcast_access(comm: &Comm, root: c_int) -> Access {
    if root as usize == comm.inner.rank() {
        Access::Read
    } else {
        Access::Overwrite
    }
}

functions!(
    #[errors_to(comm)]
    fn MPI_Barrier(mpi: Mpi, comm: usize) -> Outcome {
        let comm = mpi.comm(comm)?;
        mpi.call(|engine| engine.barrier::<Blocking>(&comm.inner))
    }

    #[errors_to(comm)]
    fn MPI_Ibarrier(mpi: Mpi, comm: usize, request: Pointer<usize>) -> Outcome {
        let comm = mpi.comm(comm)?;
        mpi.issue(request, || {
            let started = mpi.call(|engine| engine.barrier::<NonBlocking>(&comm.inner))?;
            Ok(Pending::new(started, Role::Collective, &comm, None))
        })
    }

    #[errors_to(comm)]
    fn MPI_Bcast(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        root: c_int,
        comm: usize,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let access = broadcast_access(&comm, root);
        let data = mpi.packed(data.elements(count, datatype), access)?;
        let root = comm.checked_root(root)?;
        mpi.call(|engine| {
            engine.broadcast::<Blocking>(&comm.inner, root, data.element, data.bytes)
        })?;
        if access == Access::Overwrite {
            data.unpack();
        }
        Ok(())
    }

    #[errors_to(comm)]
    fn MPI_Ibcast(
        mpi: Mpi,
        data: Address,
        count: c_int,
        datatype: usize,
        root: c_int,
        comm: usize,
        request: Pointer<usize>,
    ) -> Outcome {
        let comm = mpi.comm(comm)?;
        let access = broadcast_access(&comm, root);
        let data = mpi.packed(data.elements(count, datatype), access)?;
        let root = comm.checked_root(root)?;
        mpi.issue(request, || {
            let started = mpi.call(|engine| {
                engine.broadcast::<NonBlocking>(&comm.inner, root, data.element, data.bytes)
            })?;
            let kept = match access {
                Access::Read => Kept::input(data),
                Access::Overwrite => Kept::output(data),
            };
            Ok(Pending::new(started, Role::Collective, &comm, kept))
        })
    }

    #[errors_to(comm)]
    fn MPI_Gather(
        mpi: Mpi,
        input: Address,
        in_count: c_int,
        in_type: usize,
        out: Address,
        out_count: c_int,
        out_type: usize,
        root: c_int,
        comm: usize,
    ) -> Outcome {
        let own = input.elements(in_count, in_type);
        let all = PerRank::even(out, out_count, out_type);
        gather(mpi, own, all, Some(root), comm)
    }

    #[errors_to(comm)]
    fn MPI_Gatherv(
        mpi: Mpi,
        input: Address,
        in_count: c_int,
        in_type: usize,
        out: Address,
        counts: Pointer<c_int>,
        offsets: Pointer<c_int>,
        out_type: usize,
        root: c_int,
        comm: usize,
    ) -> Outcome {
        let own = input.elements(in_count, in_type);
        let all = PerRank::varying(out, counts, offsets, out_type);
        gather(mpi, own, all, Some(root), comm)
    }

    #[errors_to(comm)]
    fn MPI_Allgather(
        mpi: Mpi,
        input: Address,
        in_count: c_int,
        in_type: usize,
        out: Address,
        out_count: c_int,
        out_type: usize,
        comm: usize,
    ) -> Outcome {
        let own = input.elements(in_count, in_type);
        let all = PerRank::even(out, out_count, out_type);
        gather(mpi, own, all, None, comm)
    }

    #[errors_to(comm)]
    fn MPI_Allgatherv(
        mpi: Mpi,
        input: Address,
        in_count: c_int,
        in_type: usize,
        out: Address,
        counts: Pointer<c_int>,
        offsets: Pointer<c_int>,
        out_type: usize,
        comm: usize,
    ) -> Outcome {
        let own = input.elements(in_count, in_type);
        let all = PerRank::varying(out, counts, offsets, out_type);
        gather(mpi, own, all, None, comm)
    }

    #[errors_to(comm)]
    fn MPI_Scatter(
        mpi: Mpi,
        input: Address,
        in_count: c_int,
        in_type: usize,
        out: Address,
        out_count: c_int,
        out_type: usize,
        root: c_int,
        comm: usize,
    ) -> Outcome {
        let all = PerRank::even(input, in_count, in_type);
        let own = out.elements(out_count, out_type);
        scatter(mpi, all, own, root, comm)
    }

    #[errors_to(comm)]
    fn MPI_Scatterv(
        mpi: Mpi,
        input: Address,
        counts: Pointer<c_int>,
        offsets: Pointer<c_int>,
        in_type: usize,
        out: Address,
        out_count: c_int,
        out_type: usize,
        root: c_int,
        comm: usize,
    ) -> Outcome {
        let all = PerRank::varying(input, counts, offsets, in_type);
        let own = out.elements(out_count, out_type);
        scatter(mpi, all, own, root, comm)
    }

    #[errors_to(comm)]
    fn MPI_Alltoall(
        mpi: Mpi,
        input: Address,
        in_count: c_int,
        in_type: usize,
        out: Address,
        out_count: c_int,
        out_type: usize,
        comm: usize,
    ) -> Outcome {
        let input = PerRank::even(input, in_count, in_type);
        let out = PerRank::even(out, out_count, out_type);
        alltoall(mpi, input, out, comm)
    }

    #[errors_to(comm)]
    fn MPI_Alltoallv(
        mpi: Mpi,
        input: Address,
        in_counts: Pointer<c_int>,
        in_offsets: Pointer<c_int>,
        in_type: usize,
        out: Address,
        out_counts: Pointer<c_int>,
        out_offsets: Pointer<c_int>,
        out_type: usize,
        comm: usize,
    ) -> Outcome {
        let input = PerRank::varying(input, in_counts, in_offsets, in_type);
        let out = PerRank::varying(out, out_counts, out_offsets, out_type);
        alltoall(mpi, input, out, comm)
    }
);
