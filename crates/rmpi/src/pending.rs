//! Waiting for any one of several operations.

use std::time::Duration;

use rmpi_engine::{Communicator, Request as Handle};

use crate::{Error, ErrorKind, Result};

/// A [`Request`](crate::Request) or a [`Transfer`](crate::Transfer) of any kind.
pub trait Pending: HasHandle {}

pub trait HasHandle {
    fn handle(&self) -> (Handle, &Communicator);
    #[track_caller]
    fn wait_any(&self, handles: &[Handle]) -> Result<usize>;
    #[track_caller]
    fn wait_any_for(&self, handles: &[Handle], time: Duration) -> Result<Option<usize>>;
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
    let handles = handles("wait_any", operations)?;
    operations[0].wait_any(&handles)
}

/// A [`wait_any`] that gives `None` once `time` has passed.
///
/// ```
/// # use {rmpi::Tag, std::time::Duration};
/// rmpi::local(1, |world| {
///     let receive = world.start_recv(0, Tag(0), vec![0u8])?;
///     assert_eq!(rmpi::wait_any_for(&[&receive], Duration::from_millis(1))?, None);
///     world.send(0, Tag(0), &[7u8])?;
///     assert_eq!(rmpi::wait_any_for(&[&receive], Duration::MAX)?, Some(0));
///     Ok(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
#[track_caller]
pub fn wait_any_for(operations: &[&dyn Pending], time: Duration) -> Result<Option<usize>> {
    let handles = handles("wait_any_for", operations)?;
    operations[0].wait_any_for(&handles, time)
}

/// There is at least one.
fn handles(call: &str, operations: &[&dyn Pending]) -> Result<Vec<Handle>> {
    let (handles, comms): (Vec<_>, Vec<_>) = operations.iter().map(|it| it.handle()).unzip();
    if comms.is_empty() || !comms.iter().all(|comm| comm.is_beside(comms[0])) {
        let message = format!("{call}: give one request or more, all of this rank");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(handles)
}
