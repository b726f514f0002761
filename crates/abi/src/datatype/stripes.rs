//! Tells interleaved data apart without walking it, such as two columns of a matrix or two faces of an array.

use std::ops::Range;

/// A type keeps those of this many dimensions, so that one that is nested deeply stays small.
const MAX_STRIPES: usize = 6;

/// A set of offsets that covers some data: `len` bytes from `start`, and again at every multiple of `period` from there.
/// With a period of 0 it is a single range.
#[derive(Clone, Copy)]
pub struct Stripes {
    start: isize,
    len: usize,
    period: usize,
}

impl Stripes {
    pub fn single(start: isize, len: usize) -> Self {
        Self {
            start,
            len,
            period: 0,
        }
    }

    pub fn moved(self, by: isize) -> Self {
        Self {
            start: self.start.wrapping_add(by),
            ..self
        }
    }

    /// What covers `count` copies that lie `step` apart, if that leaves gaps.
    fn repeated(self, count: usize, step: isize) -> Option<Self> {
        let step = if count > 1 { step.unsigned_abs() } else { 0 };
        let period = gcd(self.period, step);
        (self.len < period).then_some(Self { period, ..self })
    }

    /// Whether the two have no offset in common.
    pub fn avoids(self, other: Self) -> bool {
        let distance = other.start.wrapping_sub(self.start);
        match isize::try_from(gcd(self.period, other.period)) {
            Ok(0) if distance < 0 => other.len <= distance.unsigned_abs(),
            Ok(0) => self.len <= distance.unsigned_abs(),
            Ok(period) => {
                let ahead = distance.rem_euclid(period);
                self.len <= ahead as usize && other.len <= (period - ahead) as usize
            }
            Err(_) => false,
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The stripes of `count` copies, `step` apart, of data that has `stripes` and `bounds`.
pub(super) fn repeat(
    stripes: impl Iterator<Item = Stripes>,
    bounds: Range<isize>,
    count: usize,
    step: isize,
) -> impl Iterator<Item = Stripes> {
    let whole = Stripes::single(bounds.start, bounds.len());
    let all = stripes.chain([whole]);
    all.filter_map(move |it| it.repeated(count, step))
        .take(MAX_STRIPES)
}
