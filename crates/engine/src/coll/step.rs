//! How the core takes one step of a collective.

use std::panic::{self, AssertUnwindSafe};

use rmpi_transport::{RawSpan, RawSpanMut};

use super::areas::Goal;
use super::plan::Step;
use crate::core::Core;
use crate::envelope::Envelope;
use crate::error::{Error, ErrorKind, Result};
use crate::float_mode::FloatMode;
use crate::layout::RecvBuffer;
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
            Step::Send { peer, data } => {
                let envelope = call.with_bytes(data.len());
                let message = Outgoing {
                    peer,
                    envelope,
                    data,
                    mode: SendMode::Standard,
                    is_overlapped,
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
            Step::Wait | Step::Pass(_, Goal::End(_)) => {}
            Step::Pass(set, Goal::Note { meeting, position }) => {
                self.check_note(set, meeting, position, call)?
            }
            Step::Arrive(arrival) => self.arrive(arrival, call, reducer)?,
            Step::Copy {
                target,
                source,
                whole_bytes,
            } => match (target.contiguous(), source.contiguous()) {
                (Some(target), Some(source))
                    if whole_bytes >= self.router.topology().cache.non_temporal_bytes() =>
                {
                    note_use([source, target.span()]);
                    target.copy_non_temporal(source);
                }
                (Some(target), Some(source)) => {
                    note_use([target.span().first(source.len()), source]);
                    target.copy_from(source);
                }
                _ => target.copy_from(source),
            },
            Step::Transpose {
                target,
                source,
                rows,
                cell_bytes,
            } => transpose(target, source, rows, cell_bytes),
            Step::Combine { out, left, right } => self.combine(reducer, out, left, right)?,
        }
        Ok(Request::Done)
    }

    #[inline(always)]
    pub(super) fn combine(
        &mut self,
        reducer: &Option<Reducer>,
        out: RawSpanMut,
        left: RawSpan,
        right: RawSpan,
    ) -> Result<()> {
        note_use([left, right, out.span()]);
        match reducer.map(|reducer| reducer.function) {
            Some(Function::BuiltIn(kernel)) => kernel(out, left, right),
            Some(Function::Closure(combine)) if !out.is_empty() => {
                self.run_users_code(|| combine(out, left, right))?
            }
            // `catch_unwind` would abort on a C++ exception.
            Some(Function::Foreign(combine)) if !out.is_empty() => combine(out, left, right),
            _ => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn post_step_receive(
        &mut self,
        call: &Envelope,
        peer: usize,
        buffer: RecvBuffer,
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

/// A simulated core pays for the lines of shared areas that a step uses.
#[inline(always)]
fn note_use<const N: usize>(_spans: [RawSpan; N]) {
    #[cfg(test)]
    rmpi_transport::sim::charge(|caches| {
        for span in _spans {
            caches.copy(span.as_ptr().addr(), span.len());
        }
    });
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
