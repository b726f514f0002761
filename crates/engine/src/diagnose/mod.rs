//! What a rank can tell of a program's mistakes: what it waits for, collectives that do not match, and its timeline.

mod mismatch;
mod sites;
mod trace;
mod waiting;

pub use self::mismatch::{Mismatches, Strays};
pub use self::trace::Trace;
pub use self::waiting::Awaited;
pub use sites::Sites;
