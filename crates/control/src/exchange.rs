//! The exchanges of start-up. In an exchange each rank publishes an address record, which its peers look up at first contact,
//! and a *class*: the facts that every rank must know of it, such as the rmpi that it was built with.
//!
//! Most ranks of a job are of one class, and placements are regular. So the [`Digest`] that every rank gets, with each
//! class once and a short description of who is in which, does not grow with the job.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use crate::MAX_RANKS;

/// The error of ranks whose [identifiers](crate::framing::identifier) differ.
pub const MIXED_BUILDS: &str = "the ranks were built with different versions of rmpi\n  \
    Rebuild all the job's programs with one. C and Python programs need only the same libmpi_abi.so on every node.";

/// What one rank brings to an exchange.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Publication {
    /// Its rank in the world.
    pub rank: usize,
    /// See [`crate::message::Welcome::node`].
    pub node: u64,
    /// Only ranks look inside, so that it can change without the launcher.
    pub class: Vec<u8>,
    /// Likewise.
    pub record: Vec<u8>,
}

/// Names the address record that `rank` has published in an `exchange`, counted from 0.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the fields' names say it all")]
pub struct RecordId {
    pub exchange: u32,
    pub rank: usize,
}

/// What every rank takes from an exchange.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Digest {
    /// Each rank's node. Nodes are numbered in the order of their lowest ranks.
    pub node_of: RankMap,
    /// Each rank's class.
    pub classes: Column<Vec<u8>>,
}

impl Digest {
    /// `publications` are in rank order.
    pub fn of(publications: &[Publication]) -> Self {
        Self {
            node_of: Column::of(publications.iter().map(|it| &it.node)).index_of,
            classes: Column::of(publications.iter().map(|it| &it.class)),
        }
    }
}

/// A value for each of some consecutive ranks, with equal values stored once.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Column<T> {
    /// In order of first appearance.
    pub distinct: Vec<T>,
    /// Each rank's index into those.
    pub index_of: RankMap,
}

impl<T: Hash + Eq + Clone> Column<T> {
    /// `values` are in rank order.
    pub fn of<'a>(values: impl IntoIterator<Item = &'a T>) -> Self
    where
        T: 'a,
    {
        let mut known = HashMap::new();
        let mut distinct = Vec::new();
        let index_of = |value: &'a T| {
            *known.entry(value).or_insert_with(|| {
                distinct.push(value.clone());
                distinct.len() as u32 - 1
            })
        };
        let indices: Vec<u32> = values.into_iter().map(index_of).collect();
        Self {
            distinct,
            index_of: RankMap::of(&indices),
        }
    }
}

impl<T> Column<T> {
    /// The value of each rank.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        let indices = self.index_of.numbers();
        indices.map_while(|index| self.distinct.get(index as usize))
    }
}

/// A number for each rank, as blocks that repeat. Ranks that fill nodes in turn take one or two blocks, and so do ranks
/// that are dealt round the nodes.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct RankMap {
    ranks: u32,
    blocks: Vec<Block>,
}

/// `count` consecutive numbers from `first`, each for `ranks_each` consecutive ranks.
#[derive(Serialize, Deserialize, Debug, Clone)]
struct Block {
    first: u32,
    count: u32,
    ranks_each: u32,
}

impl RankMap {
    /// `numbers` are in rank order.
    pub fn of(numbers: &[u32]) -> Self {
        let starts_again = |&at: &usize| numbers[at] == numbers[0] && numbers[at - 1] != numbers[0];
        let period = (1..numbers.len())
            .find(starts_again)
            .filter(|&period| numbers.starts_with(&numbers[period..]))
            .unwrap_or(numbers.len());
        let mut blocks: Vec<Block> = Vec::new();
        for run in numbers[..period].chunk_by(|a, b| a == b) {
            let ranks_each = run.len() as u32;
            match blocks.last_mut() {
                Some(last)
                    if last.ranks_each == ranks_each && last.first + last.count == run[0] =>
                {
                    last.count += 1;
                }
                _ => blocks.push(Block {
                    first: run[0],
                    count: 1,
                    ranks_each,
                }),
            }
        }
        Self {
            ranks: numbers.len() as u32,
            blocks,
        }
    }

    /// The number of each rank.
    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        let period = self.blocks.iter().flat_map(|block| {
            let numbers = block.first..block.first.saturating_add(block.count);
            numbers.flat_map(|number| std::iter::repeat_n(number, block.ranks_each as usize))
        });
        period.cycle().take(MAX_RANKS.min(self.ranks as usize))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn usual_placements_take_two_blocks_at_most() {
        let placements: [fn(u32) -> u32; 3] =
            [|rank| rank / 48, |rank| rank % 977, |rank| rank / 4 % 50];
        for node_of in placements {
            let nodes: Vec<u32> = (0..100_003).map(node_of).collect();
            let map = RankMap::of(&nodes);
            assert!(map.blocks.len() <= 2 && map.numbers().eq(nodes));
        }
    }

    proptest! {
        #[test]
        fn any_values_come_back(values in prop::collection::vec(0..4u8, 0..12), repeats in 1..4usize) {
            let values = values.repeat(repeats);
            prop_assert!(Column::of(&values).values().eq(&values));
        }
    }
}
