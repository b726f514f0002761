//! Post, progress and test. Nothing here blocks, reads a clock or calls the system, except through a transport.
//!
//! So the same code runs under [`crate::Engine`], which adds the waiting, and in virtual time under the tests. An error
//! from a function that posts or makes progress means that the job must end.

use std::any::Any;
use std::ops::ControlFlow;

use rmpi_control::settings::Settings;
use rmpi_transport::{Event, Fault, Router};
use slab::Slab;

use crate::coll::{Areas, Schedule, Workspace};
use crate::diagnose::{CallNote, Trace};
use crate::error::{Error, ErrorKind, Result};
use crate::matching::Pattern;
use crate::p2p::{Destination, LentVec, Origin, Outgoing, P2p};
use crate::request::Request;
use crate::status::Status;
use crate::tuning::MAX_ROUNDS;
use crate::window::{Windows, is_for_window};

/// A request's owner is a schedule or, from this number on, a watcher.
const FIRST_WATCHER: usize = 1 << 31;

/// What a round of progress may do besides moving messages. It leaves the rest for a later round.
#[derive(Clone, Copy, PartialEq)]
pub enum Duty {
    Messages,
    /// It also takes the steps of collectives, up to an operation that is written in C.
    AllButC,
    All,
}

pub struct Core {
    /// First, so that no device touches memory that the other fields free.
    pub router: Router,
    pub p2p: P2p,
    pub areas: Areas,
    pub windows: Windows,
    /// Non-blocking collectives.
    pub schedules: Slab<Schedule>,
    finished_schedules: u64,
    /// Those that can go on, and were not the duty of the last round.
    pub held_schedules: Vec<usize>,
    /// That of the last collective, since the next would have to fault its own scratch memory in.
    pub spare_workspace: Option<Box<Workspace>>,
    /// What a user's reduction has panicked with.
    pub panic: Option<Box<dyn Any + Send>>,
    pub call_note: CallNote,
    /// Whether a broken connection only means that its peer has passed the closing barrier first.
    pub may_peers_leave: bool,
    /// See [`Self::notify_when_done`].
    notified: Vec<usize>,
}

impl Core {
    pub fn new(router: Router, settings: &Settings, trace: Option<Trace>) -> Self {
        Self {
            p2p: P2p::new(router.topology(), settings, trace),
            router,
            areas: Areas::default(),
            windows: Windows::default(),
            schedules: Slab::new(),
            finished_schedules: 0,
            held_schedules: Vec::new(),
            spare_workspace: None,
            panic: None,
            call_note: CallNote::default(),
            may_peers_leave: false,
            notified: Vec::new(),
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

    /// Makes [`Self::next_notified`] give `watcher` once `request`, which is not done, is.
    pub fn notify_when_done(&mut self, request: Request, watcher: usize) {
        match request {
            Request::Collective(id) => self.schedules[id].watcher = Some(watcher),
            _ => self.p2p.set_owner(request, FIRST_WATCHER + watcher),
        }
    }

    pub fn next_notified(&mut self) -> Option<usize> {
        self.sort_woken();
        self.notified.pop()
    }

    /// Passes the owners of the requests that are done on to their lists.
    fn sort_woken(&mut self) {
        while let Some(owner) = self.p2p.next_woken() {
            match owner.checked_sub(FIRST_WATCHER) {
                Some(watcher) => self.notified.push(watcher),
                None => self.held_schedules.push(owner),
            }
        }
    }

    /// Notes that the schedule `id` has taken its last step.
    pub fn on_finished(&mut self, id: usize) {
        self.finished_schedules += 1;
        self.notified.extend(self.schedules[id].watcher.take());
        if let Some(set) = self.schedules[id].areas.take() {
            let queue = &mut self.areas.sets[set].queue;
            queue.pop_front();
            self.held_schedules.extend(queue.front());
        }
    }

    /// Whether any operation needs polls to go on.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.p2p.has_work()
            || self.areas.has_waits()
            || self.windows.are_served()
            || self.windows.has_chores()
    }

    /// The peers to which something waits to go.
    pub fn backlogged(&self) -> Vec<usize> {
        let peers = self.p2p.backlogged().iter().copied();
        peers.chain(self.windows.backlogged()).collect()
    }

    /// Rises with everything that a call can wait for.
    #[inline(always)]
    pub fn news(&self) -> u64 {
        self.p2p.news() + self.finished_schedules + self.areas.news() + self.windows.news()
    }

    /// One round of everything. Says whether anything moved.
    #[inline]
    pub fn progress(&mut self, duty: Duty) -> Result<bool> {
        self.p2p.on_poll();
        let mut has_moved = self.poll()? | self.flush()?;
        if self.windows.has_chores() {
            has_moved |= self.tend_windows()?;
        }
        if self.areas.has_waits() {
            has_moved |= self.areas.poll(&mut self.router, &mut self.held_schedules);
        }
        if self.p2p.has_woken() || !self.held_schedules.is_empty() {
            has_moved |= self.advance_schedules(duty)?;
        }
        Ok(self.p2p.fetch_prompt(has_moved) || has_moved)
    }

    #[inline(never)]
    fn tend_windows(&mut self) -> Result<bool> {
        self.windows.take_fatal().map_or(Ok(()), Err)?;
        let has_granted = self.windows.grant(&mut self.router);
        let has_sent = self.windows.send(&mut self.router);
        Ok(has_granted | has_sent.map_err(|fault| self.error(fault))?)
    }

    /// Says whether any has gone on.
    #[inline(never)]
    fn advance_schedules(&mut self, duty: Duty) -> Result<bool> {
        let mut has_moved = false;
        let mut left = Vec::new();
        self.sort_woken();
        while duty != Duty::Messages
            && let Some(id) = self.held_schedules.pop()
        {
            self.call_note.resume();
            match self.advance(id, duty)? {
                true => has_moved = true,
                false => left.push(id),
            }
            self.sort_woken();
        }
        self.held_schedules.append(&mut left);
        Ok(has_moved)
    }

    #[inline(never)]
    fn poll(&mut self) -> Result<bool> {
        let mut has_moved = false;
        let polled = self.router.poll_inline(
            #[inline(always)]
            |event| {
                has_moved = true;
                self.call_note.resume();
                match event {
                    Event::Frame { header, .. } if !is_for_window(header) => {
                        return self.p2p.on_event(event);
                    }
                    Event::Frame {
                        peer,
                        header,
                        payload,
                    } => self.windows.on_frame(peer, header, payload),
                    _ if self.windows.on_transfer_event(&event) => {}
                    _ => return self.p2p.on_event(event),
                }
                // Its answer should not wait for the next frames.
                ControlFlow::Break(())
            },
        );
        match polled {
            Err(fault) if !self.may_peers_leave || fault.peer().is_none() => Err(self.error(fault)),
            _ => Ok(has_moved),
        }
    }

    /// Acts on what packets have left to do: a reason to end the job, or work for the transports.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<bool> {
        self.p2p.check()?;
        if self.p2p.backlogged().is_empty() {
            return Ok(false);
        }
        self.call_note.resume();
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
            Request::Window(id) => self.windows.requests[id].parts == 0,
        }
    }

    /// Ends a request that is done. Only a receive has a status that means anything, or an error, and the job goes on
    /// after that.
    #[inline(always)]
    pub fn collect(&mut self, request: Request) -> Result<Status> {
        match request {
            Request::Done => {}
            Request::Send(id) => return Ok(self.p2p.end_send(id)),
            Request::Receive(id) => return self.p2p.end_receive(id),
            Request::Collective(id) => self.end_schedule(id),
            Request::Window(id) => _ = self.windows.requests.remove(id),
        }
        Ok(Status::default())
    }

    /// See [`crate::Engine::cancel`].
    pub fn cancel(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Send(id) => self.p2p.withdraw_send(id),
            Request::Receive(id) => _ = self.p2p.withdraw_receive(id),
            Request::Done | Request::Collective(_) | Request::Window(_) => {}
        }
        self.flush().map(drop)
    }

    /// See [`crate::Engine::give_back`].
    pub fn give_back(&mut self, request: Request) {
        if let Request::Receive(id) = request
            && !self.p2p.withdraw_receive(id)
        {
            self.p2p.give_back(id);
        }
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
