//! Memory that stays registered with the RDMA adapter.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use rmpi_engine::{Rank, RawSpanMut};

use crate::{Access, Comm, Error, ErrorKind, Pod, Result};

/// A slice that stays registered with the RDMA adapter for as long as it lives.
///
/// A long message to or from any part of one is neither copied nor registered again, and so gets the wire's speed. It
/// counts against `ulimit -l`. Without RDMA, or where the registration cache is off, it is ordinary memory.
/// [`Comm::buffer`] makes one.
pub struct Buffer<T: Pod> {
    /// From a box.
    items: NonNull<[T]>,
    rank: Rank,
}

impl<A: Access> Comm<A> {
    /// A [`Buffer`] of `len` zeros, which any communicator of this rank can use.
    ///
    /// ```
    /// rmpi::local(2, |world| {
    ///     let mut field = world.buffer::<f64>(1 << 20)?;
    ///     field.fill(world.rank() as f64);
    ///     world.broadcast(1, &mut field)?;
    ///     assert_eq!(field[12345], 1.0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let items = bytemuck::try_zeroed_slice_box(len).map_err(|()| {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("buffer: no memory for {len} elements"),
            )
        })?;
        let buffer = Buffer {
            items: NonNull::from(Box::leak(items)),
            rank: self.access.rank().clone(),
        };
        self.call("buffer", |engine, _| engine.keep_registered(buffer.span()))
            .map(|()| buffer)
    }
}

impl<T: Pod> Buffer<T> {
    fn span(&self) -> RawSpanMut {
        // SAFETY: the span only names the memory to the adapter, and that is taken back before the memory is freed.
        unsafe {
            RawSpanMut::new(
                self.items.as_ptr().cast(),
                self.items.len() * size_of::<T>(),
            )
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the buffer owns the items. The adapter writes only to what a receive has borrowed.
        unsafe { self.items.as_ref() }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { self.items.as_mut() }
    }
}

/// The memory of a dropped buffer, whose registration must end before it is freed.
struct Registered<T> {
    rank: Rank,
    span: RawSpanMut,
    _items: Box<[T]>,
}

// SAFETY: it is plain data, which is only freed.
unsafe impl<T: Pod> Send for Registered<T> {}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        let _ = self
            .rank
            .between_calls(|engine| engine.forget_registered(self.span));
    }
}

impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.rank.drop_when_free(Registered {
            rank: self.rank.clone(),
            span: self.span(),
            // SAFETY: it came from a box, and nothing else refers to it now.
            _items: unsafe { Box::from_raw(self.items.as_ptr()) },
        });
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
