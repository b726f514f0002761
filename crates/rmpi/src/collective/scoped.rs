//! Non-blocking collectives on slices that a scope borrows.

use rmpi_engine::NonBlocking;

use super::calls::{self, Body, Call, Operands};
#[cfg(doc)]
use crate::Comm;
use crate::op::{Op, Reduction, Unused};
use crate::{Access, Pod, Request, Scope};

/// Waiting for one lends its output back. An `op` may run inside any later call of this rank, on any thread.
impl<'scope, A: Access> Scope<'scope, '_, A> {
    /// Starts a [`Comm::barrier`].
    #[track_caller]
    pub fn ibarrier(&'scope self) -> Request<'scope, (), A> {
        let turn = self.comm.take_turn("ibarrier");
        self.post_plain("ibarrier", turn, |engine, comm, _| {
            engine.barrier::<NonBlocking>(comm)
        })
    }

    /// Starts a [`Comm::broadcast`].
    #[track_caller]
    pub fn ibroadcast<T: Pod>(
        &'scope self,
        root: usize,
        data: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective("ibroadcast", None, data, Unused, calls::broadcast(root))
    }

    /// Starts an [`Comm::allreduce`].
    #[track_caller]
    pub fn iallreduce<T: Pod>(
        &'scope self,
        data: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective("iallreduce", None, data, op, calls::allreduce())
    }

    /// Starts a [`Comm::reduce`].
    #[track_caller]
    pub fn ireduce<T: Pod>(
        &'scope self,
        root: usize,
        data: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective("ireduce", None, data, op, calls::reduce(root))
    }

    /// Starts a [`Comm::scan`].
    #[track_caller]
    pub fn iscan<T: Pod>(
        &'scope self,
        data: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective("iscan", None, data, op, calls::scan())
    }

    /// Starts an [`Comm::exclusive_scan`].
    #[track_caller]
    pub fn iexclusive_scan<T: Pod>(
        &'scope self,
        data: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective("iexclusive_scan", None, data, op, calls::exclusive_scan())
    }

    /// Starts an [`Comm::allreduce_into`].
    #[track_caller]
    pub fn iallreduce_into<T: Pod>(
        &'scope self,
        input: &'scope [T],
        output: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "iallreduce_into",
            Some(input),
            output,
            op,
            calls::allreduce(),
        )
    }

    /// Starts a [`Comm::reduce_scatter`].
    #[track_caller]
    pub fn ireduce_scatter<T: Pod>(
        &'scope self,
        input: &'scope [T],
        mine: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "ireduce_scatter",
            Some(input),
            mine,
            op,
            calls::reduce_scatter(None),
        )
    }

    /// Starts a [`Comm::reduce_scatterv`].
    #[track_caller]
    pub fn ireduce_scatterv<T: Pod>(
        &'scope self,
        input: &'scope [T],
        counts: &[usize],
        mine: &'scope mut [T],
        op: impl Op<T> + Send + 'scope,
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "ireduce_scatterv",
            Some(input),
            mine,
            op,
            calls::reduce_scatter(Some(counts)),
        )
    }

    /// Starts a [`Comm::gather`].
    #[track_caller]
    pub fn igather<T: Pod>(
        &'scope self,
        root: usize,
        mine: &'scope [T],
        all: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "igather",
            Some(mine),
            all,
            Unused,
            calls::gather(root, None),
        )
    }

    /// Starts a [`Comm::gatherv`].
    #[track_caller]
    pub fn igatherv<T: Pod>(
        &'scope self,
        root: usize,
        mine: &'scope [T],
        all: &'scope mut [T],
        counts: &[usize],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "igatherv",
            Some(mine),
            all,
            Unused,
            calls::gather(root, Some(counts)),
        )
    }

    /// Starts a [`Comm::scatter`].
    #[track_caller]
    pub fn iscatter<T: Pod>(
        &'scope self,
        root: usize,
        all: &'scope [T],
        mine: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "iscatter",
            Some(all),
            mine,
            Unused,
            calls::scatter(root, None),
        )
    }

    /// Starts a [`Comm::scatterv`].
    #[track_caller]
    pub fn iscatterv<T: Pod>(
        &'scope self,
        root: usize,
        all: &'scope [T],
        counts: &[usize],
        mine: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "iscatterv",
            Some(all),
            mine,
            Unused,
            calls::scatter(root, Some(counts)),
        )
    }

    /// Starts an [`Comm::allgather`].
    #[track_caller]
    pub fn iallgather<T: Pod>(
        &'scope self,
        mine: &'scope [T],
        all: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "iallgather",
            Some(mine),
            all,
            Unused,
            calls::allgather(None),
        )
    }

    /// Starts an [`Comm::allgatherv`].
    #[track_caller]
    pub fn iallgatherv<T: Pod>(
        &'scope self,
        mine: &'scope [T],
        all: &'scope mut [T],
        counts: &[usize],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "iallgatherv",
            Some(mine),
            all,
            Unused,
            calls::allgather(Some(counts)),
        )
    }

    /// Starts an [`Comm::alltoall`].
    #[track_caller]
    pub fn ialltoall<T: Pod>(
        &'scope self,
        input: &'scope [T],
        output: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective("ialltoall", Some(input), output, Unused, calls::alltoall())
    }

    /// Starts an [`Comm::alltoallv`].
    #[track_caller]
    pub fn ialltoallv<T: Pod>(
        &'scope self,
        input: &'scope [T],
        input_counts: &[usize],
        output: &'scope mut [T],
        output_counts: &[usize],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.post_collective(
            "ialltoallv",
            Some(input),
            output,
            Unused,
            calls::alltoallv(input_counts, output_counts),
        )
    }

    #[track_caller]
    fn post_collective<T: Pod>(
        &'scope self,
        name: &'static str,
        input: Option<&'scope [T]>,
        output: &'scope mut [T],
        op: impl Op<T> + 'scope,
        call: Call<NonBlocking, impl Body<NonBlocking>>,
    ) -> Request<'scope, &'scope mut [T], A> {
        let Reduction { reducer, function } = Reduction::new(op);
        let turn = self.comm.take_turn(name);
        self.post_with_output(name, output, function, turn, |engine, comm, output| {
            // SAFETY: the scope keeps the function, and ends the operation or the job before `'scope` ends.
            call.0(engine, comm, unsafe {
                Operands::new(input, output, reducer)
            })
        })
    }
}
