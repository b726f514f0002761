//! The two ways in which a face can make any collective call.

use std::sync::Arc;

use rmpi_control::text;

use super::primitives::{Driver, Steps};
use super::signature::Signature;
use crate::comm::Communicator;
use crate::engine::Engine;
use crate::error::Result;
use crate::request::Request;

/// [`Blocking`] or [`NonBlocking`].
pub trait Mode {
    /// What a call gives.
    type Output;

    /// Makes a call whose root has been checked.
    fn drive(
        engine: &mut Engine,
        comm: &Arc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<Self::Output>;
}

/// A call takes its algorithm's steps as that names them.
pub struct Blocking;
/// A call records its algorithm's steps, and later calls move them along.
pub struct NonBlocking;

impl Mode for Blocking {
    type Output = ();

    #[inline(always)]
    fn drive(
        engine: &mut Engine,
        comm: &Arc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<()> {
        let mut steps = Steps::new(
            Driver::Blocking(engine),
            comm,
            call.begin(comm),
            call.reducer,
        );
        algorithm(&mut steps)?;
        steps.wait()?;
        if let Some(mut workspace) = engine.workspace.take() {
            workspace.reset();
            engine.core.spare_workspace = Some(workspace);
        }
        Ok(())
    }
}

impl Mode for NonBlocking {
    type Output = Request;

    fn drive(
        engine: &mut Engine,
        comm: &Arc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<Request> {
        let started = engine.core.schedule(comm, call, algorithm);
        started.map_err(|error| engine.give_up(error))
    }
}

impl Engine<'_> {
    /// Fails unless `root` is a rank of `comm`.
    #[inline]
    fn check_root(&self, comm: &Communicator, root: usize) -> Result<()> {
        if root < comm.size() {
            return Ok(());
        }
        let size = text::counted(comm.size(), "rank");
        Err(self.invalid(format_args!(
            "the root is rank {root}, but the communicator has only {size}"
        )))
    }

    #[inline(always)]
    pub(super) fn run<M: Mode>(
        &mut self,
        comm: &Arc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<M::Output> {
        if call.collective.is_rooted() {
            self.check_root(comm, call.root)?;
        }
        M::drive(self, comm, call, algorithm)
    }
}
