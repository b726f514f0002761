//! What a rank keeps for each peer in use, and for an RC connection to it.

use std::collections::VecDeque;

use rmpi_verbs::Address;

use super::credit::{Credits, Window};
use super::device::{Action, QueuePair};
use super::message::Kind;
use super::pool::Slot;
use super::reliable::{Receiver, Sender};
use super::transfer::{Outbox, Read};

/// The body of a message, in its receive slot.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub rank: usize,
    pub slot: Slot,
    pub start: usize,
    pub end: usize,
}

pub struct Peer {
    /// Absent until something is sent to it.
    pub address: Option<Address>,
    pub connection: Option<Connection>,
    pub demand: Demand,
    pub sender: Sender,
    pub receiver: Receiver<(Kind, Arrival)>,
    /// How to send it a datagram.
    pub action: Option<Action>,
    /// Whether it is in the list of peers with a timer.
    pub has_timer: bool,
    pub outbox: Outbox,
    /// Whether it is in the list of peers for which the transport has work of its own.
    pub is_busy: bool,
    /// The chunks that it has been told to read, and has not answered for.
    pub chunks: usize,
    /// How many more frames to it are copied, because a zero-copy one found no receive.
    pub zero_copy_pause: u32,
}

impl Peer {
    /// `first` is the sequence number of the first datagram.
    pub fn new(first: u32) -> Self {
        Self {
            address: None,
            connection: None,
            demand: Demand::default(),
            sender: Sender::new(first),
            receiver: Receiver::new(first),
            action: None,
            has_timer: false,
            outbox: Outbox::default(),
            is_busy: false,
            chunks: 0,
            zero_copy_pause: 0,
        }
    }
}

/// The traffic with a peer that has no connection, in both directions.
#[derive(Default)]
pub struct Demand {
    pub bytes: usize,
    pub datagrams: usize,
    /// The rank's count of such datagrams when this count began.
    pub since: u64,
    /// Each makes the next try take more traffic.
    pub refusals: u32,
}

pub struct Connection {
    pub queue_pair: QueuePair,
    pub state: ConnectionState,
    /// This side's first packet sequence number.
    pub psn: u32,
    pub credits: Credits,
    pub window: Window,
    /// Whether the last try to send found no credit.
    pub is_stalled: bool,
    /// The rank's count of datagrams without a connection, when this one was last used.
    pub last_used: u64,
    /// Whether both adapters can do RDMA reads.
    pub has_reads: bool,
    pub reads: VecDeque<Read>,
    /// How many of those, at the back, have come since reads were last posted.
    pub new_reads: usize,
    pub reads_under_way: u8,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum ConnectionState {
    /// This side has sent `Connect`.
    Connecting,
    /// The peer can receive on it. It is not used until the datagrams before this number have their ACKs.
    Switching(u32),
    Open,
    Closing(Closing),
}

impl ConnectionState {
    /// Whether the handshake is over, and neither side has begun to close.
    pub fn is_established(self) -> bool {
        matches!(self, Self::Open | Self::Switching(_))
    }
}

/// Which of the four messages that close a connection have passed.
#[derive(Clone, Copy, PartialEq, Debug, Default)]
pub struct Closing {
    pub has_sent_last: bool,
    pub has_got_last: bool,
    pub has_sent_closed: bool,
    pub has_got_closed: bool,
}
