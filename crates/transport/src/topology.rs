//! Where the ranks of a job are, and what lies between them.

use std::sync::Arc;

use crate::cache::Cache;

/// What a rank knows of the job's nodes. It never changes.
#[derive(Clone)]
pub struct Topology {
    /// This rank.
    pub rank: usize,
    /// The index of each rank's node.
    pub(crate) node_of: Arc<[u32]>,
    /// The name of each node.
    pub(crate) hosts: Arc<[String]>,
    /// Whether the ranks of a node talk through shared memory.
    pub(crate) has_shm: bool,
    /// Whether ranks outnumber cores on this node. All its ranks agree.
    pub is_oversubscribed: bool,
    /// The cache that the job's sizes follow from.
    pub cache: Cache,
}

impl Topology {
    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.node_of.len()
    }

    /// The index of a rank's node.
    pub fn node(&self, rank: usize) -> usize {
        self.node_of[rank] as usize
    }

    /// Equal for exactly those ranks that talk through shared memory. If the job uses none, each is as a node of its own.
    pub fn shm_group(&self, rank: usize) -> usize {
        if self.has_shm { self.node(rank) } else { rank }
    }

    /// The name of a rank's node.
    pub fn host(&self, rank: usize) -> &str {
        &self.hosts[self.node(rank)]
    }
}

/// What frames travel over.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// Its name in `--transport`.
    pub transport: &'static str,
    /// The RDMA port or the network interface.
    pub device: Option<String>,
    /// The port's rated speed.
    pub gbit_per_s: Option<f64>,
}
