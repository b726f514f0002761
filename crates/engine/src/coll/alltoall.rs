//! Alltoall.
//!
//! - `Flat`: a pairwise exchange (Thakur et al.), with a few peers at a time.
//! - `Bruck`: logarithmic steps, in which ranks pass on each other's parts (Bruck et al.).
//! - `ByNode`: one message for each pair of nodes. The ranks of a node deal out the other nodes among themselves, and
//!   each handles all that goes to its nodes and comes from them.

use std::ops::Range;
use std::sync::Arc;

use super::{Algorithm, Collective, Mode, Parts, Signature, Steps, Teams, algorithm, distances};
use crate::tuning::EXCHANGE_PEERS;
use crate::{Communicator, Element, Engine, RawSpan, RawSpanMut, RecvBuffer, Result, SendBuffer};

impl Engine<'_> {
    /// Sends each rank its part of `input`, and puts what each sends in its part of `out`, which is other memory.
    pub fn alltoall<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        element: Element,
        (input, sent): (SendBuffer, &Parts),
        (out, received): (RecvBuffer, &Parts),
    ) -> Result<M::Output> {
        let (collective, run) = sent.call(Collective::Alltoall, Collective::Alltoallv, element);
        self.run::<M>(comm, Signature::new(collective, 0, run), |steps| {
            alltoall(steps, (input, sent), (out, received))
        })
    }
}

#[inline(always)]
pub fn alltoall(
    steps: &mut Steps,
    (input, sent): (SendBuffer, &Parts),
    (out, received): (RecvBuffer, &Parts),
) -> Result<()> {
    if let &Parts::Even(bytes) = sent {
        match algorithm(steps, Collective::Alltoall, bytes)? {
            Algorithm::Bruck => return bruck(steps, bytes, input, out),
            Algorithm::ByNode => return by_node(steps, bytes, input, out),
            _ => {}
        }
    }
    let (me, size) = steps.place();
    let wrapped = |rank: usize| if rank < size { rank } else { rank - size };
    for first in (1..size.max(2)).step_by(EXCHANGE_PEERS) {
        let batch = first..size.min(first + EXCHANGE_PEERS);
        for to in batch.clone().map(|distance| wrapped(me + distance)) {
            steps.send(to, input.part(sent.of(to)))?;
        }
        if first == 1 {
            steps.copy(out.part(received.of(me)), input.part(sent.of(me)))?;
        }
        for from in batch.map(|distance| wrapped(me + size - distance)) {
            steps.recv(from, out.part(received.of(from)))?;
        }
        steps.wait()?;
    }
    Ok(())
}

/// What to send to a rank, and where to receive from it. Either may be absent.
struct Swap {
    peer: usize,
    source: Option<RawSpan>,
    target: Option<RawSpanMut>,
}

/// Makes `swaps`, which are in rising order of their ranks or nodes, from number `first` on: not all ranks should turn
/// to the same one first.
fn swap_all(steps: &mut Steps, swaps: &[Swap], first: usize) -> Result<()> {
    let me = steps.comm.rank();
    let (before, after) = swaps.split_at(first.min(swaps.len()));
    for &Swap {
        peer,
        source,
        target,
    } in after.iter().chain(before)
    {
        match (source, target) {
            (Some(source), Some(target)) if peer == me => steps.copy(target, source)?,
            (Some(source), _) => steps.send(peer, source)?,
            (None, _) => {}
        }
    }
    for swap in after.iter().chain(before).rev().filter(|it| it.peer != me) {
        swap.target
            .map_or(Ok(()), |target| steps.recv(swap.peer, target))?;
    }
    steps.wait()
}

fn by_node(steps: &mut Steps, bytes: usize, input: SendBuffer, out: RecvBuffer) -> Result<()> {
    let nodes = Teams::nodes(steps.comm);
    let team = nodes.members(nodes.own);
    let me = nodes.position - team.start;
    let handled = |member: usize| (member..nodes.count()).step_by(team.len());
    let width = |node: usize| nodes.members(node).len() * bytes;
    // A rank's parts, lined up by the member that handles them.
    let every_node = (0..team.len()).flat_map(handled);
    let stretches = nodes.line_up(every_node.map(|node| node..node + 1), bytes);
    let shares = Parts::packed((0..team.len()).map(|member| handled(member).map(width).sum()));
    let line = steps.scratch(nodes.ranks * bytes);
    // A handler has a matrix with a row for each member, and a column for each rank of its nodes.
    let row_bytes = shares.of(me).len();
    let [matrix, columns, arrived] = [(); 3].map(|()| steps.scratch(team.len() * row_bytes));
    let is_handler = |member: usize| member < nodes.count();
    let share = |member: usize| is_handler(member).then(|| line.part(shares.of(member)));
    let row = |member: usize| {
        is_handler(me).then(|| matrix.part(member * row_bytes..(member + 1) * row_bytes))
    };
    let within_node = |source: &dyn Fn(usize) -> Option<RawSpanMut>,
                       target: &dyn Fn(usize) -> Option<RawSpanMut>| {
        let swap = |member: usize| Swap {
            peer: nodes.rank(team.start + member),
            source: source(member).map(RawSpanMut::span),
            target: target(member),
        };
        (0..team.len()).map(swap).collect::<Vec<_>>()
    };

    for (ranks, place) in &stretches {
        steps.copy(line.part(place.clone()), input.part(ranks.clone()))?;
    }
    swap_all(steps, &within_node(&share, &row), me + 1)?;

    steps.transpose(columns, matrix.span(), team.len(), bytes)?;
    let places = Parts::packed(handled(me).map(width));
    let whole = |place: Range<usize>| place.start * team.len()..place.end * team.len();
    let between_nodes = handled(me).enumerate().map(|(index, node)| {
        let theirs = nodes.members(node);
        Swap {
            peer: nodes.rank(theirs.start + nodes.own % theirs.len()),
            source: Some(columns.span().part(whole(places.of(index)))),
            target: Some(arrived.part(whole(places.of(index)))),
        }
    });
    let swaps: Vec<Swap> = between_nodes.collect();
    swap_all(steps, &swaps, nodes.own / team.len())?;

    for (index, Swap { target, .. }) in swaps.iter().enumerate() {
        let place = places.of(index);
        for (member, (row, message)) in (0..team.len())
            .filter_map(|it| row(it).zip(*target))
            .enumerate()
        {
            let part = message
                .span()
                .part(member * place.len()..(member + 1) * place.len());
            steps.copy(row.part(place.clone()), part)?;
        }
    }
    swap_all(steps, &within_node(&row, &share), me + 1)?;
    for (ranks, place) in stretches {
        steps.copy(out.part(ranks), line.span().part(place))?;
    }
    Ok(())
}

/// A part that must travel d ranks onwards takes one hop for each bit of d.
fn bruck(steps: &mut Steps, bytes: usize, input: SendBuffer, out: RecvBuffer) -> Result<()> {
    let (me, size) = steps.place();
    let [parts, outgoing, incoming] =
        [size, size / 2, size / 2].map(|count| steps.scratch(count * bytes));
    let part = |buffer: RawSpanMut, index: usize| buffer.part(index * bytes..(index + 1) * bytes);
    let (start, end) = (me * bytes, size * bytes);
    steps.copy(parts, input.part(start..end))?;
    steps.copy(parts.part(end - start..end), input.part(0..start))?;
    for distance in distances(size) {
        let hopping = (0..size).filter(|index| index & distance != 0).enumerate();
        let length = hopping.clone().count() * bytes;
        hopping.clone().try_for_each(|(slot, index)| {
            steps.copy(part(outgoing, slot), part(parts, index).span())
        })?;
        steps.send((me + distance) % size, outgoing.span().first(length))?;
        steps.recv((me + size - distance) % size, incoming.part(0..length))?;
        steps.wait()?;
        hopping.clone().try_for_each(|(slot, index)| {
            steps.copy(part(parts, index), part(incoming, slot).span())
        })?;
    }
    (0..size).try_for_each(|index| {
        let from = (me + size - index) % size;
        steps.copy(
            out.part(from * bytes..(from + 1) * bytes),
            part(parts, index),
        )
    })
}
