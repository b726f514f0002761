//! An ordered set of ranks, and which of them share a node. Duplicates of a communicator share one.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rmpi_control::text;
use rmpi_transport::Topology;
use rustc_hash::FxHashMap;

use super::keepers::Keepers;

pub struct Group {
    /// The world rank of each.
    pub members: Arc<[u32]>,
    /// This rank's number in it.
    pub rank: usize,
    pub lowest_member: u32,
    /// Which of the nodes that it spans each of its ranks is on. They are numbered in the order of their first ranks.
    pub node_of: Vec<u32>,
    /// Its ranks, node by node, and this rank's position among those.
    pub by_node: Vec<usize>,
    pub position: usize,
    /// The position at which each node starts, and then the number of ranks.
    pub node_starts: Vec<usize>,
    /// The same for each run of consecutive ranks on one node. With placement by slot, each node has one run.
    pub run_starts: Vec<usize>,
    /// Whether each node holds exactly one subtree of a reduction, as it does with a power of two of ranks on each.
    pub is_aligned: bool,
    /// The most ranks that it has on one node.
    pub widest_node: usize,
    /// Each node starts at a multiple of this power of two, which is as large as can be.
    pub node_alignment: usize,
    keepers: OnceLock<Keepers>,
    ranks_by_world_rank: OnceLock<FxHashMap<u32, usize>>,
}

/// Where in `nodes` each run of one node starts, and then their number.
fn starts(nodes: impl Iterator<Item = u32>) -> Vec<usize> {
    let nodes: Vec<u32> = nodes.collect();
    let is_start = |&index: &usize| index == 0 || nodes.get(index) != nodes.get(index - 1);
    (0..=nodes.len()).filter(is_start).collect()
}

impl Group {
    pub fn new(members: Arc<[u32]>, topology: &Topology) -> Self {
        let node_of_member = |&member: &u32| topology.shm_group(member as usize);
        let nodes = text::group(members.iter().map(node_of_member).zip(0..));
        let mut node_of = vec![0; members.len()];
        for (node, (_, ranks)) in nodes.iter().enumerate() {
            for &rank in ranks {
                node_of[rank] = node as u32;
            }
        }
        let by_node: Vec<usize> = nodes.into_iter().flat_map(|(_, ranks)| ranks).collect();
        let node_starts = starts(by_node.iter().map(|&rank| node_of[rank]));
        let block = node_starts.get(1).map_or(1, |end| end.next_power_of_two());
        let is_me = |&member: &u32| member as usize == topology.rank;
        let rank = members.iter().position(is_me).unwrap_or_default();
        Self {
            rank,
            lowest_member: members.iter().copied().min().unwrap_or(0),
            position: by_node.iter().position(|&it| it == rank).unwrap_or(0),
            run_starts: starts(node_of.iter().copied()),
            is_aligned: (0..members.len()).all(|rank| node_of[rank] as usize == rank / block),
            widest_node: node_starts
                .windows(2)
                .fold(0, |most, it| most.max(it[1] - it[0])),
            node_alignment: node_starts
                .iter()
                .rev()
                .skip(1)
                .fold(1 << 30, |all: usize, start| {
                    1 << (all | start).trailing_zeros()
                }),
            members,
            node_of,
            by_node,
            node_starts,
            keepers: OnceLock::new(),
            ranks_by_world_rank: OnceLock::new(),
        }
    }

    pub fn nodes(&self) -> usize {
        self.node_starts.len() - 1
    }

    /// The positions of the ranks on this rank's node.
    pub fn own_node(&self) -> Range<usize> {
        let node = self.node_of[self.rank] as usize;
        self.node_starts[node]..self.node_starts[node + 1]
    }

    /// Whether each rank's position is its number.
    pub fn is_in_order(&self) -> bool {
        self.run_starts.len() == self.node_starts.len()
    }

    pub fn keepers(&self) -> &Keepers {
        self.keepers.get_or_init(|| match self.is_aligned {
            true => Keepers::even(self.members.len()),
            false => Keepers::new(&self.node_of, &self.node_starts),
        })
    }

    /// The number in it of a world rank that belongs to it.
    #[inline(never)]
    pub fn rank_of(&self, world_rank: u32) -> usize {
        let ranks = self
            .ranks_by_world_rank
            .get_or_init(|| self.members.iter().copied().zip(0..).collect());
        ranks.get(&world_rank).copied().unwrap_or_default()
    }
}
