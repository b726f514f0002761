//! Communicators: groups of ranks, each with a matching context of its own.

mod communicator;
mod contexts;
mod create;
mod group;
mod keepers;

pub use self::communicator::{Communicator, Spread, Standing};
pub use self::contexts::{Contexts, Predefined};
#[cfg(any(test, feature = "simulator"))]
pub use self::group::Group;
pub use self::keepers::{Keeper, Keepers};
