//! What lets several threads use one rank. These are parts without knowledge of the engine, which `wait.rs` and
//! `progress_thread.rs` put to use.
//!
//! | File | Job |
//! |---|---|
//! | `lock` | the rank's one lock |
//! | `waiters`, `parker` | the blocked threads: one polls, and the others park |
//! | `sleep` | sleeping on descriptors, and the bell that ends that |
//! | `census` | whether any other thread of the process can still run |

mod census;
mod lock;
#[cfg(test)]
mod model;
mod parker;
mod sleep;
mod sync;
mod waiters;

pub use self::census::Census;
pub use self::lock::{Guard, Lock, Refusal};
pub use self::parker::Parker;
pub use self::sleep::{Bell, sleep};
pub use self::waiters::Waiters;
