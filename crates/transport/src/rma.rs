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

/// How much of a message a receive wants, and where.
#[derive(Clone, Copy)]
pub struct Claim {
    /// So many of its first bytes.
    pub bytes: usize,
    /// Memory of that length. Without it, which only a deferred get allows, the bytes come as `Event::GetData`.
    pub target: Option<RawSpanMut>,
    /// What the events of a deferred get name it by.
    pub token: usize,
    /// Whether either rank is likely to compute before frames would all have passed, which takes both.
    pub is_unattended: bool,
}

/// When a get has all its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// By the time that the call returns.
    Immediate,
    /// When a later poll says so.
    Deferred,
}

/// How a put or a zero-copy send went.
#[derive(Debug, PartialEq, Eq)]
pub enum Attempt<T> {
    /// It was started.
    Ok(T),
    /// There is no room now: poll, and try again.
    Full,
    /// The bytes must go another way.
    Unavailable,
}
