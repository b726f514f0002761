//! What lies behind a request handle.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;

use rmpi_engine::{Engine, Request};

use crate::buffer::{Address, Buffer};
use crate::callback::{CancelRequest, FreeRequest, QueryRequest};
use crate::communicator::Comm;
use crate::constants::PREDEFINED_HANDLES;
use crate::failure::{Failure, Outcome};
use crate::pointer::Pointer;
use crate::status::Status;
use crate::table::FIRST_HANDLE;

/// The one handle of every send that finished as it was posted.
pub const FINISHED_SEND: usize = 0xff8;

const _: () = assert!(PREDEFINED_HANDLES <= FINISHED_SEND && FINISHED_SEND < FIRST_HANDLE);

/// Decides the status that a request ends with. It fills a word, so that a [`Pending`] is moved
/// without loads that are wider than the stores before them.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
pub enum Role {
    Send,
    Receive,
    ReceiveFromProcNull,
    Collective,
    /// An access to a file, which has moved [`Extra::file_bytes`].
    File,
    /// A persistent request between its completion and its next start.
    Inactive,
}

/// How the engine has ended a request.
pub type Ended = rmpi_engine::Result<rmpi_engine::Status>;

pub struct Pending {
    /// The one that gives the status.
    pub request: Request,
    pub role: Role,
    /// Its handler gets the request's error.
    pub comm: Rc<Comm>,
    /// Absent in a plain send or receive.
    pub extra: Option<Box<Extra>>,
}

#[derive(Default)]
pub struct Extra {
    /// Further requests that must end with it.
    pub others: Vec<Request>,
    /// What the engine uses until then, and the program may free in the meantime.
    pub kept: Option<Rc<dyn Any>>,
    /// What is left to do then, before the program has its result.
    pub finish: Option<Box<dyn FnOnce() -> Outcome>>,
    /// Set once the engine's requests are gone.
    pub ended: Option<Ended>,
    pub kind: Kind,
    pub file_bytes: usize,
}

#[derive(Clone, Default)]
pub enum Kind {
    #[default]
    Ordinary,
    Persistent(Rc<Start>),
    Generalized(Rc<Generalized>),
}

/// Starts the operation of a persistent request.
pub type Start = dyn Fn() -> Outcome<Pending>;

/// The callbacks of a generalized request.
pub struct Generalized {
    pub query: Option<QueryRequest>,
    pub free: Option<FreeRequest>,
    pub cancel: Option<CancelRequest>,
    pub state: Address,
    pub is_complete: Cell<bool>,
    /// Whether the program has freed it before completing it.
    pub is_abandoned: Cell<bool>,
}

impl Pending {
    #[inline(always)]
    pub fn new(request: Request, role: Role, comm: Rc<Comm>) -> Self {
        Self {
            request,
            role,
            comm,
            extra: None,
        }
    }

    pub fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    pub fn kind(&self) -> Kind {
        let extra = self.extra.as_ref();
        extra.map_or(Kind::Ordinary, |extra| extra.kind.clone())
    }

    pub fn keeping(mut self, kept: Rc<dyn Any>) -> Self {
        self.extra().kept = Some(kept);
        self
    }

    #[inline(always)]
    pub fn using(self, buffer: Buffer) -> Self {
        match buffer.datatype {
            Some(datatype) => Self {
                extra: keep(datatype),
                ..self
            },
            None => self,
        }
    }

    pub fn and(mut self, others: Vec<Request>) -> Self {
        self.extra().others = others;
        self
    }

    pub fn finishing(mut self, finish: impl FnOnce() -> Outcome + 'static) -> Self {
        self.extra().finish = Some(Box::new(finish));
        self
    }

    pub fn requests(&self) -> impl Iterator<Item = Request> {
        let others = self.extra.iter().flat_map(|extra| &extra.others);
        others.copied().chain([self.request])
    }

    /// One of its requests that the engine has not finished, or else [`Request::Done`].
    #[inline(always)]
    pub fn unfinished(&self, engine: &Engine) -> Request {
        if !engine.is_done(self.request) {
            return self.request;
        }
        let others = self.extra.as_ref().map_or(&[][..], |extra| &extra.others);
        let unfinished = others.iter().find(|&&other| !engine.is_done(other));
        unfinished.copied().unwrap_or(Request::Done)
    }

    /// Stores the status, given how the engine has `ended` it.
    #[inline(always)]
    pub fn report(&self, ended: Ended, status: Pointer<Status>) -> Outcome {
        let outcome = match self.role {
            _ if ended.as_ref().is_ok_and(|it| it.is_cancelled()) => {
                Status::CANCELLED.store(status)
            }
            Role::Receive => deliver(ended, status),
            Role::ReceiveFromProcNull => Status::FROM_PROC_NULL.store(status),
            Role::Inactive => Status::store_empty(status),
            Role::File => {
                let bytes = self.extra.as_ref().map_or(0, |extra| extra.file_bytes);
                ended
                    .map_err(Failure::from)
                    .and_then(|_| Status::of_bytes(bytes).store(status))
            }
            Role::Send | Role::Collective => ended
                .map_err(Failure::from)
                .and_then(|_| Status::EMPTY.store(status)),
        };
        outcome.map_err(|failure| failure.to(self.comm.recipient()))
    }
}

#[inline(never)]
fn keep(kept: Rc<dyn Any>) -> Option<Box<Extra>> {
    Some(Box::new(Extra {
        kept: Some(kept),
        ..Extra::default()
    }))
}

/// Stores the status of a receive. A truncated one has a status too.
#[inline(always)]
pub fn deliver(result: Ended, status: Pointer<Status>) -> Outcome {
    let received = match &result {
        Ok(received) => Some(*received),
        Err(error) => error.status(),
    };
    if let Some(received) = received {
        Status::of(received).store(status)?;
    }
    result?;
    Ok(())
}

/// Requests that the program has no handle for. Each is kept until a sweep finds it finished.
#[derive(Default)]
pub struct Backlog {
    requests: Vec<Pending>,
    /// How many the last sweep left.
    survivors: usize,
}

impl Backlog {
    pub fn push(&mut self, pending: Pending) {
        self.requests.push(pending);
    }

    pub fn take(&mut self) -> Vec<Pending> {
        std::mem::take(self).requests
    }

    /// A sweep waits until the list has doubled, so that it looks at two requests for each new one.
    pub fn is_sweep_due(&self) -> bool {
        self.requests.len() > 2 * self.survivors
    }

    /// Ends the requests that have finished.
    pub fn sweep(&mut self, engine: &mut Engine) {
        self.requests.retain(|pending| {
            let is_done = pending.unfinished(engine) == Request::Done;
            if is_done {
                for request in pending.requests() {
                    if let Err(error) = engine.wait(request) {
                        engine.note_unheard(error);
                    }
                }
            }
            !is_done
        });
        self.survivors = self.requests.len();
    }
}

/// Where the last search of each of a few long arrays of requests stopped. A cursor is only a hint:
/// a search from any index gives a right answer.
#[derive(Default)]
pub struct Cursors {
    /// The most recently used is first.
    recent: [Cursor; 8],
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    array_address: usize,
    index: usize,
}

impl Cursors {
    /// The cursor of the array at this address. A new one replaces the least recently used.
    pub fn of(&mut self, array_address: usize) -> &mut usize {
        let known = self
            .recent
            .iter()
            .position(|cursor| cursor.array_address == array_address);
        let position = known.unwrap_or(self.recent.len() - 1);
        self.recent[..=position].rotate_right(1);
        if known.is_none() {
            self.recent[0] = Cursor {
                array_address,
                index: 0,
            };
        }
        &mut self.recent[0].index
    }
}
