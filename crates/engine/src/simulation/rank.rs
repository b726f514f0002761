//! One simulated rank: it posts its operations, gives some up, computes now and then, and checks each result.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::settings::Settings;
use rmpi_transport::Router;

use super::program::{Operation, Program};
use crate::coll::{Run, Signature, allreduce, barrier, broadcast};
use crate::comm::{Communicator, Group};
use crate::core::{Core, Duty};
use crate::element::Element;
use crate::envelope::{Collective, Envelope};
use crate::error::{ErrorKind, Result};
use crate::layout::{Layout, RecvBuffer};
use crate::matching::Pattern;
use crate::p2p::{Destination, Origin, Outgoing, SendMode};
use crate::reduction::{self, Reducer};
use crate::request::Request;
use crate::status::Status;

/// What fills the gaps of a buffer, and all of it once its operation is over.
const POISON: u8 = 0xa5;

/// The memory of one operation, with its bytes `stride` apart.
struct Buffer {
    memory: Vec<u8>,
    stride: usize,
    layout: Box<Layout>,
}

impl Buffer {
    fn new(stride: usize, bytes: &[u8]) -> Self {
        let mut memory = vec![POISON; stride * bytes.len()];
        memory
            .iter_mut()
            .step_by(stride)
            .zip(bytes)
            .for_each(|(place, &byte)| *place = byte);
        Self {
            memory,
            stride,
            layout: Layout::block(1)
                .unwrap()
                .with_extent(stride as isize)
                .into(),
        }
    }

    fn lend(&mut self) -> RecvBuffer {
        // SAFETY: the rank keeps the buffer until the end of the simulation, and leaves it alone until it is done.
        unsafe {
            RecvBuffer::new(
                self.memory.as_mut_ptr(),
                self.memory.len() / self.stride,
                &self.layout,
            )
        }
        .unwrap()
    }

    fn holds(&self, bytes: &[u8]) -> bool {
        self.memory == Self::new(self.stride, bytes).memory
    }
}

fn numbers(count: usize, factor: usize) -> Vec<u8> {
    (0..count)
        .flat_map(|index| ((index * factor) as u64).to_ne_bytes())
        .collect()
}

pub struct Rank {
    pub core: Core,
    pub world: Arc<Communicator>,
    to_post: VecDeque<Operation>,
    pending: Vec<(Request, Operation, Buffer)>,
    /// Receives that have been given up, and may still be filling their buffers.
    orphans: Vec<(Request, Buffer)>,
    /// The buffers of finished operations, which nothing may touch any more.
    returned: Vec<Buffer>,
    computes_until: Duration,
    /// What its progress thread does meanwhile, if it has one.
    thread: Option<Duty>,
}

impl Rank {
    pub fn new(router: Router, settings: &Settings, program: &Program) -> Self {
        let group = Group::new(
            (0..router.topology().size() as u32).collect(),
            router.topology(),
        );
        let mut core = Core::new(router, settings, None);
        let world = core.p2p.contexts.open(0, group.into());
        let rank = world.rank();
        let to_post = program.0[rank].iter().cloned().collect();
        Self {
            core,
            world,
            to_post,
            pending: Vec::new(),
            orphans: Vec::new(),
            returned: Vec::new(),
            computes_until: Duration::ZERO,
            thread: [None, Some(Duty::Messages), Some(Duty::AllButC)][rank % 3],
        }
    }

    pub fn has_finished(&self) -> bool {
        self.to_post.is_empty() && self.pending.is_empty() && self.orphans.is_empty()
    }

    pub fn is_cancelling(&self) -> bool {
        let mut operations = self.pending.iter().map(|(_, operation, _)| operation);
        operations.any(|it| matches!(it, Operation::CancelledSend(..)))
    }

    pub fn take_turn(&mut self, random: &mut Rng, now: Duration) {
        if now < self.computes_until {
            if let Some(duty) = self.thread.filter(|_| random.bool()) {
                self.core.progress(duty).unwrap();
            }
            return;
        }
        match random.u8(..40) {
            0 => self.computes_until = now + Duration::from_micros(random.u64(..300)),
            1..10 => {
                if let Some(operation) = self.to_post.pop_front() {
                    self.post(random, operation);
                }
            }
            10..13 => self.give_up_something(random),
            _ => _ = self.core.progress(Duty::All).unwrap(),
        }
        let core = &mut self.core;
        for (_, mut buffer) in self.orphans.extract_if(.., |(request, _)| {
            core.is_done(*request) && core.collect(*request).is_ok()
        }) {
            buffer.memory.fill(POISON);
            self.returned.push(buffer);
        }
        // A receive that is done may yet be given up.
        if random.bool() {
            return;
        }
        while let Some(position) = self
            .pending
            .iter()
            .position(|&(request, ..)| self.core.is_done(request))
        {
            let (request, operation, mut buffer) = self.pending.remove(position);
            let result = self.core.collect(request);
            self.check(&operation, result, &buffer);
            // A send that was done too early now delivers poison.
            buffer.memory.fill(POISON);
            self.returned.push(buffer);
        }
    }

    /// Cancels a send that is meant for that. Or gives up a receive and all later ones that could take its message, and
    /// posts them again. They must then get the same messages.
    fn give_up_something(&mut self, random: &mut Rng) {
        let Some((request, chosen, _)) = random.choice(&self.pending) else {
            return;
        };
        let message = match chosen {
            Operation::CancelledSend(..) => return self.core.cancel(*request).unwrap(),
            Operation::Receive(message) => message.clone(),
            _ => return,
        };
        let is_rival = |operation: &Operation| matches!(operation, Operation::Receive(other) if (other.from, other.tag) == (message.from, message.tag));
        let is_bound_to_fail = |operation: &Operation| matches!(operation, Operation::Receive(it) if it.is_mistyped || it.capacity < it.data.len());
        let mut rivals = self.pending.iter().filter(|(_, it, _)| is_rival(it));
        if rivals.any(|(_, it, _)| is_bound_to_fail(it)) {
            return;
        }
        let rivals = self.pending.extract_if(.., |(_, it, _)| is_rival(it));
        let mut rivals: Vec<_> = rivals.collect();
        for (_, operation, _) in rivals.iter().rev() {
            self.to_post.push_front(operation.clone());
        }
        random.shuffle(&mut rivals);
        // One that is still posted must not get the message of another, which may be too long for it.
        for (request, ..) in &rivals {
            self.core.cancel(*request).unwrap();
        }
        for (request, _, buffer) in rivals {
            self.core.give_back(request);
            self.orphans.push((request, buffer));
        }
    }

    fn post(&mut self, random: &mut Rng, operation: Operation) {
        let stride = if random.u8(..5) == 0 { 2 } else { 1 };
        let mut buffer = match &operation {
            Operation::Send(message) => Buffer::new(stride, &message.data),
            Operation::Receive(message) => Buffer::new(stride, &vec![POISON; message.capacity]),
            &Operation::CancelledSend(_, bytes) => Buffer::new(stride, &vec![0; bytes]),
            Operation::Cancel | Operation::Barrier => Buffer::new(1, &[]),
            &Operation::Broadcast { numbers: count, .. }
            | &Operation::Allreduce { numbers: count } => {
                Buffer::new(stride, &numbers(count, self.world.rank() + 1))
            }
        };
        let Self { core, world, .. } = self;
        let mut receive = |source: Option<usize>, tag: u32, element: Element| {
            let pattern = Pattern {
                context: 0,
                source: source.map(|rank| rank as u32),
                tag: Some(tag),
            };
            let destination = Destination::new(buffer.lend(), element, 1).within(0);
            core.post_receive("irecv", Origin::new(world, source), pattern, destination)
        };
        let posted = match &operation {
            Operation::Receive(message) => {
                message.is_receive_posted.set(true);
                let element = if message.is_mistyped {
                    Element::VALUE
                } else {
                    Element::OPAQUE
                };
                receive(Some(message.from), message.tag, element)
            }
            Operation::Cancel => {
                let request = receive(None, u32::MAX, Element::OPAQUE).unwrap();
                core.cancel(request).unwrap();
                return assert!(core.collect(request).unwrap().is_cancelled());
            }
            &Operation::CancelledSend(peer, bytes) => {
                let message = Outgoing {
                    peer,
                    envelope: Envelope::new(0, u32::MAX - 1, Element::OPAQUE, bytes),
                    data: buffer.lend().readable(),
                    mode: SendMode::Synchronous,
                    is_overlapped: true,
                };
                core.post_send("issend", message)
            }
            Operation::Send(message) => {
                let envelope = Envelope::new(0, message.tag, Element::OPAQUE, message.data.len());
                let data = buffer.lend().readable();
                core.post_send(
                    "isend",
                    Outgoing {
                        peer: message.to,
                        envelope,
                        data,
                        mode: message.mode,
                        is_overlapped: random.bool(),
                    },
                )
            }
            Operation::Barrier => core.schedule(world, barrier::signature(), barrier::barrier),
            &Operation::Broadcast { root, .. } => {
                let data = buffer.lend();
                let call = Signature::new(
                    Collective::Broadcast,
                    root,
                    Run::new(Element::OPAQUE, data.len()),
                );
                core.schedule(world, call, |steps| broadcast::broadcast(steps, root, data))
            }
            Operation::Allreduce { .. } => {
                let data = buffer.lend();
                let sum = Reducer::built_in::<u64>(reduction::Operation::Sum);
                let call = Signature::reducing(Collective::Allreduce, 0, data.len(), sum);
                core.schedule(world, call, |steps| {
                    allreduce::allreduce(steps, data.readable(), data)
                })
            }
        };
        self.pending.push((posted.unwrap(), operation, buffer));
    }

    fn check(&self, operation: &Operation, result: Result<Status>, buffer: &Buffer) {
        let ranks = self.world.size();
        match operation {
            Operation::Receive(message) => {
                let (stored, error) = match message.data.len() {
                    _ if message.is_mistyped => (0, Some(ErrorKind::TypeMismatch)),
                    bytes if bytes > message.capacity => {
                        (message.capacity, Some(ErrorKind::Truncated))
                    }
                    bytes => (bytes, None),
                };
                assert_eq!(result.as_ref().err().map(|error| error.kind()), error);
                let status = result.unwrap_or_else(|error| error.status().unwrap());
                let bytes = message.data.len().min(message.capacity);
                assert_eq!(
                    (status.source, status.tag, status.bytes),
                    (message.from, message.tag, bytes)
                );
                let mut expected = message.data[..stored].to_vec();
                expected.resize(message.capacity, POISON);
                assert!(buffer.holds(&expected), "a receive has the wrong data");
            }
            Operation::Send(message) => {
                assert!(message.mode == SendMode::Standard || message.is_receive_posted.get())
            }
            &Operation::Broadcast {
                root,
                numbers: count,
            } => assert!(buffer.holds(&numbers(count, root + 1))),
            &Operation::Allreduce { numbers: count } => {
                assert!(buffer.holds(&numbers(count, ranks * (ranks + 1) / 2)))
            }
            Operation::CancelledSend(..) => assert!(result.unwrap().is_cancelled()),
            Operation::Cancel | Operation::Barrier => {}
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let is_untouched = |buffer: &Buffer| buffer.memory.iter().all(|&byte| byte == POISON);
        assert!(
            std::thread::panicking() || self.returned.iter().all(is_untouched),
            "a buffer was written too late"
        );
    }
}
