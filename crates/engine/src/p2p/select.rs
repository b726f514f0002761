//! Chooses how a message travels. Nothing else in the engine compares a message's length with a transport's limits.

use rmpi_transport::{Capabilities, Completion, MIN_EAGER_BYTES};

use crate::envelope::Envelope;
use crate::packet::{MAX_EAGER_BYTES, Source};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Protocol {
    /// The data goes at once, and waits at the receiver if its receive is not posted.
    Eager,
    /// Only an RTS goes, and the receiver asks for the data.
    Rendezvous,
    /// The same, but the data is registered first, so that the receiver may get it.
    RendezvousWithGet,
}

/// The sender's choice. `capabilities` is called only if the length needs it.
#[inline(always)]
pub fn protocol(
    message: &Envelope,
    may_be_eager: bool,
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
    match capabilities.get {
        _ if bytes <= capabilities.eager_bytes.min(MAX_EAGER_BYTES) => Protocol::Eager,
        // An immediate get is a copy by the receiver's core. It would take a reduction's data out of the sender's cache
        // between two steps that both use it.
        Some(Completion::Immediate) if message.is_reduction() => Protocol::Rendezvous,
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

/// When a message met its receive.
#[derive(Clone, Copy, PartialEq, Debug, Default)]
pub enum Matched {
    #[default]
    OnArrival,
    /// It was unexpected, so the rank is in the call that posts the receive.
    OnPosting,
}

/// The receiver's choice, for `bytes` that go unchanged into a contiguous buffer. Any others come as fragments.
pub fn transfer(
    bytes: usize,
    source: Source,
    matched: Matched,
    capabilities: Capabilities,
) -> Transfer {
    match (source, capabilities.get) {
        (Source::Scattered, _) => Transfer::Fragments,
        _ if bytes <= MIN_EAGER_BYTES => Transfer::Fragments,
        // A rank that posts a receive may then compute, and would send the FIN of a deferred get only after that.
        (_, Some(Completion::Deferred))
            if matched == Matched::OnPosting && capabilities.has_put =>
        {
            Transfer::Put
        }
        (Source::Registered(region), Some(_)) => Transfer::Get(region),
        _ if capabilities.has_put => Transfer::Put,
        _ => Transfer::Fragments,
    }
}

/// Whether a message of a reduction should be combined a fragment at a time, straight from the transport's memory.
/// Otherwise it is worth moving whole into scratch memory first.
#[inline(always)]
pub fn combines_fragments(bytes: usize, capabilities: impl FnOnce() -> Capabilities) -> bool {
    bytes <= MIN_EAGER_BYTES || {
        let capabilities = capabilities();
        bytes <= capabilities.eager_bytes || !capabilities.has_put
    }
}
