//! The records of sends and receives that are under way.

use std::ops::Range;
use std::sync::Arc;

use rmpi_transport::{Key, Payload};

use super::destination::{Destination, LentVec};

use super::state::{RecvState, SendState};
use crate::comm::Communicator;
use crate::element::Element;
use crate::envelope::Envelope;
use crate::layout::SendBuffer;
use crate::matching::{Pattern, Ticket};
use crate::packet::{Outcome, Source};
use crate::status::Status;

/// When a send may complete.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum SendMode {
    /// As soon as its buffer is free.
    Standard,
    /// Only once its receive is posted.
    Synchronous,
}

/// What a send is asked to do.
#[derive(Clone, Copy)]
pub struct Outgoing {
    /// A world rank.
    pub peer: usize,
    pub envelope: Envelope,
    pub data: SendBuffer,
    pub mode: SendMode,
    /// Whether the program goes on without waiting for it.
    pub is_overlapped: bool,
}

impl Outgoing {
    /// Shows `take` a part of the data as a payload, which is packed only once a transport has a slot for it.
    #[inline]
    pub(super) fn with_payload<R>(&self, part: Range<usize>, take: impl FnOnce(Payload) -> R) -> R {
        let pack = |slot: rmpi_transport::SpanMut| self.data.pack(part.start, slot);
        take(match self.data.contiguous() {
            Some(bytes) => Payload::Contiguous(bytes.part(part.clone())),
            None => Payload::Packed {
                len: part.len(),
                pack: &pack,
            },
        })
    }
}

/// A send that could not finish as it was posted.
pub struct Send {
    /// The call that posted it.
    pub call: &'static str,
    pub message: Outgoing,
    pub state: SendState,
    /// The schedule or the watcher to wake when it is done.
    pub(super) owner: Option<u32>,
    /// How much has gone eagerly.
    pub(super) offset: usize,
    /// What its RTS says, once that is chosen. The key is concealed at the first answer about the message's start.
    pub(super) source: Option<Source>,
    /// How much the receiver has been told of, by the RTS or as exposed data, and has not answered for.
    pub(super) unanswered: usize,
    /// Its entries in the backlog, its writes and its keys. It is not done while it has any.
    pub(super) holds: usize,
    pub(super) is_cancelled: bool,
}

impl Send {
    /// Whether it cannot go on until a receive matches it.
    #[inline]
    pub fn needs_receive(&self) -> bool {
        match self.state {
            SendState::AwaitingFin => true,
            SendState::Announced => !matches!(self.source, Some(Source::Prompt(_))),
            _ => false,
        }
    }
}

pub struct Receive {
    /// The call that posted it.
    pub call: &'static str,
    pub origin: Origin,
    pub pattern: Pattern,
    pub destination: Destination,
    /// Where its buffer is made when it has matched, if it has none yet.
    pub(super) vector: Option<LentVec>,
    pub(super) state: RecvState,
    pub(super) ticket: Ticket,
    /// The schedule or the watcher to wake when it is done.
    pub(super) owner: Option<u32>,
    /// Its message, once it has one. The source is a world rank.
    pub(super) status: Status,
    pub(super) element: Element,
    /// See [`Arrival::number`](super::Arrival::number).
    pub(super) number: u32,
    /// Absent unless it has matched a message that the fast path could not take.
    pub(super) inflow: Option<Inflow>,
}

impl Receive {
    /// Whether its message is too long, or of the wrong type.
    #[inline(always)]
    pub(super) fn has_failed(&self) -> bool {
        self.inflow.as_ref().is_some_and(|inflow| {
            !self
                .destination
                .has_taken(self.element, self.status.bytes, inflow.wanted)
        })
    }
}

/// How far a receive's message has come.
#[derive(Default)]
pub struct Inflow {
    /// How much of the message goes to the buffer: all, unless it is too long or of the wrong type.
    pub wanted: usize,
    /// How much has yet to arrive. Of an eager message, even what is not wanted does.
    pub missing: usize,
    /// The receive's entries in the backlog, and its key. It is not done while it has any.
    pub holds: usize,
    pub rendezvous: Option<Rendezvous>,
    /// The relay that it takes its message for, and the one that it waits for.
    pub feeds: Option<usize>,
    pub awaits: Option<usize>,
}

/// What a receive keeps of an RTS.
#[derive(Clone, Copy)]
pub struct Rendezvous {
    pub send: u32,
    pub source: Source,
    /// How much it has cleared that no `Data` packet has answered for.
    pub cleared: usize,
    /// The key by which the sender may write to its buffer.
    pub key: Option<Key>,
    /// What its FINs say.
    pub outcome: Outcome,
}

/// How a receive comes by its sender's rank in the communicator.
pub enum Origin {
    Named(usize),
    AnyOf(Arc<Communicator>),
}

impl Origin {
    #[inline(always)]
    pub fn new(comm: &Arc<Communicator>, source: Option<usize>) -> Self {
        source.map_or_else(|| Self::AnyOf(comm.clone()), Self::Named)
    }

    /// The rank, if `peer` is the world rank that has matched.
    #[inline(always)]
    pub fn rank(&self, peer: usize) -> usize {
        match self {
            Self::Named(rank) => *rank,
            Self::AnyOf(comm) => comm.rank_of(peer as u32),
        }
    }
}

/// A message on its way from one receive to another. See [`super::relay`].
pub struct Relay {
    pub bytes: usize,
    /// The buffer of a fetch. Otherwise it is absent until the first receive is done.
    pub data: Option<Vec<u8>>,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The first receive is not done, and this one waits for it, if any does.
    Arriving(Option<usize>),
    Arrived,
    /// No receive will ever take it.
    Abandoned,
}
