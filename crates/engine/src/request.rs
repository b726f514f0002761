//! Operations under way: waiting for them, and their results.

use crate::envelope::Envelope;
use crate::messages::{Receive, Stage, Transfer};
use crate::waiting::Awaited;
use crate::{Destination, Engine, Error, ErrorKind, Result, Selector, Status};

/// An operation that the engine owns until [`Engine::wait`] or [`Engine::cancel`] ends it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Request {
    /// One that finished as it was posted.
    Done,
    /// A send.
    Send(usize),
    /// A receive.
    Receive(usize),
    /// A collective.
    Collective(usize),
}

impl Engine {
    /// Whether [`Self::wait`] would return at once.
    #[inline(always)]
    pub fn is_done(&self, request: Request) -> bool {
        match request {
            Request::Done => true,
            Request::Send(id) => self.messages.sends[id].is_done(),
            Request::Receive(id) => self.messages.is_received(id),
            Request::Collective(id) => self.schedules[id].is_done(),
        }
    }

    /// Waits for a request and ends it. Only a receive has a status that means anything.
    #[inline(always)]
    pub fn wait(&mut self, request: Request) -> Result<Status> {
        if !self.is_done(request) {
            self.block_on(request)?;
        }
        self.collect(request)
    }

    #[inline(never)]
    pub(crate) fn wait_slowly(&mut self, request: Request) -> Result<Status> {
        self.wait(request)
    }

    #[inline(never)]
    fn block_on(&mut self, request: Request) -> Result<()> {
        self.block_until(Awaited::Requests(&[request]), |engine| {
            engine.is_done(request)
        })
    }

    /// Waits until one of `requests` is done, and gives its index. There must be at least one.
    pub fn wait_any(&mut self, requests: &[Request]) -> Result<usize> {
        let mut found = None;
        self.block_until(Awaited::Requests(requests), |engine| {
            found = requests.iter().position(|&request| engine.is_done(request));
            found.is_some()
        })?;
        Ok(found.unwrap_or_default())
    }

    /// Ends a receive that has no message yet, and says whether it was one.
    pub fn cancel(&mut self, request: Request) -> bool {
        let Request::Receive(id) = request else {
            return false;
        };
        let Receive {
            pattern,
            stage: Stage::Posted(age),
            ..
        } = self.messages.receives[id]
        else {
            return false;
        };
        self.messages.posted.withdraw(pattern, age);
        self.messages.end_receive(id);
        true
    }

    /// Ends a request that is done.
    #[inline(always)]
    pub(crate) fn collect(&mut self, request: Request) -> Result<Status> {
        match request {
            Request::Done => {}
            Request::Send(id) => drop(self.messages.sends.remove(id)),
            Request::Collective(id) => drop(self.schedules.remove(id)),
            Request::Receive(id) => {
                let result = outcome(&self.messages.receives[id]);
                self.messages.end_receive(id);
                return result;
            }
        }
        Ok(Status::default())
    }
}

#[inline(always)]
fn outcome(receive: &Receive) -> Result<Status> {
    match &receive.stage {
        Stage::Posted(_) => Ok(Status::default()),
        Stage::Whole(status) => Ok(Status {
            source: receive.origin.rank(status.source),
            ..*status
        }),
        Stage::Matched(Transfer { opening, .. }) => judge(
            receive,
            &opening.envelope,
            opening.status(receive.origin.rank(opening.peer)),
        ),
    }
}

#[inline(never)]
fn judge(receive: &Receive, message: &Envelope, status: Status) -> Result<Status> {
    if receive.destination.holds_whole(message) {
        return Ok(status);
    }
    let Destination {
        buffer,
        expected,
        element_bytes,
        ..
    } = receive.destination;
    let (theirs, mine) = (message.element(), expected.element());
    let (kind, words) = if !theirs.fits(mine) {
        (
            ErrorKind::TypeMismatch,
            format!(
                "{} came, but {} was expected",
                theirs.amount(status.bytes),
                mine.name()
            ),
        )
    } else if !receive.destination.suits(message) {
        (
            ErrorKind::TypeMismatch,
            format!(
                "{} bytes came, which is no whole number of {element_bytes}-byte elements",
                status.bytes
            ),
        )
    } else {
        (
            ErrorKind::Truncated,
            format!(
                "{} came, but the buffer holds only {}",
                mine.amount(status.bytes),
                mine.amount(buffer.len())
            ),
        )
    };
    let from = Selector {
        source: Some(status.source),
        tag: Some(status.tag),
    };
    let error = Error::new(kind, format!("{} from {from}: {words}", receive.call));
    Err(error.with_status(Status {
        bytes: status.bytes.min(buffer.len()),
        ..status
    }))
}
