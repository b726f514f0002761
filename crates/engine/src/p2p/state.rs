//! The states of a send and of a receive, and the only transitions between them.

use std::fmt::Debug;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum SendState {
    /// Nothing has gone yet, so the protocol is not chosen.
    Queued,
    /// A synchronous eager message has begun to go, and waits for the FIN that says it is matched.
    AwaitingFin,
    /// The RTS has gone, and has no answer.
    AwaitingCts,
    /// A part is cleared, and a further CTS will come.
    PartlyCleared,
    /// Nothing more will come from the receiver. Fragments, puts or a registration are left.
    Finishing,
    Done,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum RecvState {
    /// It is in the posted queue.
    Posted,
    /// It has matched an RTS, and has yet to ask for the data.
    Answering,
    /// The transport is getting the data.
    Getting,
    /// Nothing more is to be asked for. Fragments, puts, an unsent answer or a registration are left.
    Finishing,
    Done,
}

pub trait State: Copy + PartialEq + Debug + 'static {
    const TRANSITIONS: &[(Self, Self)];

    /// Packets are checked before they get here, so only a bug in this rank can fail the assertion.
    #[inline(always)]
    fn go(&mut self, next: Self) {
        assert!(
            Self::TRANSITIONS
                .iter()
                .any(|&(from, to)| to == next && from == *self),
            "no such transition"
        );
        #[cfg(test)]
        TAKEN.with_borrow_mut(|taken| taken.insert(name(*self, next)));
        *self = next;
    }
}

impl State for SendState {
    const TRANSITIONS: &[(Self, Self)] = &[
        (Self::Queued, Self::Finishing),            // eager
        (Self::Queued, Self::AwaitingFin),          // synchronous eager
        (Self::Queued, Self::AwaitingCts),          // rendezvous
        (Self::AwaitingFin, Self::Finishing),       // FIN
        (Self::AwaitingCts, Self::PartlyCleared),   // CTS
        (Self::AwaitingCts, Self::Finishing),       // the last CTS, or FIN
        (Self::PartlyCleared, Self::PartlyCleared), // CTS
        (Self::PartlyCleared, Self::Finishing),     // the last CTS
        (Self::Finishing, Self::Done),
    ];
}

impl State for RecvState {
    const TRANSITIONS: &[(Self, Self)] = &[
        (Self::Posted, Self::Done), // a whole eager message that fits, or a cancellation
        (Self::Posted, Self::Finishing), // any other eager message
        (Self::Posted, Self::Getting), // a zero-copy eager message
        (Self::Posted, Self::Answering), // RTS
        (Self::Answering, Self::Getting), // a deferred get
        (Self::Answering, Self::Finishing), // the last CTS, or FIN
        (Self::Getting, Self::Finishing), // the get is done
        (Self::Finishing, Self::Done),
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
