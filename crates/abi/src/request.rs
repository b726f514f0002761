//! What lies behind a request handle, and how it is completed.

use std::rc::Rc;

use rmpi_engine::{Combine, Request};

use crate::buffer::Buffer;
use crate::communicator::Comm;
use crate::constants::PREDEFINED_HANDLES;
use crate::datatype::Type;
use crate::failure::{Failure, Outcome};
use crate::packed::Packed;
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
    Cancelled,
    Collective,
}

pub struct Pending {
    pub request: Request,
    pub role: Role,
    /// The error handler that its communicator had.
    handler: usize,
    kept: Option<Box<Kept>>,
}

/// What the engine uses until a request ends.
pub enum Kept {
    /// The type of a send or a receive, which the program may free in the meantime.
    Datatype { _datatype: Rc<Type> },
    /// The copy that the root of a broadcast sends.
    Input { _input: Packed },
    /// The buffers of a collective whose `output` is unpacked when the request ends.
    Output {
        output: Packed,
        _input: Packed,
        _combine: Option<Rc<Combine<'static>>>,
    },
}

impl Kept {
    #[inline(always)]
    pub fn buffer(buffer: Buffer) -> Option<Box<Self>> {
        buffer
            .datatype
            .map(|_datatype| Box::new(Self::Datatype { _datatype }))
    }

    pub fn input(input: Packed) -> Option<Box<Self>> {
        input
            .is_copy()
            .then(|| Box::new(Self::Input { _input: input }))
    }

    pub fn output(output: Packed) -> Option<Box<Self>> {
        output.is_copy().then(|| {
            Box::new(Self::Output {
                output,
                _input: Packed::NONE,
                _combine: None,
            })
        })
    }
}

impl Pending {
    #[inline(always)]
    pub fn new(request: Request, role: Role, comm: &Comm, kept: Option<Box<Kept>>) -> Self {
        Self {
            request,
            role,
            handler: comm.handler(),
            kept,
        }
    }

    #[inline(always)]
    fn output(&self) -> Option<&Packed> {
        match self.kept.as_deref() {
            Some(Kept::Output { output, .. }) => Some(output),
            _ => None,
        }
    }

    /// Whether the program gets the data only by completing the request.
    pub fn must_be_completed(&self) -> bool {
        self.output().is_some()
    }

    /// Hands over the data and the status, given the `result` with which the engine ended it.
    #[inline(always)]
    pub fn complete(
        self,
        result: rmpi_engine::Result<rmpi_engine::Status>,
        status: Pointer<Status>,
    ) -> Outcome {
        let outcome = match self.role {
            Role::Receive => deliver(result, status),
            Role::ReceiveFromProcNull => Status::FROM_PROC_NULL.store(status),
            Role::Cancelled => Status::CANCELLED.store(status),
            Role::Send | Role::Collective => result.map_err(Failure::from).and_then(|_| {
                if let Some(output) = self.output() {
                    output.unpack();
                }
                Status::EMPTY.store(status)
            }),
        };
        outcome.map_err(|mut failure| {
            failure.0.handler = Some(self.handler);
            failure
        })
    }
}

/// Stores the status of a receive. A truncated one has a status too.
#[inline(always)]
pub fn deliver(
    result: rmpi_engine::Result<rmpi_engine::Status>,
    status: Pointer<Status>,
) -> Outcome {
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

/// Requests that the program freed. Each is kept until a sweep finds it finished.
#[derive(Default)]
pub struct Freed {
    requests: Vec<Pending>,
    /// How many the last sweep left.
    survivors: usize,
}

impl Freed {
    pub fn push(&mut self, pending: Pending) {
        self.requests.push(pending);
    }

    /// A sweep waits until the list has doubled, so that it looks at two requests for each new one.
    pub fn is_sweep_due(&self) -> bool {
        self.requests.len() > 2 * self.survivors
    }

    /// Drops the requests that `try_end` ends.
    pub fn sweep(&mut self, mut try_end: impl FnMut(Request) -> bool) {
        self.requests.retain(|pending| !try_end(pending.request));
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
