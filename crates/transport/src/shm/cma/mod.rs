//! Shared memory's get: cross-memory attach (CMA), a single copy by the kernel from another rank's buffer.
//!
//! It needs the right to trace that rank. Wherever it fails, for that or any other reason, the message comes as frames.
//! A sender that is polling writes half of the message while the receiver reads the other half.

mod costs;
mod process;
mod shared;

use std::time::{Duration, Instant};

use rmpi_control::message::Volume;
use rustc_hash::FxHashMap;

use self::costs::{Costs, Method};
pub use self::process::{Cookie, Process};
use self::shared::Help;
pub use self::shared::Shared;
use super::copy_in::cost;
use crate::cache::Cache;
use crate::span::RawSpanMut;
use crate::topology::Topology;
use crate::tuning::{CMA_MIN_BYTES, CMA_PID_TRUSTED, cma_handicap_percent, cma_receivers_share};

/// Looks at a helper's progress before the receiver starts to nap: about a millisecond's worth.
const EAGER_LOOKS: u32 = 4096;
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

/// Times a message that comes through bounce buffers, from the get that was declined to its last byte.
struct Stopwatch {
    class: Class,
    start: Instant,
    bytes: usize,
    bytes_left: usize,
}

/// One rank's side of CMA. Dropping it fences the other ranks' reads.
pub struct Cma {
    rank: usize,
    cache: Cache,
    is_oversubscribed: bool,
    /// `RMPI_KERNEL_COPY`. Unset, the costs decide.
    setting: Option<bool>,
    shared: &'static Shared,
    neighbours: FxHashMap<usize, Neighbour>,
    /// Sends whose memory is registered for a neighbour to read.
    sources: usize,
    costs: FxHashMap<Class, Costs>,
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
            costs: FxHashMap::default(),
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

    /// Fills `target` from an address of `peer`, unless that fails or is the slower method. Says whether it did.
    /// Speed does not count if the message [`is_unattended`](crate::Claim). `wake_peer` is called if the peer can help.
    pub fn get(
        &mut self,
        peer: usize,
        address: u64,
        target: RawSpanMut,
        is_unattended: bool,
        wake_peer: impl FnOnce(),
    ) -> bool {
        let start = Instant::now();
        let Some((process, shared)) = self.confirm(peer, start) else {
            return false;
        };
        let bytes = target.len();
        let class = Class {
            peer,
            length_bits: bytes.max(1).ilog2(),
            is_exchange: self.sources > 0,
        };
        if self.setting.is_none()
            && !is_unattended
            && self.costs.entry(class).or_default().choose() == Method::BounceBuffers
        {
            self.stopwatch.get_or_insert(Stopwatch {
                class,
                start,
                bytes,
                bytes_left: bytes,
            });
            return false;
        }

        let share = cma_receivers_share(bytes);
        let rest = target.part(share..bytes);
        let help = Help {
            rank: self.rank as u64,
            source: address.wrapping_add(share as u64),
            target: rest.as_ptr().expose_provenance() as u64,
            bytes: rest.len() as u64,
        };
        // In an exchange the sender has a message of its own to read, and without a core it would only hold this up.
        let is_busy = class.is_exchange || self.is_oversubscribed;
        let is_read = if !is_busy && shared.ask(help) {
            wake_peer();
            let has_share = process.read(address, target.part(0..share));
            let has_rest = await_help(shared, process) || process.read(help.source, rest);
            has_share && has_rest
        } else {
            process.read(address, target)
        };
        if !is_read || shared.is_fenced() {
            return false;
        }

        shared.count_read(bytes);
        let time = start.elapsed();
        if let Some(costs) = self.costs.get_mut(&class) {
            let handicap = cma_handicap_percent(bytes, self.cache, is_busy);
            costs.record(Method::Cma, cost(time, bytes) * handicap / 100);
        }
        // The message that is being timed must not pay for this one.
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.start += time;
        }
        true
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
            self.costs
                .entry(stopwatch.class)
                .or_default()
                .record(Method::BounceBuffers, cost);
            self.stopwatch = None;
        }
    }

    /// Writes a part of one of this rank's messages, if its receiver asks for that.
    #[inline(always)]
    pub fn help_readers(&mut self) {
        if self.sources > 0 {
            self.serve();
        }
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
                // SAFETY: the receiver stays in `get`, and leaves `target` alone, until it has collected the outcome.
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

/// Ends a request for help, and says whether the sender has written its part. It waits only for a system call that the
/// sender has begun, and which is as long as the receiver's own was.
fn await_help(shared: &Shared, sender: Process) -> bool {
    for looks in 0u32.. {
        match shared.collect() {
            Some(is_written) => return is_written,
            None if looks < EAGER_LOOKS => std::thread::yield_now(),
            None if sender.is_gone() => break,
            None => std::thread::sleep(NAP),
        }
    }
    false
}

impl Drop for Cma {
    fn drop(&mut self) {
        self.shared.fence();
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

    /// What rank 0 gets of a message of sevens, if the get counts.
    fn get(reader: &mut Cma, wake_peer: impl FnOnce()) -> Option<Vec<u8>> {
        let source = vec![7u8; BYTES];
        let mut target = vec![0u8; BYTES];
        // SAFETY: the span is not used after the get.
        let span = unsafe { SpanMut::of(&mut target) };
        reader
            .get(
                1,
                source.as_ptr().expose_provenance() as u64,
                span,
                false,
                wake_peer,
            )
            .then_some(target)
    }

    #[test]
    fn a_message_comes_whole_with_or_without_help() {
        let [mut reader, mut sender] = pair(|process| process);
        sender.add_source();
        assert_eq!(get(&mut reader, || {}), Some(vec![7; BYTES]));
        assert_eq!(
            get(&mut reader, || sender.help_readers()),
            Some(vec![7; BYTES])
        );
        assert!(
            matches!(sender.neighbours[&0].trust, Trust::Confirmed(_)),
            "the sender has helped"
        );
        sender.neighbours.clear();
        assert_eq!(
            get(&mut reader, || sender.help_readers()),
            Some(vec![7; BYTES]),
            "the help has failed"
        );
        assert_eq!(
            (sender.volume().messages, sender.volume().bytes),
            (3, 3 * BYTES as u64)
        );
    }

    #[test]
    fn a_fenced_rank_is_not_believed() {
        let [mut reader, sender] = pair(|process| process);
        assert_eq!(get(&mut reader, || drop(sender)), None);
    }

    #[test]
    fn a_stranger_with_the_same_id_is_left_alone() {
        let [mut reader, _sender] = pair(|mut process| {
            process.cookie = 12;
            process
        });
        assert_eq!(
            get(&mut reader, || panic!("nothing is asked of a stranger")),
            None
        );
    }

    #[test]
    fn an_address_that_is_not_mapped_is_only_a_failure() {
        let [mut reader, _sender] = pair(|process| process);
        let mut target = [0u8; 8];
        // SAFETY: the span is not used after the get.
        assert!(!reader.get(1, 8, unsafe { SpanMut::of(&mut target) }, false, || {}));
        assert!(get(&mut reader, || {}).is_some());
    }

    #[test]
    fn a_reader_does_not_wait_for_a_helper_that_was_killed() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let mut process = Cookie::new(0).process();
        process.pid = child.id() as i32;
        let shared = Shared::default();
        assert!(shared.ask(Help {
            rank: 0,
            source: 0,
            target: 0,
            bytes: 0
        }));
        shared.serve(|_| {
            assert!(!await_help(&shared, process));
            false
        });
    }
}
