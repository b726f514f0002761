//! The transport contract on the simulated wire.

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::rc::Rc;

use rmpi_control::message::Summary;

use super::wire::{Arrived, Item, Wire};
use crate::fault::Fault;
use crate::frame::{Event, GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::remote::{Costs, Key, Memory, NoKey, Reach, Registration, Start, Target};
use crate::span::{RawSpan, RawSpanMut};
use crate::{Area, Capabilities, MIN_EAGER_BYTES, Sink, Transport};

pub struct Endpoint {
    pub rank: usize,
    pub wire: Rc<RefCell<Wire>>,
    /// One of each rank.
    pub areas: Rc<Box<[Area]>>,
}

/// One of the ways to turn a read or a write down, if the wire is being awkward.
fn refusal(wire: &mut Wire) -> Option<Start> {
    let is_refused = wire.refuses();
    is_refused.then(|| [Start::Full, Start::Refused][wire.random.usize(..2)])
}

impl Endpoint {
    fn key(&mut self, peer: Option<usize>, memory: Memory) -> Option<Key> {
        let wire = &mut *self.wire.borrow_mut();
        let bytes = match memory {
            _ if wire.refuses() => return None,
            Memory::Readable(data) => data.len(),
            Memory::Writable(target) => target.len(),
        };
        Some(Key {
            address: 0,
            bytes: bytes as u64,
            remote_key: 0,
            id: wire.ranks[self.rank].exposed.insert((peer, memory)) as u32,
        })
    }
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
        if is_refused || link.slots_used >= wire.model.slots {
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
                Arrived::Piece {
                    token,
                    offset,
                    bytes,
                } => sink(Event::Piece {
                    token,
                    offset,
                    bytes: bytes[..].into(),
                }),
                Arrived::End(event) => sink(event),
            };
            // A request to stop is heeded only sometimes, as by real transports.
            if flow.is_break() && wire.random.bool() {
                break;
            }
        }
        Ok(())
    }

    fn costs(&mut self, _peer: usize, _bytes: usize) -> Costs {
        let wire = &mut *self.wire.borrow_mut();
        Costs {
            by_frames: wire.random.u64(..3),
            by_reads: wire.random.u64(..2),
            part_bytes: wire.model.part_bytes,
        }
    }

    fn expose(&mut self, peer: usize, memory: Memory, _: Registration) -> Option<Key> {
        self.key(Some(peer), memory)
    }

    fn conceal(&mut self, peer: usize, key: Key) {
        let rank = &mut self.wire.borrow_mut().ranks[self.rank];
        let (user, _) = rank.exposed.remove(key.id as usize);
        assert!(
            user.is_none_or(|it| it == peer),
            "memory is exposed to one peer"
        );
    }

    fn publish(&mut self, _peer: usize, memory: RawSpanMut) -> Result<Key, NoKey> {
        let reach = self.wire.borrow().model.capabilities.reach;
        match reach {
            Reach::Frames | Reach::Stream => Err(NoKey::Unsupported),
            _ => self
                .key(None, Memory::Writable(memory))
                .ok_or(NoKey::Unregistered),
        }
    }

    fn withdraw(&mut self, peer: usize, key: Key) {
        self.conceal(peer, key);
    }

    fn read(
        &mut self,
        peer: usize,
        key: Key,
        target: Target,
        token: usize,
    ) -> Result<Start, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        if let Some(refusal) = refusal(wire) {
            return Ok(refusal);
        }
        match (wire.model.capabilities.reach, target) {
            (Reach::Kernel, Target::Memory { part, .. })
                if wire.random.bool() && !wire.is_published(peer, key) =>
            {
                part.copy_from(wire.readable([self.rank, peer], key).part(0..part.len()));
                Ok(Start::Done)
            }
            (Reach::Kernel, Target::Memory { .. }) | (Reach::Adapter, _) => {
                wire.transmit(self.rank, peer, Item::Read { key, target, token });
                Ok(Start::Pending)
            }
            _ => Ok(Start::Refused),
        }
    }

    fn write(
        &mut self,
        peer: usize,
        key: Key,
        data: RawSpan,
        token: usize,
    ) -> Result<Start, Fault> {
        let wire = &mut *self.wire.borrow_mut();
        let is_published = wire.is_published(peer, key);
        if wire.model.capabilities.reach != Reach::Stream && !is_published {
            return Ok(Start::Refused);
        }
        if let Some(refusal) = refusal(wire) {
            return Ok(refusal);
        }
        if is_published && wire.node_of[peer] == wire.node_of[self.rank] {
            wire.writable([self.rank, peer], key).copy_from(data);
            return Ok(Start::Done);
        } else if is_published && data.len() <= MIN_EAGER_BYTES {
            let mut bytes = Vec::new();
            data.append_to(&mut bytes);
            wire.transmit(self.rank, peer, Item::Landing(key, bytes));
            return Ok(Start::Done);
        }
        wire.transmit(self.rank, peer, Item::Write { data, key, token });
        Ok(Start::Pending)
    }

    fn areas(&self, peer: usize) -> &[Area] {
        &self.areas[peer..=peer]
    }

    fn wake(&mut self, peer: usize) {
        self.wire.borrow_mut().wake([self.rank, peer]);
    }

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn arm(&mut self, _backlogged: &[usize]) -> Result<(), Fault> {
        Ok(())
    }

    fn summarize(&self, _summary: &mut Summary) {}
}
