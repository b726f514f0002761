//! Model checks. The queue, the rings, the sleep flag, the board and the CMA state are compiled a second time here, on loom's primitives, and
//! run through every interleaving and every reordering that the memory model allows.
#![allow(clippy::duplicate_mod)]

#[path = "board.rs"]
mod board;
#[path = "sleep.rs"]
mod sleep;
#[path = "cma"]
mod cma {
    #[allow(dead_code, reason = "the statistics need no model")]
    pub mod shared;
}
#[allow(
    dead_code,
    reason = "bounce buffers are plain memory, and need no model"
)]
#[path = "queue.rs"]
mod queue;
#[path = "ring.rs"]
mod ring;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};

    pub const SLOTS: usize = 2;

    pub fn note_load<T>(_: &T) {}
    pub fn note_store<T>(_: &T) {}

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

use self::board::Board;
use self::cma::shared::{Help, Shared};
use self::queue::{Content, Queue, Writer, Writers};
use self::ring::{End, Incoming, Rings};
use self::sleep::SleepFlag;
use self::sync::Fences;
use crate::frame::Header;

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
    let ticket = writer.claim()?;
    writer.publish(
        ticket,
        &Header::default(),
        Content::Inline([value][..].into()),
        0,
    );
    Some(())
}

#[test]
fn many_writers_lose_nothing_and_keep_their_order() {
    check(|| {
        let queue = Arc::new(Queue::new());
        let writers = [&[1, 2][..], &[3]].map(|values| {
            let queue = queue.clone();
            spawn(move || {
                let mut writer = queue.writer(Writers::Many);
                values
                    .iter()
                    .copied()
                    .take_while(|&value| try_push(&mut writer, value).is_some())
                    .collect::<Vec<_>>()
            })
        });
        let mut reader = queue.reader();
        let mut got = Vec::new();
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
    let payload = &[value][..];
    if value == 5 {
        // As a frame with a bounce buffer goes.
        let ticket = spin(|| end.writer.claim());
        end.publish(ticket, header, Content::Inline(payload.into()));
    } else {
        spin(|| end.try_send(header, payload.into()).then_some(()));
    }
}

fn expect(end: &mut End, value: u8) {
    spin(|| {
        end.has_frame().then_some(())?;
        end.pop(|frame| {
            let (header, got) = match frame {
                Incoming::Fastbox(header, payload) => (header, payload.read(0)),
                Incoming::Queued(body) => (&body.header, body.inline().unwrap()[0]),
            };
            assert_eq!((header.label, header.detail, got), (value.into(), 7, value));
            true
        })
    });
}

fn check_rings(first: fn(&mut End), second: fn(&mut End)) {
    check(move || {
        let pair = Arc::new(Rings::new());
        let other = pair.clone();
        let thread = spawn(move || second(&mut other.end(1)));
        first(&mut pair.end(0));
        thread.join().unwrap();
    });
}

#[test]
fn fastbox_and_queued_frames_keep_one_order() {
    check_rings(
        |end| (1..=5).for_each(|value| send(end, value)),
        |end| (1..=5).for_each(|value| expect(end, value)),
    );
}

#[test]
fn a_fastbox_slot_is_reused_only_once_it_was_read() {
    let exchange = |end: &mut End| {
        for value in 1..=4 {
            send(end, value);
            expect(end, value);
        }
    };
    check_rings(exchange, exchange);
}

#[test]
fn a_frame_wakes_a_sleeping_receiver() {
    check(|| {
        let shared = Arc::new((Queue::new(), SleepFlag::default()));
        let other = shared.clone();
        let sender = spawn(move || {
            try_push(&mut other.0.writer(Writers::One), 1).is_some() && other.1.must_wake(Fences)
        });
        shared.1.arm([].into_iter(), Fences);
        let saw_frame = shared.0.reader().pop(|_| true).is_some();
        assert!(sender.join().unwrap() || saw_frame);
        shared.1.disarm();
        assert!(!shared.1.must_wake(Fences));
    });
}

#[test]
fn room_wakes_every_sleeping_sender() {
    check(|| {
        let shared = Arc::new((Queue::new(), [(); 3].map(|()| SleepFlag::default())));
        while try_push(&mut shared.0.writer(Writers::Many), 0).is_some() {}
        let senders = [1, 2].map(|sender| {
            let shared = shared.clone();
            spawn(move || {
                shared.1[sender].arm([&shared.1[0]].into_iter(), Fences);
                shared.0.writer(Writers::Many).is_consumed(0)
            })
        });
        shared.0.reader().pop(|_| true);
        let offers = shared.1[0].has_blocked_senders(Fences);
        let woken = [1, 2].map(|sender| offers && shared.1[sender].is_blocked());
        for (sender, was_woken) in senders.into_iter().zip(woken) {
            assert!(sender.join().unwrap() || was_woken);
        }
    });
}

#[test]
fn a_request_for_help_is_served_whole_and_only_while_its_reader_waits() {
    check(|| {
        let shared = std::rc::Rc::new((
            Shared::default(),
            [0, 1].map(|_| sync::UnsafeCell::new(false)),
        ));
        let help = |rank: u64| Help {
            rank,
            source: rank,
            target: rank,
            bytes: rank,
        };
        // Loom fails if two uses of a reader's cell are not ordered.
        let read = move |shared: &(Shared, [sync::UnsafeCell<bool>; 2]), rank: usize| {
            let is_written = shared.0.ask(help(rank as u64)) && spin(|| shared.0.collect());
            // SAFETY: the request is over, so the sender does not touch the cell.
            assert_eq!(shared.1[rank].with(|cell| unsafe { *cell }), is_written);
        };
        let theirs = shared.clone();
        let sender = spawn(move || {
            theirs.0.serve(|asked| {
                assert_eq!(asked, help(asked.rank));
                // SAFETY: the reader waits until this has returned.
                theirs.1[asked.rank as usize].with_mut(|cell| unsafe { *cell = true });
                true
            });
        });
        let theirs = shared.clone();
        let reader = spawn(move || read(&theirs, 1));
        read(&shared, 0);
        sender.join().unwrap();
        reader.join().unwrap();
    });
}

/// A rank's board, and a buffer that loom watches.
#[derive(Default)]
struct Area(Board, sync::UnsafeCell<u64>);

impl Area {
    fn read(&self) -> u64 {
        // SAFETY: loom fails if a write is not ordered with this.
        self.1.with(|cell| unsafe { *cell })
    }

    fn write(&self, value: u64) {
        // SAFETY: loom fails if another use is not ordered with this.
        self.1.with_mut(|cell| unsafe { *cell = value });
    }
}

fn check_meeting<const RANKS: usize>(attend: fn(&[Area; RANKS], usize)) {
    check(move || {
        let areas = std::rc::Rc::new([(); RANKS].map(|()| Area::default()));
        assert!(areas[0].0.claim(RANKS));
        let others = (1..RANKS).map(|rank| (rank, areas.clone()));
        let others: Vec<_> = others
            .map(|(rank, areas)| spawn(move || attend(&areas, rank)))
            .collect();
        attend(&areas, 0);
        others.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn the_last_to_arrive_sees_all_and_ends_a_meeting_of_two_levels() {
    check_meeting(|areas: &[Area; 3], rank| {
        let first = &areas[0].0;
        areas[rank].write(1 << rank);
        let is_last_of_group = rank == 2 || first.arrive(1, 0, 2);
        if is_last_of_group && first.arrive(1, 1, 2) {
            areas[0].write(areas.iter().map(Area::read).sum());
            first.end(1);
        }
        // One waiter is enough, and keeps the model small.
        if rank == 0 {
            spin(|| first.has_ended(1).then_some(()));
            assert_eq!(areas[0].read(), 7);
        }
    });
}

#[test]
fn a_note_publishes_its_buffer_which_is_free_again_once_all_have_left() {
    check_meeting(|areas: &[Area; 2], rank| {
        let (root, header) = (&areas[0], Header::default());
        if rank == 0 {
            root.write(5);
            root.0.post(1, header);
        } else {
            assert_eq!(spin(|| root.0.note(1)), header);
            assert_eq!(root.read(), 5);
        }
        root.0.leave();
        if rank == 0 && root.0.claim(1) {
            root.write(6);
        }
    });
}
