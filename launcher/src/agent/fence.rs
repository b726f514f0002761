//! The fence of start-up: an allgather of the ranks' address records round the ring. A rank leaves the fence when it
//! has every rank's record.

use rmpi_control::bootstrap_server::BootstrapServer;
use rmpi_control::message::{AddressRecord, ToRank};

use super::ring::Ring;
use crate::protocol::{RingMessage, RingPosition, Start};

/// Records go to the ranks in batches of at least this many, so that the ranks wake seldom and no frame is too long.
const BATCH_RECORDS: usize = 4096;

pub struct Fence {
    position: RingPosition,
    local_size: usize,
    size: usize,
    /// The records of this node's ranks, until all of them have entered the fence.
    local_records: Vec<AddressRecord>,
    /// Records of the current fence that the local ranks have not been given yet.
    undelivered: Vec<AddressRecord>,
    /// How many records of the current fence the local ranks have been given.
    delivered: usize,
    has_delivered: bool,
}

impl Fence {
    pub fn new(start: &Start) -> Self {
        Self {
            position: start.position,
            local_size: start.ranks.len(),
            size: start.size,
            local_records: Vec::new(),
            undelivered: Vec::new(),
            delivered: 0,
            has_delivered: false,
        }
    }

    /// Whether the local ranks have been given any records. By then the program is known to use rmpi.
    pub fn has_delivered(&self) -> bool {
        self.has_delivered
    }

    /// Takes the record of one local rank.
    pub fn on_local_record(
        &mut self,
        record: AddressRecord,
        server: &mut BootstrapServer,
        ring: &mut Ring,
    ) {
        self.local_records.push(record);
        if self.local_records.len() == self.local_size {
            let records = std::mem::take(&mut self.local_records);
            self.on_records(self.position.node, records, server, ring);
        }
    }

    /// Takes the records of all the ranks on node `origin`.
    pub fn on_records(
        &mut self,
        origin: usize,
        records: Vec<AddressRecord>,
        server: &mut BootstrapServer,
        ring: &mut Ring,
    ) {
        // Forward before delivering: a local rank that leaves this fence may enter the next, and its new record must
        // not overtake these.
        if self.position.next() != origin {
            let records = records.clone();
            ring.send(RingMessage::AddressRecords { origin, records });
        }
        self.undelivered.extend(records);
        if self.undelivered.len() >= BATCH_RECORDS.min(self.size - self.delivered) {
            let batch = std::mem::take(&mut self.undelivered);
            self.delivered = (self.delivered + batch.len()) % self.size;
            self.has_delivered = true;
            server.broadcast(&ToRank::AddressRecords(batch));
        }
    }
}
