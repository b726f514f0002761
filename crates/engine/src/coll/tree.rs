//! The arithmetic of binomial trees.

use std::ops::Range;

/// One rank's place in a binomial tree, in which each subtree is a run of ranks that starts with its own root.
pub struct Subtree {
    /// Absent at the root.
    pub parent: Option<usize>,
    rank: usize,
    /// The ranks in the whole tree, and in this subtree.
    size: usize,
    pub held: usize,
}

impl Subtree {
    pub fn new((rank, size): (usize, usize), root: usize) -> Self {
        let index = (rank + size - root) % size;
        let parent = (index > 0).then(|| (rank + size - reach(index, size)) % size);
        Self {
            parent,
            rank,
            size,
            held: reach(index, size).min(size - index),
        }
    }

    /// Each child, nearest first, and where its subtree's parts lie among this one's, if each has `bytes`.
    pub fn children(&self, bytes: usize) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let parts = move |distance: usize| distance * bytes..self.held.min(2 * distance) * bytes;
        distances(self.held)
            .map(move |distance| ((self.rank + distance) % self.size, parts(distance)))
    }
}

/// The distances 1, 2, 4 and so on that are less than `limit`.
pub fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..limit.next_power_of_two().ilog2()).map(|power| 1 << power)
}

/// In a binomial tree of `size` rooted at 0, how many ranks the subtree of `index` could hold. Its parent lies that
/// far below it, and its children lie at each of the [`distances`] below that.
pub fn reach(index: usize, size: usize) -> usize {
    if index == 0 {
        size.next_power_of_two()
    } else {
        1 << index.trailing_zeros()
    }
}
