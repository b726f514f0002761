//! Matching, the eager and rendezvous protocols, communicators and collectives, behind both the Rust and the C face.
//! Internal to rmpi.
//!
//! To follow a message, start at [`Engine::send`] in `point.rs`, go on to `messages/`, and come back through
//! `progress.rs`.

mod collective;
mod communicator;
mod element;
mod envelope;
mod error;
pub mod grid;
mod layout;
mod lifecycle;
mod matching;
mod messages;
mod point;
mod pool;
mod progress;
mod reduction;
mod request;
mod shortcut;
mod trace;
mod tuning;
mod waiting;

use std::any::Any;
use std::panic::Location;

pub use collective::{Parts, Run};
pub use communicator::Communicator;
pub use element::Element;
pub use envelope::Collective;
pub use error::{Error, ErrorKind, Result, panic_message};
pub use layout::{Layout, RecvBuffer, SendBuffer};
pub use messages::{Destination, Status};
pub use point::Selector;
pub use pool::Pool;
pub use reduction::{Combine, Number, Operation, Reducer, zip};
pub use request::Request;
pub use rmpi_control::{
    bootstrap::Bootstrap, bootstrap::exit_at_once, codec, settings::Settings, supervisor, system,
};
use rmpi_transport::Fabric;
pub use rmpi_transport::{RawSpan, RawSpanMut, Route, Span, SpanMut};
use slab::Slab;

/// One rank's state. It has no lock and nothing thread-local.
pub struct Engine {
    /// First, so that no device touches memory that the other fields free.
    fabric: Fabric,
    link: Bootstrap,
    messages: messages::Messages,
    /// Non-blocking collectives.
    schedules: Slab<collective::Schedule>,
    /// Those of them that have steps left.
    running: Vec<usize>,
    /// Scratch memory and requests of the blocking collective, kept from one to the next.
    workspace: collective::Workspace,
    call: Call,
    /// Once set, every call fails with it.
    ended: Option<Error>,
    /// Whether the job has ended or is traced, so that the fast path tests one flag.
    is_unusual: bool,
    /// What a user's reduction panicked with.
    panic: Option<Box<dyn Any + Send>>,
    /// Polls since the last look at the link by a rank that never blocks.
    unchecked_polls: u32,
    started_ns: u64,
    waited_ns: u64,
}

/// The call of a face that the engine is serving.
#[derive(Clone, Copy)]
pub struct Call {
    /// "recv", "MPI_Recv".
    pub name: &'static str,
    /// Where the program made it.
    pub site: Option<&'static Location<'static>>,
}

impl Call {
    /// The site as "file:line".
    fn place(&self) -> Option<String> {
        self.site
            .map(|site| format!("{}:{}", site.file(), site.line()))
    }
}

impl Engine {
    /// Runs `body` as `call`. A face makes every call through here.
    #[inline(always)]
    pub fn serve<R>(&mut self, call: Call, body: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.call = call;
        if self.is_unusual {
            self.begin_unusual_call()?;
        }
        let result = body(self);
        if self.is_unusual {
            self.end_traced_call();
        }
        result
    }

    #[cold]
    fn begin_unusual_call(&mut self) -> Result<()> {
        self.messages
            .trace
            .iter_mut()
            .for_each(trace::Trace::begin_call);
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// An error in the arguments of the current call.
    #[cold]
    pub fn invalid(&self, words: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{}: {words}", self.call.name),
        )
    }

    /// The panic that made the last call fail, for the face to resume.
    pub fn take_panic(&mut self) -> Option<Box<dyn Any + Send>> {
        self.panic.take()
    }

    /// The name of a world rank's node, and what messages to it travel over.
    pub fn route(&self, rank: usize) -> (&str, Route) {
        (self.fabric.host(rank), self.fabric.route(rank))
    }

    /// Keeps `memory` registered with the adapter, if there is one, until [`Self::forget_registered`].
    pub fn keep_registered(&mut self, memory: RawSpanMut) -> Result<()> {
        let words =
            |fault: rmpi_transport::Fault| format!("{}: {}", self.call.name, fault.message());
        self.fabric
            .keep_registered(memory)
            .map_err(|fault| Error::new(ErrorKind::Transport, words(fault)))
    }

    /// Must come before kept memory is freed.
    pub fn forget_registered(&mut self, memory: RawSpanMut) {
        self.fabric.forget_registered(memory);
    }
}
