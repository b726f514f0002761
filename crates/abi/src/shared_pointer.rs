//! A file's shared pointer. It is a counter in a window, so moving it needs no other rank's call, and no lock on a file.

use std::hash::Hash;
use std::sync::Arc;

use rmpi_engine::{
    Access, Action, Communicator, Engine, Flavor, Mapping, Operation, RawSpan, RawSpanMut, Reducer,
    Result, Shape, Update, WindowId,
};
use rmpi_io::Group;

/// It counts elementary types.
pub struct SharedPointer {
    window: WindowId,
    _mapping: Arc<Mapping>,
}

impl SharedPointer {
    /// One at zero, and a new communicator of the same ranks. Collective.
    pub fn new(engine: &mut Engine, comm: &Arc<Communicator>) -> Result<(Self, Arc<Communicator>)> {
        let created = engine.create_window(
            comm,
            Flavor::Counter,
            (None, size_of::<u64>()),
            Reducer::of_code,
        )?;
        Ok((
            Self {
                window: created.id,
                _mapping: created.mapping,
            },
            created.comm,
        ))
    }

    /// Gives where it was.
    pub fn advance(&self, engine: &mut Engine, distance: u64) -> Result<u64> {
        let (distance, mut old) = ([distance], [0]);
        // SAFETY: the access is over, or the job has ended, before the numbers are used again.
        let (operand, result) = unsafe {
            (
                RawSpan::of(&distance).into(),
                RawSpanMut::of(&mut old).into(),
            )
        };
        let sum = Reducer::built_in::<u64>(Operation::Sum);
        let action = Action::Update {
            update: Update::Reduce(sum.code(), sum),
            operand,
            result,
        };
        engine.complete_access(
            self.window,
            &Access {
                rank: 0,
                displacement: 0,
                shape: Shape::Block,
                action,
            },
        )?;
        Ok(old[0])
    }

    /// Once all ranks are here with the same `subject`, moves it to what `target` makes of its position, and gives that old
    /// position. If `target` gives nothing, so does this. Collective.
    pub fn set_together(
        &self,
        engine: &mut Engine,
        group: &Group,
        subject: impl Hash,
        target: impl FnOnce(u64) -> Option<u64>,
    ) -> rmpi_io::Result<Option<u64>> {
        const UNMOVED: u64 = u64::MAX;
        group.check_same(engine, subject, 0)?;
        let mut old = UNMOVED;
        if group.is_first()
            && let current = self.advance(engine, 0)?
            && let Some(position) = target(current)
        {
            old = self.advance(engine, position.wrapping_sub(current))?;
        }
        Ok(Some(group.broadcast(engine, 0, old)?).filter(|&old| old != UNMOVED))
    }

    /// Gives each rank the place for its `distance`, in rank order, and moves it past all. Collective.
    pub fn advance_in_order(
        &self,
        engine: &mut Engine,
        group: &Group,
        distance: u64,
    ) -> rmpi_io::Result<u64> {
        let (before, total) = group.in_rank_order(engine, distance)?;
        let start = if group.is_first() {
            self.advance(engine, total)?
        } else {
            0
        };
        Ok(group.broadcast(engine, 0, start)?.saturating_add(before))
    }

    pub fn close(self, engine: &mut Engine) {
        engine.close_window(self.window);
    }
}
