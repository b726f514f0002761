//! Passes each call of the contract to the transport that reaches the peer, and counts the frames.
//!
//! Shared memory is called directly, since a virtual call would show in its latency. Whatever it does not reach goes
//! to the one network of the job.

use std::ops::ControlFlow;
use std::time::Duration;

use rmpi_control::message::{Summary, Traffic};
use rmpi_control::termination::Tally;

use crate::fault::Fault;
use crate::frame::{Event, Header, Payload, Peeked};
use crate::progress::Opened;
use crate::rma::{Attempt, Claim, Completion, Memory, Region};
use crate::shm::Shm;
use crate::span::{RawSpan, RawSpanMut, Span};
use crate::topology::{Route, Topology};
use crate::{Capabilities, Sink, Transport};

/// One rank's way to all the others.
pub struct Router {
    /// Absent in a simulation. Both are absent after the fence.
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

const FENCED: &str = "a rank makes no transfer once it is fenced";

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

    /// One that is fenced already.
    pub fn without_transports(topology: Topology) -> Self {
        Self::new(topology, None, None)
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

    /// Shuts every transport down. No device or other rank uses the program's memory after this.
    pub fn fence(&mut self) {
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
            _ => self.network.as_deref_mut().expect(FENCED),
        }
    }

    /// Counts a frame that [`Transport::send`] has not sent.
    fn count_sent(&mut self, peer: usize) {
        self.frames.sent += 1;
        self.frames_by_node[self.topology.node(peer)].sent += 1;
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
            .expect(FENCED)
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
        network.poll(&mut |mut event| {
            let (sender, flow) = match &mut event {
                &mut Event::Frame { peer, .. } => (Some(peer), sink(event)),
                &mut Event::ZeroCopyFrame {
                    peer,
                    header,
                    bytes,
                    ref mut claim,
                } => {
                    let flow = sink(Event::ZeroCopyFrame {
                        peer,
                        header,
                        bytes,
                        claim,
                    });
                    (claim.and(Some(peer)), flow)
                }
                // Counted as a frame to itself, so that termination detection does not take a slow transfer for a dead link.
                Event::Progress => {
                    self.frames.sent += 1;
                    self.frames.received += 1;
                    (None, sink(event))
                }
                Event::GetData { .. } | Event::PutDone(_) | Event::GetDone(_) => {
                    (None, sink(event))
                }
            };
            if let Some(peer) = sender {
                self.frames.received += 1;
                self.frames_by_node[self.topology.node(peer)].received += 1;
            }
            flow
        })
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
    #[inline]
    fn capabilities(&self, peer: usize, message: Payload) -> Capabilities {
        match &self.shm {
            Some(shm) if shm.reaches(peer) => shm.capabilities(peer, message),
            _ => self
                .network
                .as_ref()
                .expect(FENCED)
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

    fn send_zero_copy(
        &mut self,
        peer: usize,
        header: &Header,
        data: RawSpan,
        token: usize,
    ) -> Result<Attempt<()>, Fault> {
        let attempt = self
            .towards(peer)
            .send_zero_copy(peer, header, data, token)?;
        if attempt == Attempt::Ok(()) {
            self.count_sent(peer);
        }
        Ok(attempt)
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        self.poll_inline(sink)
    }

    fn register(&mut self, peer: usize, memory: Memory) -> Option<Region> {
        self.towards(peer).register(peer, memory)
    }

    fn deregister(&mut self, peer: usize, region_id: u32) {
        self.towards(peer).deregister(peer, region_id);
    }

    fn get(
        &mut self,
        peer: usize,
        source: Region,
        claim: Claim,
        fin: &Header,
    ) -> Result<Option<Completion>, Fault> {
        let completion = self.towards(peer).get(peer, source, claim, fin)?;
        if completion == Some(Completion::Deferred) {
            self.count_sent(peer);
        }
        Ok(completion)
    }

    fn put(
        &mut self,
        peer: usize,
        data: RawSpan,
        target: Region,
        token: usize,
    ) -> Result<Attempt<usize>, Fault> {
        self.towards(peer).put(peer, data, target, token)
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

    fn arm(&mut self, backlogged: &[usize]) -> Result<(), Fault> {
        if let Some(shm) = &mut self.shm {
            shm.arm(backlogged)?;
        }
        self.network
            .as_mut()
            .map_or(Ok(()), |network| network.arm(backlogged))
    }

    fn timeout(&self) -> Option<Duration> {
        self.network.as_ref()?.timeout()
    }

    fn disarm(&mut self) {
        if let Some(shm) = &mut self.shm {
            shm.disarm();
        }
        if let Some(network) = &mut self.network {
            network.disarm();
        }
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
