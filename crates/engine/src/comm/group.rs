//! An ordered set of ranks, and which of them share a node. Duplicates of a communicator share one.

use std::cell::OnceCell;

use rmpi_control::text;
use rmpi_transport::Topology;
use rustc_hash::FxHashMap;

pub struct Group {
    /// The world rank of each.
    pub members: std::rc::Rc<[u32]>,
    /// This rank's number in it.
    pub rank: usize,
    pub lowest_member: u32,
    /// Its ranks on each node that it spans, in rising order.
    pub nodes: Vec<Vec<usize>>,
    /// Which of those nodes each of its ranks is on.
    pub node_of: Vec<u32>,
    /// The largest power of two such that each aligned block of that many ranks lies on one node.
    pub local_block: usize,
    ranks_by_world_rank: OnceCell<FxHashMap<u32, usize>>,
}

impl Group {
    pub fn new(members: std::rc::Rc<[u32]>, topology: &Topology) -> Self {
        let by_node = text::group(
            members
                .iter()
                .map(|&member| topology.shm_group(member as usize))
                .zip(0..),
        );
        let nodes: Vec<Vec<usize>> = by_node.into_iter().map(|(_, ranks)| ranks).collect();
        let mut node_of = vec![0; members.len()];
        for (node, ranks) in nodes.iter().enumerate() {
            for &rank in ranks {
                node_of[rank] = node as u32;
            }
        }
        let boundaries = (1..members.len()).filter(|&rank| node_of[rank] != node_of[rank - 1]);
        let block_bits = boundaries.map(usize::trailing_zeros).min();
        Self {
            rank: members
                .iter()
                .position(|&member| member as usize == topology.rank)
                .unwrap_or_default(),
            lowest_member: members.iter().copied().min().unwrap_or(0),
            local_block: block_bits.map_or(members.len().next_power_of_two(), |bits| 1 << bits),
            members,
            nodes,
            node_of,
            ranks_by_world_rank: OnceCell::new(),
        }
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
