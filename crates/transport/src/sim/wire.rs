//! The simulated links, and what is on them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use slab::Slab;

use super::cluster::{Cluster, ClusterCosts};
use crate::frame::{Event, GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::remote::{Key, Memory, Reach, Target};
use crate::span::{RawSpan, RawSpanMut};
use crate::{Capabilities, MIN_EAGER_BYTES};

/// What a simulated network is like.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// The same for every peer and message.
    pub capabilities: Capabilities,
    /// Each frame or transfer takes up to this long.
    pub max_delay: Duration,
    /// Frames from one rank to another that may be under way or not yet polled.
    pub slots: usize,
    /// See [`Costs::part_bytes`](crate::Costs::part_bytes).
    pub part_bytes: usize,
    /// How often a call is refused or cut short for no reason.
    pub refusal_percent: u8,
    /// These take the place of random delays.
    pub costs: Option<ClusterCosts>,
}

impl Model {
    /// A network that refuses nothing, and takes the time of `costs`. It moves all data as frames.
    pub fn timed(costs: ClusterCosts) -> Self {
        Self {
            capabilities: Capabilities {
                eager_bytes: 128 << 10,
                fragment_bytes: 16 << 10,
                reach: Reach::Frames,
                copied_burst_bytes: usize::MAX,
            },
            max_delay: Duration::ZERO,
            slots: 8,
            part_bytes: 0,
            refusal_percent: 0,
            costs: Some(costs),
        }
    }

    /// A network that may be anything that the contract allows.
    pub fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            capabilities: Capabilities {
                eager_bytes: MIN_EAGER_BYTES << random.u8(..3),
                fragment_bytes: WHOLE_BYTES + (GRAIN_BYTES << random.u8(4..12)),
                reach: [Reach::Frames, Reach::Stream, Reach::Kernel, Reach::Adapter]
                    [random.usize(..4)],
                copied_burst_bytes: [0, 20_000][random.usize(..2)],
            },
            max_delay: Duration::from_micros(1 << random.u8(..8)),
            slots: 1 << random.u8(..6),
            part_bytes: 4096 << random.u8(..6),
            refusal_percent: [0, 5, 30][random.usize(..3)],
            costs: None,
        }
    }
}

/// Something on its way from one rank to another.
pub enum Item {
    Frame(Header, Vec<u8>),
    /// A frame that has yet to pass its receiver's port and core.
    Approaching(Header, Vec<u8>),
    /// The end of a sleep, for a store to a shared area.
    WakeUp,
    Write {
        data: RawSpan,
        key: Key,
        token: usize,
    },
    /// A write to published memory, which its writer has been told is over.
    Landing(Key, Vec<u8>),
    Read {
        key: Key,
        target: Target,
        token: usize,
    },
}

/// Something that waits for a rank's poll.
pub enum Arrived {
    Frame {
        from: usize,
        header: Header,
        payload: Vec<u8>,
    },
    Piece {
        token: usize,
        offset: usize,
        bytes: Vec<u8>,
    },
    /// The end of a read or a write.
    End(Event<'static>),
}

/// One direction between two ranks.
#[derive(Default)]
pub struct Link {
    /// When its last item arrives. No later one may arrive sooner.
    last_arrival: Duration,
    pub slots_used: usize,
}

#[derive(Default)]
pub struct Rank {
    pub arrived: VecDeque<Arrived>,
    /// With the peer that each is for, unless it is published.
    pub exposed: Slab<(Option<usize>, Memory)>,
}

pub struct Wire {
    pub now: Duration,
    pub model: Model,
    pub random: Rng,
    pub ranks: Vec<Rank>,
    pub node_of: Vec<u32>,
    /// By sender and receiver.
    pub links: BTreeMap<[usize; 2], Link>,
    /// By when they arrive, and then in the order in which they were sent.
    items: BTreeMap<(Duration, u64), ([usize; 2], Item)>,
    items_sent: u64,
    /// Only with a timed model, as are the ranks that have a new frame or a free slot.
    pub cluster: Option<Cluster>,
    with_news: VecDeque<usize>,
}

impl Wire {
    pub fn new(seed: u64, model: Model, node_of: &[u32], areas: Range<usize>) -> Self {
        Self {
            now: Duration::ZERO,
            model,
            random: Rng::with_seed(seed),
            ranks: node_of.iter().map(|_| Rank::default()).collect(),
            node_of: node_of.into(),
            links: BTreeMap::new(),
            items: BTreeMap::new(),
            items_sent: 0,
            cluster: model.costs.map(|costs| Cluster::new(costs, node_of, areas)),
            with_news: VecDeque::new(),
        }
    }

    /// Whether to be awkward this time.
    pub fn refuses(&mut self) -> bool {
        self.random.u8(..100) < self.model.refusal_percent
    }

    pub fn transmit(&mut self, from: usize, to: usize, item: Item) {
        let delay =
            Duration::from_nanos(self.random.u64(..=self.model.max_delay.as_nanos() as u64));
        let link = self.links.entry([from, to]).or_default();
        link.last_arrival = link.last_arrival.max(self.now + delay);
        let arrival = link.last_arrival;
        self.insert(arrival, [from, to], item);
    }

    fn insert(&mut self, due: Duration, ends: [usize; 2], item: Item) {
        self.items_sent += 1;
        self.items.insert((due, self.items_sent), (ends, item));
    }

    pub fn transmit_frame(&mut self, ends: [usize; 2], header: Header, payload: Payload) {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        let Some(cluster) = &mut self.cluster else {
            return self.transmit(ends[0], ends[1], Item::Frame(header, bytes));
        };
        let due = cluster.depart(self.now, ends, bytes.len());
        self.insert(due, ends, Item::Approaching(header, bytes));
    }

    /// Without a timed model, ranks poll all the time.
    pub fn wake(&mut self, ends: [usize; 2]) {
        if let Some(cluster) = &self.cluster {
            self.insert(cluster.free_at(ends[0]).max(self.now), ends, Item::WakeUp);
        }
    }

    /// Frees the slot of a frame that has been polled.
    pub fn free_slot(&mut self, ends: [usize; 2]) {
        let link = self.links.entry(ends).or_default();
        if link.slots_used >= self.model.slots && self.cluster.is_some() {
            self.with_news.push_back(ends[0]);
        }
        link.slots_used -= 1;
    }

    pub fn next_with_news(&mut self) -> Option<usize> {
        while self.with_news.is_empty() {
            self.advance(self.items.first_key_value()?.0.0 - self.now);
        }
        self.with_news.pop_front()
    }

    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        while let Some(entry) = self
            .items
            .first_entry()
            .filter(|entry| entry.key().0 <= self.now)
        {
            let ([from, to], item) = entry.remove();
            match item {
                Item::Frame(header, payload) => {
                    self.with_news.extend(self.cluster.is_some().then_some(to));
                    self.ranks[to].arrived.push_back(Arrived::Frame {
                        from,
                        header,
                        payload,
                    });
                }
                Item::Approaching(header, payload) => {
                    let cluster = self.cluster.as_mut().expect("the model is timed");
                    let due = cluster.arrive(self.now, [from, to], payload.len());
                    self.insert(due, [from, to], Item::Frame(header, payload));
                }
                Item::Landing(key, bytes) => {
                    self.writable([from, to], key).copy_from(bytes[..].into())
                }
                Item::WakeUp => self.with_news.push_back(to),
                Item::Write { data, key, token } => {
                    self.writable([from, to], key).copy_from(data);
                    let end = Arrived::End(Event::Written(token));
                    self.ranks[from].arrived.push_back(end);
                }
                Item::Read { key, target, token } => self.end_read([from, to], key, target, token),
            }
        }
    }

    fn end_read(&mut self, ends: [usize; 2], key: Key, target: Target, token: usize) {
        let source = self.readable(ends, key).part(0..target.bytes());
        let is_refused = self.refuses() && !self.is_published(ends[1], key);
        let step = self.model.capabilities.fragment_bytes;
        let arrived = &mut self.ranks[ends[0]].arrived;
        match target {
            Target::Memory { .. } if is_refused => {
                return arrived.push_back(Arrived::End(Event::ReadRefused(token)));
            }
            Target::Memory { part, .. } => part.copy_from(source),
            Target::Pieces(len) => arrived.extend((0..len).step_by(step).map(|offset| {
                let mut bytes = Vec::new();
                source.part(offset..len).first(step).append_to(&mut bytes);
                Arrived::Piece {
                    token,
                    offset,
                    bytes,
                }
            })),
        }
        arrived.push_back(Arrived::End(Event::Read(token)));
    }

    /// The memory of `key`, which the first rank reads from the second.
    pub fn readable(&self, [reader, owner]: [usize; 2], key: Key) -> RawSpan {
        let memory = match self.exposed(owner, reader, key) {
            Memory::Readable(memory) => memory,
            Memory::Writable(memory) if self.is_published(owner, key) => memory.span(),
            Memory::Writable(_) => panic!("a read of memory that is exposed for writing"),
        };
        memory.part(key.address as usize..memory.len())
    }

    /// The same for a write.
    pub fn writable(&self, [writer, owner]: [usize; 2], key: Key) -> RawSpanMut {
        let Memory::Writable(memory) = self.exposed(owner, writer, key) else {
            panic!("a write to memory that is exposed for reading");
        };
        memory.part(key.address as usize..memory.len())
    }

    pub fn is_published(&self, owner: usize, key: Key) -> bool {
        self.ranks[owner].exposed[key.id as usize].0.is_none()
    }

    fn exposed(&self, owner: usize, user: usize, key: Key) -> Memory {
        let exposed = self.ranks[owner].exposed.get(key.id as usize);
        let &(peer, memory) = exposed.expect("the memory is exposed");
        assert!(
            peer.is_none_or(|it| it == user),
            "memory is exposed to one peer"
        );
        memory
    }

    pub fn is_quiet(&self) -> bool {
        self.items.is_empty()
            && self
                .ranks
                .iter()
                .all(|rank| rank.arrived.is_empty() && rank.exposed.is_empty())
    }
}
