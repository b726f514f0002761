//! The arguments of a collective call on which its ranks must agree.

use std::ops::Range;

use crate::comm::Communicator;
use crate::element::Element;
use crate::envelope::{Collective, Envelope, RANK_BITS};
use crate::reduction::Reducer;

/// Some elements: what they are, and their length in bytes.
#[derive(Clone, Copy)]
pub struct Run {
    element: Element,
    pub(super) bytes: usize,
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

    /// A hash of the lengths that fits where a root would be.
    pub(super) fn digest(&self, ranks: usize) -> usize {
        let mix = |digest: u64, rank: usize| {
            (digest.rotate_left(23) ^ self.of(rank).len() as u64)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        ((0..ranks).fold(0, mix) >> (64 - RANK_BITS)) as usize
    }

    /// Which of two calls this is, and what all its ranks must agree on.
    pub(super) fn call(
        &self,
        even: Collective,
        varying: Collective,
        element: Element,
    ) -> (Collective, Run) {
        match *self {
            Self::Even(bytes) => (even, Run::new(element, bytes)),
            Self::Varying(_) => (varying, Run::new(element, 0)),
        }
    }
}

/// What every rank must pass alike.
#[derive(Clone, Copy)]
pub struct Signature {
    pub collective: Collective,
    /// A call without a root may put a digest of its counts here.
    pub root: usize,
    run: Run,
    pub reducer: Option<Reducer>,
}

impl Signature {
    #[inline]
    pub fn new(collective: Collective, root: usize, run: Run) -> Self {
        Self {
            collective,
            root,
            run,
            reducer: None,
        }
    }

    #[inline]
    pub fn reducing(collective: Collective, root: usize, bytes: usize, reducer: Reducer) -> Self {
        Self {
            collective,
            root,
            run: Run::new(reducer.element, bytes),
            reducer: Some(reducer),
        }
    }

    /// Numbers the call on `comm`, and gives the envelope of all its messages.
    #[inline(always)]
    pub(super) fn begin(&self, comm: &Communicator) -> Envelope {
        let operation = self.reducer.map(|reducer| reducer.operation);
        Envelope::new(comm.context() + 1, comm.next_call(), self.run.element, 0).of_call(
            self.collective,
            self.root,
            operation,
            self.run.bytes,
        )
    }
}
