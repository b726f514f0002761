//! Post, progress and test. Nothing here blocks, reads a clock or calls the system, except through a transport.
//!
//! So the same code runs under [`crate::Engine`], which adds the waiting, and in virtual time under the tests. An error
//! from a function that posts or makes progress means that the job must end.

use std::any::Any;
use std::num::NonZeroU64;

use rmpi_control::settings::Settings;
use rmpi_transport::{Fault, Router};
use slab::Slab;

use crate::coll::{Schedule, Workspace};
use crate::diagnose::Trace;
use crate::error::{Error, ErrorKind, Result};
use crate::matching::Pattern;
use crate::p2p::{Destination, LentVec, Origin, Outgoing, P2p};
use crate::request::Request;
use crate::status::Status;
use crate::tuning::MAX_ROUNDS;

/// A request's owner is a schedule or, from this number on, a watcher.
const FIRST_WATCHER: usize = 1 << 31;

pub struct Core {
    /// First, so that no device touches memory that the other fields free.
    pub router: Router,
    pub p2p: P2p,
    /// Non-blocking collectives.
    pub schedules: Slab<Schedule>,
    pub finished_schedules: u64,
    pub spare_workspace: Workspace,
    /// What a user's reduction has panicked with.
    pub panic: Option<Box<dyn Any + Send>>,
    /// Whether the progress thread has it. A reduction in C is not run there, but waits in these schedules.
    pub is_on_helper: bool,
    pub held_schedules: Vec<usize>,
    /// See [`Self::notify_when_done`].
    pub notified: Vec<usize>,
    last_multicast: NonZeroU64,
}

impl Core {
    pub fn new(router: Router, settings: &Settings, trace: Option<Trace>) -> Self {
        Self {
            p2p: P2p::new(router.topology(), settings, trace),
            router,
            schedules: Slab::new(),
            finished_schedules: 0,
            spare_workspace: Workspace::default(),
            panic: None,
            is_on_helper: false,
            notified: Vec::new(),
            held_schedules: Vec::new(),
            last_multicast: NonZeroU64::MIN,
        }
    }

    /// Starts a send for the program's `call`.
    #[inline(always)]
    pub fn post_send(&mut self, call: &'static str, message: Outgoing) -> Result<Request> {
        let request = self
            .p2p
            .post_send(&mut self.router, call, message)
            .map_err(|fault| self.error(fault))?;
        if self
            .p2p
            .must_listen_after(message.peer, message.data.len(), request)
        {
            self.listen()?;
        }
        Ok(request)
    }

    /// Takes what has arrived. It leaves schedules alone, since the caller may be a step of one.
    #[cold]
    fn listen(&mut self) -> Result<()> {
        for _ in 0..MAX_ROUNDS {
            if !self.poll()? {
                break;
            }
        }
        self.flush().map(drop)
    }

    /// Posts a receive for the program's `call`.
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        call: &'static str,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
    ) -> Result<Request> {
        self.post_receive_into(call, origin, pattern, destination, None)
    }

    /// The same, but a `vector` takes the place of the destination's buffer, and is made as long as the message.
    #[inline(always)]
    pub fn post_receive_into(
        &mut self,
        call: &'static str,
        origin: Origin,
        pattern: Pattern,
        destination: Destination,
        vector: Option<LentVec>,
    ) -> Result<Request> {
        let (id, has_matched) = self
            .p2p
            .post_receive(call, origin, pattern, destination, vector);
        if has_matched {
            // The CTS should be on its way while the program computes.
            self.flush()?;
        }
        Ok(Request::Receive(id))
    }

    /// An id for [`Outgoing::multicast`].
    pub fn new_multicast(&mut self) -> NonZeroU64 {
        self.last_multicast = self.last_multicast.saturating_add(1);
        self.last_multicast
    }

    /// Puts `watcher` in [`Self::notified`] once `request`, which is not done, is.
    pub fn notify_when_done(&mut self, request: Request, watcher: usize) {
        match request {
            Request::Collective(id) => self.schedules[id].watcher = Some(watcher),
            _ => self.p2p.set_owner(request, FIRST_WATCHER + watcher),
        }
    }

    /// Rises whenever a request becomes done.
    pub fn completions(&self) -> u64 {
        self.p2p.completions() + self.finished_schedules
    }

    /// Whether any operation is under way.
    pub fn has_work(&self) -> bool {
        self.p2p.has_work()
    }

    /// One round of everything. Says whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        let mut has_moved = self.poll()? | self.flush()?;
        if !self.held_schedules.is_empty() && !self.is_on_helper {
            self.resume_schedules()?;
            has_moved = true;
        }
        while let Some(id) = self.p2p.next_woken() {
            match id.checked_sub(FIRST_WATCHER) {
                Some(watcher) => self.notified.push(watcher),
                None => self.advance(id)?,
            }
            has_moved = true;
        }
        Ok(has_moved)
    }

    #[inline(never)]
    fn poll(&mut self) -> Result<bool> {
        let mut has_moved = false;
        let polled = self.router.poll_inline(
            #[inline(always)]
            |event| {
                has_moved = true;
                self.p2p.on_event(event)
            },
        );
        polled
            .map(|()| has_moved)
            .map_err(|fault| self.error(fault))
    }

    /// Acts on what packets have left to do: a reason to end the job, or work for the transports.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<bool> {
        self.p2p.check()?;
        if self.p2p.backlogged().is_empty() {
            return Ok(false);
        }
        self.p2p
            .flush(&mut self.router)
            .map_err(|fault| self.error(fault))
    }

    #[inline(always)]
    pub fn is_done(&self, request: Request) -> bool {
        match request {
            Request::Done => true,
            Request::Send(id) => self.p2p.is_sent(id),
            Request::Receive(id) => self.p2p.is_received(id),
            Request::Collective(id) => self.schedules[id].is_done(),
        }
    }

    /// Ends a request that is done. Only a receive has a status that means anything, or an error, and the job goes on
    /// after that.
    #[inline(always)]
    pub fn collect(&mut self, request: Request) -> Result<Status> {
        match request {
            Request::Done => {}
            Request::Send(id) => self.p2p.end_send(id),
            Request::Receive(id) => return self.p2p.end_receive(id),
            Request::Collective(id) => self.end_schedule(id),
        }
        Ok(Status::default())
    }

    /// Ends a receive that has no message yet, and says whether `request` was one.
    pub fn cancel(&mut self, request: Request) -> bool {
        self.withdraw(request) && self.collect(request).is_ok()
    }

    /// The same, but the receive only becomes done.
    pub fn withdraw(&mut self, request: Request) -> bool {
        matches!(request, Request::Receive(id) if self.p2p.withdraw_receive(id))
    }

    #[cold]
    pub fn error(&self, fault: Fault) -> Error {
        let Some(peer) = fault.peer() else {
            return Error::new(ErrorKind::Transport, fault.message());
        };
        let host = self.router.topology().host(peer);
        Error::new(
            ErrorKind::Transport,
            format!("cannot reach rank {peer} on {host}: {}", fault.message()),
        )
        .into_echo()
    }
}
