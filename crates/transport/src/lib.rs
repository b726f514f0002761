//! Moves ordered, reliable frames between the ranks of a job, and knows nothing of tags. Internal to rmpi.
//!
//! [`Fabric`] is the whole contract: frames, with "full" as back-pressure; bulk transfers that can be fenced; and
//! arming for sleep. Behind it are shared memory for the ranks of this node and one network for the rest.

mod copy;
mod fabric;
mod frame;
mod network;
mod setup;
mod shm;
mod span;

mod tcp;
pub mod tuning;
#[cfg_attr(
    not(feature = "verbs"),
    allow(dead_code, reason = "without a device, only the simulator runs it")
)]
mod verbs;

pub use fabric::{Fabric, Route};
pub use frame::{Bulk, Event, Fault, Header, Reply, Window};
pub use span::{RawSpan, RawSpanMut, Span, SpanMut};
