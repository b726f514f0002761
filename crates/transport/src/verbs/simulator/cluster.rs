//! Ranks that use the transport alone, in simulated time, and check every byte.

use std::collections::{BTreeMap, VecDeque};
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
use crate::remote::{Key, Memory, Registration, Start, Target};
use crate::span::{RawSpan, RawSpanMut};
use crate::verbs::port::Job;
use crate::verbs::transport::Verbs;
use crate::{MIN_EAGER_BYTES, Transport};

/// What a frame is, in its header's label. Its first field is a place in the noise, unless it gives a key back.
const FRAGMENT: u32 = 0;
const KEY: u32 = 1;
const KEY_BACK: u32 = 2;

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
    /// The keys that peers have yet to give back.
    pub exposed: usize,
    reads: Slab<Read>,
    /// The keys that it has yet to give back, and to whom.
    used_keys: Vec<(usize, Key)>,
    /// While it computes, it does not poll.
    pub computes_until: Duration,
}

struct Read {
    peer: usize,
    key: Key,
    /// The place in the noise.
    start: usize,
    memory: Vec<u8>,
}

fn header(label: u32, field: usize) -> Header {
    Header {
        label,
        fields: [field as u64, 0, 0],
        ..Header::default()
    }
}

impl Rank {
    /// Starts to read the memory of `key`, in place or not. A connection that is opening or closing refuses.
    fn read(&mut self, random: &mut Rng, peer: usize, key: Key, start: usize) {
        let mut memory = vec![0; key.bytes()];
        // SAFETY: the vector is left alone until its read is done.
        let buffer = unsafe { RawSpanMut::of(&mut memory) };
        let target = match random.u8(..3) {
            0 => Target::Pieces(key.bytes()),
            _ => Target::Memory {
                part: buffer,
                buffer,
            },
        };
        match self.verbs.read(peer, key, target, self.reads.vacant_key()) {
            Ok(Start::Pending) => {
                self.reads.insert(Read {
                    peer,
                    key,
                    start,
                    memory,
                });
            }
            started => {
                assert_eq!(started.unwrap(), Start::Refused);
                self.used_keys.push((peer, key));
            }
        }
    }

    /// Sends some of a message, or the key to all of it, and says whether there was room.
    fn send(&mut self, noise: &[u8], to: usize, message: &mut Range<usize>) -> Option<()> {
        // SAFETY: the noise outlives every rank's device, and never changes.
        let data = unsafe { RawSpan::of(&noise[message.clone()]) };
        let verbs = &mut self.verbs;
        let registration = [Registration::Lasting, Registration::Once][message.end % 2];
        let key = (data.len() > MIN_EAGER_BYTES)
            .then(|| verbs.expose(to, Memory::Readable(data), registration));
        let Some(key) = key.flatten() else {
            let sent = verbs.send(
                to,
                &header(FRAGMENT, message.start),
                Payload::Contiguous(data),
            );
            message.start += sent.unwrap()?;
            return Some(());
        };
        let body = bytemuck::bytes_of(&key).into();
        if verbs
            .send(to, &header(KEY, message.start), body)
            .unwrap()
            .is_none()
        {
            verbs.conceal(to, key);
            return None;
        }
        self.exposed += 1;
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
                exposed: 0,
                reads: Slab::new(),
                used_keys: Vec::new(),
                computes_until: Duration::ZERO,
            }
        };
        let mut ranks: Vec<Rank> = (0..size).map(rank).collect();
        let addresses: Vec<_> = ranks.iter().map(|rank| rank.verbs.address()).collect();
        let mut noise = vec![0; 1 << 20];
        random.fill(&mut noise);
        for (index, rank) in ranks.iter_mut().enumerate() {
            let addresses = addresses.clone();
            // Every third look-up is still under way.
            let mut asked = index;
            rank.verbs.datagrams.look_up_with(Box::new(move |rank| {
                asked += 1;
                Ok((asked % 3 > 0).then_some(addresses[rank]))
            }));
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
        rank.used_keys.retain(|(to, key)| {
            let body = bytemuck::bytes_of(key).into();
            let sent = rank.verbs.send(*to, &header(KEY_BACK, 0), body);
            sent.unwrap().is_none()
        });
    }

    /// Polls once, checks what comes, and says whether anything did.
    fn receive(&mut self, random: &mut Rng, to: usize) -> bool {
        let rank = &mut self.ranks[to];
        let mut has_news = false;
        let mut to_read = Vec::new();
        let mut to_conceal = Vec::new();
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
                    KEY => {
                        let key: Key = payload.read(0);
                        to_read.push((peer, key, take(peer, header, key.bytes())));
                    }
                    _ => to_conceal.push((peer, payload.read(0))),
                },
                Event::Piece {
                    token,
                    offset,
                    bytes,
                } => bytes.copy_into(&mut rank.reads[token].memory[offset..]),
                Event::Read(token) => {
                    let read = rank.reads.remove(token);
                    let is_right = self.noise[read.start..].starts_with(&read.memory);
                    assert!(is_right, "a read has the wrong data");
                    rank.used_keys.push((read.peer, read.key));
                }
                Event::Progress => {}
                Event::ReadRefused(_) | Event::Written(_) => panic!("verbs has no such event"),
            }
            ControlFlow::Continue(())
        };
        rank.verbs.poll(&mut sink).unwrap();
        for (peer, key, start) in to_read {
            rank.read(random, peer, key, start);
        }
        rank.verbs.submit().unwrap();
        for (peer, key) in to_conceal {
            rank.verbs.conceal(peer, key);
            rank.exposed -= 1;
        }
        has_news
    }

    pub fn now(&self) -> Duration {
        self.fabric.lock().unwrap().now
    }

    /// Whether everything has arrived, as far as the receivers know.
    pub fn has_arrived(&self) -> bool {
        self.expected.is_empty() && self.ranks.iter().all(|rank| rank.reads.is_empty())
    }

    /// Runs until everything has arrived and every send has ended.
    pub fn run(&mut self, random: &mut Rng) {
        self.run_until(random, |it| {
            it.has_arrived() && it.ranks.iter().all(|rank| rank.exposed == 0)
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
                    victim.port.job.rank,
                    victim.address().queue_number,
                    victim.port.job.qkey(),
                    garbage,
                );
            }
            let now = self.now();
            assert!(now < limit, "{} streams are stuck", self.expected.len());
            step = (step + Duration::from_micros(100)).min(Duration::from_millis(5));
            for index in 0..self.ranks.len() {
                let rank = &mut self.ranks[index];
                if random.u16(..300) == 0 {
                    let pause = Duration::from_millis(random.u64(..200));
                    rank.computes_until = rank.computes_until.max(now + pause);
                }
                if now < rank.computes_until {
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
