//! The progress thread, which keeps a network going while the rank computes.
//!
//! A completed send must arrive without another call by its sender, even if a datagram is lost or a socket is full.

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::message::Summary;
use rmpi_control::system;

use crate::fault::Fault;
use crate::frame::{Header, Payload};
use crate::rma::{Attempt, Claim, Completion, Memory, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::topology::Route;
use crate::tuning::{BUSY_TICK, IDLE_TICK, TRANSFER_TICK};
use crate::{Capabilities, Sink, Transport};

/// A transport between nodes, which needs the progress thread to keep the contract.
pub trait Network: Transport + Send + 'static {
    /// Does what a poll does, except hand over events. Says whether that has moved a transfer which has more to come.
    fn advance(&mut self) -> Result<bool, Fault>;
    /// Whether something that was sent still needs a poll or [`Self::advance`] to get it through.
    fn needs_progress(&self) -> bool;
    /// These become readable when there is work after [`Transport::arm`].
    fn descriptors(&self) -> Vec<RawFd>;
}

/// A network that has met its peers, and what it travels over.
pub type Opened = (Box<dyn Transport>, Route);

/// Starts the thread of `network`, and lets the network wake the rank.
pub fn start(network: impl Network, bootstrap: &Bootstrap) -> io::Result<Box<dyn Transport>> {
    for descriptor in network.descriptors() {
        bootstrap.watch(descriptor)?;
    }
    let shared = Arc::new(Mutex::new(Shared {
        network,
        was_polled: false,
        is_rank_asleep: false,
        is_thread_idle: false,
        must_stop: false,
        pause: IDLE_TICK,
        fault: None,
    }));
    let theirs = shared.clone();
    let thread = spawn_without_signals("rmpi-progress", move || {
        loop {
            let Some(pause) = lock(&theirs).tick() else {
                return;
            };
            thread::park_timeout(pause);
        }
    })?;
    Ok(Box::new(WithProgressThread {
        shared,
        thread: Some(thread),
    }))
}

/// Starts a thread that blocks every signal from its first instruction on.
pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    system::without_signals(|| thread::Builder::new().name(name.into()).spawn(body))?
}

struct Shared<N> {
    network: N,
    /// Whether the rank has polled since the last tick.
    was_polled: bool,
    /// A sleeping rank keeps the timers itself. The thread must not take the event that would wake it.
    is_rank_asleep: bool,
    /// Whether the thread is in a long pause, from which a new timer must wake it.
    is_thread_idle: bool,
    must_stop: bool,
    pause: Duration,
    /// What the thread has found, for the rank's next poll.
    fault: Option<Fault>,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<N: Network> Shared<N> {
    /// One turn of the thread. Returns the pause before the next.
    fn tick(&mut self) -> Option<Duration> {
        let is_rank_computing = !std::mem::take(&mut self.was_polled) && !self.is_rank_asleep;
        let mut has_moved = false;
        if is_rank_computing && self.fault.is_none() {
            match self.network.advance() {
                Ok(moved) => has_moved = moved,
                Err(fault) => self.fault = Some(fault),
            }
        }
        self.is_thread_idle =
            self.is_rank_asleep || self.fault.is_some() || !self.network.needs_progress();
        self.pause = match (self.is_thread_idle, has_moved) {
            (true, _) => IDLE_TICK,
            (_, true) => TRANSFER_TICK,
            _ if is_rank_computing => BUSY_TICK.min(2 * self.pause),
            _ => BUSY_TICK,
        };
        (!self.must_stop).then_some(self.pause)
    }
}

struct WithProgressThread<N> {
    shared: Arc<Mutex<Shared<N>>>,
    thread: Option<JoinHandle<()>>,
}

impl<N: Network> WithProgressThread<N> {
    /// Makes a call under the lock, and wakes the thread if that leaves a timer running.
    #[inline]
    fn with<R>(&self, call: impl FnOnce(&mut Shared<N>) -> R) -> R {
        let shared = &mut *lock(&self.shared);
        let result = call(shared);
        if shared.is_thread_idle && !shared.is_rank_asleep && shared.network.needs_progress() {
            shared.is_thread_idle = false;
            if let Some(thread) = &self.thread {
                thread.thread().unpark();
            }
        }
        result
    }
}

impl<N: Network> Transport for WithProgressThread<N> {
    fn capabilities(&self, peer: usize, message: Payload) -> Capabilities {
        self.with(|shared| shared.network.capabilities(peer, message))
    }

    fn send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        self.with(|shared| shared.network.send(peer, header, payload))
    }

    fn send_zero_copy(
        &mut self,
        peer: usize,
        header: &Header,
        data: RawSpan,
        token: usize,
    ) -> Result<Attempt<()>, Fault> {
        self.with(|shared| shared.network.send_zero_copy(peer, header, data, token))
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        self.with(|shared| {
            shared.was_polled = true;
            match &shared.fault {
                Some(fault) => Err(fault.clone()),
                None => shared.network.poll(sink),
            }
        })
    }

    fn register(&mut self, peer: usize, memory: Memory) -> Option<Region> {
        self.with(|shared| shared.network.register(peer, memory))
    }

    fn deregister(&mut self, peer: usize, region_id: u32) {
        self.with(|shared| shared.network.deregister(peer, region_id));
    }

    fn get(
        &mut self,
        peer: usize,
        source: Region,
        claim: Claim,
        fin: &Header,
    ) -> Result<Option<Completion>, Fault> {
        self.with(|shared| shared.network.get(peer, source, claim, fin))
    }

    fn put(
        &mut self,
        peer: usize,
        data: RawSpan,
        target: Region,
        token: usize,
    ) -> Result<Attempt<usize>, Fault> {
        self.with(|shared| shared.network.put(peer, data, target, token))
    }

    fn pin(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        self.with(|shared| shared.network.pin(memory))
    }

    fn unpin(&mut self, memory: RawSpanMut) {
        self.with(|shared| shared.network.unpin(memory));
    }

    fn arm(&mut self, backlogged: &[usize]) -> Result<(), Fault> {
        self.with(|shared| {
            shared.is_rank_asleep = true;
            shared.network.arm(backlogged)
        })
    }

    fn timeout(&self) -> Option<Duration> {
        self.with(|shared| shared.network.timeout())
    }

    fn disarm(&mut self) {
        self.with(|shared| shared.is_rank_asleep = false);
    }

    fn summarize(&self, summary: &mut Summary) {
        self.with(|shared| shared.network.summarize(summary));
    }
}

impl<N> Drop for WithProgressThread<N> {
    /// Waits for the thread, so that the network is dropped, and so fenced, with this.
    fn drop(&mut self) {
        lock(&self.shared).must_stop = true;
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
