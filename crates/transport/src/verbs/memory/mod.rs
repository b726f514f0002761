//! Registers the program's memory with the adapter, within the memory-lock limit.
//!
//! A registration pins pages. If the address then gets other pages, the adapter moves the old ones, and the data is
//! wrong with no error. So memory stays registered after its transfer only if its owner says when it goes (pinned
//! memory) or the kernel does (the [`cache`]). Any other is registered for one use, or copied.

mod cache;
pub mod costs;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use rmpi_control::message::RdmaSummary;
use rmpi_control::rdma::lock_failure;
use rmpi_control::system;
use slab::Slab;

use self::cache::Cache;
use self::costs::Costs;
use super::device::{Access, Device, MemoryRegion};
use crate::span::RawSpan;
use crate::tuning::{CACHE_ENTRIES, CHUNKS_UNDER_WAY};

/// One use of a registration, which must be given to [`Registry::release`].
#[must_use]
pub struct Lease {
    id: usize,
    pub keys: MemoryRegion,
}

struct Registration {
    keys: MemoryRegion,
    bytes: usize,
    /// Its leases, and one more while it is cached or pinned.
    holders: usize,
}

pub struct Registry {
    registrations: Slab<Registration>,
    /// By their first address: the end and the registration.
    pinned: BTreeMap<usize, (usize, usize)>,
    /// Or why there is none.
    cache: Result<Cache, String>,
    pub costs: Costs,
    page_bytes: usize,
    lock_limit: Option<usize>,
    /// What the endpoint has locked, and what all the registrations have.
    endpoint_bytes: usize,
    registered_bytes: usize,
    counts: RdmaSummary,
}

impl Registry {
    /// `endpoint_bytes` of the limit are taken already.
    pub fn new(
        costs: Costs,
        has_cache: bool,
        lock_limit: Option<usize>,
        endpoint_bytes: usize,
    ) -> Self {
        Self {
            registrations: Slab::new(),
            pinned: BTreeMap::new(),
            cache: if has_cache {
                Cache::new()
            } else {
                Err("RMPI_REG_CACHE is 0".into())
            },
            costs,
            page_bytes: system::page_bytes(),
            lock_limit,
            endpoint_bytes,
            registered_bytes: 0,
            counts: RdmaSummary::default(),
        }
    }

    /// The kernel pins, and counts, whole pages.
    fn pages(&self, memory: RawSpan) -> Range<usize> {
        let start = memory.as_ptr().expose_provenance();
        start & !(self.page_bytes - 1)..(start + memory.len()).next_multiple_of(self.page_bytes)
    }

    /// What the lock limit leaves for the program's memory.
    fn budget(&self) -> usize {
        self.lock_limit.map_or(usize::MAX, |limit| {
            limit.saturating_sub(self.endpoint_bytes)
        })
    }

    fn register(
        &mut self,
        device: &mut impl Device,
        pages: Range<usize>,
        access: Access,
    ) -> io::Result<Lease> {
        let bytes = pages.len();
        let keys = device
            .register(pages, access)
            .inspect_err(|_| self.counts.failed_registrations += 1)?;
        self.counts.registrations += 1;
        self.registered_bytes += bytes;
        let id = self.registrations.insert(Registration {
            keys,
            bytes,
            holders: 1,
        });
        Ok(Lease { id, keys })
    }

    fn lease(&mut self, id: usize) -> Lease {
        let registration = &mut self.registrations[id];
        registration.holders += 1;
        Lease {
            id,
            keys: registration.keys,
        }
    }

    /// Another lease of the same registration.
    pub fn share(&mut self, lease: &Lease) -> Lease {
        self.lease(lease.id)
    }

    pub fn release(&mut self, device: &mut impl Device, lease: Lease) {
        self.let_go(device, lease.id);
    }

    fn let_go(&mut self, device: &mut impl Device, id: usize) {
        self.registrations[id].holders -= 1;
        if self.registrations[id].holders == 0 {
            let Registration { keys, bytes, .. } = self.registrations.remove(id);
            device.deregister(keys);
            self.registered_bytes -= bytes;
        }
    }

    /// A registration of all of `memory` that outlasts this use, if it is pinned or cached, or is due to be cached.
    pub fn lasting(&mut self, device: &mut impl Device, memory: RawSpan) -> Option<Lease> {
        let pages = self.pages(memory);
        let start = memory.as_ptr().addr();
        let pinned = self.pinned.range(..=start).next_back();
        let found = match pinned {
            Some((_, &(end, id))) if start + memory.len() <= end => Some(id),
            _ => self.cache.as_mut().ok()?.find(&pages),
        };
        let lease = match found {
            Some(id) => {
                self.counts.cache_hits += 1;
                Some(self.lease(id))
            }
            None => {
                self.counts.cache_misses += 1;
                self.admit(device, pages)
            }
        };
        self.release_dropped(device);
        lease
    }

    /// Counts a use of `pages`, and caches them if they have had enough.
    fn admit(&mut self, device: &mut impl Device, pages: Range<usize>) -> Option<Lease> {
        let uses = self.costs.uses_to_cache(pages.len());
        if !self.cache.as_mut().ok()?.is_due(&pages, uses) {
            return None;
        }
        let lease = self.cache_pages(device, pages.clone(), uses);
        if lease.is_none() {
            self.cache.as_mut().ok()?.back_off(&pages);
        }
        lease
    }

    fn cache_pages(
        &mut self,
        device: &mut impl Device,
        pages: Range<usize>,
        uses: u32,
    ) -> Option<Lease> {
        if pages.len() > self.budget() {
            self.counts.failed_registrations += 1;
            return None;
        }
        let parts = self.cache.as_mut().ok()?.watch(&pages)?;
        if !self.make_room(device, pages.len()) {
            self.counts.failed_registrations += 1;
            return None;
        }
        // Always for writing: a page that is pinned for reading may be the shared zero page, or copy-on-write, and so be
        // replaced at the program's next store.
        let lease = self.register(device, pages.clone(), Access::Lasting).ok()?;
        self.cache
            .as_mut()
            .ok()?
            .insert(pages, parts, lease.id, uses);
        Some(self.share(&lease))
    }

    /// Evicts from the cache until `bytes` more fit, and says whether they do.
    fn make_room(&mut self, device: &mut impl Device, bytes: usize) -> bool {
        loop {
            self.release_dropped(device);
            let fits = self.registered_bytes + bytes <= self.budget();
            let Ok(cache) = &mut self.cache else {
                return fits;
            };
            if fits && cache.len() < CACHE_ENTRIES
                || !cache.evict(|id| self.registrations[id].holders == 1)
            {
                return fits;
            }
        }
    }

    fn release_dropped(&mut self, device: &mut impl Device) {
        while let Some(id) = self.cache.as_mut().ok().and_then(|it| it.dropped.pop()) {
            self.let_go(device, id);
        }
    }

    /// Unpins what the program has unmapped, so that the memory is really free.
    #[inline]
    pub fn tidy(&mut self, device: &mut impl Device) {
        if let Ok(cache) = &mut self.cache
            && cache.has_changes()
        {
            cache.take_changes();
            self.release_dropped(device);
        }
    }

    /// In what chunks to register a message of `bytes` for one use, unless copying is faster. Those of a send and of a
    /// receive must fit beside what is registered now.
    pub fn chunk_bytes(&mut self, bytes: usize) -> Option<usize> {
        let free = self.budget().saturating_sub(self.registered_bytes);
        self.costs
            .chunk_bytes(bytes, free / (2 * CHUNKS_UNDER_WAY + 1))
    }

    /// Registers `memory` for one transfer, if the limit and the adapter allow.
    pub fn once(
        &mut self,
        device: &mut impl Device,
        memory: RawSpan,
        access: Access,
    ) -> Option<Lease> {
        let pages = self.pages(memory);
        if self.registered_bytes + pages.len() > self.budget() {
            self.counts.failed_registrations += 1;
            return None;
        }
        self.register(device, pages, access).ok()
    }

    pub fn pin(&mut self, device: &mut impl Device, memory: RawSpan) -> io::Result<()> {
        let pages = self.pages(memory);
        // Even without room the kernel decides, since root has no limit.
        self.make_room(device, pages.len());
        let needed = self.endpoint_bytes + self.registered_bytes + pages.len();
        let lease = self
            .register(device, pages, Access::Lasting)
            .map_err(|error| lock_failure(needed, self.lock_limit, error))?;
        let start = memory.as_ptr().addr();
        self.pinned.insert(start, (start + memory.len(), lease.id));
        Ok(())
    }

    pub fn unpin(&mut self, device: &mut impl Device, memory: RawSpan) {
        if let Some((_, id)) = self.pinned.remove(&memory.as_ptr().addr()) {
            self.let_go(device, id);
        }
    }

    /// How many leases have not been released.
    #[cfg(test)]
    pub fn leases(&self) -> usize {
        let holders: usize = self.registrations.iter().map(|(_, it)| it.holders).sum();
        holders - self.pinned.len() - self.cache.as_ref().map_or(0, Cache::len)
    }

    /// The registry's part of a summary.
    pub fn summary(&self) -> RdmaSummary {
        RdmaSummary {
            cache_invalidations: self.cache.as_ref().map_or(0, |it| it.invalidations),
            cache_off: self.cache.as_ref().err().cloned(),
            registration_ns: (self.costs.register_ps + self.costs.deregister_ps) / 1000,
            registration_ns_per_mib: (self.costs.pin_ps_per_byte << 20) / 1000,
            lock_limit: self.lock_limit.map(|limit| limit as u64),
            ..self.counts.clone()
        }
    }
}
