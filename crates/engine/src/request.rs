//! The handle of an operation under way.

/// An operation that the engine owns until it has been waited for or cancelled.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Request {
    /// One that finished as it was posted.
    Done,
    /// A send.
    Send(usize),
    /// A receive.
    Receive(usize),
    /// A collective.
    Collective(usize),
    /// An access to a window.
    Window(usize),
}
