//! Whether what a call sends lies in memory that it receives into.
//!
//! The standard forbids that, but one rank cannot refuse a collective without stranding the others. So such a call works
//! from a copy, and gives the result that separate buffers would. A false alarm costs only that copy.

use std::ops::Range;

use rmpi_engine::RawSpanMut;

#[inline(always)]
pub fn addresses(span: RawSpanMut) -> Range<usize> {
    let start = span.as_ptr().addr();
    start..start.wrapping_add(span.len())
}

/// Whether two ranges have an address in common.
#[inline(always)]
pub fn overlap(one: Range<usize>, other: Range<usize>) -> bool {
    one.start < other.end && other.start < one.end && !one.is_empty() && !other.is_empty()
}

/// The addresses of a buffer that has several parts, as ascending ranges that do not touch.
pub struct Footprint(Vec<Range<usize>>);

impl Footprint {
    pub fn of(parts: impl Iterator<Item = Range<usize>>) -> Self {
        let mut ranges: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        Self(ranges)
    }

    pub fn overlaps(&self, range: Range<usize>) -> bool {
        let below = self.0.partition_point(|own| own.end <= range.start);
        let next = self.0.get(below).cloned();
        next.is_some_and(|next| overlap(next, range))
    }
}
