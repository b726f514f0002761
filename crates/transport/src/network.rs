//! What a transport between nodes provides, and the thread that keeps it going while the rank computes.
//!
//! A completed send must arrive without another call by its sender, even if a datagram is lost or a socket is full.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rmpi_control::message::Summary;

use crate::tuning::{BUSY_TICK, IDLE_TICK};
use crate::{Bulk, Event, Fault, Header, RawSpan, RawSpanMut, Window};

/// The time since start-up. It is a function so that a path with no timers never reads the clock.
pub type Clock<'a> = &'a dyn Fn() -> Duration;

/// A network that has met its peers, and what it travels over.
pub type Opened = (Box<dyn Network>, crate::Route);

/// See the methods of the same names on [`crate::Fabric`].
pub trait Network: Send {
    fn try_send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: RawSpan,
        clock: Clock,
    ) -> Result<Option<usize>, Fault>;
    fn poll(&mut self, clock: Clock, sink: &mut dyn FnMut(Event)) -> Result<(), Fault>;
    /// Does what a poll does, except hand over frames.
    fn tend(&mut self, clock: Clock) -> Result<(), Fault>;
    /// Whether something that was sent still needs a poll or [`Self::tend`] to get it through.
    fn needs_tending(&self) -> bool;
    /// How long the rank may sleep even if nothing arrives.
    fn timeout(&self, clock: Clock) -> Option<Duration>;
    /// These become readable when there is work after [`Self::arm`].
    fn descriptors(&self) -> Vec<RawFd>;
    fn arm(&mut self) -> Result<(), Fault>;
    /// The longest message worth sending unasked, and how much of a longer one to send at once.
    fn eager_bytes(&self, data: RawSpan) -> (usize, usize);
    fn summarize(&self, summary: &mut Summary);

    fn expose(&mut self, _peer: usize, _target: RawSpanMut) -> Option<Window> {
        None
    }

    fn share(&mut self, _peer: usize, _data: RawSpan) -> Option<Window> {
        None
    }

    fn withdraw(&mut self, _window: u32) {}

    fn put(
        &mut self,
        _peer: usize,
        _data: RawSpan,
        _window: Window,
        _token: usize,
        _clock: Clock,
    ) -> Result<Bulk, Fault> {
        Ok(Bulk::Unavailable)
    }

    fn get(
        &mut self,
        _peer: usize,
        _source: (u64, u32),
        _target: RawSpanMut,
        _token: usize,
    ) -> Result<Bulk, Fault> {
        Ok(Bulk::Unavailable)
    }

    fn keep_registered(&mut self, _memory: RawSpanMut) -> Result<(), Fault> {
        Ok(())
    }

    fn forget_registered(&mut self, _memory: RawSpanMut) {}
}

/// A network and its timer thread.
pub struct Tended {
    shared: Arc<Mutex<Shared>>,
    thread: Option<JoinHandle<()>>,
    epoch: Instant,
}

struct Shared {
    network: Box<dyn Network>,
    /// Whether the rank has polled since the thread last looked.
    was_polled: bool,
    /// A sleeping rank keeps the timers itself. The thread must not take the event that would wake it.
    is_rank_asleep: bool,
    is_thread_dozing: bool,
    must_stop: bool,
    fault: Option<Fault>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tended {
    pub fn start(network: Box<dyn Network>) -> std::io::Result<Self> {
        let shared = Arc::new(Mutex::new(Shared {
            network,
            was_polled: false,
            is_rank_asleep: false,
            is_thread_dozing: false,
            must_stop: false,
            fault: None,
        }));
        let (theirs, epoch) = (shared.clone(), Instant::now());
        let thread = thread::Builder::new()
            .name("rmpi-timer".into())
            .spawn(move || {
                while let Some(pause) = Self::tick(&theirs, epoch) {
                    thread::park_timeout(pause);
                }
            })?;
        Ok(Self {
            shared,
            thread: Some(thread),
            epoch,
        })
    }

    fn tick(shared: &Mutex<Shared>, epoch: Instant) -> Option<Duration> {
        let shared = &mut *lock(shared);
        if !std::mem::take(&mut shared.was_polled)
            && !shared.is_rank_asleep
            && shared.fault.is_none()
        {
            shared.fault = shared.network.tend(&|| epoch.elapsed()).err();
        }
        shared.is_thread_dozing =
            shared.is_rank_asleep || shared.fault.is_some() || !shared.network.needs_tending();
        (!shared.must_stop).then_some(if shared.is_thread_dozing {
            IDLE_TICK
        } else {
            BUSY_TICK
        })
    }

    /// Calls the network, and rouses the thread if that leaves a timer running.
    #[inline]
    pub fn with<R>(&self, call: impl FnOnce(&mut dyn Network, Clock) -> R) -> R {
        self.with_shared(|shared, clock| call(&mut *shared.network, clock))
    }

    #[inline]
    fn with_shared<R>(&self, call: impl FnOnce(&mut Shared, Clock) -> R) -> R {
        let shared = &mut *lock(&self.shared);
        let result = call(shared, &|| self.epoch.elapsed());
        if shared.is_thread_dozing && !shared.is_rank_asleep && shared.network.needs_tending() {
            shared.is_thread_dozing = false;
            self.thread
                .iter()
                .for_each(|thread| thread.thread().unpark());
        }
        result
    }

    pub fn poll(&self, sink: &mut dyn FnMut(Event)) -> Result<(), Fault> {
        self.with_shared(|shared, clock| {
            shared.was_polled = true;
            shared
                .fault
                .clone()
                .map_or_else(|| shared.network.poll(clock, sink), Err)
        })
    }

    pub fn arm(&self) -> Result<(), Fault> {
        self.with_shared(|shared, _| {
            shared.is_rank_asleep = true;
            shared.network.arm()
        })
    }

    pub fn disarm(&self) {
        self.with_shared(|shared, _| shared.is_rank_asleep = false);
    }
}

impl Drop for Tended {
    /// The network is gone when this returns, so it touches no lent memory afterwards.
    fn drop(&mut self) {
        lock(&self.shared).must_stop = true;
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
