//! The exported functions, in one file for each area of the standard.

mod cart;
mod collective;
mod communicator;
mod datatype;
mod environment;
mod group;
mod memory;
mod point;
mod reduction;
mod request;
mod time;
