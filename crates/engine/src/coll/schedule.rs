//! The non-blocking driver: recorded steps, which go on whenever one of their requests completes.

use std::sync::Arc;

use super::plan::{Schedule, Step};
use super::primitives::{Driver, Recording, Steps};
use super::signature::Signature;
use crate::comm::Communicator;
use crate::core::{Core, Duty};
use crate::error::Result;
use crate::float_mode::FloatMode;
use crate::reduction::Function;
use crate::request::Request;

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
            workspace: self.spare_workspace.take().unwrap_or_default(),
        };
        let mut steps = Steps::new(
            Driver::Recording(self, &mut recording),
            comm,
            envelope,
            call.reducer,
        );
        algorithm(&mut steps)?;
        steps.wait()?;
        let (reducer, areas) = (steps.reducer, steps.areas);
        let id = self.schedules.insert(Schedule {
            steps: recording.steps.into_iter(),
            workspace: recording.workspace,
            envelope,
            reducer,
            float_mode: FloatMode::current(),
            watcher: None,
            areas,
            _comm: comm.clone(),
        });
        if let Some(set) = areas {
            self.areas.sets[set].queue.push_back(id);
        }
        self.p2p.unattended += 1;
        self.advance(id, Duty::All)?;
        Ok(Request::Collective(id))
    }

    /// Lets go of a schedule that is done.
    pub fn end_schedule(&mut self, id: usize) {
        self.p2p.unattended -= 1;
        let mut workspace = self.schedules.remove(id).workspace;
        workspace.reset();
        self.spare_workspace = Some(workspace);
    }

    /// Takes every step of a schedule that can be taken, and says whether all of those were within `duty`.
    pub fn advance(&mut self, id: usize, duty: Duty) -> Result<bool> {
        // Two of its requests may have woken it, and the first may have finished it.
        let Some(&Schedule {
            envelope,
            reducer,
            float_mode,
            areas,
            ..
        }) = self.schedules.get(id)
        else {
            return Ok(true);
        };
        if areas.is_some_and(|set| self.areas.sets[set].queue.front() != Some(&id)) {
            return Ok(true);
        }
        let _mode = reducer.map(|_| float_mode.adopt());
        while let Some(&step) = self.schedules[id].steps.as_slice().first() {
            if let Step::Wait = step {
                while let Some(&request) = self.schedules[id].pending().last() {
                    if !self.is_done(request) {
                        self.p2p.set_owner(request, id);
                        return Ok(true);
                    }
                    self.schedules[id].workspace.pending.pop();
                    self.collect(request)?;
                }
            } else if let Step::Pass(set, goal) = step
                && !self.areas.pass(&self.router, set, goal, envelope)
            {
                return Ok(true);
            } else if duty != Duty::All
                && step.combines()
                && matches!(reducer.map(|it| it.function), Some(Function::Foreign(_)))
            {
                return Ok(false);
            } else {
                let request = self.take_step(step, &envelope, &reducer, true)?;
                if request != Request::Done {
                    self.schedules[id].workspace.pending.push(request);
                }
            }
            self.schedules[id].steps.next();
        }
        self.on_finished(id);
        Ok(true)
    }
}
