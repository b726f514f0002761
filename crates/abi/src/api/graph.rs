//! The functions on graph topologies. Ranks are never reordered.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Element, RawSpan, RawSpanMut};

use super::communicator::{duplicate, split};
use super::info;
use crate::call::Mpi;
use crate::communicator::{Comm, DistributedGraph, Edge, Topology};
use crate::constants::{PROC_NULL, UNDEFINED};
use crate::count;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

const CART: c_int = 211;
const GRAPH: c_int = 212;
const DIST_GRAPH: c_int = 213;
/// `MPI_UNWEIGHTED`, as an address.
const UNWEIGHTED: usize = 10;

pub fn topo_test(mpi: Mpi, comm: usize, kind: Pointer<c_int>) -> Outcome {
    kind.set(match mpi.comm(comm)?.topology.as_deref() {
        Some(Topology::Cart(_)) => CART,
        Some(Topology::Graph(_)) => GRAPH,
        Some(Topology::Distributed(_)) => DIST_GRAPH,
        None => UNDEFINED,
    })
}

/// Each node's neighbours. `ends` says where in `edges` each node's end.
fn read_graph(
    parent: &Comm,
    nodes: c_int,
    ends: Pointer<c_int>,
    edges: Pointer<c_int>,
) -> Outcome<Vec<Vec<c_int>>> {
    let size = parent.inner.size();
    if nodes as usize > size {
        return Err(Class::Arg.because(format_args!("{nodes} nodes do not fit {size} ranks")));
    }
    let mut start = 0;
    let mut graph = Vec::new();
    for end in ends.get_all(nodes as usize)? {
        if end < start {
            return Err(Class::Arg.because(format_args!("the index falls from {start} to {end}")));
        }
        let neighbors = edges.at(start as usize).get_all((end - start) as usize)?;
        if let Some(node) = neighbors.iter().find(|node| !(0..nodes).contains(node)) {
            return Err(Class::Rank.because(format_args!("the graph has no node {node}")));
        }
        graph.push(neighbors);
        start = end;
    }
    Ok(graph)
}

pub fn graph_create(
    mpi: Mpi,
    comm: usize,
    nodes: c_int,
    ends: Pointer<c_int>,
    edges: Pointer<c_int>,
    _reorder: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    let graph = read_graph(&parent, nodes, ends, edges)?;
    let colour = (parent.inner.rank() < graph.len()).then_some(0);
    made.set(split(
        mpi,
        &parent,
        colour,
        0,
        Some(Topology::Graph(graph)),
    )?)
}

pub fn graph_map(
    mpi: Mpi,
    comm: usize,
    nodes: c_int,
    ends: Pointer<c_int>,
    edges: Pointer<c_int>,
    mapped: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let nodes = read_graph(&comm, nodes, ends, edges)?.len();
    mapped.set(comm.rank_among_first(nodes))
}

fn graph(comm: &Comm) -> Outcome<&[Vec<c_int>]> {
    match comm.topology.as_deref() {
        Some(Topology::Graph(graph)) => Ok(graph),
        _ => Err(Class::Topology.because("the communicator has no graph topology")),
    }
}

/// Stores as many of `values` as there is `room` for.
fn store(array: Pointer<c_int>, room: c_int, values: impl Iterator<Item = c_int>) -> Outcome {
    array.set_all(values.take(count::checked(room)?))
}

pub fn graphdims_get(
    mpi: Mpi,
    comm: usize,
    nodes: Pointer<c_int>,
    edges: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let graph = graph(&comm)?;
    nodes.set(graph.len() as c_int)?;
    edges.set(graph.iter().map(Vec::len).sum::<usize>() as c_int)
}

pub fn graph_get(
    mpi: Mpi,
    comm: usize,
    node_room: c_int,
    edge_room: c_int,
    ends: Pointer<c_int>,
    edges: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let graph = graph(&comm)?;
    let sums = graph.iter().scan(0, |end, neighbors| {
        *end += neighbors.len() as c_int;
        Some(*end)
    });
    store(ends, node_room, sums)?;
    store(edges, edge_room, graph.iter().flatten().copied())
}

pub fn graph_neighbors_count(mpi: Mpi, comm: usize, rank: c_int, count: Pointer<c_int>) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    count.set(graph(&comm)?[comm.checked_rank(rank)?].len() as c_int)
}

pub fn graph_neighbors(
    mpi: Mpi,
    comm: usize,
    rank: c_int,
    room: c_int,
    neighbors: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let found = &graph(&comm)?[comm.checked_rank(rank)?];
    store(neighbors, room, found.iter().copied())
}

/// `count` edges from index `first` on. Without weights, each weighs 1.
fn read_edges(
    comm: &Comm,
    (first, count): (usize, c_int),
    ranks: Pointer<c_int>,
    weights: Pointer<c_int>,
) -> Outcome<Vec<Edge>> {
    let edge = |index: usize| {
        let rank = ranks.at(index).get()?;
        if rank != PROC_NULL {
            comm.checked_rank(rank)?;
        }
        let weight = match weights.addr() {
            UNWEIGHTED => 1,
            _ => weights.at(index).get()?,
        };
        Ok(Edge { rank, weight })
    };
    (first..first + count::checked(count)?).map(edge).collect()
}

fn register(mpi: Mpi, parent: &Comm, graph: DistributedGraph, made: Pointer<usize>) -> Outcome {
    let topology = Rc::new(Topology::Distributed(graph));
    made.set(duplicate(mpi, parent, Some(topology))?)
}

pub fn dist_graph_create_adjacent(
    mpi: Mpi,
    comm: usize,
    in_degree: c_int,
    sources: Pointer<c_int>,
    source_weights: Pointer<c_int>,
    out_degree: c_int,
    destinations: Pointer<c_int>,
    destination_weights: Pointer<c_int>,
    hints: usize,
    _reorder: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    info::check_hints(hints)?;
    let graph = DistributedGraph {
        sources: read_edges(&parent, (0, in_degree), sources, source_weights)?,
        destinations: read_edges(&parent, (0, out_degree), destinations, destination_weights)?,
        is_weighted: source_weights.addr() != UNWEIGHTED
            && destination_weights.addr() != UNWEIGHTED,
    };
    register(mpi, &parent, graph, made)
}

/// An edge on its way to its two ends: source, destination and weight.
type Record = [c_int; 3];

/// Any rank may name any edge, so each edge is first sent to both of its ends.
pub fn dist_graph_create(
    mpi: Mpi,
    comm: usize,
    count: c_int,
    sources: Pointer<c_int>,
    degrees: Pointer<c_int>,
    destinations: Pointer<c_int>,
    weights: Pointer<c_int>,
    hints: usize,
    _reorder: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    info::check_hints(hints)?;
    let mut outgoing: BTreeMap<usize, Vec<Record>> = BTreeMap::new();
    let mut first = 0;
    for index in 0..count::checked(count)? {
        let source = sources.at(index).get()?;
        let degree = degrees.at(index).get()?;
        for Edge { rank, weight } in read_edges(&parent, (first, degree), destinations, weights)? {
            let ends = [source, rank];
            for &end in &ends[..if source == rank { 1 } else { 2 }] {
                let records = outgoing.entry(parent.checked_rank(end)?).or_default();
                records.push([source, rank, weight]);
            }
            first += 1;
        }
    }
    let mut graph = DistributedGraph {
        sources: Vec::new(),
        destinations: Vec::new(),
        is_weighted: weights.addr() != UNWEIGHTED,
    };
    let me = parent.inner.rank() as c_int;
    for [source, destination, weight] in exchange(mpi, &parent, &outgoing)? {
        let edge = |rank| Edge { rank, weight };
        if destination == me {
            graph.sources.push(edge(source));
        }
        if source == me {
            graph.destinations.push(edge(destination));
        }
    }
    register(mpi, &parent, graph, made)
}

/// The records that other ranks have for this one, in the order of those ranks.
fn exchange(
    mpi: Mpi,
    comm: &Comm,
    outgoing: &BTreeMap<usize, Vec<Record>>,
) -> Outcome<Vec<Record>> {
    // SAFETY: the call is over, or the transports are shut down, before the records are dropped.
    let part = |(&rank, records): (&usize, &Vec<Record>)| (rank, unsafe { RawSpan::of(records) });
    let parts: Vec<_> = outgoing.iter().map(part).collect();
    let mut incoming: BTreeMap<usize, Vec<Record>> = BTreeMap::new();
    let mut room = |source: usize, bytes: usize| {
        let records = incoming.entry(source).or_default();
        records.resize(bytes / size_of::<Record>(), Record::default());
        // SAFETY: each source sends once, and the call is over, or the transports are shut down, before its records are used.
        unsafe { RawSpanMut::of(records) }
    };
    mpi.call(|engine| engine.sparse_alltoall(&comm.inner, Element::OPAQUE, &parts, &mut room))?;
    Ok(incoming.into_values().flatten().collect())
}

fn distributed(comm: &Comm) -> Outcome<&DistributedGraph> {
    match comm.topology.as_deref() {
        Some(Topology::Distributed(graph)) => Ok(graph),
        _ => Err(Class::Topology.because("the communicator has no distributed graph topology")),
    }
}

pub fn dist_graph_neighbors_count(
    mpi: Mpi,
    comm: usize,
    in_degree: Pointer<c_int>,
    out_degree: Pointer<c_int>,
    is_weighted: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let graph = distributed(&comm)?;
    in_degree.set(graph.sources.len() as c_int)?;
    out_degree.set(graph.destinations.len() as c_int)?;
    is_weighted.set(graph.is_weighted.into())
}

pub fn dist_graph_neighbors(
    mpi: Mpi,
    comm: usize,
    source_room: c_int,
    sources: Pointer<c_int>,
    source_weights: Pointer<c_int>,
    destination_room: c_int,
    destinations: Pointer<c_int>,
    destination_weights: Pointer<c_int>,
) -> Outcome {
    let comm = mpi.intracomm(comm)?;
    let graph = distributed(&comm)?;
    let store_edges = |edges: &[Edge], room, ranks, weights: Pointer<c_int>| {
        if graph.is_weighted && weights.addr() != UNWEIGHTED {
            store(weights, room, edges.iter().map(|edge| edge.weight))?;
        }
        store(ranks, room, edges.iter().map(|edge| edge.rank))
    };
    store_edges(&graph.sources, source_room, sources, source_weights)?;
    store_edges(
        &graph.destinations,
        destination_room,
        destinations,
        destination_weights,
    )
}
