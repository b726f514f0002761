//! Communicators: groups of ranks, each with a matching context of its own.

mod communicator;
mod contexts;
mod create;
mod group;

pub use self::communicator::Communicator;
pub use self::contexts::Contexts;
pub use self::group::Group;
