//! Opening an RDMA port, and finding out whether a job can use it. Ranks and `rmpirun --check` share this, so that the
//! check cannot pass where a job would fail.

mod address;
mod context;
mod library;
mod probe;
pub mod sys;

pub use self::address::{Address, Overrides};
pub use self::context::{Context, done, made};
pub use self::library::Library;
pub use self::probe::{Probe, Unusable, candidates, lock_failure, probe};
