//! A network in memory and in virtual time, on which tests run the engine of many ranks in one thread.
//!
//! Everything that the contract leaves open comes from a seed: the capabilities, every delay, where a payload is cut,
//! and which calls are refused. A breach of the contract, such as a read of memory that is no longer exposed, is a panic.

mod caches;
mod cluster;
mod endpoint;
mod wire;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

pub use self::caches::{CacheCosts, Caches, LinkCosts};
pub use self::cluster::{ClusterCosts, Traffic};
use self::endpoint::Endpoint;
pub use self::wire::Model;
use self::wire::Wire;
use crate::cpu_cache::Cache;
use crate::router::Router;
use crate::shm::Area;
use crate::topology::{Hosts, Route, Topology};

/// The network of one simulated job.
pub struct Simulation(Rc<RefCell<Wire>>);

impl Simulation {
    /// A network, and the router of each rank. `node_of` has their nodes, counted from 0.
    pub fn new(seed: u64, model: Model, node_of: &[u32]) -> (Self, Vec<Router>) {
        let ranks = node_of.len();
        let areas = Rc::new(bytemuck::zeroed_slice_box::<Area>(ranks));
        let addresses = areas.as_ptr_range().start.addr()..areas.as_ptr_range().end.addr();
        let wire = Rc::new(RefCell::new(Wire::new(seed, model, node_of, addresses)));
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
                        areas: areas.clone(),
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

    /// Says which rank runs from now on, and so pays for the caches.
    pub fn run(&self, rank: usize) {
        RUNNING.set((Rc::downgrade(&self.0), rank));
    }

    /// Lets time pass until a rank has something new to poll, and [runs](Self::run) that rank. If none has, time passes
    /// until every core is free. It needs a timed model.
    pub fn next_with_news(&self) -> Option<usize> {
        let wire = &mut *self.0.borrow_mut();
        let rank = wire.next_with_news();
        match (rank, &wire.cluster) {
            (None, Some(cluster)) => {
                let ends = (0..wire.ranks.len()).map(|rank| cluster.free_at(rank));
                wire.now = ends.fold(wire.now, Duration::max);
            }
            _ => self.run(rank?),
        }
        rank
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

thread_local! {
    static RUNNING: RefCell<(Weak<RefCell<Wire>>, usize)> = const { RefCell::new((Weak::new(), 0)) };
}

/// If this thread [runs](Simulation::run) a rank of a timed model, its core pays for what `work` does with the caches.
pub fn charge(work: impl FnOnce(&mut Caches)) {
    // A rank may make calls while its thread ends.
    let _ = RUNNING.try_with(|running| {
        let (wire, rank) = &*running.borrow();
        if let Some(wire) = wire.upgrade()
            && let Wire {
                cluster: Some(cluster),
                now,
                ..
            } = &mut *wire.borrow_mut()
        {
            cluster.charge(*now, *rank, work);
        }
    });
}
