//! Datatypes: a layout of the engine, with what the standard adds to it.

mod build;
mod definition;
mod derived;
pub mod external;
mod predefined;
mod signature;
mod stripes;

pub use definition::{Combiner, Contents, Type, Word};
pub use derived::duplicate;
pub use predefined::{PREDEFINED_TYPES, named, predefined};
pub use stripes::Stripes;
