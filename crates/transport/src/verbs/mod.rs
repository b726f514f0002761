//! Frames over InfiniBand or RoCE.
//!
//! One UD queue pair reaches every rank, so a job's size costs no connections. A busy peer is promoted to RC, which
//! needs no ACKs in software and can read long messages in place. The device and the clock are parameters, so the
//! simulator runs the very code that ships.
//!
//! | Files | Job |
//! |---|---|
//! | `transport` | the contract, on the parts below |
//! | `datagram`, `reliable` | UD, made reliable |
//! | `connection`, `credit` | RC: opening, closing and flow control |
//! | `reads`, `writes` | RDMA on memory that a peer has exposed or published |
//! | `memory` | registration, its cache and its costs |
//! | `message` | the kinds of message |
//! | `port` | what all parts use: the job, the endpoint and the clock |
//! | `open`, `path` | the choice of a fabric and a port |
//! | `endpoint`, `pool`, `device`, `ibverbs` | queues and registered slots, down to libibverbs |

mod connection;
mod credit;
mod datagram;
mod device;
mod endpoint;
mod ibverbs;
#[cfg(feature = "verbs")]
mod linked;
mod memory;
mod message;
mod open;
mod path;
mod pool;
mod port;
mod reads;
mod reliable;
#[cfg(any(test, feature = "simulator"))]
pub mod simulator;
mod transport;
mod writes;

pub use self::open::Opening;
