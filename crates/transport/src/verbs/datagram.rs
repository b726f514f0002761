//! The UD side of [`Verbs`]: what a datagram looks like, and when one is sent, taken or dropped.

use std::collections::hash_map::Entry;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::device::{Action, Device, Doorbell};
use super::message::Kind;
use super::peer::Arrival;
use super::pool::{GRH_BYTES, Slot};
use super::reliable::Ack;
use super::state::Verbs;
use crate::fault::Fault;
use crate::frame::{GRAIN_BYTES, Header, Payload, WHOLE_BYTES};
use crate::tuning::{RECEIVE_BATCH, UD_RECEIVES};

/// Queue pair numbers repeat across hosts and jobs, so each datagram says whose it is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct UdHeader {
    job_key: u64,
    from: u32,
    to: u32,
    kind: u16,
    /// Whether the ACK should not wait for a reply to ride on.
    is_urgent: u16,
    number: u32,
    ack: Ack,
}

const BODY_START: usize = GRH_BYTES + size_of::<UdHeader>();
/// Receive slots that frames may hold. The rest stay posted, so that ACKs always get through.
const MAX_HELD: usize = UD_RECEIVES - 32 - RECEIVE_BATCH;
/// Fewer for datagrams that have come out of order, so that the ones which they wait for find a slot.
const MAX_HELD_EARLY: usize = UD_RECEIVES / 2;
/// Bodies kept for reuse, so that a small message allocates nothing.
const MAX_SPARE_BODIES: usize = 64;

const _: () = assert!(MAX_HELD_EARLY < MAX_HELD);
const _: () = assert!(
    size_of::<UdHeader>() + size_of::<Header>() + WHOLE_BYTES <= 256,
    "that is the least MTU"
);

impl<D: Device> Verbs<D> {
    /// See [`Self::try_send`].
    pub(super) fn try_send_ud(
        &mut self,
        rank: usize,
        kind: Kind,
        head: &[u8],
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        if !self.peer(rank).sender.has_room() {
            return Ok(None);
        }
        let address = self.address_of(rank)?;
        let room = self.local.mtu_to(&address) - size_of::<UdHeader>() - head.len();
        let payload = payload.first(room / GRAIN_BYTES * GRAIN_BYTES);
        self.send_datagram(rank, kind, &[head.into(), payload])?;
        self.count_demand(rank, payload.len())?;
        Ok(Some(payload.len()))
    }

    /// Sends a datagram reliably. The copy for resends is not in registered memory, so a silent peer holds up no other.
    pub(super) fn send_datagram(
        &mut self,
        rank: usize,
        kind: Kind,
        parts: &[Payload],
    ) -> Result<(), Fault> {
        let mut body = self.spare_bodies.pop().unwrap_or_default();
        body.clear();
        for part in parts {
            part.append_to(&mut body);
        }
        self.peer(rank).sender.push(kind, body);
        self.transmit(rank, (self.clock)())
    }

    /// Sends whatever is due to one peer.
    fn transmit(&mut self, rank: usize, now: Duration) -> Result<(), Fault> {
        let action = self.action_towards(rank)?;
        let peer = &mut self.peers[rank];
        let ack = peer.receiver.ack();
        let queue = self.endpoint.ud.handle;
        let mut post = |kind: Kind, number: u32, is_urgent: bool, body: &[u8]| {
            let header = UdHeader {
                job_key: self.job.secret.datagram_key,
                from: self.job.rank as u32,
                to: rank as u32,
                kind: kind as u16,
                is_urgent: is_urgent.into(),
                number,
                ack,
            };
            self.endpoint.try_send(
                queue,
                action,
                bytemuck::bytes_of(&header),
                body.into(),
                Doorbell::Now,
            )
        };
        let mut has_ack_gone = false;
        peer.sender.transmit(now, |number, kept, is_urgent| {
            post(kept.kind, number, is_urgent, &kept.body)
                .inspect(|&is_sent| has_ack_gone |= is_sent)
        })?;
        if !has_ack_gone && peer.receiver.ack_due.is_some_and(|due| due <= now) {
            has_ack_gone = post(Kind::Ack, 0, false, &[])?;
        }
        if has_ack_gone {
            peer.receiver.ack_due = None;
        }
        self.set_timer(rank);
        Ok(())
    }

    fn action_towards(&mut self, rank: usize) -> Result<Action, Fault> {
        if let Some(action) = self.peer(rank).action {
            return Ok(action);
        }
        let address = self.address_of(rank)?;
        // The ranks of a node share an address handle.
        let address_handle = match self.address_handles.entry(self.local.path_to(&address)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let created = self.endpoint.device.create_address_handle(unknown.key());
                *unknown.insert(created.map_err(|error| self.job.unreachable(rank, error))?)
            }
        };
        let action = Action::SendDatagram {
            address_handle,
            remote_number: address.queue_number,
            qkey: self.job.qkey(),
        };
        Ok(*self.peer(rank).action.insert(action))
    }

    /// Makes [`Self::run_timers`] look at a peer when its next resend or ACK is due, if it has one.
    pub(super) fn set_timer(&mut self, rank: usize) {
        let peer = &mut self.peers[rank];
        if let Some(deadline) = peer
            .sender
            .deadline()
            .into_iter()
            .chain(peer.receiver.ack_due)
            .min()
        {
            self.deadline = Some(
                self.deadline
                    .map_or(deadline, |earlier| earlier.min(deadline)),
            );
            if !std::mem::replace(&mut peer.has_timer, true) {
                self.timed_peers.push(rank);
            }
        }
    }

    pub(super) fn run_timers(&mut self) -> Result<(), Fault> {
        let Some(deadline) = self.deadline else {
            return Ok(());
        };
        let now = (self.clock)();
        if now < deadline {
            return Ok(());
        }
        self.deadline = None;
        // Peers that still have timers go back in at the end of the list.
        let count = self.timed_peers.len();
        for index in 0..count {
            let rank = self.timed_peers[index];
            self.peers[rank].has_timer = false;
            self.transmit(rank, now)?;
        }
        self.timed_peers.drain(..count);
        Ok(())
    }

    /// Gives the datagram of `bytes` in `slot` to its sender's receiver, or drops it. Returns that sender, unless it is a
    /// stranger.
    pub(super) fn accept_datagram(&mut self, slot: Slot, bytes: usize) -> Option<usize> {
        let header: UdHeader = self.endpoint.pool.slot(slot).span().read(GRH_BYTES);
        let rank = header.from as usize;
        let is_ours = bytes >= BODY_START
            && header.job_key == self.job.secret.datagram_key
            && header.to as usize == self.job.rank
            && rank < self.job.size;
        let Some(kind) = u8::try_from(header.kind)
            .ok()
            .and_then(Kind::from_code)
            .filter(|_| is_ours)
        else {
            self.spent_ud_slots.push(slot);
            return None;
        };
        let now = (self.clock)();
        self.peer(rank);
        let peer = &mut self.peers[rank];
        peer.sender
            .acknowledge(header.ack, now, &mut self.spare_bodies);
        self.spare_bodies.truncate(MAX_SPARE_BODIES);

        let arrival = Arrival {
            rank,
            slot,
            start: BODY_START,
            end: bytes,
        };
        let most_held = match peer.receiver.is_next(header.number) {
            true if kind.waits_for_rank() || kind == Kind::Data => MAX_HELD,
            // It is dealt with at once, so a rank that computes still hears of credits and pulls.
            true => usize::MAX,
            false => MAX_HELD_EARLY,
        };
        let is_urgent = header.is_urgent != 0;
        if kind != Kind::Ack
            && self.held_datagrams < most_held
            && peer
                .receiver
                .accept(header.number, (kind, arrival), is_urgent, now)
        {
            self.held_datagrams += 1;
        } else {
            self.spent_ud_slots.push(slot);
        }
        Some(rank)
    }
}
