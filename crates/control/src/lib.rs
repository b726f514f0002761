//! The control plane that ranks and the launcher share. Internal to rmpi: nothing here is a stable interface, except
//! the bytes of [`message`].

pub mod bootstrap;
pub mod codec;
pub mod diagnosis;
pub mod framing;
pub mod gate;
pub mod message;
pub mod network;
mod pmi;
pub mod ports;
pub mod roster;
pub mod settings;
pub mod supervisor;
pub mod system;
pub mod termination;
pub mod text;

/// The most ranks in a job. It bounds what a host list may expand to, and a rank fits in 20 bits.
pub const MAX_RANKS: usize = 1_000_000;
/// The most ranks on a node, where a rank is known by 16 bits.
pub const MAX_LOCAL_RANKS: usize = u16::MAX as usize;
