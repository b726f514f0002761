//! A program's buffers as the engine wants them: one run of bytes. Dense data is lent where it lies. Anything else is
//! packed into a copy, and unpacked again if it was written.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Element, Parts, RawSpan, RawSpanMut};

use crate::datatype::{DATATYPE_NULL, Type};
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::state::Mpi;

/// Where a buffer starts. Only a C caller makes one, and vouches for the memory that the other arguments describe
/// until its operation has ended.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(*mut u8);

impl Address {
    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        self.0.addr() == 1
    }

    /// The address at which elements of `kind` must start for their data to lie in `memory`, from `first` on.
    ///
    /// # Safety
    /// The data of as many elements as are used with it must fit in `memory`, which must outlive that use.
    pub unsafe fn within(memory: *mut u8, first: isize) -> Self {
        Self(memory.wrapping_offset(-first))
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }

    #[inline(always)]
    fn span(self, offset: isize, bytes: usize) -> RawSpanMut {
        // Offsets from MPI_BOTTOM are addresses.
        let start = if self.0.is_null() {
            std::ptr::with_exposed_provenance_mut(offset as usize)
        } else {
            self.0.wrapping_offset(offset)
        };
        // SAFETY: see the type's comment.
        unsafe { RawSpanMut::new(start, bytes) }
    }

    /// Copies between `count` elements here, from the `first`, and the start of `packed`, as far as that goes.
    pub fn transfer(
        self,
        kind: &Type,
        (first, count): (isize, usize),
        packed: rmpi_engine::SpanMut,
        direction: Direction,
    ) {
        let mut position = 0;
        for start in (first..)
            .take(count)
            .map(|index| index.wrapping_mul(kind.extent))
        {
            for &(offset, length) in &kind.stretches {
                let length = length.min(packed.len() - position);
                let (spread, together) = (
                    self.span(start.wrapping_add(offset), length),
                    packed.part(position..position + length),
                );
                match direction {
                    Direction::Pack => together.copy_from(spread.span()),
                    Direction::Unpack => spread.copy_from(together.span()),
                }
                position += length;
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Direction {
    Pack,
    Unpack,
}

pub struct Buffer {
    pub bytes: RawSpanMut,
    /// What ranks may compare about it.
    pub element: Element,
    copy: Option<Box<Copy>>,
}

struct Copy {
    _memory: Vec<u128>,
    address: Address,
    kind: Rc<Type>,
    /// The first element of each run, and the run's length.
    runs: Vec<(isize, usize)>,
}

impl Buffer {
    /// For the ranks at which an argument does not count.
    pub const NONE: Self = Self {
        bytes: RawSpanMut::EMPTY,
        element: Element::OPAQUE,
        copy: None,
    };

    /// `count` elements at `address`.
    #[inline(always)]
    pub fn new(mpi: Mpi, address: Address, count: c_int, datatype: usize) -> Outcome<Self> {
        Self::counted(mpi, address, failure::count(count)?, datatype)
    }

    #[inline(always)]
    pub fn counted(mpi: Mpi, address: Address, count: usize, datatype: usize) -> Outcome<Self> {
        match mpi.dense_types.get(datatype.wrapping_sub(DATATYPE_NULL)) {
            // A count is at most an int for each rank, so this cannot overflow.
            Some(&(size @ 1.., element)) if count > 0 && address.0.addr() > 1 => Ok(Self {
                bytes: address.span(0, size * count),
                element,
                copy: None,
            }),
            _ => Self::of_any_type(mpi, address, count, datatype),
        }
    }

    #[cold]
    #[inline(never)]
    fn of_any_type(mpi: Mpi, address: Address, count: usize, datatype: usize) -> Outcome<Self> {
        let kind = mpi.committed(datatype)?;
        let bytes = checked_bytes(&kind, address, count)?;
        // No elements have no type.
        let element = kind
            .element
            .filter(|_| bytes > 0)
            .unwrap_or(Element::OPAQUE);
        if kind.is_dense {
            Ok(Self {
                bytes: address.span(0, bytes),
                element,
                copy: None,
            })
        } else {
            Self::packed(kind, address, vec![(0, count)], bytes, element)
        }
    }

    /// The same number of elements for each of `ranks`.
    #[inline(always)]
    pub fn even(
        mpi: Mpi,
        address: Address,
        count: c_int,
        datatype: usize,
        ranks: usize,
    ) -> Outcome<(Self, Parts)> {
        let buffer = Self::counted(mpi, address, failure::count(count)? * ranks, datatype)?;
        let parts = Parts::Even(buffer.bytes.len() / ranks);
        Ok((buffer, parts))
    }

    /// A count and an offset for each of `ranks`.
    pub fn varying(
        mpi: Mpi,
        address: Address,
        counts: Pointer<c_int>,
        offsets: Pointer<c_int>,
        datatype: usize,
        ranks: usize,
    ) -> Outcome<(Self, Parts)> {
        let run = |rank: usize| {
            Ok((
                offsets.at(rank).get()? as isize,
                failure::count(counts.at(rank).get()?)?,
            ))
        };
        let (kind, runs) = (
            mpi.committed(datatype)?,
            (0..ranks).map(run).collect::<Outcome<Vec<_>>>()?,
        );
        let bytes = checked_bytes(&kind, address, runs.iter().map(|(_, count)| count).sum())?;
        let element = kind
            .element
            .filter(|_| bytes > 0)
            .unwrap_or(Element::OPAQUE);
        if !kind.is_dense {
            let parts = Parts::packed(runs.iter().map(|(_, count)| count * kind.size));
            return Ok((Self::packed(kind, address, runs, bytes, element)?, parts));
        }
        let lowest = runs
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(first, _)| *first)
            .min()
            .unwrap_or(0);
        let range = |&(first, count): &(isize, usize)| {
            if count == 0 {
                0..0
            } else {
                first.abs_diff(lowest) * kind.size..(first.abs_diff(lowest) + count) * kind.size
            }
        };
        let ranges: Vec<_> = runs.iter().map(range).collect();
        let bytes = address.span(
            lowest * kind.size as isize,
            ranges.iter().map(|range| range.end).max().unwrap_or(0),
        );
        Ok((
            Self {
                bytes,
                element,
                copy: None,
            },
            Parts::Varying(ranges),
        ))
    }

    /// Even what is only to be written is packed first, so that unpacking all of it changes only what was.
    #[cold]
    fn packed(
        kind: Rc<Type>,
        address: Address,
        runs: Vec<(isize, usize)>,
        bytes: usize,
        element: Element,
    ) -> Outcome<Self> {
        let (memory, bytes) = allocate(bytes)?;
        let buffer = Self {
            bytes,
            element,
            copy: Some(Box::new(Copy {
                _memory: memory,
                address,
                kind,
                runs,
            })),
        };
        buffer.transfer(bytes.len(), Direction::Pack);
        Ok(buffer)
    }

    /// A copy of the bytes, for a call that is about to overwrite them.
    pub fn snapshot(&self) -> Outcome<(Vec<u128>, RawSpan)> {
        let (memory, bytes) = allocate(self.bytes.len())?;
        bytes.copy_from(self.bytes.span());
        Ok((memory, bytes.span()))
    }

    /// Gives the program the first `bytes` that the engine has written.
    #[inline(always)]
    pub fn unpack(&self, bytes: usize) {
        if self.copy.is_some() {
            self.transfer(bytes, Direction::Unpack);
        }
    }

    #[inline(always)]
    pub fn unpack_all(&self) {
        self.unpack(usize::MAX);
    }

    #[cold]
    fn transfer(&self, bytes: usize, direction: Direction) {
        let (Some(copy), mut rest) = (&self.copy, self.bytes.part(0..bytes.min(self.bytes.len())))
        else {
            return;
        };
        for &run in &copy.runs {
            copy.address.transfer(&copy.kind, run, rest, direction);
            rest = rest.part(rest.len().min(run.1 * copy.kind.size)..rest.len());
        }
    }

    /// Whether it must be kept until its operation has ended.
    #[inline(always)]
    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }
}

#[inline(always)]
fn checked_bytes(kind: &Type, address: Address, count: usize) -> Outcome<usize> {
    match kind.size.checked_mul(count) {
        Some(1..) if address.is_in_place() || address.0.is_null() && kind.is_dense => {
            Err(Class::Buffer
                .because("the buffer is null, or MPI_IN_PLACE where that is not allowed"))
        }
        bytes => bytes.ok_or_else(|| Class::Count.because("the buffer is larger than memory")),
    }
}

/// Zeroed memory, aligned for any type, and a span that is valid while the vector lives.
pub fn allocate(bytes: usize) -> Outcome<(Vec<u128>, RawSpanMut)> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(bytes.div_ceil(16)).map_err(|_| {
        Class::NoMem.because(format_args!(
            "there is no memory for a copy of {bytes} bytes"
        ))
    })?;
    memory.resize(bytes.div_ceil(16), 0);
    // SAFETY: every caller keeps the vector, untouched, for as long as the span is in use.
    let span = unsafe { RawSpanMut::new(memory.as_mut_ptr().cast(), bytes) };
    Ok((memory, span))
}
