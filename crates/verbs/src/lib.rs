//! libibverbs, and the probing of RDMA ports. Internal to rmpi: nothing here is a stable interface.
//!
//! Ranks and `rmpirun --check` share this, so that the check cannot pass a port on which a job would fail.

// This code runs inside the user's process, which may trap floating-point exceptions or read their flags.
#![cfg_attr(not(test), deny(clippy::float_arithmetic, clippy::cast_precision_loss))]

mod address;
mod context;
pub mod health;
mod library;
pub mod ports;
mod probe;
pub mod sys;

pub use self::address::Address;
pub use self::context::{Context, done, made};
pub use self::library::Library;
pub use self::probe::{Probe, Unusable, candidates, lock_failure, probe};

/// This crate's part of the protocols' identifier. Agents and ranks exchange its types.
pub const SOURCE_HASH: &str = env!("RMPI_SOURCE_HASH");
