//! Windows: memory that the other ranks of a communicator read, write and update, with no call by its owner.
//!
//! The rank that makes an access is its *origin*, and the owner of the memory its *target*. Everything works over frames
//! alone, which the target serves in any call or on its progress thread. Loads and stores, the kernel's copy and RDMA only
//! make it faster.
//!
//! | File | Job |
//! |---|---|
//! | `calls`, `create`, `shortcut` | what the faces call; the first two may block |
//! | `access`, `select` | what an access is, and which path it takes |
//! | `origin`, `target`, `record` | the two ends of an access that needs a transport, and what passes between them |
//! | `memory`, `regions` | an access by the processor, and the bytes that may be accessed |
//! | `locks`, `locking` | the locks in shared memory, and who holds or waits for them |
//! | `state`, `link` | what a rank keeps of its windows, and for each peer in use |

mod access;
mod calls;
mod create;
mod link;
mod locking;
mod locks;
mod memory;
mod origin;
mod record;
mod regions;
mod select;
mod shortcut;
mod state;
mod target;

pub use self::access::{Access, Action, Need, Shape, Update};
pub use self::calls::Completion;
pub use self::create::{Created, Flavor};
pub use self::locks::LockKind;
pub use self::record::is_for_window;
pub use self::shortcut::Shortcut;
pub use self::state::{WindowId, Windows};
#[cfg(test)]
pub use self::{create::Plan, origin::Operation};
