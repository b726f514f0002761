//! A bounded queue of frames in shared memory, with one reader and one or many writers.
//!
//! A slot's stamp shares a cache line with the header and the start of the payload, so the reader's poll fetches the
//! frame too. A writer looks at the reader's position only when the queue seems full. All zeros is an empty queue.

use super::sync::{AtomicU64, Ordering, SLOTS, UnsafeCell};
use crate::frame::Header;
use crate::shm::prefetch::{LINE_BYTES, prefetch, prefetch_to_write};
use crate::span::Span;

/// The payload that fits in a slot.
pub const INLINE_BYTES: usize = 80;

/// The part of it that is in the first of the slot's two cache lines.
const FIRST_LINE_BYTES: usize = INLINE_BYTES - LINE_BYTES;
const PREFETCH_SLOTS: usize = 2;

/// Keeps a value clear of its neighbours' cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Padded<T>(pub T);

#[repr(C)]
pub struct Queue {
    /// Tickets given out. Only a queue with many writers uses it.
    claimed: Padded<AtomicU64>,
    /// Frames that the reader is done with.
    consumed: Padded<AtomicU64>,
    slots: [Padded<Slot>; SLOTS],
}

#[repr(C)]
struct Slot {
    /// One more than the ticket of the frame in `body`.
    stamp: AtomicU64,
    body: UnsafeCell<Body>,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Body {
    pub len: u32,
    /// The bounce buffer that has the payload, if that is too long for `inline`.
    pub place: u16,
    /// The writer's index in a queue with many; in a ring, its count of fastbox frames.
    pub note: u16,
    pub header: Header,
    inline: [u8; INLINE_BYTES],
}

impl Body {
    /// The payload, if it is in the slot.
    #[inline(always)]
    pub fn inline(&self) -> Option<&[u8]> {
        let len = self.len as usize;
        (len <= INLINE_BYTES).then(|| &self.inline[inline_start(len)..][..len])
    }
}

/// A payload that needs the second line keeps out of the first if it can. Then the line that the reader polls is written
/// in one go, and is not won back twice.
#[inline(always)]
fn inline_start(len: usize) -> usize {
    if (FIRST_LINE_BYTES + 1..=LINE_BYTES).contains(&len) {
        FIRST_LINE_BYTES
    } else {
        0
    }
}

#[cfg(not(test))]
const _: () = assert!(size_of::<Slot>() == 2 * LINE_BYTES);

// SAFETY: a slot's body is written only by the holder of its ticket, and read only between that writer's stamp and
// the reader's advance of `consumed`.
unsafe impl Sync for Queue {}

/// Where the payload of a frame that is being written is.
#[derive(Clone, Copy)]
pub enum Content<'a> {
    /// It is to go in the slot, which it fits.
    Inline(Span<'a>),
    /// It is too long for that, and already in a bounce buffer.
    Bounced { place: u16, len: usize },
}

/// How many ranks write to a queue.
#[derive(PartialEq)]
pub enum Writers {
    One,
    Many,
}

/// One writer's end.
pub struct Writer<'a> {
    queue: &'a Queue,
    /// The next ticket, if this is the only writer.
    next: Option<u64>,
    known_consumed: u64,
}

/// The reader's end.
pub struct Reader<'a> {
    queue: &'a Queue,
    next: u64,
}

impl Queue {
    #[cfg(test)]
    #[allow(
        dead_code,
        reason = "only the model makes queues outside shared memory"
    )]
    pub fn new() -> Self {
        let slot = |_| {
            Padded(Slot {
                stamp: AtomicU64::new(0),
                body: UnsafeCell::new(bytemuck::Zeroable::zeroed()),
            })
        };
        Self {
            claimed: Padded::default(),
            consumed: Padded::default(),
            slots: std::array::from_fn(slot),
        }
    }

    /// A writing end.
    pub fn writer(&self, writers: Writers) -> Writer<'_> {
        Writer {
            queue: self,
            next: (writers == Writers::One).then_some(0),
            known_consumed: 0,
        }
    }

    /// The reading end. There may be only one.
    pub fn reader(&self) -> Reader<'_> {
        Reader {
            queue: self,
            next: 0,
        }
    }
}

impl Writer<'_> {
    /// Whether the reader is done with the frame of `ticket`.
    #[inline(always)]
    pub fn is_consumed(&mut self, ticket: u64) -> bool {
        if ticket >= self.known_consumed {
            // Acquire: pairs with the Release in `Reader::pop`, so its reads are over before the memory is reused.
            self.known_consumed = self.queue.consumed.0.load(Ordering::Acquire);
        }
        ticket < self.known_consumed
    }

    /// Takes a ticket, which must then be given to [`Self::publish`], unless the queue is full.
    #[inline(always)]
    pub fn claim(&mut self) -> Option<u64> {
        loop {
            // Relaxed, here and below: tickets pair with nothing. The stamp and `consumed` order the memory.
            let ticket = self
                .next
                .unwrap_or_else(|| self.queue.claimed.0.load(Ordering::Relaxed));
            if ticket
                .checked_sub(SLOTS as u64)
                .is_some_and(|previous| !self.is_consumed(previous))
            {
                return None;
            }
            if let Some(next) = &mut self.next {
                *next += 1;
                return Some(ticket);
            }
            if self
                .queue
                .claimed
                .0
                .compare_exchange(ticket, ticket + 1, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok()
            {
                return Some(ticket);
            }
        }
    }

    /// How many tickets the only writer has taken.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next.unwrap_or(0)
    }

    #[inline(always)]
    pub fn publish(&self, ticket: u64, header: &Header, content: Content, note: u16) {
        let (place, len) = match content {
            Content::Inline(bytes) => (0, bytes.len()),
            Content::Bounced { place, len } => (place, len),
        };
        let slot = &self.queue.slots[ticket as usize % SLOTS].0;
        slot.body.with_mut(
            #[inline(always)]
            |body| {
                // SAFETY: the ticket makes this the slot's only user until the stamp is stored.
                let body = unsafe { &mut *body };
                if let Content::Inline(bytes) = content {
                    bytes.copy_into(&mut body.inline[inline_start(len)..]);
                }
                body.len = len as u32;
                body.place = place;
                body.note = note;
                // By fields: a wider load of what has just been stored would wait for every earlier store's cache miss.
                let Header {
                    label,
                    detail,
                    fields: [first, second, third],
                } = *header;
                body.header = Header {
                    label,
                    detail,
                    fields: [first, second, third],
                };
            },
        );
        // Release: pairs with the Acquire in `Reader::pop`, and publishes the body and the bounce buffer. It also orders
        // our earlier reads of the reply buffer that goes with the frame.
        slot.stamp.store(ticket + 1, Ordering::Release);
        // Stores retire in order, so in a burst each would otherwise wait for the last one's cache miss.
        let later =
            std::ptr::from_ref(&self.queue.slots[(ticket as usize + 2 * PREFETCH_SLOTS) % SLOTS])
                .cast::<u8>();
        prefetch_to_write(later);
        if (FIRST_LINE_BYTES + 1..=INLINE_BYTES).contains(&len) {
            prefetch_to_write(later.wrapping_add(LINE_BYTES));
        }
    }
}

impl<'a> Reader<'a> {
    /// How many frames have been taken.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next
    }

    /// Whether [`Self::pop`] would find something.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        // Relaxed: pairs with nothing, as `pop` loads it again.
        self.next_slot().stamp.load(Ordering::Relaxed) == self.next + 1
    }

    /// A poll asks for both lines, so that the second arrives with the stamp instead of a round trip after it.
    #[inline(always)]
    fn next_slot(&self) -> &'a Slot {
        let slot = &self.queue.slots[self.next as usize % SLOTS].0;
        prefetch(
            std::ptr::from_ref(slot)
                .cast::<u8>()
                .wrapping_add(LINE_BYTES),
        );
        slot
    }

    /// Shows the next frame, if there is one, to `take`, and removes it if that returns true.
    #[inline(always)]
    pub fn pop(&mut self, take: impl FnOnce(&Body) -> bool) -> Option<bool> {
        let slot = self.next_slot();
        // Acquire: pairs with the Release in `Writer::publish`.
        if slot.stamp.load(Ordering::Acquire) != self.next + 1 {
            return None;
        }
        // SAFETY: the stamp says that the body is complete, and no writer touches it until `consumed` passes it.
        let is_taken = slot.body.with(
            #[inline(always)]
            |body| take(unsafe { &*body }),
        );
        if is_taken {
            self.next += 1;
            // Release: pairs with the Acquire in `Writer::is_consumed`.
            self.queue.consumed.0.store(self.next, Ordering::Release);
            // In a burst the frames that follow are written already, and their cache misses can overlap.
            prefetch(&self.queue.slots[(self.next as usize + PREFETCH_SLOTS) % SLOTS]);
        }
        Some(is_taken)
    }
}
