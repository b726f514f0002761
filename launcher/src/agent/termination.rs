//! Termination detection and the closing barrier, as tokens that go round the ring. Node 0 starts each token, and
//! judges it when it comes back.
//!
//! A `Wave` waits at each node until all its ranks have answered a query, and adds up their frame counts. `Closing`
//! waits until all its ranks are in the closing barrier. When the waves prove that the job has finished, `Release`
//! ends that barrier.

use std::time::{Duration, Instant};

use rmpi_control::bootstrap_server::BootstrapServer;
use rmpi_control::message::ToRank;
use rmpi_control::termination::{Detector, Tally, Verdict};

use super::ring::Ring;
use crate::protocol::{RingMessage, RingPosition};

pub struct Termination {
    is_first_node: bool,
    fabric_timeout: Duration,
    /// Only on node 0, from [`Self::start`] on.
    detector: Option<Detector>,
    wave: Option<Wave>,
    holds_closing_token: bool,
}

/// A wave that waits at this node for the ranks' answers.
#[derive(Clone, Copy)]
struct Wave {
    query: u64,
    /// The sums of the nodes before this one.
    sums: Tally,
}

impl Termination {
    pub fn new(position: RingPosition, fabric_timeout: Duration) -> Self {
        let is_first_node = position.node == 0;
        Self {
            is_first_node,
            fabric_timeout,
            detector: None,
            wave: None,
            holds_closing_token: is_first_node,
        }
    }

    /// Lets node 0 send waves from now on. Further calls do nothing.
    pub fn start(&mut self) {
        if self.is_first_node && self.detector.is_none() {
            self.detector = Some(Detector::new(self.fabric_timeout, Instant::now()));
        }
    }

    /// When [`Self::advance`] has something to do even if nothing arrives.
    pub fn due(&self) -> Option<Instant> {
        self.detector.as_ref()?.due()
    }

    /// Takes a wave from the previous node. Returns the verdict if that is a failure of the job.
    pub fn on_wave(
        &mut self,
        sums: Tally,
        server: &mut BootstrapServer,
        ring: &mut Ring,
    ) -> Option<Verdict> {
        let Some(detector) = &mut self.detector else {
            self.hold_wave(sums, server);
            return None;
        };
        let verdict = detector.judge(sums, Instant::now())?;
        if verdict == Verdict::Finished {
            ring.send(RingMessage::Release);
            return None;
        }
        Some(verdict)
    }

    pub fn on_closing(&mut self) {
        match &mut self.detector {
            Some(detector) => detector.close(Instant::now()),
            None => self.holds_closing_token = true,
        }
    }

    pub fn on_release(&mut self, server: &mut BootstrapServer, ring: &mut Ring) {
        // On node 0 the token has been all the way round.
        if self.detector.is_none() {
            ring.send(RingMessage::Release);
        }
        server.broadcast(&ToRank::Release);
    }

    /// Starts a wave if one is due, passes on the tokens that need wait no longer, and says whether it passed any on.
    pub fn advance(&mut self, server: &mut BootstrapServer, ring: &mut Ring) -> bool {
        if let Some(detector) = &mut self.detector
            && detector.start_wave(Instant::now())
        {
            self.hold_wave(Tally::default(), server);
        }
        let mut has_sent = false;
        if let Some(wave) = self.wave
            && let Some(local_sums) = server.tally(wave.query)
        {
            self.wave = None;
            ring.send(RingMessage::Wave(wave.sums + local_sums));
            has_sent = true;
        }
        if self.holds_closing_token && server.all_finalizing() {
            self.holds_closing_token = false;
            ring.send(RingMessage::Closing);
            has_sent = true;
        }
        has_sent
    }

    fn hold_wave(&mut self, sums: Tally, server: &mut BootstrapServer) {
        let query = server.query();
        self.wave = Some(Wave { query, sums });
    }
}
