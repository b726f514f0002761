//! `#[serde(with = "rmpi::pod")]` makes a `Vec` of plain data within a value cost a copy, and not a call for each element.
//!
//! ```
//! #[derive(serde::Serialize, serde::Deserialize, Default)]
//! struct Layer {
//!     name: String,
//!     #[serde(with = "rmpi::pod")]
//!     weights: Vec<f32>,
//! }
//!
//! rmpi::local(2, |world| {
//!     let mut layer = Layer::default();
//!     if world.rank() == 0 {
//!         layer.weights = vec![0.5; 1 << 20];
//!     }
//!     world.broadcast_value(0, &mut layer)?;
//!     assert!(layer.weights == vec![0.5; 1 << 20]);
//!     Ok(())
//! })?;
//! # Ok::<(), rmpi::Error>(())
//! ```

use serde::{Deserializer, Serializer, de};

use crate::Pod;

/// Writes the items' bytes, as they lie in memory.
pub fn serialize<T: Pod, S: Serializer>(items: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    const { assert!(size_of::<T>() > 0, "bytes cannot count items of no size") };
    serializer.serialize_bytes(bytemuck::cast_slice(items))
}

/// Reads them back.
pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let bytes: Vec<u8> = serde_bytes::deserialize(deserializer)?;
    if !bytes.len().is_multiple_of(size_of::<T>()) {
        let (len, name) = (bytes.len(), std::any::type_name::<T>());
        return Err(de::Error::custom(format_args!(
            "{len} bytes are no whole number of {name}"
        )));
    }
    // Only items that need no alignment can keep the allocation.
    Ok(bytemuck::try_cast_vec(bytes)
        .unwrap_or_else(|(_, bytes)| bytemuck::pod_collect_to_vec(&bytes)))
}
