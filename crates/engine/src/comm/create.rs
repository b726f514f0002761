//! The calls that make communicators. Their ranks agree on the highest of the contexts that they propose.

use std::hash::BuildHasher;
use std::sync::Arc;

use rmpi_transport::{RawSpan, RawSpanMut};
use rustc_hash::FxBuildHasher;

use super::communicator::Communicator;
use super::contexts::Predefined;
use super::group::Group;
use crate::coll::{Blocking, Mode, Parts, Run};
use crate::element::Element;
use crate::engine::Engine;
use crate::envelope::{CONTEXTS_EACH, Collective, PROBED_CONTEXT};
use crate::error::{Error, ErrorKind, Result};
use crate::p2p::Destination;
use crate::point::Message;
use crate::status::Selector;

/// What each rank brings to a split.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Wish {
    context: u64,
    colour: u64,
    key: u64,
}

impl Engine<'_> {
    /// A communicator that needs no message to be made. A rank may make each only once.
    pub fn predefined(&mut self, which: Predefined) -> Arc<Communicator> {
        let (rank, size) = self.place();
        let members = match which {
            Predefined::Alone => rank as u32..rank as u32 + 1,
            Predefined::World | Predefined::SecondWorld => 0..size as u32,
        };
        let group = Group::new(members.collect(), self.topology());
        self.core
            .p2p
            .contexts
            .open(which as u64 * CONTEXTS_EACH, group.into())
    }

    /// `comm` with the world ranks `members` as its group. If this rank is not among them they are a *remote group*, and it
    /// can only send and receive. The two share a context, which ends when either is dropped.
    pub fn with_group(
        &mut self,
        comm: &Communicator,
        members: impl Iterator<Item = u32>,
    ) -> Arc<Communicator> {
        self.core.p2p.contexts.note_second_group(comm.context());
        comm.with_group(Group::new(members.collect(), self.topology()).into())
    }

    /// Gives each rank a communicator of those with its colour, in order of key and then of rank.
    pub fn split(
        &mut self,
        comm: &Arc<Communicator>,
        colour: u64,
        key: u64,
    ) -> Result<Arc<Communicator>> {
        let proposal = self.propose_context()?;
        let mut wishes = vec![
            Wish {
                context: proposal,
                colour,
                key
            };
            comm.size()
        ];
        // SAFETY: the call is over, or the job has ended, before the vector is used again.
        let all = unsafe { RawSpanMut::of(&mut wishes) };
        let parts = Parts::Even(size_of::<Wish>());
        self.gather_all::<Blocking>(
            comm,
            Collective::Split,
            Run::new(Element::OPAQUE, 0),
            all.part(parts.of(comm.rank())).into(),
            all.into(),
            &parts,
        )?;
        let mut ranks: Vec<usize> = (0..comm.size())
            .filter(|&rank| wishes[rank].colour == colour)
            .collect();
        ranks.sort_by_key(|&rank| wishes[rank].key);
        let members = ranks.into_iter().map(|rank| comm.members()[rank]);
        let contexts = wishes.iter().map(|wish| wish.context);
        self.open_among(members, proposal, contexts.fold(0, u64::max))
    }

    /// The colour that [`Self::split`] needs to split by node.
    pub fn node(&self) -> u64 {
        self.topology().node(self.topology().rank) as u64
    }

    /// The same ranks in a new context.
    pub fn duplicate(&mut self, comm: &Arc<Communicator>) -> Result<Arc<Communicator>> {
        let proposal = self.propose_context()?;
        let mut context = [proposal];
        // SAFETY: the call is over, or the job has ended, before the number is used again.
        self.agree_on_context::<Blocking>(comm, unsafe { RawSpanMut::of(&mut context) })?;
        self.open_duplicate(comm, proposal, context[0])
    }

    /// A communicator of the distinct `ranks`, if this is one of them. Only they take part, by messages with `tag` on `twin`.
    ///
    /// They agree by the dissemination of Hensgen, Finkel and Manber ("Two algorithms for barrier synchronization", 1988).
    pub fn subgroup(
        &mut self,
        twin: &Arc<Communicator>,
        tag: u32,
        ranks: &[usize],
    ) -> Result<Option<Arc<Communicator>>> {
        let Some(me) = ranks.iter().position(|&rank| rank == twin.rank()) else {
            return Ok(None);
        };
        let size = ranks.len();
        let proposal = self.propose_context()?;
        // The highest proposal so far, and a hash of the ranks.
        let mut mine = [proposal, FxBuildHasher.hash_one(ranks)];
        for distance in (0..size.next_power_of_two().ilog2()).map(|round| 1 << round) {
            let source = ranks[(me + size - distance) % size];
            let mut theirs = [0; 2];
            // SAFETY: the call is over, or the job has ended, before either is used again.
            let (data, buffer) = unsafe { (RawSpan::of(&mine), RawSpanMut::of(&mut theirs)) };
            let message = Message {
                to: ranks[(me + distance) % size],
                tag,
                element: Element::OPAQUE,
                data: data.into(),
            };
            let from = Selector {
                source: Some(source),
                tag: Some(tag),
            };
            self.sendrecv(
                twin,
                message,
                from,
                Destination::new(buffer, Element::OPAQUE, 1),
            )?;
            if theirs[1] != mine[1] {
                let message = format!(
                    "mismatched collectives: ranks {} and {} gave {} different members",
                    twin.members()[source],
                    self.place().0,
                    self.call.name
                );
                return Err(self.give_up(Error::new(ErrorKind::CollectiveMismatch, message)));
            }
            mine[0] = mine[0].max(theirs[0]);
        }
        let members = ranks.iter().map(|&rank| twin.members()[rank]);
        self.open_among(members, proposal, mine[0]).map(Some)
    }
}

/// The steps of making a communicator: propose, agree, open.
impl Engine<'_> {
    /// The context that this rank proposes. It must be passed on to a call that opens a communicator.
    pub fn propose_context(&mut self) -> Result<u64> {
        // A program that drops communicators as fast as it makes them must not grow.
        let core = &mut self.core;
        core.p2p.drop_orphans();
        core.areas.leave_dropped(&core.router);
        self.core.flush().map_err(|error| self.give_up(error))?;
        let (rank, size) = self.place();
        Ok(self.core.p2p.contexts.propose(rank, size))
    }

    /// Replaces the proposal in `context` with the highest of `comm`'s ranks.
    pub fn agree_on_context<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        context: RawSpanMut,
    ) -> Result<M::Output> {
        self.highest::<M>(comm, Collective::Duplicate, context)
    }

    /// A communicator of the ranks of `comm`, which have agreed on `context`.
    pub fn open_duplicate(
        &mut self,
        comm: &Communicator,
        proposal: u64,
        context: u64,
    ) -> Result<Arc<Communicator>> {
        self.open(comm.group.clone(), proposal, context)
    }

    /// A communicator of the world ranks `members`, which have agreed on `context`.
    pub fn open_among(
        &mut self,
        members: impl Iterator<Item = u32>,
        proposal: u64,
        context: u64,
    ) -> Result<Arc<Communicator>> {
        let group = Group::new(members.collect(), self.topology());
        self.open(group.into(), proposal, context)
    }

    fn open(
        &mut self,
        group: Arc<Group>,
        proposal: u64,
        context: u64,
    ) -> Result<Arc<Communicator>> {
        self.core.p2p.contexts.end_agreement(proposal);
        if context >= PROBED_CONTEXT {
            let limit = PROBED_CONTEXT / CONTEXTS_EACH / self.place().1 as u64;
            let message = format!("a job of this size can make at most {limit} communicators");
            return Err(self.give_up(Error::new(ErrorKind::Aborted, message)));
        }
        Ok(self.core.p2p.contexts.open(context, group))
    }
}
