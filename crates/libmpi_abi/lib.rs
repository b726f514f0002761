//! `libmpi_abi.so`. It is a crate of its own, since Cargo does no link-time optimisation for one that is also a Rust library.

extern crate abi as _;
