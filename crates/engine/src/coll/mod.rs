//! Collectives, one to a file, each written as [`primitives::Steps`] of point-to-point messages. [`select`] chooses
//! among a collective's algorithms. The ranks of a node can do without messages: see [`in_node`] and [`slices`].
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
//! - Yew, Tzeng and Lawrie, "Distributing hot-spot addressing in large-scale multiprocessors", 1987.

pub mod allgather;
pub mod allreduce;
pub mod alltoall;
mod areas;
pub mod barrier;
pub mod broadcast;
mod bruck;
mod doubling;
mod driver;
mod earning;
pub mod gather;
mod halving;
pub mod in_node;
mod meeting;
mod plan;
mod primitives;
pub mod reduce;
mod reduce_scatter;
mod scan;
pub mod scatter;
mod schedule;
mod select;
mod signature;
pub mod slices;
mod sparse;
mod step;
mod teams;
mod tree;
mod workspace;

pub use self::areas::Areas;
pub use self::driver::{Blocking, Mode, NonBlocking};
pub(crate) use self::plan::Contribution;
pub use self::plan::Schedule;
pub use self::primitives::Steps;
pub(crate) use self::select::{Algorithm, algorithm};
pub use self::signature::{Parts, Run, Signature};
pub(crate) use self::teams::Teams;
pub(crate) use self::tree::{Subtree, distances};
pub use self::workspace::Workspace;
use crate::envelope::Collective;
