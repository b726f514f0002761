//! Ranks that use the transport alone, in simulated time, and check every byte.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::gate::Secret;
use rmpi_control::message::Summary;
use rmpi_control::settings::VerbsMode;
use slab::Slab;

use super::adapter::Adapter;
use super::fabric::{Fabric, Model, Node, to_vec};
use super::models::verbs;
use crate::frame::{Event, Header, Payload};
use crate::progress::Network;
use crate::rma::{Attempt, Claim, Memory, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::VERBS_EAGER_BYTES;
use crate::verbs::state::{Job, Verbs};
use crate::{MIN_EAGER_BYTES, Transport};

/// What a frame is, in its header's label. Its first field is a place in the noise, or for a FIN the region.
const FRAGMENT: u32 = 0;
const RTS: u32 = 1;
const FIN: u32 = 2;

pub struct Cluster {
    pub fabric: Arc<Mutex<Fabric>>,
    pub ranks: Vec<Rank>,
    /// The bytes that messages are cut from.
    noise: Vec<u8>,
    /// What each rank has yet to get from each other, in order.
    expected: BTreeMap<(usize, usize), VecDeque<Range<usize>>>,
}

pub struct Rank {
    pub verbs: Verbs<Adapter>,
    unsent: BTreeMap<usize, VecDeque<Range<usize>>>,
    /// Its regions and zero-copy frames that peers are not done with.
    pub open_sends: usize,
    /// The place in the noise of each get, and its memory.
    gets: Slab<(usize, Vec<u8>)>,
    /// While it computes, only its progress thread runs.
    pub computes_until: Duration,
}

fn header(label: u32, field: usize) -> Header {
    Header {
        label,
        fields: [field as u64, 0, 0],
        ..Header::default()
    }
}

impl Rank {
    /// Starts to take `bytes` from `start`, in place or not.
    fn claim(
        gets: &mut Slab<(usize, Vec<u8>)>,
        random: &mut Rng,
        start: usize,
        bytes: usize,
    ) -> Claim {
        let mut memory = vec![0; bytes];
        // SAFETY: the vector is left alone until its get is done.
        let target = unsafe { RawSpanMut::of(&mut memory) };
        Claim {
            bytes,
            target: (random.u8(..3) > 0).then_some(target),
            token: gets.insert((start, memory)),
            is_unattended: false,
        }
    }

    /// Sends some of a message, and says whether there was room.
    fn send(&mut self, noise: &[u8], to: usize, message: &mut Range<usize>) -> Option<()> {
        // SAFETY: the noise outlives every rank's device, and never changes.
        let data = unsafe { RawSpan::of(&noise[message.clone()]) };
        let verbs = &mut self.verbs;
        let fragment = header(FRAGMENT, message.start);
        if data.len() > VERBS_EAGER_BYTES {
            let region = verbs.register(to, Memory::Source(data)).unwrap();
            let body = bytemuck::bytes_of(&region).into();
            let sent = verbs.send(to, &header(RTS, message.start), body).unwrap();
            if sent.is_none() {
                verbs.deregister(to, region.id);
                return None;
            }
        } else {
            let attempt = (data.len() > MIN_EAGER_BYTES)
                .then(|| verbs.send_zero_copy(to, &fragment, data, 0).unwrap());
            match attempt {
                Some(Attempt::Ok(())) => {}
                Some(Attempt::Full) => return None,
                _ => {
                    message.start += verbs
                        .send(to, &fragment, Payload::Contiguous(data))
                        .unwrap()?;
                    return Some(());
                }
            }
        }
        self.open_sends += 1;
        message.start = message.end;
        Some(())
    }
}

impl Cluster {
    /// The ranks that `pins` names keep the noise registered, if their limit allows. A cache would make a run depend on
    /// where the allocator puts things.
    pub fn new(
        random: &mut Rng,
        models: Vec<Model>,
        mode: VerbsMode,
        rc_limit: usize,
        loss: f64,
        pins: impl Fn(usize) -> bool,
    ) -> Self {
        let size = models.len();
        let fabric = Fabric::new(random.u64(..), loss, models);
        let secret = Secret {
            stream_key: [0; 16],
            datagram_key: random.u64(..),
            fabric_seed: random.u64(..),
        };
        let rank = |rank: usize| {
            let timed = fabric.clone();
            let job = Job {
                rank,
                size,
                secret,
                mode,
                rc_limit,
                cache_veto: Some("the test has none"),
                port: "sim0:1".into(),
            };
            Rank {
                verbs: verbs(&fabric, job, Box::new(move || timed.lock().unwrap().now)),
                unsent: BTreeMap::new(),
                open_sends: 0,
                gets: Slab::new(),
                computes_until: Duration::ZERO,
            }
        };
        let mut ranks: Vec<Rank> = (0..size).map(rank).collect();
        let addresses: Vec<_> = ranks.iter().map(|rank| rank.verbs.address()).collect();
        let mut noise = vec![0; 1 << 20];
        random.fill(&mut noise);
        for (index, rank) in ranks.iter_mut().enumerate() {
            let addresses = addresses.clone();
            rank.verbs.look_up = Box::new(move |rank| Ok(addresses[rank]));
            if pins(index) {
                // SAFETY: the noise outlives the device, and is only read.
                let _ = rank.verbs.pin(unsafe { RawSpanMut::of(&mut noise) });
            }
        }
        Self {
            fabric,
            ranks,
            noise,
            expected: BTreeMap::new(),
        }
    }

    pub fn plan(&mut self, random: &mut Rng, from: usize, to: usize, len: usize) {
        let start = random.usize(..=self.noise.len() - len);
        let message = start..start + len;
        let unsent = self.ranks[from].unsent.entry(to).or_default();
        unsent.push_back(message.clone());
        let expected = self.expected.entry((from, to)).or_default();
        expected.push_back(message);
    }

    pub fn send(&mut self, from: usize) {
        let rank = &mut self.ranks[from];
        let mut unsent = std::mem::take(&mut rank.unsent);
        unsent.retain(|&to, messages| {
            while let Some(message) = messages.front_mut()
                && rank.send(&self.noise, to, message).is_some()
            {
                if Range::is_empty(message) {
                    messages.pop_front();
                }
            }
            !messages.is_empty()
        });
        rank.unsent = unsent;
    }

    /// Polls once, checks what comes, and says whether anything did.
    fn receive(&mut self, random: &mut Rng, to: usize) -> bool {
        let Rank {
            verbs,
            open_sends,
            gets,
            ..
        } = &mut self.ranks[to];
        let mut has_news = false;
        let mut regions = Vec::new();
        let mut finished = Vec::new();
        let mut take = |from: usize, header: &Header, bytes: usize| {
            let queue = self
                .expected
                .get_mut(&(from, to))
                .expect("nothing comes twice");
            let start = queue[0].start;
            assert_eq!(header.fields[0] as usize, start, "frames keep their order");
            queue[0].start += bytes;
            if queue[0].is_empty() && queue.pop_front().is_some() && queue.is_empty() {
                self.expected.remove(&(from, to));
            }
            start
        };
        let mut sink = |event: Event| {
            has_news = true;
            match event {
                Event::Frame {
                    peer,
                    header,
                    payload,
                } => match header.label {
                    FRAGMENT => {
                        let start = take(peer, header, payload.len());
                        assert!(self.noise[start..].starts_with(&to_vec(payload)));
                    }
                    RTS => {
                        let region: Region = payload.read(0);
                        regions.push((peer, region, take(peer, header, region.bytes as usize)));
                    }
                    _ => finished.push((peer, header.fields[0] as u32)),
                },
                Event::ZeroCopyFrame {
                    peer,
                    header,
                    bytes,
                    claim,
                } if random.u8(..4) > 0 => {
                    *claim = Some(Rank::claim(gets, random, take(peer, header, bytes), bytes));
                }
                Event::GetData {
                    token,
                    offset,
                    bytes,
                } => bytes.copy_into(&mut gets[token].1[offset..]),
                Event::GetDone(token) => {
                    let (start, memory) = gets.remove(token);
                    assert!(
                        self.noise[start..].starts_with(&memory),
                        "a get has the wrong data"
                    );
                }
                Event::PutDone(_) => *open_sends -= 1,
                Event::ZeroCopyFrame { .. } | Event::Progress => {}
            }
            ControlFlow::Continue(())
        };
        verbs.poll(&mut sink).unwrap();
        for (peer, region, start) in regions {
            let claim = Rank::claim(gets, random, start, region.bytes as usize);
            let fin = header(FIN, region.id as usize);
            assert!(verbs.get(peer, region, claim, &fin).unwrap().is_some());
        }
        for (peer, id) in finished {
            verbs.deregister(peer, id);
            *open_sends -= 1;
        }
        has_news
    }

    pub fn now(&self) -> Duration {
        self.fabric.lock().unwrap().now
    }

    /// Whether everything has arrived, as far as the receivers know.
    pub fn has_arrived(&self) -> bool {
        self.expected.is_empty() && self.ranks.iter().all(|rank| rank.gets.is_empty())
    }

    /// Runs until everything has arrived and every send has ended.
    pub fn run(&mut self, random: &mut Rng) {
        self.run_until(random, |it| {
            it.has_arrived() && it.ranks.iter().all(|rank| rank.open_sends == 0)
        });
        for rank in &self.ranks {
            assert_eq!(rank.verbs.registry.references(), 0);
        }
        assert_eq!(
            self.most(|node| node.not_ready),
            0,
            "credits keep a receive posted"
        );
    }

    /// A rank that has sent and received all its own never polls again.
    pub fn run_until(&mut self, random: &mut Rng, is_over: impl Fn(&Self) -> bool) {
        let mut step = Duration::ZERO;
        let limit = self.now() + Duration::from_secs(3600);
        while !is_over(self) {
            {
                let mut fabric = self.fabric.lock().unwrap();
                fabric.advance(step);
                // Another job's datagram, with the right Q_Key by chance.
                let victim = &self.ranks[random.usize(..self.ranks.len())].verbs;
                let garbage = self.noise[random.usize(..1000)..][..random.usize(..200)].to_vec();
                fabric.transmit(
                    victim.job.rank,
                    victim.address().queue_number,
                    victim.job.qkey(),
                    garbage,
                );
            }
            let now = self.now();
            assert!(now < limit, "{} streams are stuck", self.expected.len());
            let awaiting: BTreeSet<usize> = self.expected.keys().map(|(_, to)| *to).collect();
            step = (step + Duration::from_micros(100)).min(Duration::from_millis(5));
            for index in 0..self.ranks.len() {
                let rank = &mut self.ranks[index];
                if random.u16(..300) == 0 {
                    let pause = Duration::from_millis(random.u64(..200));
                    rank.computes_until = rank.computes_until.max(now + pause);
                }
                let has_finished = rank.unsent.is_empty()
                    && rank.open_sends == 0
                    && rank.gets.is_empty()
                    && !awaiting.contains(&index);
                if now < rank.computes_until || has_finished {
                    rank.verbs.advance().unwrap();
                    continue;
                }
                while self.receive(random, index) {
                    step = Duration::from_micros(10);
                }
                self.send(index);
            }
        }
    }

    pub fn most(&self, measure: impl Fn(&Node) -> usize) -> usize {
        let fabric = self.fabric.lock().unwrap();
        fabric.nodes.iter().map(measure).max().unwrap()
    }

    pub fn summary(&self, rank: usize) -> Summary {
        let mut summary = Summary::default();
        self.ranks[rank].verbs.summarize(&mut summary);
        summary
    }
}
