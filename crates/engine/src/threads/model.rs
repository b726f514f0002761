//! The baton is compiled a second time here, on loom's primitives, and run through every interleaving. A lost wake-up
//! shows as a deadlock.
#![allow(clippy::duplicate_mod)]

#[path = "baton.rs"]
mod baton;

mod sync {
    pub use loom::sync::atomic::{AtomicBool, Ordering};
    pub use loom::sync::{Condvar, Mutex, MutexGuard};
}

use std::sync::Arc;
use std::time::Duration;

use loom::thread;

use self::baton::{Baton, Handover};
use self::sync::{Condvar, Mutex};

/// What a holder sleeps on: a message from another rank, or a thread that wants the baton.
#[derive(Default)]
struct Epoll {
    state: Mutex<Events>,
    changed: Condvar,
}

#[derive(Default)]
struct Events {
    is_woken: bool,
    messages: u32,
}

impl Epoll {
    fn signal(&self, messages: u32) {
        let mut state = self.state.lock().unwrap();
        state.is_woken = true;
        state.messages += messages;
        self.changed.notify_all();
    }

    fn poll(&self) -> u32 {
        std::mem::take(&mut self.state.lock().unwrap().messages)
    }

    fn sleep(&self) {
        let mut state = self.state.lock().unwrap();
        while !std::mem::take(&mut state.is_woken) {
            state = self.changed.wait(state).unwrap();
        }
    }
}

/// The item is the number of messages that have been received.
struct Rank {
    baton: Baton<u32>,
    epoll: Arc<Epoll>,
}

impl Rank {
    fn new(handover: Handover) -> Arc<Self> {
        let epoll = Arc::<Epoll>::default();
        let theirs = epoll.clone();
        let baton = Baton::new(Box::new(move || theirs.signal(0)));
        baton.give(0, handover);
        Arc::new(Self { baton, epoll })
    }

    /// As `Engine::block_until` does.
    fn wait_for(&self, messages: u32) {
        let mut received = self.baton.take();
        while received < messages {
            let new = self.epoll.poll();
            received += new;
            if new > 0 {
                self.baton.announce();
            } else if !self.baton.is_wanted() && self.baton.may_sleep() {
                self.epoll.sleep();
            } else {
                received = self.baton.stand_back(received, Handover::default(), None);
            }
        }
        self.baton.give(received, Handover::default());
    }
}

fn check(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

#[test]
fn a_thread_that_blocks_lets_in_the_one_whose_send_it_waits_for() {
    check(|| {
        let rank = Rank::new(Handover::default());
        let theirs = rank.clone();
        let blocked = thread::spawn(move || theirs.wait_for(1));
        let received = rank.baton.take();
        rank.epoll.signal(1);
        rank.baton.give(received, Handover::default());
        blocked.join().unwrap();
    });
}

/// The second message comes only when the first wait is over, whichever thread has polled for that.
#[test]
fn each_waiter_hears_of_its_message_and_one_goes_on_polling() {
    check(|| {
        let rank = Rank::new(Handover::default());
        let waiters = [1, 2].map(|messages| {
            let rank = rank.clone();
            thread::spawn(move || {
                rank.wait_for(messages);
                rank.epoll.signal(1);
            })
        });
        rank.epoll.signal(1);
        waiters.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn the_helper_comes_when_there_is_work_and_goes_when_all_is_over() {
    check(|| {
        let rank = Rank::new(Handover::default());
        let theirs = rank.clone();
        let helper = thread::spawn(move || {
            let mut turns = 0;
            while let Some(received) = theirs.baton.take_to_help(Duration::ZERO) {
                turns += 1;
                theirs.baton.give(received, Handover::default());
                theirs.epoll.signal(0);
            }
            turns
        });
        let with = |has_work, is_over| Handover {
            has_news: false,
            has_work,
            is_over,
        };
        rank.baton.give(rank.baton.take(), with(true, false));
        rank.epoll.sleep();
        rank.baton.give(rank.baton.take(), with(false, true));
        assert_eq!(helper.join().unwrap(), 1);
    });
}
