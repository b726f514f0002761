//! Which messages a receive is for, and which one it got.

use std::fmt;

/// Which messages a receive or a probe is for. `None` is a wildcard.
#[derive(Clone, Copy)]
pub struct Selector {
    /// A rank of the communicator.
    pub source: Option<usize>,
    /// A tag.
    pub tag: Option<u32>,
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self
            .source
            .map_or("any rank".into(), |rank| format!("rank {rank}"));
        write!(
            f,
            "{source}, {}",
            self.tag
                .map_or("any tag".into(), |tag| format!("tag {tag}"))
        )
    }
}

/// What a receive got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// The sender's rank in the communicator.
    pub source: usize,
    /// The message's tag.
    pub tag: u32,
    /// The message's length.
    pub bytes: usize,
}

impl Status {
    /// That of a send or a receive that has been withdrawn.
    pub const CANCELLED: Self = Self {
        source: usize::MAX,
        tag: 0,
        bytes: 0,
    };

    /// See [`Self::CANCELLED`].
    #[inline(always)]
    pub fn is_cancelled(&self) -> bool {
        self.source == Self::CANCELLED.source
    }
}
