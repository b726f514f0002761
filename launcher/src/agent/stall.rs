//! Finds the ranks of this node that have only waited or polled for a long while, with no message sent or received.
//!
//! Termination detection proves nothing while any rank polls or computes. This needs no proof, since the launcher only
//! prints a notice.

use std::time::{Duration, Instant};

use rmpi_control::bootstrap_server::BootstrapServer;
use rmpi_control::message::Waiting;

use crate::protocol::PeerTimeout;

pub struct Stalls {
    interval: Duration,
    pub next_look: Instant,
    /// The number of the query of the last look.
    query: u64,
    /// For each local rank, its counts of frames, and at how many looks in a row it has had them.
    ranks: Vec<([u64; 2], u32)>,
}

impl Stalls {
    pub fn new(ranks: usize, peer_timeout: PeerTimeout) -> Self {
        let interval = peer_timeout.stall_interval();
        Self {
            interval,
            next_look: Instant::now() + interval,
            query: 0,
            ranks: vec![Default::default(); ranks],
        }
    }

    /// The local ranks that have just been found stalled, and what they wait for.
    pub fn look(&mut self, server: &mut BootstrapServer) -> Vec<(usize, Waiting)> {
        let now = Instant::now();
        if now < self.next_look {
            return Vec::new();
        }
        self.next_look = now + self.interval;
        let mut stalled = Vec::new();
        for (local_rank, (frames, looks)) in self.ranks.iter_mut().enumerate() {
            let Some(waiting) = server.idle_answer(local_rank, self.query) else {
                *looks = 0;
                continue;
            };
            let has_moved = std::mem::replace(frames, waiting.frames()) != waiting.frames();
            *looks = if has_moved {
                1
            } else {
                looks.saturating_add(1)
            };
            if *looks == PeerTimeout::STALL_LOOKS {
                stalled.push((local_rank, waiting.clone()));
            }
        }
        self.query = server.query_responsive();
        stalled
    }
}
