//! The lock and the waiters are compiled a second time here, on loom's primitives, and run through every interleaving.
//! Two threads within the lock show as a race on the cell, and a lost wake-up as a deadlock.
#![allow(clippy::duplicate_mod, dead_code)]

#[path = "lock.rs"]
mod lock;
#[path = "parker.rs"]
mod parker;
#[path = "waiters.rs"]
mod waiters;

mod sync {
    use loom::sync::atomic::fence;
    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
    pub use loom::sync::{Condvar, Mutex, MutexGuard};
    pub use loom::thread::yield_now;

    pub const CALLS_FOR_BIAS: u32 = 1;

    pub fn this_thread() -> usize {
        static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
        loom::thread_local!(static ME: usize = NEXT.fetch_add(1, Ordering::Relaxed));
        ME.with(|&me| me)
    }

    pub fn forks() -> usize {
        0
    }

    pub fn prepare() -> bool {
        true
    }

    pub fn light_fence() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy_fence() {
        fence(Ordering::SeqCst);
    }

    pub fn sleep(_: std::time::Duration) {
        yield_now();
    }
}

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;

use self::lock::{Guard, Lock, Refusal};
use self::parker::Parker;
use self::sync::{AtomicU32, Ordering::SeqCst};
use self::waiters::Waiters;

fn check(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 100_000;
    builder.check(test);
}

#[test]
fn the_owner_and_another_exclude_each_other_as_the_bias_goes_and_comes_back() {
    check(3, || {
        let lock = Arc::new(Lock::new(Cell::new(0)));
        let add = |lock: &Lock<Cell<u32>>| {
            let count = lock.lock().unwrap();
            count.set(count.get() + 1);
            assert_eq!(lock.lock().err(), Some(Refusal::Reentered));
        };
        let theirs = lock.clone();
        let other = thread::spawn(move || (0..2).for_each(|_| add(&theirs)));
        (0..3).for_each(|_| add(&lock));
        other.join().unwrap();
        assert_eq!(lock.lock().unwrap().get(), 5);
    });
}

/// Each thread waits for a number of messages.
#[derive(Default)]
struct State {
    received: u32,
    waiters: Waiters<u32>,
    is_asleep: bool,
}

struct Rank {
    lock: Lock<State>,
    /// The messages that wait for a poll, and what a sleep ends by.
    arrived: AtomicU32,
    descriptors: Parker,
}

impl Rank {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            lock: Lock::new(State::default()),
            arrived: AtomicU32::new(0),
            descriptors: Parker::default(),
        })
    }

    fn deliver(&self) {
        self.arrived.fetch_add(1, SeqCst);
        self.descriptors.wake();
    }

    /// As `State::interrupt_sleep` does.
    fn interrupt_sleep(&self, state: &mut State) {
        if std::mem::take(&mut state.is_asleep) {
            self.descriptors.wake();
        }
    }

    fn enter(&self) -> Guard<'_, State> {
        let mut state = self.lock.lock().unwrap();
        self.interrupt_sleep(&mut state);
        state
    }

    fn poll(&self, state: &mut State) {
        state.received += self.arrived.swap(0, SeqCst);
        let received = state.received;
        state.waiters.wake(|&messages| received >= messages);
    }

    /// As `Engine::block` does.
    fn wait_for(&self, messages: u32) {
        let mut state = self.enter();
        self.poll(&mut state);
        while state.received < messages {
            if state.waiters.try_to_poll() {
                state.is_asleep = true;
                state.unlocked(|| self.descriptors.park(None));
                state.is_asleep = false;
            } else {
                let parker = state.waiters.park(messages);
                state.unlocked(|| parker.park(None));
                self.interrupt_sleep(&mut state);
            }
            self.poll(&mut state);
        }
        state.waiters.leave();
    }
}

#[test]
fn a_sleeper_hears_of_a_message_that_another_thread_has_polled() {
    check(3, || {
        let rank = Rank::new();
        let theirs = rank.clone();
        let blocked = thread::spawn(move || theirs.wait_for(1));
        rank.enter().received += 1;
        blocked.join().unwrap();
    });
}

/// The second message comes only when the first wait is over, whichever thread has polled for that.
#[test]
fn each_waiter_hears_of_its_message_and_one_goes_on_polling() {
    check(2, || {
        let rank = Rank::new();
        let waiters = [1, 2].map(|messages| {
            let rank = rank.clone();
            thread::spawn(move || {
                rank.wait_for(messages);
                rank.deliver();
            })
        });
        rank.deliver();
        waiters.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn a_thread_that_steps_aside_lets_in_the_one_that_it_waits_for() {
    check(3, || {
        let rank = Rank::new();
        let mut state = rank.enter();
        let theirs = rank.clone();
        let other = thread::spawn(move || theirs.enter().received += 1);
        while state.received == 0 {
            match state.is_wanted() {
                true => state.step_aside(),
                false => thread::yield_now(),
            }
        }
        drop(state);
        other.join().unwrap();
    });
}
