//! Message passing between the ranks of a parallel job, in the manner of MPI.
//!
//! A program calls [`run`], and is started once for each rank by `rmpirun`. Tests use [`local`], which runs the ranks
//! as threads. Either way each rank gets a [`Comm`], and that has all the calls.
//!
//! ```
//! use rmpi::{Tag, op::Sum};
//!
//! let totals = rmpi::local(4, |world| {
//!     let (next, previous) = ((world.rank() + 1) % 4, (world.rank() + 3) % 4);
//!     let mut got = [0];
//!     world.sendrecv(next, &[world.rank()], previous, &mut got, Tag(0))?;
//!     world.allreduce_one(got[0], Sum)
//! })?;
//! assert_eq!(totals, [6; 4]);
//! # Ok::<(), rmpi::Error>(())
//! ```
//!
//! Slices hold any [`Pod`] type and are sent as they lie in memory. Values are anything that serde can encode.

mod access;
mod buffer;
mod collective;
mod comm;
mod error;
mod file;
mod grid;
mod job;
mod node_slice;
pub mod op;
mod pending;
mod pieces;
pub mod pod;
mod point;
mod rdma;
mod scope;
mod transfer;
mod trial;
mod value;
mod view;
mod window;

pub use access::{Access, AnyThread, OneThread};
pub use buffer::Buffer;
#[doc(no_inline)]
pub use bytemuck::Pod;
pub use comm::{Comm, Route, SharedComm};
pub use error::{Error, Result};
pub use file::{Block, File};
pub use grid::Grid;
pub use job::{local, local_within, run, try_local};
pub use node_slice::NodeSlice;
pub use op::Located;
pub use pending::{Pending, wait_any, wait_any_for};
pub use point::{Any, Source, Status, Tag, TagFilter};
pub use rdma::RdmaStatistics;
#[doc(inline)]
pub use rmpi_engine::ErrorKind;
pub use scope::{Request, Scope};
pub use transfer::{Owned, OwnedMut, SharedTransfer, Transfer};
pub use value::SelfDescribing;
pub use view::{View, ViewMut};
pub use window::{Counter, Epoch, Target, Window};
