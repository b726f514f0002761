//! The transport contract on verbs: it passes each call, and each completion, to the part that it is for.

use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::message::{RdmaSummary, Summary, Volume};
use rmpi_verbs::Address;
use slab::Slab;

use super::connection::{Connections, Handshake, Lane};
use super::datagram::Datagrams;
use super::device::{Access, Completion, Device};
use super::endpoint::{Request, Transfer};
use super::memory::{Reference, Registry};
use super::message::{Kind, broken, require, split};
use super::path::Local;
use super::pool::Slot;
use super::port::{Clock, Job, OpenPort};
use super::reads::Reads;
use super::writes::{Write, Writes};
use crate::fault::Fault;
use crate::frame::{Event, Header, Payload};
use crate::remote::{Costs, Key, Memory, NoKey, Reach, Registration, Start, Target};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{RC_FRAME_BYTES, SAMPLES, VERBS_EAGER_BYTES};
use crate::{Capabilities, MIN_EAGER_BYTES, Sink, Transport};

const _: () = assert!(VERBS_EAGER_BYTES >= MIN_EAGER_BYTES);

pub struct Verbs<D> {
    /// First, so that the device has stopped when any memory is freed.
    pub port: OpenPort<D>,
    pub datagrams: Datagrams,
    pub connections: Connections,
    pub registry: Registry,
    reads: Reads,
    writes: Writes,
    /// By the id in their keys.
    exposed: Slab<Reference>,
    /// Kept for its capacity.
    completions: Vec<Completion>,
    /// How many more frames to time, and the length of the message that they are likely to belong to.
    timed_frames: (usize, usize),
    /// The ranks whose `Hello` has come.
    pub greeters: Vec<usize>,
    ud_volume: Volume,
    rc_volume: Volume,
}

impl<D: Device> Verbs<D> {
    pub fn new(device: D, local: Local, job: Job, clock: Clock) -> Result<Self, Fault> {
        let mut port = OpenPort::new(device, local, job, clock)?;
        let costs = port.endpoint.measure(port.local.mbit_per_s, &port.clock);
        let locked_bytes = port.endpoint.sizes.locked_bytes();
        let lock_limit = port.local.probe.lock_limit;
        let mut registry = Registry::new(costs, port.job.cache_veto, lock_limit, locked_bytes);
        registry.measure_check(&port.clock);
        Ok(Self {
            datagrams: Datagrams::new(&port.job),
            connections: Connections::new(port.job.size),
            port,
            registry,
            reads: Reads::new(),
            writes: Writes::default(),
            exposed: Slab::new(),
            completions: Vec::new(),
            timed_frames: (0, 0),
            greeters: Vec::new(),
            ud_volume: Volume::default(),
            rc_volume: Volume::default(),
        })
    }

    pub fn address(&self) -> Address {
        self.port.local.probe.address
    }

    #[inline]
    fn connections(&mut self) -> (&mut Connections, Handshake<'_, D>) {
        let via = Handshake {
            port: &mut self.port,
            datagrams: &mut self.datagrams,
        };
        (&mut self.connections, via)
    }

    /// Sends a frame on RC, and notes what copying it has cost.
    #[cold]
    fn send_timed(
        &mut self,
        rank: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let start = self.port.now();
        let connections = &mut self.connections;
        let sent = connections.send_frame(&mut self.port, rank, header, payload)?;
        if let Some(bytes @ RC_FRAME_BYTES) = sent {
            let (frames, message_bytes) = &mut self.timed_frames;
            *frames -= 1;
            let time = self.port.now() - start;
            self.registry.costs.note_copy(*message_bytes, bytes, time);
        }
        Ok(sent)
    }
}

/// Completions.
impl<D: Device> Verbs<D> {
    /// Says whether `sink` has been given anything.
    #[inline]
    fn on_completion(&mut self, completion: Completion, sink: &mut Sink) -> Result<bool, Fault> {
        match (Request::of(completion.id), completion.outcome) {
            (_, Err(reason)) => self.on_failure(completion.queue_number, reason),
            (Request::Receive(slot), Ok(bytes)) if slot.is_ud() => {
                self.on_datagram(slot, bytes, sink)
            }
            (Request::Receive(slot), Ok(bytes)) => {
                let Some((rank, kind)) = self.connections.accept(completion, slot) else {
                    return Ok(false);
                };
                let body = self.port.endpoint.pool.slot(slot).span().first(bytes);
                self.on_message(rank, kind, body, sink)
            }
            (Request::Send { queue, number }, Ok(_)) => {
                let transfer = self.port.endpoint.complete(queue, number);
                let was_blocked = std::mem::take(&mut self.writes.is_blocked);
                if was_blocked {
                    let _ = sink(Event::Progress);
                }
                if let Some(transfer) = transfer {
                    self.on_transfer(transfer, sink)?;
                }
                Ok(was_blocked || transfer.is_some())
            }
        }
    }

    fn on_transfer(&mut self, transfer: Transfer, sink: &mut Sink) -> Result<(), Fault> {
        let (port, registry) = (&mut self.port, &mut self.registry);
        let peer_if_ended = match transfer {
            Transfer::Read(id) => self.reads.on_completion(port, registry, id, sink)?,
            Transfer::Write(id) => {
                let write = self.writes.end(&mut port.endpoint.device, registry, id);
                let _ = sink(Event::Written(write.token));
                Some(write.rank)
            }
        };
        if let Some(rank) = peer_if_ended {
            self.connections.end_transfer(rank);
        }
        Ok(())
    }

    /// Makes a key of a registration of `memory`.
    fn key(&mut self, memory: RawSpan, reference: Reference) -> Key {
        Key {
            address: memory.as_ptr().expose_provenance() as u64,
            bytes: memory.len() as u64,
            remote_key: reference.keys.remote_key,
            id: self.exposed.insert(reference) as u32,
        }
    }

    #[cold]
    fn on_failure(&mut self, queue_number: u32, reason: &str) -> Result<bool, Fault> {
        // A port that is down is the better explanation.
        self.port.check()?;
        let job = &self.port.job;
        if let Some(outage) = self.port.endpoint.device.outage() {
            return Err(job.port_fault(outage));
        }
        match self.connections.owner(queue_number) {
            None => Err(job.port_fault(format!("the UD queue pair failed: {reason}"))),
            // The peer may have left the job, which needs no connection closed. If it has not, and anything still has to
            // pass, termination detection names the link.
            Some((_, true)) => Ok(false),
            Some((rank, false)) => Err(job.unreachable(rank, reason)),
        }
    }

    /// Takes a datagram, and then all those of its sender that are now in order.
    fn on_datagram(&mut self, slot: Slot, bytes: usize, sink: &mut Sink) -> Result<bool, Fault> {
        let Some(rank) = self.datagrams.accept(&self.port, slot, bytes) else {
            return Ok(false);
        };
        let mut has_news = false;
        while let Some((kind, body)) = self.datagrams.next_from(&self.port, rank) {
            require(kind != Kind::Last, rank, "`Last` comes on RC")?;
            if self.on_message(rank, kind, body, sink)? {
                has_news = true;
                let (connections, via) = self.connections();
                connections.count_demand(via, rank, body.len())?;
            }
        }
        Ok(has_news)
    }

    /// Says whether it was a frame.
    #[inline]
    fn on_message(
        &mut self,
        rank: usize,
        kind: Kind,
        body: RawSpan,
        sink: &mut Sink,
    ) -> Result<bool, Fault> {
        if kind != Kind::Frame {
            return self.on_control(rank, kind, body).map(|()| false);
        }
        let (header, payload) = split(body, rank)?;
        let _ = sink(Event::Frame {
            peer: rank,
            header: &header,
            payload,
        });
        Ok(true)
    }

    fn on_control(&mut self, rank: usize, kind: Kind, body: RawSpan) -> Result<(), Fault> {
        let (connections, mut via) = self.connections();
        match kind {
            Kind::Credit => connections.on_credit(rank, split(body, rank)?.0),
            Kind::Connect => connections.on_connect(&mut via, rank, split(body, rank)?.0)?,
            Kind::Connected => connections.on_connected(via, rank)?,
            Kind::Refuse => connections.on_refuse(via, rank)?,
            Kind::Last => connections.on_last(rank),
            Kind::Closed => connections.on_closed(via, rank)?,
            Kind::Hello => {
                self.greeters.push(rank);
                self.datagrams.hurry_ack(rank);
            }
            Kind::Ack | Kind::Frame => return Err(broken(rank, "a message is of a known kind")),
        }
        Ok(())
    }
}

impl<D: Device> Transport for Verbs<D> {
    fn capabilities(&self, rank: usize, _message: Payload) -> Capabilities {
        Capabilities {
            eager_bytes: VERBS_EAGER_BYTES,
            fragment_bytes: RC_FRAME_BYTES,
            reach: match self.connections.can_read(rank) {
                true => Reach::Adapter,
                false => Reach::Frames,
            },
            copied_burst_bytes: self.registry.costs.read_delay_bytes(),
        }
    }

    fn send(
        &mut self,
        rank: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let (connections, via) = self.connections();
        let lane = connections.lane(via, rank)?;
        let port = &mut self.port;
        let sent = match lane {
            Lane::Rc if self.timed_frames.0 > 0 => self.send_timed(rank, header, payload)?,
            Lane::Rc => self.connections.send_frame(port, rank, header, payload)?,
            Lane::Ud => self.datagrams.send_frame(port, rank, header, payload)?,
            Lane::Closed => None,
        };
        match sent {
            Some(bytes) if lane == Lane::Rc => header.count(bytes, &mut self.rc_volume),
            Some(bytes) => {
                header.count(bytes, &mut self.ud_volume);
                let (connections, via) = self.connections();
                connections.count_demand(via, rank, bytes)?;
            }
            None => {}
        }
        Ok(sent)
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        // The rank may sleep after a poll that brings it nothing, so then no completion may be left.
        loop {
            let (connections, via) = self.connections();
            connections.advance(via)?;
            self.port.endpoint.device.poll(&mut self.completions)?;
            let is_idle = self.completions.is_empty();
            let mut has_news = false;
            for index in 0..self.completions.len() {
                has_news |= self.on_completion(self.completions[index], sink)?;
            }
            self.completions.clear();
            self.datagrams.run_timers(&mut self.port)?;
            self.datagrams.repost(&mut self.port, is_idle)?;
            let (connections, via) = self.connections();
            connections.repost(via, is_idle)?;
            self.submit()?;
            if is_idle {
                self.registry.tidy(&mut self.port.endpoint.device);
            }
            if has_news || is_idle {
                return Ok(());
            }
        }
    }

    fn costs(&mut self, _rank: usize, bytes: usize) -> Costs {
        let costs = self.registry.quote(bytes);
        if !costs.favour_reads() {
            self.timed_frames = (SAMPLES, bytes);
        }
        costs
    }

    fn expose(&mut self, rank: usize, memory: Memory, registration: Registration) -> Option<Key> {
        let (Memory::Readable(data), true) = (memory, self.connections.can_read(rank)) else {
            return None;
        };
        let device = &mut self.port.endpoint.device;
        let reference = match registration {
            Registration::Lasting => self.registry.lasting(device, data)?,
            Registration::Once => self.registry.once(device, data, Access::Source)?,
        };
        Some(self.key(data, reference))
    }

    fn conceal(&mut self, _rank: usize, key: Key) {
        let reference = self.exposed.remove(key.id as usize);
        self.registry
            .release(&mut self.port.endpoint.device, reference);
    }

    fn publish(&mut self, _rank: usize, memory: RawSpanMut) -> Result<Key, NoKey> {
        let endpoint = &mut self.port.endpoint;
        if endpoint.sizes.connections == 0 || memory.is_empty() {
            return Err(NoKey::Unsupported);
        }
        let reference = self.registry.window(&mut endpoint.device, memory.span());
        Ok(self.key(memory.span(), reference.ok_or(NoKey::Unregistered)?))
    }

    fn withdraw(&mut self, rank: usize, key: Key) {
        self.conceal(rank, key);
    }

    fn write(
        &mut self,
        rank: usize,
        key: Key,
        data: RawSpan,
        token: usize,
    ) -> Result<Start, Fault> {
        let Some(queue) = self.connections.begin_transfer(rank) else {
            return Ok(Start::Refused);
        };
        let write = Write {
            rank,
            token,
            key,
            data,
        };
        let start = self
            .writes
            .start(&mut self.port, &mut self.registry, queue, write)?;
        if start != Start::Pending {
            self.connections.end_transfer(rank);
        }
        Ok(start)
    }

    fn read(
        &mut self,
        rank: usize,
        key: Key,
        target: Target,
        token: usize,
    ) -> Result<Start, Fault> {
        if target.bytes() == 0 {
            return Ok(Start::Done);
        }
        let Some(queue) = self.connections.begin_transfer(rank) else {
            return Ok(Start::Refused);
        };
        self.reads.add(rank, queue, key, target, token);
        Ok(Start::Pending)
    }

    #[inline]
    fn submit(&mut self) -> Result<(), Fault> {
        self.reads.submit(&mut self.port, &mut self.registry)
    }

    fn pin(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        let OpenPort { endpoint, job, .. } = &mut self.port;
        if endpoint.sizes.connections == 0 || memory.is_empty() {
            return Ok(());
        }
        self.registry
            .pin(&mut endpoint.device, memory.span())
            .map_err(|error| job.port_fault(error))
    }

    fn unpin(&mut self, memory: RawSpanMut) {
        self.registry
            .unpin(&mut self.port.endpoint.device, memory.span());
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.port.endpoint.device.descriptors()
    }

    fn arm(&mut self, _backlogged: &[usize]) -> Result<(), Fault> {
        self.port.check()?;
        Ok(self.port.endpoint.device.arm()?)
    }

    fn timeout(&self) -> Option<Duration> {
        let deadlines = [self.datagrams.deadline(), self.port.deadline()];
        let deadline = deadlines.into_iter().flatten().min()?;
        Some(deadline.saturating_sub(self.port.now()))
    }

    fn summarize(&self, summary: &mut Summary) {
        let rc_volume = Volume {
            bytes: self.rc_volume.bytes + self.reads.bytes() + self.writes.bytes,
            ..self.rc_volume
        };
        let volumes = [("ud".into(), self.ud_volume), ("rc".into(), rc_volume)];
        summary.sent.extend(volumes);
        summary.connections += self.connections.established().count() as u64;
        summary.resends += self.datagrams.resends();
        summary.rdma = Some(RdmaSummary {
            zero_copy_bytes: self.reads.zero_copy_bytes() + self.writes.zero_copy_bytes,
            stalls: self.connections.stalls(),
            evictions: self.connections.evictions(),
            ..self.registry.summary()
        });
    }
}
