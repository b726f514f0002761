//! A random program of non-blocking operations, in which every message has a receive.

use std::cell::Cell;
use std::rc::Rc;

use fastrand::Rng;

use crate::p2p::SendMode;

/// One message, as both its ends know it.
pub struct Message {
    pub from: usize,
    pub to: usize,
    pub tag: u32,
    pub data: Vec<u8>,
    pub mode: SendMode,
    /// The receive's room, which may be too little.
    pub capacity: usize,
    /// Whether the receive expects another element type.
    pub is_mistyped: bool,
    pub is_receive_posted: Cell<bool>,
}

#[derive(Clone)]
pub enum Operation {
    Send(Rc<Message>),
    Receive(Rc<Message>),
    /// A receive that nothing matches, and that is cancelled at once.
    Cancel,
    /// A synchronous send of so many bytes to this rank, which has no receive for it. It is cancelled after a while.
    CancelledSend(usize, usize),
    Barrier,
    Broadcast {
        root: usize,
        numbers: usize,
    },
    Allreduce {
        numbers: usize,
    },
}

/// What each rank does, in order.
pub struct Program(pub Vec<Vec<Operation>>);

fn length(random: &mut Rng) -> usize {
    let longest = [1, 20, 100, 9000, 40_000, 200_000][random.usize(..6)];
    random.usize(..longest)
}

impl Program {
    pub fn random(random: &mut Rng, ranks: usize) -> Self {
        let mut operations = vec![Vec::new(); ranks];
        for _ in 0..random.usize(1..60) {
            let collective = match random.u8(..30) {
                0 => Operation::Barrier,
                1 => Operation::Broadcast {
                    root: random.usize(..ranks),
                    numbers: length(random) / 8,
                },
                2 => Operation::Allreduce {
                    numbers: length(random) / 8,
                },
                3 => Operation::Cancel,
                4 => Operation::CancelledSend(random.usize(..ranks), length(random)),
                _ => {
                    let message = Rc::new(Message::random(random, ranks));
                    operations[message.from].push(Operation::Send(message.clone()));
                    insert_receive(random, &mut operations[message.to], message);
                    continue;
                }
            };
            for own in &mut operations {
                own.push(collective.clone());
            }
        }
        Self(operations)
    }
}

/// Posts a receive at any time, though after those that could otherwise take its message.
fn insert_receive(random: &mut Rng, operations: &mut Vec<Operation>, message: Rc<Message>) {
    let is_rival = |operation: &Operation| matches!(operation, Operation::Receive(other) if (other.from, other.tag) == (message.from, message.tag));
    let earliest = operations
        .iter()
        .rposition(is_rival)
        .map_or(0, |position| position + 1);
    operations.insert(
        random.usize(earliest..=operations.len()),
        Operation::Receive(message),
    );
}

impl Message {
    fn random(random: &mut Rng, ranks: usize) -> Self {
        let mut data = vec![0; length(random)];
        random.fill(&mut data);
        Self {
            from: random.usize(..ranks),
            to: random.usize(..ranks),
            tag: random.u32(..4),
            mode: if random.u8(..4) == 0 {
                SendMode::Synchronous
            } else {
                SendMode::Standard
            },
            capacity: if random.u8(..4) == 0 {
                random.usize(..=2 * data.len())
            } else {
                data.len()
            },
            is_mistyped: random.u8(..20) == 0,
            is_receive_posted: false.into(),
            data,
        }
    }
}
