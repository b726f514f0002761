//! Allreduce.
//!
//! - Short data among few ranks of one node: a flat exchange of all with all or, if they share cores, through rank 0.
//! - Other short data: recursive doubling (Thakur et al.).
//! - Long data: a reduce-scatter by recursive halving, and then an allgather (Rabenseifner).

use std::rc::Rc;

use super::halving::{self, Blocks};
use super::{Collective, Run, Signature, Steps, distances, reach};
use crate::tuning::{FLAT_RANKS, FLAT_REDUCE_BYTES, PAIR_EXCHANGE_BYTES, SMALL_BYTES};
use crate::{
    Communicator, Element, Engine, Operation, RawSpan, RawSpanMut, Reducer, Request, Result,
};

impl Engine {
    /// Leaves the reduction of every rank's `input` in `out`, which has the same length and may be the same memory.
    #[inline]
    pub fn allreduce(
        &mut self,
        comm: &Communicator,
        input: RawSpan,
        out: RawSpanMut,
        reducer: Reducer,
    ) -> Result<()> {
        self.run(
            comm,
            Signature::reducing(Collective::Allreduce, 0, out.len(), reducer),
            #[inline(always)]
            |steps| allreduce(steps, input, out),
        )
    }

    /// The highest of every rank's `number`, as a part of the engine's own `call`.
    pub(crate) fn highest(
        &mut self,
        comm: &Communicator,
        call: Collective,
        mut number: u64,
    ) -> Result<u64> {
        // SAFETY: the call is over, or fenced, before the number is used again.
        let span = unsafe { RawSpanMut::of(std::slice::from_mut(&mut number)) };
        // The signature stays bare, since the program has passed no number and no operation.
        let signature = Signature::new(call, 0, Run::new(Element::OPAQUE, 0));
        self.run(comm, signature, |steps| {
            steps.reduce_with(Reducer::built_in::<u64>(Operation::Max));
            allreduce(steps, span.span(), span)
        })?;
        Ok(number)
    }

    /// Starts an [`Self::allreduce`].
    pub fn iallreduce(
        &mut self,
        comm: &Rc<Communicator>,
        input: RawSpan,
        out: RawSpanMut,
        reducer: Reducer,
    ) -> Result<Request> {
        self.start_schedule(
            comm,
            Signature::reducing(Collective::Allreduce, 0, out.len(), reducer),
            |steps| allreduce(steps, input, out),
        )
    }
}

#[inline(always)]
pub fn allreduce(steps: &mut Steps, input: RawSpan, out: RawSpanMut) -> Result<()> {
    match steps.place() {
        (me, 2) if out.len() <= PAIR_EXCHANGE_BYTES => steps.exchange_combined(1 - me, out, input),
        _ => among_many(steps, input, out),
    }
}

#[inline(never)]
fn among_many(steps: &mut Steps, input: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    if size == 1 {
        steps.copy(out, input)
    } else if steps.suits_flat() && steps.is_oversubscribed() && out.len() <= SMALL_BYTES {
        through_first(steps, input, out)
    } else if steps.suits_flat() && out.len() * (size - 1) <= FLAT_REDUCE_BYTES {
        steps.multicast(steps.others(), input)?;
        reduce_from_all(steps, input, out)
    } else if out.len() <= SMALL_BYTES {
        doubling(steps, input, out)
    } else {
        halving::in_segments(steps, out.len(), |steps, segment| {
            let input = input.part(segment.clone());
            let out = out.part(segment.clone());
            let blocks = Blocks::new(steps, segment.len());
            blocks.reduce(steps, input, out)?;
            blocks.spread(steps, me, out)
        })
    }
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

/// Recursive doubling among the leaders of aligned blocks of ranks. A block lies on one node and is a whole subtree,
/// so it can be reduced first, and only its leader uses the network.
pub(super) fn doubling(steps: &mut Steps, mut mine: RawSpan, out: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    let block = if steps.is_oversubscribed() {
        FLAT_RANKS
    } else if steps.comm.is_on_one_node() {
        1
    } else {
        steps.comm.group.local_block
    };
    let own_reach = reach(me % block, block);
    let children = distances(own_reach)
        .map(|distance| me + distance)
        .filter(|&child| child < size);
    for child in children.clone() {
        steps.recv_combined(child, out, mine)?;
        steps.wait()?;
        mine = out.span();
    }
    if me % block == 0 {
        among_leaders(steps, block, mine, out)?;
    } else {
        steps.send(me - own_reach, mine)?;
        steps.wait()?;
        steps.recv(me - own_reach, out)?;
        steps.wait()?;
    }
    children
        .rev()
        .try_for_each(|child| steps.send(child, out.span()))
}

fn among_leaders(
    steps: &mut Steps,
    block: usize,
    mut mine: RawSpan,
    out: RawSpanMut,
) -> Result<()> {
    let me = steps.comm.rank() / block;
    let leaders = steps.comm.size().div_ceil(block);
    for distance in distances(leaders) {
        let group = me & !(2 * distance - 1);
        let offset = me % distance;
        // The last group's right half may be short, or missing.
        let paired = leaders.saturating_sub(group + distance).min(distance);
        if paired == 0 {
            continue;
        }
        if offset < paired {
            steps.exchange_combined((me ^ distance) * block, out, mine)?;
        }
        // Leaders of the left half without a partner get the result from those with one, twice as many each time.
        let mut informed = paired;
        while informed < distance && me < group + distance {
            if offset < informed && offset + informed < distance {
                steps.send((me + informed) * block, out.span())?;
            } else if (informed..2 * informed).contains(&offset) {
                steps.recv((me - informed) * block, out)?;
            }
            steps.wait()?;
            informed *= 2;
        }
        mine = out.span();
    }
    steps.copy(out, mine)
}
