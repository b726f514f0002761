//! A device with its pool, and the bookkeeping of queues that hardware leaves to software.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use rmpi_control::system;
use rmpi_verbs::{Probe, lock_failure};

use super::device::{
    Access, Action, Data, Device, Doorbell, QpCapabilities, QueuePair, Receive, Service,
    WorkRequest,
};
use super::memory::costs::{Costs, Timing};
use super::pool::{Pool, Sizes, Slot};
use crate::frame::{GRAIN_BYTES, Payload, WHOLE_BYTES};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{
    COST_SAMPLE_BYTES, INLINE_BYTES, RC_FRAME_BYTES, RC_SEND_DEPTH, SAMPLES, SEND_SLOTS,
    UD_RECEIVES,
};

/// A failed completion tells only its id, so the id says what it was: a receive's slot, or this bit and a send's
/// queue and number.
const SEND_BIT: u64 = 1 << 63;

/// What a completion is for.
pub enum Request {
    Receive(Slot),
    Send { queue: usize, number: u32 },
}

impl Request {
    pub fn of(id: u64) -> Self {
        match id & SEND_BIT {
            0 => Self::Receive(Slot(id as u32)),
            _ => Self::Send {
                queue: ((id & !SEND_BIT) >> 32) as usize,
                number: id as u32,
            },
        }
    }
}

/// A work request on the program's memory, by the number that its poster knows it by.
#[derive(Clone, Copy)]
pub enum Transfer {
    Read(usize),
    Write(usize),
}

/// What a work request keeps in use until it completes.
enum Held {
    Slot(Slot),
    Transfer(Transfer),
    /// Nothing, but its completion is wanted.
    Signal,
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
    pub sizes: Sizes,
    pub pool: Pool,
    pub pool_key: u32,
    /// Free send slots, for RC and for UD.
    free_slots: [Vec<Slot>; 2],
    /// By the handle of their queue pair.
    queues: Vec<SendQueue>,
    /// RC receives are posted only as connections need them, so that few slots cycle through the caches.
    rc_receives: usize,
    batch: Vec<Receive>,
}

impl<D: Device> Endpoint<D> {
    /// Sets up UD, with room for the connections of `sizes`.
    pub fn open(mut device: D, probe: &Probe, qkey: u32, sizes: Sizes) -> io::Result<Self> {
        // SAFETY: the endpoint drops its device first, and nothing is posted before the endpoint exists.
        let pool = unsafe { Pool::new(sizes) };
        // This comes first, since a low limit would make everything else fail less clearly.
        let region = device
            .register(addresses(pool.pages()), Access::Pool)
            .map_err(|error| lock_failure(sizes.locked_bytes(), probe.lock_limit, error))?;
        let mut endpoint = Self {
            device,
            ud: QueuePair::default(),
            sizes,
            pool,
            pool_key: region.local_key,
            free_slots: [Slot::RC_SENDS, Slot::UD_SENDS].map(Slot::all),
            queues: Vec::new(),
            rc_receives: 0,
            batch: Vec::new(),
        };
        // An overrun is fatal, and a failing queue completes even its unsignalled requests.
        let completions =
            UD_RECEIVES + SEND_SLOTS + sizes.receives() + sizes.connections * RC_SEND_DEPTH;
        endpoint
            .device
            .create_queues(completions, sizes.receives())?;
        endpoint.ud = endpoint.create_queue_pair(UD_RECEIVES, SEND_SLOTS)?;
        endpoint
            .device
            .start(endpoint.ud.handle, probe.pkey_index, Service::Ud { qkey })?;
        endpoint.post_receives(Slot::all(Slot::UD_RECEIVES).into_iter())?;
        Ok(endpoint)
    }

    /// Times registering and copying, on the pool. No peer has this rank's address yet, so nothing else touches that.
    pub fn measure(&mut self, mbit_per_s: u64, clock: &dyn Fn() -> Duration) -> Costs {
        let sample = self.pool.pages().part(0..COST_SAMPLE_BYTES);
        let mut time = |memory: RawSpanMut| {
            let timings = (0..SAMPLES).filter_map(|_| {
                let start = clock();
                let region = self
                    .device
                    .register(addresses(memory), Access::Target)
                    .ok()?;
                let middle = clock();
                self.device.deregister(region);
                Some(Timing {
                    register: middle - start,
                    deregister: clock() - middle,
                })
            });
            // What cannot be registered even here is better copied.
            let never = Timing {
                register: Duration::from_secs(1),
                deregister: Duration::ZERO,
            };
            timings
                .min_by_key(|it| it.register + it.deregister)
                .unwrap_or(never)
        };
        let page = time(sample.part(0..system::page_bytes()));
        let whole = time(sample);
        let half = COST_SAMPLE_BYTES / 2;
        let copies = (0..SAMPLES).map(|_| {
            let start = clock();
            sample.copy_from(sample.span().part(half..2 * half));
            2 * (clock() - start)
        });
        let copy = copies.min().unwrap_or_default();
        Costs::new(mbit_per_s, page, whole, copy, COST_SAMPLE_BYTES)
    }

    /// See [`QpCapabilities`].
    fn create_queue_pair(&mut self, receives: usize, sends: usize) -> io::Result<QueuePair> {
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
        let queue = SendQueue {
            depth: sends as u32,
            inline_bytes: queue_pair.inline_bytes.min(INLINE_BYTES),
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

    /// Makes the queue pair of one more RC connection beside `others`, and posts its receives for it.
    pub fn create_connection(&mut self, others: usize) -> io::Result<QueuePair> {
        let needed = (others + 1) * self.sizes.credits;
        if needed > self.rc_receives {
            let first = Slot::RC_SENDS.end;
            self.post_receives(Slot::all(first + self.rc_receives..first + needed).into_iter())?;
            self.rc_receives = needed;
        }
        self.create_queue_pair(0, RC_SEND_DEPTH)
    }

    /// Gives receive slots, all for UD or all for RC, to the device in one call.
    pub fn post_receives(&mut self, slots: impl Iterator<Item = Slot>) -> io::Result<()> {
        self.batch.clear();
        self.batch.extend(slots.map(|slot| Receive {
            id: slot.0.into(),
            slot: self.pool.slot(slot),
        }));
        let Some(first) = self.batch.first() else {
            return Ok(());
        };
        let queue_pair = Slot(first.id as u32).is_ud().then_some(self.ud.handle);
        self.device
            .post_receives(queue_pair, &self.batch, self.pool_key)
    }

    #[inline]
    pub fn has_room(&self, queue: usize) -> bool {
        let queue = &self.queues[queue];
        queue.posted.wrapping_sub(queue.completed) < queue.depth
    }

    /// Whether everything that was posted to a queue is known to have completed.
    pub fn is_drained(&self, queue: usize) -> bool {
        self.queues[queue].posted == self.queues[queue].completed
    }

    /// The longest payload to try after `head_bytes` on an RC queue. When stalled peers hold every slot, the others go
    /// on inline.
    #[inline]
    pub fn room_bytes(&self, queue: usize, head_bytes: usize) -> usize {
        let queue = &self.queues[queue];
        let is_starved = self.free_slots[0].is_empty()
            && queue.held.is_empty()
            && queue.inline_bytes >= head_bytes + WHOLE_BYTES;
        if is_starved {
            (queue.inline_bytes - head_bytes) / GRAIN_BYTES * GRAIN_BYTES
        } else {
            RC_FRAME_BYTES
        }
    }

    /// Sends `head` and `tail` as one message, unless the queue or the pool is full.
    #[inline]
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
            let data = Data::Inline(message[..bytes].into());
            self.post(queue, action, data, None, Doorbell::Now)?;
            return Ok(true);
        }
        let Some(slot) = self.free_slots[usize::from(queue == self.ud.handle)].pop() else {
            return Ok(false);
        };
        let message = self.pool.slot(slot).part(0..bytes);
        message.copy_from(head.into());
        tail.write_to(message.part(head.len()..bytes));
        let data = Data::Registered {
            memory: message.span(),
            local_key: self.pool_key,
        };
        self.post(queue, action, data, Some(Held::Slot(slot)), Doorbell::Now)?;
        Ok(true)
    }

    /// Sends an empty message on a queue that has room. Once that completes, the queue [`Self::is_drained`].
    pub fn send_last(&mut self, queue: usize, action: Action) -> io::Result<()> {
        let data = Data::Inline(RawSpan::EMPTY);
        self.post(queue, action, data, Some(Held::Signal), Doorbell::Now)
    }

    /// Starts an RDMA read or write on a queue that has room.
    pub fn transfer(
        &mut self,
        queue: usize,
        action: Action,
        memory: Data,
        id: Transfer,
        doorbell: Doorbell,
    ) -> io::Result<()> {
        self.post(queue, action, memory, Some(Held::Transfer(id)), doorbell)
    }

    #[inline]
    fn post(
        &mut self,
        handle: usize,
        action: Action,
        data: Data,
        held: Option<Held>,
        doorbell: Doorbell,
    ) -> io::Result<()> {
        let queue = &mut self.queues[handle];
        queue.posted = queue.posted.wrapping_add(1);
        let is_signalled =
            held.is_some() || queue.posted.wrapping_sub(queue.last_signalled) >= queue.depth / 4;
        if is_signalled {
            queue.last_signalled = queue.posted;
        }
        if let Some(held) = held {
            queue.held.push_back((queue.posted, held));
        }
        let request = WorkRequest {
            id: SEND_BIT | (handle as u64) << 32 | u64::from(queue.posted),
            action,
            data,
            is_signalled,
        };
        self.device.post_send(handle, &request, doorbell)
    }

    /// Notes a send's completion, and returns the transfer that it ends.
    #[inline]
    pub fn complete(&mut self, queue: usize, number: u32) -> Option<Transfer> {
        let queue = self.queues.get_mut(queue)?;
        queue.completed = number;
        // Whatever holds memory is signalled, and a queue completes in order.
        queue.held.front().filter(|(holder, _)| *holder == number)?;
        match queue.held.pop_front()?.1 {
            Held::Transfer(id) => return Some(id),
            Held::Slot(slot) => self.free_slots[usize::from(slot.is_ud())].push(slot),
            Held::Signal => {}
        }
        None
    }
}

fn addresses(memory: RawSpanMut) -> std::ops::Range<usize> {
    let start = memory.as_ptr().expose_provenance();
    start..start + memory.len()
}
