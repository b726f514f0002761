//! Broadcast, first to one rank of each node and then within the nodes. Short data goes down a binomial tree. Long
//! data is scattered among the nodes and then passed round a ring, so that no link carries it more than twice (van de
//! Geijn's algorithm, in Thakur et al.). Within a node, all read one copy.

use std::rc::Rc;

use super::{Collective, Run, Signature, Steps, distances, reach, sharing};
use crate::comm::Group;
use crate::tuning::SMALL_BYTES;
use crate::{Communicator, Element, Engine, RawSpanMut, Request, Result};

impl Engine {
    /// Copies the root's `data` to every rank's. The root's is only read.
    pub fn broadcast(
        &mut self,
        comm: &Communicator,
        root: usize,
        element: Element,
        data: RawSpanMut,
    ) -> Result<()> {
        self.run(
            comm,
            Signature::new(Collective::Broadcast, root, Run::new(element, data.len())),
            #[inline(always)]
            |steps| broadcast(steps, root, data),
        )
    }

    /// Starts a [`Self::broadcast`].
    pub fn ibroadcast(
        &mut self,
        comm: &Rc<Communicator>,
        root: usize,
        element: Element,
        data: RawSpanMut,
    ) -> Result<Request> {
        self.start_schedule(
            comm,
            Signature::new(Collective::Broadcast, root, Run::new(element, data.len())),
            |steps| broadcast(steps, root, data),
        )
    }
}

#[inline(always)]
pub fn broadcast(steps: &mut Steps, root: usize, data: RawSpanMut) -> Result<()> {
    let (me, size) = steps.place();
    if !(size == 2 || steps.suits_flat() && data.len() <= SMALL_BYTES) {
        by_node(steps, root, data)
    } else if me != root {
        steps.recv(root, data)
    } else if size == 2 {
        steps.send(1 - me, data.span())
    } else {
        steps.multicast(steps.others(), data.span())
    }
}

#[inline(never)]
fn by_node(steps: &mut Steps, root: usize, data: RawSpanMut) -> Result<()> {
    let comm = steps.comm;
    let me = comm.rank();
    let Group { nodes, node_of, .. } = &*comm.group;
    // A rank's node, and its index there.
    let locate = |rank: usize| {
        let node = node_of[rank] as usize;
        (node, nodes[node].partition_point(|&other| other < rank))
    };
    let (root_node, root_index) = locate(root);
    let (my_node, my_index) = locate(me);
    let leader_index = |node: usize| if node == root_node { root_index } else { 0 };
    if my_index == leader_index(my_node) {
        within(
            steps,
            nodes.len(),
            root_node,
            my_node,
            &|node| nodes[node][leader_index(node)],
            data,
        )?;
    }
    let team = &nodes[my_node];
    let leader = leader_index(my_node);
    if data.len() <= SMALL_BYTES || team.len() <= 2 {
        return within(
            steps,
            team.len(),
            leader,
            my_index,
            &|index| team[index],
            data,
        );
    }
    let part = |rank: usize| {
        if rank == team[leader] {
            data
        } else {
            RawSpanMut::EMPTY
        }
    };
    sharing::share(
        steps,
        team.iter().copied().filter(|&rank| rank != me),
        &part,
    )
}

/// Broadcasts in a team of `size`, whose member of each index is `rank_of` that.
fn within(
    steps: &mut Steps,
    size: usize,
    root: usize,
    me: usize,
    rank_of: &dyn Fn(usize) -> usize,
    data: RawSpanMut,
) -> Result<()> {
    // From here on, members are counted from the root.
    let me = (me + size - root) % size;
    let rank_of = |member: usize| rank_of((member + root) % size);
    let is_long = size > 2 && data.len() > SMALL_BYTES * size;
    let share = data.len().div_ceil(size);
    let shares = |first: usize, count: usize| match is_long {
        true => data.part(data.len().min(first * share)..data.len().min((first + count) * share)),
        false => data,
    };
    let own_reach = reach(me, size);
    if me > 0 {
        steps.recv(rank_of(me - own_reach), shares(me, own_reach))?;
        steps.wait()?;
    }
    for distance in distances(own_reach)
        .rev()
        .filter(|distance| me + distance < size)
    {
        steps.send(
            rank_of(me + distance),
            shares(me + distance, distance).span(),
        )?;
    }
    for turn in (1..size).filter(|_| is_long) {
        // The root has everything, and its memory may be read-only.
        steps.wait()?;
        if me + 1 < size {
            steps.send(
                rank_of(me + 1),
                shares((me + size + 1 - turn) % size, 1).span(),
            )?;
        }
        if me > 0 {
            steps.recv(rank_of(me - 1), shares((me + size - turn) % size, 1))?;
        }
    }
    if is_long { steps.wait() } else { Ok(()) }
}
