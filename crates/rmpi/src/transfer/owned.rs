//! The buffers that a transfer can own. Their items stay where they are, whatever becomes of the transfer.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::{Buffer, Pod};

/// What a [`Transfer`](crate::Transfer) can send from: a `Vec`, a `Box<[T]>`, an `Arc<[T]>` or a [`Buffer`].
#[diagnostic::on_unimplemented(
    note = "give a Vec, a Box<[T]>, an Arc<[T]> or a Buffer; to lend a slice, use `scope`"
)]
pub trait Owned<T>: Deref<Target = [T]> + Sealed + 'static {}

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

pub trait Sealed {}

impl<T> Sealed for Vec<T> {}
impl<T> Sealed for Box<[T]> {}
impl<T> Sealed for Arc<[T]> {}
impl<T: Pod> Sealed for Buffer<T> {}
