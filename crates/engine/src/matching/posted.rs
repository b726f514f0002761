//! The posted queue: receives that wait for their messages.

use std::collections::{BTreeMap, VecDeque};

use super::pattern::{Pattern, SHAPES};
use crate::tuning::MATCH_SCAN;

/// A receive's place in the order of posting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
pub struct Ticket(u64);

struct Entry {
    pattern: Pattern,
    ticket: Ticket,
    id: usize,
}

#[derive(Default)]
pub struct PostedQueue {
    /// In the order of posting, and all younger than those in the index.
    recent: VecDeque<Entry>,
    index: BTreeMap<(Pattern, Ticket), usize>,
    /// The shapes of pattern that a message must be looked up under.
    indexed_shapes: [bool; SHAPES],
    next_ticket: Ticket,
}

impl PostedQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.index.is_empty()
    }

    /// The ticket that the next receive gets.
    #[inline(always)]
    pub fn next_ticket(&self) -> Ticket {
        self.next_ticket
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, id: usize) {
        self.recent.push_back(Entry {
            pattern,
            ticket: self.next_ticket,
            id,
        });
        self.next_ticket.0 += 1;
    }

    /// Shows `take` the oldest receive of all, unless that is in the index, and removes it if that returns true.
    #[inline(always)]
    pub fn take_oldest(&mut self, take: impl FnOnce(usize) -> bool) -> bool {
        match self.recent.front() {
            Some(entry) if self.index.is_empty() => {
                take(entry.id) && self.recent.pop_front().is_some()
            }
            _ => false,
        }
    }

    /// Removes the oldest receive that wants `message`.
    #[inline]
    pub fn take(&mut self, message: &Pattern) -> Option<usize> {
        if !self.index.is_empty()
            && let Some(id) = self.take_indexed(message)
        {
            return Some(id);
        }
        self.take_recent(
            |entry| entry.pattern.accepts(message),
            |queue| queue.take_indexed(message),
        )
    }

    /// Removes the receive that was pushed with `pattern`, and given `ticket` then.
    pub fn cancel(&mut self, pattern: Pattern, ticket: Ticket) {
        let take_indexed = |queue: &mut Self| queue.index.remove(&(pattern, ticket));
        take_indexed(self)
            .or_else(|| self.take_recent(|entry| entry.ticket == ticket, take_indexed));
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.recent.shrink_to_fit();
    }

    /// Searches the front of `recent`. If there is more, it moves all into the index, and searches that instead.
    #[inline]
    fn take_recent(
        &mut self,
        is_wanted: impl Fn(&Entry) -> bool,
        take_indexed: impl FnOnce(&mut Self) -> Option<usize>,
    ) -> Option<usize> {
        match self.recent.iter().take(MATCH_SCAN).position(is_wanted) {
            Some(position) => self.recent.remove(position).map(|entry| entry.id),
            None if self.recent.len() <= MATCH_SCAN => None,
            None => {
                self.index_recent();
                take_indexed(self)
            }
        }
    }

    #[cold]
    fn index_recent(&mut self) {
        for Entry {
            pattern,
            ticket,
            id,
        } in self.recent.drain(..)
        {
            self.indexed_shapes[pattern.shape()] = true;
            self.index.insert((pattern, ticket), id);
        }
    }

    fn take_indexed(&mut self, message: &Pattern) -> Option<usize> {
        let oldest = |shape: usize| {
            let pattern = message.widened(shape);
            self.index
                .range((pattern, Ticket(0))..=(pattern, Ticket(u64::MAX)))
                .next()
                .map(|(key, _)| *key)
        };
        let shapes = (0..SHAPES).filter(|&shape| self.indexed_shapes[shape]);
        let key = shapes
            .filter_map(oldest)
            .min_by_key(|&(_, ticket)| ticket)?;
        self.index.remove(&key)
    }
}
