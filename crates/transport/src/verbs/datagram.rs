//! The UD side of [`Verbs`]: what a datagram looks like, and when one is sent, taken or dropped.

use std::collections::hash_map::Entry;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::device::{Action, Device};
use super::endpoint::{GRH_BYTES, Slot};
use super::reliable::Receipt;
use super::{Arrival, Ready, Verbs};
use crate::network::Clock;
use crate::tuning::{GRAIN_BYTES, UD_RECEIVES};
use crate::{Fault, Header, RawSpan};

/// The kinds of datagram. All but the first are numbered.
pub mod kind {
    pub const RECEIPT: u16 = 0;
    pub const FRAME: u16 = 1;
    pub const CONNECT: u16 = 2;
    pub const CONNECTED: u16 = 3;
    pub const REFUSE: u16 = 4;
}

/// Queue pair numbers repeat across hosts and jobs, so each datagram says whose it is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preface {
    job_key: u64,
    from: u32,
    to: u32,
    kind: u16,
    is_urgent: u16,
    number: u32,
    receipt: Receipt,
}

const BODY_START: usize = GRH_BYTES + size_of::<Preface>();
/// Receive slots that frames may hold. The rest stay posted, so that receipts always get through.
const MAX_HELD: usize = UD_RECEIVES - 32;
/// Fewer for those that came early, so that the ones they wait for find room.
const MAX_HELD_EARLY: usize = UD_RECEIVES / 2;
/// Bodies kept for reuse, so that a small message allocates nothing.
const MAX_SPARE_BODIES: usize = 64;

impl<D: Device> Verbs<D> {
    pub(super) fn send_frame_ud(
        &mut self,
        rank: usize,
        header: &Header,
        payload: RawSpan,
        clock: Clock,
    ) -> Result<Option<usize>, Fault> {
        if !self.peer(rank).sender.has_room() {
            return Ok(None);
        }
        let room =
            self.local.mtu_to(&self.addresses[rank]) - size_of::<Preface>() - size_of::<Header>();
        let payload = payload.first(room / GRAIN_BYTES * GRAIN_BYTES);
        payload.inspect(|payload| {
            self.send_datagram(
                rank,
                kind::FRAME,
                &[bytemuck::bytes_of(header), payload],
                clock(),
            )
        })?;
        header.count(payload.len(), &mut self.ud_volume);
        Ok(Some(payload.len()))
    }

    /// Sends a datagram reliably. Its copy is not in registered memory, so a silent peer holds up nobody else.
    pub(super) fn send_datagram(
        &mut self,
        rank: usize,
        kind: u16,
        parts: &[&[u8]],
        now: Duration,
    ) -> Result<(), Fault> {
        let mut body = self.spare_bodies.pop().unwrap_or_default();
        body.clear();
        parts.iter().for_each(|part| body.extend_from_slice(part));
        self.peer(rank).sender.push(kind, body);
        self.transmit(rank, now)
    }

    /// Sends whatever is due to one peer.
    fn transmit(&mut self, rank: usize, now: Duration) -> Result<(), Fault> {
        let action = self.action_towards(rank)?;
        let peer = Self::peer_in(&mut self.peers, rank, &self.job);
        let (receipt, queue) = (peer.receiver.receipt(), self.endpoint.ud.handle);
        let mut post = |kind: u16, number: u32, is_urgent: bool, body: &[u8]| {
            let (job_key, from, to) = (
                self.job.secret.datagram_key,
                self.job.rank as u32,
                rank as u32,
            );
            let preface = Preface {
                job_key,
                from,
                to,
                kind,
                is_urgent: is_urgent.into(),
                number,
                receipt,
            };
            RawSpan::during(body, |body| {
                self.endpoint
                    .try_send(queue, action, bytemuck::bytes_of(&preface), body)
            })
        };
        let mut has_receipt_gone = false;
        peer.sender.transmit(now, |number, kept, is_urgent| {
            post(kept.kind, number, is_urgent, &kept.body)
                .inspect(|&is_sent| has_receipt_gone |= is_sent)
        })?;
        if has_receipt_gone
            || peer.receiver.receipt_due.is_some_and(|due| due <= now)
                && post(kind::RECEIPT, 0, false, &[])?
        {
            peer.receiver.receipt_due = None;
        }
        self.watch(rank);
        Ok(())
    }

    fn action_towards(&mut self, rank: usize) -> Result<Action, Fault> {
        if let Some(action) = self.peer(rank).action {
            return Ok(action);
        }
        // The ranks of a node share a handle.
        let address_handle = match self
            .address_handles
            .entry(self.local.path_to(&self.addresses[rank]))
        {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let created = self.endpoint.device.create_address_handle(unknown.key());
                *unknown
                    .insert(created.map_err(|error| super::unreachable(&self.job, rank, error))?)
            }
        };
        let action = Action::SendDatagram {
            address_handle,
            remote_number: self.addresses[rank].queue_number,
            qkey: self.job.qkey(),
        };
        Ok(*self.peer(rank).action.insert(action))
    }

    /// Keeps a peer's timers running for as long as it has any.
    fn watch(&mut self, rank: usize) {
        let peer = Self::peer_in(&mut self.peers, rank, &self.job);
        if let Some(deadline) = peer
            .sender
            .deadline()
            .into_iter()
            .chain(peer.receiver.receipt_due)
            .min()
        {
            self.deadline = Some(
                self.deadline
                    .map_or(deadline, |earlier| earlier.min(deadline)),
            );
            if !std::mem::replace(&mut peer.is_watched, true) {
                self.watched.push(rank);
            }
        }
    }

    pub(super) fn run_timers(&mut self, clock: Clock) -> Result<(), Fault> {
        let Some(now) = self
            .deadline
            .and_then(|deadline| Some(clock()).filter(|now| *now >= deadline))
        else {
            return Ok(());
        };
        self.deadline = None;
        // Peers that still have timers go back in at the end.
        let count = self.watched.len();
        for index in 0..count {
            let rank = self.watched[index];
            self.peer(rank).is_watched = false;
            self.transmit(rank, now)?;
        }
        self.watched.drain(..count);
        Ok(())
    }

    /// Deals with the `bytes` that have landed in `slot`.
    pub(super) fn on_datagram(
        &mut self,
        slot: Slot,
        bytes: usize,
        now: Duration,
    ) -> Result<(), Fault> {
        let preface: Preface = self.endpoint.slot(slot).span().read(GRH_BYTES);
        let rank = preface.from as usize;
        let is_ours =
            preface.job_key == self.job.secret.datagram_key && preface.to as usize == self.job.rank;
        if bytes < BODY_START || !is_ours || rank >= self.addresses.len() {
            return Ok(self.endpoint.repost(slot)?);
        }
        let peer = Self::peer_in(&mut self.peers, rank, &self.job);
        peer.sender
            .acknowledge(preface.receipt, now, &mut self.spare_bodies);
        self.spare_bodies.truncate(MAX_SPARE_BODIES);

        let arrival = Arrival {
            rank,
            slot,
            start: BODY_START,
            end: bytes,
        };
        let has_room = self.held_datagrams
            < if peer.receiver.is_next(preface.number) {
                MAX_HELD
            } else {
                MAX_HELD_EARLY
            };
        let is_numbered = preface.kind != kind::RECEIPT;
        if is_numbered
            && has_room
            && peer.receiver.accept(
                preface.number,
                (preface.kind, arrival),
                preface.is_urgent != 0,
                now,
            )
        {
            self.held_datagrams += 1;
        } else {
            self.endpoint.repost(slot)?;
        }
        while let Some((kind, arrival)) = self.peer(rank).receiver.pop() {
            if kind == kind::FRAME {
                self.ready.push_back(Ready::Frame(arrival));
            } else {
                self.on_handshake(
                    rank,
                    kind,
                    self.endpoint.slot(arrival.slot).span().read(BODY_START),
                    now,
                )?;
                self.release(arrival.slot)?;
            }
        }
        self.watch(rank);
        Ok(())
    }
}
