//! Sends one message of any kind, on RC if the peer has an open connection and otherwise on UD.

use rmpi_control::message::Volume;
use rmpi_control::settings::VerbsMode;

use super::credit::COUNT_MASK;
use super::device::{Action, Device, Doorbell};
use super::message::Kind;
use super::peer::{Connection, ConnectionState};
use super::state::Verbs;
use crate::fault::Fault;
use crate::frame::{Header, Payload};
use crate::rma::Region;

/// How the next message to a peer must go.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Ud,
    Rc,
    /// It must wait while a connection opens or closes, so that order holds across the switch.
    Closed,
}

impl Connection {
    /// The action that sends a message of `kind`, and the count of freed receives with it.
    #[inline]
    pub fn action(&self, kind: Kind) -> Action {
        Action::Send {
            immediate: (kind as u32) << COUNT_MASK.count_ones() | self.window.count(),
        }
    }

    /// A frame leaves the last credit, so that a peer that computes can still be asked for a long message.
    #[inline]
    fn has_credit(&self, kind: Kind) -> bool {
        self.credits.left() > u32::from(kind.waits_for_rank())
    }
}

impl<D: Device> Verbs<D> {
    #[inline]
    pub(super) fn lane(&mut self, rank: usize) -> Result<Lane, Fault> {
        let is_rc_only = self.job.mode == VerbsMode::Rc;
        let peer = self.peer(rank);
        Ok(match peer.connection.as_mut().map(|it| &mut it.state) {
            Some(ConnectionState::Open) => Lane::Rc,
            Some(state @ &mut ConnectionState::Switching(end))
                if peer.sender.has_delivered(end) =>
            {
                *state = ConnectionState::Open;
                Lane::Rc
            }
            None | Some(ConnectionState::Connecting) if !is_rc_only => Lane::Ud,
            None => {
                self.connect(rank)?;
                Lane::Closed
            }
            Some(_) => Lane::Closed,
        })
    }

    /// Sends `head` and as much of `payload` as fits. Returns how much that was, or `None` if there is no room now.
    #[inline]
    pub(super) fn try_send(
        &mut self,
        rank: usize,
        kind: Kind,
        head: &[u8],
        payload: Payload,
        doorbell: Doorbell,
    ) -> Result<Option<usize>, Fault> {
        let connection = match (self.lane(rank)?, &mut self.peers[rank].connection) {
            (Lane::Rc, Some(connection)) => connection,
            (Lane::Ud, _) => return self.try_send_ud(rank, kind, head, payload),
            _ => return Ok(None),
        };
        if !connection.has_credit(kind) {
            self.counts.stalls += u64::from(!std::mem::replace(&mut connection.is_stalled, true));
            return Ok(None);
        }
        let queue = connection.queue_pair.handle;
        let payload = payload.first(self.endpoint.room_bytes(queue, head.len()));
        let action = connection.action(kind);
        if !self
            .endpoint
            .try_send(queue, action, head, payload, doorbell)?
        {
            return Ok(None);
        }
        connection.credits.spend();
        connection.window.on_told();
        connection.is_stalled = false;
        connection.last_used = self.unconnected_datagrams;
        Ok(Some(payload.len()))
    }

    /// Whether `rank` can be told to read this rank's memory: `None` if not, and otherwise whether a message of `kind`
    /// that does so would find room now.
    pub(super) fn may_expose(&mut self, rank: usize, kind: Kind) -> Result<Option<bool>, Fault> {
        let is_open = self.lane(rank)? == Lane::Rc;
        let connection = self.peers[rank].connection.as_ref();
        Ok(connection.filter(|it| is_open && it.has_reads).map(|it| {
            let bytes = size_of::<Header>() + size_of::<Region>();
            it.has_credit(kind) && self.endpoint.may_send(it.queue_pair.handle, bytes)
        }))
    }

    /// The statistics of the lane that the last message to `rank` took.
    #[inline]
    pub(super) fn volume(&mut self, rank: usize) -> &mut Volume {
        match &self.peers[rank].connection {
            Some(connection) if connection.state == ConnectionState::Open => &mut self.rc_volume,
            _ => &mut self.ud_volume,
        }
    }
}
