//! The terms of remote memory access, which moves a long message from buffer to buffer without frames.

use bytemuck::{Pod, Zeroable};

use crate::span::{RawSpan, RawSpanMut};

/// Memory to register for a peer.
#[derive(Clone, Copy)]
pub enum Memory {
    /// For the peer to get from.
    Source(RawSpan),
    /// For the peer to put to.
    Target(RawSpanMut),
}

/// A remote region: memory that its owner has registered for one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Region {
    /// Its start.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// The remote key, where an adapter asks for one.
    pub key: u32,
    /// What its owner deregisters it by.
    pub id: u32,
}

impl Region {
    /// The part from `offset` on.
    pub fn from_offset(self, offset: usize) -> Self {
        Self {
            address: self.address.wrapping_add(offset as u64),
            bytes: self.bytes.saturating_sub(offset as u64),
            ..self
        }
    }
}

/// When a get has all its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// By the time that the call returns.
    Immediate,
    /// When a later poll says so.
    Deferred,
}

/// How a registration, a get or a put went.
#[derive(Debug, PartialEq, Eq)]
pub enum Attempt<T> {
    /// It was made or started.
    Ok(T),
    /// Others have used up the queue or the registration budget. It may work once one of them has ended.
    Full,
    /// The bytes must go another way.
    Unavailable,
}

impl<T> Attempt<T> {
    /// Converts the value, if there is one.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Attempt<U> {
        let Ok(attempt) = self.try_map(|value| Ok::<_, std::convert::Infallible>(convert(value)));
        attempt
    }

    pub(crate) fn try_map<U, E>(
        self,
        convert: impl FnOnce(T) -> Result<U, E>,
    ) -> Result<Attempt<U>, E> {
        Ok(match self {
            Self::Ok(value) => Attempt::Ok(convert(value)?),
            Self::Full => Attempt::Full,
            Self::Unavailable => Attempt::Unavailable,
        })
    }
}
