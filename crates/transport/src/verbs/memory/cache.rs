//! The registration cache: which buffers stay registered, and whether they still have the pages that were pinned.
//!
//! A buffer gets in only once it has been used a few times, so one that is used once costs a hash lookup. An entry that
//! goes before it has paid for itself makes its address wait longer the next time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use nix::sys::mman::ProtFlags;
use rustc_hash::FxHashMap;

use super::changes::{CHANGES, Position};
use super::mappings;
use super::watch::Watch;
use crate::tuning::{CACHE_BACKOFF, CACHE_CANDIDATES, CACHE_MAX_BACKOFF};

struct Entry {
    end: usize,
    registration: usize,
    /// Its pages, cut where one mapping ends and the next begins.
    parts: Vec<Range<usize>>,
    last_used: u64,
    /// The hits that it still needs to pay for itself.
    debt: u32,
    backoff: u32,
}

/// A buffer that is not cached.
#[derive(Clone, Copy)]
struct Candidate {
    uses: u32,
    /// It needs this many times the usual number of uses.
    backoff: u32,
}

/// Addresses that were all in one watched mapping when the kernel was asked.
#[derive(Default)]
pub struct Checked(Range<usize>);

impl Checked {
    pub fn covers(&self, pages: &Range<usize>) -> bool {
        self.0.start <= pages.start && pages.end <= self.0.end
    }
}

pub struct Cache {
    watch: Arc<Watch>,
    seen_changes: Position,
    /// By their first address. None lies within another, so their ends are in order too.
    entries: BTreeMap<usize, Entry>,
    candidates: FxHashMap<Range<usize>, Candidate>,
    clock: u64,
    /// The registrations of entries that have gone, for the registry to let go of.
    pub dropped: Vec<usize>,
    pub invalidations: u64,
}

impl Cache {
    pub fn new() -> Result<Self, String> {
        Ok(Self {
            watch: Watch::get()?,
            seen_changes: CHANGES.end(),
            entries: BTreeMap::new(),
            candidates: FxHashMap::default(),
            clock: 0,
            dropped: Vec::new(),
            invalidations: 0,
        })
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn check(&self, pages: Range<usize>) -> Checked {
        match self.watch.is_watched(&pages) {
            true => Checked(pages),
            false => Checked::default(),
        }
    }

    /// The registration that covers `pages`, if it still pins the very pages that are mapped there. The kernel is
    /// asked, unless the registration `is_checked` already.
    pub fn find(
        &mut self,
        pages: &Range<usize>,
        is_checked: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let (&start, entry) = self.entries.range(..=pages.start).next_back()?;
        if entry.end < pages.end {
            return None;
        }
        // In this order: the first step waits until every change is on its way to the log, and the second reads that.
        if !is_checked(entry.registration)
            && !entry.parts.iter().all(|part| self.watch.is_watched(part))
        {
            self.invalidate(start..entry.end);
        }
        self.take_changes();
        let entry = self.entries.get_mut(&start)?;
        self.clock += 1;
        entry.last_used = self.clock;
        entry.debt = entry.debt.saturating_sub(1);
        Some(entry.registration)
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        CHANGES.end() != self.seen_changes
    }

    /// Drops the entries that have lost pages.
    pub fn take_changes(&mut self) {
        self.watch.await_log();
        self.seen_changes = CHANGES.read(self.seen_changes, |change| self.invalidate(change));
    }

    fn invalidate(&mut self, change: Range<usize>) {
        while let Some((&start, entry)) = self.entries.range(..change.end).next_back()
            && entry.end > change.start
        {
            self.remove(start);
            self.invalidations += 1;
        }
    }

    /// Drops the entry that starts at `start`, if it has that `registration`.
    pub fn forget(&mut self, start: usize, registration: usize) {
        if self.entries.get(&start).map(|it| it.registration) == Some(registration) {
            self.remove(start);
        }
    }

    fn remove(&mut self, start: usize) {
        let Some(entry) = self.entries.remove(&start) else {
            return;
        };
        self.dropped.push(entry.registration);
        let backoff = match entry.debt {
            0 => 1,
            _ => (entry.backoff * CACHE_BACKOFF).min(CACHE_MAX_BACKOFF),
        };
        *self.candidate(start..entry.end) = Candidate { uses: 0, backoff };
    }

    fn candidate(&mut self, pages: Range<usize>) -> &mut Candidate {
        if self.candidates.len() >= CACHE_CANDIDATES {
            self.candidates.clear();
        }
        self.candidates.entry(pages).or_insert(Candidate {
            uses: 0,
            backoff: 1,
        })
    }

    /// Counts a use of `pages`, which are not cached, and says whether to cache them now. That takes `uses` of them.
    pub fn is_due(&mut self, pages: &Range<usize>, uses: u32) -> bool {
        let candidate = self.candidate(pages.clone());
        candidate.uses += 1;
        let is_due = candidate.uses >= uses * candidate.backoff;
        if is_due {
            candidate.uses = 0;
        }
        is_due
    }

    /// Makes `pages`, which could not be cached, wait longer for the next try.
    pub fn back_off(&mut self, pages: &Range<usize>) {
        let backoff = &mut self.candidate(pages.clone()).backoff;
        *backoff = (*backoff * CACHE_BACKOFF).min(CACHE_MAX_BACKOFF);
    }

    /// Watches `pages`, if that can be done, and gives the parts for [`Self::insert`]. It must come before they are
    /// registered, or a change in between would be missed.
    pub fn watch(&mut self, pages: &Range<usize>) -> Option<Vec<Range<usize>>> {
        let mut parts = vec![pages.clone()];
        if self.watch.is_watched(pages) {
            // The descriptor that watches them could be one of the program's.
            self.watch.add(pages).ok()?;
        } else {
            parts.clear();
            let mut is_data = true;
            let is_anonymous = mappings::anonymous(pages, |mapping| {
                is_data &= mapping.rights == ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
                parts.push(mapping.pages);
            });
            if !(is_anonymous && is_data) {
                return None;
            }
            for mapping in &mut parts {
                if !self.watch.is_watched(mapping) {
                    // An entry there has lost its mapping without an event, and must not seem watched again.
                    self.invalidate(mapping.clone());
                }
                self.watch.add(mapping).ok()?;
                *mapping = mapping.start.max(pages.start)..mapping.end.min(pages.end);
            }
        }
        // Earlier changes are no reason to drop the new entry.
        self.take_changes();
        Some(parts)
    }

    /// Adds `pages`, which no entry covers. It has paid for itself after `debt` hits.
    pub fn insert(
        &mut self,
        pages: Range<usize>,
        parts: Vec<Range<usize>>,
        registration: usize,
        debt: u32,
    ) {
        while let Some((&start, entry)) = self.entries.range(pages.start..).next()
            && entry.end <= pages.end
        {
            self.remove(start);
        }
        let entry = Entry {
            end: pages.end,
            registration,
            parts,
            last_used: self.clock,
            debt,
            backoff: self.candidate(pages.clone()).backoff,
        };
        self.entries.insert(pages.start, entry);
    }

    /// Drops the least recently used entry whose registration `is_idle`, and says whether there was one.
    pub fn evict(&mut self, is_idle: impl Fn(usize) -> bool) -> bool {
        let idle = self
            .entries
            .iter()
            .filter(|(_, entry)| is_idle(entry.registration));
        let oldest = idle.min_by_key(|(_, entry)| entry.last_used);
        oldest
            .map(|(&start, _)| start)
            .map(|start| self.remove(start))
            .is_some()
    }
}
