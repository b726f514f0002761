//! How the core takes one step of a collective.

use std::panic::{self, AssertUnwindSafe};

use rmpi_transport::{RawSpan, RawSpanMut};

use super::plan::Step;
use crate::core::Core;
use crate::envelope::Envelope;
use crate::error::{Error, ErrorKind, Result};
use crate::float_mode::FloatMode;
use crate::p2p::{Combination, Destination, Origin, Outgoing, SendMode};
use crate::reduction::{Function, Reducer};
use crate::request::Request;

/// A diagnosis describes a collective's requests by their envelope, and so needs no name for them.
const CALL: &str = "a collective";

impl Core {
    /// Takes a step of the collective `call`, and returns the request that it leaves pending.
    #[inline(always)]
    pub(super) fn take_step(
        &mut self,
        step: Step,
        call: &Envelope,
        reducer: &Option<Reducer>,
        is_overlapped: bool,
    ) -> Result<Request> {
        match step {
            Step::Send {
                peer,
                data,
                multicast,
            } => {
                let envelope = call.with_bytes(data.len());
                let message = Outgoing {
                    peer,
                    envelope,
                    data: data.into(),
                    mode: SendMode::Standard,
                    is_overlapped,
                    multicast,
                };
                return self.post_send(CALL, message);
            }
            Step::Receive {
                peer,
                buffer,
                combination,
            } => {
                return self.post_step_receive(call, peer, buffer, combination);
            }
            Step::Wait => {}
            Step::Copy { target, source }
                if source.len() >= self.router.topology().cache.non_temporal_bytes() =>
            {
                target.copy_non_temporal(source);
            }
            Step::Copy { target, source } => target.copy_from(source),
            Step::Transpose {
                target,
                source,
                rows,
                cell_bytes,
            } => transpose(target, source, rows, cell_bytes),
            Step::Combine { out, left, right } => match reducer.map(|reducer| reducer.function) {
                Some(Function::BuiltIn(kernel)) => kernel(out, left, right),
                Some(Function::Closure(combine)) if !out.is_empty() => {
                    self.run_users_code(|| combine(out, left, right))?
                }
                // `catch_unwind` would abort on a C++ exception.
                Some(Function::Foreign(combine)) if !out.is_empty() => combine(out, left, right),
                _ => {}
            },
        }
        Ok(Request::Done)
    }

    #[inline(never)]
    fn post_step_receive(
        &mut self,
        call: &Envelope,
        peer: usize,
        buffer: RawSpanMut,
        mut combination: Option<Combination>,
    ) -> Result<Request> {
        if let Some(combination) = &mut combination {
            combination.mode = Some(FloatMode::current());
        }
        let destination = Destination::of_step(buffer, call, combination);
        // Nobody looks at a step's status, so its origin does not matter.
        self.post_receive(CALL, Origin::Named(0), call.pattern(peer), destination)
    }

    /// A panic must not unwind past operations that are still under way, so it ends the job first.
    fn run_users_code(&mut self, code: impl FnOnce()) -> Result<()> {
        panic::catch_unwind(AssertUnwindSafe(code)).map_err(|payload| {
            self.panic = Some(payload);
            Error::new(ErrorKind::Aborted, "a reduction has panicked")
        })
    }
}

#[inline(never)]
fn transpose(target: RawSpanMut, source: RawSpan, rows: usize, cell_bytes: usize) {
    let columns = source.len().checked_div(rows * cell_bytes).unwrap_or(0);
    let cell = |index: usize| index * cell_bytes..(index + 1) * cell_bytes;
    for column in 0..columns {
        for row in 0..rows {
            let value = source.part(cell(row * columns + column));
            target.part(cell(column * rows + row)).copy_from(value);
        }
    }
}
