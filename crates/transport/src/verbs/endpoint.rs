//! A device with the memory that its queues use, and the bookkeeping that hardware leaves to software.

use std::collections::VecDeque;
use std::io;

use rmpi_control::ports::LOCKED_BYTES;
use rmpi_control::settings::Settings;

use super::device::{
    Access, Action, Data, Device, QpCapabilities, QueuePair, Service, WorkRequest,
};
use super::registry::{PAGE_BYTES, Registration, lock_failure};
use crate::frame::{GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{
    INLINE_BYTES, RC_FRAME_BYTES, RC_RECEIVES, RC_SEND_DEPTH, SEND_SLOTS, UD_RECEIVES,
};

/// Every datagram lands after this much room for a global route header, whether it had one or not.
pub const GRH_BYTES: usize = 40;
/// Every slot has room for its largest packet, and starts on a cache line.
const UD_SLOT_BYTES: usize = (GRH_BYTES + 4096).next_multiple_of(64);
const RC_SLOT_BYTES: usize = (size_of::<Header>() + RC_FRAME_BYTES).next_multiple_of(64);
const UD_SLOTS: usize = UD_RECEIVES + SEND_SLOTS;
const RC_SLOTS: usize = RC_RECEIVES + SEND_SLOTS;
const POOL_BYTES: usize =
    (UD_SLOTS * UD_SLOT_BYTES + RC_SLOTS * RC_SLOT_BYTES).next_multiple_of(PAGE_BYTES);
/// What an mlx5 adapter locks for its queues, worked out from its provider: at first, and for each connection.
const QUEUE_BYTES: usize = 128 << 10;
const CONNECTION_BYTES: usize = 20 << 10;
const _: () = assert!(
    locked_bytes(Settings::RC_LIMIT) <= LOCKED_BYTES,
    "that is what the manual promises"
);
const _: () =
    assert!(UD_SLOTS + RC_SLOTS <= u16::MAX as usize && RC_FRAME_BYTES.is_multiple_of(GRAIN_BYTES));
/// A failed completion tells only its id, so the id says what it was: a receive's slot, or this bit and a send's
/// queue and number.
const SEND_BIT: u64 = 1 << 63;

/// A slot of the pool. Those for UD come first, and in each kind the receives.
#[derive(Clone, Copy)]
pub struct Slot(u16);

impl Slot {
    pub fn is_ud(self) -> bool {
        usize::from(self.0) < UD_SLOTS
    }
}

/// What a completion is for.
pub enum Request {
    Receive(Slot),
    Send { queue: usize, number: u32 },
}

impl Request {
    pub fn of(id: u64) -> Self {
        match id & SEND_BIT {
            0 => Self::Receive(Slot(id as u16)),
            _ => Self::Send {
                queue: ((id & !SEND_BIT) >> 32) as usize,
                number: id as u32,
            },
        }
    }
}

/// A write or a read that the device has been given.
pub struct Transfer {
    pub token: usize,
    pub registration: Registration,
}

/// What a work request keeps in use until it completes.
enum Held {
    Slot(Slot),
    Transfer(Transfer),
}

/// Hardware frees a send queue's entries only when a later completion is polled, so they are counted here.
struct SendQueue {
    depth: u32,
    inline_bytes: usize,
    posted: u32,
    completed: u32,
    last_signalled: u32,
    held: VecDeque<(u32, Held)>,
}

pub struct Endpoint<D> {
    /// First, so that it lets go of the pool before that is freed.
    pub device: D,
    pub ud: QueuePair,
    pool: RawSpanMut,
    pool_key: u32,
    /// Free send slots, for RC and for UD.
    free_slots: [Vec<Slot>; 2],
    /// By the handle of their queue pair.
    queues: Vec<SendQueue>,
    _memory: Vec<u8>,
}

/// What to leave of the lock limit for an endpoint that may have this many connections.
pub const fn locked_bytes(connections: usize) -> usize {
    POOL_BYTES + QUEUE_BYTES + connections * CONNECTION_BYTES
}

impl<D: Device> Endpoint<D> {
    /// Sets up UD, with room for the completions of up to `connections` RC queue pairs.
    pub fn open(mut device: D, pkey_index: u16, qkey: u32, connections: usize) -> io::Result<Self> {
        let mut memory = vec![0u8; POOL_BYTES + PAGE_BYTES];
        // Whole pages, since old kernels hide registered ones from a forked child.
        let start = memory.as_ptr().align_offset(PAGE_BYTES);
        // SAFETY: the vector stays beside the span, is not touched again, and outlives the device's use of it.
        let pool = unsafe { RawSpanMut::of(&mut memory[start..start + POOL_BYTES]) };
        // This comes first, since a low limit would make everything else fail less clearly.
        let limit = device.attributes().lock_limit;
        let region = device
            .register(pool.span(), Access::LocalWrite)
            .map_err(|error| {
                lock_failure(locked_bytes(connections).max(LOCKED_BYTES), limit, error)
            })?;
        let slots = |first: usize| {
            (first..first + SEND_SLOTS)
                .map(|index| Slot(index as u16))
                .collect()
        };
        let mut endpoint = Self {
            device,
            ud: QueuePair {
                handle: 0,
                number: 0,
                inline_bytes: 0,
            },
            pool,
            pool_key: region.local_key,
            free_slots: [slots(UD_SLOTS + RC_RECEIVES), slots(UD_RECEIVES)],
            queues: Vec::new(),
            _memory: memory,
        };
        // An overrun is fatal, and a failing queue completes even its unsignalled requests.
        endpoint.device.create_queues(
            UD_SLOTS + RC_RECEIVES + connections * RC_SEND_DEPTH,
            RC_RECEIVES,
        )?;
        endpoint.ud = endpoint.create_queue_pair(UD_RECEIVES, SEND_SLOTS)?;
        endpoint
            .device
            .start(endpoint.ud.handle, pkey_index, Service::Ud { qkey })?;
        (0..UD_RECEIVES)
            .chain(UD_SLOTS..UD_SLOTS + RC_RECEIVES)
            .try_for_each(|index| endpoint.repost(Slot(index as u16)))?;
        Ok(endpoint)
    }

    /// See [`QpCapabilities`].
    pub fn create_queue_pair(&mut self, receives: usize, sends: usize) -> io::Result<QueuePair> {
        // No attribute gives the inline limit, and adapters refuse too much with different errors.
        let mut inline_bytes = INLINE_BYTES;
        let queue_pair = loop {
            match self.device.create_queue_pair(QpCapabilities {
                receives,
                sends,
                inline_bytes,
            }) {
                Err(_) if inline_bytes > 0 => inline_bytes = inline_bytes.saturating_sub(32),
                created => break created?,
            }
        };
        let inline_bytes = queue_pair.inline_bytes.min(INLINE_BYTES);
        let queue = SendQueue {
            depth: sends as u32,
            inline_bytes,
            posted: 0,
            completed: 0,
            last_signalled: 0,
            held: VecDeque::new(),
        };
        match self.queues.get_mut(queue_pair.handle) {
            Some(unused) => *unused = queue,
            None => self.queues.push(queue),
        }
        Ok(queue_pair)
    }

    pub fn slot(&self, slot: Slot) -> RawSpanMut {
        let (start, bytes) = match usize::from(slot.0) {
            index if slot.is_ud() => (index * UD_SLOT_BYTES, UD_SLOT_BYTES),
            index => (
                UD_SLOTS * UD_SLOT_BYTES + (index - UD_SLOTS) * RC_SLOT_BYTES,
                RC_SLOT_BYTES,
            ),
        };
        self.pool.part(start..start + bytes)
    }

    /// Gives a receive slot back to the device.
    pub fn repost(&mut self, slot: Slot) -> io::Result<()> {
        let queue_pair = slot.is_ud().then_some(self.ud.handle);
        self.device.post_receive(
            queue_pair,
            slot.0.into(),
            self.slot(slot).span(),
            self.pool_key,
        )
    }

    pub fn has_room(&self, queue: usize) -> bool {
        let queue = &self.queues[queue];
        queue.posted.wrapping_sub(queue.completed) < queue.depth
    }

    /// The longest message to try on an RC queue. When stalled peers hold every slot, the others go on inline.
    pub fn room_bytes(&self, queue: usize) -> usize {
        let SendQueue {
            inline_bytes,
            ref held,
            ..
        } = self.queues[queue];
        let is_starved = self.free_slots[0].is_empty()
            && held.is_empty()
            && inline_bytes >= size_of::<Header>() + WHOLE_BYTES;
        if is_starved {
            inline_bytes / GRAIN_BYTES * GRAIN_BYTES
        } else {
            size_of::<Header>() + RC_FRAME_BYTES
        }
    }

    /// Sends `head` and `tail` as one message, unless the queue or the pool is full.
    pub fn try_send(
        &mut self,
        queue: usize,
        action: Action,
        head: &[u8],
        tail: Payload,
    ) -> io::Result<bool> {
        let bytes = head.len() + tail.len();
        if !self.has_room(queue) {
            return Ok(false);
        }
        if bytes <= self.queues[queue].inline_bytes {
            let mut message = [0; INLINE_BYTES];
            message[..head.len()].copy_from_slice(head);
            tail.write_to_slice(&mut message[head.len()..]);
            self.post(queue, action, Data::Inline(message[..bytes].into()), None)?;
            return Ok(true);
        }
        let Some(slot) = self.free_slots[usize::from(queue == self.ud.handle)].pop() else {
            return Ok(false);
        };
        let message = self.slot(slot).part(0..bytes);
        message.copy_from(head.into());
        tail.write_to(message.part(head.len()..bytes));
        let data = Data::Registered {
            memory: message.span(),
            local_key: self.pool_key,
        };
        self.post(queue, action, data, Some(Held::Slot(slot)))?;
        Ok(true)
    }

    /// Starts an RDMA write or read on a queue that has room.
    pub fn transfer(
        &mut self,
        queue: usize,
        action: Action,
        data: RawSpan,
        local_key: u32,
        transfer: Transfer,
    ) -> io::Result<()> {
        self.post(
            queue,
            action,
            Data::Registered {
                memory: data,
                local_key,
            },
            Some(Held::Transfer(transfer)),
        )
    }

    fn post(
        &mut self,
        handle: usize,
        action: Action,
        data: Data,
        held: Option<Held>,
    ) -> io::Result<()> {
        let queue = &mut self.queues[handle];
        queue.posted = queue.posted.wrapping_add(1);
        let is_signalled =
            held.is_some() || queue.posted.wrapping_sub(queue.last_signalled) >= queue.depth / 4;
        if is_signalled {
            queue.last_signalled = queue.posted;
        }

        queue.held.extend(held.map(|held| (queue.posted, held)));
        let id = SEND_BIT | (handle as u64) << 32 | u64::from(queue.posted);
        self.device.post_send(
            handle,
            &WorkRequest {
                id,
                action,
                data,
                is_signalled,
            },
        )
    }

    /// Notes a send's completion, and returns the transfer that it ends.
    pub fn complete(&mut self, queue: usize, number: u32) -> Option<Transfer> {
        let queue = self.queues.get_mut(queue)?;
        queue.completed = number;
        // Whatever holds memory is signalled, and a queue completes in order.
        queue.held.front().filter(|(holder, _)| *holder == number)?;
        match queue.held.pop_front()?.1 {
            Held::Transfer(transfer) => return Some(transfer),
            Held::Slot(slot) => self.free_slots[usize::from(slot.is_ud())].push(slot),
        }
        None
    }
}
