//! Collectives, one to a file, each written as [`primitives::Steps`] of point-to-point messages. [`select`] chooses
//! among a collective's algorithms.
//!
//! Every reduction evaluates one tree, whatever its algorithm, so the bits of a result depend only on the number of
//! ranks. With 6 ranks the sum is ((r0 + r1) + (r2 + r3)) + (r4 + r5): the ranks are split at the largest power of two
//! below their number, lower ranks on the left.
//!
//! The files cite these papers:
//!
//! - Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for all-to-all communications in multiport
//!   message-passing systems", 1997.
//! - Rabenseifner, "Optimization of collective reduction operations", 2004.
//! - Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction and scan", 2009.
//! - Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in MPICH", 2005.

pub mod allgather;
pub mod allreduce;
pub mod alltoall;
pub mod barrier;
pub mod broadcast;
mod doubling;
mod driver;
pub mod gather;
mod halving;
mod primitives;
pub mod reduce;
mod reduce_scatter;
mod scan;
pub mod scatter;
mod schedule;
mod select;
mod sharing;
mod signature;
mod sparse;
mod step;
mod teams;
mod tree;
mod workspace;

pub use self::driver::{Blocking, Mode, NonBlocking};
pub use self::primitives::Steps;
pub use self::schedule::Schedule;
use self::select::{Algorithm, algorithm};
pub use self::signature::{Parts, Run, Signature};
use self::teams::Teams;
use self::tree::{Subtree, distances, reach};
pub use self::workspace::Workspace;
use crate::envelope::Collective;
