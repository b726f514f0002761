//! A number that all ranks raise.

use std::fmt;

use rmpi_engine::{Action, Flavor, RawSpanMut, Update};

use super::open::Open;
use super::target::{reducing, sent};
use crate::op::Sum;
use crate::{Access, Comm, OneThread, Result};

/// A number that any rank raises at any time, as a way to deal out work. [`Comm::counter`] makes one.
///
/// It lies on the node of rank 0, and stays until every rank has dropped it.
pub struct Counter<A: Access = OneThread>(Open<A>);

impl<A: Access> Comm<A> {
    /// A [`Counter`] that starts from 0. Collective.
    ///
    /// ```
    /// let done = rmpi::local(4, |world| {
    ///     let (next_task, mut done) = (world.counter()?, 0);
    ///     while next_task.fetch_add(1)? < 100 {
    ///         done += 1;
    ///     }
    ///     Ok(done)
    /// })?;
    /// assert_eq!(done.iter().sum::<u32>(), 100);
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn counter(&self) -> Result<Counter<A>> {
        Open::new(self, "counter", Flavor::Counter, (None, size_of::<u64>())).map(Counter)
    }
}

impl<A: Access> Counter<A> {
    /// Adds `amount`, wrapping, and gives the value before that. It needs no call by any other rank.
    #[track_caller]
    #[inline]
    pub fn fetch_add(&self, amount: u64) -> Result<u64> {
        let (addend, mut old) = ([amount], [0]);
        // A loop that only looks is then known to be polling.
        let (update, operand) = match amount {
            0 => (Update::Fetch(size_of::<u64>() as u8), &[][..]),
            _ => (reducing::<u64>(Sum), &addend[..]),
        };
        // SAFETY: the access is over, or the job has ended, before the numbers are used again.
        let (operand, result) = unsafe { (sent(operand), RawSpanMut::of(&mut old).into()) };
        let action = Action::Update {
            update,
            operand,
            result,
        };
        self.0.complete("fetch_add", 0, 0, action)?;
        Ok(old[0])
    }
}

impl<A: Access> fmt::Debug for Counter<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter").finish_non_exhaustive()
    }
}
