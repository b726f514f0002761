//! The functions of `functions.txt`, in one file for each area.

pub mod abi;
pub mod attribute;
pub mod buffered;
pub mod cart;
pub mod collective;
pub mod communicator;
pub mod constructor;
pub mod datatype;
pub mod environment;
pub mod error;
pub mod generalized;
pub mod graph;
pub mod group;
pub mod handle;
pub mod info;
pub mod memory;
pub mod neighbor;
pub mod pack;
pub mod persistent;
pub mod point;
pub mod probe;
pub mod reduction;
pub mod request;
pub mod status;
pub mod time;
