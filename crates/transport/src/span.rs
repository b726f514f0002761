//! Bounds-checked views of memory that the program, a peer or a device shares with rmpi.
//!
//! A slice will not do: the buffers of an in-place reduction overlap, and a C program may send a struct's padding.
//!
//! A borrowed span, such as the payload of a frame, has a lifetime and cannot be kept. A non-blocking operation outlives
//! the call that starts it, so it holds a [`RawSpan`], which only `unsafe` code can make.

use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use bytemuck::Pod;

use crate::copy;
use crate::tuning::STRING_COPY_BYTES;

/// Bytes that may be read for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that may be read and written for `'a`. Spans may overlap.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut<'a>(Span<'a>);

/// A span whose lifetime is not checked. Whoever made it has promised how long the memory stays.
pub type RawSpan = Span<'static>;
/// The writable kind of [`RawSpan`].
pub type RawSpanMut = SpanMut<'static>;

// SAFETY: a span is either a shared slice, or was made by unsafe code that has ruled out data races.
unsafe impl Send for Span<'_> {}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes readable and unchanged for `'a`.
        unsafe { Self::of(bytes) }
    }
}

impl<'a> Span<'a> {
    /// No bytes.
    // SAFETY: there is nothing to read.
    pub const EMPTY: Self = unsafe { Self::new(ptr::dangling(), 0) };

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// They must stay readable, and be changed only through spans and without a data race, until every operation that
    /// was given the span or a part of it has finished, or the transports are shut down. The span must not be used after that.
    #[inline(always)]
    pub const unsafe fn new(start: *const u8, len: usize) -> Self {
        Self {
            start,
            len,
            borrow: PhantomData,
        }
    }

    /// The bytes of a slice, for a lifetime of the caller's choice.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn of<T: Pod>(items: &[T]) -> Self {
        // SAFETY: the caller's.
        unsafe { Self::new(items.as_ptr().cast(), size_of_val(items)) }
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte's address.
    #[inline(always)]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// A part. Like slicing, it panics out of bounds.
    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "a part lies within its span"
        );
        Self {
            start: self.start.wrapping_add(range.start),
            len: range.end - range.start,
            ..self
        }
    }

    /// Up to `len` bytes from the start.
    #[inline(always)]
    pub fn first(self, len: usize) -> Self {
        Self {
            start: self.start,
            len: len.min(self.len),
            ..self
        }
    }

    /// The value at a byte offset, however aligned.
    #[inline(always)]
    pub fn read<T: Pod>(self, offset: usize) -> T {
        let place = self.part(offset..offset + size_of::<T>());
        // SAFETY: the bytes are readable, and any bytes are a valid `T`.
        unsafe { place.start.cast::<T>().read_unaligned() }
    }

    /// The bytes as a slice.
    ///
    /// # Safety
    /// Nothing may write to them while the slice is in use.
    #[inline(always)]
    pub(crate) unsafe fn as_slice(self) -> &'a [u8] {
        if self.len == 0 {
            // An empty span may be null.
            return &[];
        }
        // SAFETY: the bytes are readable, and the caller vouches that they stay as they are.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Copies the bytes to the end of `target`.
    #[inline]
    pub fn append_to(self, target: &mut Vec<u8>) {
        // SAFETY: the slice lives only during the copy, which writes to other memory.
        target.extend_from_slice(unsafe { self.as_slice() });
    }

    /// Copies the bytes to the start of `target`.
    #[inline(always)]
    pub fn copy_into(self, target: &mut [u8]) {
        // SAFETY: the span is gone before the borrow of `target` ends.
        unsafe { SpanMut::of(target) }.copy_from(self);
    }
}

impl<'a> SpanMut<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self(Span::EMPTY);

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// As for [`Span::new`]. They must also be writable, and be read only through spans.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { Span::new(start, len) })
    }

    /// The bytes of a slice, for a lifetime of the caller's choice.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn of<T: Pod>(items: &mut [T]) -> Self {
        let len = size_of_val(items);
        // SAFETY: the caller's.
        unsafe { Self::new(items.as_mut_ptr().cast(), len) }
    }

    /// The same bytes, for reading.
    #[inline(always)]
    pub fn span(self) -> Span<'a> {
        self.0
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// The first byte's address.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// A part. Like slicing, it panics out of bounds.
    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    /// Stores a value at a byte offset, however aligned.
    #[inline(always)]
    pub fn write<T: Pod>(self, offset: usize, value: T) {
        let place = self.part(offset..offset + size_of::<T>());
        // SAFETY: the bytes are writable.
        unsafe { place.as_ptr().cast::<T>().write_unaligned(value) }
    }

    /// Copies `source` to the start of this span.
    #[inline(always)]
    pub fn copy_from(self, source: Span) {
        let target = self.part(0..source.len);
        match source.len {
            // The root of an in-place scatter may have passed read-only memory.
            _ if source.start == target.0.start => {}
            // One or two numbers are the commonest payload, and not worth a call.
            8..=16 => target.copy_ends::<u64>(source),
            4..8 => target.copy_ends::<u32>(source),
            0 => {}
            // SAFETY: both have this length.
            len if len > STRING_COPY_BYTES => unsafe {
                copy::long(source.start, target.as_ptr(), len)
            },
            // SAFETY: both have this length, and `copy` allows an overlap.
            len => unsafe { ptr::copy(source.start, target.as_ptr(), len) },
        }
    }

    /// [`Self::copy_from`] with non-temporal stores, which go past the caches and so need not read the target first.
    pub fn copy_non_temporal(self, source: Span) {
        let target = self.part(0..source.len);
        if source.start != target.0.start {
            // SAFETY: both have this length.
            unsafe { copy::non_temporal(source.start, target.as_ptr(), source.len) };
        }
    }

    /// Fills the start of this span with one read, and says how much that was.
    pub(crate) fn read_from(self, source: BorrowedFd) -> io::Result<usize> {
        // SAFETY: the bytes are writable.
        let count =
            unsafe { nix::libc::read(source.as_raw_fd(), self.as_ptr().cast(), self.len()) };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }

    /// Copies the first and the last `T` of `source`, which has this span's length.
    #[inline(always)]
    fn copy_ends<T: Pod>(self, source: Span) {
        let last = source.len - size_of::<T>();
        let head = source.read::<T>(0);
        let tail = source.read::<T>(last);
        self.write(0, head);
        self.write(last, tail);
    }
}
