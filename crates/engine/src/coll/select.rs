//! The tables that choose a collective's algorithm. Every rank of a call must come to the same row.

use rmpi_transport::Area;

use super::{Collective, Steps, earning, slices};
use crate::comm::Spread;
use crate::error::Result;
use crate::tuning::{
    FLAT_RANKS, FLAT_REDUCE_BYTES, HANDLED_NODES, NODE_PART_BYTES, PAIR_EXCHANGE_BYTES,
    PIPELINE_BYTES, RING_PART_BYTES, SMALL_BYTES, SMALL_PART_BYTES, area_combining_bytes,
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
    TwoTrees,
    /// On the shared areas of one node, in as few meetings as the data allows.
    Meeting,
    /// On shared areas, with a [slice](slices) for each rank of a node.
    Slices,
}

/// Chooses the algorithm, and enters the communicator's shared areas if it has any and they suit this call.
///
/// `bytes` are a reduction's or a broadcast's whole data, and otherwise one rank's part. `Allgatherv` stands for one
/// whose parts are very uneven: each step of a ring would take as long as the longest.
#[inline(always)]
pub fn algorithm(steps: &mut Steps, collective: Collective, bytes: usize) -> Result<Algorithm> {
    let by_messages = by_messages(steps, collective, bytes);
    match steps.comm.spread() {
        Spread::Alone | Spread::Pair => Ok(by_messages),
        _ => with_areas(steps, collective, bytes, by_messages),
    }
}

#[inline(never)]
fn with_areas(
    steps: &mut Steps,
    collective: Collective,
    bytes: usize,
    by_messages: Algorithm,
) -> Result<Algorithm> {
    let chosen = on_areas(steps, collective, bytes, by_messages);
    let merit = chosen.map_or(0, |_| 1 + bytes / SMALL_BYTES);
    // Programs do not expect a short call with a root to wait for all ranks.
    let may_ask = !steps.is_recording() && (bytes > SMALL_BYTES || !collective.is_rooted());
    match earning::areas(steps, merit, may_ask)?.zip(chosen) {
        Some((set, chosen)) => steps.enter_areas(set).map(|()| chosen),
        None => Ok(by_messages),
    }
}

/// The algorithm for a communicator that has areas, if those are of use. One of messages then has its nodes' parts on them.
#[inline]
fn on_areas(
    steps: &Steps,
    collective: Collective,
    bytes: usize,
    by_messages: Algorithm,
) -> Option<Algorithm> {
    use {Algorithm::*, Collective::*, Spread::*};
    let (group, ranks) = (&steps.comm.group, steps.comm.size());
    let is_reduction = matches!(collective, Reduce | Allreduce | ReduceScatter);
    let is_oversubscribed = steps.is_oversubscribed();
    let is_combined = bytes <= area_combining_bytes(is_oversubscribed);
    match (collective, steps.comm.spread()) {
        (Gather | Scatter | Alltoall, _) => None,
        // Each meeting would wait for a test by every rank.
        _ if !steps.is_blocking && bytes > Area::BUFFER_BYTES => None,
        _ if is_reduction && !group.is_in_order() => None,

        (_, Nodes) if group.widest_node <= 2 => None,
        (Reduce | Allreduce, Nodes) if !is_combined && slices::suit(steps) => Some(Slices),
        (Reduce | Allreduce, Nodes) => Some(by_messages).filter(|&it| it != Halving),
        (ReduceScatter, Nodes) => None,
        (_, Nodes) => Some(by_messages).filter(|&it| it != Ring),

        // A few cache lines pass faster down a tree than from one core to all.
        (Broadcast | Allgather, Many) if !is_oversubscribed && bytes <= SMALL_PART_BYTES => None,
        (Broadcast, _) => Some(Meeting),
        // Messages between all take one trip between cores, and a meeting at least two.
        (_, Few) if !is_oversubscribed && bytes * (ranks - 1) <= FLAT_REDUCE_BYTES => None,
        // Ranks that come at once take turns at a meeting's counters, which is slower than the steps of a tree.
        (Barrier | Reduce | Allreduce | ReduceScatter, Many)
            if !is_oversubscribed && is_combined =>
        {
            None
        }
        _ if is_reduction && !is_combined => Some(Slices).filter(|_| slices::suit(steps)),
        _ => Some(Meeting),
    }
}

#[inline(always)]
fn by_messages(steps: &Steps, collective: Collective, bytes: usize) -> Algorithm {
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
        (Allgather, _) if bytes <= RING_PART_BYTES => Bruck,
        (Allgather, _) => Ring,
        (Allgatherv, _) => Bruck,

        (Alltoall, Nodes) if may_deal_out_nodes() => ByNode,
        (Alltoall, _) if has_tiny_parts => Bruck,

        _ => Flat,
    }
}
