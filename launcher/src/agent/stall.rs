//! Finds the ranks of this node that have been still for a long while: those that have only waited or polled, with no
//! message sent or received, and those that are outside rmpi and use no CPU.
//!
//! Termination detection proves nothing while any rank polls or computes. This needs no proof, since the launcher only
//! prints a notice.

use std::time::{Duration, Instant};

use rmpi_control::bootstrap_server::BootstrapServer;
use rmpi_control::message::Waiting;

use super::ranks::Ranks;
use crate::protocol::{FromAgent, PeerTimeout};

/// A rank that runs for less than one part in so many has only timers that tick.
const DORMANT_SHARE: u32 = 200;

pub struct Stalls {
    interval: Duration,
    pub next_look: Instant,
    /// The number of the query of the last look.
    query: u64,
    /// By local rank.
    ranks: Vec<Stillness>,
}

/// What the last look found of a rank, and at how many looks in a row it has been much the same.
#[derive(Default, Clone)]
struct Stillness {
    activity: u64,
    stalled_looks: u32,
    cpu_time: Duration,
    dormant_looks: u32,
}

impl Stillness {
    /// Says whether to report the rank as stalled. `waiting` is its answer, if it only waits or polls.
    ///
    /// The report is repeated, since the launcher forgets it if the rank is late for one of its own queries.
    fn note_answer(&mut self, waiting: Option<&Waiting>) -> bool {
        self.stalled_looks = match waiting.map(|it| it.activity) {
            None => 0,
            Some(now) if std::mem::replace(&mut self.activity, now) != now => 1,
            Some(_) => self.stalled_looks.saturating_add(1),
        };
        waiting.is_some() && self.stalled_looks.is_multiple_of(PeerTimeout::STALL_LOOKS)
    }

    /// `time` is absent unless the rank is in the job and outside rmpi.
    fn note_cpu_time(&mut self, time: Option<Duration>, allowance: Duration) {
        self.dormant_looks = match time {
            None => 0,
            Some(time) if std::mem::replace(&mut self.cpu_time, time) + allowance < time => 1,
            Some(_) => self.dormant_looks.saturating_add(1),
        };
    }

    fn is_dormant(&self) -> bool {
        self.dormant_looks >= PeerTimeout::STALL_LOOKS
    }
}

impl Stalls {
    pub fn new(ranks: usize, peer_timeout: PeerTimeout) -> Self {
        let interval = peer_timeout.stall_interval();
        Self {
            interval,
            next_look: Instant::now() + interval,
            query: 0,
            ranks: vec![Stillness::default(); ranks],
        }
    }

    /// What the launcher should hear, if a look is due. `world_ranks` is by local rank.
    pub fn look(
        &mut self,
        server: &mut BootstrapServer,
        processes: &Ranks,
        world_ranks: &[usize],
    ) -> Vec<FromAgent> {
        let now = Instant::now();
        if now < self.next_look {
            return Vec::new();
        }
        self.next_look = now + self.interval;
        let (mut news, mut stalled) = (Vec::new(), Vec::new());
        for (local_rank, (rank, &world_rank)) in self.ranks.iter_mut().zip(world_ranks).enumerate()
        {
            let waiting = server.idle_answer(local_rank, self.query);
            if rank.note_answer(waiting) {
                stalled.extend(waiting.map(|waiting| (world_rank, waiting.clone())));
            }
            let is_outside = waiting.is_none() && server.has_joined(local_rank);
            let was_dormant = rank.is_dormant();
            let time = is_outside.then(|| processes.cpu_time(local_rank));
            rank.note_cpu_time(time.flatten(), self.interval / DORMANT_SHARE);
            if rank.is_dormant() != was_dormant {
                news.push(FromAgent::Dormant(world_rank, !was_dormant));
            }
        }
        self.query = server.query_responsive();
        news.extend((!stalled.is_empty()).then_some(FromAgent::Stalled(stalled)));
        news
    }
}
