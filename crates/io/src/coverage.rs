//! Which bytes of a buffer the ranks have given. Their lengths do not tell, since two ranks may give the same byte.

use std::ops::Range;

const WORD: usize = u64::BITS as usize;

/// A bit for each byte.
pub struct Coverage(Vec<u64>);

impl Coverage {
    pub fn new(bytes: usize) -> Self {
        Self(vec![0; bytes.div_ceil(WORD)])
    }

    /// `bytes` must not be empty.
    #[inline]
    pub fn mark(&mut self, bytes: Range<usize>) {
        let last = bytes.end - 1;
        let from_first = u64::MAX << (bytes.start % WORD);
        let to_last = u64::MAX >> (WORD - 1 - last % WORD);
        match &mut self.0[bytes.start / WORD..=last / WORD] {
            [] => {}
            [only] => *only |= from_first & to_last,
            [head, between @ .., tail] => {
                *head |= from_first;
                between.iter_mut().for_each(|word| *word = u64::MAX);
                *tail |= to_last;
            }
        }
    }

    /// The longest ranges of marked bytes, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.find(end, 0)?;
            end = self.find(start, u64::MAX).unwrap_or(self.0.len() * WORD);
            Some(start..end)
        })
    }

    /// The first bit from `start` on that differs from those of `fill`.
    fn find(&self, start: usize, fill: u64) -> Option<usize> {
        let first = start / WORD;
        let head = (self.0.get(first)? ^ fill) >> (start % WORD);
        if head != 0 {
            return Some(start + head.trailing_zeros() as usize);
        }
        let index = first + 1 + self.0[first + 1..].iter().position(|&word| word != fill)?;
        Some(index * WORD + (self.0[index] ^ fill).trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runs_are_what_was_marked() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut expected = vec![false; random.usize(1..=512)];
            let mut coverage = Coverage::new(expected.len());
            for _ in 0..random.usize(..8) {
                let start = random.usize(..expected.len());
                let end = random.usize(start + 1..=expected.len());
                expected[start..end].fill(true);
                coverage.mark(start..end);
            }
            let mut found = vec![false; expected.len()];
            for run in coverage.runs() {
                assert!(run.start == 0 || !found[run.start - 1], "seed {seed}");
                found[run].fill(true);
            }
            assert_eq!(found, expected, "seed {seed}");
        }
    }
}
