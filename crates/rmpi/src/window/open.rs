//! One of the engine's windows, for as long as this rank uses it.

use std::sync::Arc;

use rmpi_engine::{Action, Element, Flavor, Mapping, Rank, Reducer, Shape, Shortcut, WindowId};

use crate::{Access, Comm, Result};

pub struct Open<A: Access> {
    pub comm: Comm<A>,
    pub id: WindowId,
    pub shortcut: Shortcut,
    /// The address of this rank's memory, which the mapping keeps.
    start: usize,
    _mapping: Arc<Mapping>,
}

impl<A: Access> Open<A> {
    #[track_caller]
    pub fn new(
        comm: &Comm<A>,
        name: &'static str,
        flavor: Flavor,
        unit: (Option<Element>, usize),
    ) -> Result<Self> {
        let created = comm.collective_call(name, |engine, comm| {
            engine.create_window(comm, flavor, unit, Reducer::of_code)
        })?;
        Ok(Self {
            comm: comm.with(created.comm),
            id: created.id,
            shortcut: created.shortcut,
            start: created.memory.as_ptr().expose_provenance(),
            _mapping: created.mapping,
        })
    }

    /// Makes an access to one block, and returns when its buffers are free again.
    #[track_caller]
    #[inline(always)]
    pub fn complete(
        &self,
        name: &'static str,
        rank: usize,
        offset: usize,
        action: Action,
    ) -> Result<()> {
        match self.take_shortcut(rank, offset, &action) {
            Some(true) => Ok(()),
            _ => self.complete_in_engine(name, &block(rank, offset, action)),
        }
    }

    #[inline(always)]
    fn take_shortcut(&self, rank: usize, offset: usize, action: &Action) -> Option<bool> {
        Some(match action {
            _ if self.comm.access.rank().is_barred() => false,
            Action::Put(data) => self.shortcut.put(rank, offset, data.contiguous()?),
            Action::Get(buffer) => self.shortcut.get(rank, offset, buffer.contiguous()?),
            Action::Update {
                update,
                operand,
                result,
            } => self.shortcut.update(
                rank,
                offset,
                update,
                operand.contiguous()?,
                result.contiguous()?,
            ),
        })
    }

    #[track_caller]
    #[inline(never)]
    fn complete_in_engine(&self, name: &'static str, access: &rmpi_engine::Access) -> Result<()> {
        self.comm
            .call(name, |engine, _| engine.complete_access(self.id, access))
    }

    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

#[inline(always)]
pub fn block(rank: usize, offset: usize, action: Action) -> rmpi_engine::Access<'static> {
    let displacement = offset.try_into().unwrap_or(isize::MAX);
    rmpi_engine::Access {
        rank,
        displacement,
        shape: Shape::Block,
        action,
    }
}

struct Closing(Rank, WindowId);

impl Drop for Closing {
    fn drop(&mut self) {
        let _ = self.0.between_calls(|engine| engine.close_window(self.1));
    }
}

impl<A: Access> Drop for Open<A> {
    fn drop(&mut self) {
        let rank = self.comm.access.rank();
        rank.drop_when_free(Closing(rank.clone(), self.id));
    }
}
