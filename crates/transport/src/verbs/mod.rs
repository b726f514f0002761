//! Frames over InfiniBand or RoCE.
//!
//! One UD queue pair reaches every rank, so a job's size costs no connections. A busy peer is promoted to RC, which
//! needs no ACKs in software and can read long messages in place. The device and the clock are parameters, so the
//! simulator runs the very code that ships.
//!
//! | Files | Job |
//! |---|---|
//! | `transport`, `poll` | the contract, and one turn of it |
//! | `message`, `lane` | the kinds of message, and sending one |
//! | `datagram`, `reliable` | UD, made reliable |
//! | `connection`, `credit` | RC: opening, closing and flow control |
//! | `source`, `get` | the two ends of a long message |
//! | `memory` | registration, its cache and its costs |
//! | `state`, `peer`, `transfer` | the records that those share |
//! | `open`, `path` | the choice of a fabric and a port |
//! | `endpoint`, `pool`, `device`, `ibverbs` | queues and registered slots, down to libibverbs |

mod connection;
mod credit;
mod datagram;
mod device;
mod endpoint;
mod get;
mod ibverbs;
mod lane;
#[cfg(feature = "verbs")]
mod linked;
mod memory;
mod message;
mod open;
mod path;
mod peer;
mod poll;
mod pool;
mod reliable;
#[cfg(any(test, feature = "simulator"))]
pub mod simulator;
mod source;
mod state;
mod transfer;
mod transport;

pub use self::open::Opening;
