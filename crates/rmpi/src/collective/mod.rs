//! Blocking collectives on slices.

pub mod calls;
mod owned;
mod scoped;
mod vectors;

use rmpi_engine::{Blocking, Element, RawSpan, RawSpanMut};

use self::calls::{Body, Call, Operands};
use crate::op::{self, Op, Unused};
use crate::{Access, Comm, Pod, Result};

/// In the calls with `counts`, each rank's part follows the previous rank's, and `counts` has one entry for each rank.
/// Arguments that are "the root's" are not looked at elsewhere, and may be empty there.
impl<A: Access> Comm<A> {
    /// Returns when every rank has called it.
    #[track_caller]
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.collective_call("barrier", |engine, comm| engine.barrier::<Blocking>(comm))
    }

    /// Copies the root's `data` to every other rank's.
    #[track_caller]
    #[inline]
    pub fn broadcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.collective("broadcast", None, data, Unused, calls::broadcast(root))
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
        self.collective("allreduce", None, data, op, calls::allreduce())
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
        self.collective(
            "allreduce_into",
            Some(input),
            output,
            op,
            calls::allreduce(),
        )
    }

    /// An [`allreduce`](Self::allreduce) whose result only the root gets. The others' `data` stays as it is.
    #[track_caller]
    pub fn reduce<T: Pod>(&self, root: usize, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.collective("reduce", None, data, op, calls::reduce(root))
    }

    /// Replaces `data` with the reduction over the ranks up to and including this one.
    #[track_caller]
    pub fn scan<T: Pod>(&self, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.collective("scan", None, data, op, calls::scan())
    }

    /// Replaces `data` with the reduction over the ranks before this one. Rank 0's stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(&self, data: &mut [T], op: impl Op<T>) -> Result<()> {
        self.collective("exclusive_scan", None, data, op, calls::exclusive_scan())
    }

    /// Reduces `input` over all ranks, and gives each rank its part of the result. The parts are as long as `mine`.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        input: &[T],
        mine: &mut [T],
        op: impl Op<T>,
    ) -> Result<()> {
        self.collective(
            "reduce_scatter",
            Some(input),
            mine,
            op,
            calls::reduce_scatter(None),
        )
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
        self.collective(
            "reduce_scatterv",
            Some(input),
            mine,
            op,
            calls::reduce_scatter(Some(counts)),
        )
    }

    /// Fills the root's `all` with every rank's `mine`, in rank order.
    #[track_caller]
    pub fn gather<T: Pod>(&self, root: usize, mine: &[T], all: &mut [T]) -> Result<()> {
        self.collective("gather", Some(mine), all, Unused, calls::gather(root, None))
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
        self.collective(
            "gatherv",
            Some(mine),
            all,
            Unused,
            calls::gather(root, Some(counts)),
        )
    }

    /// Fills every rank's `mine` with its part of the root's `all`.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, root: usize, all: &[T], mine: &mut [T]) -> Result<()> {
        self.collective(
            "scatter",
            Some(all),
            mine,
            Unused,
            calls::scatter(root, None),
        )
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
        self.collective(
            "scatterv",
            Some(all),
            mine,
            Unused,
            calls::scatter(root, Some(counts)),
        )
    }

    /// Fills every rank's `all` with every rank's `mine`, in rank order.
    #[track_caller]
    pub fn allgather<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        self.collective("allgather", Some(mine), all, Unused, calls::allgather(None))
    }

    /// An [`allgather`](Self::allgather) of parts whose lengths are `counts`.
    #[track_caller]
    pub fn allgatherv<T: Pod>(&self, mine: &[T], all: &mut [T], counts: &[usize]) -> Result<()> {
        self.collective(
            "allgatherv",
            Some(mine),
            all,
            Unused,
            calls::allgather(Some(counts)),
        )
    }

    /// Cuts `input` into a part for each rank, and fills `output` with the part that each rank has for this one.
    #[track_caller]
    #[inline]
    pub fn alltoall<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.collective("alltoall", Some(input), output, Unused, calls::alltoall())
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
        self.collective(
            "alltoallv",
            Some(input),
            output,
            Unused,
            calls::alltoallv(input_counts, output_counts),
        )
    }

    /// Sends each of `parts` to its rank, and gives the parts that have come, sorted by their source. No rank need know
    /// who will send to it, and the cost grows with the parts, not with the ranks.
    ///
    /// ```
    /// rmpi::local(3, |world| {
    ///     let got = world.sparse_alltoall(&[(0, &[world.rank()][..])])?;
    ///     assert_eq!(got.len(), if world.rank() == 0 { 3 } else { 0 });
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn sparse_alltoall<T: Pod>(&self, parts: &[(usize, &[T])]) -> Result<Vec<(usize, Vec<T>)>> {
        // SAFETY: the borrows outlast the call.
        let lend = |&(rank, part): &(usize, &[T])| (rank, unsafe { RawSpan::of(part) });
        let parts: Vec<_> = parts.iter().map(lend).collect();
        let mut received = Vec::new();
        let mut room = |source: usize, bytes: usize| {
            let mut items = vec![T::zeroed(); bytes.checked_div(size_of::<T>()).unwrap_or(0)];
            // SAFETY: the items stay where they are, and are left alone until the call is over.
            let span =
                unsafe { RawSpanMut::new(items.as_mut_ptr().cast(), size_of::<T>() * items.len()) };
            received.push((source, items));
            span
        };
        self.collective_call("sparse_alltoall", |engine, comm| {
            engine.sparse_alltoall(comm, Element::of::<T>(), &parts, &mut room)
        })?;
        received.sort_by_key(|&(source, _)| source);
        Ok(received)
    }

    /// Without an input, the call works in place.
    #[track_caller]
    #[inline(always)]
    fn collective<T: Pod>(
        &self,
        name: &'static str,
        input: Option<&[T]>,
        output: &mut [T],
        op: impl Op<T>,
        call: Call<Blocking, impl Body<Blocking>>,
    ) -> Result<()> {
        let (built_in, combine) = op::combiner(op);
        // SAFETY: the borrows and the function outlast the call.
        let operands =
            unsafe { Operands::new(input, output, op::reducer::<T>(built_in, &combine)) };
        self.collective_call(
            name,
            #[inline(always)]
            |engine, comm| call.0(engine, comm, operands),
        )
    }

    /// One of the calls that a collective of values is made of.
    #[track_caller]
    pub(crate) fn step_of_values<T: Pod>(
        &self,
        name: &'static str,
        input: Option<&[T]>,
        output: &mut [T],
        call: Call<Blocking, impl Body<Blocking>>,
    ) -> Result<()> {
        // SAFETY: the borrows outlast the call.
        let mut operands = unsafe { Operands::new(input, output, Unused::reducer()) };
        operands.element = Element::VALUE;
        self.call(name, |engine, comm| call.0(engine, comm, operands))
    }
}
