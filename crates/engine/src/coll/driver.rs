//! How a face's collective call starts: the blocking driver, and the way into the non-blocking one.

use std::rc::Rc;

use rmpi_control::text;

use super::signature::Signature;
use super::steps::{Driver, Steps};
use crate::comm::Communicator;
use crate::engine::Engine;
use crate::error::Result;
use crate::request::Request;

impl Engine {
    /// Fails unless `root` is a rank of `comm`.
    #[inline]
    pub fn check_root(&self, comm: &Communicator, root: usize) -> Result<()> {
        if root < comm.size() {
            return Ok(());
        }
        let size = text::counted(comm.size(), "rank");
        Err(self.invalid(format_args!(
            "the root is rank {root}, but the communicator has only {size}"
        )))
    }

    /// Takes an algorithm's steps as it names them.
    #[inline(always)]
    pub(super) fn run(
        &mut self,
        comm: &Communicator,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<()> {
        if call.collective.is_rooted() {
            self.check_root(comm, call.root)?;
        }
        let mut steps = Steps::new(Driver::Blocking(self), comm, call.begin(comm), call.reducer);
        algorithm(&mut steps)?;
        steps.wait()?;
        self.workspace.reset();
        Ok(())
    }

    /// Starts an algorithm, which later calls move along.
    pub(super) fn start_schedule(
        &mut self,
        comm: &Rc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<Request> {
        if call.collective.is_rooted() {
            self.check_root(comm, call.root)?;
        }
        self.core
            .schedule(comm, call, algorithm)
            .map_err(|error| self.give_up(error))
    }
}
