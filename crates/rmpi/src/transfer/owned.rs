//! The buffers that a transfer can own. Their items stay where they are, whatever becomes of the transfer.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::{Buffer, Pod};

/// What a [`Transfer`](crate::Transfer) can send from: a `Vec`, a `Box<[T]>`, an `Arc<[T]>` or a [`Buffer`].
#[diagnostic::on_unimplemented(
    note = "give a Vec, a Box<[T]>, an Arc<[T]> or a Buffer; to lend a slice, use `scope`"
)]
pub trait Owned<T>: Deref<Target = [T]> + Disown + 'static {}

/// What a [`Transfer`](crate::Transfer) can receive into: a `Vec`, a `Box<[T]>` or a [`Buffer`].
#[diagnostic::on_unimplemented(
    note = "give a Vec, a Box<[T]> or a Buffer; to lend a slice, use `scope`"
)]
pub trait OwnedMut<T>: Owned<T> + DerefMut {}

impl<T: Pod> Owned<T> for Vec<T> {}
impl<T: Pod> Owned<T> for Box<[T]> {}
impl<T: Pod> Owned<T> for Arc<[T]> {}
impl<T: Pod> Owned<T> for Buffer<T> {}
impl<T: Pod> OwnedMut<T> for Vec<T> {}
impl<T: Pod> OwnedMut<T> for Box<[T]> {}
impl<T: Pod> OwnedMut<T> for Buffer<T> {}

pub trait Disown {
    const IS_NEEDED: bool = false;

    /// Lets go of everything but the memory, which any thread may then free. Says whether it could.
    fn disown(&mut self) -> bool {
        true
    }
}

impl Disown for () {}
impl<T: Pod> Disown for Vec<T> {}
impl<T: Pod> Disown for Box<[T]> {}
impl<T: Pod> Disown for Arc<[T]> {}

impl<T: Pod> Disown for Buffer<T> {
    const IS_NEEDED: bool = true;

    fn disown(&mut self) -> bool {
        self.unpin()
    }
}

impl<I: Disown, O: Disown> Disown for (I, O) {
    const IS_NEEDED: bool = I::IS_NEEDED || O::IS_NEEDED;

    fn disown(&mut self) -> bool {
        self.0.disown() && self.1.disown()
    }
}
