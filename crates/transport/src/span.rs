//! Lent buffers. An operation outlives the call that starts it, so it holds its memory without a lifetime. Making a
//! span is the one unsafe step; everything done with one is checked against its bounds.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use bytemuck::Pod;

use crate::tuning::STRING_COPY_BYTES;

/// Bytes lent for reading.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *const u8,
    len: usize,
}

/// Bytes lent for reading and writing. Spans may overlap.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut(Span);

// SAFETY: whoever made the span vouched for the memory, and that does not depend on the thread.
unsafe impl Send for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self {
        start: ptr::dangling(),
        len: 0,
    };

    /// Lends `len` bytes at `start`.
    ///
    /// # Safety
    /// They must stay readable, and be changed only through spans, until every operation that was given the span or
    /// a part of it has finished or been fenced. The span must not be used after that.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len }
    }

    /// Lends a slice.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn of<T: Pod>(items: &[T]) -> Self {
        Self {
            start: items.as_ptr().cast(),
            len: size_of_val(items),
        }
    }

    /// Lends `bytes` for the length of one call, which must not keep the span.
    #[inline(always)]
    pub fn during<R>(bytes: &[u8], call: impl FnOnce(Self) -> R) -> R {
        call(Self {
            start: bytes.as_ptr(),
            len: bytes.len(),
        })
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
        }
    }

    /// Up to `len` bytes from the start.
    #[inline(always)]
    pub fn first(self, len: usize) -> Self {
        Self {
            start: self.start,
            len: len.min(self.len),
        }
    }

    /// The value at a byte offset, however aligned.
    #[inline(always)]
    pub fn read<T: Pod>(self, offset: usize) -> T {
        let place = self.part(offset..offset + size_of::<T>());
        // SAFETY: the bytes are readable, and any bytes are a valid `T`.
        unsafe { place.start.cast::<T>().read_unaligned() }
    }

    /// Shows the bytes to `look`, which must not write to them through another span.
    #[inline(always)]
    pub fn inspect<R>(self, look: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the bytes are readable and stay as they are during the call. An empty span may be null.
        look(if self.len == 0 {
            &[]
        } else {
            unsafe { std::slice::from_raw_parts(self.start, self.len) }
        })
    }

    /// Copies the bytes to the start of `target`.
    #[inline(always)]
    pub(crate) fn copy_into(self, target: &mut [u8]) {
        SpanMut(Self {
            start: target.as_mut_ptr(),
            len: target.len(),
        })
        .copy_from(self);
    }
}

impl SpanMut {
    /// No bytes.
    pub const EMPTY: Self = Self(Span::EMPTY);

    /// Lends `len` bytes at `start`.
    ///
    /// # Safety
    /// As for [`Span::new`]. They must also be writable, and be read only through spans.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self(Span { start, len })
    }

    /// Lends a slice.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn of<T: Pod>(items: &mut [T]) -> Self {
        Self(Span {
            len: size_of_val(items),
            start: items.as_mut_ptr().cast(),
        })
    }

    /// The same bytes, for reading.
    #[inline(always)]
    pub fn span(self) -> Span {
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
            len if len > STRING_COPY_BYTES && target.copy_without_string_instruction(source) => {}
            // SAFETY: both have this length, and `copy` allows an overlap.
            len => unsafe { ptr::copy(source.start, target.as_ptr(), len) },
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
        let (head, tail) = (source.read::<T>(0), source.read::<T>(last));
        self.write(0, head);
        self.write(last, tail);
    }
}
