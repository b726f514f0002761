//! One file that all ranks read and write, behind both the Rust and the C face. Internal to rmpi.
//!
//! No call writes a byte that it was not given. To read, patch and write back would be faster for small pieces, but it
//! overwrites what other ranks write meanwhile. So there are no file locks either, except in MPI's atomic mode.
//!
//! Start at [`File`]. A rank moves its own data in `independent.rs`, and all ranks together in `two_phase.rs`.

mod coverage;
mod disk;
mod error;
mod file;
mod group;
mod hints;
mod independent;
mod open;
mod region;
mod replacement;
mod two_phase;

pub use disk::Mode;
pub use error::{Cause, Error, FileError, Result};
pub use file::{File, delete};
pub use group::{Group, Verdict};
pub use hints::Hints;
pub use region::{Access, Data, Region};
pub use replacement::Replacement;
