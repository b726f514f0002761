//! The transport contract on the simulated wire.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use rmpi_control::message::Summary;

use super::wire::{Arrived, Item, Wire, ZeroCopy};
use crate::fault::Fault;
use crate::frame::{Event, GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::rma::{Attempt, Claim, Completion, Memory, Region};
use crate::span::RawSpan;
use crate::tuning::SHM_MAX_FRAGMENT_BYTES;
use crate::{Capabilities, Sink, Transport};

pub struct Endpoint {
    pub rank: usize,
    pub wire: Rc<RefCell<Wire>>,
}

/// A frame that is not claimed comes again, in either form.
fn let_rank_claim(
    wire: &mut Wire,
    rank: usize,
    frame: ZeroCopy,
    sink: &mut Sink,
) -> ControlFlow<()> {
    let ZeroCopy {
        from,
        header,
        data,
        token,
    } = frame;
    let mut claim = None;
    let flow = sink(Event::ZeroCopyFrame {
        peer: from,
        header: &header,
        bytes: data.len(),
        claim: &mut claim,
    });
    if let Some(claim) = claim {
        wire.free_slot([from, rank]);
        wire.transmit(rank, from, Item::Claimed(frame, claim));
        return flow;
    }
    let again = if wire.random.bool() {
        Arrived::ZeroCopy(frame)
    } else {
        let mut payload = Vec::new();
        data.append_to(&mut payload);
        wire.ranks[from].arrived.push_back(Arrived::PutDone(token));
        Arrived::Frame {
            from,
            header,
            payload: payload.into(),
        }
    };
    wire.ranks[rank].arrived.push_front(again);
    flow
}

impl Transport for Endpoint {
    fn capabilities(&self, _peer: usize, message: Payload) -> Capabilities {
        let model = self.wire.borrow().model;
        let mut capabilities = model.capabilities;
        if model.is_like_shm(message) {
            capabilities.fragment_bytes = SHM_MAX_FRAGMENT_BYTES;
        }
        capabilities
    }

    fn send(
        &mut self,
        peer: usize,
        header: &Header,
        mut payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        let is_refused = wire.refuses();
        let link = wire.links.entry([self.rank, peer]).or_default();
        if is_refused || link.slots_used >= wire.model.slots && !wire.model.is_like_shm(payload) {
            return Ok(None);
        }
        link.slots_used += 1;
        if payload.len() > WHOLE_BYTES && wire.refuses() {
            payload =
                payload.first(GRAIN_BYTES * wire.random.usize(1..=payload.len() / GRAIN_BYTES));
        }
        wire.transmit_frame([self.rank, peer], *header, payload);
        Ok(Some(payload.len()))
    }

    fn send_zero_copy(
        &mut self,
        peer: usize,
        header: &Header,
        data: RawSpan,
        token: usize,
    ) -> Result<Attempt<()>, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        let Capabilities {
            has_zero_copy,
            eager_bytes,
            ..
        } = wire.model.capabilities;
        assert!(
            has_zero_copy && data.len() <= eager_bytes,
            "a zero-copy send needs the capability"
        );
        if wire.refuses() {
            return Ok(if wire.random.bool() {
                Attempt::Full
            } else {
                Attempt::Unavailable
            });
        }
        wire.links.entry([self.rank, peer]).or_default().slots_used += 1;
        let frame = ZeroCopy {
            from: self.rank,
            header: *header,
            data,
            token,
        };
        wire.transmit(self.rank, peer, Item::ZeroCopy(frame));
        Ok(Attempt::Ok(()))
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        let wire = &mut *self.wire.borrow_mut();
        while let Some(arrived) = wire.ranks[self.rank].arrived.pop_front() {
            let flow = match arrived {
                Arrived::Frame {
                    from,
                    header,
                    payload,
                } => {
                    wire.free_slot([from, self.rank]);
                    sink(Event::Frame {
                        peer: from,
                        header: &header,
                        payload: payload[..].into(),
                    })
                }
                Arrived::PutDone(token) => sink(Event::PutDone(token)),
                Arrived::GetDone(token) => sink(Event::GetDone(token)),
                Arrived::GetData {
                    token,
                    offset,
                    bytes,
                } => sink(Event::GetData {
                    token,
                    offset,
                    bytes: bytes[..].into(),
                }),
                Arrived::ZeroCopy(frame) => let_rank_claim(wire, self.rank, frame, sink),
            };
            // A request to stop is heeded only sometimes, as by real transports.
            if flow.is_break() && wire.random.bool() {
                break;
            }
        }
        Ok(())
    }

    fn register(&mut self, peer: usize, mut memory: Memory) -> Option<Region> {
        let wire = &mut *self.wire.borrow_mut();
        if wire.refuses() {
            return None;
        }
        let rank = &mut wire.ranks[self.rank];
        let bytes = match &mut memory {
            Memory::Source(data) => data.len(),
            Memory::Target(_) if rank.targets == wire.model.regions => return None,
            Memory::Target(target) => {
                rank.targets += 1;
                *target = target.part(0..target.len().min(wire.model.max_region_bytes));
                target.len()
            }
        };
        Some(Region {
            address: 0,
            bytes: bytes as u64,
            key: 0,
            id: rank.regions.insert((peer, memory)) as u32,
        })
    }

    fn deregister(&mut self, peer: usize, region_id: u32) {
        let rank = &mut self.wire.borrow_mut().ranks[self.rank];
        let (user, memory) = rank.regions.remove(region_id as usize);
        assert_eq!(user, peer, "a region is for one peer");
        rank.targets -= usize::from(matches!(memory, Memory::Target(_)));
    }

    fn get(
        &mut self,
        peer: usize,
        source: Region,
        claim: Claim,
        fin: &Header,
    ) -> Result<Option<Completion>, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        let completion = wire
            .model
            .capabilities
            .get
            .expect("a get needs the capability");
        if wire.refuses() {
            return Ok(None);
        }
        match completion {
            Completion::Immediate => {
                let target = claim.target.expect("an immediate get has a target");
                target.copy_from(wire.source(peer, self.rank, source).part(0..claim.bytes));
            }
            Completion::Deferred => wire.transmit(
                self.rank,
                peer,
                Item::Get {
                    source,
                    claim,
                    fin: *fin,
                },
            ),
        }
        Ok(Some(completion))
    }

    fn put(
        &mut self,
        peer: usize,
        data: RawSpan,
        target: Region,
        token: usize,
    ) -> Result<Attempt<usize>, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        assert!(
            wire.model.capabilities.has_put,
            "a put needs the capability"
        );
        if wire.refuses() {
            return Ok(if wire.random.bool() {
                Attempt::Full
            } else {
                Attempt::Unavailable
            });
        }
        let data = if wire.refuses() {
            data.first(wire.random.usize(1..=data.len()))
        } else {
            data
        };
        wire.transmit(
            self.rank,
            peer,
            Item::Put {
                data,
                target,
                token,
            },
        );
        Ok(Attempt::Ok(data.len()))
    }

    fn arm(&mut self, _backlogged: &[usize]) -> Result<(), Fault> {
        Ok(())
    }

    fn summarize(&self, _summary: &mut Summary) {}
}
