//! Registers users' memory for RDMA, a chunk at a time and within the memory-lock limit.
//!
//! Nothing is cached by address: after a free, a registration points at the old pages and delivers wrong data without
//! a word. Only memory whose owner says when it goes away stays registered.

use std::collections::BTreeMap;
use std::io;

use super::device::{Access, Device, Region};
use super::endpoint::{PAGE_BYTES, lock_failure, locked_bytes};
use crate::tuning::{BULK_BUDGET_BYTES, BULK_CHUNK_BYTES, MAX_BULK_BYTES, VERBS_EAGER_BYTES};
use crate::{Bulk, RawSpan};

/// What memory is registered for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// For a sender to write to.
    Window,
    /// To read a whole message into.
    Get,
    /// To write from.
    Put,
    /// For a receiver to read a whole message from, whenever its receive is posted.
    Share,
}

/// A registered start of some memory.
pub struct Chunk {
    pub data: RawSpan,
    pub region: Region,
    pub lease: Lease,
}

/// What to give to [`Registry::release`].
pub struct Lease {
    pub purpose: Purpose,
    /// The registration and what it counts for, unless the memory is kept registered.
    own: Option<(Region, usize)>,
}

pub struct Registry {
    /// By address, with their lengths.
    kept: BTreeMap<usize, (usize, Region)>,
    /// Those, and what the endpoint needs.
    locked_bytes: usize,
    /// Bytes leased, by purpose. Receiving and sending each have a budget, so that neither waits for the other.
    leased: [usize; 4],
    lock_limit: Option<usize>,
    max_message_bytes: usize,
}

impl Registry {
    pub fn new(device: &impl Device, connections: usize) -> Self {
        let facts = device.facts();
        let max_message_bytes = facts.max_message_bytes.min(MAX_BULK_BYTES);
        Self {
            kept: BTreeMap::new(),
            locked_bytes: locked_bytes(connections),
            leased: [0; 4],
            lock_limit: facts.lock_limit,
            max_message_bytes,
        }
    }

    pub fn kept_region(&self, data: RawSpan) -> Option<Region> {
        let start = data.as_ptr().addr();
        let (first, (bytes, region)) = self.kept.range(..=start).next_back()?;
        (start + data.len() <= first + bytes).then_some(*region)
    }

    /// Registers as much of `data` as one transfer should carry, or says why not.
    pub fn acquire(
        &mut self,
        device: &mut impl Device,
        whole: RawSpan,
        purpose: Purpose,
    ) -> Result<Chunk, Bulk> {
        let (data, may_cut) = (
            whole.first(self.max_message_bytes),
            matches!(purpose, Purpose::Window | Purpose::Put),
        );
        if let Some(region) = self
            .kept_region(data)
            .filter(|_| may_cut || data.len() == whole.len())
        {
            return Ok(Chunk {
                data,
                region,
                lease: Lease { purpose, own: None },
            });
        }
        let spare = self
            .lock_limit
            .map_or(usize::MAX, |limit| limit.saturating_sub(self.locked_bytes));
        let (budget, [windows, gets, puts, shares]) =
            (BULK_BUDGET_BYTES.min(spare / 2), self.leased);
        // A share may never be read, so nothing waits for one, and shares leave an eighth of the budget for puts.
        let (room, used, access) = match purpose {
            Purpose::Window | Purpose::Get => (budget, windows + gets, Access::RemoteWrite),
            Purpose::Put => (budget.saturating_sub(shares), puts, Access::Read),
            Purpose::Share => (budget - budget / 8, puts + shares, Access::Read),
        };
        // Two chunks fit, so that one is registered while the other travels. The kernel counts whole pages.
        let longest = if may_cut { room / 2 } else { room }
            .saturating_sub(2 * PAGE_BYTES)
            .min(BULK_CHUNK_BYTES);
        let data = data.first(longest / PAGE_BYTES * PAGE_BYTES);
        // Registering little at a time costs more than copying.
        if data.len() < whole.len() && (!may_cut || longest < VERBS_EAGER_BYTES) || data.is_empty()
        {
            return Err(Bulk::Unavailable);
        }
        let cost = data.len() + 2 * PAGE_BYTES;
        if used + cost > room {
            return Err(Bulk::Full);
        }
        let region = device
            .register(data, access)
            .map_err(|_| Bulk::Unavailable)?;
        self.leased[purpose as usize] += cost;
        Ok(Chunk {
            data,
            region,
            lease: Lease {
                purpose,
                own: Some((region, cost)),
            },
        })
    }

    pub fn release(&mut self, device: &mut impl Device, lease: Lease) {
        if let Some((region, cost)) = lease.own {
            device.deregister(region);
            self.leased[lease.purpose as usize] -= cost;
        }
    }

    pub fn keep(&mut self, device: &mut impl Device, memory: RawSpan) -> io::Result<()> {
        let needed = self.locked_bytes + self.leased.iter().sum::<usize>() + memory.len();
        let region = device
            .register(memory, Access::RemoteWrite)
            .map_err(|error| lock_failure(needed, self.lock_limit, error))?;
        self.kept
            .insert(memory.as_ptr().addr(), (memory.len(), region));
        self.locked_bytes += memory.len();
        Ok(())
    }

    pub fn forget(&mut self, device: &mut impl Device, memory: RawSpan) {
        if let Some((bytes, region)) = self.kept.remove(&memory.as_ptr().addr()) {
            device.deregister(region);
            self.locked_bytes -= bytes;
        }
    }
}
