//! The transport contract on verbs.

use std::os::fd::RawFd;
use std::time::Duration;

use rmpi_control::message::{RdmaSummary, Summary};

use super::device::{Device, Doorbell};
use super::message::Kind;
use super::peer::ConnectionState;
use super::state::Verbs;
use super::transfer::Ending;
use crate::fault::Fault;
use crate::frame::{Header, Payload};
use crate::progress::Network;
use crate::rma::{Attempt, Claim, Completion, Memory, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{OUTAGE_GRACE, RC_FRAME_BYTES, THREAD_POLLS, VERBS_EAGER_BYTES};
use crate::{Capabilities, MIN_EAGER_BYTES, Sink, Transport};

const _: () = assert!(VERBS_EAGER_BYTES >= MIN_EAGER_BYTES);

impl<D: Device> Transport for Verbs<D> {
    fn capabilities(&self, _rank: usize, _message: Payload) -> Capabilities {
        Capabilities {
            eager_bytes: VERBS_EAGER_BYTES,
            fragment_bytes: RC_FRAME_BYTES,
            get: Some(Completion::Deferred),
            has_put: false,
            has_zero_copy: true,
            shares_multicast: false,
        }
    }

    fn send(
        &mut self,
        rank: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let head = bytemuck::bytes_of(header);
        let sent = self.try_send(rank, Kind::Frame, head, payload, Doorbell::Now)?;
        if let Some(bytes) = sent {
            header.count(bytes, self.volume(rank));
        }
        Ok(sent)
    }

    fn send_zero_copy(
        &mut self,
        rank: usize,
        header: &Header,
        data: RawSpan,
        token: usize,
    ) -> Result<Attempt<()>, Fault> {
        self.try_zero_copy(rank, header, data, token)
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        self.bursts.end();
        // The rank may sleep after a poll that brings it nothing, so then no completion may be left.
        loop {
            let has_completions = self.poll_device()?;
            let has_news = self.hand_over(sink)?;
            self.repost(!has_completions && !has_news)?;
            self.work()?;
            if has_news {
                return Ok(());
            } else if !has_completions {
                self.registry.tidy(&mut self.endpoint.device);
                return Ok(());
            }
        }
    }

    fn register(&mut self, rank: usize, memory: Memory) -> Option<Region> {
        match memory {
            Memory::Source(data) => Some(self.add_source(rank, data)),
            Memory::Target(_) => None,
        }
    }

    fn deregister(&mut self, _rank: usize, region_id: u32) {
        self.remove_source(region_id as usize);
    }

    fn get(
        &mut self,
        rank: usize,
        source: Region,
        claim: Claim,
        fin: &Header,
    ) -> Result<Option<Completion>, Fault> {
        let wanted = Region {
            bytes: claim.bytes as u64,
            ..source
        };
        let ending = Ending::Report {
            token: claim.token,
            fin: Some(*fin),
        };
        self.get_region(rank, wanted, claim.target, ending)?;
        self.work()?;
        Ok(Some(Completion::Deferred))
    }

    fn pin(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        if self.endpoint.sizes.connections == 0 || memory.is_empty() {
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
        self.check_port()?;
        Ok(self.endpoint.device.arm()?)
    }

    fn timeout(&self) -> Option<Duration> {
        let end_of_grace = self.outage_since.map(|since| since + OUTAGE_GRACE);
        let deadline = self.deadline.into_iter().chain(end_of_grace).min()?;
        Some(deadline.saturating_sub((self.clock)()))
    }

    fn summarize(&self, summary: &mut Summary) {
        summary
            .sent
            .extend([("ud".into(), self.ud_volume), ("rc".into(), self.rc_volume)]);
        for peer in self.peers.values() {
            let state = peer.connection.as_ref().map(|it| it.state);
            summary.connections += u64::from(state.is_some_and(ConnectionState::is_established));
            summary.resends += peer.sender.resends;
        }
        summary.rdma = Some(RdmaSummary {
            zero_copy_bytes: self.counts.zero_copy_bytes,
            stalls: self.counts.stalls,
            evictions: self.counts.evictions,
            ..self.registry.summary()
        });
    }
}

impl<D: Device> Network for Verbs<D> {
    fn advance(&mut self) -> Result<bool, Fault> {
        self.zero_copy_alert = self.zero_copy_alert.saturating_sub(1);
        let mut has_moved = false;
        for _ in 0..THREAD_POLLS {
            let has_completions = self.poll_device()?;
            self.fetch_zero_copy_frames()?;
            self.repost(true)?;
            self.work()?;
            if !has_completions {
                break;
            }
            has_moved = true;
        }
        self.registry.tidy(&mut self.endpoint.device);
        self.check_port()?;
        Ok(has_moved && self.has_transfers())
    }

    fn needs_progress(&self) -> bool {
        self.deadline.is_some() || self.has_transfers() || self.zero_copy_alert > 0
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.endpoint.device.descriptors()
    }
}

impl<D: Device> Verbs<D> {
    fn has_transfers(&self) -> bool {
        !(self.busy_peers.is_empty() && self.gets.is_empty() && self.sources.is_empty())
    }
}
