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
use std::time::Duration;

use rmpi_control::message::RdmaSummary;
use rmpi_control::system;
use rmpi_verbs::lock_failure;
use slab::Slab;

use self::cache::Cache;
pub use self::cache::Checked;
use self::costs::Costs;
use super::device::{Access, Device, MemoryRegion};
use crate::span::RawSpan;
use crate::tuning::{CACHE_ENTRIES, CHUNKS_UNDER_WAY, SAMPLES};

/// One use of a registration, which must be given to [`Registry::release`].
#[must_use]
pub struct Reference {
    id: usize,
    /// Whether it is for all the registration's pages.
    is_whole: bool,
    pub keys: MemoryRegion,
}

struct Registration {
    keys: MemoryRegion,
    pages: Range<usize>,
    /// Its references, and one more while it is cached or pinned.
    holders: usize,
    /// The references for all its pages. While there is one, the program may not unmap any of them.
    whole_references: usize,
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
        cache_veto: Option<&str>,
        lock_limit: Option<usize>,
        endpoint_bytes: usize,
    ) -> Self {
        Self {
            registrations: Slab::new(),
            pinned: BTreeMap::new(),
            cache: cache_veto.map_or_else(Cache::new, |reason| Err(reason.into())),
            costs,
            page_bytes: system::page_bytes(),
            lock_limit,
            endpoint_bytes,
            registered_bytes: 0,
            counts: RdmaSummary::default(),
        }
    }

    /// Times the system call of a cache hit. With some kernels it takes as long as copying 30 KiB.
    pub fn measure_check(&mut self, clock: &dyn Fn() -> Duration) {
        let Ok(cache) = &self.cache else { return };
        let start = std::ptr::from_ref(cache).addr() & !(self.page_bytes - 1);
        let times = (0..SAMPLES).map(|_| {
            let before = clock();
            cache.check(start..start + self.page_bytes);
            clock() - before
        });
        self.costs.note_check(times.min().unwrap_or_default());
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
    ) -> io::Result<Reference> {
        let keys = device
            .register(pages.clone(), access)
            .inspect_err(|_| self.counts.failed_registrations += 1)?;
        self.counts.registrations += 1;
        self.registered_bytes += pages.len();
        let id = self.registrations.insert(Registration {
            keys,
            pages,
            holders: 1,
            whole_references: 0,
        });
        Ok(Reference {
            id,
            is_whole: false,
            keys,
        })
    }

    fn refer(&mut self, id: usize, is_whole: bool) -> Reference {
        let registration = &mut self.registrations[id];
        registration.holders += 1;
        registration.whole_references += usize::from(is_whole);
        Reference {
            id,
            is_whole,
            keys: registration.keys,
        }
    }

    /// Another reference to the same registration.
    pub fn share(&mut self, reference: &Reference) -> Reference {
        self.refer(reference.id, false)
    }

    pub fn release(&mut self, device: &mut impl Device, reference: Reference) {
        self.registrations[reference.id].whole_references -= usize::from(reference.is_whole);
        self.let_go(device, reference.id);
    }

    fn let_go(&mut self, device: &mut impl Device, id: usize) {
        self.registrations[id].holders -= 1;
        if self.registrations[id].holders == 0 {
            let Registration { keys, pages, .. } = self.registrations.remove(id);
            device.deregister(keys);
            self.registered_bytes -= pages.len();
        }
    }

    /// A registration of all of `memory` that outlasts this use, if it is pinned or cached, or is due to be cached.
    pub fn lasting(&mut self, device: &mut impl Device, memory: RawSpan) -> Option<Reference> {
        self.lasting_among(device, memory, &Checked::default())
    }

    /// Makes one system call for all of `buffers`, which is enough if they lie in one mapping. The result holds only
    /// for buffers that the program had handed over before this call.
    pub fn check(&self, buffers: impl Iterator<Item = RawSpan>) -> Checked {
        let hull = buffers
            .map(|buffer| self.pages(buffer))
            .reduce(|hull, pages| hull.start.min(pages.start)..hull.end.max(pages.end));
        match (&self.cache, hull) {
            (Ok(cache), Some(hull)) if cache.len() > 0 => cache.check(hull),
            _ => Checked::default(),
        }
    }

    /// [`Self::lasting`] for one of the buffers of [`Self::check`].
    pub fn lasting_among(
        &mut self,
        device: &mut impl Device,
        memory: RawSpan,
        checked: &Checked,
    ) -> Option<Reference> {
        let pages = self.pages(memory);
        let start = memory.as_ptr().addr();
        let pinned = self.pinned.range(..=start).next_back();
        let found = match pinned {
            Some((_, &(end, id))) if start + memory.len() <= end => Some(id),
            // The program may not unmap a buffer while rmpi has it. So the kernel need not be asked again if it has been
            // since this buffer was handed over, or for a transfer of the same pages that is still under way.
            _ => self.cache.as_mut().ok()?.find(&pages, |id| {
                checked.covers(&pages) || self.registrations[id].whole_references > 0
            }),
        };
        let reference = match found {
            Some(id) => {
                self.counts.cache_hits += 1;
                Some(self.refer(id, self.registrations[id].pages == pages))
            }
            None => {
                self.counts.cache_misses += 1;
                self.admit(device, pages)
            }
        };
        self.release_dropped(device);
        reference
    }

    /// Counts a use of `pages`, and caches them if they have had enough.
    fn admit(&mut self, device: &mut impl Device, pages: Range<usize>) -> Option<Reference> {
        let uses = self.costs.uses_to_cache(pages.len());
        if !self.cache.as_mut().ok()?.is_due(&pages, uses) {
            return None;
        }
        let reference = self.cache_pages(device, pages.clone(), uses);
        if reference.is_none() {
            self.cache.as_mut().ok()?.back_off(&pages);
        }
        reference
    }

    fn cache_pages(
        &mut self,
        device: &mut impl Device,
        pages: Range<usize>,
        uses: u32,
    ) -> Option<Reference> {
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
        let reference = self.register(device, pages.clone(), Access::Lasting).ok()?;
        self.cache
            .as_mut()
            .ok()?
            .insert(pages, parts, reference.id, uses);
        Some(self.share(&reference))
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
    ) -> Option<Reference> {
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
        let reference = self
            .register(device, pages, Access::Lasting)
            .map_err(|error| lock_failure(needed, self.lock_limit, error))?;
        let start = memory.as_ptr().addr();
        self.pinned
            .insert(start, (start + memory.len(), reference.id));
        Ok(())
    }

    pub fn unpin(&mut self, device: &mut impl Device, memory: RawSpan) {
        if let Some((_, id)) = self.pinned.remove(&memory.as_ptr().addr()) {
            self.let_go(device, id);
        }
    }

    /// How many references have not been released.
    #[cfg(test)]
    pub fn references(&self) -> usize {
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
