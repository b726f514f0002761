//! The times of a cluster's links, for judging an algorithm at a size that no test can start.
//!
//! A frame takes its sender's core, between nodes the port of each, and then its receiver's core. Each of those serves
//! one frame at a time. The switches have no limit, and computing takes no time.

use std::ops::Range;
use std::time::Duration;

use super::caches::{CacheCosts, Caches, LinkCosts};

/// The links between nodes, and the caches of a node.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ClusterCosts {
    /// Each core's part of a frame within a node.
    pub overhead: Duration,
    pub between: LinkCosts,
    pub caches: CacheCosts,
}

/// When a core or a port will have done all that it was given.
#[derive(Clone, Copy, Default)]
struct Server(Duration);

impl Server {
    /// Gives it work at `now`, and returns when it starts on that.
    fn book(&mut self, now: Duration, time: Duration) -> Duration {
        let start = self.0.max(now);
        self.0 = start + time;
        start
    }
}

/// What has crossed between nodes.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// Frames, that is.
    pub messages: u64,
    /// Their payloads.
    pub bytes: u64,
}

pub struct Cluster {
    costs: ClusterCosts,
    node_of: Vec<u32>,
    cores: Vec<Server>,
    /// Each node's, outwards and inwards.
    ports: Vec<[Server; 2]>,
    /// Each rank's place on its node.
    core_of: Vec<u8>,
    caches: Caches,
    pub traffic: Traffic,
}

impl Cluster {
    /// `areas` has the addresses of all ranks' shared areas.
    pub fn new(costs: ClusterCosts, node_of: &[u32], areas: Range<usize>) -> Self {
        let mut used = vec![0; node_of.len()];
        let next_core = |&node: &u32| {
            used[node as usize] += 1;
            used[node as usize] - 1
        };
        Self {
            core_of: node_of.iter().map(next_core).collect(),
            caches: Caches::new(costs.caches, areas),
            costs,
            node_of: node_of.into(),
            cores: vec![Server::default(); node_of.len()],
            ports: vec![Default::default(); node_of.len()],
            traffic: Traffic::default(),
        }
    }

    fn nodes(&self, ends: [usize; 2]) -> Option<[usize; 2]> {
        Some(ends.map(|rank| self.node_of[rank] as usize)).filter(|[from, to]| from != to)
    }

    fn within(&self, ends: [usize; 2]) -> LinkCosts {
        let ClusterCosts {
            caches, overhead, ..
        } = self.costs;
        caches.link(ends.map(|rank| self.core_of[rank]), overhead)
    }

    /// When the core of `rank` will have done all that it was given.
    pub fn free_at(&self, rank: usize) -> Duration {
        self.cores[rank].0
    }

    /// Makes the core of `rank` pay for what `work` does with the caches.
    pub fn charge(&mut self, now: Duration, rank: usize, work: impl FnOnce(&mut Caches)) {
        self.caches
            .run(self.core_of[rank], self.free_at(rank).max(now));
        work(&mut self.caches);
        self.cores[rank].0 = self.caches.clock;
    }

    /// Sends a frame, and returns when its first byte reaches the other end.
    pub fn depart(&mut self, now: Duration, ends: [usize; 2], bytes: usize) -> Duration {
        let (within, between) = (self.within(ends), self.costs.between);
        let Some([node, _]) = self.nodes(ends) else {
            let time = within.overhead + within.time(bytes);
            return self.cores[ends[0]].book(now, time) + within.latency - within.overhead;
        };
        self.traffic.messages += 1;
        self.traffic.bytes += bytes as u64;
        let posted = self.cores[ends[0]].book(now, between.overhead);
        self.ports[node][0].book(posted, between.time(bytes)) + between.latency - between.overhead
    }

    /// Receives a frame whose first byte has come, and returns when its rank has all of it.
    pub fn arrive(&mut self, now: Duration, ends: [usize; 2], bytes: usize) -> Duration {
        let (within, between) = (self.within(ends), self.costs.between);
        let (now, time) = match self.nodes(ends) {
            None => (now, within.overhead + within.time(bytes)),
            Some([_, node]) => {
                let time = between.time(bytes);
                (self.ports[node][1].book(now, time) + time, between.overhead)
            }
        };
        self.cores[ends[1]].book(now, time) + time
    }
}
