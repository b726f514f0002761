//! Groups of ranks with a matching context of their own, and the calls that make them.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use rmpi_control::text;
use rmpi_transport::Fabric;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::envelope::{Collective, MAX_CONTEXT};
use crate::{Element, Engine, ErrorKind, RawSpanMut, Result, Run};

/// One rank's view of a communicator.
pub struct Communicator {
    pub(crate) context: u64,
    members: Rc<[u32]>,
    rank: usize,
    /// Collective calls begun on it.
    pub(crate) calls: Cell<u32>,
    /// The number of nodes that it spans.
    pub(crate) nodes: usize,
    /// The largest power of two such that each aligned block of that many ranks lies on one node.
    pub(crate) local_block: usize,
    ranks_by_world_rank: OnceCell<FxHashMap<u32, usize>>,
    ranks_by_node: OnceCell<Vec<Vec<usize>>>,
    /// Dropping needs no engine, which may be busy: it only leaves a note here.
    dropped: Rc<RefCell<Vec<u64>>>,
}

impl Communicator {
    /// This rank's number in it.
    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of its ranks.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Each of its ranks' number in the world.
    #[inline(always)]
    pub fn members(&self) -> &[u32] {
        &self.members
    }

    /// The number in it of a world rank that belongs to it.
    #[inline(always)]
    pub(crate) fn rank_of(&self, world_rank: u32) -> usize {
        if self.members.get(world_rank as usize) == Some(&world_rank) {
            return world_rank as usize;
        }
        self.look_up(world_rank)
    }

    #[inline(never)]
    fn look_up(&self, world_rank: u32) -> usize {
        let ranks = self
            .ranks_by_world_rank
            .get_or_init(|| self.members.iter().copied().zip(0..).collect());
        ranks.get(&world_rank).copied().unwrap_or_default()
    }

    pub(crate) fn ranks_by_node(&self, fabric: &Fabric) -> &[Vec<usize>] {
        self.ranks_by_node.get_or_init(|| {
            let nodes = self
                .members
                .iter()
                .map(|&member| fabric.node(member as usize));
            text::group(nodes.zip(0..))
                .into_iter()
                .map(|(_, ranks)| ranks)
                .collect()
        })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.dropped.borrow_mut().push(self.context);
    }
}

/// The contexts that this rank has used. None is ever used again, so a late message cannot reach a new communicator.
#[derive(Default)]
pub struct Contexts {
    next: u64,
    /// With the lowest world rank of each, which tells apart the communicators of one split.
    live: FxHashMap<u64, u32>,
    dropped: Rc<RefCell<Vec<u64>>>,
}

impl Contexts {
    /// Whether no receive can ever be posted in `context` again.
    pub fn is_dead(&self, context: u64) -> bool {
        context < self.next && !self.live.contains_key(&(context & !1))
    }

    pub fn lowest_member(&self, context: u64) -> usize {
        self.live
            .get(&(context & !1))
            .map_or(0, |&member| member as usize)
    }

    /// A context whose communicator has been dropped since the last call.
    pub fn bury(&mut self) -> Option<u64> {
        self.dropped.borrow_mut().pop().inspect(|context| {
            self.live.remove(context);
        })
    }
}

impl Engine {
    /// A communicator of the world ranks `members`, each of which makes it in the same turn and with no message.
    /// Only for a face's start-up, before any other is made.
    pub fn predefined(&mut self, members: impl Iterator<Item = usize>) -> Rc<Communicator> {
        self.communicator(
            self.messages.contexts.next,
            members.map(|member| member as u32).collect(),
        )
    }

    fn communicator(&mut self, context: u64, members: Rc<[u32]>) -> Rc<Communicator> {
        let contexts = &mut self.messages.contexts;
        contexts.next = context + 2;
        contexts
            .live
            .insert(context, members.iter().copied().min().unwrap_or(0));
        let node = |rank: usize| self.fabric.node(members[rank] as usize);
        let boundaries = (1..members.len()).filter(|&rank| node(rank) != node(rank - 1));
        Rc::new(Communicator {
            context,
            rank: members
                .iter()
                .position(|&member| member as usize == self.link.welcome().rank)
                .unwrap_or_default(),
            calls: Cell::new(0),
            nodes: (0..members.len()).map(node).collect::<FxHashSet<_>>().len(),
            local_block: 1
                << boundaries
                    .map(usize::trailing_zeros)
                    .min()
                    .unwrap_or(members.len().next_power_of_two().ilog2()),
            members,
            ranks_by_world_rank: OnceCell::new(),
            ranks_by_node: OnceCell::new(),
            dropped: contexts.dropped.clone(),
        })
    }

    /// Gives each rank a communicator of those with its colour, in order of key and then of rank.
    pub fn split(
        &mut self,
        comm: &Communicator,
        colour: u64,
        key: u64,
    ) -> Result<Rc<Communicator>> {
        let (context, wishes) = self.agree(comm, Collective::Split, colour, key)?;
        let mut ranks: Vec<usize> = (0..comm.size())
            .filter(|&rank| wishes[rank][1] == colour)
            .collect();
        ranks.sort_by_key(|&rank| wishes[rank][2]);
        Ok(self.communicator(
            context,
            ranks.into_iter().map(|rank| comm.members[rank]).collect(),
        ))
    }

    /// The colour that [`Self::split`] needs to split by node.
    pub fn node(&self) -> u64 {
        self.fabric.node(self.link.welcome().rank) as u64
    }

    /// The same ranks in a new context.
    pub fn duplicate(&mut self, comm: &Communicator) -> Result<Rc<Communicator>> {
        let (context, _) = self.agree(comm, Collective::Duplicate, 0, 0)?;
        Ok(self.communicator(context, comm.members.clone()))
    }

    /// A context that none of the ranks has used, and each rank's next context, colour and key.
    fn agree(
        &mut self,
        comm: &Communicator,
        call: Collective,
        colour: u64,
        key: u64,
    ) -> Result<(u64, Vec<[u64; 3]>)> {
        self.messages.forget_dropped();
        let mut wishes = vec![[self.messages.contexts.next, colour, key]; comm.size()];
        // SAFETY: the call is over, or fenced, before the vector is used again.
        let all = unsafe { RawSpanMut::of(&mut wishes) };
        self.gather_all(
            comm,
            call,
            Run::new(Element::OPAQUE, 0),
            all,
            &crate::Parts::Even(size_of::<[u64; 3]>()),
        )?;
        match wishes.iter().map(|wish| wish[0]).max() {
            Some(context @ ..=MAX_CONTEXT) => Ok((context, wishes)),
            _ => Err(self.give_up(
                ErrorKind::Aborted,
                format!("a job can make at most {} communicators", MAX_CONTEXT / 2),
                false,
            )),
        }
    }
}
