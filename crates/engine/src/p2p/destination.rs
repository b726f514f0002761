//! The buffer of a receive, and the checks that a message must pass to get there.

use std::ptr::NonNull;

use rmpi_transport::{Header, RawSpan, RawSpanMut, Span};

use crate::element::Element;
use crate::envelope::{Collective, Envelope};
use crate::error::{Error, ErrorKind};
use crate::float_mode::FloatMode;
use crate::layout::RecvBuffer;
use crate::packet;
use crate::reduction::Kernel;
use crate::status::{Selector, Status};

/// Where a message is to go, and what it must be.
#[derive(Clone, Copy)]
pub struct Destination {
    buffer: RecvBuffer,
    /// The envelope of a message that fills the buffer. Outside a collective only its context and element are binding.
    pub(crate) expected: Envelope,
    element_bytes: usize,
    combination: Option<Combination>,
}

/// Makes a receive store each fragment combined with the same part of `operand`.
#[derive(Clone, Copy)]
pub struct Combination {
    pub kernel: Kernel,
    /// That of the reduction's caller, if another thread may come to run it.
    pub mode: Option<FloatMode>,
    pub operand: RawSpan,
    pub is_operand_left: bool,
}

/// An empty vector that a receive may fill.
#[derive(Clone, Copy)]
pub struct LentVec {
    vector: NonNull<()>,
    pub(crate) element_bytes: usize,
    /// Makes the vector so many bytes long, and gives those.
    grow: unsafe fn(NonNull<()>, usize) -> Option<RawSpanMut>,
}

impl LentVec {
    /// # Safety
    /// The vector must stay where it is, and be left alone, until its receive has ended or the job has.
    pub unsafe fn new<T: bytemuck::Pod>(vector: &mut Vec<T>) -> Self {
        Self {
            vector: NonNull::from(vector).cast(),
            element_bytes: size_of::<T>(),
            grow: |vector, bytes| {
                let len = bytes.checked_div(size_of::<T>()).unwrap_or(0);
                // SAFETY: the vector's lender has vouched for it, and so for its contents.
                unsafe {
                    let vector = vector.cast::<Vec<T>>().as_mut();
                    *vector = bytemuck::try_zeroed_vec(len).ok()?;
                    Some(RawSpanMut::of(vector))
                }
            },
        }
    }
}

impl Destination {
    /// Makes a vector as long as a message that suits, and uses it as the buffer. Without the memory, the message is too
    /// long.
    #[cold]
    pub(super) fn allocate(&mut self, lent: LentVec, message: &Envelope) {
        if self.suits(message)
            // SAFETY: the function was made for this vector.
            && let Some(buffer) = unsafe { (lent.grow)(lent.vector, message.bytes()) }
        {
            self.buffer = buffer.into();
        }
    }

    /// `buffer`, for a whole number of elements of `element_bytes` each.
    #[inline(always)]
    pub fn new(buffer: impl Into<RecvBuffer>, element: Element, element_bytes: usize) -> Self {
        let buffer = buffer.into();
        Self {
            buffer,
            expected: Envelope::new(0, 0, element, buffer.len()),
            element_bytes,
            combination: None,
        }
    }

    /// `buffer`, for a message of the collective `call` that fills it.
    #[inline(always)]
    pub(crate) fn of_step(
        buffer: impl Into<RecvBuffer>,
        call: &Envelope,
        combination: Option<Combination>,
    ) -> Self {
        let buffer = buffer.into();
        Self {
            buffer,
            expected: call.with_bytes(buffer.len()),
            element_bytes: 1,
            combination,
        }
    }

    /// The same, on the communicator of this context.
    #[inline(always)]
    pub(crate) fn within(self, context: u64) -> Self {
        Self {
            expected: Envelope::new(context, 0, self.expected.element(), self.buffer.len()),
            ..self
        }
    }

    /// Whether the message is of the right type, or for the same collective call. It may still be too long.
    #[inline(always)]
    pub(super) fn suits(&self, message: &Envelope) -> bool {
        if self.expected.is_collective() {
            let fits = message.bytes() == self.buffer.len()
                || message.bytes() < self.buffer.len() && message.is_of(Collective::GatherAtMost);
            return fits && message.is_same_call(&self.expected);
        }
        self.is_whole_elements(message.bytes()) && message.element().fits(self.expected.element())
    }

    #[inline(always)]
    fn is_whole_elements(&self, bytes: usize) -> bool {
        bytes == self.buffer.len() || bytes.is_multiple_of(self.element_bytes)
    }

    /// How much of the message goes to the buffer.
    pub(super) fn wanted(&self, message: &Envelope) -> usize {
        if self.suits(message) {
            message.bytes().min(self.buffer.len())
        } else {
            0
        }
    }

    /// The fast path: stores a frame's payload if that is a whole eager message, and one that fits and has this tag.
    #[inline(always)]
    pub(super) fn take_whole(&self, tag: Option<u32>, header: &Header, payload: Span) -> bool {
        let message = Envelope(*header);
        let is_taken = message.bytes() == payload.len()
            && self.fits(header)
            && tag.unwrap_or(message.tag()) == message.tag();
        if is_taken {
            self.store(0, payload);
        }
        is_taken
    }

    #[inline(always)]
    fn fits(&self, header: &Header) -> bool {
        let message = Envelope(*header);
        // Mostly the message is the very one expected, and then one comparison makes every check.
        header.repeats(&self.expected.0)
            || packet::is_plain_eager(header)
                && message.context() == self.expected.context()
                && message.bytes() <= self.buffer.len()
                && self.suits(&message)
    }

    /// Stores a fragment that lies within the buffer.
    #[inline(always)]
    pub(super) fn store(&self, offset: usize, fragment: Span) {
        match (self.combination, self.buffer.contiguous()) {
            (Some(_), _) if fragment.is_empty() => {}
            (Some(combination), Some(buffer)) => {
                let range = offset..offset + fragment.len();
                let operand = combination.operand.part(range.clone());
                let (left, right) = match combination.is_operand_left {
                    true => (operand, fragment),
                    false => (fragment, operand),
                };
                let _mode = combination.mode.map(FloatMode::adopt);
                (combination.kernel)(buffer.part(range), left, right);
            }
            _ => self.buffer.unpack(offset, fragment),
        }
    }

    /// The first `bytes` of what has been stored.
    pub(super) fn contents(&self, bytes: usize) -> Vec<u8> {
        let mut contents = vec![0; bytes];
        // SAFETY: the span is gone before the vector is used again.
        let span = unsafe { RawSpanMut::of(&mut contents) };
        self.buffer.readable().pack(0, span);
        contents
    }

    /// The buffer, if the message's bytes go there just as they come.
    #[inline]
    pub(super) fn in_place(&self) -> Option<RawSpanMut> {
        self.buffer
            .contiguous()
            .filter(|_| self.combination.is_none())
    }

    /// Why the receive of `call` has not stored all of its message, which is of `element`.
    #[cold]
    pub(super) fn refusal(&self, call: &str, element: Element, status: Status) -> Error {
        let mine = self.expected.element();
        let Self { element_bytes, .. } = self;
        let Status { bytes, .. } = status;
        let (kind, reason) = if !element.fits(mine) {
            (
                ErrorKind::TypeMismatch,
                format!(
                    "{} came, but {} was expected",
                    element.amount(bytes),
                    mine.name()
                ),
            )
        } else if !self.is_whole_elements(bytes) {
            (
                ErrorKind::TypeMismatch,
                format!(
                    "{bytes} bytes came, which is no whole number of {element_bytes}-byte elements"
                ),
            )
        } else {
            let room = mine.amount(self.buffer.len());
            (
                ErrorKind::Truncated,
                format!(
                    "{} came, but the buffer holds only {room}",
                    mine.amount(bytes)
                ),
            )
        };
        let from = Selector {
            source: Some(status.source),
            tag: Some(status.tag),
        };
        Error::new(kind, format!("{call} from {from}: {reason}")).with_status(Status {
            bytes: bytes.min(self.buffer.len()),
            ..status
        })
    }

    /// Whether a message of `bytes` and `element`, of which `wanted` were stored, was received without an error.
    #[inline]
    pub(super) fn has_taken(&self, element: Element, bytes: usize, wanted: usize) -> bool {
        // Even an empty message can be of the wrong type. A collective's has been checked as it matched.
        wanted == bytes && (element.fits(self.expected.element()) || self.expected.is_collective())
    }
}
