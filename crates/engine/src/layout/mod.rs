//! Where the bytes of a message lie in memory: one block, or nested strides and lists.
//!
//! A layout is stored as it was described, so a vector of 100 million blocks takes a few words. Its *packed* bytes are
//! those of its blocks, in order and without the gaps. [`SendBuffer`] and [`RecvBuffer`] place a layout at an address,
//! and copy any range of the packed bytes.

mod buffer;
mod copy;
mod stripes;
#[cfg(test)]
mod tests;
mod tree;

pub use buffer::{RecvBuffer, SendBuffer};
pub use stripes::{Stripe, Stripes};
pub use tree::Layout;
