//! Tests of the transport alone, in simulated time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::gate::Secret;
use rmpi_control::message::Summary;
use rmpi_control::ports::LOCKED_BYTES;
use rmpi_control::settings::{Settings, VerbsMode};

use super::adapter::{self, Adapter, Fabric};
use super::models::{Setup, model, verbs};
use crate::Transport;
use crate::frame::{Event, Header, Payload};
use crate::progress::Network;
use crate::rma::{Attempt, Memory, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::VERBS_EAGER_BYTES;
use crate::verbs::addressing::Address;
use crate::verbs::registry::Purpose;
use crate::verbs::state::{Job, Verbs};

struct Cluster {
    fabric: Arc<Mutex<Fabric>>,
    ranks: Vec<Rank>,
    /// The bytes that messages are cut from.
    noise: Vec<u8>,
    /// What each rank has yet to get from each other, in order.
    expected: BTreeMap<(usize, usize), VecDeque<Message>>,
}

struct Rank {
    verbs: Verbs<Adapter>,
    unsent: BTreeMap<usize, VecDeque<Message>>,
    puts: usize,
    /// While it computes, only its progress thread runs.
    computes_until: Duration,
}

#[derive(Clone)]
struct Message {
    bytes: std::ops::Range<usize>,
    /// Where a long one is written, after which an empty frame announces it.
    target: Option<(Region, Arc<Mutex<Vec<u8>>>)>,
    written: usize,
}

impl Cluster {
    fn new(
        random: &mut Rng,
        setup: Setup,
        size: usize,
        mode: VerbsMode,
        rc_limit: usize,
        loss: f64,
    ) -> Self {
        let models = (0..size).map(|index| model(setup, index, random)).collect();
        let fabric = Fabric::new(random.u64(..), loss, models);
        let secret = Secret {
            stream_key: [0; 16],
            datagram_key: random.u64(..),
            fabric_seed: random.u64(..),
        };
        let rank = |rank: usize| {
            let timed = fabric.clone();
            let verbs = verbs(
                &fabric,
                Job {
                    rank,
                    size,
                    secret,
                    mode,
                    rc_limit,
                    port: "sim0:1".into(),
                },
                Box::new(move || timed.lock().unwrap().now),
            );
            Rank {
                verbs,
                unsent: BTreeMap::new(),
                puts: 0,
                computes_until: Duration::ZERO,
            }
        };
        let mut ranks: Vec<Rank> = (0..size).map(rank).collect();
        let addresses: Vec<Address> = ranks.iter().map(|rank| rank.verbs.local.address).collect();
        ranks
            .iter_mut()
            .for_each(|rank| rank.verbs.set_addresses(addresses.clone()).unwrap());
        let mut noise = vec![0; 1 << 20];
        random.fill(&mut noise);
        Self {
            fabric,
            ranks,
            noise,
            expected: BTreeMap::new(),
        }
    }

    fn plan(&mut self, random: &mut Rng, from: usize, to: usize, len: usize) {
        let start = random.usize(..=self.noise.len() - len);
        let mut message = Message {
            bytes: start..start + len,
            target: None,
            written: 0,
        };
        if len > VERBS_EAGER_BYTES {
            let mut memory = vec![0u8; len];
            // SAFETY: the message keeps the vector until its region is deregistered.
            let target = Memory::Target(unsafe { RawSpanMut::of(&mut memory) });
            let receiver = &mut self.ranks[to].verbs;
            if receiver.may_connect(from)
                && let Attempt::Ok(region) = receiver.register(from, target)
            {
                message.target = Some((region, Arc::new(memory.into())));
            }
            message.bytes.end = start
                + message
                    .target
                    .as_ref()
                    .map_or(1000, |(region, _)| region.bytes as usize);
        }
        self.ranks[from]
            .unsent
            .entry(to)
            .or_default()
            .push_back(message.clone());
        self.expected
            .entry((from, to))
            .or_default()
            .push_back(message);
    }

    fn send(&mut self, from: usize) {
        let Rank {
            verbs,
            unsent,
            puts,
            ..
        } = &mut self.ranks[from];
        unsent.retain(|&to, messages| {
            while let Some(message) = messages.front_mut() {
                // SAFETY: the noise outlives every rank's device, and never changes.
                let rest = unsafe { RawSpan::of(&self.noise[message.bytes.clone()]) };
                if let Some((region, _)) = message.target.as_ref().filter(|_| !rest.is_empty()) {
                    match verbs
                        .put(to, rest, region.from_offset(message.written), 0)
                        .unwrap()
                    {
                        Attempt::Ok(len) => {
                            message.bytes.start += len;
                            message.written += len;
                            *puts += 1;
                        }
                        Attempt::Full => break,
                        Attempt::Unavailable => message.target = None,
                    }
                    continue;
                }
                let header = Header {
                    fields: [message.bytes.start as u64, message.written as u64, 0],
                    ..Header::default()
                };
                let Some(len) = verbs.send(to, &header, Payload::Contiguous(rest)).unwrap() else {
                    break;
                };
                message.bytes.start += len;
                message.written = 0;
                if message.bytes.is_empty() {
                    messages.pop_front();
                }
            }
            !messages.is_empty()
        });
    }

    /// Polls once, checks what comes, and says whether anything did.
    fn receive(&mut self, to: usize) -> bool {
        let (Rank { verbs, puts, .. }, mut regions, mut has_news) =
            (&mut self.ranks[to], Vec::new(), false);
        let mut check = |event: Event| {
            has_news = true;
            let Event::Frame {
                peer: from,
                header,
                payload,
            } = event
            else {
                return *puts -= 1;
            };
            let queue = self
                .expected
                .get_mut(&(from, to))
                .expect("nothing comes twice");
            let message = &mut queue[0];
            let written = header.fields[1] as usize;
            if let Some((region, memory)) = message.target.take() {
                assert!(
                    memory.lock().unwrap()[..written]
                        == self.noise[message.bytes.start..][..written],
                    "a write comes before the next frame"
                );
                regions.push((region.id, memory));
            }
            assert_eq!(
                header.fields[0] as usize,
                message.bytes.start + written,
                "frames keep their order"
            );
            // SAFETY: nothing writes to a receive slot during its event.
            let got = unsafe { payload.as_slice() };
            assert!(self.noise[message.bytes.start + written..].starts_with(got));
            message.bytes.start += written + payload.len();
            if message.bytes.is_empty() && queue.pop_front().is_some() && queue.is_empty() {
                self.expected.remove(&(from, to));
            }
        };
        verbs
            .poll(&mut |event| {
                check(event);
                ControlFlow::Continue(())
            })
            .unwrap();
        regions
            .into_iter()
            .for_each(|(id, _)| verbs.deregister(0, id));
        has_news
    }

    /// Runs until everything has arrived. A rank that has sent and received all its own never polls again.
    fn run(&mut self, random: &mut Rng) {
        let mut step = Duration::ZERO;
        while !self.expected.is_empty() || self.ranks.iter().any(|rank| rank.puts > 0) {
            let now = {
                let mut fabric = self.fabric.lock().unwrap();
                fabric.advance(step);
                // Another job's datagram, with the right Q_Key by chance.
                let victim = &self.ranks[random.usize(..self.ranks.len())].verbs;
                let garbage = self.noise[random.usize(..1000)..][..random.usize(..200)].to_vec();
                fabric.transmit(
                    victim.job.rank,
                    victim.local.address.queue_number,
                    victim.job.qkey(),
                    garbage,
                );
                fabric.now
            };
            assert!(
                now < Duration::from_secs(3600),
                "{} streams are stuck",
                self.expected.len()
            );
            let awaiting: std::collections::HashSet<usize> =
                self.expected.keys().map(|(_, to)| *to).collect();
            step = (step + Duration::from_micros(100)).min(Duration::from_millis(5));
            for index in 0..self.ranks.len() {
                let rank = &mut self.ranks[index];
                if random.u16(..300) == 0 {
                    rank.computes_until = now + Duration::from_millis(random.u64(..200));
                }
                if now < rank.computes_until
                    || rank.unsent.is_empty() && rank.puts == 0 && !awaiting.contains(&index)
                {
                    rank.verbs.advance().unwrap();
                    continue;
                }
                while self.receive(index) {
                    step = Duration::from_micros(10);
                }
                self.send(index);
            }
        }
    }

    fn most(&self, measure: impl Fn(&adapter::Node) -> usize) -> usize {
        self.fabric
            .lock()
            .unwrap()
            .nodes
            .iter()
            .map(measure)
            .max()
            .unwrap()
    }
}

#[test]
fn everything_arrives_in_order_with_up_to_a_fifth_lost() {
    let mut total = Summary::default();
    for seed in 0..360 {
        let random = &mut Rng::with_seed(seed);
        let setup = Setup::ALL[seed as usize % 3];
        let mode = [
            VerbsMode::Hybrid,
            VerbsMode::Hybrid,
            VerbsMode::Rc,
            VerbsMode::Ud,
        ][seed as usize % 4];
        let size = random.usize(2..7);
        let rc_limit = random.usize(..4);
        let loss = [0.0, 0.01, 0.05, 0.1, 0.2][seed as usize % 5];
        println!(
            "seed {seed}: {setup:?}, {mode:?}, {size} ranks, at most {rc_limit} connections, loss {loss}"
        );
        let mut cluster = Cluster::new(random, setup, size, mode, rc_limit, loss);
        for _ in 0..2 {
            for _ in 0..150 {
                let from = random.usize(..size);
                let longest = [100, 100, 5000, 20_000][random.usize(..4)];
                let to = (from + random.usize(1..size)) % size;
                let len = if random.u8(..20) == 0 {
                    400_000
                } else {
                    random.usize(..longest)
                };
                cluster.plan(random, from, to, len);
            }
            cluster.run(random);
        }
        assert!(
            mode != VerbsMode::Hybrid || cluster.most(|node| node.most_connections) <= rc_limit
        );
        assert!(
            cluster.most(|node| node.locked_bytes) <= LOCKED_BYTES,
            "every chunk is deregistered"
        );
        cluster
            .ranks
            .iter()
            .for_each(|rank| rank.verbs.summarize(&mut total));
    }
    assert!(
        total.connections > 1000 && total.resends > 10_000,
        "{} {}",
        total.connections,
        total.resends
    );
}

#[test]
fn no_rank_of_1024_passes_the_cap_or_locks_more() {
    let random = &mut Rng::with_seed(1);
    let size = 1024;
    let cap = Settings::default().rc_limit;
    let mut cluster = Cluster::new(
        random,
        Setup::VirtualFunctions,
        size,
        VerbsMode::Hybrid,
        cap,
        0.01,
    );
    // Everyone talks enough to earn a connection, with rank 0 all at once, and with a neighbour.
    for rank in 1..size {
        for (from, to) in [(rank, 0), (0, rank), (rank, rank ^ 1)] {
            (0..70).for_each(|_| cluster.plan(random, from, to, 8));
        }
    }
    cluster.run(random);
    assert_eq!(cluster.most(|node| node.most_connections), cap);
    assert!(cluster.most(|node| node.locked_bytes) <= LOCKED_BYTES);
}

#[test]
fn pinned_memory_is_written_whole_and_registered_once() {
    let random = &mut Rng::with_seed(2);
    let mut cluster = Cluster::new(random, Setup::Roce, 2, VerbsMode::Rc, 1, 0.0);
    cluster.fabric.lock().unwrap().models[0]
        .attributes
        .lock_limit = None;
    // SAFETY: the noise outlives the device, and is only read.
    let noise = unsafe { RawSpanMut::of(&mut cluster.noise) };
    cluster.ranks[0].verbs.pin(noise).unwrap();
    let Verbs {
        registry, endpoint, ..
    } = &mut cluster.ranks[0].verbs;
    let Attempt::Ok(chunk) = registry.acquire(
        &mut endpoint.device,
        noise.span().part(5..9000),
        Purpose::Put,
    ) else {
        panic!("pinned memory needs no budget");
    };
    assert_eq!(
        Some(chunk.keys.handle),
        registry.pinned_keys(noise.span()).map(|keys| keys.handle)
    );
    registry.unpin(&mut endpoint.device, noise.span());
    assert!(registry.pinned_keys(noise.span()).is_none());
}
