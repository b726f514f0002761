//! The objects that a program has made, by their handles.

use std::cell::RefCell;

use rmpi_engine::Pool;

use crate::constants::PREDEFINED_HANDLES;

/// No table gives out a handle below this.
pub const FIRST_HANDLE: usize = 0x1000;
const KIND_BITS: u32 = 4;

const _: () = assert!(FIRST_HANDLE >= PREDEFINED_HANDLES);
const _: () = assert!(FIRST_HANDLE.is_multiple_of(1 << KIND_BITS));

/// What a handle stands for. It is in the handle's low bits, so no other table accepts it.
pub mod kind {
    pub const COMM: usize = 1;
    pub const GROUP: usize = 2;
    pub const TYPE: usize = 3;
    pub const OP: usize = 4;
    pub const REQUEST: usize = 5;
    pub const MESSAGE: usize = 6;
    pub const INFO: usize = 7;
    pub const ERRHANDLER: usize = 8;
    pub const WIN: usize = 9;
    pub const FILE: usize = 10;
}

/// The objects of one kind.
pub struct Table<T, const KIND: usize>(RefCell<Pool<T>>);

impl<T, const KIND: usize> Default for Table<T, KIND> {
    fn default() -> Self {
        const { assert!(KIND < 1 << KIND_BITS) };
        Self(RefCell::default())
    }
}

impl<T, const KIND: usize> Table<T, KIND> {
    /// The rotation turns a handle of another kind into an index beyond any pool.
    #[inline(always)]
    fn index(handle: usize) -> usize {
        handle
            .wrapping_sub(FIRST_HANDLE + KIND)
            .rotate_right(KIND_BITS)
    }

    #[inline(always)]
    pub fn add(&self, object: T) -> usize {
        FIRST_HANDLE + KIND + (self.0.borrow_mut().insert(object) << KIND_BITS)
    }

    #[inline]
    pub fn get(&self, handle: usize) -> Option<T>
    where
        T: Clone,
    {
        self.0.borrow().get(Self::index(handle)).cloned()
    }

    /// Shows an object to `visit`, which must not use this table.
    #[inline(always)]
    pub fn with<R>(&self, handle: usize, visit: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.0.borrow_mut().get_mut(Self::index(handle)).map(visit)
    }

    #[inline(always)]
    pub fn remove(&self, handle: usize) -> Option<T> {
        self.0.borrow_mut().remove(Self::index(handle))
    }
}
