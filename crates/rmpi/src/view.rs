//! Strided parts of a slice, such as the face of a block, which are sent and received without a packed copy.

use std::marker::PhantomData;
use std::ptr::NonNull;

use rmpi_engine::{Destination, Element, Layout, Message, RecvBuffer, SendBuffer, SendMode};

use crate::point::selector;
use crate::{Access, Comm, Error, ErrorKind, Pod, Result, Source, Status, Tag, TagFilter};

/// Elements of a slice to send. As a message it is a slice of as many, with the last dimension running fastest.
///
/// ```
/// # use rmpi::{Tag, View};
/// rmpi::local(2, |world| {
///     if world.rank() == 0 {
///         let matrix = [11, 12, 13, 21, 22, 23];
///         return world.send_view(1, Tag(0), View::strided(&matrix, 1, &[(2, 3)])?);
///     }
///     assert_eq!(world.recv_vec::<i32>(0, Tag(0))?.0, [12, 22]);
///     Ok(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct View<'a, T>(Shape<T>, PhantomData<&'a [T]>);

/// Elements of a slice to receive into. See [`View`].
#[derive(Debug)]
pub struct ViewMut<'a, T>(Shape<T>, PhantomData<&'a mut [T]>);

// SAFETY: a view is a shared borrow of its elements.
unsafe impl<T: Sync> Send for View<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Sync> Sync for View<'_, T> {}
// SAFETY: this one is an exclusive borrow.
unsafe impl<T: Send> Send for ViewMut<'_, T> {}

#[derive(Clone, Debug)]
struct Shape<T> {
    first: NonNull<T>,
    /// Each one's count, and its stride in elements.
    dimensions: Vec<(usize, isize)>,
}

fn invalid(reason: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("strided: {reason}"))
}

impl<T> Shape<T> {
    fn new(slice: NonNull<[T]>, offset: usize, dimensions: &[(usize, usize)]) -> Result<Self> {
        if dimensions.iter().any(|&(count, _)| count == 0) {
            return Ok(Self {
                first: slice.cast(),
                dimensions: vec![(0, 1)],
            });
        }
        let reach = |last: usize, &(count, stride): &(usize, usize)| {
            last.saturating_add(stride.saturating_mul(count - 1))
        };
        let last = dimensions.iter().fold(offset, reach);
        if last >= slice.len() {
            return Err(invalid(format!(
                "{dimensions:?} from {offset} on reaches element {last}, but the slice has only {}",
                slice.len()
            )));
        }
        let stepping = dimensions.iter().filter(|&&(count, _)| count > 1);
        Ok(Self {
            // SAFETY: the offset lies within the slice.
            first: unsafe { slice.cast().add(offset) },
            dimensions: stepping
                .map(|&(count, stride)| (count, stride as isize))
                .collect(),
        })
    }

    fn whole(slice: NonNull<[T]>) -> Self {
        Self {
            first: slice.cast(),
            dimensions: vec![(slice.len(), 1)],
        }
    }

    /// It can fail only if a stride of 0 repeats elements beyond any message's length.
    fn layout(&self) -> Result<Layout> {
        let bytes = size_of::<T>();
        let repeat = |inner: Layout, &(count, stride): &(usize, isize)| {
            Layout::stride(count, stride.wrapping_mul(bytes as isize), &inner)
        };
        let mut dimensions = self.dimensions.iter().rev();
        let layout = Layout::block(bytes).and_then(|element| dimensions.try_fold(element, repeat));
        layout.ok_or_else(|| self.too_long())
    }

    fn too_long(&self) -> Error {
        invalid(format!("{:?} has too many elements", self.dimensions))
    }
}

impl<'a, T: Pod> View<'a, T> {
    /// The elements from `offset` on, with a count and a stride for each dimension, the outermost first. All are in
    /// elements. It fails if one would lie outside `slice`.
    pub fn strided(slice: &'a [T], offset: usize, dimensions: &[(usize, usize)]) -> Result<Self> {
        let shape = Shape::new(slice.into(), offset, dimensions)?;
        let mut counts = shape.dimensions.iter().map(|&(count, _)| count);
        let bytes = counts.try_fold(size_of::<T>(), usize::checked_mul);
        if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(shape.too_long());
        }
        Ok(Self(shape, PhantomData))
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        self.0.layout()
    }

    /// # Safety
    /// `layout` must be this view's. It must stay where it is, and the elements be left alone, until the send has ended.
    pub(crate) unsafe fn data(&self, layout: &Layout) -> SendBuffer {
        // SAFETY: the caller's.
        let data = unsafe { SendBuffer::new(self.0.first.as_ptr().cast(), 1, layout) };
        data.expect("a layout's size fits")
    }

    /// # Safety
    /// As for [`Self::data`].
    pub(crate) unsafe fn message(&self, to: usize, tag: Tag, layout: &Layout) -> Message {
        Message {
            to,
            tag: tag.0,
            element: Element::of::<T>(),
            // SAFETY: the caller's.
            data: unsafe { self.data(layout) },
        }
    }
}

/// All of a slice, a vector or an array.
impl<'a, T: Pod, S: AsRef<[T]> + ?Sized> From<&'a S> for View<'a, T> {
    fn from(items: &'a S) -> Self {
        Self(Shape::whole(items.as_ref().into()), PhantomData)
    }
}

/// All of a slice, a vector or an array.
impl<'a, T: Pod, S: AsMut<[T]> + ?Sized> From<&'a mut S> for ViewMut<'a, T> {
    fn from(items: &'a mut S) -> Self {
        Self(Shape::whole(items.as_mut().into()), PhantomData)
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// As [`View::strided`]. So that no element comes twice, each stride must also step past all that the shorter strides
    /// reach.
    pub fn strided(
        slice: &'a mut [T],
        offset: usize,
        dimensions: &[(usize, usize)],
    ) -> Result<Self> {
        let shape = Shape::new(slice.into(), offset, dimensions)?;
        let mut rising = shape.dimensions.clone();
        rising.sort_by_key(|&(_, stride)| stride as usize);
        let mut reach = 0;
        for (count, stride) in rising {
            if stride as usize <= reach {
                return Err(invalid(format!(
                    "{dimensions:?} overlaps itself: the stride {stride} must be more than {reach}"
                )));
            }
            reach += count.saturating_sub(1) * stride as usize;
        }
        Ok(Self(shape, PhantomData))
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        self.0.layout()
    }

    /// # Safety
    /// As for [`View::data`].
    pub(crate) unsafe fn buffer(&self, layout: &Layout) -> RecvBuffer {
        // SAFETY: the caller's.
        let buffer = unsafe { RecvBuffer::new(self.0.first.as_ptr().cast(), 1, layout) };
        buffer.expect("a layout's size fits")
    }

    /// # Safety
    /// As for [`View::data`].
    pub(crate) unsafe fn destination(&self, layout: &Layout) -> Destination {
        // SAFETY: the caller's.
        Destination::new(
            unsafe { self.buffer(layout) },
            Element::of::<T>(),
            size_of::<T>(),
        )
    }
}

#[cfg(feature = "ndarray")]
mod arrays {
    use ndarray::{ArrayView, ArrayViewMut, Dimension};

    use super::*;

    fn shape<T>(first: *const T, counts: &[usize], strides: &[isize]) -> Shape<T> {
        Shape {
            first: NonNull::new(first.cast_mut()).expect("an array's pointer is never null"),
            dimensions: counts
                .iter()
                .copied()
                .zip(strides.iter().copied())
                .collect(),
        }
    }

    impl<'a, T: Pod, D: Dimension> From<ArrayView<'a, T, D>> for View<'a, T> {
        fn from(array: ArrayView<'a, T, D>) -> Self {
            Self(
                shape(array.as_ptr(), array.shape(), array.strides()),
                PhantomData,
            )
        }
    }

    impl<'a, T: Pod, D: Dimension> From<ArrayViewMut<'a, T, D>> for ViewMut<'a, T> {
        fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
            Self(
                shape(array.as_mut_ptr(), array.shape(), array.strides()),
                PhantomData,
            )
        }
    }
}

impl<A: Access> Comm<A> {
    /// A [`send`](Self::send) of a view.
    #[track_caller]
    pub fn send_view<T: Pod>(&self, to: usize, tag: Tag, view: View<T>) -> Result<()> {
        let layout = view.layout()?;
        // SAFETY: the layout and the borrow outlast the call.
        let message = unsafe { view.message(to, tag, &layout) };
        self.call("send_view", |engine, comm| {
            engine.send(comm, message, SendMode::Standard)
        })
    }

    /// A [`recv`](Self::recv) into a view.
    #[track_caller]
    pub fn recv_view<T: Pod>(
        &self,
        from: impl Source,
        tag: impl TagFilter,
        view: ViewMut<T>,
    ) -> Result<Status> {
        let layout = view.layout()?;
        // SAFETY: the layout and the borrow outlast the call.
        let destination = unsafe { view.destination(&layout) };
        self.call("recv_view", |engine, comm| {
            engine.recv(comm, selector(from, tag), destination)
        })
        .map(Status::new)
    }
}
