//! Runs the verbs protocols that ship on simulated adapters.

mod adapter;
#[cfg(test)]
mod cluster;
#[cfg(feature = "simulator")]
pub mod fuzz;
#[cfg(feature = "simulator")]
pub mod job;
mod models;
