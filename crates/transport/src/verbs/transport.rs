//! The transport contract on verbs: sends, RDMA, and the polling of completions.

use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::message::Summary;
use rmpi_control::settings::VerbsMode;

use super::connection::Lane;
use super::datagram::kind;
use super::device::{self, Action, Device};
use super::endpoint::{Request, Slot, Transfer};
use super::registry::{Chunk, Purpose};
use super::state::{Arrival, Connection, Ready, Verbs};
use crate::fault::Fault;
use crate::frame::{Event, Header, Payload};
use crate::progress::Network;
use crate::rma::{Attempt, Completion, Memory, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{PROMOTION_BYTES, RC_FRAME_BYTES, RC_RECEIVES, UD_RECEIVES, VERBS_EAGER_BYTES};
use crate::{Capabilities, MIN_EAGER_BYTES, Sink, Transport};

const _: () = assert!(VERBS_EAGER_BYTES >= MIN_EAGER_BYTES);

impl<D: Device> Verbs<D> {
    /// Deals with a few completions, and says whether there were any.
    fn poll_device(&mut self) -> Result<bool, Fault> {
        self.endpoint.device.poll(&mut self.completions)?;
        let count = self.completions.len();
        for index in 0..count {
            self.on_completion(self.completions[index])?;
        }
        self.completions.clear();
        self.run_timers()?;
        Ok(count > 0)
    }

    #[inline]
    fn on_completion(
        &mut self,
        device::Completion {
            id,
            queue_number,
            outcome,
        }: device::Completion,
    ) -> Result<(), Fault> {
        match (Request::of(id), outcome) {
            (_, Err(reason)) => {
                // An asynchronous event, such as a port going down, is the better explanation.
                self.check_events()?;
                return Err(match self.rc_peers.get(&queue_number) {
                    Some(&rank) => self.job.unreachable(rank, reason),
                    None => self
                        .job
                        .port_fault(format!("the UD queue pair failed: {reason}")),
                });
            }
            (Request::Receive(slot), Ok(bytes)) if slot.is_ud() => self.on_datagram(slot, bytes)?,
            (Request::Receive(slot), Ok(end)) => match self.rc_peers.get(&queue_number) {
                Some(&rank) => self.ready.push_back(Ready::Frame(Arrival {
                    rank,
                    slot,
                    start: 0,
                    end,
                })),
                None => self.release(slot)?,
            },
            (Request::Send { queue, number }, Ok(_)) => {
                if let Some(Transfer {
                    token,
                    registration,
                }) = self.endpoint.complete(queue, number)
                {
                    let is_get = registration.purpose == Purpose::Get;
                    self.registry
                        .release(&mut self.endpoint.device, registration);
                    self.ready.push_back(Ready::Done(if is_get {
                        Event::GetDone(token)
                    } else {
                        Event::PutDone(token)
                    }));
                }
            }
        }
        Ok(())
    }

    /// Takes a datagram, and then all those of its sender that are now in order.
    fn on_datagram(&mut self, slot: Slot, bytes: usize) -> Result<(), Fault> {
        let Some(rank) = self.accept_datagram(slot, bytes)? else {
            return Ok(());
        };
        while let Some((kind, arrival)) = self.peers[rank].receiver.pop() {
            if kind == kind::FRAME {
                self.ready.push_back(Ready::Frame(arrival));
            } else {
                self.on_handshake(
                    rank,
                    kind,
                    self.endpoint.slot(arrival.slot).span().read(arrival.start),
                )?;
                self.release(arrival.slot)?;
            }
        }
        self.set_timer(rank);
        Ok(())
    }

    /// Starts an RDMA write or read on a queue that has room, and returns its length.
    fn start_rdma(
        &mut self,
        queue: usize,
        action: Action,
        memory: RawSpan,
        token: usize,
    ) -> Result<Attempt<usize>, Fault> {
        let purpose = if matches!(action, Action::Read { .. }) {
            Purpose::Get
        } else {
            Purpose::Put
        };
        self.registry
            .acquire(&mut self.endpoint.device, memory, purpose)
            .try_map(
                |Chunk {
                     data,
                     keys,
                     registration,
                 }| {
                    self.endpoint.transfer(
                        queue,
                        action,
                        data,
                        keys.local_key,
                        Transfer {
                            token,
                            registration,
                        },
                    )?;
                    self.rc_volume.bytes += data.len() as u64;
                    Ok(data.len())
                },
            )
    }

    fn check_events(&mut self) -> Result<(), Fault> {
        self.endpoint
            .device
            .check_events()
            .map_err(|error| self.job.port_fault(error))
    }
}

impl<D: Device> Transport for Verbs<D> {
    fn capabilities(&self, rank: usize, message: Payload) -> Capabilities {
        // Memory that is registered already is cheaper to move in place than to copy.
        let is_pinned = message
            .contiguous()
            .is_some_and(|bytes| self.registry.pinned_keys(bytes).is_some());
        Capabilities {
            eager_bytes: if is_pinned {
                MIN_EAGER_BYTES
            } else {
                VERBS_EAGER_BYTES
            },
            fragment_bytes: RC_FRAME_BYTES,
            get: self.reading_queue(rank).map(|_| Completion::Deferred),
            has_put: self.may_connect(rank),
            shares_multicast: false,
        }
    }

    fn send(
        &mut self,
        rank: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let queue = match self.lane(rank, payload.len())? {
            Lane::Rc(queue) => queue,
            Lane::Ud => return self.send_frame_ud(rank, header, payload),
            Lane::Closed => return Ok(None),
        };
        let payload = payload.first(self.endpoint.room_bytes(queue) - size_of::<Header>());
        if !self
            .endpoint
            .try_send(queue, Action::Send, bytemuck::bytes_of(header), payload)?
        {
            return Ok(None);
        }
        header.count(payload.len(), &mut self.rc_volume);
        Ok(Some(payload.len()))
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        // The rank may sleep after a poll that brings it nothing, so then no completion may be left.
        while self.poll_device()? && self.ready.is_empty() {}
        while let Some(ready) = self.ready.pop_front() {
            match ready {
                Ready::Done(event) => _ = sink(event),
                Ready::Frame(Arrival {
                    rank,
                    slot,
                    start,
                    end,
                }) => {
                    let payload_start = start + size_of::<Header>();
                    if end < payload_start {
                        return Err(format!("rank {rank} sent a frame without a header").into());
                    }
                    let bytes = self.endpoint.slot(slot).span();
                    let _ = sink(Event::Frame {
                        peer: rank,
                        header: &bytes.read(start),
                        payload: bytes.part(payload_start..end),
                    });
                    self.release(slot)?;
                }
            }
        }
        Ok(())
    }

    fn register(&mut self, _rank: usize, memory: Memory) -> Attempt<Region> {
        let (memory, purpose) = match memory {
            Memory::Source(data) => (data, Purpose::Source),
            Memory::Target(buffer) => (buffer.span(), Purpose::Target),
        };
        self.registry
            .acquire(&mut self.endpoint.device, memory, purpose)
            .map(|chunk| Region {
                address: chunk.data.as_ptr().expose_provenance() as u64,
                bytes: chunk.data.len() as u64,
                key: chunk.keys.remote_key,
                id: self.regions.insert(chunk.registration) as u32,
            })
    }

    fn deregister(&mut self, _rank: usize, region_id: u32) {
        if let Some(registration) = self.regions.try_remove(region_id as usize) {
            self.registry
                .release(&mut self.endpoint.device, registration);
        }
    }

    fn get(
        &mut self,
        rank: usize,
        source: Region,
        target: RawSpanMut,
        token: usize,
    ) -> Result<Attempt<Completion>, Fault> {
        let queue = match self.reading_queue(rank) {
            Some(queue) if self.endpoint.has_room(queue) => queue,
            Some(_) => return Ok(Attempt::Full),
            None => return Ok(Attempt::Unavailable),
        };
        let read = Action::Read {
            address: source.address,
            remote_key: source.key,
        };
        Ok(self
            .start_rdma(queue, read, target.span(), token)?
            .map(|_| Completion::Deferred))
    }

    fn put(
        &mut self,
        rank: usize,
        data: RawSpan,
        target: Region,
        token: usize,
    ) -> Result<Attempt<usize>, Fault> {
        // One put is traffic enough to earn a connection.
        let queue = match self.lane(rank, PROMOTION_BYTES)? {
            Lane::Rc(queue) if self.endpoint.has_room(queue) => queue,
            _ if self.may_connect(rank) => return Ok(Attempt::Full),
            _ => return Ok(Attempt::Unavailable),
        };
        self.start_rdma(
            queue,
            Action::Write {
                address: target.address,
                remote_key: target.key,
            },
            data,
            token,
        )
    }

    fn pin(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        if self.job.mode == VerbsMode::Ud || memory.is_empty() {
            return Ok(());
        }
        self.registry
            .pin(&mut self.endpoint.device, memory.span())
            .map_err(|error| self.job.port_fault(error))
    }

    fn unpin(&mut self, memory: RawSpanMut) {
        self.registry
            .unpin(&mut self.endpoint.device, memory.span());
    }

    fn arm(&mut self, _backlogged: &[usize]) -> Result<(), Fault> {
        self.check_events()?;
        Ok(self.endpoint.device.arm()?)
    }

    fn timeout(&self) -> Option<Duration> {
        self.deadline
            .map(|deadline| deadline.saturating_sub((self.clock)()))
    }

    fn summarize(&self, summary: &mut Summary) {
        summary
            .sent
            .extend([("ud".into(), self.ud_volume), ("rc".into(), self.rc_volume)]);
        for peer in self.peers.values() {
            summary.connections += u64::from(matches!(peer.connection, Connection::Connected(_)));
            summary.resends += peer.sender.resends;
        }
    }
}

impl<D: Device> Network for Verbs<D> {
    fn advance(&mut self) -> Result<(), Fault> {
        for _ in 0..UD_RECEIVES + RC_RECEIVES {
            if !self.poll_device()? {
                break;
            }
        }
        self.check_events()
    }

    fn needs_progress(&self) -> bool {
        self.deadline.is_some()
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.endpoint.device.descriptors()
    }
}
