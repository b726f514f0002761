//! Passes each call of the contract to the transport that reaches the peer, and counts the frames.
//!
//! Shared memory is called directly, since a virtual call would show in its latency. Whatever it does not reach goes
//! to the one network of the job.

use std::ops::ControlFlow;
use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::message::{Summary, Traffic};
use rmpi_control::termination::Tally;

use crate::fault::Fault;
use crate::frame::{Event, Header, Payload, Peeked};
use crate::remote::{Costs, Key, Memory, NoKey, Registration, Start, Target};
use crate::shm::{Area, Mapping, Shm};
use crate::span::{RawSpan, RawSpanMut, Span};
use crate::topology::{Route, Topology};
use crate::{Capabilities, Sink, Transport};

/// A network that has met its peers, and what it travels over.
pub type Opened = (Box<dyn Transport>, Route);

/// One rank's way to all the others.
pub struct Router {
    /// Absent in a simulation. Both are absent after the shutdown.
    shm: Option<Shm>,
    network: Option<Box<dyn Transport>>,
    network_route: Route,
    topology: Topology,
    /// All frames, for termination detection.
    frames: Frames,
    /// The frames that crossed the network, by node, to say which link has failed.
    frames_by_node: Vec<Frames>,
}

#[derive(Clone, Copy, Default)]
struct Frames {
    sent: u64,
    received: u64,
}

const SHUT_DOWN: &str = "a rank uses no transport after their shutdown";

impl Router {
    pub(crate) fn new(topology: Topology, shm: Option<Shm>, network: Option<Opened>) -> Self {
        let (network, route) = network.unzip();
        Self {
            shm,
            network,
            network_route: route.unwrap_or_default(),
            frames: Frames::default(),
            frames_by_node: vec![Frames::default(); topology.nodes()],
            topology,
        }
    }

    /// Where the job's ranks are.
    #[inline(always)]
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Whether any frames go over a network, whose polls are slow.
    #[inline]
    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// What frames to `peer` travel over.
    pub fn route(&self, peer: usize) -> Route {
        if self.is_local(peer) {
            Route {
                transport: "shm",
                ..Route::default()
            }
        } else {
            self.network_route.clone()
        }
    }

    /// Counts a step on shared memory as a frame to this rank itself, so that termination detection sees it move. The
    /// other rank's store needs no count: a rank looks for such stores between hearing a query and answering it.
    #[inline]
    pub fn count_movement(&mut self) {
        self.frames.sent += 1;
        self.frames.received += 1;
    }

    /// Sets shared memory aside for [`Self::map_shared`], and gives its offset.
    pub fn reserve_shared(&self, bytes: usize) -> u64 {
        self.shm.as_ref().expect(SHUT_DOWN).segment.reserve(bytes)
    }

    /// Maps what a rank of this node has reserved. Every rank that is to do so must have, before any drops it.
    pub fn map_shared(&self, offset: u64, bytes: usize) -> std::io::Result<Mapping> {
        self.shm
            .as_ref()
            .expect(SHUT_DOWN)
            .segment
            .map_more(offset, bytes)
    }

    /// Shuts every transport down. No device or other rank uses the program's memory after this.
    pub fn shut_down(&mut self) {
        self.shm = None;
        self.network = None;
    }

    /// The frames sent and received, for termination detection.
    #[inline]
    pub fn tally(&self) -> Tally {
        Tally {
            sent: self.frames.sent,
            received: self.frames.received,
            ..Tally::default()
        }
    }

    /// The frames sent to and received from each node over the network. Each `backlogged` peer counts as one more sent.
    pub fn traffic(&self, backlogged: &[usize]) -> Vec<Traffic> {
        let mut by_node = self.frames_by_node.clone();
        for &peer in backlogged.iter().filter(|&&peer| !self.is_local(peer)) {
            by_node[self.topology.node(peer)].sent += 1;
        }
        let ranks = self.topology.one_for_each_node(0..self.topology.size());
        ranks
            .into_iter()
            .map(|rank| (rank, by_node[self.topology.node(rank)]))
            .filter(|(_, frames)| frames.sent + frames.received > 0)
            .map(|(rank, Frames { sent, received })| Traffic {
                host: self.topology.host(rank).into(),
                sent,
                received,
            })
            .collect()
    }

    #[inline]
    fn is_local(&self, peer: usize) -> bool {
        self.shm.as_ref().is_some_and(|shm| shm.reaches(peer))
    }

    fn towards(&mut self, peer: usize) -> &mut dyn Transport {
        match &mut self.shm {
            Some(shm) if shm.reaches(peer) => shm,
            _ => self.network.as_deref_mut().expect(SHUT_DOWN),
        }
    }

    /// The network, and shared memory if the caller `wants_shm`.
    fn each(&mut self, wants_shm: bool) -> impl Iterator<Item = &mut dyn Transport> {
        let shm = self.shm.as_mut().filter(|_| wants_shm);
        let shm = shm.map(|shm| shm as &mut dyn Transport);
        shm.into_iter()
            .chain(self.network.as_deref_mut().map(|it| it as _))
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        peer: usize,
        header: Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        if let Some(shm) = self.shm.as_mut().filter(|shm| shm.reaches(peer)) {
            return shm.send(peer, &header, payload);
        }
        let sent = self
            .network
            .as_mut()
            .expect(SHUT_DOWN)
            .send(peer, &header, payload)?;
        self.frames_by_node[self.topology.node(peer)].sent += u64::from(sent.is_some());
        Ok(sent)
    }

    /// [`Transport::poll`], with `sink` compiled into the loop over shared memory.
    #[inline(always)]
    pub fn poll_inline(
        &mut self,
        mut sink: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<(), Fault> {
        if let Some(shm) = &mut self.shm {
            self.frames.received += shm.poll_inline(&mut sink);
        }
        let Some(network) = &mut self.network else {
            return Ok(());
        };
        network.poll(&mut |event| {
            match event {
                Event::Frame { peer, .. } => {
                    self.frames.received += 1;
                    self.frames_by_node[self.topology.node(peer)].received += 1;
                }
                // Counted as a frame to itself, so that termination detection does not take a slow transfer for a dead link.
                _ => {
                    self.frames.sent += 1;
                    self.frames.received += 1;
                }
            }
            sink(event)
        })
    }

    /// Whether a read within the node waits only for the end of a system call that another rank has begun.
    #[inline]
    pub fn is_copy_ending(&self) -> bool {
        self.shm.as_ref().is_some_and(|shm| shm.timeout().is_some())
    }

    /// [`Transport::arm`] for the network alone. The ranks of this node then pay nothing to wake this one.
    pub fn arm_network(&mut self, backlogged: &[usize]) -> Result<(), Fault> {
        self.each(false).try_for_each(|it| it.arm(backlogged))
    }

    /// The descriptors that go with [`Self::arm_network`].
    pub fn network_descriptors(&self) -> Vec<RawFd> {
        self.network
            .iter()
            .flat_map(|it| it.descriptors())
            .collect()
    }

    /// The short cut past a poll, where `peer` has a queue of its own to this rank: shows `take` the next frame there,
    /// and removes the frame if that returns true. It looks again up to `retries` times if the queue is empty. That
    /// loop is here because a tight one sees a frame measurably sooner.
    #[inline(always)]
    pub fn peek(
        &mut self,
        peer: usize,
        retries: u32,
        take: impl FnOnce(&Header, Span) -> bool,
    ) -> Peeked {
        let Some(shm) = &mut self.shm else {
            return Peeked::Declined;
        };
        let peeked = shm.peek(peer, retries, take);
        if peeked == Peeked::Taken {
            self.frames.received += 1;
        }
        peeked
    }
}

impl Transport for Router {
    fn holds_frames(&self) -> bool {
        self.network.as_ref().is_some_and(|it| it.holds_frames())
    }

    #[inline]
    fn capabilities(&self, peer: usize, message: Payload) -> Capabilities {
        match &self.shm {
            Some(shm) if shm.reaches(peer) => shm.capabilities(peer, message),
            _ => self
                .network
                .as_ref()
                .expect(SHUT_DOWN)
                .capabilities(peer, message),
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        if let Some(shm) = &mut self.shm
            && let Some(bytes) = payload.contiguous()
            && shm.send_inline(peer, header, bytes)
        {
            self.frames.sent += 1;
            return Ok(Some(bytes.len()));
        }
        // Copies, made only here, so that the fast path keeps both in registers.
        let sent = self.send_any(peer, *header, payload.first(usize::MAX))?;
        self.frames.sent += u64::from(sent.is_some());
        Ok(sent)
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        self.poll_inline(sink)
    }

    fn costs(&mut self, peer: usize, bytes: usize) -> Costs {
        self.towards(peer).costs(peer, bytes)
    }

    fn expose(&mut self, peer: usize, memory: Memory, registration: Registration) -> Option<Key> {
        self.towards(peer).expose(peer, memory, registration)
    }

    fn conceal(&mut self, peer: usize, key: Key) {
        self.towards(peer).conceal(peer, key);
    }

    fn publish(&mut self, peer: usize, memory: RawSpanMut) -> Result<Key, NoKey> {
        self.towards(peer).publish(peer, memory)
    }

    fn withdraw(&mut self, peer: usize, key: Key) {
        self.towards(peer).withdraw(peer, key);
    }

    fn read(
        &mut self,
        peer: usize,
        key: Key,
        target: Target,
        token: usize,
    ) -> Result<Start, Fault> {
        self.towards(peer).read(peer, key, target, token)
    }

    fn write(
        &mut self,
        peer: usize,
        key: Key,
        data: RawSpan,
        token: usize,
    ) -> Result<Start, Fault> {
        self.towards(peer).write(peer, key, data, token)
    }

    fn submit(&mut self) -> Result<(), Fault> {
        self.each(false).try_for_each(Transport::submit)
    }

    fn pin(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        self.network
            .as_mut()
            .map_or(Ok(()), |network| network.pin(memory))
    }

    fn unpin(&mut self, memory: RawSpanMut) {
        if let Some(network) = &mut self.network {
            network.unpin(memory);
        }
    }

    #[inline]
    fn areas(&self, peer: usize) -> &[Area] {
        match &self.shm {
            Some(shm) => shm.areas(peer),
            None => self.network.as_ref().map_or(&[], |it| it.areas(peer)),
        }
    }

    #[inline]
    fn wake(&mut self, peer: usize) {
        match &mut self.shm {
            Some(shm) => shm.wake(peer),
            None => self.towards(peer).wake(peer),
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let mut descriptors = self.network_descriptors();
        descriptors.extend(self.shm.iter().flat_map(Shm::descriptors));
        descriptors
    }

    fn arm(&mut self, backlogged: &[usize]) -> Result<(), Fault> {
        self.each(true).try_for_each(|it| it.arm(backlogged))
    }

    fn timeout(&self) -> Option<Duration> {
        let of_shm = self.shm.as_ref().and_then(Shm::timeout);
        let of_network = self.network.as_ref().and_then(|it| it.timeout());
        of_shm.into_iter().chain(of_network).min()
    }

    fn disarm(&mut self) {
        self.each(true).for_each(Transport::disarm);
    }

    fn summarize(&self, summary: &mut Summary) {
        if let Some(shm) = &self.shm {
            shm.summarize(summary);
        }
        if let Some(network) = &self.network {
            network.summarize(summary);
        }
    }
}
