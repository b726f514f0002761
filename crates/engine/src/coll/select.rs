//! The tables that choose a collective's algorithm. Every rank of a call must come to the same row.

use rmpi_transport::Area;

use super::meeting::Meeting;
use super::{Collective, Steps};
use crate::comm::Spread;
use crate::error::Result;
use crate::tuning::{
    FLAT_RANKS, FLAT_REDUCE_BYTES, HANDLED_NODES, NODE_PART_BYTES, PAIR_EXCHANGE_BYTES,
    PIPELINE_BYTES, RING_PART_BYTES, SMALL_BYTES, SMALL_PART_BYTES,
};

/// Each collective's file says what these mean for it.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Algorithm {
    /// Straight from each rank to each that needs its data.
    Flat,
    /// Within each node first, and then among one rank of each, with few messages between nodes.
    ByNode,
    Binomial,
    Bruck,
    Doubling,
    Halving,
    Ring,
    Sharing,
    ThroughFirst,
    TwoTrees,
}

/// The way to the communicator's shared areas, if it has any and they suit this call. Otherwise see [`algorithm`].
#[inline(always)]
pub fn on_areas<'a, 'e>(
    steps: &'a mut Steps<'_, 'e>,
    collective: Collective,
    bytes: usize,
) -> Result<Option<Meeting<'a, 'e>>> {
    use {Collective::*, Spread::*};
    let is_short = bytes <= SMALL_BYTES;
    let are_suited = match (collective, steps.comm.spread()) {
        (_, Alone | Pair | Nodes) => false,
        // A meeting would make every rank wait for all, which programs do not expect of these.
        (Broadcast | Reduce, _) => !is_short,
        // Messages between all take one trip between cores, and a meeting at least two.
        (_, Few) if !steps.is_oversubscribed() => {
            bytes * (steps.comm.size() - 1) > FLAT_REDUCE_BYTES
        }
        _ => true,
    };
    if are_suited && steps.engine().is_some() && steps.element_bytes() <= Area::BUFFER_BYTES {
        return steps.meeting(bytes);
    }
    Ok(None)
}

/// `bytes` are a reduction's or a broadcast's whole data, and otherwise one rank's part. `Allgatherv` stands for one
/// whose parts are very uneven: each step of a ring would take as long as the longest.
#[inline(always)]
pub fn algorithm(steps: &Steps, collective: Collective, bytes: usize) -> Algorithm {
    use {Algorithm::*, Collective::*, Spread::*};
    let comm = steps.comm;
    let (ranks, nodes) = (comm.size(), comm.nodes());
    // Pipelines take many steps, each of which would wait for a test of a non-blocking call.
    let is_blocking = steps.is_blocking;
    let is_short = bytes <= SMALL_BYTES;
    // Unless each node holds one subtree, a message between nodes carries several partial results.
    let are_partials_short =
        || comm.group.is_aligned || bytes * nodes.ilog2() as usize <= 2 * SMALL_BYTES;
    let has_tiny_parts = bytes <= SMALL_PART_BYTES && ranks > FLAT_RANKS;
    // A node's ranks deal out the other nodes. With many of those each has too many messages, and with few, too much to copy.
    let may_deal_out_nodes = || {
        let ranks_per_handler = (ranks / (nodes * nodes)).max(1);
        ranks >= 2 * nodes
            && nodes * nodes <= HANDLED_NODES * ranks
            && bytes * ranks_per_handler <= NODE_PART_BYTES
    };
    match (collective, comm.spread()) {
        (Barrier, Alone | Pair | Few) => Flat,
        (Barrier, _) => Doubling,

        (Broadcast, Alone | Pair) => Flat,
        (Broadcast, Few) if is_short => Flat,
        (Broadcast, Nodes) if bytes > PIPELINE_BYTES && is_blocking => TwoTrees,
        (Broadcast, _) => Binomial,

        (Allreduce, Pair) if bytes <= PAIR_EXCHANGE_BYTES => Flat,
        (Allreduce, Few) if is_short && steps.is_oversubscribed() => ThroughFirst,
        (Allreduce, Few) if bytes * (ranks - 1) <= FLAT_REDUCE_BYTES => Flat,
        (Allreduce, Alone) => Doubling,
        (Allreduce, _) if is_short && are_partials_short() => Doubling,
        (Allreduce, Nodes) if !comm.group.is_aligned => ByNode,
        (Allreduce, _) => Halving,

        (Reduce, Alone | Pair) => Binomial,
        (Reduce, Few | Many) if is_short => Binomial,
        (Reduce, Nodes) if is_short && are_partials_short() => ByNode,
        (Reduce, _) => Halving,

        (ReduceScatter, Pair) => Flat,
        (ReduceScatter, _) if is_short || ranks == 1 => Doubling,
        (ReduceScatter, _) => Halving,

        (Gather | Scatter, _) if has_tiny_parts => Binomial,

        (Allgather | Allgatherv, Alone | Pair) => Flat,
        (Allgather | Allgatherv, Few) if bytes <= RING_PART_BYTES => Flat,
        (Allgather | Allgatherv, Few) => Sharing,
        (Allgather, _) if bytes <= RING_PART_BYTES => Bruck,
        (Allgather, _) => Ring,
        (Allgatherv, _) => Bruck,

        (Alltoall, Nodes) if may_deal_out_nodes() => ByNode,
        (Alltoall, _) if has_tiny_parts => Bruck,

        _ => Flat,
    }
}
