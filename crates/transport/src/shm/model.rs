//! Model checks. The queue, the pair, the bell and the door are compiled a second time here, on loom's primitives, and
//! run through every interleaving and every reordering that the memory model allows.
#![allow(clippy::duplicate_mod)]

#[path = "bell.rs"]
mod bell;
#[path = "door.rs"]
mod door;
#[path = "pair.rs"]
mod pair;
#[path = "queue.rs"]
mod queue;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};

    pub const SLOTS: usize = 2;

    #[derive(Clone, Copy)]
    pub struct Fences;

    impl Fences {
        pub fn light(self) {
            fence(Ordering::SeqCst);
        }

        pub fn heavy(self) {
            self.light();
        }
    }
}

use std::sync::Arc;

use loom::thread::{spawn, yield_now};

use self::bell::Bell;
use self::door::Door;
use self::pair::{End, Incoming, Pair};
use self::queue::{Outgoing, Queue, Writer};
use self::sync::Fences;
use crate::{Header, RawSpan};

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => yield_now(),
        }
    }
}

fn try_push(writer: &mut Writer, value: u8) -> Option<()> {
    let (ticket, header) = (writer.claim()?, &Header::default());
    RawSpan::during(&[value], |payload| {
        writer.publish(
            ticket,
            &Outgoing {
                header,
                payload,
                place: 0,
            },
            0,
        )
    });
    Some(())
}

#[test]
fn many_writers_lose_nothing_and_keep_their_order() {
    check(|| {
        let queue = Arc::new(Queue::new());
        let writers = [&[1, 2][..], &[3]].map(|values| {
            let queue = queue.clone();
            spawn(move || {
                let mut writer = queue.writer(false);
                values
                    .iter()
                    .copied()
                    .take_while(|&value| try_push(&mut writer, value).is_some())
                    .collect::<Vec<_>>()
            })
        });
        let (mut reader, mut got) = (queue.reader(), Vec::new());
        let mut pop = || {
            reader.pop(|body| {
                got.push(body.inline().unwrap()[0]);
                true
            })
        };
        pop();
        pop();
        let sent: Vec<u8> = writers
            .into_iter()
            .flat_map(|writer| writer.join().unwrap())
            .collect();
        while pop().is_some() {}
        got.sort_by_key(|&value| value == 3);
        assert_eq!(got, sent);
        assert!(sent.len() >= 2);
    });
}

fn send(end: &mut End, value: u8) {
    let header = &Header {
        label: value.into(),
        detail: 7,
        ..Header::default()
    };
    RawSpan::during(&[value], |payload| match value {
        // As a frame with a staged payload goes.
        5 => {
            let ticket = spin(|| end.writer.claim());
            end.publish(
                ticket,
                &Outgoing {
                    header,
                    payload,
                    place: 0,
                },
            );
        }
        _ => spin(|| end.try_send(header, payload).then_some(())),
    });
}

fn expect(end: &mut End, value: u8) {
    spin(|| {
        end.has_frame().then_some(())?;
        end.pop(|frame| {
            let (header, got) = match frame {
                Incoming::Express(header, payload) => (header, payload.read(0)),
                Incoming::Queued(body) => (&body.header, body.inline().unwrap()[0]),
            };
            assert_eq!((header.label, header.detail, got), (value.into(), 7, value));
            true
        })
    });
}

fn check_pair(first: fn(&mut End), second: fn(&mut End)) {
    check(move || {
        let pair = Arc::new(Pair::new());
        let other = pair.clone();
        let thread = spawn(move || second(&mut other.end(1)));
        first(&mut pair.end(0));
        thread.join().unwrap();
    });
}

#[test]
fn express_and_queued_frames_keep_one_order() {
    check_pair(
        |end| (1..=5).for_each(|value| send(end, value)),
        |end| (1..=5).for_each(|value| expect(end, value)),
    );
}

#[test]
fn an_express_slot_is_reused_only_once_it_was_read() {
    let exchange = |end: &mut End| {
        for value in 1..=4 {
            send(end, value);
            expect(end, value);
        }
    };
    check_pair(exchange, exchange);
}

#[test]
fn a_frame_wakes_a_sleeping_receiver() {
    check(|| {
        let shared = Arc::new((Queue::new(), Bell::default()));
        let other = shared.clone();
        let sender = spawn(move || {
            try_push(&mut other.0.writer(true), 1).is_some() && other.1.must_ring(Fences)
        });
        shared.1.arm([].into_iter(), Fences);
        let saw_frame = shared.0.reader().pop(|_| true).is_some();
        assert!(sender.join().unwrap() || saw_frame);
        shared.1.disarm();
        assert!(!shared.1.must_ring(Fences));
    });
}

#[test]
fn room_wakes_every_sleeping_sender() {
    check(|| {
        let shared = Arc::new((Queue::new(), [(); 3].map(|()| Bell::default())));
        while try_push(&mut shared.0.writer(false), 0).is_some() {}
        let senders = [1, 2].map(|sender| {
            let shared = shared.clone();
            spawn(move || {
                shared.1[sender].arm([&shared.1[0]].into_iter(), Fences);
                shared.0.writer(false).is_consumed(0)
            })
        });
        shared.0.reader().pop(|_| true);
        let offers = shared.1[0].must_offer_room(Fences);
        let rung = [1, 2].map(|sender| offers && shared.1[sender].wants_room());
        for (sender, was_rung) in senders.into_iter().zip(rung) {
            assert!(sender.join().unwrap() || was_rung);
        }
    });
}

#[test]
fn no_write_outlasts_a_closed_door() {
    check(|| {
        let shared =
            std::rc::Rc::new((Door::default(), Door::default(), sync::UnsafeCell::new(0u8)));
        let other = shared.clone();
        // Loom fails if the two uses of the cell are not ordered.
        let visitor = spawn(move || {
            (0..2).for_each(|_| _ = other.1.write_to(0, &other.0, || other.2.with_mut(|_| ())))
        });
        shared.0.close();
        spin(|| (!shared.1.is_writing_to(0)).then_some(()));
        shared.2.with_mut(|_| ());
        visitor.join().unwrap();
    });
}

#[test]
fn a_loan_is_claimed_or_withdrawn_but_never_both() {
    check(|| {
        let door = Arc::new(Door::default());
        let other = door.clone();
        let borrower = spawn(move || other.settle(1));
        let withdrawn = [1, 2].map(|loan| door.settle(loan));
        assert!(borrower.join().unwrap() != withdrawn[0] && withdrawn[1]);
    });
}
