//! `rdma-sys` 0.3.0 asks for bindgen 0.59, which panics with libclang 16 and later. Patched in under that version
//! number, this crate gives it a current bindgen instead.

pub use current::*;
