//! A program's buffer as one span, which is what the engine's collectives take. Data without gaps
//! is used where it lies. Anything else goes through a copy.

use std::ops::Range;
use std::rc::Rc;

use rmpi_engine::{Element, Parts, RawSpanMut, RecvBuffer};

use crate::buffer::Address;
use crate::datatype::Type;
use crate::failure::Outcome;
use crate::scratch::Scratch;

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It reads the buffer, and may then write it.
    Read,
    /// It writes every byte before it reads it, so a copy need not be packed first.
    Overwrite,
}

/// Consecutive elements of a buffer.
#[derive(Clone, Copy)]
pub struct Run {
    pub first: isize,
    pub count: usize,
}

pub struct Packed {
    pub bytes: RawSpanMut,
    /// What ranks may compare about it.
    pub element: Element,
    copy: Option<Box<PackedCopy>>,
}

struct PackedCopy {
    _memory: Scratch,
    /// The runs point to its layout.
    _datatype: Rc<Type>,
    /// The program's memory, in the order of the copy.
    runs: Vec<RecvBuffer>,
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

    /// `count` elements at `address`.
    pub fn new(
        address: Address,
        count: usize,
        datatype: Rc<Type>,
        access: Access,
    ) -> Outcome<Self> {
        let size = address.checked_size(&datatype, count)?;
        // SAFETY: the result is used only here, or goes into the copy together with the type.
        let run = unsafe { address.laid_out(&datatype, 0, count) }?;
        match run.contiguous() {
            Some(bytes) => Ok(Self::uncopied(bytes, element(&datatype, size))),
            None => Self::copied(datatype, vec![run], size, access),
        }
    }

    /// A run for each rank, and where each lies in [`Self::bytes`].
    pub fn of_runs(
        address: Address,
        runs: &[Run],
        datatype: Rc<Type>,
        access: Access,
    ) -> Outcome<(Self, Parts)> {
        let size = address.checked_size(&datatype, runs.iter().map(|run| run.count).sum())?;
        if datatype.is_dense() {
            let (bytes, parts) = covering_span(address, runs, datatype.size());
            return Ok((Self::uncopied(bytes, element(&datatype, size)), parts));
        }
        // SAFETY: the results go into the copy together with the type.
        let lay_out = |run: &Run| unsafe { address.laid_out(&datatype, run.first, run.count) };
        let runs = runs.iter().map(lay_out).collect::<Outcome<Vec<_>>>()?;
        let parts = Parts::packed(runs.iter().map(|run| run.len()));
        Ok((Self::copied(datatype, runs, size, access)?, parts))
    }

    fn copied(
        datatype: Rc<Type>,
        runs: Vec<RecvBuffer>,
        size: usize,
        access: Access,
    ) -> Outcome<Self> {
        let memory = Scratch::new(size)?;
        let packed = Self {
            bytes: memory.bytes,
            element: element(&datatype, size),
            copy: Some(Box::new(PackedCopy {
                _memory: memory,
                _datatype: datatype,
                runs,
            })),
        };
        if access == Access::Read {
            packed.pack(0..size);
        }
        Ok(packed)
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
        for &run in &self.runs {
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
fn element(datatype: &Type, size: usize) -> Element {
    datatype
        .element
        .filter(|_| size > 0)
        .unwrap_or(Element::OPAQUE)
}

/// The least span that covers `runs` of a type without gaps, and where each lies in it.
fn covering_span(address: Address, runs: &[Run], element_bytes: usize) -> (RawSpanMut, Parts) {
    let occupied = runs.iter().filter(|run| run.count > 0);
    let lowest = occupied.map(|run| run.first).min().unwrap_or(0);
    let range = |run: &Run| {
        if run.count == 0 {
            return 0..0;
        }
        let start = run.first.abs_diff(lowest) * element_bytes;
        start..start + run.count * element_bytes
    };
    let ranges: Vec<_> = runs.iter().map(range).collect();
    let len = ranges.iter().map(|range| range.end).max().unwrap_or(0);
    let bytes = address.span(lowest * element_bytes as isize, len);
    (bytes, Parts::Varying(ranges))
}
