//! Sends and receives that own their buffers.

use rmpi_engine::SendMode;

use super::{Owned, OwnedMut, Transfer};
use crate::point::{destination, message, selector};
use crate::{Access, Comm, Pod, Result, Source, Status, Tag, TagFilter};

impl<A: Access> Comm<A> {
    /// Starts a [`send`](Self::send).
    #[track_caller]
    pub fn start_send<T: Pod, B: Owned<T>>(
        &self,
        to: usize,
        tag: Tag,
        data: B,
    ) -> Result<Transfer<B, A>> {
        self.start(
            "start_send",
            data,
            None,
            |engine, comm, data| {
                // SAFETY: the transfer keeps the buffer.
                engine.isend(comm, unsafe { message(to, tag, data) }, SendMode::Standard)
            },
            |data, _| Ok(data),
        )
    }

    /// Starts a [`recv`](Self::recv) into all of `buffer`, whose length stays as it is.
    #[track_caller]
    pub fn start_recv<T: Pod, B: OwnedMut<T>>(
        &self,
        from: impl Source,
        tag: impl TagFilter,
        buffer: B,
    ) -> Result<Transfer<(B, Status), A>> {
        self.start(
            "start_recv",
            buffer,
            None,
            |engine, comm, buffer| {
                // SAFETY: the transfer keeps the buffer.
                engine.irecv(comm, selector(from, tag), unsafe { destination(buffer) })
            },
            |buffer, status| Ok((buffer, status)),
        )
    }
}
