//! Groups, which are lists of world ranks.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::c_int;

use crate::constants::{IDENT, SIMILAR, UNEQUAL};
use crate::failure::{Class, Outcome};

#[derive(Default)]
pub struct Group {
    members: Vec<u32>,
    /// Made at the first look-up, so that translating ranks one at a time is not quadratic.
    ranks_by_world_rank: OnceCell<HashMap<u32, c_int>>,
}

impl FromIterator<u32> for Group {
    fn from_iter<I: IntoIterator<Item = u32>>(members: I) -> Self {
        Self {
            members: members.into_iter().collect(),
            ranks_by_world_rank: OnceCell::new(),
        }
    }
}

impl Group {
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The world ranks, in the order of their ranks in the group.
    pub fn members(&self) -> impl Iterator<Item = u32> {
        self.members.iter().copied()
    }

    pub fn world_rank(&self, rank: c_int) -> Outcome<u32> {
        let member = self.members.get(rank as usize).copied();
        member.ok_or_else(|| {
            Class::Rank.because(format_args!("there is no rank {rank} in the group"))
        })
    }

    pub fn rank_of(&self, world_rank: u32) -> Option<c_int> {
        if self.members.get(world_rank as usize) == Some(&world_rank) {
            return Some(world_rank as c_int);
        }
        let ranks = self
            .ranks_by_world_rank
            .get_or_init(|| self.members().zip(0..).collect());
        ranks.get(&world_rank).copied()
    }

    pub fn contains(&self, world_rank: u32) -> bool {
        self.rank_of(world_rank).is_some()
    }

    /// The members that are not in `other`.
    pub fn without(&self, other: &Self) -> impl Iterator<Item = u32> {
        self.members().filter(|&member| !other.contains(member))
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.without(other).next().is_none()
    }

    /// The result of `MPI_Group_compare`.
    pub fn compare(&self, other: &Self) -> c_int {
        if std::ptr::eq(self, other) || self.members == other.members {
            IDENT
        } else if self.size() == other.size() && self.is_subset(other) {
            SIMILAR
        } else {
            UNEQUAL
        }
    }
}
