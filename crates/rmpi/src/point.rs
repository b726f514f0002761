//! Blocking sends and receives of slices.

use rmpi_engine::{
    Destination, Element, LentVec, Message, RawSpan, RawSpanMut, Selector, SendMode,
};

use crate::{Access, Comm, Pod, Result};

/// Tells a rank's messages apart. Any number will do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

/// In a receive or a probe: any rank, or any tag.
#[derive(Clone, Copy, Debug)]
pub struct Any;

mod sealed {
    pub trait Wanted<T> {
        fn wanted(self) -> Option<T>;
    }
}

/// Whom to receive from: a rank, or [`Any`].
pub trait Source: sealed::Wanted<usize> {}
/// Which tag to receive: a [`Tag`], or [`Any`].
pub trait TagFilter: sealed::Wanted<u32> {}

impl Source for usize {}
impl Source for Any {}
impl TagFilter for Tag {}
impl TagFilter for Any {}

impl sealed::Wanted<usize> for usize {
    #[inline]
    fn wanted(self) -> Option<usize> {
        Some(self)
    }
}

impl sealed::Wanted<u32> for Tag {
    #[inline]
    fn wanted(self) -> Option<u32> {
        Some(self.0)
    }
}

impl<T> sealed::Wanted<T> for Any {
    #[inline]
    fn wanted(self) -> Option<T> {
        None
    }
}

#[inline]
pub(crate) fn selector(from: impl Source, tag: impl TagFilter) -> Selector {
    Selector {
        source: from.wanted(),
        tag: tag.wanted(),
    }
}

/// Lends `data` to a send.
///
/// # Safety
/// As for [`RawSpan::of`].
#[inline]
pub(crate) unsafe fn message<T: Pod>(to: usize, tag: Tag, data: &[T]) -> Message {
    // SAFETY: the caller's.
    let data = unsafe { RawSpan::of(data) }.into();
    Message {
        to,
        tag: tag.0,
        element: Element::of::<T>(),
        data,
    }
}

/// Lends `buffer` to a receive.
///
/// # Safety
/// As for [`RawSpanMut::of`].
#[inline]
pub(crate) unsafe fn destination<T: Pod>(buffer: &mut [T]) -> Destination {
    // SAFETY: the caller's.
    Destination::new(
        unsafe { RawSpanMut::of(buffer) },
        Element::of::<T>(),
        size_of::<T>(),
    )
}

/// What a receive got, or a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank.
    pub source: usize,
    /// The message's tag.
    pub tag: Tag,
    /// The message's length.
    pub bytes: usize,
}

impl Status {
    /// The message's length in elements.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }

    pub(crate) fn unless_cancelled(self) -> Option<Self> {
        (self != Self::new(rmpi_engine::Status::CANCELLED)).then_some(self)
    }

    #[inline]
    pub(crate) fn new(status: rmpi_engine::Status) -> Self {
        Self {
            source: status.source,
            tag: Tag(status.tag),
            bytes: status.bytes,
        }
    }
}

/// Messages from one sender never overtake each other, and receives match in the order they were posted.
///
/// A message of one primitive number type cannot be received as another. `u8` and users' own types match by length.
impl<A: Access> Comm<A> {
    /// Sends `data`, and returns when it may be changed. That can be at once, or only when the receive is posted.
    #[track_caller]
    #[inline]
    pub fn send<T: Pod>(&self, to: usize, tag: Tag, data: &[T]) -> Result<()> {
        // SAFETY: the borrow outlasts the call.
        let message = unsafe { message(to, tag, data) };
        self.call("send", |engine, comm| {
            engine.send(comm, message, SendMode::Standard)
        })
    }

    /// A synchronous send: it returns only when its receive has been posted.
    #[track_caller]
    pub fn ssend<T: Pod>(&self, to: usize, tag: Tag, data: &[T]) -> Result<()> {
        // SAFETY: the borrow outlasts the call.
        let message = unsafe { message(to, tag, data) };
        self.call("ssend", |engine, comm| {
            engine.send(comm, message, SendMode::Synchronous)
        })
    }

    /// Receives a message into the start of `buffer`. A longer one is [`Truncated`](crate::ErrorKind::Truncated).
    ///
    /// ```
    /// use rmpi::{Any, Tag};
    ///
    /// rmpi::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         return world.send(1, Tag(7), &[1.5, 2.5]);
    ///     }
    ///     let mut buffer = [0.0; 4];
    ///     let status = world.recv(Any, Any, &mut buffer)?;
    ///     assert_eq!((status.source, status.tag), (0, Tag(7)));
    ///     assert_eq!(buffer[..status.count::<f64>()], [1.5, 2.5]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    #[inline]
    pub fn recv<T: Pod>(
        &self,
        from: impl Source,
        tag: impl TagFilter,
        buffer: &mut [T],
    ) -> Result<Status> {
        // SAFETY: the borrow outlasts the call.
        let destination = unsafe { destination(buffer) };
        self.call("recv", |engine, comm| {
            engine.recv(comm, selector(from, tag), destination)
        })
        .map(Status::new)
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Source,
        tag: impl TagFilter,
    ) -> Result<(Vec<T>, Status)> {
        self.recv_sized("recv_vec", selector(from, tag), Element::of::<T>())
    }

    #[track_caller]
    pub(crate) fn recv_sized<T: Pod>(
        &self,
        name: &'static str,
        from: Selector,
        element: Element,
    ) -> Result<(Vec<T>, Status)> {
        let mut items = Vec::new();
        // SAFETY: the vector outlasts the call.
        let vector = unsafe { LentVec::new(&mut items) };
        let status = self.call(name, |engine, comm| {
            let request = engine.irecv_vec(comm, from, element, vector)?;
            engine.wait(request)
        })?;
        Ok((items, Status::new(status)))
    }

    /// Sends and receives at once, so that ranks can do it to each other without a deadlock.
    #[track_caller]
    #[inline]
    pub fn sendrecv<T: Pod>(
        &self,
        to: usize,
        data: &[T],
        from: impl Source,
        buffer: &mut [T],
        tag: Tag,
    ) -> Result<Status> {
        // SAFETY: the borrows outlast the call.
        let (outgoing, buffer) = unsafe { (message(to, tag, data), destination(buffer)) };
        self.call("sendrecv", |engine, comm| {
            engine.sendrecv(comm, outgoing, selector(from, tag), buffer)
        })
        .map(Status::new)
    }

    /// Waits for a message, and leaves it to be received.
    #[track_caller]
    pub fn probe(&self, from: impl Source, tag: impl TagFilter) -> Result<Status> {
        self.call("probe", |engine, comm| {
            engine.probe(comm, selector(from, tag))
        })
        .map(Status::new)
    }

    /// Like [`probe`](Self::probe), but does not wait.
    #[track_caller]
    pub fn try_probe(&self, from: impl Source, tag: impl TagFilter) -> Result<Option<Status>> {
        self.call("try_probe", |engine, comm| {
            engine.try_probe(comm, selector(from, tag))
        })
        .map(|found| found.map(Status::new))
    }
}
