//! A network in memory and in virtual time, on which tests run the engine of many ranks in one thread.
//!
//! Everything that the contract leaves open comes from a seed: the capabilities, every delay, where a payload is cut,
//! and which calls are refused. A breach of the contract, such as a transfer to a deregistered region, is a panic.

mod endpoint;
mod wire;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use self::endpoint::Endpoint;
pub use self::wire::Model;
use self::wire::Wire;
use crate::cache::Cache;
use crate::router::Router;
use crate::topology::{Route, Topology};

/// The network of one simulated job.
pub struct Simulation(Rc<RefCell<Wire>>);

impl Simulation {
    /// A network, and the router of each of its `ranks`.
    pub fn new(
        seed: u64,
        model: Model,
        ranks: usize,
        ranks_per_node: usize,
    ) -> (Self, Vec<Router>) {
        let wire = Rc::new(RefCell::new(Wire::new(seed, model, ranks)));
        let router = |rank: usize| {
            let topology = Topology {
                has_shm: true,
                rank,
                node_of: (0..ranks)
                    .map(|rank| (rank / ranks_per_node) as u32)
                    .collect(),
                hosts: (0..ranks.div_ceil(ranks_per_node))
                    .map(|node| format!("node{node}"))
                    .collect(),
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

    /// The time since the start.
    pub fn now(&self) -> Duration {
        self.0.borrow().now
    }

    /// Whether nothing is under way, waits to be polled, or is registered.
    pub fn is_quiet(&self) -> bool {
        self.0.borrow().is_quiet()
    }
}
