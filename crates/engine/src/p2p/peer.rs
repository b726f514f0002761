//! What a rank keeps for each peer in use.

use std::collections::VecDeque;
use std::ops::Range;

use rmpi_transport::Region;

use crate::packet::Packet;

#[derive(Default)]
pub struct Peer {
    /// The lengths of all messages to it, for `--report`.
    pub sent_bytes: u64,
    /// What the messages sent to it since its last packet may cost it.
    pub unheard_bytes: usize,
    /// Whether it has withdrawn this rank's credit for eager messages.
    pub refuses_eager: bool,
    /// Whether this rank has withdrawn its credit.
    pub is_refused: bool,
    /// Whether it is in the list of peers whose backlog is to be flushed.
    pub is_backlogged: bool,
    pub fragments: Fragments,
    /// The regions that it has been cleared to put to, in the order in which it will finish with them.
    pub targets: VecDeque<Target>,

    pub backlog: Backlog,
}

/// Where the next fragments of a peer's eager message go.
#[derive(Default, Clone, Copy, PartialEq)]
pub enum Fragments {
    /// No message is incomplete.
    #[default]
    None,
    Receive(usize),
    Unexpected(usize),
    /// This many bytes are dropped, since no receive can ever take them.
    Stray(usize),
}

#[derive(Clone, Copy)]
pub struct Target {
    pub receive: usize,
    pub region: Region,
}

/// The work that waits for the transport to one peer, most urgent first. So a long message never holds up the answers
/// that the other direction needs.
#[derive(Default)]
pub struct Backlog {
    /// Regions that the peer is done with.
    pub to_deregister: Vec<(u32, Holder)>,
    /// Receives that have yet to ask for their message.
    pub to_answer: VecDeque<usize>,
    /// Packets without data, each with the receive that is not done until it has gone.
    pub control: VecDeque<(Packet, Option<usize>)>,
    /// Sends whose RTS or eager data has not all gone, in the order of posting.
    pub sends: VecDeque<usize>,
    /// Parts of messages that the peer has cleared.
    pub parts: VecDeque<Part>,
}

/// The request that a region belongs to.
#[derive(Clone, Copy)]
pub enum Holder {
    Send(usize),
    Receive(usize),
}

/// What one CTS has asked for.
#[derive(Clone)]
pub struct Part {
    pub send: usize,
    pub receive: u32,
    pub unsent: Range<usize>,
    /// Where to put the rest, for as long as puts work.
    pub target: Option<Region>,
    /// Present if the CTS had a region: how much has been put there.
    pub put_bytes: Option<usize>,
}
