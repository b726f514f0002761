//! Shared memory's read: cross-memory attach (CMA), a single copy by the kernel from another rank's buffer.
//!
//! It needs the right to trace that rank. Wherever it fails, for that or any other reason, the message comes as frames.
//! A sender that is polling writes half of the message while the receiver reads the other half.

mod process;
mod shared;
mod timings;

use std::time::{Duration, Instant};

use rmpi_control::message::Volume;
use rustc_hash::FxHashMap;

pub use self::process::{Cookie, Process};
use self::shared::Help;
pub use self::shared::Shared;
use self::timings::{Method, Timings};
use super::copy_in::cost;
use crate::cpu_cache::Cache;
use crate::frame::Event;
use crate::remote::{Costs, Start};
use crate::span::RawSpanMut;
use crate::topology::Topology;
use crate::tuning::{CMA_MIN_BYTES, CMA_PID_TRUSTED, cma_handicap_percent, cma_receivers_share};

/// The pause between looks at a sender that is writing its half. It does not say when it has finished.
const NAP: Duration = Duration::from_micros(50);

struct Neighbour {
    process: Process,
    shared: &'static Shared,
    trust: Trust,
}

#[derive(Clone, Copy)]
enum Trust {
    Untried,
    /// Its PID cookie was found at this time.
    Confirmed(Instant),
    Refused,
}

/// Messages that are likely to cost the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    peer: usize,
    length_bits: u32,
    /// Whether this rank is sending too.
    is_exchange: bool,
}

/// Times a message that comes through bounce buffers, from its quote to its last byte.
struct Stopwatch {
    class: Class,
    start: Instant,
    bytes: usize,
    bytes_left: usize,
}

/// A read that has begun.
struct Read {
    token: usize,
    class: Class,
    start: Instant,
    bytes: usize,
    process: Process,
    shared: &'static Shared,
    /// Whether the reader's own part has come.
    has_share: bool,
    /// The part that the sender is asked to write, and its address there.
    rest: Option<(RawSpanMut, u64)>,
}

/// One rank's side of CMA. Dropping it closes this rank's memory to the others.
pub struct Cma {
    rank: usize,
    cache: Cache,
    is_oversubscribed: bool,
    /// `RMPI_KERNEL_COPY`. Unset, the costs decide.
    setting: Option<bool>,
    shared: &'static Shared,
    neighbours: FxHashMap<usize, Neighbour>,
    /// How many spans are exposed for a neighbour to read.
    sources: usize,
    timings: FxHashMap<Class, Timings>,
    /// The read whose sender is still writing its half.
    pending: Option<Read>,
    stopwatch: Option<Stopwatch>,
    _cookie: Cookie,
}

impl Cma {
    pub fn new(
        topology: &Topology,
        setting: Option<bool>,
        shared: &'static Shared,
        cookie: Cookie,
    ) -> Self {
        Self {
            rank: topology.rank,
            cache: topology.cache,
            is_oversubscribed: topology.is_oversubscribed,
            setting,
            shared,
            neighbours: FxHashMap::default(),
            sources: 0,
            timings: FxHashMap::default(),
            pending: None,
            stopwatch: None,
            _cookie: cookie,
        }
    }

    pub fn add_neighbour(&mut self, rank: usize, process: Process, shared: &'static Shared) {
        self.neighbours.insert(
            rank,
            Neighbour {
                process,
                shared,
                trust: Trust::Untried,
            },
        );
    }

    /// Whether a message of this length to or from `peer` is worth a try.
    #[inline]
    pub fn suits(&self, peer: usize, bytes: usize) -> bool {
        bytes >= CMA_MIN_BYTES && peer != self.rank && self.setting != Some(false)
    }

    pub fn add_source(&mut self) {
        self.sources += 1;
    }

    pub fn remove_source(&mut self) {
        self.sources -= 1;
    }

    /// The neighbour `peer`, if the kernel lets this rank copy from and to it.
    fn confirm(&mut self, peer: usize, now: Instant) -> Option<(Process, &'static Shared)> {
        let neighbour = self.neighbours.get_mut(&peer)?;
        match neighbour.trust {
            Trust::Refused => return None,
            Trust::Confirmed(time) if now.duration_since(time) < CMA_PID_TRUSTED => {}
            _ if neighbour.process.has_cookie() => neighbour.trust = Trust::Confirmed(now),
            _ => {
                tracing::debug!(
                    rank = self.rank,
                    peer,
                    "the kernel does not copy between these ranks"
                );
                neighbour.trust = Trust::Refused;
                return None;
            }
        }
        Some((neighbour.process, neighbour.shared))
    }

    fn class(&self, peer: usize, bytes: usize) -> Class {
        Class {
            peer,
            length_bits: bytes.max(1).ilog2(),
            is_exchange: self.sources > 0,
        }
    }

    /// In an exchange the sender has a message of its own to read, and without a core it would only hold a read up.
    fn is_sender_busy(&self, class: Class) -> bool {
        class.is_exchange || self.is_oversubscribed
    }

    /// What such messages have cost lately. If frames are cheaper, it times the next that come from `peer`.
    pub fn costs(&mut self, peer: usize, bytes: usize) -> Costs {
        let class = self.class(peer, bytes);
        let [by_reads, by_frames] = match self.setting {
            Some(_) => [0, 1],
            None => self.timings.entry(class).or_default().quote(),
        };
        let costs = Costs {
            by_frames,
            by_reads,
            part_bytes: bytes,
        };
        if !costs.favour_reads() {
            self.stopwatch.get_or_insert_with(|| Stopwatch {
                class,
                start: Instant::now(),
                bytes,
                bytes_left: bytes,
            });
        }
        costs
    }

    /// Fills `target` from an address of `peer`. `wake_peer` is called if the peer can help.
    pub fn read(
        &mut self,
        peer: usize,
        address: u64,
        target: RawSpanMut,
        token: usize,
        wake_peer: impl FnOnce(),
    ) -> Start {
        // The sender's half is about to end, and then it can help with this read too.
        if self
            .pending
            .as_ref()
            .is_some_and(|it| it.class.peer == peer)
        {
            return Start::Full;
        }
        let start = Instant::now();
        let Some((process, shared)) = self.confirm(peer, start) else {
            return Start::Refused;
        };
        let bytes = target.len();
        let class = self.class(peer, bytes);
        let share = cma_receivers_share(bytes);
        let rest = target.part(share..bytes);
        let help = Help {
            rank: self.rank as u64,
            source: address.wrapping_add(share as u64),
            target: rest.as_ptr().expose_provenance() as u64,
            bytes: rest.len() as u64,
        };
        let has_asked = !self.is_sender_busy(class) && self.pending.is_none() && shared.ask(help);
        if has_asked {
            wake_peer();
        }
        let own = target.part(0..if has_asked { share } else { bytes });
        self.finish(Read {
            token,
            class,
            start,
            bytes,
            process,
            shared,
            has_share: process.read(address, own),
            rest: has_asked.then_some((rest, help.source)),
        })
    }

    /// Makes a `copy` to or from `peer` that needs nothing of it.
    pub fn copy_alone(&mut self, peer: usize, copy: impl FnOnce(Process) -> bool) -> Start {
        let is_allowed = self.setting != Some(false);
        match is_allowed
            .then(|| self.confirm(peer, Instant::now()))
            .flatten()
        {
            Some((process, shared)) if copy(process) && !shared.is_closed() => Start::Done,
            _ => Start::Refused,
        }
    }

    /// Ends `read`, unless its sender is writing. If the sender has not begun, this rank reads that half too.
    fn finish(&mut self, read: Read) -> Start {
        let has_rest = match read.rest {
            None => true,
            Some((rest, address)) => match read.shared.collect() {
                Some(is_written) => is_written || read.process.read(address, rest),
                None if read.is_sender_gone() => false,
                None => {
                    self.pending = Some(read);
                    return Start::Pending;
                }
            },
        };
        if !read.has_share || !has_rest || read.shared.is_closed() {
            return Start::Refused;
        }
        read.shared.count_read(read.bytes);
        let time = read.start.elapsed();
        let handicap =
            cma_handicap_percent(read.bytes, self.cache, self.is_sender_busy(read.class));
        if let Some(timings) = self.timings.get_mut(&read.class) {
            timings.record(Method::Cma, cost(time, read.bytes) * handicap / 100);
        }
        // The message that is being timed must not pay for this one.
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.start += time;
        }
        Start::Done
    }

    /// Notes that this much of a payload has come from `peer` through a queue or a bounce buffer.
    #[inline(always)]
    pub fn on_frame(&mut self, peer: usize, bytes: usize) {
        if self.stopwatch.is_some() {
            self.run_stopwatch(peer, bytes);
        }
    }

    #[inline(never)]
    fn run_stopwatch(&mut self, peer: usize, bytes: usize) {
        let Some(stopwatch) = self.stopwatch.as_mut().filter(|it| it.class.peer == peer) else {
            return;
        };
        stopwatch.bytes_left = stopwatch.bytes_left.saturating_sub(bytes);
        if stopwatch.bytes_left == 0 {
            let cost = cost(stopwatch.start.elapsed(), stopwatch.bytes);
            self.timings
                .entry(stopwatch.class)
                .or_default()
                .record(Method::BounceBuffers, cost);
            self.stopwatch = None;
        }
    }

    /// Writes half of a span if its reader asks for that, and ends this rank's own read if its other half has come.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Event<'static>> {
        if self.sources > 0 {
            self.serve();
        }
        self.pending.as_ref()?;
        self.finish_pending()
    }

    #[inline(never)]
    fn finish_pending(&mut self) -> Option<Event<'static>> {
        let read = self.pending.take()?;
        let token = read.token;
        match self.finish(read) {
            Start::Done => Some(Event::Read(token)),
            Start::Refused => Some(Event::ReadRefused(token)),
            Start::Pending | Start::Full => None,
        }
    }

    /// How long the rank may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        self.pending.as_ref().map(|_| NAP)
    }

    #[inline(never)]
    fn serve(&mut self) {
        self.shared.serve(
            |Help {
                 rank,
                 source,
                 target,
                 bytes,
             }| {
                let Some((process, _)) = self.confirm(rank as usize, Instant::now()) else {
                    return false;
                };
                // SAFETY: the reader leaves `target` alone until it has collected the outcome.
                unsafe { process.write(source, target, bytes as usize) }
            },
        );
    }

    /// What the other ranks have read from this one.
    pub fn volume(&self) -> Volume {
        let [messages, bytes] = self.shared.reads();
        Volume { messages, bytes }
    }
}

impl Read {
    /// A sender that was killed as it wrote never ends the request. Asking takes a system call, so a young read does not.
    fn is_sender_gone(&self) -> bool {
        self.start.elapsed() > CMA_PID_TRUSTED && self.process.is_gone()
    }
}

impl Drop for Cma {
    fn drop(&mut self) {
        self.shared.close();
        // The buffer is about to go back to the program, so the sender's system call must be over.
        if let Some(read) = &self.pending {
            while read.shared.collect().is_none() && !read.is_sender_gone() {
                std::thread::sleep(NAP);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::span::SpanMut;

    const BYTES: usize = 64 << 10;

    /// Ranks 0 and 1 as threads would have them. `disguise` changes what rank 0 is told of rank 1.
    fn pair(disguise: fn(Process) -> Process) -> [Cma; 2] {
        let shared: &'static [Shared; 2] = Box::leak(Box::default());
        let cookies = [Cookie::new(10), Cookie::new(11)];
        let processes = [cookies[0].process(), disguise(cookies[1].process())];
        let mut ranks = 0..;
        cookies.map(|cookie| {
            let rank = ranks.next().unwrap();
            let cache = Cache::new(0, None);
            let topology = Topology {
                has_shm: true,
                rank,
                node_of: [0; 2].into(),
                hosts: crate::topology::Hosts::new(1, |_| String::new()),
                is_oversubscribed: false,
                cache,
            };
            let mut cma = Cma::new(&topology, Some(true), &shared[rank], cookie);
            cma.add_neighbour(1 - rank, processes[1 - rank], &shared[1 - rank]);
            cma
        })
    }

    /// What rank 0 reads of a message of sevens, if the read counts.
    fn read(reader: &mut Cma, wake_peer: impl FnOnce()) -> Option<Vec<u8>> {
        let source = vec![7u8; BYTES];
        let mut target = vec![0u8; BYTES];
        // SAFETY: the span is not used after the read.
        let span = unsafe { SpanMut::of(&mut target) };
        let address = source.as_ptr().expose_provenance() as u64;
        (reader.read(1, address, span, 0, wake_peer) == Start::Done).then_some(target)
    }

    #[test]
    fn a_message_comes_whole_with_or_without_help() {
        let [mut reader, mut sender] = pair(|process| process);
        sender.add_source();
        assert_eq!(read(&mut reader, || {}), Some(vec![7; BYTES]));
        assert_eq!(read(&mut reader, || sender.serve()), Some(vec![7; BYTES]));
        assert!(
            matches!(sender.neighbours[&0].trust, Trust::Confirmed(_)),
            "the sender has helped"
        );
        sender.neighbours.clear();
        assert_eq!(
            read(&mut reader, || sender.serve()),
            Some(vec![7; BYTES]),
            "the help has failed"
        );
        assert_eq!(
            (sender.volume().messages, sender.volume().bytes),
            (3, 3 * BYTES as u64)
        );
    }

    #[test]
    fn a_closed_rank_is_not_believed() {
        let [mut reader, sender] = pair(|process| process);
        assert_eq!(read(&mut reader, || drop(sender)), None);
    }

    #[test]
    fn a_stranger_with_the_same_id_is_left_alone() {
        let [mut reader, _sender] = pair(|mut process| {
            process.cookie = 12;
            process
        });
        assert_eq!(
            read(&mut reader, || panic!("nothing is asked of a stranger")),
            None
        );
    }

    #[test]
    fn an_address_that_is_not_mapped_is_only_a_failure() {
        let [mut reader, _sender] = pair(|process| process);
        let mut target = [0u8; 8];
        // SAFETY: the span is not used after the read.
        let span = unsafe { SpanMut::of(&mut target) };
        assert_eq!(reader.read(1, 8, span, 0, || {}), Start::Refused);
        assert!(read(&mut reader, || {}).is_some());
    }

    /// Calls `meanwhile` with a reader whose sender has begun to write its half, and then lets the sender fail.
    fn while_sender_writes(meanwhile: impl FnOnce(&mut Cma)) -> (Cma, [Vec<u8>; 2]) {
        let [mut reader, sender] = pair(|process| process);
        let (source, mut target) = (vec![7u8; BYTES], vec![0u8; BYTES]);
        // SAFETY: the vector is returned with the reader, and its caller leaves it alone until the read has ended.
        let span = unsafe { SpanMut::of(&mut target) };
        let address = source.as_ptr().expose_provenance() as u64;
        let (shared, turn) = (sender.shared, &std::sync::Barrier::new(2));
        std::mem::forget(sender);
        std::thread::scope(|threads| {
            let stall = move || shared.serve(|_| [turn.wait(), turn.wait()].is_empty());
            let wake_peer = || drop((threads.spawn(stall), turn.wait()));
            assert_eq!(reader.read(1, address, span, 5, wake_peer), Start::Pending);
            meanwhile(&mut reader);
            turn.wait();
        });
        (reader, [source, target])
    }

    #[test]
    fn a_reader_does_not_wait_for_its_senders_half() {
        let (mut reader, [source, target]) = while_sender_writes(|reader| {
            assert!(reader.poll().is_none() && reader.timeout().is_some());
        });
        assert!(matches!(reader.poll(), Some(Event::Read(5))));
        assert_eq!(target, source);
    }

    #[test]
    fn a_read_fails_if_its_sender_is_killed_while_it_writes() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        while_sender_writes(|reader| {
            let read = reader.pending.as_mut().unwrap();
            read.process.pid = child.id() as i32;
            read.start -= 2 * CMA_PID_TRUSTED;
            assert!(matches!(reader.poll(), Some(Event::ReadRefused(5))));
        });
    }
}
