//! The non-blocking driver: recorded steps, which go on whenever one of their requests completes.

use std::sync::Arc;

use super::signature::Signature;
use super::step::Step;
use super::steps::{Driver, Recording, Steps};
use super::workspace::Workspace;
use crate::comm::Communicator;
use crate::core::Core;
use crate::envelope::Envelope;
use crate::error::Result;
use crate::reduction::{Function, Reducer};
use crate::request::Request;

pub struct Schedule {
    steps: std::vec::IntoIter<Step>,
    workspace: Workspace,
    envelope: Envelope,
    reducer: Option<Reducer>,
    /// See [`Core::notify_when_done`].
    pub watcher: Option<usize>,
    /// Keeps its context alive.
    _comm: Arc<Communicator>,
}

impl Schedule {
    pub fn is_done(&self) -> bool {
        self.steps.len() == 0
    }

    pub fn pending(&self) -> &[Request] {
        &self.workspace.pending
    }
}

impl Core {
    /// Records an algorithm's steps, and takes the first of them.
    pub fn schedule(
        &mut self,
        comm: &Arc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<Request> {
        let envelope = call.begin(comm);
        let mut recording = Recording {
            steps: Vec::new(),
            workspace: std::mem::take(&mut self.spare_workspace),
        };
        let mut steps = Steps::new(
            Driver::Recording(self, &mut recording),
            comm,
            envelope,
            call.reducer,
        );
        algorithm(&mut steps)?;
        steps.wait()?;
        let reducer = steps.reducer;
        let id = self.schedules.insert(Schedule {
            steps: recording.steps.into_iter(),
            workspace: recording.workspace,
            envelope,
            reducer,
            watcher: None,
            _comm: comm.clone(),
        });
        self.p2p.unattended += 1;
        self.advance(id)?;
        Ok(Request::Collective(id))
    }

    /// Lets go of a schedule that is done. Its scratch memory is kept, since the next would fault its own in.
    pub fn end_schedule(&mut self, id: usize) {
        self.p2p.unattended -= 1;
        self.spare_workspace = self.schedules.remove(id).workspace;
        self.spare_workspace.reset();
    }

    /// Goes on with the schedules that the progress thread has left at a reduction in C.
    #[cold]
    pub fn resume_schedules(&mut self) -> Result<()> {
        while let Some(id) = self.held_schedules.pop() {
            self.advance(id)?;
        }
        Ok(())
    }

    /// Takes every step of a schedule that can be taken.
    pub fn advance(&mut self, id: usize) -> Result<()> {
        // Two of its requests may have woken it, and the first may have finished it.
        let Some(&Schedule {
            envelope, reducer, ..
        }) = self.schedules.get(id)
        else {
            return Ok(());
        };
        while let Some(&step) = self.schedules[id].steps.as_slice().first() {
            if let Step::Wait = step {
                while let Some(&request) = self.schedules[id].pending().last() {
                    if !self.is_done(request) {
                        self.p2p.set_owner(request, id);
                        return Ok(());
                    }
                    self.schedules[id].workspace.pending.pop();
                    self.collect(request)?;
                }
            } else if self.is_on_helper
                && matches!(step, Step::Combine { .. })
                && matches!(reducer.map(|it| it.function), Some(Function::Foreign(_)))
            {
                self.held_schedules.push(id);
                return Ok(());
            } else {
                let request = self.take_step(step, &envelope, &reducer, true)?;
                self.schedules[id].workspace.pending.push(request);
            }
            self.schedules[id].steps.next();
        }
        self.finished_schedules += 1;
        self.notified.extend(self.schedules[id].watcher.take());
        Ok(())
    }
}
