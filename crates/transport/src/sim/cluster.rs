//! The times of a cluster's links, for judging an algorithm at a size that no test can start.
//!
//! A frame takes its sender's core, between nodes the port of each, and then its receiver's core. Each of those serves
//! one frame at a time. The switches have no limit, and computing takes no time.

use std::time::Duration;

/// What a frame costs on one kind of link.
#[derive(Clone, Copy, Debug)]
pub struct LinkCosts {
    /// For an empty frame, from the start of its send to the end of its receive.
    pub latency: Duration,
    /// Each core's part of that.
    pub overhead: Duration,
    /// The speed of a core's copy within a node, and of a node's port between nodes.
    pub bytes_per_us: u64,
}

impl LinkCosts {
    /// The time that `bytes` take at that speed.
    pub fn time(&self, bytes: usize) -> Duration {
        Duration::from_nanos(bytes as u64 * 1000 / self.bytes_per_us)
    }
}

/// The links within a node, and those between nodes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ClusterCosts {
    pub within: LinkCosts,
    pub between: LinkCosts,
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
    pub traffic: Traffic,
}

impl Cluster {
    pub fn new(costs: ClusterCosts, node_of: &[u32]) -> Self {
        Self {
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

    /// Sends a frame, and returns when its first byte reaches the other end. It `is_shared` if its sender has just copied
    /// the same bytes for another rank.
    pub fn depart(
        &mut self,
        now: Duration,
        ends: [usize; 2],
        bytes: usize,
        is_shared: bool,
    ) -> Duration {
        let ClusterCosts { within, between } = self.costs;
        let Some([node, _]) = self.nodes(ends) else {
            let time = within.overhead + within.time(if is_shared { 0 } else { bytes });
            return self.cores[ends[0]].book(now, time) + within.latency - within.overhead;
        };
        self.traffic.messages += 1;
        self.traffic.bytes += bytes as u64;
        let posted = self.cores[ends[0]].book(now, between.overhead);
        self.ports[node][0].book(posted, between.time(bytes)) + between.latency - between.overhead
    }

    /// Receives a frame whose first byte has come, and returns when its rank has all of it.
    pub fn arrive(&mut self, now: Duration, ends: [usize; 2], bytes: usize) -> Duration {
        let ClusterCosts { within, between } = self.costs;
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
