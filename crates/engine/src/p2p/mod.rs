//! Point-to-point messages under way: the eager and rendezvous protocols, and flow control.
//!
//! A packet that arrives only changes state. Whatever must go out in answer waits in the peer's backlog for the next
//! flush, so nothing here is entered from inside itself, and a full transport is never waited for.
//!
//! | File | Job |
//! |---|---|
//! | `select` | which protocol a message gets |
//! | `eager`, `rndv` | both ends of each protocol |
//! | `fast` | the short cut for a small message |
//! | `flow` | unexpected messages and their budget |
//! | `post` | the start and the end of a request |
//! | `backlog` | what waits for the transport |

mod arrival;
mod backlog;
mod destination;
mod eager;
mod fast;
mod flow;
mod peer;
mod post;
mod request;
mod rndv;
pub mod select;
pub mod state;

use std::ops::ControlFlow;

use std::cmp::Reverse;

use rmpi_control::message::PROFILE_ENTRIES;
use rmpi_control::settings::Settings;
use rmpi_transport::{Event, Header, PeerTable, Span, Topology};

pub use self::arrival::Arrival;
use self::arrival::{Kind, Unexpected};
pub use self::destination::{Combination, Destination, LentVec};
pub use self::fast::ShortCut;
use self::flow::Budget;
use self::peer::{Fragments, Peer};
pub use self::request::{Origin, Outgoing, Receive, Send, SendMode};

use self::state::RecvState;
use crate::comm::Contexts;
use crate::diagnose::{Mismatches, Strays, Trace};
use crate::error::{Error, ErrorKind};
use crate::matching::{PostedQueue, UnexpectedQueue};
use crate::packet::{MAX_EAGER_BYTES, Packet, Violation, require};
use crate::pool::Pool;
use crate::status::Status;

pub struct P2p {
    sends: Pool<Send>,
    receives: Pool<Receive>,
    posted: PostedQueue,
    unexpected: UnexpectedQueue<Unexpected>,
    /// Numbers the messages that matched probes set aside.
    probed: u32,
    peers: PeerTable<Peer>,
    /// The peers whose backlog the next flush looks at.
    backlogged: Vec<usize>,
    /// Transfers that the transport is working on.
    puts: usize,
    gets: usize,
    /// Non-blocking collectives, and one more during a call that does not block.
    pub unattended: usize,
    /// How many requests have become done, and the owners that those have yet to wake.
    completions: u64,
    woken: Vec<u32>,
    budget: Budget,
    /// `RMPI_SYNC_SENDS`.
    is_eager_forbidden: bool,
    /// Whether only this process may write to a receive's buffer, so that Valgrind sees the data arrive.
    copies_all: bool,
    /// Whether sends must avoid the fast path, to be traced or because of `RMPI_SYNC_SENDS`.
    are_sends_watched: bool,
    non_temporal_bytes: usize,
    /// Something found while polling that ends the job.
    fatal: Option<Error>,
    mismatches: Mismatches,
    strays: Strays,
    trace: Option<Trace>,
    /// They are here, since a message for a communicator that is gone is dropped as it arrives.
    pub contexts: Contexts,
}

impl P2p {
    pub fn new(topology: &Topology, settings: &Settings, trace: Option<Trace>) -> Self {
        Self {
            sends: Pool::default(),
            receives: Pool::default(),
            posted: PostedQueue::default(),
            unexpected: UnexpectedQueue::default(),
            probed: 0,
            peers: PeerTable::new(topology.size()),
            backlogged: Vec::new(),
            puts: 0,
            gets: 0,
            unattended: 0,
            completions: 0,
            woken: Vec::new(),
            budget: Budget::new(settings.unexpected_budget),
            is_eager_forbidden: settings.sync_sends,
            copies_all: settings.is_under_valgrind,
            are_sends_watched: settings.sync_sends || trace.is_some(),
            non_temporal_bytes: topology.cache.non_temporal_bytes(),
            fatal: None,
            mismatches: Mismatches::new(topology.rank),
            strays: Strays::new(topology.rank),
            trace,
            contexts: Contexts::default(),
        }
    }

    #[inline(always)]
    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.get_or_insert_with(rank, Peer::default)
    }

    /// Deals with one event of a poll.
    #[inline(always)]
    pub fn on_event(&mut self, event: Event) -> ControlFlow<()> {
        let mut is_midway = false;
        match event {
            Event::Frame {
                peer,
                header,
                payload,
            } => {
                self.peer(peer).unheard_bytes = 0;
                if !self.complete_oldest(peer, header, payload) {
                    self.on_frame(peer, *header, payload);
                    is_midway = matches!(self.peers[peer].fragments, Fragments::Receive(_));
                }
            }
            Event::ZeroCopyFrame {
                peer,
                header,
                bytes,
                claim,
            } => *claim = self.claim(peer, header, bytes),
            Event::GetData {
                token,
                offset,
                bytes,
            } => self.on_get_data(token, offset, bytes),
            Event::PutDone(send) => self.on_put_done(send),
            Event::GetDone(receive) => self.on_get_done(receive),
            Event::Progress => {}
        }
        // A further frame is welcome if it is likely to find its receive, and would delay no answer.
        if (is_midway || !self.posted.is_empty()) && self.backlogged.is_empty() {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    }

    #[inline(never)]
    fn on_frame(&mut self, peer: usize, header: Header, payload: Span) {
        if let Err(Violation(rule)) = self.on_packet(peer, &header, payload) {
            let message = format!("rank {peer} has broken the rule that {rule}, with {header:?}");
            self.fail(Error::new(ErrorKind::Transport, message));
        }
    }

    #[inline(always)]
    fn on_packet(&mut self, peer: usize, header: &Header, payload: Span) -> Result<(), Violation> {
        match Packet::decode(header, payload)? {
            Packet::Eager { envelope, send } => {
                require(
                    envelope.bytes() <= MAX_EAGER_BYTES,
                    "an eager message is short",
                )?;
                require(
                    payload.len() <= envelope.bytes(),
                    "a fragment lies within its message",
                )?;
                self.on_message(
                    Arrival {
                        peer,
                        envelope,
                        kind: Kind::Eager { send },
                        ordinal: 0,
                    },
                    payload,
                )
            }
            Packet::Rts {
                envelope,
                send,
                source,
            } => self.on_message(
                Arrival {
                    peer,
                    envelope,
                    kind: Kind::Rts { send, source },
                    ordinal: 0,
                },
                Span::EMPTY,
            ),
            Packet::Fragment => self.on_fragment(peer, payload),
            Packet::Cts(cts) => self.on_cts(peer, cts),
            Packet::Data { receive, offset } => {
                self.on_data(peer, receive as usize, offset, payload)
            }
            Packet::PutFin { receive, bytes } => self.on_put_fin(peer, receive as usize, bytes),
            Packet::Fin { send } => self.on_fin(peer, send as usize),
            Packet::Credit { is_granted } => {
                self.peers[peer].refuses_eager = !is_granted;
                Ok(())
            }
        }
    }

    /// Matches a new message, of which `fragment` has come.
    #[inline]
    fn on_message(&mut self, mut arrival: Arrival, fragment: Span) -> Result<(), Violation> {
        let is_complete = self.peers[arrival.peer].fragments == Fragments::None;
        require(
            is_complete,
            "an eager message ends before the next message begins",
        )?;
        if let Some(trace) = &mut self.trace {
            arrival.ordinal = trace.arrived(arrival.peer);
        }
        match self.posted.take(&arrival.envelope.pattern(arrival.peer)) {
            Some(id) => self.on_match(id, &arrival, fragment),
            None => self.keep_unexpected(arrival, fragment),
        }
        Ok(())
    }

    /// Notes a reason to end the job. The first is kept.
    #[cold]
    fn fail(&mut self, error: Error) {
        self.fatal.get_or_insert(error);
    }

    /// Fails if something has been found that ends the job.
    #[inline(always)]
    pub fn check(&mut self) -> Result<(), Error> {
        if self.fatal.is_none() {
            Ok(())
        } else {
            self.fatal.take().map_or(Ok(()), Err)
        }
    }

    pub fn trace(&mut self) -> &mut Option<Trace> {
        &mut self.trace
    }

    /// The peers to which something waits to go.
    #[inline(always)]
    pub fn backlogged(&self) -> &[usize] {
        &self.backlogged
    }

    /// Whether any request has not been ended, or anything waits to be sent.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !(self.sends.is_empty() && self.receives.is_empty() && self.backlogged.is_empty())
    }

    /// How much work waits for a transport, and not for a rank.
    pub fn transport_work(&self) -> usize {
        self.backlogged.len() + self.puts + self.gets
    }

    /// A message whose data a transport is getting.
    pub fn unfinished_get(&self) -> Option<Status> {
        let mut receives = (self.gets > 0).then(|| self.receives.values())?;
        Some(
            receives
                .find(|receive| receive.state == RecvState::Getting)?
                .status,
        )
    }

    /// The peer of each send and receive, or `None` for a receive from any rank.
    pub fn peers_of_requests(&self) -> impl Iterator<Item = Option<usize>> {
        let sources = self
            .receives
            .values()
            .map(|it| it.pattern.source.map(|source| source as usize));
        self.sends
            .values()
            .map(|send| Some(send.message.peer))
            .chain(sources)
    }

    /// The peers that have been sent the most bytes, each with that number.
    pub fn busiest_peers(&self) -> Vec<(usize, u64)> {
        let sent = self
            .peers
            .iter()
            .map(|(rank, peer)| (rank, peer.sent_bytes));
        let mut peers: Vec<_> = sent.filter(|&(_, bytes)| bytes > 0).collect();
        peers.sort_by_key(|&(_, bytes)| Reverse(bytes));
        peers.truncate(PROFILE_ENTRIES);
        peers
    }

    pub fn is_eager_forbidden(&self) -> bool {
        self.is_eager_forbidden
    }
}
