//! A communicator as C sees it: the engine's, with an error handler and perhaps a topology.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::Communicator;

use crate::constants::ERRORS_ARE_FATAL;
use crate::failure::{Class, Outcome};
use crate::group::Group;

pub struct Comm {
    pub inner: Arc<Communicator>,
    /// Absent until the program sets one.
    pub chosen_handler: Cell<Option<usize>>,
    pub cart: Option<Cart>,
    /// Made at the first use, and shared by every handle that `MPI_Comm_group` gives out.
    group: OnceCell<Rc<Group>>,
}

/// A Cartesian topology.
#[derive(Clone)]
pub struct Cart {
    pub dimensions: Vec<usize>,
    pub periodic: Vec<bool>,
}

impl Comm {
    pub fn predefined(inner: Arc<Communicator>) -> Rc<Self> {
        Rc::new(Self {
            inner,
            chosen_handler: Cell::new(None),
            cart: None,
            group: OnceCell::new(),
        })
    }

    /// A communicator that was made from this one, and so inherits its error handler.
    pub fn child(&self, inner: Arc<Communicator>, cart: Option<Cart>) -> Rc<Self> {
        Rc::new(Self {
            inner,
            chosen_handler: self.chosen_handler.clone(),
            cart,
            group: OnceCell::new(),
        })
    }

    #[inline(always)]
    pub fn handler(&self) -> usize {
        self.chosen_handler.get().unwrap_or(ERRORS_ARE_FATAL)
    }

    pub fn group(&self) -> &Rc<Group> {
        self.group
            .get_or_init(|| Rc::new(self.inner.members().iter().copied().collect()))
    }

    #[inline(always)]
    pub fn checked_rank(&self, rank: c_int) -> Outcome<usize> {
        self.checked(rank, Class::Rank)
    }

    #[inline(always)]
    pub fn checked_root(&self, root: c_int) -> Outcome<usize> {
        self.checked(root, Class::Root)
    }

    #[inline(always)]
    fn checked(&self, rank: c_int, class: Class) -> Outcome<usize> {
        let size = self.inner.size();
        match usize::try_from(rank) {
            Ok(rank) if rank < size => Ok(rank),
            _ => Err(class.because(format_args!(
                "there is no rank {rank} in a communicator of {size}"
            ))),
        }
    }
}
