//! The unexpected queue: messages that wait for their receives.
//!
//! A flood may put millions here, so a message is known by 32 bits, and lists are linked through arrays of those.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use slab::Slab;

use super::pattern::{Pattern, SHAPES};
use crate::envelope::RANK_BITS;
use crate::tuning::{KEPT_UNEXPECTED, MATCH_SCAN};

/// A message's pattern in 12 bytes.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
struct Key {
    context_and_source: u64,
    tag: u32,
}

impl Key {
    #[inline]
    fn new(message: Pattern) -> Self {
        Self {
            context_and_source: message.context << RANK_BITS
                | u64::from(message.source.unwrap_or(0)),
            tag: message.tag.unwrap_or(0),
        }
    }

    #[inline]
    fn pattern(self) -> Pattern {
        Pattern {
            context: self.context_and_source >> RANK_BITS,
            source: Some(self.context_and_source as u32 & ((1 << RANK_BITS) - 1)),
            tag: Some(self.tag),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Link {
    previous: u32,
    next: u32,
}

/// Circular, doubly linked lists of messages, each known by its oldest. A message is in one of them.
#[derive(Default)]
struct Lists(Vec<Link>);

impl Lists {
    /// Adds `id` as the youngest of the list of `oldest`. If the two are the same, it starts a list.
    #[inline]
    fn append(&mut self, oldest: u32, id: u32) {
        if self.0.len() <= id as usize {
            self.0.resize(id as usize + 1, Link::default());
        }
        let youngest = if oldest == id {
            id
        } else {
            self.0[oldest as usize].previous
        };
        self.0[id as usize] = Link {
            previous: youngest,
            next: oldest,
        };
        self.0[youngest as usize].next = id;
        self.0[oldest as usize].previous = id;
    }

    /// Adds `id` after those in the list of `oldest` that `is_older`, and returns the list's oldest. A message mostly
    /// belongs near one end, so it searches from both.
    fn insert(&mut self, oldest: u32, id: u32, is_older: impl Fn(u32) -> bool) -> u32 {
        if oldest == id || !is_older(oldest) {
            self.append(oldest, id);
            return id;
        }
        let place = self.ends_inwards(oldest).find_map(|(front, back)| {
            let after_back = is_older(back).then(|| self.0[back as usize].next);
            after_back.or((!is_older(front)).then_some(front))
        });
        self.append(place.unwrap_or(oldest), id);
        oldest
    }

    /// The oldest with the youngest, then the next of each, and so on through the whole list.
    fn ends_inwards(&self, oldest: u32) -> impl Iterator<Item = (u32, u32)> {
        let previous = |id: &u32| Some(self.0[*id as usize].previous);
        let backwards = std::iter::successors(previous(&oldest), previous);
        self.iter(Some(oldest)).zip(backwards)
    }

    /// Takes `id` out of the list of `oldest`, and returns the oldest that is left.
    #[inline]
    fn remove(&mut self, oldest: u32, id: u32) -> Option<u32> {
        let Link { previous, next } = self.0[id as usize];
        self.0[previous as usize].next = next;
        self.0[next as usize].previous = previous;
        (next != id).then_some(if id == oldest { next } else { oldest })
    }

    #[inline]
    fn iter(&self, oldest: Option<u32>) -> impl Iterator<Item = u32> {
        std::iter::successors(oldest, move |&id| {
            Some(self.0[id as usize].next).filter(|&next| Some(next) != oldest)
        })
    }
}

/// For one shape of pattern: a list of the messages that each pattern of that shape accepts.
struct Index {
    shape: usize,
    oldest: HashTable<u32>,
    lists: Lists,
    /// Whether it has saved a long search since the queue was last empty.
    is_used: bool,
}

impl Index {
    /// What a message adds, and what a list does at most: a table that has just doubled is under half full.
    const MESSAGE_BYTES: usize = size_of::<Link>();
    const LIST_BYTES: usize = 12;

    fn find(&self, keys: &[Key], wanted: &Pattern) -> Option<u32> {
        let is_accepted = |&id: &u32| wanted.accepts(&keys[id as usize].pattern());
        self.oldest
            .find(FxBuildHasher.hash_one(wanted), is_accepted)
            .copied()
    }

    fn insert(&mut self, keys: &[Key], id: u32, is_older: impl Fn(u32) -> bool) {
        let pattern = |id: u32| keys[id as usize].pattern().widened(self.shape);
        let hash = |&id: &u32| FxBuildHasher.hash_one(pattern(id));
        let entry = self
            .oldest
            .entry(hash(&id), |&other| pattern(other) == pattern(id), hash);
        let oldest = entry.or_insert(id).into_mut();
        *oldest = self.lists.insert(*oldest, id, is_older);
    }

    fn remove(&mut self, keys: &[Key], id: u32) {
        let pattern = keys[id as usize].pattern().widened(self.shape);
        let is_accepted = |&other: &u32| pattern.accepts(&keys[other as usize].pattern());
        let mut entry = self
            .oldest
            .find_entry(FxBuildHasher.hash_one(pattern), is_accepted)
            .expect("it is indexed");
        match self.lists.remove(*entry.get(), id) {
            Some(oldest) => *entry.get_mut() = oldest,
            None => _ = entry.remove(),
        }
    }
}

/// Messages of type `T`, each known by an id until it is removed.
pub struct UnexpectedQueue<T> {
    messages: Slab<T>,
    keys: Vec<Key>,
    /// One list of all, in the order of arrival.
    arrivals: Lists,
    oldest: Option<u32>,
    /// At most one for each shape, made when a search of that shape runs long.
    indexes: Vec<Index>,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            messages: Slab::new(),
            keys: Vec::new(),
            arrivals: Lists::default(),
            oldest: None,
            indexes: Vec::new(),
        }
    }
}

impl<T> UnexpectedQueue<T> {
    /// What a message takes, with its place in one index.
    pub const ENTRY_BYTES: usize = size_of::<T>()
        + size_of::<Key>()
        + size_of::<Link>()
        + Index::MESSAGE_BYTES
        + Index::LIST_BYTES;
    /// The same, with a place in every index.
    pub const MAX_ENTRY_BYTES: usize =
        Self::ENTRY_BYTES + (SHAPES - 1) * (Index::MESSAGE_BYTES + Index::LIST_BYTES);

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.oldest.is_none()
    }

    /// The memory that the entries take. One index is counted before it is made, since a receive is likely to need it.
    pub fn bytes(&self) -> usize {
        let count = self.messages.len();
        let bytes_of =
            |index: &Index| count * Index::MESSAGE_BYTES + index.oldest.len() * Index::LIST_BYTES;
        let foreseen = count * (Index::MESSAGE_BYTES + Index::LIST_BYTES);
        count * Self::ENTRY_BYTES
            + self
                .indexes
                .iter()
                .map(bytes_of)
                .sum::<usize>()
                .saturating_sub(foreseen)
    }

    /// `pattern` has no wildcards.
    #[inline]
    pub fn push(&mut self, pattern: Pattern, message: T) -> usize {
        let id = self.store(pattern, message);
        self.arrivals.append(*self.oldest.get_or_insert(id), id);
        for index in &mut self.indexes {
            index.insert(&self.keys, id, |_| true);
        }
        id as usize
    }

    /// Puts a message back in its place: after those that `is_older`, and before the rest.
    pub fn insert(&mut self, pattern: Pattern, message: T, is_older: impl Fn(Pattern, &T) -> bool) {
        let id = self.store(pattern, message);
        let is_older = |id: u32| {
            is_older(
                self.keys[id as usize].pattern(),
                &self.messages[id as usize],
            )
        };
        let oldest = self.oldest.unwrap_or(id);
        self.oldest = Some(self.arrivals.insert(oldest, id, is_older));
        for index in &mut self.indexes {
            index.insert(&self.keys, id, is_older);
        }
    }

    #[inline]
    fn store(&mut self, pattern: Pattern, message: T) -> u32 {
        let id = self.messages.insert(message);
        self.keys
            .resize(self.keys.len().max(id + 1), Key::default());
        self.keys[id] = Key::new(pattern);
        id as u32
    }

    /// Some message that `is_wanted`. It searches from both ends.
    pub fn find_any(&self, is_wanted: impl Fn(Pattern, &T) -> bool) -> Option<usize> {
        let pairs = self.arrivals.ends_inwards(self.oldest?);
        let mut ids = pairs.flat_map(|(front, back)| [front as usize, back as usize]);
        ids.find(|&id| is_wanted(self.keys[id].pattern(), &self.messages[id]))
    }

    /// The oldest message that `wanted` accepts.
    #[inline]
    pub fn find(&mut self, wanted: &Pattern) -> Option<usize> {
        if let Some(index) = self
            .indexes
            .iter_mut()
            .find(|index| index.shape == wanted.shape())
        {
            index.is_used |= self.messages.len() > MATCH_SCAN;
            return index.find(&self.keys, wanted).map(|id| id as usize);
        }
        let is_accepted = |&id: &u32| wanted.accepts(&self.keys[id as usize].pattern());
        let found = self
            .arrivals
            .iter(self.oldest)
            .take(MATCH_SCAN)
            .find(is_accepted);
        match found {
            None if self.messages.len() > MATCH_SCAN => self.index_and_find(wanted),
            found => found.map(|id| id as usize),
        }
    }

    #[cold]
    fn index_and_find(&mut self, wanted: &Pattern) -> Option<usize> {
        let mut index = Index {
            shape: wanted.shape(),
            oldest: HashTable::new(),
            lists: Lists::default(),
            is_used: true,
        };
        for id in self.arrivals.iter(self.oldest) {
            index.insert(&self.keys, id, |_| true);
        }
        self.indexes.push(index);
        self.find(wanted)
    }

    pub fn oldest(&self) -> Option<usize> {
        self.oldest.map(|id| id as usize)
    }

    pub fn contains(&self, id: usize) -> bool {
        self.messages.contains(id)
    }

    pub fn get(&self, id: usize) -> (Pattern, &T) {
        (self.keys[id].pattern(), &self.messages[id])
    }

    pub fn get_mut(&mut self, id: usize) -> &mut T {
        &mut self.messages[id]
    }

    #[inline]
    pub fn remove(&mut self, id: usize) -> (Pattern, T) {
        let removed = (self.keys[id].pattern(), self.messages.remove(id));
        for index in &mut self.indexes {
            index.remove(&self.keys, id as u32);
        }
        self.oldest = self
            .oldest
            .and_then(|oldest| self.arrivals.remove(oldest, id as u32));
        if self.is_empty() {
            // The next messages are likely to need the indexes that these did. The memory of a flood goes back.
            self.indexes
                .retain_mut(|index| std::mem::take(&mut index.is_used));
            if self.keys.len() > KEPT_UNEXPECTED {
                *self = Self::default();
            }
        }
        removed
    }

    /// In the order of arrival.
    pub fn iter(&self) -> impl Iterator<Item = (Pattern, &T)> {
        self.arrivals
            .iter(self.oldest)
            .map(|id| self.get(id as usize))
    }
}
