//! The per-peer rings of two ranks: a queue each way, and a fastbox for frames of up to one number.
//!
//! The fastbox is one cache line that both ranks write. Tiny frames mostly answer one another, and there the rank that
//! has just read already holds the line that it writes next, which saves about a quarter of the latency. A frame in the
//! fastbox has no room for a header, so it names one of the last few that went through the queue. Every frame says how
//! many went the other way before it, which keeps fastbox and queue in one order.

use super::queue::{Body, Content, Padded, Queue, Reader, Writer, Writers};
use super::sync::{AtomicU64, Ordering, SLOTS};
use crate::frame::Header;
use crate::span::Span;

const FASTBOX_BYTES: usize = size_of::<u64>();
/// Fastbox frames that may be unacknowledged. Two let both ranks send at once, as in a barrier.
const FASTBOX_SLOTS: usize = 2;
const KNOWN_HEADERS: usize = 4;

const _: () = assert!(
    SLOTS < 256,
    "a fastbox frame has 8 bits for the queue's position"
);
const _: () = assert!(
    16 % FASTBOX_SLOTS == 0 && FASTBOX_SLOTS < 16,
    "counts of fastbox frames wrap at 16"
);
const _: () = assert!(KNOWN_HEADERS < 256, "a note has 8 bits for a known header");

#[repr(C)]
pub struct Rings {
    fastbox: Padded<[[FastboxSlot; FASTBOX_SLOTS]; 2]>,
    queues: [Queue; 2],
}

#[derive(Default)]
#[repr(C)]
struct FastboxSlot {
    /// From the low end: a [`Note`], the queue's position (8 bits), the payload's length (8), and the label (32).
    control: AtomicU64,
    payload: AtomicU64,
}

/// What every frame carries about the fastbox.
#[derive(Clone, Copy)]
struct Note(u16);

impl Note {
    #[inline(always)]
    fn new(sent: u8, received: u8, known_header: usize) -> Self {
        Self(u16::from(sent & 15) | u16::from(received & 15) << 4 | (known_header as u16) << 8)
    }

    /// Whether this many fastbox frames have been sent, this one included.
    #[inline(always)]
    fn has_sent(self, count: u8) -> bool {
        self.0 as u8 & 15 == count & 15
    }

    /// Fastbox frames that the sender has received.
    #[inline(always)]
    fn received(self) -> u8 {
        self.0 as u8 >> 4
    }

    /// The entry that has, or from now on is to have, this frame's header. [`KNOWN_HEADERS`] means none.
    #[inline(always)]
    fn known_header(self) -> usize {
        usize::from(self.0 >> 8)
    }
}

/// A frame that has arrived.
pub enum Incoming<'a> {
    Fastbox(&'a Header, Span<'a>),
    Queued(&'a Body),
}

/// One rank's end.
pub struct End<'a> {
    pub writer: Writer<'a>,
    reader: Reader<'a>,
    outgoing: &'a [FastboxSlot; FASTBOX_SLOTS],
    incoming: &'a [FastboxSlot; FASTBOX_SLOTS],
    /// Counts of fastbox frames.
    sent: u8,
    acknowledged: u8,
    received: u8,
    headers_learned: usize,
    last_found: usize,
    sent_headers: [Header; KNOWN_HEADERS],
    received_headers: [Header; KNOWN_HEADERS],
}

impl Rings {
    #[cfg(test)]
    #[allow(dead_code, reason = "only the model makes rings outside shared memory")]
    pub fn new() -> Self {
        Self {
            fastbox: Padded::default(),
            queues: [Queue::new(), Queue::new()],
        }
    }

    /// The end of side 0 or 1. Each may be made once.
    pub fn end(&self, side: usize) -> End<'_> {
        End {
            writer: self.queues[side].writer(Writers::One),
            reader: self.queues[1 - side].reader(),
            outgoing: &self.fastbox.0[side],
            incoming: &self.fastbox.0[1 - side],
            sent: 0,
            acknowledged: 0,
            received: 0,
            headers_learned: 0,
            last_found: 0,
            sent_headers: Default::default(),
            received_headers: Default::default(),
        }
    }
}

impl End<'_> {
    /// Sends a frame that fits a slot, unless the queue is full.
    #[inline(always)]
    pub fn try_send(&mut self, header: &Header, payload: Span) -> bool {
        let is_tiny = payload.len() <= FASTBOX_BYTES;
        let is_known = is_tiny && self.find_header(header);
        if is_known && usize::from(self.sent.wrapping_sub(self.acknowledged) & 15) < FASTBOX_SLOTS {
            self.send_by_fastbox(header.label, payload);
            return true;
        }
        let Some(ticket) = self.writer.claim() else {
            return false;
        };
        let entry = if is_tiny && !is_known {
            self.learn(*header)
        } else {
            KNOWN_HEADERS
        };
        let note = Note::new(self.sent, self.received, entry);
        self.writer
            .publish(ticket, header, Content::Inline(payload), note.0);
        true
    }

    /// Leaves the header's entry in `last_found`, if it has one.
    #[inline(always)]
    fn find_header(&mut self, header: &Header) -> bool {
        for _ in 0..KNOWN_HEADERS {
            if self.sent_headers[self.last_found % KNOWN_HEADERS].repeats(header) {
                return true;
            }
            self.last_found = (self.last_found + 1) % KNOWN_HEADERS;
        }
        false
    }

    #[inline(always)]
    fn learn(&mut self, header: Header) -> usize {
        self.headers_learned = self.headers_learned.wrapping_add(1);
        self.sent_headers[self.headers_learned % KNOWN_HEADERS] = header;
        self.headers_learned % KNOWN_HEADERS
    }

    #[inline(always)]
    fn send_by_fastbox(&mut self, label: u32, payload: Span) {
        let mut bytes = [0; FASTBOX_BYTES];
        match payload.len() {
            FASTBOX_BYTES => bytes = payload.read(0),
            _ => payload.copy_into(&mut bytes),
        }
        let slot = &self.outgoing[usize::from(self.sent) % FASTBOX_SLOTS];
        self.sent = self.sent.wrapping_add(1);
        let control = u64::from(Note::new(self.sent, self.received, self.last_found).0)
            | (self.writer.position() & 0xff) << 16
            | (payload.len() as u64) << 24
            | u64::from(label) << 32;
        // Relaxed: published by the next store.
        slot.payload
            .store(u64::from_ne_bytes(bytes), Ordering::Relaxed);
        // Release: pairs with the Acquire in `pop`. It also orders our reads of the slots that this acknowledges.
        slot.control.store(control, Ordering::Release);
    }

    /// Sends through the queue, with a ticket from [`Self::writer`].
    #[inline(always)]
    pub fn publish(&mut self, ticket: u64, header: &Header, content: Content) {
        let note = Note::new(self.sent, self.received, KNOWN_HEADERS);
        self.writer.publish(ticket, header, content, note.0);
    }

    /// Whether [`Self::pop`] is worth a try.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        // Relaxed: pairs with nothing, as `pop` loads it again.
        let control = self.incoming[usize::from(self.received) % FASTBOX_SLOTS]
            .control
            .load(Ordering::Relaxed);
        Note(control as u16).has_sent(self.received.wrapping_add(1)) || self.reader.has_frame()
    }

    /// Shows the next frame, if there is one, to `take`, and removes it if that returns true.
    #[inline(always)]
    pub fn pop(&mut self, take: impl FnOnce(Incoming) -> bool) -> Option<bool> {
        let slot = &self.incoming[usize::from(self.received) % FASTBOX_SLOTS];
        // Acquire: pairs with the Release in `send_by_fastbox`.
        let control = slot.control.load(Ordering::Acquire);
        let note = Note(control as u16);
        if note.has_sent(self.received.wrapping_add(1))
            && (control >> 16) as u8 == self.reader.position() as u8
        {
            // Relaxed: ordered by the load above.
            let bytes = slot.payload.load(Ordering::Relaxed).to_ne_bytes();
            let known = self.received_headers[note.known_header() % KNOWN_HEADERS];
            let len = usize::from((control >> 24) as u8).min(FASTBOX_BYTES);
            let header = &Header {
                label: (control >> 32) as u32,
                ..known
            };
            let is_taken = take(Incoming::Fastbox(header, bytes[..len].into()));
            self.acknowledged = note.received();
            self.received = self.received.wrapping_add(u8::from(is_taken));
            return Some(is_taken);
        }
        let mut is_next = true;
        let popped = self.reader.pop(
            #[inline(always)]
            |body| {
                let note = Note(body.note);
                // If not, a fastbox frame that was sent earlier has become visible since the load above.
                is_next = note.has_sent(self.received);
                if is_next {
                    self.acknowledged = note.received();
                    if let Some(entry) = self.received_headers.get_mut(note.known_header()) {
                        *entry = body.header;
                    }
                }
                is_next && take(Incoming::Queued(body))
            },
        );
        popped.filter(|_| is_next)
    }
}
