//! RDMA reads of a peer's exposed memory, and where they land.
//!
//! A read lands straight in a target that is pinned or cached, or that is worth registering a chunk at a time.
//! Otherwise it lands in bounce buffers, and each is copied or handed over while the next ones travel.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::device::{Access, Action, Data, Device, Doorbell};
use super::endpoint::Transfer;
use super::memory::{Checked, Reference, Registry};
use super::port::OpenPort;
use crate::Sink;
use crate::fault::Fault;
use crate::frame::{Event, GRAIN_BYTES};
use crate::remote::{Key, Target};
use crate::span::RawSpan;
use crate::tuning::{BOUNCE_BUFFERS, BOUNCE_BYTES, CHUNKS_UNDER_WAY, MAX_READ_BYTES, RC_READS};

/// One call of [`Transport::read`](crate::Transport::read).
struct Read {
    rank: usize,
    token: usize,
    key: Key,
    target: Target,
    landing: Landing,
    /// How many of its first bytes have work requests, and how many of all have not arrived.
    posted: usize,
    missing: usize,
}

enum Landing {
    /// In the target, which is pinned or cached.
    Lasting(Reference),
    /// In the target, which is registered in chunks of this length.
    Chunks(usize),
    Bounce,
}

/// The part of a read that one work request does.
struct Request {
    read: usize,
    offset: usize,
    bytes: usize,
    place: Place,
}

/// What a work request holds of its read's [`Landing`].
enum Place {
    Lasting,
    Chunk(Reference),
    BounceBuffer(usize),
}

/// The reads from one peer.
#[derive(Default)]
struct Queue {
    /// The handle of its queue pair.
    handle: usize,
    /// Those that need more work requests.
    unposted: VecDeque<usize>,
    requests: u8,
    /// The requests that hold a [`Place::Chunk`].
    chunks: usize,
    /// The address of the last buffer that was not cached, so that its later parts do not count as further uses.
    uncached: usize,
}

pub struct Reads {
    reads: Slab<Read>,
    requests: Slab<Request>,
    queues: FxHashMap<usize, Queue>,
    /// The peers whose queues have unposted reads.
    waiting: Vec<usize>,
    /// The reads whose landing is not chosen yet.
    new: Vec<usize>,
    free_bounce_buffers: Vec<usize>,
    /// All that has been read, and what of it has landed straight in its target.
    bytes: u64,
    zero_copy_bytes: u64,
}

impl Reads {
    pub fn new() -> Self {
        Self {
            reads: Slab::new(),
            requests: Slab::new(),
            queues: FxHashMap::default(),
            waiting: Vec::new(),
            new: Vec::new(),
            free_bounce_buffers: (0..BOUNCE_BUFFERS).collect(),
            bytes: 0,
            zero_copy_bytes: 0,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn zero_copy_bytes(&self) -> u64 {
        self.zero_copy_bytes
    }

    /// Queues a read of one byte or more from `rank`, on the queue pair of `handle`, for [`Self::submit`].
    pub fn add(&mut self, rank: usize, handle: usize, key: Key, target: Target, token: usize) {
        let id = self.reads.insert(Read {
            rank,
            token,
            key,
            target,
            landing: Landing::Bounce,
            posted: 0,
            missing: target.bytes(),
        });
        self.new.push(id);
        let queue = self.queues.entry(rank).or_default();
        queue.handle = handle;
        if queue.unposted.is_empty() {
            self.waiting.push(rank);
        }
        queue.unposted.push_back(id);
    }

    /// Posts work requests while there is room, behind one doorbell.
    #[inline]
    pub fn submit(
        &mut self,
        port: &mut OpenPort<impl Device>,
        registry: &mut Registry,
    ) -> Result<(), Fault> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        self.choose_landings(&mut port.endpoint.device, registry);
        for position in (0..self.waiting.len()).rev() {
            if self.post_from(port, registry, self.waiting[position])? {
                self.waiting.remove(position);
            }
        }
        Ok(port.endpoint.device.ring()?)
    }

    /// Doing that for all new reads together saves a system call for each.
    fn choose_landings(&mut self, device: &mut impl Device, registry: &mut Registry) {
        let buffer = |read: &Read| match read.target {
            Target::Memory { part, buffer } => Some((part.as_ptr(), buffer.span())),
            Target::Pieces(_) => None,
        };
        let buffers = self.new.iter().filter_map(|&id| buffer(&self.reads[id]));
        let checked = match self.new.len() {
            0 | 1 => Checked::default(),
            _ => registry.check(buffers.map(|(_, buffer)| buffer)),
        };
        for id in self.new.drain(..) {
            let read = &mut self.reads[id];
            let Some((start, buffer)) = buffer(read) else {
                continue;
            };
            let queue = self.queues.entry(read.rank).or_default();
            let address = buffer.as_ptr().addr();
            let is_known_uncached = start.addr() != address && queue.uncached == address;
            if !is_known_uncached
                && let Some(reference) = registry.lasting_among(device, buffer, &checked)
            {
                queue.uncached = 0;
                read.landing = Landing::Lasting(reference);
                continue;
            }
            queue.uncached = address;
            let costs = registry.quote(buffer.len());
            if costs.favour_reads() {
                read.landing = Landing::Chunks(costs.part_bytes);
            }
        }
    }

    /// Says whether all the reads from `rank` have their work requests.
    fn post_from(
        &mut self,
        port: &mut OpenPort<impl Device>,
        registry: &mut Registry,
        rank: usize,
    ) -> Result<bool, Fault> {
        let longest = port.local.probe.max_message_bytes.min(MAX_READ_BYTES);
        let longest = longest / GRAIN_BYTES * GRAIN_BYTES;
        let endpoint = &mut port.endpoint;
        let queue = self.queues.entry(rank).or_default();
        // The rest of the send queue is left to frames, which would otherwise wait behind the reads.
        while queue.requests < RC_READS
            && endpoint.has_room(queue.handle)
            && let Some(&id) = queue.unposted.front()
        {
            let read = &mut self.reads[id];
            let range = read.posted..read.target.bytes().min(read.posted + longest);
            let target = match read.target {
                Target::Memory { part, .. } => part.span().part(range.clone()),
                Target::Pieces(_) => RawSpan::EMPTY,
            };
            let (memory, local_key, place) = match &read.landing {
                Landing::Lasting(reference) => (target, reference.keys.local_key, Place::Lasting),
                Landing::Chunks(_) if queue.chunks >= CHUNKS_UNDER_WAY => break,
                &Landing::Chunks(bytes) => {
                    let chunk = target.first(bytes);
                    let Some(reference) =
                        registry.once(&mut endpoint.device, chunk, Access::Target)
                    else {
                        read.landing = Landing::Bounce;
                        continue;
                    };
                    queue.chunks += 1;
                    (chunk, reference.keys.local_key, Place::Chunk(reference))
                }
                Landing::Bounce => {
                    let Some(index) = self.free_bounce_buffers.pop() else {
                        break;
                    };
                    let buffer = endpoint.pool.bounce_buffer(index).span();
                    let memory = buffer.first(BOUNCE_BYTES.min(range.len()));
                    (memory, endpoint.pool_key, Place::BounceBuffer(index))
                }
            };
            let action = Action::Read {
                address: read.key.from_offset(read.posted).address,
                remote_key: read.key.remote_key,
            };
            // The wire should not wait while the next chunk is registered.
            let doorbell = match place {
                Place::Chunk(_) => Doorbell::Now,
                _ => Doorbell::Later,
            };
            let request = self.requests.insert(Request {
                read: id,
                offset: read.posted,
                bytes: memory.len(),
                place,
            });
            read.posted += memory.len();
            if read.posted == read.target.bytes() {
                queue.unposted.pop_front();
            }
            queue.requests += 1;
            let data = Data::Registered { memory, local_key };
            endpoint.transfer(
                queue.handle,
                action,
                data,
                Transfer::Read(request),
                doorbell,
            )?;
        }
        Ok(queue.unposted.is_empty())
    }

    /// Takes the completion of a work request. If that ends its read, it returns the peer.
    pub fn on_completion(
        &mut self,
        port: &mut OpenPort<impl Device>,
        registry: &mut Registry,
        request: usize,
        sink: &mut Sink,
    ) -> Result<Option<usize>, Fault> {
        let Request {
            read: id,
            offset,
            bytes,
            place,
        } = self.requests.remove(request);
        let Read { rank, target, .. } = self.reads[id];
        let queue = self.queues.entry(rank).or_default();
        queue.requests -= 1;
        self.bytes += bytes as u64;
        match place {
            Place::Lasting => self.zero_copy_bytes += bytes as u64,
            Place::Chunk(reference) => {
                self.zero_copy_bytes += bytes as u64;
                queue.chunks -= 1;
                registry.release(&mut port.endpoint.device, reference);
            }
            Place::BounceBuffer(index) => {
                let bytes = port.endpoint.pool.bounce_buffer(index).span().first(bytes);
                if let Target::Memory { part, buffer } = target {
                    let start = port.now();
                    part.part(offset..part.len()).copy_from(bytes);
                    let time = port.now() - start;
                    registry.costs.note_copy(buffer.len(), bytes.len(), time);
                } else {
                    let token = self.reads[id].token;
                    let _ = sink(Event::Piece {
                        token,
                        offset,
                        bytes,
                    });
                }
                // The next request travels while the rank works on the next buffer.
                self.free_bounce_buffers.push(index);
                self.submit(port, registry)?;
            }
        }
        self.reads[id].missing -= bytes;
        if self.reads[id].missing > 0 {
            let _ = sink(Event::Progress);
            return Ok(None);
        }
        let Read { token, landing, .. } = self.reads.remove(id);
        if let Landing::Lasting(reference) = landing {
            registry.release(&mut port.endpoint.device, reference);
        }
        let _ = sink(Event::Read(token));
        Ok(Some(rank))
    }
}
