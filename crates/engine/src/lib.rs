//! Matching, the eager and rendezvous protocols, communicators, collectives and windows, behind both the Rust and the C face.
//! Internal to rmpi.
//!
//! To follow a message, start at [`Engine::send`] in `point.rs`, go on through `core.rs` to `p2p/`, and come back
//! through `wait.rs`. `docs/architecture.md` is the longer tour.

mod awaited;
mod coll;
mod comm;
mod core;
mod diagnose;
mod disk;
mod element;
mod engine;
mod envelope;
mod error;
#[cfg(feature = "half")]
mod float16;
mod float_mode;
#[cfg(any(test, feature = "simulator"))]
pub mod fuzz;
pub mod grid;
mod layout;
mod matching;
mod p2p;
mod packet;
mod point;
mod pool;
mod progress_thread;
mod query;
mod rank;
mod reduction;
mod request;
#[cfg(test)]
mod simulation;
mod state;
mod status;
mod threads;
mod tuning;
mod wait;
mod watchers;
mod window;

pub use coll::{Blocking, Mode, NonBlocking, Parts};
pub use comm::{Communicator, Predefined};
pub use element::Element;
pub use engine::{Call, Engine};
pub use error::{Error, ErrorKind, Result, panic_message};
pub use layout::{Layout, RecvBuffer, SendBuffer, Stripe, Stripes};
pub use p2p::{Destination, LentVec, SendMode};
pub use point::{Message, Probed};
pub use pool::Pool;
pub use rank::{Rank, Sharer};
pub use reduction::{Combine, Number, Operation, Reducer, combine_each};
pub use request::Request;
pub use rmpi_control::bootstrap::{Bootstrap, application_number};
pub use rmpi_control::{exit, message::FileUse, settings::Settings, supervisor, system};
pub use rmpi_transport::{Mapping, RawSpan, RawSpanMut, Route, Span, SpanMut};
pub use status::{Selector, Status};
pub use threads::{Guard, Lock};
pub use watchers::Watch;
pub use window::{
    Access, Action, Completion, Created, Flavor, LockKind, Shape, Shortcut, Update, WindowId,
};
