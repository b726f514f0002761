//! The sender's end of long messages and of zero-copy frames.
//!
//! A source that is pinned or cached needs nothing more from its sender. Any other is pulled: the receiver asks for it,
//! and the sender answers with copies (`Data`) or with chunks that it registers for one use (`Chunk`). The progress
//! thread answers too, so a long message moves while its sender computes, whatever its size and the lock limit.

use super::device::{Access, Device, Doorbell};
use super::memory::Reference;
use super::message::{Answer, Done, Kind, Pull, broken, require, split};
use super::state::{Notice, Verbs};
use super::transfer::{Exposed, Serving, Source};
use crate::fault::Fault;
use crate::frame::{Header, Payload};
use crate::rma::{Attempt, Region};
use crate::span::{RawSpan, Span};
use crate::tuning::{CHUNKS_UNDER_WAY, ZERO_COPY_PAUSE};

/// The address of a region that the adapter cannot read, and that must be pulled.
pub const UNREGISTERED: u64 = 0;

fn region(data: RawSpan, reference: Option<&Reference>, id: usize) -> Region {
    Region {
        address: reference.map_or(UNREGISTERED, |_| data.as_ptr().expose_provenance() as u64),
        bytes: data.len() as u64,
        key: reference.map_or(0, |reference| reference.keys.remote_key),
        id: id as u32,
    }
}

impl<D: Device> Verbs<D> {
    pub(super) fn add_source(&mut self, rank: usize, data: RawSpan) -> Region {
        let may_be_read = self.connection(rank).is_some_and(|it| it.has_reads);
        let reference = may_be_read
            .then(|| self.registry.lasting(&mut self.endpoint.device, data))
            .flatten();
        let region = region(data, reference.as_ref(), self.sources.vacant_key());
        self.sources.insert(Source {
            rank,
            data,
            reference,
        });
        region
    }

    pub(super) fn remove_source(&mut self, id: usize) {
        if let Some(reference) = self.sources.try_remove(id).and_then(|it| it.reference) {
            self.registry.release(&mut self.endpoint.device, reference);
        }
    }

    /// Sends a frame whose payload the receiver reads in place, if that gains anything.
    pub(super) fn try_zero_copy(
        &mut self,
        rank: usize,
        header: &Header,
        data: RawSpan,
        token: usize,
    ) -> Result<Attempt<()>, Fault> {
        let waiting_bytes = self.bursts.add(data.len());
        if self.exposed.is_empty() && !self.registry.costs.is_read_sooner(waiting_bytes) {
            return Ok(Attempt::Unavailable);
        }
        match self.may_expose(rank, Kind::ZeroCopy)? {
            Some(true) => {}
            Some(false) => return Ok(Attempt::Full),
            None => return Ok(Attempt::Unavailable),
        }
        let pause = &mut self.peers[rank].zero_copy_pause;
        if *pause > 0 {
            *pause -= 1;
            return Ok(Attempt::Unavailable);
        }
        let Some(reference) = self.registry.lasting(&mut self.endpoint.device, data) else {
            return Ok(Attempt::Unavailable);
        };
        let exposed = Exposed {
            rank,
            reference,
            token: Some(token),
        };
        self.expose(exposed, Kind::ZeroCopy, bytemuck::bytes_of(header), data)?;
        header.count(0, &mut self.rc_volume);
        Ok(Attempt::Ok(()))
    }

    /// Tells the peer to read `data`. [`Self::may_expose`] must have found room.
    fn expose(
        &mut self,
        exposed: Exposed,
        kind: Kind,
        head: &[u8],
        data: RawSpan,
    ) -> Result<(), Fault> {
        let rank = exposed.rank;
        let region = region(data, Some(&exposed.reference), self.exposed.vacant_key());
        self.exposed.insert(exposed);
        let body = bytemuck::bytes_of(&region);
        let sent = self.try_send(rank, kind, head, body.into(), Doorbell::Now)?;
        assert_eq!(sent, Some(body.len()), "there was room");
        Ok(())
    }

    pub(super) fn on_done(&mut self, rank: usize, mut body: Span) -> Result<(), Fault> {
        while !body.is_empty() {
            let done: Done;
            (done, body) = split(body, rank)?;
            let id = done.region as usize;
            let is_theirs = self.exposed.get(id).is_some_and(|it| it.rank == rank);
            require(is_theirs, rank, "`Done` names a region that it was given")?;
            let Exposed {
                reference, token, ..
            } = self.exposed.remove(id);
            self.registry.release(&mut self.endpoint.device, reference);
            match token {
                Some(token) => self.notices.push_back(Notice::PutDone(token)),
                None => self.peers[rank].chunks -= 1,
            }
            if done.was_unexpected != 0 {
                self.peers[rank].zero_copy_pause = ZERO_COPY_PAUSE;
            }
        }
        Ok(())
    }

    pub(super) fn on_pull(&mut self, rank: usize, pull: Pull) -> Result<(), Fault> {
        let bytes = self.pulled(rank, pull)?.len();
        let chunk_bytes = self.registry.chunk_bytes(bytes);
        self.busy(rank).outbox.serving.push_back(Serving {
            pull,
            offset: 0,
            chunk_bytes,
        });
        // A long message is traffic enough to earn a connection.
        self.count_demand(rank, bytes)
    }

    /// The bytes that `pull` asks for. They are looked up anew each time, so no peer can make a finished send be read.
    fn pulled(&self, rank: usize, pull: Pull) -> Result<RawSpan, Fault> {
        let source = self.sources.get(pull.region as usize);
        source
            .filter(|it| it.rank == rank && pull.bytes <= it.data.len() as u64)
            .map(|it| it.data.first(pull.bytes as usize))
            .ok_or_else(|| broken(rank, "a pull lies within a region that it was given"))
    }

    /// Answers the pulls of `rank` while there is room.
    pub(super) fn serve(&mut self, rank: usize) -> Result<(), Fault> {
        while let Some(mut serving) = self.peers[rank].outbox.serving.pop_front() {
            let data = self.pulled(rank, serving.pull)?;
            if !self.send_chunks(rank, &mut serving, data)? {
                self.send_copies(rank, &mut serving, data)?;
            }
            if serving.offset < data.len() {
                self.peers[rank].outbox.serving.push_front(serving);
                break;
            }
        }
        Ok(())
    }

    /// Says whether chunks are the way to go on.
    fn send_chunks(
        &mut self,
        rank: usize,
        serving: &mut Serving,
        data: RawSpan,
    ) -> Result<bool, Fault> {
        while serving.offset < data.len() {
            let rest = data.part(serving.offset..data.len());
            let has_room = self.may_expose(rank, Kind::Chunk)?;
            let lasting = &self.sources[serving.pull.region as usize].reference;
            let (chunk, reference) = match (has_room, lasting, serving.chunk_bytes) {
                (None, ..) | (_, None, None) => return Ok(false),
                (Some(false), ..) => break,
                (_, Some(reference), _) => (rest, Some(self.registry.share(reference))),
                _ if self.peers[rank].chunks >= CHUNKS_UNDER_WAY => break,
                (_, None, Some(bytes)) => {
                    let chunk = rest.first(bytes);
                    let device = &mut self.endpoint.device;
                    (chunk, self.registry.once(device, chunk, Access::Source))
                }
            };
            let Some(reference) = reference else {
                serving.chunk_bytes = None;
                return Ok(false);
            };
            let exposed = Exposed {
                rank,
                reference,
                token: None,
            };
            let answer = serving.answer();
            self.expose(exposed, Kind::Chunk, bytemuck::bytes_of(&answer), chunk)?;
            self.peers[rank].chunks += 1;
            serving.offset += chunk.len();
        }
        Ok(true)
    }

    fn send_copies(
        &mut self,
        rank: usize,
        serving: &mut Serving,
        data: RawSpan,
    ) -> Result<(), Fault> {
        let start = (self.clock)();
        let first_offset = serving.offset;
        while serving.offset < data.len() {
            let answer = serving.answer();
            let head = bytemuck::bytes_of(&answer);
            let rest = Payload::Contiguous(data.part(serving.offset..data.len()));
            let Some(bytes) = self.try_send(rank, Kind::Data, head, rest, Doorbell::Now)? else {
                break;
            };
            self.volume(rank).bytes += bytes as u64;
            serving.offset += bytes;
        }
        if serving.offset > first_offset {
            let time = (self.clock)() - start;
            self.registry
                .costs
                .note_copy(data.len(), serving.offset - first_offset, time);
        }
        Ok(())
    }
}

impl Serving {
    fn answer(&self) -> Answer {
        Answer {
            get: self.pull.get.into(),
            offset: self.offset as u64,
        }
    }
}
