//! The collectives that only move data.

use std::ffi::c_int;

use rmpi_engine::{Element, Parts, RecvBuffer};

use crate::between_groups;
use crate::buffer::Elements;
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::ending::{Buffers, Ending};
use crate::failure::{Class, Outcome};
use crate::overlap::{Footprint, addresses};
use crate::packed::{Access, Packed};
use crate::per_rank::PerRank;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Gather,
    /// A gather in which a rank may fill only the start of its part.
    GatherAtMost,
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
        let own_access = match direction {
            Direction::Gather | Direction::GatherAtMost => Access::Read,
            Direction::Scatter => Access::Overwrite,
        };
        let rank = comm.inner.rank();
        if root.is_some_and(|root| root != rank) {
            let own = mpi.packed(own)?;
            let parts = match all {
                PerRank::Even(_) => Parts::Even(own.data.len()),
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
            Some(mpi.packed(own)?)
        };
        let (all, parts) = all.packed(&mpi, comm.inner.size())?;
        let own_part = all.data.part(parts.of(rank));
        let own = match own {
            Some(own) => {
                if direction != Direction::GatherAtMost || own.data.len() > own_part.len() {
                    check_own_part(own.data, own_part)?;
                }
                own.same_or_apart(own_part, &all, own_access)?
            }
            None => Packed::view(own_part, all.element),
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
fn check_own_part(one: RecvBuffer, other: RecvBuffer) -> Outcome {
    if one.len() == other.len() {
        return Ok(());
    }
    Err(Class::Count.because(format_args!(
        "this rank's own part has {} bytes on one side and {} on the other",
        one.len(),
        other.len()
    )))
}

#[inline(always)]
pub fn barrier<E: Ending>(mpi: Mpi, comm: usize, ending: E) -> Outcome {
    let comm = mpi.comm(comm)?;
    let buffers = Buffers::new(Packed::NONE, Packed::NONE);
    ending.run(mpi, &comm, buffers, |engine| {
        engine.barrier::<E::Mode>(comm.all())
    })
}

#[inline(always)]
pub fn bcast<E: Ending>(mpi: Mpi, data: Elements, root: c_int, comm: usize, ending: E) -> Outcome {
    let comm = mpi.comm(comm)?;
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || between_groups::bcast(mpi, comm, data, root));
    }
    let is_root = root as usize == comm.inner.rank();
    let data = mpi.packed(data)?;
    let root = comm.checked_root(root)?;
    let (element, bytes) = (data.element, data.data);
    let buffers = if is_root {
        Buffers::new(data, Packed::NONE)
    } else {
        Buffers::new(Packed::NONE, data)
    };
    ending.run(
        mpi,
        &comm,
        buffers,
        #[inline(always)]
        |engine| engine.broadcast::<E::Mode>(&comm.inner, root, element, bytes),
    )
}

pub fn gather(
    mpi: Mpi,
    own: Elements,
    all: PerRank,
    root: c_int,
    comm: usize,
    ending: impl Ending,
) -> Outcome {
    gather_to(mpi, own, all, Some(root), comm, ending)
}

pub fn allgather(
    mpi: Mpi,
    own: Elements,
    all: PerRank,
    comm: usize,
    ending: impl Ending,
) -> Outcome {
    gather_to(mpi, own, all, None, comm, ending)
}

/// The standard wants a gatherv's counts exact, but programs rely on MPICH and Open MPI to allow spare room.
fn gather_to<E: Ending>(
    mpi: Mpi,
    own: Elements,
    all: PerRank,
    root: Option<c_int>,
    comm: usize,
    ending: E,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || {
            between_groups::gather(mpi, comm, own, all, root)
        });
    }
    let root = root.map(|root| comm.checked_root(root)).transpose()?;
    let direction = match (root, all) {
        (Some(_), PerRank::Varying { .. }) => Direction::GatherAtMost,
        _ => Direction::Gather,
    };
    let sides = Sides::open(mpi, &comm, direction, root, all, own)?;
    let Sides { element, parts, .. } = sides;
    let own = sides.own.data.readable();
    let all = sides.all.data;
    let inner = &comm.inner;
    let buffers = Buffers::new(sides.own, sides.all);
    ending.run(mpi, &comm, buffers, |engine| match root {
        Some(root) if direction == Direction::GatherAtMost => {
            engine.gather_at_most::<E::Mode>(inner, root, element, own, all, &parts)
        }
        Some(root) => engine.gather::<E::Mode>(inner, root, element, own, all, &parts),
        None => engine.allgather::<E::Mode>(inner, element, own, all, &parts),
    })
}

pub fn scatter<E: Ending>(
    mpi: Mpi,
    all: PerRank,
    own: Elements,
    root: c_int,
    comm: usize,
    ending: E,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || {
            between_groups::scatter(mpi, comm, all, own, root)
        });
    }
    let root = comm.checked_root(root)?;
    let sides = Sides::open(mpi, &comm, Direction::Scatter, Some(root), all, own)?;
    let Sides { element, parts, .. } = sides;
    let own = sides.own.data;
    let all = sides.all.data.readable();
    ending.run(mpi, &comm, Buffers::new(sides.all, sides.own), |engine| {
        engine.scatter::<E::Mode>(&comm.inner, root, element, all, &parts, own)
    })
}

#[inline(always)]
pub fn alltoall<E: Ending>(
    mpi: Mpi,
    input: PerRank,
    out: PerRank,
    comm: usize,
    ending: E,
) -> Outcome {
    let comm = mpi.comm(comm)?;
    if comm.inter.is_some() {
        return ending.run_request(mpi, move || between_groups::alltoall(mpi, comm, input, out));
    }
    let (rank, ranks) = (comm.inner.rank(), comm.inner.size());
    let (out, received) = out.packed(&mpi, ranks)?;
    let (input, sent) = if input.is_in_place() {
        out.copy_of_parts(&received, ranks)?
    } else {
        let (input, sent) = input.packed(&mpi, ranks)?;
        if input.overlaps(&out) && parts_overlap((&input, &sent), (&out, &received), ranks) {
            input.copy_of_parts(&sent, ranks)?
        } else {
            (input, sent)
        }
    };
    let input_bytes = input.data;
    let out_bytes = out.data;
    check_own_part(
        input_bytes.part(sent.of(rank)),
        out_bytes.part(received.of(rank)),
    )?;
    // A call has one type. If parts vary, a rank that sends itself nothing may send one and receive another.
    let element = if out_bytes.is_empty() {
        input.element
    } else if input_bytes.is_empty()
        || input.element == out.element
        || matches!(sent, Parts::Even(_))
    {
        out.element
    } else {
        Element::OPAQUE
    };
    ending.run(mpi, &comm, Buffers::new(input, out), |engine| {
        let input = (input_bytes.readable(), &sent);
        engine.alltoall::<E::Mode>(&comm.inner, element, input, (out_bytes, &received))
    })
}

/// The parts of one side may lie in the gaps of the other.
#[cold]
fn parts_overlap(input: (&Packed, &Parts), out: (&Packed, &Parts), ranks: usize) -> bool {
    let Some((input_bytes, out_bytes)) = input.0.data.contiguous().zip(out.0.data.contiguous())
    else {
        return true;
    };
    let written = Footprint::of((0..ranks).map(|rank| addresses(out_bytes.part(out.1.of(rank)))));
    (0..ranks).any(|rank| written.overlaps(addresses(input_bytes.part(input.1.of(rank)))))
}
