//! Waiting for any one of several operations.

use rmpi_engine::{Communicator, Request as Handle};

use crate::{Error, ErrorKind, Result};

/// A [`Request`](crate::Request) or a [`Transfer`](crate::Transfer) of any kind.
pub trait Pending: HasHandle {}

pub trait HasHandle {
    fn handle(&self) -> (Handle, &Communicator);
    #[track_caller]
    fn wait_any(&self, handles: &[Handle]) -> Result<usize>;
}

/// Waits until one of `operations` is done, and gives its index. Waiting for that one then returns at once.
///
/// ```
/// # use rmpi::Tag;
/// rmpi::local(1, |world| {
///     let never = world.start_recv(0, Tag(0), vec![0u8])?;
///     assert_eq!(rmpi::wait_any(&[&never, &world.start_barrier()?])?, 1);
///     Ok(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
#[track_caller]
pub fn wait_any(operations: &[&dyn Pending]) -> Result<usize> {
    let (handles, comms): (Vec<_>, Vec<_>) = operations.iter().map(|it| it.handle()).unzip();
    match operations.first() {
        Some(first) if comms.iter().all(|comm| comm.is_beside(comms[0])) => {
            first.wait_any(&handles)
        }
        _ => Err(Error::new(
            ErrorKind::InvalidArgument,
            "wait_any: give one request or more, all of this rank",
        )),
    }
}
