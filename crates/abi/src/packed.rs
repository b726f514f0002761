//! A program's buffer as one span, which is what the engine's collectives take. Data without gaps
//! is used where it lies. Anything else goes through a copy.

use std::ops::Range;

use rmpi_engine::{Element, Parts, RawSpanMut, RecvBuffer};

use crate::buffer::Buffer;
use crate::failure::Outcome;
use crate::overlap::{addresses, overlap};
use crate::scratch::Scratch;

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It reads the buffer, and may then write it.
    Read,
    /// It writes every byte before it reads it, so a copy need not be packed first.
    Overwrite,
}

pub struct Packed {
    pub bytes: RawSpanMut,
    /// What ranks may compare about it.
    pub element: Element,
    copy: Option<Box<PackedCopy>>,
}

struct PackedCopy {
    _memory: Scratch,
    /// The program's memory, in the order of the copy.
    runs: Vec<Buffer>,
}

impl Packed {
    /// For the ranks at which an argument does not count.
    pub const NONE: Self = Self::uncopied(RawSpanMut::EMPTY, Element::OPAQUE);

    #[inline(always)]
    pub const fn uncopied(bytes: RawSpanMut, element: Element) -> Self {
        Self {
            bytes,
            element,
            copy: None,
        }
    }

    pub fn new(buffer: Buffer, element: Element, access: Access) -> Outcome<Self> {
        match buffer.data.contiguous() {
            Some(bytes) => Ok(Self::uncopied(bytes, unless_empty(element, bytes))),
            None => Self::copied(vec![buffer], element, access),
        }
    }

    /// A run for each rank, and where each lies in [`Self::bytes`].
    pub fn of_runs(runs: Vec<Buffer>, element: Element, access: Access) -> Outcome<(Self, Parts)> {
        if runs.iter().all(|run| run.datatype.is_none()) {
            let (bytes, parts) = covering_span(&runs);
            return Ok((Self::uncopied(bytes, unless_empty(element, bytes)), parts));
        }
        let lengths: Vec<usize> = runs.iter().map(|run| run.data.len()).collect();
        let packed = Self::copied(runs, element, access)?;
        Ok((packed, Parts::packed(lengths.into_iter())))
    }

    /// A copy of `runs`, one after the other. A call in place sends from it what it is about to overwrite.
    pub fn copied(runs: Vec<Buffer>, element: Element, access: Access) -> Outcome<Self> {
        let lengths = runs.iter().map(|run| run.data.len());
        let memory = Scratch::new(lengths.fold(0, usize::saturating_add))?;
        let packed = Self {
            bytes: memory.bytes,
            element: unless_empty(element, memory.bytes),
            copy: Some(Box::new(PackedCopy {
                _memory: memory,
                runs,
            })),
        };
        if access == Access::Read {
            packed.pack(0..packed.bytes.len());
        }
        Ok(packed)
    }

    /// Whether the engine would find the two in the same memory. A copy is packed before the operation and unpacked after
    /// it, so it overlaps nothing.
    #[inline(always)]
    pub fn overlaps(&self, other: &Self) -> bool {
        overlap(addresses(self.bytes), addresses(other.bytes))
    }

    /// Itself, or a copy if it overlaps `other`.
    #[inline(always)]
    pub fn apart_from(self, other: &Self, access: Access) -> Outcome<Self> {
        if self.overlaps(other) {
            return Self::copy_of(self.bytes, self.element, access);
        }
        Ok(self)
    }

    #[cold]
    #[inline(never)]
    fn copy_of(bytes: RawSpanMut, element: Element, access: Access) -> Outcome<Self> {
        Self::copied(vec![Buffer::of_bytes(bytes)], element, access)
    }

    /// As [`Self::apart_from`], but it may lie exactly at `in_place`, where `MPI_IN_PLACE` would put it.
    #[inline(always)]
    pub fn same_or_apart(
        self,
        in_place: RawSpanMut,
        other: &Self,
        access: Access,
    ) -> Outcome<Self> {
        if !self.overlaps(other) || addresses(self.bytes) == addresses(in_place) {
            return Ok(self);
        }
        self.apart_from(other, access)
    }

    /// Whether it must be kept until its operation has ended.
    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Brings a range of [`Self::bytes`] up to date with the program's memory.
    #[inline(always)]
    pub fn pack(&self, range: Range<usize>) {
        if let Some(copy) = &self.copy {
            copy.for_each_share(self.bytes, range, |run, offset, share| {
                run.readable().pack(offset, share)
            });
        }
    }

    /// Gives the program what the engine has written to [`Self::bytes`].
    #[inline(always)]
    pub fn unpack(&self) {
        if let Some(copy) = &self.copy {
            copy.for_each_share(self.bytes, 0..self.bytes.len(), |run, offset, share| {
                run.unpack(offset, share.span())
            });
        }
    }
}

impl PackedCopy {
    /// Visits each run that `range` of the copy's `bytes` reaches, with the offset in the run at
    /// which it does, and the bytes that they share.
    #[cold]
    fn for_each_share(
        &self,
        bytes: RawSpanMut,
        range: Range<usize>,
        visit: impl Fn(RecvBuffer, usize, RawSpanMut),
    ) {
        let mut start = 0;
        for &Buffer { data: run, .. } in &self.runs {
            let end = start + run.len();
            let share = range.start.max(start)..range.end.min(end);
            if !share.is_empty() {
                visit(run, share.start - start, bytes.part(share));
            }
            start = end;
        }
    }
}

/// An empty buffer matches any type.
fn unless_empty(element: Element, bytes: RawSpanMut) -> Element {
    if bytes.is_empty() {
        Element::OPAQUE
    } else {
        element
    }
}

/// The least span that covers `runs` without gaps, and where each lies in it.
fn covering_span(runs: &[Buffer]) -> (RawSpanMut, Parts) {
    let spans = runs
        .iter()
        .map(|run| run.data.contiguous().filter(|span| !span.is_empty()));
    let starts = spans.clone().flatten().map(RawSpanMut::as_ptr);
    let lowest = starts.min().unwrap_or(RawSpanMut::EMPTY.as_ptr());
    let range = |span: RawSpanMut| {
        let start = span.as_ptr().addr() - lowest.addr();
        start..start + span.len()
    };
    let ranges: Vec<_> = spans.map(|span| span.map_or(0..0, range)).collect();
    let len = ranges.iter().map(|range| range.end).max().unwrap_or(0);
    // SAFETY: the C caller vouches for the runs, and a collective touches nothing between its parts.
    let bytes = unsafe { RawSpanMut::new(lowest, len) };
    (bytes, Parts::Varying(ranges))
}
