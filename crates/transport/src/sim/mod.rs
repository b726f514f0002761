//! A network in memory and in virtual time, on which tests run the engine of many ranks in one thread.
//!
//! Everything that the contract leaves open comes from a seed: the capabilities, every delay, where a payload is cut,
//! and which calls are refused. A breach of the contract, such as a read of memory that is no longer exposed, is a panic.

mod cluster;
mod endpoint;
mod wire;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use self::cluster::{ClusterCosts, LinkCosts, Traffic};
use self::endpoint::Endpoint;
pub use self::wire::Model;
use self::wire::Wire;
use crate::cpu_cache::Cache;
use crate::router::Router;
use crate::topology::{Hosts, Route, Topology};

/// The network of one simulated job.
pub struct Simulation(Rc<RefCell<Wire>>);

impl Simulation {
    /// A network, and the router of each rank. `node_of` has their nodes, counted from 0.
    pub fn new(seed: u64, model: Model, node_of: &[u32]) -> (Self, Vec<Router>) {
        let ranks = node_of.len();
        let wire = Rc::new(RefCell::new(Wire::new(seed, model, node_of)));
        let nodes = node_of.iter().max().map_or(0, |last| last + 1);
        let node_of: Arc<[u32]> = node_of.into();
        let placement = node_of.clone();
        let hosts = Hosts::new(nodes as usize, move |rank| {
            format!("node{}", placement[rank])
        });
        let router = |rank: usize| {
            let topology = Topology {
                has_shm: true,
                rank,
                node_of: node_of.clone(),
                hosts: hosts.clone(),
                is_oversubscribed: false,
                cache: Cache::new(Cache::USUAL_BYTES, None),
            };
            let route = Route {
                transport: "sim",
                ..Route::default()
            };
            Router::new(
                topology,
                None,
                Some((
                    Box::new(Endpoint {
                        rank,
                        wire: wire.clone(),
                    }),
                    route,
                )),
            )
        };
        let routers = (0..ranks).map(router).collect();
        (Self(wire), routers)
    }

    /// Lets time pass, and the wire deliver what is due.
    pub fn advance(&self, time: Duration) {
        self.0.borrow_mut().advance(time);
    }

    /// Lets time pass until a rank has something new to poll, and gives that rank. It needs a timed model.
    pub fn next_with_news(&self) -> Option<usize> {
        self.0.borrow_mut().next_with_news()
    }

    /// What has crossed between the nodes of a timed model since the last call.
    pub fn take_traffic(&self) -> Traffic {
        let cluster = &mut self.0.borrow_mut().cluster;
        cluster
            .as_mut()
            .map(|it| std::mem::take(&mut it.traffic))
            .unwrap_or_default()
    }

    /// The time since the start.
    pub fn now(&self) -> Duration {
        self.0.borrow().now
    }

    /// Whether nothing is under way, waits to be polled, or is exposed.
    pub fn is_quiet(&self) -> bool {
        self.0.borrow().is_quiet()
    }
}
