//! Allreduce.
//!
//! - `Flat`: every rank sends to every other, and evaluates the whole tree.
//! - `Meeting` and `Slices`: see [`in_node`] and [`slices`].
//! - `Doubling`: see [`doubling`].
//! - `Halving`: a reduce-scatter by recursive halving, and then an allgather (Rabenseifner).
//! - `ByNode`: the same, but the allgather is among the nodes' leaders, so that the result enters each node once.

use std::sync::Arc;

use super::halving::{self, Halving, Wish};
use super::{
    Algorithm, Collective, Mode, Run, Signature, Steps, Teams, algorithm, bruck, doubling, in_node,
    slices, tree,
};
use crate::{
    Communicator, Element, Engine, Operation, RawSpan, RawSpanMut, RecvBuffer, Reducer, Result,
    SendBuffer,
};

impl Engine<'_> {
    /// Leaves the reduction of every rank's `input` in `out`, which has the same length and may be the same memory.
    #[inline(always)]
    pub fn allreduce<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        input: SendBuffer,
        out: RecvBuffer,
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
            allreduce(steps, number.into(), number.into())
        })
    }
}

#[inline(always)]
pub fn allreduce(steps: &mut Steps, input: SendBuffer, out: RecvBuffer) -> Result<()> {
    let chosen = algorithm(steps, Collective::Allreduce, out.len())?;
    match (
        chosen,
        steps.place(),
        input.contiguous().zip(out.contiguous()),
    ) {
        (Algorithm::Flat, (me, 2), Some((input, out))) => {
            steps.exchange_combined(1 - me, out, input)
        }
        _ => by_any(steps, chosen, input, out),
    }
}

#[inline(never)]
fn by_any(steps: &mut Steps, chosen: Algorithm, input: SendBuffer, out: RecvBuffer) -> Result<()> {
    match chosen {
        Algorithm::Meeting => in_node::reduce(steps, input, Some(0..out.len()), out),
        Algorithm::Slices => slices::reduce(steps, input, Some(0..out.len()), out),
        Algorithm::Flat => steps.with_packed(input, out, flat),
        Algorithm::Doubling if steps.comm.size() == 1 => steps.copy(out, input),
        Algorithm::Doubling => steps.with_packed(input, out, |steps, input, out| {
            let teams = match steps.comm.nodes() {
                1 => Teams::singles(steps.comm),
                _ => Teams::runs(steps.comm),
            };
            doubling::allreduce(steps, &teams, input, out)
        }),
        _ => {
            let halving = Halving::new(steps);
            halving::in_segments(steps, out.len(), |steps, segment| {
                steps.with_packed(
                    input.part(segment.clone()),
                    out.part(segment),
                    |steps, input, out| {
                        halving.reduce(steps, input, out)?;
                        match chosen {
                            Algorithm::ByNode => spread_by_node(steps, &halving, out),
                            _ => halving.spread(steps, out),
                        }
                    },
                )
            })
        }
    }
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
        (own.clone(), out.part(own).into()),
    )?;
    steps.wait()?;
    bruck::among_teams(steps, &nodes, &|nodes| out.part(shares(nodes)).into())
}

/// Exchanges operands with every other rank, and evaluates the whole tree here.
fn flat(steps: &mut Steps, mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let all = steps.scratch(size * out.len());
    let part = |rank: usize| all.part(rank * out.len()..(rank + 1) * out.len());
    steps.send_to_others(mine)?;
    for peer in steps.others().rev() {
        steps.recv(peer, part(peer))?;
    }
    steps.wait()?;
    let operand = |rank: usize| if rank == me { mine } else { part(rank).span() };
    tree::evaluate(
        steps,
        0..size,
        &|_, ranks| (ranks.len() == 1).then(|| operand(ranks.start)),
        out,
    )
}
