//! What a call can wait for.

use crate::matching::Pattern;
use crate::request::Request;
use crate::window::Need;

/// Any one of the requests, or the event. A parked thread leaves a copy that owns its `R`.
#[derive(Clone, Copy)]
pub struct Awaited<R> {
    pub requests: R,
    pub event: Option<Event>,
}

#[derive(Clone, Copy)]
pub enum Event {
    /// An unexpected message that this accepts.
    Message(Pattern),
    /// No call waits on the areas of this id any more.
    Meeting(usize),
    /// The news of the windows, which stands at this count, has risen.
    Window(Need, u64),
    /// The network has taken every frame.
    Drained,
    /// The end of the closing barrier.
    Release,
}

/// What a call that is under way waits for.
pub type Wait<'a> = Awaited<&'a [Request]>;

impl<'a> Wait<'a> {
    #[inline(always)]
    pub fn any_of(requests: &'a [Request]) -> Self {
        Self {
            requests,
            event: None,
        }
    }

    pub fn event(event: Event) -> Self {
        Self {
            requests: &[],
            event: Some(event),
        }
    }

    pub fn is_release(self) -> bool {
        matches!(self.event, Some(Event::Release))
    }

    pub fn to_owned(self) -> Awaited<Vec<Request>> {
        Awaited {
            requests: self.requests.into(),
            event: self.event,
        }
    }
}

impl Awaited<Vec<Request>> {
    pub fn borrow(&self) -> Wait<'_> {
        Awaited {
            requests: &self.requests,
            event: self.event,
        }
    }
}
