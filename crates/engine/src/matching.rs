//! MPI's matching rules: a message meets the oldest receive that wants it, and a receive the oldest such message.
//!
//! Programs mostly match near the front of a short queue, which is searched in order. Once a search runs long, the
//! queue moves into an index, so a hundred thousand entries cost only their logarithm.

use std::collections::{BTreeMap, VecDeque};

use crate::tuning::MATCH_SCAN;

/// What a receive wants or, without wildcards, what a message is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Pattern {
    pub context: u64,
    /// A world rank.
    pub source: Option<u32>,
    pub tag: Option<u32>,
}

/// Which wildcards a pattern has.
const SHAPES: usize = 4;

impl Pattern {
    #[inline(always)]
    pub fn accepts(&self, message: &Self) -> bool {
        self.context == message.context
            && (self.source.is_none() || self.source == message.source)
            && (self.tag.is_none() || self.tag == message.tag)
    }

    fn shape(&self) -> usize {
        usize::from(self.source.is_none()) | usize::from(self.tag.is_none()) << 1
    }

    fn widened(&self, shape: usize) -> Self {
        Self {
            source: self.source.filter(|_| shape & 1 == 0),
            tag: self.tag.filter(|_| shape & 2 == 0),
            ..*self
        }
    }
}

/// Something that waits for its match.
#[derive(Clone, Copy)]
pub struct Entry {
    pattern: Pattern,
    age: u64,
    pub id: usize,
}

/// Receives that wait for messages, or messages that wait for receives.
#[derive(Default)]
pub struct Queue<const HOLDS_MESSAGES: bool> {
    /// All younger than those in the index.
    recent: VecDeque<Entry>,
    /// A receive is filed under its pattern. A message is filed under each shape of pattern that is in use.
    index: BTreeMap<(Pattern, u64), Entry>,
    wildcard_shapes: [bool; SHAPES],
    next_age: u64,
}

impl<const HOLDS_MESSAGES: bool> Queue<HOLDS_MESSAGES> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.index.is_empty()
    }

    /// The age that the next entry gets.
    #[inline(always)]
    pub fn next_age(&self) -> u64 {
        self.next_age
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, id: usize) {
        self.recent.push_back(Entry {
            pattern,
            age: self.next_age,
            id,
        });
        self.next_age += 1;
    }

    /// Removes what was pushed with `pattern`, and given `age` then.
    pub fn withdraw(&mut self, pattern: Pattern, age: u64) {
        self.remove(&Entry {
            pattern,
            age,
            id: 0,
        });
    }

    /// Shows `take` the oldest entry of all, if the queue is short, and removes it if that returns true.
    #[inline(always)]
    pub fn take_oldest(&mut self, take: impl FnOnce(usize) -> bool) -> bool {
        match self.recent.front() {
            Some(entry) if self.index.is_empty() => {
                take(entry.id) && self.recent.pop_front().is_some()
            }
            _ => false,
        }
    }

    /// The oldest entry that matches.
    #[inline]
    pub fn find(&mut self, other: &Pattern) -> Option<Entry> {
        if !self.index.is_empty()
            && let Some(entry) = self.search_index(other)
        {
            return Some(entry);
        }
        let matches = |entry: &&Entry| {
            if HOLDS_MESSAGES {
                other.accepts(&entry.pattern)
            } else {
                entry.pattern.accepts(other)
            }
        };
        match self.recent.iter().take(MATCH_SCAN).find(matches) {
            None if self.recent.len() > MATCH_SCAN => self.index_recent(other),
            found => found.copied(),
        }
    }

    /// Finds and removes.
    #[inline]
    pub fn take(&mut self, other: &Pattern) -> Option<usize> {
        self.find(other)
            .inspect(|entry| self.remove(entry))
            .map(|entry| entry.id)
    }

    #[inline(always)]
    fn remove(&mut self, entry: &Entry) {
        match self.recent.front() {
            Some(first) if first.age == entry.age => drop(self.recent.pop_front()),
            _ => self.remove_within(entry),
        }
    }

    fn remove_within(&mut self, entry: &Entry) {
        match self
            .recent
            .binary_search_by_key(&entry.age, |entry| entry.age)
        {
            Ok(position) => drop(self.recent.remove(position)),
            Err(_) => self.keys(*entry).for_each(|key| {
                self.index.remove(&key);
            }),
        }
    }

    fn keys(&self, entry: Entry) -> impl Iterator<Item = (Pattern, u64)> + use<HOLDS_MESSAGES> {
        let shapes = self.wildcard_shapes;
        let in_use =
            (0..SHAPES).filter(move |&shape| shape == 0 || HOLDS_MESSAGES && shapes[shape]);
        in_use.map(move |shape| (entry.pattern.widened(shape), entry.age))
    }

    fn file(&mut self, entry: Entry) {
        self.index.extend(self.keys(entry).map(|key| (key, entry)));
    }

    #[cold]
    fn index_recent(&mut self, other: &Pattern) -> Option<Entry> {
        while let Some(entry) = self.recent.pop_front() {
            self.wildcard_shapes[entry.pattern.shape()] = true;
            self.file(entry);
        }
        self.search_index(other)
    }

    fn search_index(&mut self, other: &Pattern) -> Option<Entry> {
        if HOLDS_MESSAGES
            && other.shape() != 0
            && !std::mem::replace(&mut self.wildcard_shapes[other.shape()], true)
        {
            let messages: Vec<Entry> = self
                .index
                .iter()
                .filter(|((key, _), _)| key.shape() == 0)
                .map(|(_, entry)| *entry)
                .collect();
            messages.into_iter().for_each(|entry| self.file(entry));
        }
        let oldest = |key: Pattern| {
            self.index
                .range((key, 0)..=(key, u64::MAX))
                .next()
                .map(|(_, entry)| *entry)
        };
        if HOLDS_MESSAGES {
            return oldest(*other);
        }
        let shapes = (0..SHAPES).filter(|&shape| self.wildcard_shapes[shape]);
        shapes
            .filter_map(|shape| oldest(other.widened(shape)))
            .min_by_key(|entry| entry.age)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    /// Takes and removes the first in `model` that passes `test`.
    fn take_first(
        model: &mut Vec<(Pattern, usize)>,
        test: impl Fn(&Pattern) -> bool,
    ) -> Option<usize> {
        model
            .iter()
            .position(|(pattern, _)| test(pattern))
            .map(|position| model.remove(position).1)
    }

    proptest! {
            #[test]
            fn agrees_with_two_plain_lists(
                steps in vec((0..5u8, 0..2u64, option::weighted(0.9, 0..8u32), option::weighted(0.9, 0..8u32)), 0..600),
            ) {
                let (mut receives, mut messages) = (Queue::<false>::default(), Queue::<true>::default());
                let (mut model_receives, mut model_messages, mut entries) = (Vec::new(), Vec::new(), BTreeMap::new());
                for (id, (action, context, source, tag)) in steps.into_iter().enumerate() {
                    let wanted = Pattern { context, source, tag };
                    let sent = Pattern { context, source: source.or(Some(0)), tag: tag.or(Some(0)) };
                    if action < 2 {
                        let expected = take_first(&mut model_receives, |receive| receive.accepts(&sent));
                        prop_assert_eq!(receives.take(&sent), expected);
                        if expected.is_none() {
                            messages.push(sent, id);
                            model_messages.push((sent, id));
                        }
                    } else if action < 4 {
                        let expected = take_first(&mut model_messages, |message| wanted.accepts(message));
                        prop_assert_eq!(messages.take(&wanted), expected);
                        if expected.is_none() {
                            entries.insert(id, (wanted, receives.next_age()));
    receives.push(wanted, id);
                            model_receives.push((wanted, id));
                        }
                    } else if let Some(cancelled) = take_first(&mut model_receives, |receive| receive.tag == tag) {
                        receives.withdraw(entries[&cancelled].0, entries[&cancelled].1);
                    }
                }
                prop_assert_eq!((receives.is_empty(), messages.is_empty()), (model_receives.is_empty(), model_messages.is_empty()));
            }
        }
}
