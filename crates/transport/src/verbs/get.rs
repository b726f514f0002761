//! The receiver's end of long messages and of zero-copy frames.
//!
//! A remote region is read straight into a target that is pinned or cached, or that is worth registering a chunk at a
//! time. Otherwise it is read into bounce buffers, and each is copied, combined or unpacked while the next ones travel.

use super::device::{Access, Action, Data, Device, Doorbell};
use super::memory::Checked;
use super::message::{Answer, Done, Pull, broken, require, split};
use super::peer::Arrival;
use super::source::UNREGISTERED;
use super::state::{Holder, Notice, Verbs};
use super::transfer::{Ending, Get, Landing, Place, Read, ReadRequest};
use crate::fault::Fault;
use crate::frame::GRAIN_BYTES;
use crate::rma::Region;
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{BOUNCE_BYTES, BOUNCE_RESERVE, CHUNKS_UNDER_WAY, MAX_RMA_BYTES, RC_READS};

/// The start of a get.
impl<D: Device> Verbs<D> {
    fn add_get(
        &mut self,
        rank: usize,
        bytes: usize,
        target: Option<RawSpanMut>,
        ending: Ending,
    ) -> usize {
        let may_read = self.connection(rank).is_some_and(|it| it.has_reads);
        let landing = match (target, &ending) {
            (Some(_), Ending::Report { .. }) if may_read && bytes > 0 => Landing::Undecided,
            _ => Landing::Bounce,
        };
        self.gets.insert(Get {
            rank,
            bytes,
            target,
            landing,
            assigned: 0,
            missing: bytes,
            ending,
        })
    }

    /// Gets the region of an RTS: by reads if the adapters can, and otherwise by asking its owner.
    pub(super) fn get_region(
        &mut self,
        rank: usize,
        source: Region,
        target: Option<RawSpanMut>,
        ending: Ending,
    ) -> Result<(), Fault> {
        let get = self.add_get(rank, source.bytes as usize, target, ending);
        let may_read = self
            .connection(rank)
            .is_some_and(|it| it.has_reads && it.state.is_established());
        if may_read && source.address != UNREGISTERED {
            return self.add_read(get, source, None);
        }
        self.busy(rank).outbox.pulls.push_back(Pull {
            bytes: source.bytes,
            region: source.id,
            get: get as u32,
        });
        Ok(())
    }

    /// Gets the start of a zero-copy frame's payload, and returns the number of that get.
    pub(super) fn get_payload(
        &mut self,
        rank: usize,
        payload: Region,
        target: Option<RawSpanMut>,
        ending: Ending,
    ) -> Result<usize, Fault> {
        let done = Done {
            region: payload.id,
            was_unexpected: matches!(ending, Ending::Keep(_)).into(),
        };
        let get = self.add_get(rank, payload.bytes as usize, target, ending);
        self.add_read(get, payload, Some(done))?;
        Ok(get)
    }

    /// Makes `region` the next bytes of a get.
    fn add_read(&mut self, id: usize, region: Region, done: Option<Done>) -> Result<(), Fault> {
        let get = &mut self.gets[id];
        let (rank, offset) = (get.rank, get.assigned);
        get.assigned += region.bytes as usize;
        let peer = self.busy(rank);
        let Some(connection) = peer.connection.as_mut().filter(|it| it.has_reads) else {
            return Err(broken(
                rank,
                "a region comes on a connection that can read it",
            ));
        };
        if region.bytes == 0 {
            peer.outbox.dones.extend(done);
            self.on_arrived(id, 0);
        } else {
            connection.new_reads += 1;
            connection.reads.push_back(Read {
                get: id,
                offset,
                rest: region,
                done,
            });
        }
        Ok(())
    }
}

/// The answers to a pull.
impl<D: Device> Verbs<D> {
    /// The get that `bytes` more from `rank` are for.
    fn answered(&self, rank: usize, answer: Answer, bytes: u64) -> Result<usize, Fault> {
        let id = answer.get as usize;
        let is_next = self.gets.get(id).is_some_and(|get| {
            get.rank == rank
                && answer.offset == get.assigned as u64
                && (1..=(get.bytes - get.assigned) as u64).contains(&bytes)
        });
        require(is_next, rank, "an answer has the next bytes of a pull")?;
        Ok(id)
    }

    pub(super) fn on_chunk(&mut self, rank: usize, body: RawSpan) -> Result<(), Fault> {
        let (answer, rest) = split(body, rank)?;
        let (region, _) = split::<Region>(rest, rank)?;
        let done = Done {
            region: region.id,
            was_unexpected: 0,
        };
        self.add_read(
            self.answered(rank, answer, region.bytes)?,
            region,
            Some(done),
        )
    }

    pub(super) fn on_data(&mut self, arrival: Arrival) -> Result<(), Fault> {
        let (answer, bytes) = split(self.body(arrival), arrival.rank)?;
        let id = self.answered(arrival.rank, answer, bytes.len() as u64)?;
        self.gets[id].assigned += bytes.len();
        self.store(id, answer.offset as usize, bytes, Holder::Slot(arrival));
        Ok(())
    }
}

/// Reads.
impl<D: Device> Verbs<D> {
    /// Chooses the landings of the latest reads from `rank`. Doing that together saves a system call for each.
    fn choose_landings(&mut self, rank: usize) {
        let Some(connection) = &self.peers[rank].connection else {
            return;
        };
        let new_gets = connection.reads.iter().rev().take(connection.new_reads);
        let new_gets = new_gets.map(|read| read.get);
        let undecided = |get: &Get| match get.landing {
            Landing::Undecided => get.target.map(RawSpanMut::span),
            _ => None,
        };
        let checked = match connection.new_reads {
            0 => return,
            1 => Checked::default(),
            _ => self
                .registry
                .check(new_gets.clone().filter_map(|id| undecided(&self.gets[id]))),
        };
        for id in new_gets {
            let Some(target) = undecided(&self.gets[id]) else {
                continue;
            };
            let device = &mut self.endpoint.device;
            self.gets[id].landing = match self.registry.lasting_among(device, target, &checked) {
                Some(reference) => Landing::Lasting(reference),
                None => match self.registry.chunk_bytes(self.gets[id].bytes) {
                    Some(bytes) => Landing::Chunks {
                        bytes,
                        under_way: 0,
                    },
                    None => Landing::Bounce,
                },
            };
        }
    }

    /// Posts reads from `rank` while there is room.
    pub(super) fn post_reads(&mut self, rank: usize) -> Result<(), Fault> {
        self.choose_landings(rank);
        let Some(connection) = &mut self.peers[rank].connection else {
            return Ok(());
        };
        connection.new_reads = 0;
        let queue = connection.queue_pair.handle;
        let longest =
            self.local.probe.max_message_bytes.min(MAX_RMA_BYTES) / GRAIN_BYTES * GRAIN_BYTES;
        // The rest of the send queue is left to messages, which would otherwise wait behind the reads.
        while connection.reads_under_way < RC_READS
            && self.endpoint.has_room(queue)
            && let Some(read) = connection.reads.front_mut()
        {
            let get = &mut self.gets[read.get];
            let end = read.offset + (read.rest.bytes as usize).min(longest);
            let target = get
                .target
                .map(|target| target.span().part(read.offset..end));
            let (memory, local_key, place) = match (&mut get.landing, target) {
                (Landing::Lasting(reference), Some(target)) => {
                    (target, reference.keys.local_key, Place::Lasting)
                }
                (
                    Landing::Chunks {
                        under_way: CHUNKS_UNDER_WAY..,
                        ..
                    },
                    _,
                ) => break,
                (Landing::Chunks { bytes, under_way }, Some(target)) => {
                    let chunk = target.first(*bytes);
                    let device = &mut self.endpoint.device;
                    let Some(reference) = self.registry.once(device, chunk, Access::Target) else {
                        get.landing = Landing::Bounce;
                        continue;
                    };
                    *under_way += 1;
                    (chunk, reference.keys.local_key, Place::Chunk(reference))
                }
                // Only the rank frees the buffers of a get without a target, and other gets must not wait while it computes.
                (_, None) if self.endpoint.free_bounce_buffers.len() <= BOUNCE_RESERVE => break,
                _ => {
                    let Some(index) = self.endpoint.free_bounce_buffers.pop() else {
                        break;
                    };
                    let buffer = self.endpoint.pool.bounce_buffer(index).span();
                    let memory = buffer.first(BOUNCE_BYTES.min(end - read.offset));
                    (memory, self.endpoint.pool_key, Place::BounceBuffer(index))
                }
            };
            let action = Action::Read {
                address: read.rest.address,
                remote_key: read.rest.key,
            };
            // The wire should not wait while the next chunk is registered.
            let doorbell = match place {
                Place::Chunk(_) => Doorbell::Now,
                _ => Doorbell::Later,
            };
            let mut request = ReadRequest {
                get: read.get,
                offset: read.offset,
                bytes: memory.len(),
                place,
                done: None,
            };
            read.offset += memory.len();
            read.rest = read.rest.from_offset(memory.len());
            if read.rest.bytes == 0 {
                request.done = read.done;
                connection.reads.pop_front();
            }
            connection.reads_under_way += 1;
            connection.last_used = self.unconnected_datagrams;
            let target = Data::Registered { memory, local_key };
            self.endpoint
                .read(queue, action, target, request, doorbell)?;
        }
        Ok(())
    }

    pub(super) fn on_read(&mut self, request: ReadRequest) {
        let ReadRequest {
            get: id,
            offset,
            bytes,
            place,
            done,
        } = request;
        let peer = self.busy(self.gets[id].rank);
        peer.outbox.dones.extend(done);
        if let Some(connection) = &mut peer.connection {
            connection.reads_under_way -= 1;
        }
        self.rc_volume.bytes += bytes as u64;
        match place {
            Place::BounceBuffer(index) => {
                let buffer = self.endpoint.pool.bounce_buffer(index).span().first(bytes);
                return self.store(id, offset, buffer, Holder::BounceBuffer(index));
            }
            Place::Chunk(reference) => {
                self.registry.release(&mut self.endpoint.device, reference);
                if let Landing::Chunks { under_way, .. } = &mut self.gets[id].landing {
                    *under_way -= 1;
                }
            }
            Place::Lasting => {}
        }
        self.counts.zero_copy_bytes += bytes as u64;
        self.on_arrived(id, bytes);
    }
}

/// The end of a get.
impl<D: Device> Verbs<D> {
    /// Takes bytes of a get that have landed in the pool.
    fn store(&mut self, id: usize, offset: usize, bytes: RawSpan, holder: Holder) {
        let get = &self.gets[id];
        match (get.target, &get.ending, holder) {
            (Some(target), _, Holder::BounceBuffer(_)) => {
                let start = (self.clock)();
                target.part(offset..get.bytes).copy_from(bytes);
                let time = (self.clock)() - start;
                self.registry.costs.note_copy(get.bytes, bytes.len(), time);
                self.release_holder(holder);
            }
            (Some(target), ..) => {
                target.part(offset..get.bytes).copy_from(bytes);
                self.release_holder(holder);
            }
            (None, &Ending::Report { token, .. }, _) => self.notices.push_back(Notice::Data {
                token,
                offset,
                bytes,
                holder,
            }),
            (None, Ending::Keep(_), _) => unreachable!("the kept memory is the target"),
        }
        self.on_arrived(id, bytes.len());
    }

    pub(super) fn release_holder(&mut self, holder: Holder) {
        match holder {
            Holder::Slot(arrival) => self.release(arrival),
            Holder::BounceBuffer(index) => self.endpoint.free_bounce_buffers.push(index),
        }
    }

    fn on_arrived(&mut self, id: usize, bytes: usize) {
        let get = &mut self.gets[id];
        get.missing -= bytes;
        let (0, &Ending::Report { token, fin }) = (get.missing, &get.ending) else {
            self.has_progressed = true;
            return;
        };
        let Get { rank, landing, .. } = self.gets.remove(id);
        if let Landing::Lasting(reference) = landing {
            self.registry.release(&mut self.endpoint.device, reference);
        }
        if let Some(fin) = fin {
            self.busy(rank).outbox.fins.push_back(fin);
        }
        self.notices.push_back(Notice::GetDone(token));
    }
}
