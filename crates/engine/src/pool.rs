//! Numbered places for requests.
//!
//! A slab would do, but it builds each value on the stack and then copies it with wider loads, which stalls the
//! processor for about as long as the rest of posting a receive takes. Here a value is built where it stays.

use std::mem::ManuallyDrop;
use std::ops::{Index, IndexMut};

/// A pool of up to this many places keeps them all.
const KEPT_PLACES: usize = 16 << 10;

/// Values that are known by small numbers, which are used again.
pub struct Pool<T> {
    places: Vec<Option<T>>,
    free: Vec<usize>,
    /// With so many free places, it tries to give their memory back.
    trim_at: usize,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self {
            places: Vec::new(),
            free: Vec::new(),
            trim_at: usize::MAX,
        }
    }
}

impl<T> Pool<T> {
    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.places.len() - self.free.len()
    }

    /// Whether it holds nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.places.len() == self.free.len()
    }

    /// Keeps `value`, and returns its number.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> usize {
        // With nothing to drop on the way, not even in a panic, the value needs no address until it has its place.
        let value = ManuallyDrop::new(value);
        let id = match self.free.pop() {
            Some(id) => id,
            None => self.grow(),
        };
        let place = &mut self.places[id];
        std::mem::forget(place.replace(ManuallyDrop::into_inner(value)));
        id
    }

    #[inline]
    fn grow(&mut self) -> usize {
        self.places.push(None);
        if self.places.len() > KEPT_PLACES {
            self.trim_at = self.places.len() - self.places.len() / 16;
        }
        self.places.len() - 1
    }

    /// The value of this number, if there is one.
    #[inline(always)]
    pub fn get(&self, id: usize) -> Option<&T> {
        self.places.get(id)?.as_ref()
    }

    /// All values.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.places.iter().flatten()
    }

    /// See [`Self::get`].
    #[inline(always)]
    pub fn get_mut(&mut self, id: usize) -> Option<&mut T> {
        self.places.get_mut(id)?.as_mut()
    }

    /// Takes the value of this number out, if there is one.
    #[inline(always)]
    pub fn remove(&mut self, id: usize) -> Option<T> {
        let value = self.places.get_mut(id)?.take()?;
        self.release(id);
        Some(value)
    }

    /// Frees this number, which must be in use, without dropping its value. That would first copy it. Says whether a
    /// burst is over, and its memory has gone back.
    #[inline(always)]
    pub fn forget(&mut self, id: usize) -> bool {
        std::mem::forget(self.places[id].take());
        self.release(id)
    }

    #[inline(always)]
    fn release(&mut self, id: usize) -> bool {
        self.free.push(id);
        self.free.len() >= self.trim_at && self.trim()
    }

    /// Cuts off the free places at the end, if they are at least half. It tries again whenever the values have halved.
    #[cold]
    fn trim(&mut self) -> bool {
        let last_used = self.places.iter().rposition(Option::is_some);
        let end = last_used.map_or(0, |id| id + 1);
        let is_worthwhile = 2 * end <= self.places.len();
        if is_worthwhile {
            self.places.truncate(end);
            self.places.shrink_to_fit();
            self.free = (0..end)
                .rev()
                .filter(|&id| self.places[id].is_none())
                .collect();
        }
        self.trim_at = match self.places.len() {
            ..=KEPT_PLACES => usize::MAX,
            places => places - self.len() / 2,
        };
        is_worthwhile
    }

    /// Drops every value, and starts the numbers again.
    pub fn clear(&mut self) {
        self.places.clear();
        self.free.clear();
        if self.trim_at != usize::MAX {
            *self = Self::default();
        }
    }

    /// The numbers that may be in use lie below this.
    pub fn bound(&self) -> usize {
        self.places.len()
    }
}

impl<T> Index<usize> for Pool<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: usize) -> &T {
        self.get(id)
            .expect("a request is used only until it is ended")
    }
}

impl<T> IndexMut<usize> for Pool<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: usize) -> &mut T {
        self.get_mut(id)
            .expect("a request is used only until it is ended")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_leaves_little_behind_in_any_order() {
        for seed in 0..3 {
            let mut pool = Pool::default();
            let lasting = pool.insert(usize::MAX);
            let mut ids: Vec<_> = (0..8 * KEPT_PLACES)
                .map(|it| (pool.insert(it), it))
                .collect();
            match seed {
                0 => {}
                1 => ids.reverse(),
                _ => fastrand::Rng::with_seed(seed).shuffle(&mut ids),
            }
            for (id, value) in ids {
                assert_eq!(pool.remove(id), Some(value), "seed {seed}");
            }
            assert!(pool.places.capacity() <= KEPT_PLACES, "seed {seed}");
            assert_eq!((pool.len(), pool[lasting]), (1, usize::MAX));
        }
    }
}
