//! What two verbs transports say to each other. A message's kind travels in the UD header, or as RC's immediate data.
//!
//! | Kind | Body | Lane |
//! |---|---|---|
//! | `Frame` | a header, and the payload | either |
//! | `Credit` | the count of freed receives | UD |
//! | `Connect` | [`Connect`] | UD |
//! | `Last` | nothing | RC |
//! | the others | nothing | UD |

use bytemuck::{Pod, Zeroable};

use crate::fault::Fault;
use crate::span::Span;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u8)]
pub enum Kind {
    /// Only the UD header's ACK. It alone has no sequence number.
    Ack,
    Frame,
    Credit,
    /// Shows at start-up that two ports share a fabric.
    Hello,
    Connect,
    Connected,
    Refuse,
    /// Nothing more is sent on this connection.
    Last,
    /// The sender has no more use for the connection.
    Closed,
}

impl Kind {
    const ALL: [Self; 9] = [
        Self::Ack,
        Self::Frame,
        Self::Credit,
        Self::Hello,
        Self::Connect,
        Self::Connected,
        Self::Refuse,
        Self::Last,
        Self::Closed,
    ];

    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}

const _: () = {
    let mut code = 0;
    while code < Kind::ALL.len() {
        assert!(Kind::ALL[code] as usize == code);
        code += 1;
    }
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Connect {
    pub queue_number: u32,
    /// The first packet sequence number.
    pub psn: u32,
    /// The receives that are posted for the connection.
    pub credits: u32,
}

/// Fails unless `rank` has kept a rule of the protocol.
#[inline]
pub fn require(is_kept: bool, rank: usize, rule: &str) -> Result<(), Fault> {
    if is_kept {
        Ok(())
    } else {
        Err(broken(rank, rule))
    }
}

#[cold]
pub fn broken(rank: usize, rule: &str) -> Fault {
    format!("rank {rank} has broken the rule that {rule}").into()
}

/// The `T` that a body from `rank` starts with, and the rest.
#[inline]
pub fn split<T: Pod>(body: Span<'_>, rank: usize) -> Result<(T, Span<'_>), Fault> {
    require(
        body.len() >= size_of::<T>(),
        rank,
        "a message has all its fields",
    )?;
    Ok((body.read(0), body.part(size_of::<T>()..body.len())))
}
