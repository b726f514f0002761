//! Allreduce.
//!
//! - `Flat`: every rank sends to every other, and evaluates the whole tree.
//! - `ThroughFirst`: rank 0 does that for all.
//! - `Doubling`: see [`doubling`].
//! - `Halving`: a reduce-scatter by recursive halving, and then an allgather (Rabenseifner).
//! - `ByNode`: the same, but the allgather is among the nodes' leaders, so that the result enters each node once.

use std::sync::Arc;

use super::halving::{self, Halving, Wish};
use super::{
    Algorithm, Collective, Mode, Run, Signature, Steps, Teams, algorithm, allgather, distances,
    doubling, on_areas,
};
use crate::tuning::FLAT_RANKS;
use crate::{Communicator, Element, Engine, Operation, RawSpan, RawSpanMut, Reducer, Result};

impl Engine<'_> {
    /// Leaves the reduction of every rank's `input` in `out`, which has the same length and may be the same memory.
    #[inline(always)]
    pub fn allreduce<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        input: RawSpan,
        out: RawSpanMut,
        reducer: Reducer,
    ) -> Result<M::Output> {
        self.run::<M>(
            comm,
            Signature::reducing(Collective::Allreduce, 0, out.len(), reducer),
            #[inline(always)]
            |steps| allreduce(steps, input, out),
        )
    }

    /// Replaces the `u64` in `number` with the highest of every rank's, as a part of the engine's own `call`.
    pub(crate) fn highest<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        call: Collective,
        number: RawSpanMut,
    ) -> Result<M::Output> {
        // The signature stays bare, since the program has passed no number and no operation.
        let signature = Signature::new(call, 0, Run::new(Element::OPAQUE, 0));
        self.run::<M>(comm, signature, |steps| {
            steps.reduce_with(Reducer::built_in::<u64>(Operation::Max));
            allreduce(steps, number.span(), number)
        })
    }
}

#[inline(always)]
pub fn allreduce(steps: &mut Steps, input: RawSpan, out: RawSpanMut) -> Result<()> {
    match (
        algorithm(steps, Collective::Allreduce, out.len()),
        steps.place(),
    ) {
        (Algorithm::Flat, (me, 2)) => steps.exchange_combined(1 - me, out, input),
        (chosen, _) => among_many(steps, chosen, input, out),
    }
}

#[inline(never)]
fn among_many(steps: &mut Steps, chosen: Algorithm, input: RawSpan, out: RawSpanMut) -> Result<()> {
    if let Some(mut meeting) = on_areas(steps, Collective::Allreduce, out.len())? {
        return meeting.reduce(input, 0..out.len(), out);
    }
    match chosen {
        Algorithm::Flat => {
            steps.multicast(steps.others(), input)?;
            reduce_from_all(steps, input, out)
        }
        Algorithm::ThroughFirst => through_first(steps, input, out),
        Algorithm::Doubling if steps.comm.nodes() > 1 => {
            doubling::allreduce(steps, &Teams::runs(steps.comm), input, out)
        }
        Algorithm::Doubling => doubling::allreduce(steps, &teams_in_node(steps), input, out),
        _ => halving::in_segments(steps, out.len(), |steps, segment| {
            let out = out.part(segment.clone());
            let halving = Halving::new(steps, segment.len());
            halving.reduce(steps, input.part(segment), out)?;
            match chosen {
                Algorithm::ByNode => spread_by_node(steps, &halving, out),
                _ => halving.spread(steps, out),
            }
        }),
    }
}

/// Ranks that share cores work in teams, since then each message costs a context switch and a tree has fewer.
pub(super) fn teams_in_node(steps: &Steps) -> Teams<'static> {
    Teams::of_width(
        steps.comm,
        if steps.is_oversubscribed() {
            FLAT_RANKS
        } else {
            1
        },
    )
}

fn spread_by_node(steps: &mut Steps, halving: &Halving, out: RawSpanMut) -> Result<()> {
    let nodes = Teams::nodes(steps.comm);
    let start = |node: usize| out.len() * node / nodes.count();
    let shares = |nodes: std::ops::Range<usize>| start(nodes.start)..start(nodes.end);
    let wish = |node: usize| Wish {
        rank: nodes.leader(node),
        bytes: shares(node..node + 1),
    };
    let wishes: Vec<Wish> = (0..nodes.count()).map(wish).collect();
    let own = shares(nodes.own..nodes.own + usize::from(nodes.is_leader()));
    halving.deliver(
        steps,
        (out.span(), 0),
        &wishes,
        (own.clone(), out.part(own)),
    )?;
    steps.wait()?;
    allgather::among_teams(steps, &nodes, &|nodes| out.part(shares(nodes)))
}

/// The fewest copies and context switches, which is what counts when ranks share cores.
fn through_first(steps: &mut Steps, input: RawSpan, out: RawSpanMut) -> Result<()> {
    if steps.place().0 == 0 {
        reduce_from_all(steps, input, out)?;
        return steps.multicast(steps.others(), out.span());
    }
    steps.send(0, input)?;
    steps.wait()?;
    steps.recv(0, out)
}

/// Receives a contribution from every other rank, and evaluates the whole tree here.
fn reduce_from_all(steps: &mut Steps, mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let bytes = out.len();
    let all = steps.scratch(size * bytes);
    let part = |rank: usize| all.part(rank * bytes..(rank + 1) * bytes);
    steps
        .others()
        .rev()
        .try_for_each(|peer| steps.recv(peer, part(peer)))?;
    steps.wait()?;
    let mut values: [RawSpan; FLAT_RANKS] = std::array::from_fn(|rank| {
        if rank == me || rank >= size {
            mine
        } else {
            part(rank).span()
        }
    });
    for distance in distances(size) {
        for left in (0..size - distance).step_by(2 * distance) {
            let result = if 2 * distance >= size {
                out
            } else {
                part(left)
            };
            steps.combine(result, values[left], values[left + distance])?;
            values[left] = result.span();
        }
    }
    Ok(())
}
