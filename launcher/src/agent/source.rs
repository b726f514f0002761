//! The tokens of the agent's event loop.

use mio::Token;

/// What an event is about.
pub enum Source {
    /// The launcher, the ring, signals or standard input. Those are few, so every pass of the loop polls them all.
    Other,
    /// The listeners: for `--status`, and for ranks whose wrappers have closed their descriptors.
    Caller,
    /// The bootstrap client of this local rank.
    Bootstrap(usize),
    /// The output pipe of this index.
    Pipe(usize),
}

impl Source {
    pub fn token(self) -> Token {
        Token(match self {
            Self::Other => 0,
            Self::Caller => usize::MAX,
            Self::Bootstrap(local_rank) => 2 * local_rank + 1,
            Self::Pipe(index) => 2 * index + 2,
        })
    }

    pub fn of(Token(number): Token) -> Self {
        match number {
            0 => Self::Other,
            usize::MAX => Self::Caller,
            _ if number % 2 == 1 => Self::Bootstrap(number / 2),
            _ => Self::Pipe(number / 2 - 1),
        }
    }
}
