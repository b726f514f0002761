//! Neighbourhood collectives: a receive from each source and a send to each destination, on the
//! communicator's twin. Derived datatypes are packed as they go.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Element, Message, Request, Selector, SendMode};

use crate::buffer::{Buffer, Elements};
use crate::call::Mpi;
use crate::communicator::{Comm, Edge, Topology};
use crate::ending::Ending;
use crate::failure::{Class, Outcome};
use crate::overlap::Footprint;
use crate::per_rank::PerRank;
use crate::request::{Pending, Role};
use crate::scratch::Scratch;

/// The rank is absent beyond the edge of a grid.
struct Neighbor {
    rank: Option<usize>,
    tag: u32,
}

struct Neighbors {
    sources: Vec<Neighbor>,
    destinations: Vec<Neighbor>,
}

impl Neighbors {
    fn of(comm: &Comm) -> Outcome<Self> {
        let me = comm.inner.rank();
        let neighbor = |rank: c_int, tag: usize| Neighbor {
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

/// Replaces each of `sent` that a receive might overwrite with a copy, and gives the memory of the copies.
fn copy_overlapping(sent: &mut [Buffer], received: &[Buffer]) -> Outcome<Vec<Scratch>> {
    let written = Footprint::of(received.iter().map(Buffer::bounds));
    // The footprint spares most buffers the comparison with each receive.
    let is_at_risk = |buffer: &Buffer| {
        written.overlaps(buffer.bounds()) && received.iter().any(|it| it.may_overlap(buffer))
    };
    let mut copies = Vec::new();
    for buffer in sent.iter_mut().filter(|it| is_at_risk(it)) {
        let copy = Scratch::copy_of(buffer.data.readable())?;
        *buffer = Buffer::of_bytes(copy.bytes);
        copies.push(copy);
    }
    Ok(copies)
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
    let mut sent = input(neighbors.destinations.len())?;
    let received = out.runs(&mpi, neighbors.sources.len())?;
    let copies = copy_overlapping(&mut sent, &received)?;
    let twin = comm.twin();
    let requests = mpi.call(|engine| {
        let mut requests = Vec::with_capacity(sent.len() + received.len());
        for (&Neighbor { rank, tag }, buffer) in neighbors.sources.iter().zip(&received) {
            if rank.is_some() {
                let from = Selector {
                    source: rank,
                    tag: Some(tag),
                };
                requests.push(engine.irecv(twin, from, buffer.destination())?);
            }
        }
        for (&Neighbor { rank, tag }, buffer) in neighbors.destinations.iter().zip(&sent) {
            if let Some(to) = rank {
                let message = Message {
                    to,
                    tag,
                    element: Element::OPAQUE,
                    data: buffer.data.readable(),
                };
                requests.push(engine.isend(twin, message, SendMode::Standard)?);
            }
        }
        Ok(requests)
    })?;
    let pending = Pending::new(Request::Done, Role::Collective, comm);
    Ok(pending
        .and(requests)
        .keeping(Rc::new((sent, received, copies))))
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
