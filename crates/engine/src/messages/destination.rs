//! The buffer of a receive, and the checks that a message must pass to get there.

use crate::envelope::{Envelope, kind};
use crate::reduction::Kernel;
use crate::{Element, RawSpan, RawSpanMut};

/// Where a message is to go, and what it must be.
#[derive(Clone, Copy)]
pub struct Destination {
    pub(crate) buffer: RawSpanMut,
    /// The envelope of a message that fills the buffer. Outside a collective only its element is binding.
    pub(crate) expected: Envelope,
    pub(crate) element_bytes: usize,
    /// If set, the buffer gets the message combined with this span, straight from the transport's memory.
    pub(crate) fold: Option<(Kernel, RawSpan)>,
}

impl Destination {
    /// `buffer`, for a whole number of elements of `element_bytes` each.
    #[inline(always)]
    pub fn new(buffer: RawSpanMut, element: Element, element_bytes: usize) -> Self {
        Self {
            buffer,
            expected: Envelope::new(0, 0, element, buffer.len()),
            element_bytes,
            fold: None,
        }
    }

    /// Whether the message is of the right kind. It may still be too long.
    #[inline(always)]
    pub(crate) fn suits(&self, message: &Envelope) -> bool {
        if self.expected.is_collective() {
            return message.is_same_call(&self.expected) && message.bytes() == self.buffer.len();
        }
        let is_whole = message.bytes() == self.buffer.len()
            || message.bytes().is_multiple_of(self.element_bytes);
        is_whole && message.element().fits(self.expected.element())
    }

    #[inline(always)]
    pub(crate) fn holds_whole(&self, message: &Envelope) -> bool {
        message.bytes() <= self.buffer.len() && self.suits(message)
    }

    /// The fast path: stores a frame's payload if that is a whole message, and one that fits and has this tag.
    #[inline(always)]
    pub(crate) fn take_whole(
        &self,
        tag: Option<u32>,
        message: &Envelope,
        payload: RawSpan,
    ) -> bool {
        let is_taken = message.bytes() == payload.len() && self.takes_unasked(tag, message);
        if is_taken {
            self.store(0, payload);
        }
        is_taken
    }

    /// Whether a frame starts a message that needs no go-ahead, fits, and has this tag.
    #[inline(always)]
    pub(crate) fn takes_unasked(&self, tag: Option<u32>, message: &Envelope) -> bool {
        // Mostly the message is the very one expected, and then one comparison makes every check.
        let fits = message.0.repeats(&self.expected.0)
            || message.kind() == kind::START
                && message.context() == self.expected.context()
                && self.holds_whole(message);
        fits && tag.unwrap_or(message.tag()) == message.tag()
    }

    /// The same, on the communicator of this context.
    #[inline(always)]
    pub(crate) fn within(self, context: u64) -> Self {
        Self {
            expected: Envelope::new(context, 0, self.expected.element(), self.buffer.len()),
            ..self
        }
    }

    /// Stores a piece that lies within the buffer.
    #[inline(always)]
    pub(crate) fn store(&self, offset: usize, piece: RawSpan) {
        let range = offset..offset + piece.len();
        match self.fold {
            Some((kernel, mine)) => {
                kernel(self.buffer.part(range.clone()), mine.part(range), piece)
            }
            None => self.buffer.part(range).copy_from(piece),
        }
    }
}
