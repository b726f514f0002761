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

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserializer, Serializer, de};
use serde_bytes::{ByteBuf, Bytes};

use crate::Pod;

/// A decoder hands bytes over in a vector of its own. One of this length stays in a cache until it is copied on.
const CHUNK_BYTES: usize = 64 << 10;

/// Writes the items' bytes as they lie in memory, in chunks.
pub fn serialize<T: Pod, S: Serializer>(items: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    const { assert!(size_of::<T>() > 0, "bytes cannot count items of no size") };
    let chunks = items.chunks(CHUNK_BYTES.div_ceil(size_of::<T>()));
    serializer.collect_seq(chunks.map(|chunk| Bytes::new(bytemuck::cast_slice(chunk))))
}

/// Reads them back.
pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(Chunks(PhantomData))
}

struct Chunks<T>(PhantomData<T>);

impl<'de, T: Pod> de::Visitor<'de> for Chunks<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("chunks of bytes")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut chunks: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(bytes) = chunks.next_element::<ByteBuf>()? {
            if !bytes.len().is_multiple_of(size_of::<T>()) {
                let (len, name) = (bytes.len(), std::any::type_name::<T>());
                return Err(de::Error::custom(format_args!(
                    "{len} bytes are no whole number of {name}"
                )));
            }
            items.extend(
                bytes
                    .chunks_exact(size_of::<T>())
                    .map(bytemuck::pod_read_unaligned::<T>),
            );
        }
        items.shrink_to_fit();
        Ok(items)
    }
}
