//! The simulated links, and what is on them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use slab::Slab;

use crate::frame::{GRAIN_BYTES, Header, WHOLE_BYTES};
use crate::rma::{Claim, Completion, Memory, Region};
use crate::span::RawSpan;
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
    /// Targets that a rank may have registered.
    pub regions: usize,
    /// The longest target region or put.
    pub max_region_bytes: usize,
    /// How often a call is refused or cut short for no reason.
    pub refusal_percent: u8,
}

impl Model {
    /// A network that may be anything that the contract allows.
    pub fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            capabilities: Capabilities {
                eager_bytes: MIN_EAGER_BYTES << random.u8(..3),
                fragment_bytes: WHOLE_BYTES + (GRAIN_BYTES << random.u8(4..12)),
                get: [
                    None,
                    Some(Completion::Immediate),
                    Some(Completion::Deferred),
                ][random.usize(..3)],
                has_put: random.bool(),
                has_zero_copy: random.bool(),
                shares_multicast: false,
            },
            max_delay: Duration::from_micros(1 << random.u8(..8)),
            slots: 1 << random.u8(..6),
            regions: random.usize(1..4),
            max_region_bytes: 4096 << random.u8(..6),
            refusal_percent: [0, 5, 30][random.usize(..3)],
        }
    }
}

/// A frame whose payload is in its sender's memory.
#[derive(Clone, Copy)]
pub struct ZeroCopy {
    pub from: usize,
    pub header: Header,
    pub data: RawSpan,
    pub token: usize,
}

/// Something on its way from one rank to another.
pub enum Item {
    Frame(Header, Vec<u8>),
    Put {
        data: RawSpan,
        target: Region,
        token: usize,
    },
    ZeroCopy(ZeroCopy),
    Get {
        source: Region,
        claim: Claim,
        fin: Header,
    },
    /// The read of a zero-copy frame that has been claimed.
    Claimed(ZeroCopy, Claim),
}

/// Something that waits for a rank's poll.
pub enum Arrived {
    Frame {
        from: usize,
        header: Header,
        payload: Vec<u8>,
    },
    ZeroCopy(ZeroCopy),
    GetData {
        token: usize,
        offset: usize,
        bytes: Vec<u8>,
    },
    PutDone(usize),
    GetDone(usize),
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
    /// With the peer that each is for.
    pub regions: Slab<(usize, Memory)>,
    /// How many of those are targets.
    pub targets: usize,
}

pub struct Wire {
    pub now: Duration,
    pub model: Model,
    pub random: Rng,
    pub ranks: Vec<Rank>,
    /// By sender and receiver.
    pub links: BTreeMap<[usize; 2], Link>,
    /// By when they arrive, and then in the order in which they were sent.
    items: BTreeMap<(Duration, u64), ([usize; 2], Item)>,
    items_sent: u64,
}

impl Wire {
    pub fn new(seed: u64, model: Model, ranks: usize) -> Self {
        Self {
            now: Duration::ZERO,
            model,
            random: Rng::with_seed(seed),
            ranks: (0..ranks).map(|_| Rank::default()).collect(),
            links: BTreeMap::new(),
            items: BTreeMap::new(),
            items_sent: 0,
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
        self.items_sent += 1;
        self.items
            .insert((link.last_arrival, self.items_sent), ([from, to], item));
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
                Item::Frame(header, payload) => self.ranks[to].arrived.push_back(Arrived::Frame {
                    from,
                    header,
                    payload,
                }),
                Item::Put {
                    data,
                    target,
                    token,
                } => {
                    let Memory::Target(memory) = self.registered(to, from, target) else {
                        panic!("a put to a source");
                    };
                    memory
                        .part(target.address as usize..memory.len())
                        .copy_from(data);
                    self.ranks[from].arrived.push_back(Arrived::PutDone(token));
                }
                Item::ZeroCopy(frame) => self.ranks[to].arrived.push_back(Arrived::ZeroCopy(frame)),
                Item::Get { source, claim, fin } => {
                    self.complete_get(from, self.source(to, from, source), claim);
                    self.links.entry([from, to]).or_default().slots_used += 1;
                    self.transmit(from, to, Item::Frame(fin, Vec::new()));
                }
                Item::Claimed(frame, claim) => {
                    self.complete_get(from, frame.data, claim);
                    self.ranks[to]
                        .arrived
                        .push_back(Arrived::PutDone(frame.token));
                }
            }
        }
    }

    fn complete_get(&mut self, reader: usize, source: RawSpan, claim: Claim) {
        let Claim {
            bytes,
            target,
            token,
            ..
        } = claim;
        let arrived = &mut self.ranks[reader].arrived;
        if let Some(target) = target {
            assert_eq!(target.len(), bytes, "a target has the length of its claim");
            target.copy_from(source.part(0..bytes));
        } else {
            let step = self.model.capabilities.fragment_bytes;
            arrived.extend((0..bytes).step_by(step).map(|offset| {
                let mut part = Vec::new();
                source.part(offset..bytes).first(step).append_to(&mut part);
                Arrived::GetData {
                    token,
                    offset,
                    bytes: part,
                }
            }));
        }
        arrived.push_back(Arrived::GetDone(token));
    }

    /// The memory of a region that `reader` gets from.
    pub fn source(&self, owner: usize, reader: usize, source: Region) -> RawSpan {
        let Memory::Source(memory) = self.registered(owner, reader, source) else {
            panic!("a get from a target");
        };
        memory
    }

    fn registered(&self, owner: usize, user: usize, region: Region) -> Memory {
        let &(peer, memory) = self.ranks[owner]
            .regions
            .get(region.id as usize)
            .expect("the region is registered");
        assert_eq!(peer, user, "a region is for one peer");
        memory
    }

    pub fn is_quiet(&self) -> bool {
        self.items.is_empty()
            && self
                .ranks
                .iter()
                .all(|rank| rank.arrived.is_empty() && rank.regions.is_empty())
    }
}
