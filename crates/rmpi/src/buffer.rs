//! Memory that stays registered with the RDMA adapter.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, rc::Rc};

use rmpi_engine::{Engine, RawSpanMut};

use crate::{Comm, Error, ErrorKind, Pod, Result};

/// A slice that stays registered with the RDMA adapter for as long as it lives.
///
/// A long message to or from any part of one is neither copied nor registered again, and so gets the wire's speed. It
/// counts against `ulimit -l`. Without RDMA it is ordinary memory. [`Comm::buffer`] makes one.
pub struct Buffer<T: Pod> {
    /// From a box.
    items: NonNull<[T]>,
    engine: Rc<RefCell<Engine>>,
}

impl Comm {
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
        let mut buffer = Buffer {
            items: NonNull::from(Box::leak(items)),
            engine: self.engine.clone(),
        };
        self.call("buffer", |engine, _| engine.keep_registered(buffer.span()))
            .map(|()| buffer)
    }
}

impl<T: Pod> Buffer<T> {
    fn span(&mut self) -> RawSpanMut {
        // SAFETY: the span only names the memory to the adapter, and `drop` takes that back before freeing it.
        unsafe { RawSpanMut::of(self) }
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

impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        let span = self.span();
        // Inside a reduction the registration cannot be taken back, so the memory must stay too.
        if let Ok(mut engine) = self.engine.try_borrow_mut() {
            engine.forget_registered(span);
            // SAFETY: it came from a box, and nothing else refers to it now.
            drop(unsafe { Box::from_raw(self.items.as_ptr()) });
        }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
