//! The calls that make communicators. Their ranks agree on the highest of their next contexts, which none has used.

use std::sync::Arc;

use rmpi_transport::RawSpanMut;

use super::communicator::Communicator;
use super::group::Group;
use crate::coll::{Blocking, Parts, Run};
use crate::element::Element;
use crate::engine::Engine;
use crate::envelope::{Collective, MAX_CONTEXT};
use crate::error::{Error, ErrorKind, Result};

/// What each rank brings to a split.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Wish {
    context: u64,
    colour: u64,
    key: u64,
}

impl Engine {
    /// A communicator of the world ranks `members`, each of which makes it in the same turn and with no message.
    /// Only for a face's start-up, before any other is made.
    pub fn predefined(&mut self, members: impl Iterator<Item = usize>) -> Arc<Communicator> {
        let group = Group::new(
            members.map(|member| member as u32).collect(),
            self.topology(),
        );
        let opened = self.between_calls(|engine| {
            let contexts = &mut engine.core.p2p.contexts;
            contexts.open(contexts.next(), group.into())
        });
        opened.expect("no reduction runs at start-up")
    }

    /// Gives each rank a communicator of those with its colour, in order of key and then of rank.
    pub fn split(
        &mut self,
        comm: &Arc<Communicator>,
        colour: u64,
        key: u64,
    ) -> Result<Arc<Communicator>> {
        let mut wishes = vec![
            Wish {
                context: self.next_context()?,
                colour,
                key
            };
            comm.size()
        ];
        // SAFETY: the call is over, or fenced, before the vector is used again.
        let all = unsafe { RawSpanMut::of(&mut wishes) };
        let parts = Parts::Even(size_of::<Wish>());
        self.gather_all::<Blocking>(
            comm,
            Collective::Split,
            Run::new(Element::OPAQUE, 0),
            all.span().part(parts.of(comm.rank())),
            all,
            &parts,
        )?;
        let mut ranks: Vec<usize> = (0..comm.size())
            .filter(|&rank| wishes[rank].colour == colour)
            .collect();
        ranks.sort_by_key(|&rank| wishes[rank].key);
        let group = Group::new(
            ranks.into_iter().map(|rank| comm.members()[rank]).collect(),
            self.topology(),
        );
        self.open(
            wishes
                .iter()
                .fold(0, |highest, wish| wish.context.max(highest)),
            group.into(),
        )
    }

    /// The colour that [`Self::split`] needs to split by node.
    pub fn node(&self) -> u64 {
        self.topology().node(self.topology().rank) as u64
    }

    /// The same ranks in a new context.
    pub fn duplicate(&mut self, comm: &Arc<Communicator>) -> Result<Arc<Communicator>> {
        let own = self.next_context()?;
        let context = self.highest(comm, Collective::Duplicate, own)?;
        self.open(context, comm.group.clone())
    }

    fn next_context(&mut self) -> Result<u64> {
        // A program that drops communicators as fast as it makes them must not grow.
        self.core.p2p.drop_orphans();
        self.core.flush().map_err(|error| self.give_up(error))?;
        // Two threads could agree on one context, and to take turns could deadlock with ranks that have another order.
        if std::mem::replace(&mut self.core.p2p.contexts.is_agreeing, true) {
            return Err(self.invalid("another thread of this rank is making a communicator; make them one after the other"));
        }
        Ok(self.core.p2p.contexts.next())
    }

    fn open(&mut self, context: u64, group: Arc<Group>) -> Result<Arc<Communicator>> {
        self.core.p2p.contexts.is_agreeing = false;
        if context > MAX_CONTEXT {
            let message = format!("a job can make at most {} communicators", MAX_CONTEXT / 2);
            return Err(self.give_up(Error::new(ErrorKind::Aborted, message)));
        }
        Ok(self.core.p2p.contexts.open(context, group))
    }
}
