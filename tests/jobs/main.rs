//! Whole jobs. The tests that need a rig or a package are marked as ignored, and `tests/run` runs them.

mod api;
mod c;
mod c_defaults;
mod diagnosis;
mod files;
mod guests;
mod harness;
mod hosts;
mod imports;
mod in_node;
mod joining;
mod launch;
mod memory;
mod mpich;
mod owned;
mod programs;
mod rdma;
mod schedulers;
mod scripts;
mod sites;
mod survey;
mod threads;
mod values;
mod windows;
mod wrappers;
