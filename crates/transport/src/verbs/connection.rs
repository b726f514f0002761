//! The RC side of [`Verbs`]: which peers get a connection, and the handshake over UD that makes one.
//!
//! Both sides say the same two things, CONNECT and then CONNECTED, so it does not matter who starts or whether both
//! do. A rank switches only when all its datagrams have their ACKs, and so order holds across the switch.

use std::time::Duration;

use rmpi_control::settings::VerbsMode;

use super::datagram::kind;
use super::device::{Device, QueuePair, Service};
use super::state::{Connection, Verbs};
use crate::fault::Fault;
use crate::tuning::{PROMOTION_BYTES, PROMOTION_FRAME_BYTES, RC_SEND_DEPTH};

const PSN_MASK: u32 = (1 << 24) - 1;

/// How the next frame to a peer must go.
pub enum Lane {
    Ud,
    /// Through this queue pair.
    Rc(usize),
    /// It must wait for the connection, or for the ACKs of earlier datagrams.
    Closed,
}

impl<D: Device> Verbs<D> {
    /// The lane for `bytes` more to `rank`, which count towards a connection.
    pub(super) fn lane(&mut self, rank: usize, bytes: usize) -> Result<Lane, Fault> {
        let mode = self.job.mode;
        let peer = self.peer(rank);
        match &mut peer.connection {
            Connection::Connected(queue_pair) if peer.sender.is_idle() => {
                return Ok(Lane::Rc(queue_pair.handle));
            }
            Connection::Connected(_) => return Ok(Lane::Closed),
            Connection::NotYet(traffic) if mode != VerbsMode::Ud => {
                *traffic += bytes.max(PROMOTION_FRAME_BYTES);
                if mode == VerbsMode::Rc || *traffic >= PROMOTION_BYTES {
                    self.begin_connecting(rank)?;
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
    pub(super) fn reading_queue(&self, rank: usize) -> Option<usize> {
        let Connection::Connected(queue_pair) = self.peers.get(rank)?.connection else {
            return None;
        };
        (self.local.reads_with(&self.addresses[rank]) > 0).then_some(queue_pair.handle)
    }

    /// Whether there is a connection to `rank`, or one may yet be made.
    pub(super) fn may_connect(&self, rank: usize) -> bool {
        match self.peers.get(rank).map(|peer| peer.connection) {
            None | Some(Connection::NotYet(_)) => self.rc_peers.len() < self.job.max_connections(),
            Some(Connection::Connecting(_) | Connection::Connected(_)) => true,
            Some(Connection::Refused) => false,
        }
    }

    /// Makes a queue pair for `rank` and sends CONNECT, if there is room for one.
    fn begin_connecting(&mut self, rank: usize) -> Result<(), Fault> {
        let created = self
            .may_connect(rank)
            .then(|| self.endpoint.create_queue_pair(0, RC_SEND_DEPTH));
        let queue_pair = match created {
            Some(Ok(queue_pair)) => queue_pair,
            Some(Err(error)) if self.job.mode == VerbsMode::Rc => {
                return Err(self.job.port_fault(format!(
                    "{error}\n  --transport shm,verbs needs fewer connections."
                )));
            }
            _ => {
                self.peer(rank).connection = Connection::Refused;
                return Ok(());
            }
        };
        self.rc_peers.insert(queue_pair.number, rank);
        self.peer(rank).connection = Connection::Connecting(queue_pair);
        self.send_datagram(
            rank,
            kind::CONNECT,
            &[queue_pair.number.to_ne_bytes()[..].into()],
        )
    }

    /// Takes a step of the handshake. Only CONNECT has a body: the number of the peer's queue pair.
    pub(super) fn on_handshake(
        &mut self,
        rank: usize,
        kind: u16,
        remote_number: u32,
    ) -> Result<(), Fault> {
        if let (kind::CONNECT, Connection::NotYet(_)) = (kind, self.peer(rank).connection) {
            self.begin_connecting(rank)?;
        }
        match (kind, self.peer(rank).connection) {
            (kind::CONNECT, Connection::Refused) => self.send_datagram(rank, kind::REFUSE, &[])?,
            (kind::CONNECT, Connection::Connecting(queue_pair)) => {
                self.start_queue_pair(rank, queue_pair, remote_number)?;
                self.send_datagram(rank, kind::CONNECTED, &[])?;
            }
            (kind::CONNECTED, Connection::Connecting(queue_pair)) => {
                tracing::debug!(
                    rank = self.job.rank,
                    peer = rank,
                    "an RC connection is made"
                );
                self.peer(rank).connection = Connection::Connected(queue_pair);
                // The peer may not switch to RC until it has the ACK of its CONNECTED, so that goes at once.
                self.peer(rank).receiver.ack_due = Some(Duration::ZERO);
            }
            (kind::REFUSE, Connection::Connecting(queue_pair)) => {
                self.rc_peers.remove(&queue_pair.number);
                self.endpoint.device.destroy_queue_pair(queue_pair.handle);
                self.peer(rank).connection = Connection::Refused;
            }
            _ => {}
        }
        Ok(())
    }

    fn start_queue_pair(
        &mut self,
        rank: usize,
        queue_pair: QueuePair,
        remote_number: u32,
    ) -> Result<(), Fault> {
        // Only the job knows its packet sequence numbers, so the adapter itself rejects a stranger's packets.
        let psn = |rank: usize| {
            ((self.job.secret.fabric_seed >> 32) as u32).wrapping_add(rank as u32) & PSN_MASK
        };
        let address = &self.addresses[rank];
        let service = Service::Rc {
            path: self.local.path_to(address),
            mtu: self.local.mtu_to(address),
            reads: self.local.reads_with(address),
            remote_number,
            remote_psn: psn(rank),
            psn: psn(self.job.rank),
        };
        let started = self
            .endpoint
            .device
            .start(queue_pair.handle, self.local.pkey_index, service);
        started.map_err(|error| self.job.unreachable(rank, error))
    }
}
