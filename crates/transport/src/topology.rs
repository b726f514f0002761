//! Where the ranks of a job are, and what lies between them.

use std::sync::{Arc, OnceLock};

use rmpi_control::text;

use crate::cpu_cache::Cache;

/// What a rank knows of the job's nodes. It never changes.
#[derive(Clone)]
pub struct Topology {
    /// This rank.
    pub rank: usize,
    /// The index of each rank's node.
    pub(crate) node_of: Arc<[u32]>,
    pub(crate) hosts: Arc<Hosts>,
    /// Whether the ranks of a node talk through shared memory.
    pub(crate) has_shm: bool,
    /// Whether ranks outnumber cores on this node. All its ranks agree.
    pub is_oversubscribed: bool,
    /// The cache that the job's sizes follow from.
    pub cache: Cache,
}

/// The names of the nodes, which are looked up when a message needs them.
pub(crate) struct Hosts {
    names: Vec<OnceLock<String>>,
    /// Gives the name of a rank's node.
    look_up: Box<dyn Fn(usize) -> String + Send + Sync>,
}

impl Hosts {
    pub fn new(
        nodes: usize,
        look_up: impl Fn(usize) -> String + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            names: vec![OnceLock::new(); nodes],
            look_up: Box::new(look_up),
        })
    }
}

impl Topology {
    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.hosts.names.len()
    }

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
        self.hosts.names[self.node(rank)].get_or_init(|| (self.hosts.look_up)(rank))
    }

    /// One of `ranks` for each node that they are on.
    pub(crate) fn one_for_each_node(&self, ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut is_seen = vec![false; self.nodes()];
        let is_first = |&rank: &usize| !std::mem::replace(&mut is_seen[self.node(rank)], true);
        ranks.into_iter().filter(is_first).collect()
    }

    /// "a, b, c and 61 more", for the nodes of `ranks`.
    pub(crate) fn hosts_of(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        text::names_of(&self.one_for_each_node(ranks), |&rank| self.host(rank))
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
