//! Which peers get an RC connection, and the handshakes that open and close one.
//!
//! In each handshake both sides say the same things, so it does not matter who starts, or whether both do.
//!
//! - To open: `Connect`, and then `Connected`. A rank switches to RC only when its earlier datagrams have their ACKs.
//! - To close: `Last` on the connection itself, and `Closed` once the peer's `Last` has come and nothing is under way.
//!   A rank goes back to UD only when it has the peer's `Closed`.

use std::collections::VecDeque;
use std::time::Duration;

use rmpi_control::settings::VerbsMode;

use super::credit::{Credits, Window};
use super::device::{Device, Service};
use super::message::{Connect, Kind, broken, require};
use super::peer::{Closing, Connection, ConnectionState, Demand};
use super::state::{Ready, Verbs};
use crate::fault::Fault;
use crate::tuning::{EVICTION_DATAGRAMS, PROMOTION_BYTES, PROMOTION_FRAME_BYTES};

const PSN_MASK: u32 = (1 << 24) - 1;

/// Who gets a connection.
impl<D: Device> Verbs<D> {
    fn has_free_connection(&self) -> bool {
        self.rc_peers.len() < self.endpoint.sizes.connections && self.orphaned_receives == 0
    }

    /// Counts a datagram to or from `rank` that stands for `bytes`, and connects if that has become worth its cost.
    pub(super) fn count_demand(&mut self, rank: usize, bytes: usize) -> Result<(), Fault> {
        if self.peers[rank].connection.is_some() || self.endpoint.sizes.connections == 0 {
            return Ok(());
        }
        self.unconnected_datagrams += 1;
        let has_free_connection = self.has_free_connection();
        let demand = &mut self.peers[rank].demand;
        if demand.datagrams == 0 {
            demand.since = self.unconnected_datagrams;
        }
        demand.datagrams += 1;
        demand.bytes = demand
            .bytes
            .saturating_add(bytes.max(PROMOTION_FRAME_BYTES));
        // A refused try wastes a queue pair, so each makes the next take 16 times the traffic. Little is lost by that: a
        // peer that gets room asks for the connection itself.
        let patience = 16usize.pow(demand.refusals.min(4));
        if has_free_connection && demand.bytes >= PROMOTION_BYTES * patience {
            self.connect(rank)?;
        } else if !has_free_connection && demand.datagrams >= EVICTION_DATAGRAMS * patience {
            demand.datagrams = 0;
            let since = demand.since;
            self.evict_for(rank, since);
        }
        Ok(())
    }

    /// Closes the least recently used connection for `successor`, if it has not been used `since`.
    fn evict_for(&mut self, successor: usize, since: u64) {
        let open = self.rc_peers.values().filter_map(|&rank| {
            let connection = self.peers[rank].connection.as_ref()?;
            let is_open = connection.state.is_established();
            // A peer that has not had this side's `Connected` could not answer a `Last`.
            (is_open && self.peers[rank].sender.is_idle()).then_some((connection.last_used, rank))
        });
        if let Some((last_used, victim)) = open.min()
            && last_used < since
            && self.eviction.is_none()
            && self.orphaned_receives == 0
            && let Some(connection) = &mut self.busy(victim).connection
        {
            connection.state = ConnectionState::Closing(Closing::default());
            self.eviction = Some((victim, successor));
            self.counts.evictions += 1;
        }
    }
}

/// Opening.
impl<D: Device> Verbs<D> {
    /// Makes a queue pair for `rank`, which has none, and sends `Connect`, if there is room for one.
    pub(super) fn connect(&mut self, rank: usize) -> Result<(), Fault> {
        if !self.has_free_connection() {
            return Ok(());
        }
        let address = self.address_of(rank)?;
        let queue_pair = match self.endpoint.create_connection(self.rc_peers.len()) {
            Ok(queue_pair) => queue_pair,
            Err(error) if self.job.mode == VerbsMode::Rc => {
                return Err(self.job.port_fault(format!(
                    "{error}\n  --transport shm,verbs needs fewer connections."
                )));
            }
            Err(_) => {
                self.on_refusal(rank);
                return Ok(());
            }
        };
        // Only the job knows its packet sequence numbers, so the adapter itself rejects a stranger's packets, and those
        // of an earlier connection.
        self.connections_made = self.connections_made.wrapping_add(1);
        let seed = (self.job.secret.fabric_seed >> 32) as u32 | 1;
        let psn = seed.wrapping_mul(self.connections_made) & PSN_MASK;
        self.rc_peers.insert(queue_pair.number, rank);
        self.peers[rank].connection = Some(Connection {
            queue_pair,
            state: ConnectionState::Connecting,
            psn,
            credits: Credits::default(),
            window: Window::default(),
            is_stalled: false,
            last_used: self.unconnected_datagrams,
            has_reads: self.local.reads_with(&address) > 0,
            reads: VecDeque::new(),
            new_reads: 0,
            reads_under_way: 0,
        });
        let connect = Connect {
            queue_number: queue_pair.number,
            psn,
            window: self.endpoint.sizes.window as u32,
        };
        self.send_datagram(rank, Kind::Connect, &[bytemuck::bytes_of(&connect).into()])
    }

    pub(super) fn on_connect(&mut self, rank: usize, theirs: Connect) -> Result<(), Fault> {
        let address = &self.address_of(rank)?;
        if self.peers[rank].connection.is_none() {
            self.connect(rank)?;
        }
        let Some(connection) = &mut self.peers[rank].connection else {
            return self.send_datagram(rank, Kind::Refuse, &[]);
        };
        let is_first = connection.credits.window == 0 && theirs.window > 0;
        require(is_first, rank, "a connection opens once, with a window")?;
        connection.credits.window = theirs.window;
        let service = Service::Rc {
            path: self.local.path_to(address),
            mtu: self.local.mtu_to(address),
            reads: self.local.reads_with(address),
            remote_number: theirs.queue_number,
            remote_psn: theirs.psn & PSN_MASK,
            psn: connection.psn,
        };
        let pkey_index = self.local.probe.pkey_index;
        self.endpoint
            .device
            .start(connection.queue_pair.handle, pkey_index, service)
            .map_err(|error| self.job.unreachable(rank, error))?;
        self.send_datagram(rank, Kind::Connected, &[])
    }

    pub(super) fn on_connected(&mut self, rank: usize) -> Result<(), Fault> {
        let peer = &mut self.peers[rank];
        let is_started =
            |it: &&mut Connection| it.state == ConnectionState::Connecting && it.credits.window > 0;
        let Some(connection) = peer.connection.as_mut().filter(is_started) else {
            return Err(broken(rank, "`Connected` follows `Connect`"));
        };
        tracing::debug!(
            rank = self.job.rank,
            peer = rank,
            "an RC connection is made"
        );
        connection.state = ConnectionState::Switching(peer.sender.end());
        peer.demand = Demand::default();
        // The peer may not switch to RC until it has the ACK of its `Connected`, so that goes at once.
        peer.receiver.ack_due = Some(Duration::ZERO);
        Ok(())
    }

    pub(super) fn on_refuse(&mut self, rank: usize) -> Result<(), Fault> {
        let is_asked = self
            .connection(rank)
            .is_some_and(|it| it.credits.window == 0);
        require(is_asked, rank, "`Refuse` answers `Connect`")?;
        self.destroy_connection(rank);
        self.on_refusal(rank);
        Ok(())
    }

    fn on_refusal(&mut self, rank: usize) {
        let demand = &mut self.peers[rank].demand;
        *demand = Demand {
            refusals: demand.refusals.saturating_add(1),
            ..Demand::default()
        };
    }

    fn destroy_connection(&mut self, rank: usize) {
        if let Some(Connection {
            queue_pair, window, ..
        }) = self.peers[rank].connection.take()
        {
            self.orphaned_receives += window.held();
            self.rc_peers.remove(&queue_pair.number);
            self.endpoint.device.destroy_queue_pair(queue_pair.handle);
        }
    }
}

/// Closing.
impl<D: Device> Verbs<D> {
    pub(super) fn on_last(&mut self, rank: usize) {
        if let Some(connection) = &mut self.busy(rank).connection {
            let closing = match connection.state {
                ConnectionState::Closing(closing) => closing,
                _ => Closing::default(),
            };
            connection.state = ConnectionState::Closing(Closing {
                has_got_last: true,
                ..closing
            });
        }
    }

    pub(super) fn on_closed(&mut self, rank: usize) -> Result<(), Fault> {
        let Some(ConnectionState::Closing(closing)) = self.connection(rank).map(|it| &mut it.state)
        else {
            return Err(broken(rank, "`Closed` follows `Last`"));
        };
        closing.has_got_closed = true;
        // The peer's next datagram may ask for a new connection.
        self.go_on_closing(rank)
    }

    /// Takes the next steps, if the connection to `rank` is closing.
    pub(super) fn go_on_closing(&mut self, rank: usize) -> Result<(), Fault> {
        let Some(connection) = &mut self.peers[rank].connection else {
            return Ok(());
        };
        let ConnectionState::Closing(mut closing) = connection.state else {
            return Ok(());
        };
        let queue = connection.queue_pair.handle;
        if !closing.has_sent_last && connection.credits.left() > 0 && self.endpoint.has_room(queue)
        {
            self.endpoint
                .send_last(queue, connection.action(Kind::Last))?;
            connection.credits.spend();
            connection.window.on_told();
            closing.has_sent_last = true;
        }
        // A zero-copy frame still needs the connection for its read.
        let is_unread = |it: &Ready| matches!(it, Ready::ZeroCopy(arrival) if arrival.rank == rank);
        let is_quiet = connection.reads.is_empty()
            && self.endpoint.is_drained(queue)
            && !self.ready.iter().any(is_unread);
        let must_send_closed =
            closing.has_sent_last && closing.has_got_last && is_quiet && !closing.has_sent_closed;
        closing.has_sent_closed |= must_send_closed;
        connection.state = ConnectionState::Closing(closing);
        if must_send_closed {
            self.send_datagram(rank, Kind::Closed, &[])?;
        }
        if closing.has_sent_closed && closing.has_got_closed {
            tracing::debug!(
                rank = self.job.rank,
                peer = rank,
                "an RC connection is given back"
            );
            self.destroy_connection(rank);
            if let Some((_, successor)) = self.eviction.take_if(|(victim, _)| *victim == rank)
                && self.peers[successor].connection.is_none()
            {
                self.connect(successor)?;
            }
        }
        Ok(())
    }
}
