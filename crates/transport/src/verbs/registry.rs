//! Registers users' memory for RDMA, a chunk at a time and within the memory-lock limit.
//!
//! Nothing is cached by address: after a free, a registration points at the old pages and silently delivers wrong data.
//! Only pinned memory, whose owner says when it goes away, stays registered.

use std::collections::BTreeMap;
use std::io;

use rmpi_control::text;

use super::device::{Access, Device, MemoryRegion};
use crate::rma::Attempt;
use crate::span::{RawSpan, Span};
use crate::tuning::{
    MAX_RMA_BYTES, REGISTRATION_BUDGET_BYTES, REGISTRATION_CHUNK_BYTES, VERBS_EAGER_BYTES,
};

pub const PAGE_BYTES: usize = 4096;

/// What memory is registered for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// For a sender to write to.
    Target,
    /// To read a whole message into.
    Get,
    /// To write from.
    Put,
    /// For a receiver to read a whole message from, whenever its receive is posted.
    Source,
}

/// The registered start of some memory.
pub struct Chunk {
    pub data: RawSpan,
    pub keys: MemoryRegion,
    pub registration: Registration,
}

/// What to give to [`Registry::release`].
pub struct Registration {
    pub purpose: Purpose,
    /// The memory region and the bytes that it counts for, unless the memory is pinned.
    own: Option<(MemoryRegion, usize)>,
}

pub struct Registry {
    /// By address, with their lengths.
    pinned: BTreeMap<usize, (usize, MemoryRegion)>,
    /// The pinned memory, and what the endpoint needs.
    locked_bytes: usize,
    /// By purpose. Receiving and sending each have a budget, so that neither waits for the other.
    registered_bytes: [usize; 4],
    lock_limit: Option<usize>,
    max_message_bytes: usize,
}

/// Says why a registration failed, and what to do.
pub fn lock_failure(needed: usize, limit: Option<usize>, error: io::Error) -> io::Error {
    let is_refusal = matches!(
        error.kind(),
        io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied
    );
    let Some(limit) = limit.filter(|_| is_refusal) else {
        return error;
    };
    io::Error::other(format!(
        "cannot lock {}: the limit is {}\n  Raise `ulimit -l` for ssh sessions and batch jobs on this node \
         (/etc/security/limits.conf), or pass --transport shm,tcp.",
        text::bytes(needed as u64),
        text::bytes(limit as u64),
    ))
}

impl Registry {
    /// `locked_bytes` of the limit are left to the endpoint.
    pub fn new(device: &impl Device, locked_bytes: usize) -> Self {
        let attributes = device.attributes();
        Self {
            pinned: BTreeMap::new(),
            locked_bytes,
            registered_bytes: [0; 4],
            lock_limit: attributes.lock_limit,
            max_message_bytes: attributes.max_message_bytes.min(MAX_RMA_BYTES),
        }
    }

    pub fn pinned_keys(&self, data: Span) -> Option<MemoryRegion> {
        let start = data.as_ptr().addr();
        let (first, (bytes, keys)) = self.pinned.range(..=start).next_back()?;
        (start + data.len() <= first + bytes).then_some(*keys)
    }

    /// Registers as much of `whole` as one transfer should carry. A get and its source need all of it.
    pub fn acquire(
        &mut self,
        device: &mut impl Device,
        whole: RawSpan,
        purpose: Purpose,
    ) -> Attempt<Chunk> {
        let may_cut = matches!(purpose, Purpose::Target | Purpose::Put);
        let data = whole.first(self.max_message_bytes);
        if let Some(keys) = self
            .pinned_keys(data)
            .filter(|_| may_cut || data.len() == whole.len())
        {
            return Attempt::Ok(Chunk {
                data,
                keys,
                registration: Registration { purpose, own: None },
            });
        }
        let spare = self
            .lock_limit
            .map_or(usize::MAX, |limit| limit.saturating_sub(self.locked_bytes));
        let budget = REGISTRATION_BUDGET_BYTES.min(spare / 2);
        let [targets, gets, puts, sources] = self.registered_bytes;
        // A source stays registered until its receive is posted, which may be never. So sources leave an eighth of the
        // budget to puts, and a put never waits for a source.
        let (room, used, access) = match purpose {
            Purpose::Target | Purpose::Get => (budget, targets + gets, Access::RemoteWrite),
            Purpose::Put => (budget.saturating_sub(sources), puts, Access::Read),
            Purpose::Source => (budget - budget / 8, puts + sources, Access::Read),
        };
        // Two chunks fit, so that one is registered while the other travels. The kernel counts whole pages.
        let longest = if may_cut { room / 2 } else { room }
            .saturating_sub(2 * PAGE_BYTES)
            .min(REGISTRATION_CHUNK_BYTES);
        let data = data.first(longest / PAGE_BYTES * PAGE_BYTES);
        // Registering little at a time costs more than copying.
        if data.len() < whole.len() && (!may_cut || longest < VERBS_EAGER_BYTES) || data.is_empty()
        {
            return Attempt::Unavailable;
        }
        let cost = data.len() + 2 * PAGE_BYTES;
        if used + cost > room {
            return Attempt::Full;
        }
        let Ok(keys) = device.register(data, access) else {
            return Attempt::Unavailable;
        };
        self.registered_bytes[purpose as usize] += cost;
        Attempt::Ok(Chunk {
            data,
            keys,
            registration: Registration {
                purpose,
                own: Some((keys, cost)),
            },
        })
    }

    pub fn release(&mut self, device: &mut impl Device, registration: Registration) {
        if let Some((keys, cost)) = registration.own {
            device.deregister(keys);
            self.registered_bytes[registration.purpose as usize] -= cost;
        }
    }

    pub fn pin(&mut self, device: &mut impl Device, memory: RawSpan) -> io::Result<()> {
        let needed = self.locked_bytes + self.registered_bytes.iter().sum::<usize>() + memory.len();
        let keys = device
            .register(memory, Access::RemoteWrite)
            .map_err(|error| lock_failure(needed, self.lock_limit, error))?;
        self.pinned
            .insert(memory.as_ptr().addr(), (memory.len(), keys));
        self.locked_bytes += memory.len();
        Ok(())
    }

    pub fn unpin(&mut self, device: &mut impl Device, memory: RawSpan) {
        if let Some((bytes, keys)) = self.pinned.remove(&memory.as_ptr().addr()) {
            device.deregister(keys);
            self.locked_bytes -= bytes;
        }
    }
}
