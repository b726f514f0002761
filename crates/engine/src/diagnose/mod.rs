//! What a rank can tell of a program's mistakes: what it waits for, collectives that do not match, and its timeline.

mod call_note;
mod mismatch;
mod polling;
mod profile;
mod trace;
mod waiting;

pub use self::call_note::CallNote;
pub use self::mismatch::{Mismatches, Strays};
pub use self::polling::Prospect;
pub use self::profile::Profile;
pub use self::trace::{Trace, TracedCall};
use crate::threads::Census;

/// What a rank keeps to answer its agent's queries.
#[derive(Default)]
pub struct Diagnosis {
    pub polling: polling::Polling,
    pub census: Census,
    /// Finds the site of this thread's current call.
    pub locator: Option<fn() -> Option<String>>,
    /// Why an operation could not start, while the program has not been told.
    pub not_started: Option<String>,
    /// Whether the rank is in the closing barrier.
    pub is_closing: bool,
}
