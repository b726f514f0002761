//! The transport contract on the simulated wire.

use std::cell::RefCell;
use std::rc::Rc;

use rmpi_control::message::Summary;

use super::wire::{Arrived, Item, Wire};
use crate::fault::Fault;
use crate::frame::{Event, GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::rma::{Attempt, Completion, Memory, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::{Capabilities, Sink, Transport};

pub struct Endpoint {
    pub rank: usize,
    pub wire: Rc<RefCell<Wire>>,
}

impl Transport for Endpoint {
    fn capabilities(&self, _peer: usize, _message: Payload) -> Capabilities {
        self.wire.borrow().model.capabilities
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
        if is_refused || link.slots_used == wire.model.slots {
            return Ok(None);
        }
        link.slots_used += 1;
        if payload.len() > WHOLE_BYTES && wire.refuses() {
            payload =
                payload.first(GRAIN_BYTES * wire.random.usize(1..=payload.len() / GRAIN_BYTES));
        }
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        wire.transmit(self.rank, peer, Item::Frame(*header, bytes));
        Ok(Some(payload.len()))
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
                    wire.links.entry([from, self.rank]).or_default().slots_used -= 1;
                    sink(Event::Frame {
                        peer: from,
                        header: &header,
                        payload: payload[..].into(),
                    })
                }
                Arrived::PutDone(token) => sink(Event::PutDone(token)),
                Arrived::GetDone(token) => {
                    wire.ranks[self.rank].targets -= 1;
                    sink(Event::GetDone(token))
                }
            };
            // A request to stop is heeded only sometimes, as by real transports.
            if flow.is_break() && wire.random.bool() {
                break;
            }
        }
        Ok(())
    }

    fn register(&mut self, peer: usize, mut memory: Memory) -> Attempt<Region> {
        let wire = &mut *self.wire.borrow_mut();
        if wire.refuses() {
            return Attempt::Unavailable;
        }
        let rank = &mut wire.ranks[self.rank];
        let bytes = match &mut memory {
            Memory::Source(data) => data.len(),
            Memory::Target(_) if rank.targets == wire.model.regions => return Attempt::Full,
            Memory::Target(target) => {
                rank.targets += 1;
                *target = target.part(0..target.len().min(wire.model.max_region_bytes));
                target.len()
            }
        };
        Attempt::Ok(Region {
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
        target: RawSpanMut,
        token: usize,
    ) -> Result<Attempt<Completion>, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        let completion = wire
            .model
            .capabilities
            .get
            .expect("a get needs the capability");
        if wire.refuses() {
            return Ok(Attempt::Unavailable);
        }
        match completion {
            Completion::Immediate => wire.read(peer, self.rank, source, target),
            Completion::Deferred if wire.ranks[self.rank].targets == wire.model.regions => {
                return Ok(Attempt::Full);
            }
            Completion::Deferred => {
                wire.ranks[self.rank].targets += 1;
                wire.transmit(
                    self.rank,
                    peer,
                    Item::Get {
                        source,
                        target,
                        token,
                    },
                );
            }
        }
        Ok(Attempt::Ok(completion))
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
