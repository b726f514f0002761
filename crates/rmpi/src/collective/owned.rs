//! Non-blocking collectives that own their buffers.

use rmpi_engine::NonBlocking;

use super::calls::{self, Body, Call, Operands};
use crate::op::{Op, Reduction, Unused};
use crate::{Access, Comm, Owned, OwnedMut, Pod, Result, Transfer};

/// Waiting for one gives its buffer back, or its input and its output. An `op` may run inside any later call of this rank,
/// on any thread.
impl<A: Access> Comm<A> {
    /// Starts a [`barrier`](Self::barrier).
    #[track_caller]
    pub fn start_barrier(&self) -> Result<Transfer<(), A>> {
        let _turn = self.take_turn("start_barrier")?;
        self.start(
            "start_barrier",
            (),
            None,
            |engine, comm, ()| engine.barrier::<NonBlocking>(comm),
            |(), _| Ok(()),
        )
    }

    /// Starts a [`broadcast`](Self::broadcast).
    #[track_caller]
    pub fn start_broadcast<T: Pod, B: OwnedMut<T>>(
        &self,
        root: usize,
        data: B,
    ) -> Result<Transfer<B, A>> {
        self.start_in_place("start_broadcast", data, Unused, calls::broadcast(root))
    }

    /// Starts an [`allreduce`](Self::allreduce).
    #[track_caller]
    pub fn start_allreduce<T: Pod, B: OwnedMut<T>>(
        &self,
        data: B,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<B, A>> {
        self.start_in_place("start_allreduce", data, op, calls::allreduce())
    }

    /// Starts a [`reduce`](Self::reduce).
    #[track_caller]
    pub fn start_reduce<T: Pod, B: OwnedMut<T>>(
        &self,
        root: usize,
        data: B,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<B, A>> {
        self.start_in_place("start_reduce", data, op, calls::reduce(root))
    }

    /// Starts a [`scan`](Self::scan).
    #[track_caller]
    pub fn start_scan<T: Pod, B: OwnedMut<T>>(
        &self,
        data: B,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<B, A>> {
        self.start_in_place("start_scan", data, op, calls::scan())
    }

    /// Starts an [`exclusive_scan`](Self::exclusive_scan).
    #[track_caller]
    pub fn start_exclusive_scan<T: Pod, B: OwnedMut<T>>(
        &self,
        data: B,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<B, A>> {
        self.start_in_place("start_exclusive_scan", data, op, calls::exclusive_scan())
    }

    /// Starts an [`allreduce_into`](Self::allreduce_into).
    #[track_caller]
    pub fn start_allreduce_into<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        input: I,
        output: O,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_allreduce_into",
            (input, output),
            op,
            calls::allreduce(),
        )
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    #[track_caller]
    pub fn start_reduce_scatter<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        input: I,
        mine: O,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_reduce_scatter",
            (input, mine),
            op,
            calls::reduce_scatter(None),
        )
    }

    /// Starts a [`reduce_scatterv`](Self::reduce_scatterv).
    #[track_caller]
    pub fn start_reduce_scatterv<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        input: I,
        counts: &[usize],
        mine: O,
        op: impl Op<T> + Send + 'static,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_reduce_scatterv",
            (input, mine),
            op,
            calls::reduce_scatter(Some(counts)),
        )
    }

    /// Starts a [`gather`](Self::gather).
    #[track_caller]
    pub fn start_gather<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        root: usize,
        mine: I,
        all: O,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_gather",
            (mine, all),
            Unused,
            calls::gather(root, None),
        )
    }

    /// Starts a [`gatherv`](Self::gatherv).
    #[track_caller]
    pub fn start_gatherv<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        root: usize,
        mine: I,
        all: O,
        counts: &[usize],
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_gatherv",
            (mine, all),
            Unused,
            calls::gather(root, Some(counts)),
        )
    }

    /// Starts a [`scatter`](Self::scatter).
    #[track_caller]
    pub fn start_scatter<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        root: usize,
        all: I,
        mine: O,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_scatter",
            (all, mine),
            Unused,
            calls::scatter(root, None),
        )
    }

    /// Starts a [`scatterv`](Self::scatterv).
    #[track_caller]
    pub fn start_scatterv<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        root: usize,
        all: I,
        counts: &[usize],
        mine: O,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_scatterv",
            (all, mine),
            Unused,
            calls::scatter(root, Some(counts)),
        )
    }

    /// Starts an [`allgather`](Self::allgather).
    #[track_caller]
    pub fn start_allgather<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        mine: I,
        all: O,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_allgather",
            (mine, all),
            Unused,
            calls::allgather(None),
        )
    }

    /// Starts an [`allgatherv`](Self::allgatherv).
    #[track_caller]
    pub fn start_allgatherv<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        mine: I,
        all: O,
        counts: &[usize],
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_allgatherv",
            (mine, all),
            Unused,
            calls::allgather(Some(counts)),
        )
    }

    /// Starts an [`alltoall`](Self::alltoall).
    #[track_caller]
    pub fn start_alltoall<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        input: I,
        output: O,
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input("start_alltoall", (input, output), Unused, calls::alltoall())
    }

    /// Starts an [`alltoallv`](Self::alltoallv).
    #[track_caller]
    pub fn start_alltoallv<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        input: I,
        input_counts: &[usize],
        output: O,
        output_counts: &[usize],
    ) -> Result<Transfer<(I, O), A>> {
        self.start_with_input(
            "start_alltoallv",
            (input, output),
            Unused,
            calls::alltoallv(input_counts, output_counts),
        )
    }

    #[track_caller]
    fn start_in_place<T: Pod, B: OwnedMut<T>>(
        &self,
        name: &'static str,
        data: B,
        op: impl Op<T> + 'static,
        call: Call<NonBlocking, impl Body<NonBlocking>>,
    ) -> Result<Transfer<B, A>> {
        let _turn = self.take_turn(name)?;
        let Reduction { reducer, function } = Reduction::new(op);
        self.start(
            name,
            data,
            function,
            |engine, comm, data| {
                // SAFETY: the transfer keeps the buffer and the function.
                call.0(engine, comm, unsafe { Operands::new(None, data, reducer) })
            },
            |data, _| Ok(data),
        )
    }

    #[track_caller]
    fn start_with_input<T: Pod, I: Owned<T>, O: OwnedMut<T>>(
        &self,
        name: &'static str,
        buffers: (I, O),
        op: impl Op<T> + 'static,
        call: Call<NonBlocking, impl Body<NonBlocking>>,
    ) -> Result<Transfer<(I, O), A>> {
        let _turn = self.take_turn(name)?;
        let Reduction { reducer, function } = Reduction::new(op);
        self.start(
            name,
            buffers,
            function,
            |engine, comm, (input, output)| {
                // SAFETY: the transfer keeps the buffers and the function.
                call.0(engine, comm, unsafe {
                    Operands::new(Some(input), output, reducer)
                })
            },
            |buffers, _| Ok(buffers),
        )
    }
}
