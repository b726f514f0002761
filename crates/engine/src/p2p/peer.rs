//! What a rank keeps for each peer in use.

use std::collections::VecDeque;

use rmpi_transport::Key;

use super::select::Way;
use crate::packet::{Packet, Part, Wish};

#[derive(Default)]
pub struct Peer {
    /// The lengths of all messages to it, for `--report`.
    pub sent_bytes: u64,
    /// What the messages sent to it since its last packet may cost it.
    pub unheard_bytes: usize,
    /// Whether it has told this rank to send no eager messages.
    pub is_throttling: bool,
    /// Whether this rank has told it so.
    pub is_throttled: bool,
    /// Whether it is in the list of peers whose backlog is to be flushed.
    pub is_backlogged: bool,
    pub fragments: Fragments,
    /// How many more sends to it are copied, because a prompt one found no receive.
    pub copied_sends: u32,
    /// The parts of messages that it has been told to read, and has not answered for.
    pub exposed: Vec<ExposedPart>,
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

pub struct ExposedPart {
    pub send: usize,
    pub offset: usize,
    pub key: Key,
}

/// The work that waits for the transport to one peer, most urgent first. So a long message never holds up the answers
/// that the other direction needs.
#[derive(Default)]
pub struct Backlog {
    /// Keys that the peer is done with.
    pub to_conceal: Vec<(Key, Holder)>,
    /// Receives that have yet to answer their RTS.
    pub to_answer: VecDeque<usize>,
    pub to_read: VecDeque<Read>,
    /// Packets without data, each with the receive that is not done until it has gone.
    pub control: VecDeque<(Packet, Option<usize>)>,
    /// Sends whose RTS or eager data has not all gone, in the order of posting.
    pub sends: VecDeque<usize>,
    /// Parts of messages that the peer has cleared.
    pub cleared: VecDeque<Cleared>,
}

impl Backlog {
    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.to_conceal.shrink_to_fit();
        self.to_answer.shrink_to_fit();
        self.to_read.shrink_to_fit();
        self.control.shrink_to_fit();
        self.sends.shrink_to_fit();
        self.cleared.shrink_to_fit();
    }
}

/// The request that a key belongs to.
#[derive(Clone, Copy)]
pub enum Holder {
    Send(usize),
    Receive(usize),
}

/// A part of a receive's message that is exposed to this rank.
#[derive(Clone, Copy)]
pub struct Read {
    pub receive: usize,
    pub part: Part,
    pub key: Key,
}

/// What one CTS has asked for.
pub struct Cleared {
    pub send: usize,
    pub receive: u32,
    pub wish: Wish,
    /// How it goes, once that is chosen.
    pub way: Option<Way>,
    pub unsent: Part,
    /// How much before that has been written, and has no `Data` packet yet.
    pub written: usize,
}
