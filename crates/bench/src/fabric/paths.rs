//! The kinds of message that between them take every path of the verbs transport, and how each is checked and timed.

use std::time::Duration;

use rmpi::op::{Max, Sum};
use rmpi::{Comm, Error, Result, Tag};
use serde::Serialize;

use crate::kernels::{Numbers, check, numbers};
use crate::timing;

/// The most messages, and the most bytes, that a stream has in flight.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 16 << 20;
/// More uses than a buffer needs to enter the registration cache.
const WARM_UP_STEPS: u64 = 17;
/// Buffers that are used once go round this many numbers, and start on other pages each time round.
const SLIDE: usize = (64 << 20) / 8;
const PAGE: usize = 4096 / 8;

#[derive(Clone, Copy, PartialEq, Default, Debug)]
pub enum Memory {
    /// The same `Vec` again and again.
    #[default]
    Reused,
    /// From `Comm::buffer`.
    Registered,
    /// At an address that rmpi has not seen before.
    UsedOnce,
}

pub struct Path {
    name: &'static str,
    bytes: usize,
    memory: Memory,
}

const fn path(name: &'static str, bytes: usize, memory: Memory) -> Path {
    Path {
        name,
        bytes,
        memory,
    }
}

pub const PATHS: [Path; 7] = [
    path("inline", 8, Memory::Reused),
    path("one frame", 8 << 10, Memory::Reused),
    path("eager", 64 << 10, Memory::Reused),
    path("long, registered buffer", 512 << 10, Memory::Registered),
    path("long, reused buffer", 512 << 10, Memory::Reused),
    path("long, buffer used once", 512 << 10, Memory::UsedOnce),
    path("huge, buffer used once", 4 << 20, Memory::UsedOnce),
];

#[derive(Serialize, Default)]
pub struct Row {
    pub path: &'static str,
    #[serde(skip)]
    pub memory: Memory,
    pub bytes: usize,
    pub latency_us: f64,
    pub gbit_per_s: f64,
    pub rated_gbit_per_s: Option<f64>,
    /// How much of the stream has moved from buffer to buffer, from 0 to 1.
    pub zero_copy_share: f64,
    pub failed_registrations: u64,
}

pub const COLUMNS: [&str; 7] = [
    "path",
    "bytes",
    "latency_us",
    "gbit_per_s",
    "rated_gbit_per_s",
    "zero_copy_share",
    "failed_registrations",
];

impl Row {
    pub fn share_of_rated(&self) -> Option<f64> {
        Some(self.gbit_per_s / self.rated_gbit_per_s?)
    }
}

/// What every message holds in a checked `round`.
fn number(round: u64, index: usize) -> f64 {
    (round as usize * 1000 + index % 997) as f64
}

/// Sends a message of several datagrams each way. It must come before the pair has earned an RC connection.
pub fn check_datagrams(pair: &Comm) -> Result<()> {
    let sent: Vec<f64> = (0..1500).map(|index| number(0, index)).collect();
    let mut got = vec![0.0; sent.len()];
    let peer = 1 - pair.rank();
    pair.sendrecv(peer, &sent, peer, &mut got, Tag(0))?;
    check(&got, |index| sent[index]).map_err(|error| Error::other(format!("datagrams: {error}")))
}

/// One rank's end of a path.
struct End<'a> {
    pair: &'a Comm,
    path: &'a Path,
    numbers: Numbers,
    window: usize,
    /// Where the latest step's buffers start.
    start: usize,
    rounds: u64,
}

impl End<'_> {
    fn len(&self) -> usize {
        self.path.bytes / 8
    }

    /// Where the next step's buffers start.
    fn next_start(&self) -> usize {
        match self.path.memory {
            Memory::UsedOnce => (self.start + self.window * self.len() + PAGE) % SLIDE,
            _ => 0,
        }
    }

    /// Rank 0 sends a message, and rank 1 sends it back.
    fn pingpong(&mut self) -> Result<()> {
        self.start = self.next_start();
        let len = self.len();
        let (first, second) = self.numbers[self.start..][..2 * len].split_at_mut(len);
        if self.pair.rank() == 0 {
            self.pair.send(1, Tag(0), first)?;
            self.pair.recv(1, Tag(0), second).map(drop)
        } else {
            self.pair.recv(0, Tag(0), first)?;
            self.pair.send(0, Tag(0), first)
        }
    }

    /// Rank 0 sends a window of messages, and rank 1 answers with an empty one.
    fn stream(&mut self) -> Result<()> {
        self.start = self.next_start();
        let len = self.len();
        let messages = self.numbers[self.start..][..self.window * len].chunks_mut(len);
        let is_sender = self.pair.rank() == 0;
        self.pair.scope(|scope| {
            for message in messages {
                match is_sender {
                    true => drop(scope.isend(1, Tag(0), message)),
                    false => drop(scope.irecv(0, Tag(0), message)),
                }
            }
            Result::Ok(())
        })?;
        match is_sender {
            true => self.pair.recv::<u8>(1, Tag(1), &mut []).map(drop),
            false => self.pair.send::<u8>(0, Tag(1), &[]),
        }
    }

    /// Gives rank 0 new numbers in the next step's buffers, and returns what each is.
    fn fill(&mut self) -> impl Fn(usize) -> f64 + use<> {
        self.rounds += 1;
        let round = self.rounds;
        let start = self.next_start();
        let len = self.window * self.len();
        let factor = f64::from(self.pair.rank() == 0);
        for (index, target) in self.numbers[start..][..len].iter_mut().enumerate() {
            *target = factor * number(round, index);
        }
        move |index| number(round, index)
    }

    /// Checks every number of a pingpong, of a stream and of a sum, which is combined as it arrives.
    fn check(&mut self) -> Result<()> {
        let len = self.len();
        let expected = self.fill();
        self.pingpong()?;
        let arrival = if self.pair.rank() == 0 { len } else { 0 };
        check(&self.numbers[self.start + arrival..][..len], expected)?;

        let expected = self.fill();
        self.stream()?;
        check(&self.numbers[self.start..][..self.window * len], &expected)?;

        let terms = &mut self.numbers[self.start..][..len];
        self.pair.allreduce(terms, Sum)?;
        check(terms, |index| 2.0 * expected(index))
    }
}

impl Path {
    /// Checks the data before and after the timing, since by then the buffers may be cached and so take another path.
    pub fn measure(
        &self,
        pair: &Comm,
        budget: Duration,
        lock_limit: Option<u64>,
        rated_gbit_per_s: Option<f64>,
    ) -> Result<Row> {
        // rmpi keeps half of the lock limit for itself, and the cache needs some room to turn round in.
        let lockable = lock_limit.map_or(usize::MAX, |limit| limit as usize / 4);
        let window = (WINDOW_BYTES.min(lockable) / self.bytes).clamp(2, WINDOW);
        let slide = SLIDE * usize::from(self.memory == Memory::UsedOnce);
        let len = window * self.bytes / 8 + slide;
        let mut end = End {
            pair,
            path: self,
            numbers: numbers(pair, len, self.memory == Memory::Registered)?,
            window,
            start: 0,
            rounds: 0,
        };
        // The first touch of a page is no cost of the fabric's.
        end.numbers
            .iter_mut()
            .step_by(PAGE)
            .for_each(|it| *it = 1.0);
        let named = |error: Error| Error::other(format!("{}: {error}", self.name));
        end.check().map_err(named)?;
        if self.memory == Memory::Reused {
            (0..WARM_UP_STEPS).try_for_each(|_| end.stream())?;
        }
        let (round_trip_us, _) = timing::time(pair, budget, 1, |_| end.pingpong())?;

        let counts = || {
            let statistics = pair.rdma_statistics()?;
            Ok::<_, Error>(
                statistics.map_or([0; 2], |it| [it.zero_copy_bytes, it.failed_registrations]),
            )
        };
        let before = counts()?;
        let mut streamed_bytes = 0;
        let (window_us, _) = timing::time(pair, budget, 1, |_| {
            streamed_bytes += window * self.bytes;
            end.stream()
        })?;
        let after = counts()?;
        let mut grown = [after[0] - before[0], after[1] - before[1]];
        pair.allreduce(&mut grown, Max)?;
        end.check().map_err(named)?;
        Ok(Row {
            path: self.name,
            memory: self.memory,
            bytes: self.bytes,
            latency_us: round_trip_us / 2.0,
            gbit_per_s: (window * self.bytes) as f64 * 8e-3 / window_us,
            rated_gbit_per_s,
            zero_copy_share: (grown[0] as f64 / streamed_bytes as f64).min(1.0),
            failed_registrations: grown[1],
        })
    }
}
