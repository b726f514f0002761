//! Numbered places for requests.
//!
//! A slab would do, but it builds each value on the stack and then copies it with wider loads, which stalls the
//! processor for about as long as the rest of posting a receive takes. Here a value is built where it stays.

use std::mem::ManuallyDrop;
use std::ops::{Index, IndexMut};

/// Values that are known by small numbers, which are used again.
pub struct Pool<T> {
    places: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self {
            places: Vec::new(),
            free: Vec::new(),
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
        self.get(id)?;
        self.free.push(id);
        self.places[id].take()
    }

    /// Frees this number, which must be in use, without dropping its value. That would first copy it.
    #[inline(always)]
    pub fn forget(&mut self, id: usize) {
        std::mem::forget(self.places[id].take());
        self.free.push(id);
    }

    /// Drops every value, and starts the numbers again.
    pub fn clear(&mut self) {
        self.places.clear();
        self.free.clear();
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
