//! Chooses the way that a message goes, from what its transport can do and what it says things cost. Apart from the fast
//! path for short messages, nothing else does.
//!
//! There are three choices: the sender's [`protocol`], the receiver's [`answer`] to an RTS, and the sender's [`way`] for
//! what a CTS has cleared.

use rmpi_transport::{Capabilities, Costs, Key, MIN_EAGER_BYTES, Reach};

use super::request::{Outgoing, SendMode};
use crate::packet::{MAX_EAGER_BYTES, Source, Wish};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Protocol {
    /// The data goes at once, and waits at the receiver if its receive is not posted.
    Eager,
    /// Only an RTS goes, and the receiver asks for the data.
    Rendezvous,
    /// The same, but the RTS has a key to the data, if that comes cheaply.
    Exposed,
    /// A [prompt](Source::Prompt) RTS if its key comes cheaply, and otherwise eager.
    Prompt,
}

/// The sender's choice. `copied_sends` counts down the sends to this peer that may not be prompt.
pub fn protocol(
    message: &Outgoing,
    may_be_eager: bool,
    capabilities: Capabilities,
    bursts: &mut Bursts,
    copied_sends: &mut u32,
) -> Protocol {
    let bytes = message.data.len();
    let is_eager = bytes <= capabilities.eager_bytes.min(MAX_EAGER_BYTES);
    // A blocking send would wait a round trip for its buffer, where a copy frees that at once.
    let may_be_prompt = message.is_overlapped && message.mode == SendMode::Standard;
    match capabilities.reach {
        // Without a key an RTS stays small, which matters to a receiver that is over its budget.
        _ if !may_be_eager => Protocol::Rendezvous,
        _ if bytes <= MIN_EAGER_BYTES => Protocol::Eager,
        Reach::Adapter | Reach::Kernel if is_eager && may_be_prompt => {
            if bursts.add(bytes) <= capabilities.copied_burst_bytes {
                Protocol::Eager
            } else if let Some(fewer) = copied_sends.checked_sub(1) {
                *copied_sends = fewer;
                Protocol::Eager
            } else {
                Protocol::Prompt
            }
        }
        _ if is_eager => Protocol::Eager,
        // The kernel's copy would take a reduction's data out of the sender's cache between two steps that both use it.
        // But frames would need the sender's core, which may be computing.
        Reach::Kernel if message.envelope.is_reduction() && !message.is_overlapped => {
            Protocol::Rendezvous
        }
        Reach::Kernel | Reach::Adapter => Protocol::Exposed,
        Reach::Frames | Reach::Stream => Protocol::Rendezvous,
    }
}

/// What a receive is like, as far as its [`answer`] goes.
pub struct Need {
    pub bytes: usize,
    /// Whether the bytes go unchanged into a contiguous buffer, and anyone may put them there.
    pub is_in_place: bool,
    /// Whether either rank is likely to compute before frames would all have passed, which takes both.
    pub is_unattended: bool,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Answer {
    /// It reads by the RTS's key, and then sends a FIN.
    Read(Key),
    /// It exposes its buffer, and sends the key in a CTS.
    ClearToWrite,
    /// It sends a CTS.
    Clear(Wish),
}

/// The receiver's choice.
pub fn answer(need: Need, source: Source, reach: Reach, costs: impl FnOnce() -> Costs) -> Answer {
    match (reach, source.key()) {
        _ if need.bytes <= MIN_EAGER_BYTES || source == Source::Scattered => {
            Answer::Clear(Wish::Frames)
        }
        (Reach::Adapter, Some(key)) => Answer::Read(key),
        (Reach::Kernel, Some(key))
            if need.is_in_place && (need.is_unattended || costs().favour_reads()) =>
        {
            Answer::Read(key)
        }
        (Reach::Stream, _) if need.is_in_place => Answer::ClearToWrite,
        (Reach::Kernel | Reach::Stream, _) => Answer::Clear(Wish::Frames),
        // A connection may open while the first frames pass.
        (Reach::Adapter | Reach::Frames, _) => Answer::Clear(Wish::Exposed),
    }
}

/// How a sender moves what a CTS has cleared. Whatever cannot go that way goes in frames.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Way {
    Frames,
    /// Whenever the adapter reaches the receiver, it exposes this much at a time.
    Exposed(usize),
    /// It writes by this key.
    Written(Key),
}

/// The sender's second choice.
pub fn way(wish: Wish, reach: Reach, costs: impl FnOnce() -> Costs) -> Way {
    match (wish, reach) {
        (Wish::Written(key), _) => Way::Written(key),
        (Wish::Exposed, Reach::Adapter | Reach::Frames) => match costs() {
            costs if costs.favour_reads() => Way::Exposed(costs.part_bytes),
            _ => Way::Frames,
        },
        _ => Way::Frames,
    }
}

/// Whether a message of a reduction should be combined a fragment at a time, straight from the transport's memory.
/// Otherwise it is worth moving whole into scratch memory first, which needs no further call by its sender.
#[inline(always)]
pub fn combines_fragments(
    bytes: usize,
    is_blocking: bool,
    capabilities: impl FnOnce() -> Capabilities,
) -> bool {
    bytes <= MIN_EAGER_BYTES || {
        let capabilities = capabilities();
        bytes <= capabilities.eager_bytes || is_blocking && capabilities.reach != Reach::Stream
    }
}

/// A burst is the sends that could be prompt between two polls. A lone one arrives sooner if it is copied, since a read
/// takes a round trip. In a burst, each waits for the copies of those before it.
#[derive(Default)]
pub struct Bursts {
    bytes: usize,
    /// The bytes before the latest message of this burst, and before the last of the burst before.
    waiting_bytes: usize,
    earlier_waiting_bytes: usize,
}

impl Bursts {
    /// Adds a message, and returns how many bytes the burst's last one is likely to wait for. Programs repeat themselves.
    fn add(&mut self, bytes: usize) -> usize {
        self.waiting_bytes = self.bytes;
        self.bytes += bytes;
        self.waiting_bytes.max(self.earlier_waiting_bytes)
    }

    #[inline(always)]
    pub fn end(&mut self) {
        if self.bytes > 0 {
            self.bytes = 0;
            self.earlier_waiting_bytes = self.waiting_bytes;
        }
    }
}
