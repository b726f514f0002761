//! The three arguments that describe a program's buffer, and their checks.

use std::ops::Range;
use std::rc::Rc;

use rmpi_engine::{Destination, Element, Layout, RawSpanMut, RecvBuffer};

use crate::datatype::{Stripes, Type};
use crate::failure::{Class, Failure, Outcome};
use crate::overlap::{addresses, overlap};

/// Where a buffer starts. Only a C caller makes one, and vouches for the memory that the other
/// arguments describe until its operation has ended.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(*mut u8);

/// A buffer as a C function is given it, unchecked.
#[derive(Clone, Copy)]
pub struct Elements {
    pub address: Address,
    pub count: i64,
    pub datatype: usize,
}

impl<Count: Into<i64>> From<(Address, Count, usize)> for Elements {
    #[inline(always)]
    fn from((address, count, datatype): (Address, Count, usize)) -> Self {
        Self {
            address,
            count: count.into(),
            datatype,
        }
    }
}

impl Elements {
    /// As many of the same type, elsewhere.
    #[inline(always)]
    pub fn at(self, address: Address) -> Self {
        Self { address, ..self }
    }
}

/// The checked buffer of a send or a receive. The engine packs and unpacks it where it lies.
pub struct Buffer {
    pub data: RecvBuffer,
    /// The type whose layout `data` points to, if it has gaps. It must outlive the operation.
    pub datatype: Option<Rc<Type>>,
    /// What the offsets of that type count from.
    base: Address,
}

impl Buffer {
    pub fn new(address: Address, count: usize, datatype: Rc<Type>) -> Outcome<Self> {
        address.checked_size(&datatype, count)?;
        // SAFETY: the C caller vouches for the memory. The type is kept beside the result, unless
        // that is one block and needs no layout.
        let data = unsafe { RecvBuffer::new(address.0, count, &datatype.layout) };
        let data = data.ok_or_else(too_large)?;
        let datatype = data.contiguous().is_none().then_some(datatype);
        Ok(Self {
            data,
            datatype,
            base: address,
        })
    }

    #[inline(always)]
    pub fn of_bytes(bytes: RawSpanMut) -> Self {
        Self {
            data: bytes.into(),
            datatype: None,
            base: Address::NULL,
        }
    }

    /// From the address of its lowest byte to the end of its highest.
    pub fn bounds(&self) -> Range<usize> {
        let Some(datatype) = &self.datatype else {
            return self.data.contiguous().map_or(0..0, addresses);
        };
        let Range { start, end } = datatype.true_bounds(self.count_of(datatype));
        let address = |offset| self.base.offset(offset).0.addr();
        address(start)..address(end)
    }

    /// Its address, and where all its bytes lie from there.
    pub fn absolute_layout(&self) -> Option<(isize, Layout)> {
        let (start, layout) = match &self.datatype {
            Some(it) => (
                self.base.0,
                Layout::stride(self.count_of(it), it.extent(), &it.layout)?,
            ),
            None => (
                self.data.contiguous()?.as_ptr(),
                Layout::block(self.data.len())?,
            ),
        };
        Some((start.expose_provenance() as isize, layout))
    }

    fn count_of(&self, datatype: &Type) -> usize {
        self.data.len().checked_div(datatype.size()).unwrap_or(0)
    }

    /// Whether the two may have a byte in common. Irregular types count as filling their bounds.
    #[inline(always)]
    pub fn may_overlap(&self, other: &Self) -> bool {
        if let (Some(own), Some(other)) = (self.data.contiguous(), other.data.contiguous()) {
            return overlap(addresses(own), addresses(other));
        }
        self.may_overlap_with_gaps(other)
    }

    #[cold]
    #[inline(never)]
    fn may_overlap_with_gaps(&self, other: &Self) -> bool {
        let avoids_other = |own: Stripes| other.stripes().any(|it| own.avoids(it));
        overlap(self.bounds(), other.bounds()) && !self.stripes().any(avoids_other)
    }

    /// Sets of addresses that each cover all of it.
    fn stripes(&self) -> impl Iterator<Item = Stripes> {
        let base = self.base.0.addr() as isize;
        let with_gaps = self
            .datatype
            .iter()
            .flat_map(|it| it.stripes_of(self.count_of(it)));
        let bounds = self.bounds();
        let whole = Stripes::single(bounds.start as isize, bounds.len());
        with_gaps.map(move |it| it.moved(base)).chain([whole])
    }

    /// C messages are matched by length alone.
    #[inline(always)]
    pub fn destination(&self) -> Destination {
        Destination::new(self.data, Element::OPAQUE, 1)
    }
}

/// What the fast path needs of a predefined type that has no gaps.
#[derive(Clone, Copy)]
pub struct DenseType {
    /// Zero for a type that has gaps, and for a handle that is not in use. It is narrow, so that the
    /// compiler knows that an int's worth of elements cannot overflow.
    size: u32,
    pub element: Element,
}

impl DenseType {
    pub fn of(datatype: Option<&Type>) -> Self {
        let dense = datatype.filter(|datatype| datatype.is_dense());
        Self {
            size: dense.map_or(0, |dense| dense.size() as u32),
            element: dense
                .and_then(|dense| dense.element)
                .unwrap_or(Element::OPAQUE),
        }
    }

    #[inline(always)]
    pub fn size(self) -> Option<usize> {
        (self.size > 0).then_some(self.size as usize)
    }

    /// `count` elements at `address`, if there are some and they need no further check.
    #[inline(always)]
    pub fn span(self, address: Address, count: usize) -> Option<RawSpanMut> {
        let is_plain = self.size > 0 && count > 0 && address.0.addr() > Address::IN_PLACE;
        let len = count.checked_mul(self.size as usize)?;
        (is_plain && isize::try_from(len).is_ok()).then(|| address.span(0, len))
    }
}

impl Address {
    /// `MPI_IN_PLACE`. The only lower address is `MPI_BOTTOM`.
    const IN_PLACE: usize = 1;
    pub const NULL: Self = Self(std::ptr::null_mut());

    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        self.0.addr() == Self::IN_PLACE
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }

    #[inline(always)]
    pub fn offset(self, bytes: isize) -> Self {
        Self(self.0.wrapping_offset(bytes))
    }

    #[inline(always)]
    pub fn span(self, offset: isize, len: usize) -> RawSpanMut {
        // SAFETY: the C caller vouches for the memory.
        unsafe { RawSpanMut::new(self.0.wrapping_offset(offset), len) }
    }

    /// Checks that `count` elements can lie here, and gives their packed size.
    pub fn checked_size(self, datatype: &Type, count: usize) -> Outcome<usize> {
        let size = datatype.size().checked_mul(count).ok_or_else(too_large)?;
        // With any other type a null address is `MPI_BOTTOM`, and the type's offsets are addresses.
        let is_null = self.0.is_null() && datatype.is_dense();
        if size > 0 && (is_null || self.is_in_place()) {
            return Err(Class::Buffer
                .because("the buffer is null, or MPI_IN_PLACE where that is not allowed"));
        }
        Ok(size)
    }
}

#[cold]
pub fn too_large() -> Failure {
    Class::Count.because("the buffer is larger than memory")
}
