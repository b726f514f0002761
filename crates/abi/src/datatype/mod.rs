//! Datatypes: a layout of the engine, with what the standard adds to it.

mod definition;
mod derived;
mod predefined;

pub use definition::Type;
pub use derived::{Block, Padding, listed, resized, strided};
pub use predefined::{PREDEFINED_TYPES, predefined};
