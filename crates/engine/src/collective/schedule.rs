//! Non-blocking collectives: recorded steps, which any later call of the rank moves along.

use std::rc::Rc;

use super::steps::{Step, Steps};
use super::{Signature, Workspace};
use crate::envelope::Envelope;
use crate::{Communicator, Engine, Reducer, Request, Result};

pub struct Schedule {
    steps: std::vec::IntoIter<Step>,
    workspace: Workspace,
    envelope: Envelope,
    reducer: Option<Reducer>,
    /// Keeps its context alive.
    _comm: Rc<Communicator>,
}

impl Schedule {
    pub fn is_done(&self) -> bool {
        self.steps.len() == 0
    }

    pub fn pending(&self) -> &[Request] {
        &self.workspace.pending
    }
}

impl Engine {
    /// Records an algorithm's steps, and takes the first of them.
    pub(super) fn schedule(
        &mut self,
        comm: &Rc<Communicator>,
        call: Signature,
        algorithm: impl FnOnce(&mut Steps) -> Result<()>,
    ) -> Result<Request> {
        let (envelope, reducer, mut recording) =
            (self.begin(comm, &call)?, call.reducer, Default::default());
        let mut steps = Steps {
            engine: self,
            comm,
            envelope,
            reducer,
            recording: Some(&mut recording),
            is_noted: false,
        };
        algorithm(&mut steps)?;
        steps.wait()?;
        let (steps, workspace) = recording;
        let id = self.schedules.insert(Schedule {
            steps: steps.into_iter(),
            workspace,
            envelope,
            reducer,
            _comm: comm.clone(),
        });
        self.advance(id)?;
        if !self.schedules[id].is_done() {
            self.running.push(id);
        }
        Ok(Request::Collective(id))
    }

    /// Takes every step that can be taken, and says whether there was one.
    pub(crate) fn advance_schedules(&mut self) -> Result<bool> {
        let mut has_moved = false;
        for position in 0..self.running.len() {
            has_moved |= self.advance(self.running[position])?;
        }
        self.running.retain(|&id| !self.schedules[id].is_done());
        Ok(has_moved)
    }

    fn advance(&mut self, id: usize) -> Result<bool> {
        let (envelope, reducer, before) = (
            self.schedules[id].envelope,
            self.schedules[id].reducer,
            self.schedules[id].steps.len(),
        );
        while let Some(&step) = self.schedules[id].steps.as_slice().first() {
            match (step, self.schedules[id].pending().last().copied()) {
                (Step::Wait, Some(request)) if !self.is_done(request) => break,
                (Step::Wait, Some(request)) => {
                    self.schedules[id].workspace.pending.pop();
                    self.collect(request)?;
                    continue;
                }
                (Step::Wait, None) => {}
                _ => {
                    let request = self.take_step(step, &envelope, &reducer, false)?;
                    self.schedules[id].workspace.pending.push(request);
                }
            }
            self.schedules[id].steps.next();
        }
        Ok(self.schedules[id].steps.len() != before)
    }
}
