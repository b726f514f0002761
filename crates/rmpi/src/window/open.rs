//! One of the engine's windows, for as long as this rank uses it.

use std::sync::Arc;

use rmpi_engine::{Element, Flavor, Mapping, Rank, Reducer, WindowId};

use crate::{Access, Comm, Result};

pub struct Open<A: Access> {
    pub comm: Comm<A>,
    pub id: WindowId,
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
            start: created.memory.as_ptr().expose_provenance(),
            _mapping: created.mapping,
        })
    }

    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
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
