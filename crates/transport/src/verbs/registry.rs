//! Registers users' memory for RDMA, a chunk at a time and within the memory-lock limit.
//!
//! Nothing is cached by address: after a free, a registration points at the old pages and delivers wrong data without
//! a word. Only memory whose owner says when it goes away stays registered.

use std::collections::BTreeMap;
use std::io;

use super::device::{Access, Device, Region};
use super::endpoint::{PAGE_BYTES, lock_failure, locked_bytes};
use crate::tuning::{BULK_BUDGET_BYTES, MAX_PUT_BYTES};
use crate::{Put, Span};

/// A registered start of some memory.
pub struct Chunk {
    pub data: Span,
    pub region: Region,
    /// What to give to [`Registry::release`], unless the memory is kept registered.
    pub lease: Option<(Region, usize)>,
}

pub struct Registry {
    /// By address, with their lengths.
    kept: BTreeMap<usize, (usize, Region)>,
    /// Those, and what the endpoint needs.
    locked_bytes: usize,
    /// Bytes leased for receiving and for sending. Each has its own budget, so that neither waits for the other.
    leased: [usize; 2],
    lock_limit: Option<usize>,
    max_message_bytes: usize,
}

impl Registry {
    pub fn new(device: &impl Device, connections: usize) -> Self {
        let facts = device.facts();
        let max_message_bytes = facts.max_message_bytes.min(MAX_PUT_BYTES);
        Self {
            kept: BTreeMap::new(),
            locked_bytes: locked_bytes(connections),
            leased: [0; 2],
            lock_limit: facts.lock_limit,
            max_message_bytes,
        }
    }

    pub fn kept_region(&self, data: Span) -> Option<Region> {
        let start = data.as_ptr().addr();
        let (first, (bytes, region)) = self.kept.range(..=start).next_back()?;
        (start + data.len() <= first + bytes).then_some(*region)
    }

    /// Registers as much of `data` as one write should carry, or says why not.
    pub fn acquire(&mut self, device: &mut impl Device, data: Span, access: Access) -> Result<Chunk, Put> {
        let data = data.first(self.max_message_bytes);
        if let Some(region) = self.kept_region(data) {
            return Ok(Chunk { data, region, lease: None });
        }
        let spare = self.lock_limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.locked_bytes));
        let budget = BULK_BUDGET_BYTES.min(spare / 2);
        let data = data.first(budget / 4 / PAGE_BYTES * PAGE_BYTES);
        // The kernel counts whole pages.
        let (cost, leased) = (data.len() + 2 * PAGE_BYTES, &mut self.leased[usize::from(access == Access::Read)]);
        if data.is_empty() || *leased + cost > budget {
            return Err(if *leased > 0 { Put::Full } else { Put::Unavailable });
        }
        let region = device.register(data, access).map_err(|_| Put::Unavailable)?;
        *leased += cost;
        Ok(Chunk { data, region, lease: Some((region, cost)) })
    }

    pub fn release(&mut self, device: &mut impl Device, lease: Option<(Region, usize)>, access: Access) {
        if let Some((region, cost)) = lease {
            device.deregister(region);
            self.leased[usize::from(access == Access::Read)] -= cost;
        }
    }

    pub fn keep(&mut self, device: &mut impl Device, memory: Span) -> io::Result<()> {
        let needed = self.locked_bytes + memory.len();
        let region = device
            .register(memory, Access::RemoteWrite)
            .map_err(|error| lock_failure(needed, self.lock_limit, error))?;
        self.kept.insert(memory.as_ptr().addr(), (memory.len(), region));
        self.locked_bytes += memory.len();
        Ok(())
    }

    pub fn forget(&mut self, device: &mut impl Device, memory: Span) {
        if let Some((bytes, region)) = self.kept.remove(&memory.as_ptr().addr()) {
            device.deregister(region);
            self.locked_bytes -= bytes;
        }
    }
}
