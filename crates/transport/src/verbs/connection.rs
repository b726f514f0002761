//! The RC side of [`Verbs`]: which peers get a connection, and the handshake over UD that makes one.
//!
//! Both sides say the same two things, CONNECT and then CONNECTED, so it does not matter who starts or whether both
//! do. A rank switches only when all its datagrams have their receipts, and so order holds across the switch.

use std::time::Duration;

use rmpi_control::settings::VerbsMode;

use super::Verbs;
use super::datagram::kind;
use super::device::{Device, QueuePair, Service};
use crate::Fault;
use crate::network::Clock;
use crate::tuning::{PROMOTION_BYTES, PROMOTION_FRAME_BYTES, RC_SEND_DEPTH};

const PSN_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy)]
pub enum Connection {
    /// None yet, after this much traffic.
    Unearned(usize),
    /// This side has sent CONNECT.
    Forming(QueuePair),
    /// The peer can receive on it.
    Made(QueuePair),
    /// One side has no room for it.
    Refused,
}

/// How the next frame to a peer must go.
pub enum Lane {
    Ud,
    /// Through this queue pair.
    Rc(usize),
    /// Not yet.
    Closed,
}

impl<D: Device> Verbs<D> {
    /// The lane for `bytes` more to `rank`, which count towards a connection.
    pub(super) fn lane(&mut self, rank: usize, bytes: usize, clock: Clock) -> Result<Lane, Fault> {
        let mode = self.job.mode;
        let peer = self.peer(rank);
        match &mut peer.connection {
            Connection::Made(queue_pair) if peer.sender.is_idle() => {
                return Ok(Lane::Rc(queue_pair.handle));
            }
            Connection::Made(_) => return Ok(Lane::Closed),
            Connection::Unearned(traffic) if mode != VerbsMode::Ud => {
                *traffic += bytes.max(PROMOTION_FRAME_BYTES);
                if mode == VerbsMode::Rc || *traffic >= PROMOTION_BYTES {
                    self.offer(rank, clock())?;
                }
            }
            _ => {}
        }
        Ok(if mode == VerbsMode::Rc {
            Lane::Closed
        } else {
            Lane::Ud
        })
    }

    /// The queue pair on which this rank and `rank` can read each other's memory, if there is one yet.
    pub(super) fn reading_queue(&mut self, rank: usize) -> Option<usize> {
        let Connection::Made(queue_pair) = self.peer(rank).connection else {
            return None;
        };
        (self.local.reads_with(&self.addresses[rank]) > 0).then_some(queue_pair.handle)
    }

    /// Whether there is a connection to `rank`, or one may yet be made.
    pub(super) fn may_connect(&mut self, rank: usize) -> bool {
        match self.peer(rank).connection {
            Connection::Unearned(_) => self.rc_peers.len() < self.job.max_connections(),
            Connection::Forming(_) | Connection::Made(_) => true,
            Connection::Refused => false,
        }
    }

    /// Makes a queue pair for `rank` and sends CONNECT, if there is room for one.
    fn offer(&mut self, rank: usize, now: Duration) -> Result<(), Fault> {
        let created = self
            .may_connect(rank)
            .then(|| self.endpoint.create_queue_pair(0, RC_SEND_DEPTH));
        let queue_pair = match created {
            Some(Ok(queue_pair)) => queue_pair,
            Some(Err(error)) if self.job.mode == VerbsMode::Rc => {
                return Err(format!(
                    "{}: {error}\n  --transport shm,verbs needs fewer connections.",
                    self.job.port
                )
                .into());
            }
            _ => {
                self.peer(rank).connection = Connection::Refused;
                return Ok(());
            }
        };
        self.rc_peers.insert(queue_pair.number, rank);
        self.peer(rank).connection = Connection::Forming(queue_pair);
        self.send_datagram(
            rank,
            kind::CONNECT,
            &[&queue_pair.number.to_ne_bytes()],
            now,
        )
    }

    /// Takes a step of the handshake. Only CONNECT has a body: the number of the peer's queue pair.
    pub(super) fn on_handshake(
        &mut self,
        rank: usize,
        kind: u16,
        remote_number: u32,
        now: Duration,
    ) -> Result<(), Fault> {
        if let (kind::CONNECT, Connection::Unearned(_)) = (kind, self.peer(rank).connection) {
            self.offer(rank, now)?;
        }
        match (kind, self.peer(rank).connection) {
            (kind::CONNECT, Connection::Refused) => {
                self.send_datagram(rank, kind::REFUSE, &[], now)?
            }
            (kind::CONNECT, Connection::Forming(queue_pair)) => {
                // Only the job knows these, so the adapter itself rejects a stranger's packets.
                let psn = |rank: usize| {
                    ((self.job.secret.fabric_seed >> 32) as u32).wrapping_add(rank as u32)
                        & PSN_MASK
                };
                let (path, mtu) = (
                    self.local.path_to(&self.addresses[rank]),
                    self.local.mtu_to(&self.addresses[rank]),
                );
                let reads = self.local.reads_with(&self.addresses[rank]);
                let service = Service::Rc {
                    path,
                    mtu,
                    reads,
                    remote_number,
                    remote_psn: psn(rank),
                    psn: psn(self.job.rank),
                };
                let started =
                    self.endpoint
                        .device
                        .start(queue_pair.handle, self.local.pkey_index, service);
                started.map_err(|error| super::unreachable(&self.job, rank, error))?;
                self.send_datagram(rank, kind::CONNECTED, &[], now)?;
            }
            (kind::CONNECTED, Connection::Forming(queue_pair)) => {
                tracing::debug!(
                    rank = self.job.rank,
                    peer = rank,
                    "an RC connection is made"
                );
                self.peer(rank).connection = Connection::Made(queue_pair);
                // The peer may not switch until it has the receipt.
                self.peer(rank).receiver.receipt_due = Some(Duration::ZERO);
            }
            (kind::REFUSE, Connection::Forming(queue_pair)) => {
                self.rc_peers.remove(&queue_pair.number);
                self.endpoint.device.destroy_queue_pair(queue_pair.handle);
                self.peer(rank).connection = Connection::Refused;
            }
            _ => {}
        }
        Ok(())
    }
}
