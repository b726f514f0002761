//! Registers the program's memory with the adapter, within the memory-lock limit.
//!
//! A registration pins pages. If the address then gets other pages, the adapter moves the old ones, and the data is
//! wrong with no error. So memory stays registered after its transfer only in the [`cache`], which hears of
//! every such change. That holds for pinned memory too. Any other is registered for one use, or copied.

mod cache;
mod changes;
pub mod costs;
mod mappings;
mod rebind;
mod remap;
#[cfg(test)]
mod tests;
mod watch;
mod wrappers;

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
use self::wrappers::leaving_fork_alone;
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
    /// Its references, and one more while it is cached, and for each pin.
    holders: usize,
    /// The references for all its pages. While there is one, the program may not unmap any of them.
    whole_references: usize,
}

/// Memory that its owner wants to stay registered.
struct Pin {
    end: usize,
    /// Absent from when it has left the cache until its next use.
    registration: Option<usize>,
}

fn addresses(memory: RawSpan) -> Range<usize> {
    let start = memory.as_ptr().expose_provenance();
    start..start + memory.len()
}

pub struct Registry {
    registrations: Slab<Registration>,
    /// By their first address.
    pinned: BTreeMap<usize, Pin>,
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
    fn pages_of(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start & !(self.page_bytes - 1)..bytes.end.next_multiple_of(self.page_bytes)
    }

    fn pages(&self, memory: RawSpan) -> Range<usize> {
        self.pages_of(&addresses(memory))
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
        let keys = leaving_fork_alone(|| device.register(pages.clone(), access))
            .inspect_err(|_| self.counts.failed_registrations += 1)?;
        self.counts.registrations += 1;
        let pages = self.pages_of(&pages);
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

    pub fn release(&mut self, device: &mut impl Device, reference: Reference) {
        self.registrations[reference.id].whole_references -= usize::from(reference.is_whole);
        self.let_go(device, reference.id);
    }

    fn let_go(&mut self, device: &mut impl Device, id: usize) {
        self.registrations[id].holders -= 1;
        if self.registrations[id].holders == 0 {
            let Registration { keys, pages, .. } = self.registrations.remove(id);
            leaving_fork_alone(|| device.deregister(keys));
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
        let bytes = addresses(memory);
        let pin = self.pinned.range(..=bytes.start).next_back();
        let pin_start = pin.and_then(|(&start, pin)| (bytes.end <= pin.end).then_some(start));
        let pinned = pin_start.and(pin.and_then(|(_, pin)| pin.registration));
        // The program may not unmap a buffer while rmpi has it. So the kernel need not be asked again if it has been since
        // this buffer was handed over, or for a transfer of the same pages that is still under way. Nor can another thread
        // be in the middle of freeing pinned memory.
        let found = match &mut self.cache {
            Ok(cache) => cache.find(&pages, |id| {
                pinned == Some(id)
                    || checked.covers(&pages)
                    || self.registrations[id].whole_references > 0
            }),
            Err(_) => Some(pinned?),
        };
        let found = found.or_else(|| self.renew_pin(device, pin_start?));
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
        self.insert(device, pages, parts, uses).ok()
    }

    /// Registers `pages`, which the cache watches, and makes them an entry. See [`Cache::insert`].
    fn insert(
        &mut self,
        device: &mut impl Device,
        pages: Range<usize>,
        parts: Vec<Range<usize>>,
        debt: u32,
    ) -> io::Result<Reference> {
        // Always for writing: a page that is pinned for reading may be the shared zero page, or copy-on-write, and so be
        // replaced at the program's next store.
        let reference = self.register(device, pages.clone(), Access::Lasting)?;
        if let Ok(cache) = &mut self.cache {
            cache.insert(pages, parts, reference.id, debt);
            self.registrations[reference.id].holders += 1;
        }
        Ok(reference)
    }

    /// Evicts from the cache until `bytes` more fit, and says whether they do.
    fn make_room(&mut self, device: &mut impl Device, bytes: usize) -> bool {
        loop {
            self.release_dropped(device);
            let fits = self.registered_bytes + bytes <= self.budget();
            let Ok(cache) = &mut self.cache else {
                return fits;
            };
            if fits && cache.len() < CACHE_ENTRIES + self.pinned.len()
                || !cache.evict(|id| self.registrations[id].holders == 1)
            {
                return fits;
            }
        }
    }

    fn release_dropped(&mut self, device: &mut impl Device) {
        while let Some(id) = self.cache.as_mut().ok().and_then(|it| it.dropped.pop()) {
            // Its pins would only keep the old pages locked.
            if self.registrations[id].holders > 1 {
                let pins = self.pinned.values_mut();
                let released = pins.filter_map(|pin| pin.registration.take_if(|it| *it == id));
                self.registrations[id].holders -= released.count();
            }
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

    /// What a message of `bytes` would cost. The chunks of a send and of a receive must fit beside what is registered now.
    pub fn quote(&mut self, bytes: usize) -> crate::remote::Costs {
        let free = self.budget().saturating_sub(self.registered_bytes);
        self.costs.quote(bytes, free / (2 * CHUNKS_UNDER_WAY + 1))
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

    /// Registers just the bytes of a window, never through the cache: a peer may write to all that its key covers.
    pub fn window(&mut self, device: &mut impl Device, memory: RawSpan) -> Option<Reference> {
        // The pages at its ends are locked whole.
        let fits = self.make_room(device, self.pages(memory).len());
        self.counts.failed_registrations += u64::from(!fits);
        fits.then(|| {
            self.register(device, addresses(memory), Access::Window)
                .ok()
        })?
    }

    /// Caches `memory` at once, and keeps it from eviction until [`Self::unpin`]. If it cannot be cached, it stays ordinary
    /// memory.
    pub fn pin(&mut self, device: &mut impl Device, memory: RawSpan) -> io::Result<()> {
        self.unpin(device, memory);
        self.hold(device, addresses(memory)).map(drop)
    }

    /// Pins `bytes`, and gives their registration.
    fn hold(&mut self, device: &mut impl Device, bytes: Range<usize>) -> io::Result<Option<usize>> {
        let pages = self.pages_of(&bytes);
        let cached = self
            .cache
            .as_mut()
            .ok()
            .and_then(|it| it.find(&pages, |_| false));
        let reference = match cached {
            Some(id) => self.refer(id, false),
            None => {
                let parts = match &mut self.cache {
                    Ok(cache) => cache.watch(&pages),
                    // Simulated clusters have no cache, so that a seed repeats, and what they pin keeps its pages.
                    Err(_) => cfg!(test).then(Vec::new),
                };
                let Some(parts) = parts else {
                    return Ok(None);
                };
                // Even without room the kernel decides, since root has no limit.
                self.make_room(device, pages.len());
                let needed = self.endpoint_bytes + self.registered_bytes + pages.len();
                self.insert(device, pages, parts, 0)
                    .map_err(|error| lock_failure(needed, self.lock_limit, error))?
            }
        };
        let pin = Pin {
            end: bytes.end,
            registration: Some(reference.id),
        };
        self.pinned.insert(bytes.start, pin);
        self.release_dropped(device);
        Ok(Some(reference.id))
    }

    /// Registers the pinned memory at `start` again, if that has left the cache. If this fails, it is ordinary memory.
    fn renew_pin(&mut self, device: &mut impl Device, start: usize) -> Option<usize> {
        self.release_dropped(device);
        if self.pinned.get(&start)?.registration.is_some() {
            return None;
        }
        let end = self.pinned.remove(&start)?.end;
        self.hold(device, start..end).ok()?
    }

    pub fn unpin(&mut self, device: &mut impl Device, memory: RawSpan) {
        let pin = self.pinned.remove(&memory.as_ptr().addr());
        let Some(id) = pin.and_then(|pin| pin.registration) else {
            return;
        };
        let registration = &self.registrations[id];
        // With more holders than the cache and this pin, another buffer on the same pages may be pinned.
        if let (Ok(cache), 2) = (&mut self.cache, registration.holders) {
            cache.forget(registration.pages.start, id);
        }
        self.let_go(device, id);
        self.release_dropped(device);
    }

    /// How many references have not been released.
    #[cfg(test)]
    pub fn references(&self) -> usize {
        let holders: usize = self.registrations.iter().map(|(_, it)| it.holders).sum();
        let pins = self.pinned.values().filter_map(|pin| pin.registration);
        holders - pins.count() - self.cache.as_ref().map_or(0, Cache::len)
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
