//! Runs the verbs protocols that ship on simulated adapters.

pub mod adapter;
#[cfg(test)]
mod cluster;
pub mod fabric;
#[cfg(feature = "simulator")]
pub mod fuzz;
#[cfg(feature = "simulator")]
pub mod job;
pub mod models;
#[cfg(test)]
mod tests;
