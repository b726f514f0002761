//! Chooses how a message travels. Apart from the fast path, nothing else in the engine compares a message's length with a transport's limits.

use rmpi_transport::{Capabilities, Completion, MIN_EAGER_BYTES};

use crate::envelope::Envelope;
use crate::packet::{MAX_EAGER_BYTES, Source};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Protocol {
    /// The data goes at once, and waits at the receiver if its receive is not posted.
    Eager,
    /// The same, but the receiver's transport may read it in place, and the send ends only then.
    EagerZeroCopy,
    /// Only an RTS goes, and the receiver asks for the data.
    Rendezvous,
    /// The same, but the data is registered first, so that the receiver may get it.
    RendezvousWithGet,
}

/// The sender's choice. A send `is_overlapped` if its program goes on without waiting for it. `capabilities` is called
/// only if the length needs it.
#[inline(always)]
pub fn protocol(
    message: &Envelope,
    may_be_eager: bool,
    is_overlapped: bool,
    capabilities: impl FnOnce() -> Capabilities,
) -> Protocol {
    let bytes = message.bytes();
    // Without a region an RTS stays small, which matters to a receiver that is over its budget.
    if !may_be_eager {
        return Protocol::Rendezvous;
    }
    if bytes <= MIN_EAGER_BYTES {
        return Protocol::Eager;
    }
    let capabilities = capabilities();
    let is_eager = bytes <= capabilities.eager_bytes.min(MAX_EAGER_BYTES);
    match capabilities.get {
        // A blocking send would wait a round trip for its buffer, where a copy frees that at once.
        _ if is_eager && is_overlapped && capabilities.has_zero_copy => Protocol::EagerZeroCopy,
        _ if is_eager => Protocol::Eager,
        // An immediate get is a copy by the receiver's core. It would take a reduction's data out of the sender's cache
        // between two steps that both use it. But fragments would need the sender's core, which may be computing.
        Some(Completion::Immediate) if message.is_reduction() && !is_overlapped => {
            Protocol::Rendezvous
        }
        Some(_) => Protocol::RendezvousWithGet,
        None => Protocol::Rendezvous,
    }
}

/// How the data of a rendezvous moves.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Transfer {
    Get(rmpi_transport::Region),
    Put,
    Fragments,
}

/// The receiver's choice. `bytes` are `in_place` if they go unchanged into a contiguous buffer.
pub fn transfer(
    bytes: usize,
    source: Source,
    is_in_place: bool,
    capabilities: Capabilities,
) -> Transfer {
    match (source, capabilities.get) {
        (Source::Scattered, _) => Transfer::Fragments,
        _ if bytes <= MIN_EAGER_BYTES => Transfer::Fragments,
        (Source::Registered(region), Some(Completion::Deferred)) => Transfer::Get(region),
        _ if !is_in_place => Transfer::Fragments,
        (Source::Registered(region), Some(Completion::Immediate)) => Transfer::Get(region),
        _ if capabilities.has_put => Transfer::Put,
        _ => Transfer::Fragments,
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
        bytes <= capabilities.eager_bytes || is_blocking && !capabilities.has_put
    }
}
