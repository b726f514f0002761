//! The states of a send and of a receive, and the only transitions between them.

use std::fmt::Debug;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum SendState {
    /// Nothing has gone yet, so the protocol is not chosen.
    Queued,
    /// A synchronous eager message has begun to go, and waits for the FIN that says it is matched.
    AwaitingFin,
    /// The RTS has gone, and has no answer.
    Announced,
    /// It needs no receive any more. Frames, writes or the receiver's reads are left.
    Finishing,
    Done,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum RecvState {
    /// It is in the posted queue.
    Posted,
    /// It has a message, of which data or an answer is left.
    Matched,
    Done,
}

pub trait State: Copy + PartialEq + Debug + 'static {
    const TRANSITIONS: &[(Self, Self)];

    /// Packets are checked before they get here, so only a bug in this rank can fail the assertion.
    #[inline(always)]
    fn go(&mut self, next: Self) {
        // Unlike a search by an iterator, this loop is always folded into a comparison or two.
        let mut is_listed = false;
        for &(from, to) in Self::TRANSITIONS {
            is_listed |= to == next && from == *self;
        }
        assert!(is_listed, "no such transition");
        #[cfg(test)]
        TAKEN.with_borrow_mut(|taken| taken.insert(name(*self, next)));
        *self = next;
    }
}

impl State for SendState {
    const TRANSITIONS: &[(Self, Self)] = &[
        (Self::Queued, Self::Finishing),      // eager, or cancelled
        (Self::Queued, Self::AwaitingFin),    // synchronous eager
        (Self::Queued, Self::Announced),      // RTS
        (Self::AwaitingFin, Self::Finishing), // FIN
        (Self::Announced, Self::Finishing),   // CTS or FIN
        (Self::Finishing, Self::Done),
    ];
}

impl State for RecvState {
    const TRANSITIONS: &[(Self, Self)] = &[
        (Self::Posted, Self::Done), // a whole eager message that fits, or a cancellation
        (Self::Posted, Self::Matched), // any other message
        (Self::Matched, Self::Done),
    ];
}

#[cfg(test)]
thread_local! {
    /// The transitions that this thread's test has taken.
    pub static TAKEN: std::cell::RefCell<std::collections::BTreeSet<String>> = Default::default();
}

#[cfg(test)]
pub fn name<S: State>(from: S, to: S) -> String {
    format!("{}: {from:?} to {to:?}", std::any::type_name::<S>())
}
