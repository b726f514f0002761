//! Neighbourhood collectives: a receive from each source and a send to each destination.

use std::ffi::c_int;

use crate::buffer::{Buffer, Elements};
use crate::call::Mpi;
use crate::communicator::{Comm, Edge, Topology};
use crate::ending::Ending;
use crate::exchange::{self, Messages, Peer};
use crate::failure::{Class, Outcome};
use crate::per_rank::PerRank;
use crate::request::Pending;

struct Neighbors {
    sources: Vec<Peer>,
    destinations: Vec<Peer>,
}

impl Neighbors {
    fn of(comm: &Comm) -> Outcome<Self> {
        let me = comm.inner.rank();
        let neighbor = |rank: c_int, tag: usize| Peer {
            rank: rank.try_into().ok(),
            tag: tag as u32,
        };
        let (sources, destinations) = match comm.topology.as_deref() {
            // In a ring of one or two, both neighbours are one rank. So the tag is the side on which a message arrives.
            Some(Topology::Cart(cart)) => (0..2 * cart.dimensions.len())
                .map(|side| {
                    let rank = cart.neighbor(me, side / 2, [-1, 1][side % 2]);
                    (neighbor(rank, side), neighbor(rank, side ^ 1))
                })
                .unzip(),
            Some(Topology::Graph(graph)) => {
                let both = |&rank: &c_int| (neighbor(rank, 0), neighbor(rank, 0));
                graph[me].iter().map(both).unzip()
            }
            Some(Topology::Distributed(graph)) => {
                let ends = |edges: &[Edge]| edges.iter().map(|it| neighbor(it.rank, 0)).collect();
                (ends(&graph.sources), ends(&graph.destinations))
            }
            None => return Err(Class::Topology.because("the communicator has no topology")),
        };
        Ok(Self {
            sources,
            destinations,
        })
    }
}

/// `input` gives the buffers for a number of destinations.
fn start(
    mpi: Mpi,
    input: impl FnOnce(usize) -> Outcome<Vec<Buffer>>,
    out: PerRank,
    comm: usize,
) -> Outcome<Pending> {
    let comm = mpi.comm(comm)?;
    let neighbors = Neighbors::of(&comm)?;
    let sent = Messages {
        buffers: input(neighbors.destinations.len())?,
        peers: neighbors.destinations,
    };
    let received = Messages {
        buffers: out.runs(&mpi, neighbors.sources.len())?,
        peers: neighbors.sources,
    };
    exchange::start(mpi, comm, sent, received)
}

/// How many parts an alltoall on `comm` sends and receives, among its neighbours or among all.
pub fn parts(comm: &Comm, is_among_neighbors: bool) -> Outcome<[usize; 2]> {
    if !is_among_neighbors {
        return Ok([comm.inner.size(); 2]);
    }
    let neighbors = Neighbors::of(comm)?;
    Ok([neighbors.destinations.len(), neighbors.sources.len()])
}

pub fn allgather(
    mpi: Mpi,
    input: Elements,
    out: PerRank,
    comm: usize,
    ending: impl Ending,
) -> Outcome {
    let input = |destinations| (0..destinations).map(|_| mpi.buffer(input)).collect();
    ending.run_request(mpi, || start(mpi, input, out, comm))
}

pub fn alltoall(
    mpi: Mpi,
    input: PerRank,
    out: PerRank,
    comm: usize,
    ending: impl Ending,
) -> Outcome {
    let input = |destinations| input.runs(&mpi, destinations);
    ending.run_request(mpi, || start(mpi, input, out, comm))
}
