//! Blocking collectives on slices. This file only checks lengths and lends buffers.

use rmpi_engine::{Communicator, Element, Engine, Parts, RawSpan, RawSpanMut, Reducer};

use crate::op::{self, Op};
use crate::{Comm, Pod, Result};

type Checked<T> = rmpi_engine::Result<T>;

/// Fails unless the buffer called `name` has `wanted` elements.
#[inline]
fn check_length<T>(engine: &Engine, name: &str, buffer: &[T], wanted: usize) -> Checked<()> {
    match buffer.len() {
        length if length == wanted => Ok(()),
        length => Err(engine.invalid(format_args!(
            "`{name}` has {length} elements, but must have {wanted}"
        ))),
    }
}

/// The parts of a buffer with `count` elements for each rank.
#[inline]
fn even<T>(
    engine: &Engine,
    comm: &Communicator,
    name: &str,
    buffer: &[T],
    count: usize,
) -> Checked<Parts> {
    check_length(engine, name, buffer, count.saturating_mul(comm.size()))
        .map(|()| Parts::Even(count * size_of::<T>()))
}

/// The parts of a buffer with `counts` elements for the ranks, this one's being `own`.
fn varying<T>(
    engine: &Engine,
    comm: &Communicator,
    name: &str,
    buffer: &[T],
    counts: &[usize],
    own: usize,
) -> Checked<Parts> {
    check_length(engine, "counts", counts, comm.size())?;
    check_length(
        engine,
        name,
        buffer,
        counts
            .iter()
            .fold(0, |sum, count| count.saturating_add(sum)),
    )?;
    match counts[comm.rank()] {
        count if count == own => Ok(Parts::packed(
            counts.iter().map(|count| count * size_of::<T>()),
        )),
        count => Err(engine.invalid(format_args!(
            "the count for rank {} is {count}, but its own part has {own} elements",
            comm.rank()
        ))),
    }
}

/// Lends two buffers to a blocking call.
///
/// # Safety
/// The spans may be given only to a call that ends while the buffers are still borrowed.
#[inline]
unsafe fn lend<T: Pod>(input: &[T], output: &mut [T]) -> (RawSpan, RawSpanMut) {
    // SAFETY: the caller's.
    unsafe { (RawSpan::of(input), RawSpanMut::of(output)) }
}

/// In the calls with `counts`, each rank's part follows the previous rank's, and `counts` has one entry for each rank.
/// Arguments that are "the root's" are not looked at elsewhere, and may be empty there.
impl Comm {
    /// Returns when every rank has called it.
    #[track_caller]
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.call("barrier", |engine, comm| engine.barrier(comm))
    }

    /// Copies the root's `data` to every other rank's.
    #[track_caller]
    #[inline]
    pub fn broadcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        // SAFETY: the borrow outlasts the call.
        let span = unsafe { RawSpanMut::of(data) };
        self.call("broadcast", |engine, comm| {
            engine.broadcast(comm, root, Element::of::<T>(), span)
        })
    }

    #[track_caller]
    #[inline(always)]
    fn reducing<T: Pod>(
        &self,
        name: &'static str,
        out: &mut [T],
        op: impl Op<T>,
        body: impl FnOnce(&mut Engine, &Communicator, RawSpanMut, Reducer) -> Checked<()>,
    ) -> Result<()> {
        let (built_in, combine) = op::combiner(op);
        // SAFETY: the borrow and the function outlast the call.
        let (out, reducer) = unsafe { (RawSpanMut::of(out), op::reducer::<T>(built_in, &combine)) };
        self.call(name, |engine, comm| body(engine, comm, out, reducer))
    }

    /// Replaces each element of `data` with the reduction of that element over all ranks.
    ///
    /// ```
    /// rmpi::local(3, |world| {
    ///     let mut data = [1, world.rank()];
    ///     world.allreduce(&mut data, rmpi::op::Sum)?;
    ///     assert_eq!(data, [3, 3]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    #[inline]
    pub fn allreduce<T: Pod>(&self, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.reducing("allreduce", data, op, |engine, comm, data, reducer| {
            engine.allreduce(comm, data.span(), data, reducer)
        })
    }

    /// An [`allreduce`](Self::allreduce) of one element.
    #[track_caller]
    #[inline]
    pub fn allreduce_one<T: Pod>(&self, mut item: T, op: impl Op<T>) -> Result<T> {
        self.allreduce(std::slice::from_mut(&mut item), op)
            .map(|()| item)
    }

    /// An [`allreduce`](Self::allreduce) that leaves its input as it is.
    #[track_caller]
    #[inline]
    pub fn allreduce_into<T: Pod>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Op<T>,
    ) -> Result<()> {
        let wanted = output.len();
        self.reducing(
            "allreduce_into",
            output,
            op,
            |engine, comm, out, reducer| {
                check_length(engine, "input", input, wanted)?;
                // SAFETY: the borrow outlasts the call.
                engine.allreduce(comm, unsafe { RawSpan::of(input) }, out, reducer)
            },
        )
    }

    /// An [`allreduce`](Self::allreduce) whose result only the root gets. The others' `data` stays as it is.
    #[track_caller]
    pub fn reduce<T: Pod>(&self, root: usize, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.reducing("reduce", data, op, |engine, comm, data, reducer| {
            engine.reduce(comm, root, data.span(), data, reducer)
        })
    }

    /// Replaces `data` with the reduction over the ranks up to and including this one.
    #[track_caller]
    pub fn scan<T: Pod>(&self, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.reducing("scan", data, op, |engine, comm, data, reducer| {
            engine.scan(comm, data.span(), data, reducer)
        })
    }

    /// Replaces `data` with the reduction over the ranks before this one. Rank 0's stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(&self, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.reducing("exclusive_scan", data, op, |engine, comm, data, reducer| {
            engine.exclusive_scan(comm, data.span(), data, reducer)
        })
    }

    /// Reduces `input` over all ranks, and gives each rank its part of the result. The parts are as long as `mine`.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        input: &[T],
        mine: &mut [T],
        op: impl Op<T>,
    ) -> Result<()> {
        let count = mine.len();
        self.reducing("reduce_scatter", mine, op, |engine, comm, mine, reducer| {
            let parts = even(engine, comm, "input", input, count)?;
            // SAFETY: the borrow outlasts the call.
            engine.reduce_scatter(comm, unsafe { RawSpan::of(input) }, &parts, mine, reducer)
        })
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) with parts of different lengths.
    #[track_caller]
    pub fn reduce_scatterv<T: Pod>(
        &self,
        input: &[T],
        counts: &[usize],
        mine: &mut [T],
        op: impl Op<T>,
    ) -> Result<()> {
        let own = mine.len();
        self.reducing(
            "reduce_scatterv",
            mine,
            op,
            |engine, comm, mine, reducer| {
                let parts = varying(engine, comm, "input", input, counts, own)?;
                // SAFETY: the borrow outlasts the call.
                engine.reduce_scatter(comm, unsafe { RawSpan::of(input) }, &parts, mine, reducer)
            },
        )
    }

    /// Fills the root's `all` with every rank's `mine`, in rank order.
    #[track_caller]
    pub fn gather<T: Pod>(&self, root: usize, mine: &[T], all: &mut [T]) -> Result<()> {
        self.gather_as("gather", Element::of::<T>(), root, mine, all, None)
    }

    /// A [`gather`](Self::gather) of parts whose lengths are the root's `counts`.
    #[track_caller]
    pub fn gatherv<T: Pod>(
        &self,
        root: usize,
        mine: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.gather_as("gatherv", Element::of::<T>(), root, mine, all, Some(counts))
    }

    #[track_caller]
    pub(crate) fn gather_as<T: Pod>(
        &self,
        name: &'static str,
        element: Element,
        root: usize,
        mine: &[T],
        all: &mut [T],
        counts: Option<&[usize]>,
    ) -> Result<()> {
        self.call(name, |engine, comm| {
            let parts = parts_of_all(engine, comm, root, all, counts, mine.len())?;
            // SAFETY: the borrows outlast the call.
            let (mine, all) = unsafe { lend(mine, all) };
            engine.gather(comm, root, element, mine, all, &parts)
        })
    }

    /// Fills every rank's `mine` with its part of the root's `all`.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, root: usize, all: &[T], mine: &mut [T]) -> Result<()> {
        self.scatter_as("scatter", root, all, None, mine)
    }

    /// A [`scatter`](Self::scatter) of parts whose lengths are the root's `counts`.
    #[track_caller]
    pub fn scatterv<T: Pod>(
        &self,
        root: usize,
        all: &[T],
        counts: &[usize],
        mine: &mut [T],
    ) -> Result<()> {
        self.scatter_as("scatterv", root, all, Some(counts), mine)
    }

    #[track_caller]
    fn scatter_as<T: Pod>(
        &self,
        name: &'static str,
        root: usize,
        all: &[T],
        counts: Option<&[usize]>,
        mine: &mut [T],
    ) -> Result<()> {
        self.call(name, |engine, comm| {
            let parts = parts_of_all(engine, comm, root, all, counts, mine.len())?;
            // SAFETY: the borrows outlast the call.
            let (all, mine) = unsafe { lend(all, mine) };
            engine.scatter(comm, root, Element::of::<T>(), all, &parts, mine)
        })
    }

    /// Fills every rank's `all` with every rank's `mine`, in rank order.
    #[track_caller]
    pub fn allgather<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        self.allgather_as("allgather", Element::of::<T>(), mine, all, None)
    }

    /// An [`allgather`](Self::allgather) of parts whose lengths are `counts`.
    #[track_caller]
    pub fn allgatherv<T: Pod>(&self, mine: &[T], all: &mut [T], counts: &[usize]) -> Result<()> {
        self.allgather_as("allgatherv", Element::of::<T>(), mine, all, Some(counts))
    }

    #[track_caller]
    pub(crate) fn allgather_as<T: Pod>(
        &self,
        name: &'static str,
        element: Element,
        mine: &[T],
        all: &mut [T],
        counts: Option<&[usize]>,
    ) -> Result<()> {
        self.call(name, |engine, comm| {
            let parts = parts_of_all(engine, comm, comm.rank(), all, counts, mine.len())?;
            // SAFETY: the borrows outlast the call.
            let (mine, all) = unsafe { lend(mine, all) };
            engine.allgather(comm, element, mine, all, &parts)
        })
    }

    /// Cuts `input` into a part for each rank, and fills `output` with the part that each rank has for this one.
    #[track_caller]
    #[inline]
    pub fn alltoall<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.call("alltoall", |engine, comm| {
            let parts = even(
                engine,
                comm,
                "input",
                input,
                input.len().div_ceil(comm.size()),
            )?;
            check_length(engine, "output", output, input.len())?;
            // SAFETY: the borrows outlast the call.
            let (input, output) = unsafe { lend(input, output) };
            engine.alltoall(comm, Element::of::<T>(), (input, &parts), (output, &parts))
        })
    }

    /// An [`alltoall`](Self::alltoall) of parts of different lengths.
    #[track_caller]
    pub fn alltoallv<T: Pod>(
        &self,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        self.call("alltoallv", |engine, comm| {
            let own = input_counts.get(comm.rank()).copied().unwrap_or(0);
            let sent = varying(engine, comm, "input", input, input_counts, own)?;
            let received = varying(engine, comm, "output", output, output_counts, own)?;
            // SAFETY: the borrows outlast the call.
            let (input, output) = unsafe { lend(input, output) };
            engine.alltoall(
                comm,
                Element::of::<T>(),
                (input, &sent),
                (output, &received),
            )
        })
    }
}

/// The parts of the root's `all`, where this rank's own has `own` elements.
fn parts_of_all<T>(
    engine: &Engine,
    comm: &Communicator,
    root: usize,
    all: &[T],
    counts: Option<&[usize]>,
    own: usize,
) -> Checked<Parts> {
    match (comm.rank() == root, counts) {
        (true, Some(counts)) => varying(engine, comm, "all", all, counts, own),
        (true, None) => even(engine, comm, "all", all, own),
        (false, Some(_)) => Ok(Parts::Varying(Vec::new())),
        (false, None) => Ok(Parts::Even(own * size_of::<T>())),
    }
}
