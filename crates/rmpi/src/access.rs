//! The two ways from a communicator to its rank's engine.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rmpi_engine::{Rank, Sharer};

use crate::scope::RequestTable;

/// Which threads may use a communicator. A function with `&Comm<impl Access>` takes either kind.
pub trait Access: Enter + 'static {}

/// The [`Access`] of a [`Comm`](crate::Comm).
pub struct OneThread {
    rank: Rank,
    spare_table: Cell<RequestTable>,
}

/// The [`Access`] of a [`SharedComm`](crate::SharedComm).
pub struct AnyThread(Arc<Shared>);

struct Shared {
    sharer: Sharer,
    is_in_collective: AtomicBool,
}

impl Access for OneThread {}
impl Access for AnyThread {}

/// Only [`AnyThread`] has it. It is a bound where the compiler's own message would not lead to `share`.
#[diagnostic::on_unimplemented(
    message = "a `Comm` and its transfers stay on their thread, and are no futures",
    label = "this needs a `SharedComm`",
    note = "call `let shared = world.share()?;` on every rank, and use `shared` in threads and with `.await`"
)]
pub trait ForThreads: Send + Sync {}

impl ForThreads for AnyThread {}

// SAFETY: the bound never holds. It is there for its message, and `for` keeps the compiler from refusing it here.
unsafe impl Send for OneThread where for<'a> &'a Self: ForThreads {}
// SAFETY: likewise.
unsafe impl Sync for OneThread where for<'a> &'a Self: ForThreads {}

pub trait Enter: Sized {
    fn rank(&self) -> &Rank;
    /// For another handle of the same communicator.
    fn again(&self) -> Self;
    /// For a new communicator.
    fn child(&self) -> Self {
        self.again()
    }
    /// Set while some thread is in a collective call, if several could be.
    fn collective_flag(&self) -> Option<&AtomicBool> {
        None
    }
    /// Where a scope leaves its memory for the next.
    fn spare_table(&self) -> Option<&Cell<RequestTable>> {
        None
    }
}

impl OneThread {
    pub(crate) fn new(rank: Rank) -> Self {
        Self {
            rank,
            spare_table: Cell::default(),
        }
    }
}

impl Enter for OneThread {
    #[inline(always)]
    fn rank(&self) -> &Rank {
        &self.rank
    }

    fn again(&self) -> Self {
        Self::new(self.rank.clone())
    }

    #[inline(always)]
    fn spare_table(&self) -> Option<&Cell<RequestTable>> {
        Some(&self.spare_table)
    }
}

impl AnyThread {
    pub(crate) fn new(sharer: Sharer) -> Self {
        Self(Arc::new(Shared {
            sharer,
            is_in_collective: AtomicBool::new(false),
        }))
    }
}

impl Enter for AnyThread {
    #[inline(always)]
    fn rank(&self) -> &Rank {
        &self.0.sharer
    }

    fn again(&self) -> Self {
        Self(self.0.clone())
    }

    fn child(&self) -> Self {
        Self::new(self.0.sharer.clone())
    }

    #[inline]
    fn collective_flag(&self) -> Option<&AtomicBool> {
        Some(&self.0.is_in_collective)
    }
}
