//! A window as C sees it: the engine's, with its attributes and the epochs that this rank has open.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{Mapping, Request, Selector, Shortcut, WindowId};
use rustc_hash::FxHashMap;

use crate::communicator::Comm;
use crate::datatype::Type;
use crate::failure::{Class, Failure, Outcome};

pub struct Window {
    pub id: WindowId,
    pub shortcut: Shortcut,
    /// Its ranks, under the window's handle and with its error handler. Its only messages are [`Notice`]s.
    pub comm: Rc<Comm>,
    /// The predefined attributes.
    pub base: *mut u8,
    pub size: i64,
    pub unit: c_int,
    pub flavor: c_int,
    pub _mapping: Arc<Mapping>,

    pub epoch: Cell<Epoch>,
    /// The rank that was locked last, unless it has been unlocked.
    pub last_locked: Cell<Option<usize>>,
    /// The targets that `MPI_Win_start` has named, and whether each is known to have posted.
    pub targets: RefCell<FxHashMap<usize, bool>>,
    /// What `MPI_Win_wait` has to wait for, after `MPI_Win_post`.
    pub exposure: RefCell<Option<Vec<Request>>>,
    /// The types that results may still be unpacked by, and that the program may free. Each is under its address.
    pub kept_types: RefCell<FxHashMap<*const Type, Rc<Type>>>,
}

/// Which targets this rank may access.
#[derive(Clone, Copy, PartialEq)]
pub enum Epoch {
    None,
    /// All, unless the program goes on with another kind of epoch.
    Fence,
    /// Those of `MPI_Win_start`, which send no notice if the program has promised that they have posted.
    Started {
        has_notices: bool,
    },
    /// So many, each of which is locked.
    Locks(usize),
    AllLocked,
}

/// An empty message between the two ends of an epoch of `MPI_Win_post` and `MPI_Win_start`. The value is its tag.
#[derive(Clone, Copy)]
pub enum Notice {
    Posted,
    Completed,
}

impl Notice {
    pub fn from(self, rank: usize) -> Selector {
        Selector {
            source: Some(rank),
            tag: Some(self as u32),
        }
    }
}

impl Window {
    /// Whether `rank` may certainly be accessed now.
    #[inline(always)]
    pub fn is_open_to(&self, rank: usize) -> bool {
        matches!(self.epoch.get(), Epoch::Fence | Epoch::AllLocked)
            || self.last_locked.get() == Some(rank)
    }

    /// Checks that nothing keeps a new epoch from opening.
    #[inline]
    pub fn check_no_epoch(&self) -> Outcome {
        let end = match self.epoch.get() {
            Epoch::None | Epoch::Fence => return Ok(()),
            Epoch::Started { .. } => "MPI_Win_complete",
            Epoch::Locks(_) => "MPI_Win_unlock",
            Epoch::AllLocked => "MPI_Win_unlock_all",
        };
        Err(Class::RmaSync.because(format_args!(
            "an epoch is still open on this window; end it with {end}"
        )))
    }

    pub fn check_not_posted(&self) -> Outcome {
        match *self.exposure.borrow() {
            None => Ok(()),
            Some(_) => {
                Err(Class::RmaSync
                    .because("the window is still posted; end that with MPI_Win_wait"))
            }
        }
    }
}

#[cold]
pub fn no_window(handle: usize) -> Failure {
    Class::Win.because(format_args!("{handle:#x} is no window"))
}

#[cold]
pub fn not_locked(rank: usize) -> Failure {
    Class::RmaSync.because(format_args!(
        "this rank has not locked the window of rank {rank}; call MPI_Win_lock first"
    ))
}
