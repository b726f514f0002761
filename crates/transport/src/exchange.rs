//! How ranks learn each other's addresses at start-up.

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::codec;
use serde::{Serialize, de::DeserializeOwned};

use crate::fault::Fault;

/// Ranks of different releases may differ in every layout, so they must not meet. The suffix tells apart the wire
/// formats of one version number.
pub const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), "+4");

/// Publishes this rank's address record, and returns every rank's.
pub fn exchange<T: Serialize + DeserializeOwned>(
    bootstrap: &mut Bootstrap,
    topic: &str,
    mine: &T,
) -> Result<Vec<T>, Fault> {
    let records = bootstrap.exchange(topic, codec::encode(mine)?)?;
    records
        .iter()
        .map(|record| codec::decode(record).map_err(|_| mixed_releases()))
        .collect()
}

pub fn mixed_releases() -> Fault {
    format!(
        "the ranks were built with different releases of rmpi (this one with {RELEASE})\n  \
         Rebuild the program on every node."
    )
    .into()
}
