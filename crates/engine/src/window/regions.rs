//! The bytes of a window that may be accessed. Only a dynamic window has several regions.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each, by its start. They do not overlap.
#[derive(Default)]
pub struct Regions(BTreeMap<isize, isize>);

impl Regions {
    pub fn containing(&self, offset: isize) -> Option<Range<isize>> {
        let (&start, &end) = self.0.range(..=offset).next_back()?;
        (offset < end).then_some(start..end)
    }

    /// The first of `bytes` that lies in no region.
    #[inline]
    pub fn first_gap(&self, mut bytes: Range<isize>) -> Option<isize> {
        while bytes.start < bytes.end {
            match self.containing(bytes.start) {
                Some(region) => bytes.start = region.end,
                None => return Some(bytes.start),
            }
        }
        None
    }

    /// The start of a region that has some of `bytes`, or starts where they do.
    pub fn overlapping(&self, bytes: &Range<isize>) -> Option<isize> {
        let within = self
            .0
            .range(bytes.start..bytes.end.max(bytes.start.saturating_add(1)))
            .next();
        within
            .map(|it| *it.0)
            .or(self.containing(bytes.start).map(|it| it.start))
    }

    /// Adds a region in the place of those that it overlaps.
    pub fn insert(&mut self, region: Range<isize>) {
        while let Some(start) = self.overlapping(&region) {
            self.remove(start);
        }
        self.0.insert(region.start, region.end);
    }

    /// Says whether one started there.
    pub fn remove(&mut self, start: isize) -> bool {
        self.0.remove(&start).is_some()
    }
}
