//! Datatypes: a layout of the engine, with what the standard adds to it.

mod definition;
mod derived;
pub mod external;
mod predefined;
mod signature;
mod stripes;

pub use definition::{Combiner, Contents, Type};
pub use derived::{Block, Dimension, Padding, array, duplicate, listed, resized, strided};
pub use predefined::{PREDEFINED_TYPES, named, predefined};
pub use stripes::Stripes;
