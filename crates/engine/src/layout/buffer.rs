//! The memory of a send or a receive: a span, or an array of some layout.

use std::ops::Range;
use std::ptr::{self, NonNull};

use rmpi_transport::{RawSpan, RawSpanMut, Span, SpanMut};

use super::copy::{self, Direction, Fragment, Pack, Unpack};
use super::tree::Layout;

/// The bytes that a send reads. As with a [`RawSpan`], whoever made it has promised how long they stay.
#[derive(Clone, Copy, Debug)]
pub struct SendBuffer(Elements);

/// The bytes that a receive writes. As with a [`RawSpanMut`], whoever made it has promised how long they stay.
#[derive(Clone, Copy, Debug)]
pub struct RecvBuffer(Elements);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Elements {
    /// The first byte if there is no layout, and otherwise the address of the first element.
    start: *mut u8,
    /// The number of packed bytes.
    len: usize,
    /// `None` if the bytes are one block.
    layout: Option<NonNull<Layout>>,
    /// With a layout, the packed bytes of the elements that come before these.
    skip: usize,
}

/// What a copy between two layouts packs at a time. It stays in the level-1 cache.
const STAGE_BYTES: usize = 8 << 10;

impl Elements {
    #[inline]
    fn new(base: *mut u8, count: usize, layout: &Layout) -> Option<Self> {
        let len = layout.size().checked_mul(count)?;
        isize::try_from(len).ok()?;
        if !layout.is_contiguous(count) {
            return Some(Self {
                start: base,
                len,
                layout: Some(layout.into()),
                skip: 0,
            });
        }
        let address = base
            .expose_provenance()
            .wrapping_add_signed(layout.bounds().start);
        Some(Self {
            start: ptr::with_exposed_provenance_mut(address),
            len,
            layout: None,
            skip: 0,
        })
    }

    /// Like slicing, it panics out of bounds.
    #[inline(always)]
    fn part(mut self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "a part lies within its buffer"
        );
        match self.layout {
            None => self.start = self.start.wrapping_add(range.start),
            Some(_) => self.skip += range.start,
        }
        self.len = range.end - range.start;
        self
    }

    /// Copies `fragment` of elements that have `layout`. It panics out of bounds.
    ///
    /// # Safety
    /// The layout must be alive. The elements and the packed memory must allow the access that `D` makes.
    #[inline(never)]
    unsafe fn copy<D: Direction>(self, layout: NonNull<Layout>, mut fragment: Fragment) {
        assert!(
            fragment.skip <= self.len && fragment.len <= self.len - fragment.skip,
            "a fragment lies within its buffer"
        );
        fragment.skip += self.skip;
        if fragment.len > 0 {
            // SAFETY: the caller's, and the fragment lies within the elements.
            unsafe {
                copy::elements::<D>(layout.as_ref(), self.start.expose_provenance(), fragment)
            }
        }
    }
}

impl From<RawSpan> for SendBuffer {
    #[inline(always)]
    fn from(span: RawSpan) -> Self {
        Self(Elements {
            start: span.as_ptr().cast_mut(),
            len: span.len(),
            layout: None,
            skip: 0,
        })
    }
}

impl From<RawSpanMut> for SendBuffer {
    #[inline(always)]
    fn from(span: RawSpanMut) -> Self {
        span.span().into()
    }
}

impl From<RecvBuffer> for SendBuffer {
    #[inline(always)]
    fn from(buffer: RecvBuffer) -> Self {
        buffer.readable()
    }
}

impl SendBuffer {
    /// Some of the packed bytes. It panics out of bounds.
    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    /// `count` elements of `layout`, the first at `base`, or `None` if their size does not fit in an `isize`. With a null
    /// `base` the layout's offsets are addresses.
    ///
    /// # Safety
    /// Every block of the elements must meet the terms of [`Span::new`]. For as long, `layout` must stay where it is.
    #[inline]
    pub unsafe fn new(base: *const u8, count: usize, layout: &Layout) -> Option<Self> {
        Elements::new(base.cast_mut(), count, layout).map(Self)
    }

    /// The number of packed bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// The bytes, if they are one block.
    #[inline(always)]
    pub fn contiguous(self) -> Option<RawSpan> {
        match self.0.layout {
            // SAFETY: without a layout these are the bytes that the buffer's maker vouched for.
            None => Some(unsafe { RawSpan::new(self.0.start, self.0.len) }),
            Some(_) => None,
        }
    }

    /// Fills `slot` with the packed bytes from `offset` on. It panics out of bounds.
    #[inline(always)]
    pub fn pack(self, offset: usize, slot: SpanMut) {
        if let Some(span) = self.contiguous() {
            slot.copy_from(span.part(offset..offset.wrapping_add(slot.len())));
        } else if let Some(layout) = self.0.layout {
            let fragment = Fragment {
                skip: offset,
                packed: slot.as_ptr(),
                len: slot.len(),
            };
            // SAFETY: the buffer's maker vouched for the layout and that the elements are readable. The slot is writable.
            unsafe { self.0.copy::<Pack>(layout, fragment) }
        }
    }
}

impl From<RawSpanMut> for RecvBuffer {
    #[inline(always)]
    fn from(span: RawSpanMut) -> Self {
        Self(SendBuffer::from(span.span()).0)
    }
}

impl RecvBuffer {
    /// No bytes.
    pub const EMPTY: Self = Self(Elements {
        start: ptr::dangling_mut(),
        len: 0,
        layout: None,
        skip: 0,
    });

    /// Some of the packed bytes. It panics out of bounds.
    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    /// Whether `other` is the very same.
    #[inline]
    pub fn is(self, other: SendBuffer) -> bool {
        self.0 == other.0
    }

    /// Stores `source` as its first packed bytes. The two lie apart, unless they are the same.
    #[inline(always)]
    pub fn copy_from(self, source: SendBuffer) {
        match source.contiguous() {
            Some(bytes) => self.unpack(0, bytes),
            None => self.part(0..source.len()).copy_from_layout(source),
        }
    }

    #[inline(never)]
    fn copy_from_layout(self, source: SendBuffer) {
        if let Some(target) = self.contiguous() {
            return source.pack(0, target);
        }
        let mut stage = [0u8; STAGE_BYTES];
        // SAFETY: the span is gone before the array is.
        let stage = unsafe { SpanMut::of(&mut stage) };
        for offset in (0..self.len())
            .step_by(STAGE_BYTES)
            .filter(|_| !self.is(source))
        {
            let stage = stage.part(0..STAGE_BYTES.min(self.len() - offset));
            source.pack(offset, stage);
            self.unpack(offset, stage.span());
        }
    }

    /// `count` elements of `layout`, the first at `base`, or `None` if their size does not fit in an `isize`. With a null
    /// `base` the layout's offsets are addresses.
    ///
    /// # Safety
    /// Every block of the elements must meet the terms of [`SpanMut::new`]. For as long, `layout` must stay where it is.
    #[inline]
    pub unsafe fn new(base: *mut u8, count: usize, layout: &Layout) -> Option<Self> {
        Elements::new(base, count, layout).map(Self)
    }

    /// The same bytes, for reading.
    #[inline(always)]
    pub fn readable(self) -> SendBuffer {
        SendBuffer(self.0)
    }

    /// The number of packed bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// The bytes, if they are one block.
    #[inline(always)]
    pub fn contiguous(self) -> Option<RawSpanMut> {
        match self.0.layout {
            // SAFETY: without a layout these are the bytes that the buffer's maker vouched for.
            None => Some(unsafe { RawSpanMut::new(self.0.start, self.0.len) }),
            Some(_) => None,
        }
    }

    /// Stores `fragment` as the packed bytes from `offset` on. It panics out of bounds.
    #[inline(always)]
    pub fn unpack(self, offset: usize, fragment: Span) {
        if let Some(span) = self.contiguous() {
            span.part(offset..span.len()).copy_from(fragment);
        } else if let Some(layout) = self.0.layout {
            let fragment = Fragment {
                skip: offset,
                packed: fragment.as_ptr().cast_mut(),
                len: fragment.len(),
            };
            // SAFETY: the buffer's maker vouched for the layout and that the elements are writable. The fragment is only read.
            unsafe { self.0.copy::<Unpack>(layout, fragment) }
        }
    }
}
