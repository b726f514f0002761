//! Collectives, one to a file, each written as [`Steps`] of point-to-point messages.
//!
//! Every reduction evaluates one tree, whatever its algorithm: split the ranks at the largest power of two below
//! their number, lower ranks on the left. So the bits of a result depend only on the number of ranks.

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod broadcast;
mod gather;
mod halving;
mod reduce;
mod reduce_scatter;
mod scan;
mod scatter;
mod schedule;
mod sharing;
mod steps;
mod tree;
mod workspace;

use std::ops::Range;

pub use self::schedule::Schedule;
use self::steps::Steps;
use self::tree::{Subtree, distances, reach};
pub use self::workspace::Workspace;
use crate::envelope::{Collective, Envelope};
use crate::{Communicator, Element, Engine, Reducer, Result};

/// Some elements: what they are, and their length in bytes.
#[derive(Clone, Copy)]
pub struct Run {
    element: Element,
    bytes: usize,
}

impl Run {
    /// `bytes` of `element`.
    #[inline]
    pub fn new(element: Element, bytes: usize) -> Self {
        Self { element, bytes }
    }
}

/// Where in a buffer each rank's part lies, in bytes. A face checks that they lie within it.
pub enum Parts {
    /// This much for each, in rank order.
    Even(usize),
    /// A range for each.
    Varying(Vec<Range<usize>>),
}

impl Parts {
    /// Parts of these lengths, one after the other.
    pub fn packed(lengths: impl Iterator<Item = usize>) -> Self {
        let ranges = lengths.scan(0, |end, length| {
            *end += length;
            Some(*end - length..*end)
        });
        Self::Varying(ranges.collect())
    }

    /// One rank's part.
    #[inline]
    pub fn of(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(bytes) => rank * bytes..(rank + 1) * bytes,
            Self::Varying(ranges) => ranges[rank].clone(),
        }
    }

    /// Differs, as good as always, between parts of different lengths.
    fn digest(&self, ranks: usize) -> usize {
        let mix = |digest: u64, rank: usize| {
            (digest.rotate_left(23) ^ self.of(rank).len() as u64)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        ((0..ranks).fold(0, mix) >> 44) as usize
    }

    /// Which of two calls this is, and what all its ranks must agree on.
    fn call(&self, even: Collective, varying: Collective, element: Element) -> (Collective, Run) {
        match *self {
            Self::Even(bytes) => (even, Run::new(element, bytes)),
            Self::Varying(_) => (varying, Run::new(element, 0)),
        }
    }
}

/// What every rank must pass alike.
#[derive(Clone, Copy)]
struct Signature {
    collective: Collective,
    /// A call without a root may put a digest of its counts here.
    root: usize,
    run: Run,
    reducer: Option<Reducer>,
}

impl Signature {
    #[inline]
    fn new(collective: Collective, root: usize, run: Run) -> Self {
        Self {
            collective,
            root,
            run,
            reducer: None,
        }
    }

    #[inline]
    fn reducing(collective: Collective, root: usize, bytes: usize, reducer: Reducer) -> Self {
        Self {
            collective,
            root,
            run: Run::new(reducer.element, bytes),
            reducer: Some(reducer),
        }
    }
}

impl Engine {
    /// Numbers a call, and gives the envelope of all its messages.
    #[inline(always)]
    fn begin(&mut self, comm: &Communicator, call: &Signature) -> Result<Envelope> {
        if call.collective.is_rooted() {
            self.check_root(comm, call.root)?;
        }
        let number = comm.calls.replace(comm.calls.get().wrapping_add(1));
        let operation = call.reducer.map(|reducer| reducer.operation);
        let envelope = Envelope::new(comm.context + 1, number, call.run.element, 0);
        Ok(envelope.of_call(call.collective, call.root, operation, call.run.bytes))
    }

    /// Fails unless `root` is a rank of `comm`.
    #[inline]
    pub fn check_root(&self, comm: &Communicator, root: usize) -> Result<()> {
        if root < comm.size() {
            return Ok(());
        }
        Err(self.invalid(format_args!(
            "the root is rank {root}, but the communicator has only {}",
            rmpi_control::text::counted(comm.size(), "rank")
        )))
    }

    /// Takes an algorithm's steps as it names them.
    #[inline(always)]
    fn run(
        &mut self,
        comm: &Communicator,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<()> {
        let envelope = self.begin(comm, &call)?;
        let mut steps = Steps {
            engine: self,
            comm,
            envelope,
            reducer: call.reducer,
            recording: None,
            is_noted: false,
        };
        algorithm(&mut steps)?;
        steps.wait()?;
        self.workspace.reset();
        Ok(())
    }
}
