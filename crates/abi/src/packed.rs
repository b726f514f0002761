//! A program's buffer as the engine's collectives take it: one run of packed bytes, which the engine packs and unpacks a
//! fragment at a time. Only data that the call would overwrite goes through a copy.

use std::ops::Range;

use rmpi_engine::{Element, Layout, Parts, RawSpanMut, RecvBuffer};

use crate::buffer::{Buffer, too_large};
use crate::failure::Outcome;
use crate::overlap::{Footprint, addresses, overlap};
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
    pub data: RecvBuffer,
    /// What ranks may compare about it.
    pub element: Element,
    backing: Option<Box<Backing>>,
}

/// What the data of a [`Packed`] points to, besides the program's memory.
enum Backing {
    /// It has gaps. Several runs also need a layout of them all.
    Runs(Vec<Buffer>, Layout),
    Copy {
        _memory: Scratch,
        original: Packed,
    },
}

impl Packed {
    /// For the ranks at which an argument does not count.
    pub const NONE: Self = Self::view(RecvBuffer::EMPTY, Element::OPAQUE);

    /// Whoever keeps this also keeps what `data` points to.
    #[inline(always)]
    pub const fn view(data: RecvBuffer, element: Element) -> Self {
        Self {
            data,
            element,
            backing: None,
        }
    }

    pub fn new(buffer: Buffer, element: Element) -> Self {
        Self {
            data: buffer.data,
            element: unless_empty(element, buffer.data),
            backing: buffer
                .datatype
                .is_some()
                .then(|| Backing::Runs(vec![buffer], Layout::default()).into()),
        }
    }

    /// A run for each rank, and where each lies in [`Self::data`].
    pub fn of_runs(runs: Vec<Buffer>, element: Element) -> Outcome<(Self, Parts)> {
        if runs.iter().all(|run| run.datatype.is_none()) {
            let (bytes, parts) = covering_span(&runs);
            return Ok((
                Self::view(bytes.into(), unless_empty(element, bytes.into())),
                parts,
            ));
        }
        let parts = Parts::packed(runs.iter().map(|run| run.data.len()));
        let layouts: Option<Vec<_>> = runs.iter().map(Buffer::absolute_layout).collect();
        let layout = layouts.and_then(Layout::list).ok_or_else(too_large)?;
        let backing = Box::new(Backing::Runs(runs, layout));
        let Backing::Runs(_, layout) = &*backing else {
            unreachable!("it has just been made")
        };
        // SAFETY: the C caller vouches for the runs, and the layout stays in its box beside the result.
        let data =
            unsafe { RecvBuffer::new(std::ptr::null_mut(), 1, layout) }.ok_or_else(too_large)?;
        let packed = Self {
            data,
            element,
            backing: Some(backing),
        };
        Ok((packed, parts))
    }

    /// A copy that stands for it, and that [`Self::unpack`] hands back.
    #[cold]
    #[inline(never)]
    pub fn copied(self, access: Access) -> Outcome<Self> {
        let memory = match access {
            Access::Read => Scratch::copy_of(self.data)?,
            Access::Overwrite => Scratch::new(self.data.len())?,
        };
        Ok(Self::in_scratch(memory, self.element, self))
    }

    /// A copy of its `parts`, to send from. It leaves out the gaps between them, which may be far larger.
    #[inline(never)]
    pub fn copy_of_parts(&self, parts: &Parts, ranks: usize) -> Outcome<(Self, Parts)> {
        let places = match parts {
            &Parts::Even(len) => Parts::Even(len),
            Parts::Varying(ranges) => Parts::packed(ranges.iter().map(Range::len)),
        };
        let memory = Scratch::new(places.of(ranks - 1).end)?;
        for rank in 0..ranks {
            self.data
                .readable()
                .pack(parts.of(rank).start, memory.bytes.part(places.of(rank)));
        }
        Ok((Self::in_scratch(memory, self.element, Self::NONE), places))
    }

    fn in_scratch(memory: Scratch, element: Element, original: Self) -> Self {
        Self {
            data: memory.bytes.into(),
            element,
            backing: Some(Box::new(Backing::Copy {
                _memory: memory,
                original,
            })),
        }
    }

    /// Whether the engine might find the two in the same memory. A run with gaps counts as filling its bounds.
    #[inline(always)]
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self.data.contiguous(), other.data.contiguous()) {
            (Some(own), Some(other)) => overlap(addresses(own), addresses(other)),
            _ => self.overlaps_with_gaps(other),
        }
    }

    #[cold]
    #[inline(never)]
    fn overlaps_with_gaps(&self, other: &Self) -> bool {
        let footprint = Footprint::of(self.bounds().into_iter());
        other.bounds().into_iter().any(|it| footprint.overlaps(it))
    }

    fn bounds(&self) -> Vec<Range<usize>> {
        match self.backing.as_deref() {
            Some(Backing::Runs(runs, _)) => runs.iter().map(Buffer::bounds).collect(),
            _ => self.data.contiguous().map(addresses).into_iter().collect(),
        }
    }

    /// Itself, or a copy if it overlaps `other`.
    #[inline(always)]
    pub fn apart_from(self, other: &Self, access: Access) -> Outcome<Self> {
        if self.overlaps(other) {
            return self.copied(access);
        }
        Ok(self)
    }

    /// As [`Self::apart_from`], but it may lie exactly at `in_place`, where `MPI_IN_PLACE` would put it.
    #[inline(always)]
    pub fn same_or_apart(
        self,
        in_place: RecvBuffer,
        other: &Self,
        access: Access,
    ) -> Outcome<Self> {
        if !self.overlaps(other) || in_place.is(self.data.readable()) {
            return Ok(self);
        }
        self.copied(access)
    }

    /// Whether it must be kept until its operation has ended.
    pub fn is_backed(&self) -> bool {
        self.backing.is_some()
    }

    /// Gives the program what the engine has written to a copy.
    #[inline(always)]
    pub fn unpack(&self) {
        if let Some(backing) = &self.backing {
            backing.unpack(self.data);
        }
    }
}

impl Backing {
    #[cold]
    fn unpack(&self, data: RecvBuffer) {
        if let Self::Copy { original, .. } = self {
            original.data.copy_from(data.readable());
        }
    }
}

/// An empty buffer matches any type.
fn unless_empty(element: Element, data: RecvBuffer) -> Element {
    if data.is_empty() {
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
