//! What the library knows about a datatype.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use rmpi_engine::{Element, Layout, Reducer};

#[derive(Default)]
pub struct Type {
    /// Where one element's data lies. Its extent is the datatype's.
    pub layout: Layout,
    pub lower_bound: isize,
    /// What it is made of, if that is all one primitive type.
    pub element: Option<Element>,
    /// The vectorised reductions that the standard allows on a predefined type, by operation.
    pub reducers: Vec<Option<Reducer>>,
    pub(super) alignment: usize,
    /// Whether its bounds were set, and so override those of the data in any type made from it.
    pub(super) is_resized: bool,
    pub is_committed: Cell<bool>,
    pub name: RefCell<String>,
}

impl Type {
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    pub fn extent(&self) -> isize {
        self.layout.extent()
    }

    /// Whether any number of elements are one block that starts at their address.
    pub fn is_dense(&self) -> bool {
        self.layout.is_contiguous(2) && self.layout.bounds().start == 0
    }

    /// The offsets between which the data of `count` elements lies.
    pub fn true_bounds(&self, count: usize) -> Range<isize> {
        let Range { start, end } = self.layout.bounds();
        let to_last = self
            .extent()
            .saturating_mul(count.saturating_sub(1) as isize);
        start.saturating_add(to_last.min(0))..end.saturating_add(to_last.max(0))
    }
}
