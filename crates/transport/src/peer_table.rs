//! State for each peer that costs memory only for the peers in use.

use std::ops::{Index, IndexMut};

/// A table by rank. Its pointers start as untouched zero pages, so a lookup is one load and a rank that is never used
/// takes no memory.
pub struct PeerTable<T> {
    by_rank: Vec<Option<Box<T>>>,
    in_use: Vec<usize>,
}

impl<T> PeerTable<T> {
    /// An empty table for the ranks below `size`.
    pub fn new(size: usize) -> Self {
        Self {
            by_rank: bytemuck::zeroed_vec(size),
            in_use: Vec::new(),
        }
    }

    /// The entry of `rank`, if it has one.
    #[inline(always)]
    pub fn get(&self, rank: usize) -> Option<&T> {
        self.by_rank.get(rank)?.as_deref()
    }

    /// See [`Self::get`].
    #[inline(always)]
    pub fn get_mut(&mut self, rank: usize) -> Option<&mut T> {
        self.by_rank.get_mut(rank)?.as_deref_mut()
    }

    /// The entry of `rank`, which `make` makes at the first contact.
    #[inline(always)]
    pub fn get_or_insert_with(&mut self, rank: usize, make: impl FnOnce() -> T) -> &mut T {
        self.by_rank[rank].get_or_insert_with(|| first_contact(&mut self.in_use, rank, make))
    }

    /// Every entry with its rank.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.in_use.iter().map(|&rank| (rank, &self[rank]))
    }

    /// Every entry, in the order in which they were made.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.in_use.iter().map(|&rank| &self[rank])
    }
}

#[cold]
fn first_contact<T>(in_use: &mut Vec<usize>, rank: usize, make: impl FnOnce() -> T) -> Box<T> {
    in_use.push(rank);
    Box::new(make())
}

impl<T> Index<usize> for PeerTable<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, rank: usize) -> &T {
        self.get(rank).expect("the peer is in use")
    }
}

impl<T> IndexMut<usize> for PeerTable<T> {
    #[inline(always)]
    fn index_mut(&mut self, rank: usize) -> &mut T {
        self.get_mut(rank).expect("the peer is in use")
    }
}
