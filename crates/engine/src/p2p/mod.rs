//! Point-to-point messages under way: the eager and rendezvous protocols, and flow control.
//!
//! A packet that arrives only changes state. Whatever must go out in answer waits in the peer's backlog for the next
//! flush, so nothing here is entered from inside itself, and a full transport is never waited for.
//!
//! | File | Job |
//! |---|---|
//! | `select` | which way a message goes |
//! | `eager`, `rndv_send`, `rndv_receive` | the two protocols |
//! | `relay` | a message that one receive hands on to another |
//! | `fast` | the short cut for a small message |
//! | `flow` | unexpected messages and their budget |
//! | `post` | the start and the end of a request |
//! | `backlog` | what waits for the transport |

mod arrival;
mod backlog;
mod budget;
mod destination;
mod eager;
mod fast;
mod flow;
mod peer;
mod post;
mod relay;
mod request;
mod rndv_receive;
mod rndv_send;
pub mod select;
pub mod state;

use std::ops::ControlFlow;

use std::cmp::Reverse;

use rmpi_control::message::PROFILE_ENTRIES;
use rmpi_control::settings::Settings;
use rmpi_transport::{Event, Header, PeerTable, Span, Topology};
use slab::Slab;

pub use self::arrival::Arrival;
use self::arrival::{Kind, Unexpected};
use self::budget::Budget;
pub use self::destination::{Combination, Destination, LentVec};
pub use self::fast::ShortCut;
use self::peer::{Fragments, Peer, Read};
use self::request::Relay;
pub use self::request::{Origin, Outgoing, Receive, Send, SendMode};
use self::select::Bursts;
use crate::comm::Contexts;
use crate::diagnose::{Mismatches, Strays, Trace};
use crate::envelope::Envelope;
use crate::error::{Error, ErrorKind};
use crate::matching::{PostedQueue, UnexpectedQueue};
use crate::packet::{MAX_EAGER_BYTES, Packet, Source, Violation, require};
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
    /// What the transports are working on.
    reads: Pool<Read>,
    writes: usize,
    bursts: Bursts,
    relays: Slab<Relay>,
    /// Unexpected messages that may be prompt, and not fetched yet.
    unfetched: Vec<usize>,
    /// The rounds of progress in a row that have found nothing else to do meanwhile.
    idle_rounds: usize,
    /// How many frames have come. It numbers the messages.
    arrivals: u32,
    /// Non-blocking collectives, and one more during a call that does not block.
    pub unattended: usize,
    /// See [`Self::news`].
    news: u64,
    /// The owners of requests that have become done.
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
            reads: Pool::default(),
            writes: 0,
            bursts: Bursts::default(),
            relays: Slab::new(),
            unfetched: Vec::new(),
            idle_rounds: 0,
            arrivals: 0,
            unattended: 0,
            news: 0,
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
                self.arrivals = self.arrivals.wrapping_add(1);
                if !self.complete_oldest(peer, header, payload) {
                    self.on_frame(peer, *header, payload);
                    is_midway = matches!(self.peers[peer].fragments, Fragments::Receive(_));
                }
            }
            other => self.on_transfer_event(other),
        }
        // A further frame is welcome if it is likely to find its receive, and would delay no answer.
        if (is_midway || !self.posted.is_empty()) && self.backlogged.is_empty() {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    }

    #[inline(never)]
    fn on_transfer_event(&mut self, event: Event) {
        match event {
            Event::Piece {
                token,
                offset,
                bytes,
            } => {
                let Read { receive, part, .. } = self.reads[token];
                self.copy_in(receive, part.offset + offset, bytes);
            }
            Event::Read(token) => self.end_read(token, Self::on_read),
            Event::ReadRefused(token) => self.end_read(token, Self::on_read_refused),
            Event::Written(send) => {
                self.writes -= 1;
                self.release_send(send);
            }
            Event::Frame { .. } | Event::Progress => {}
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
                self.on_message(peer, envelope, Kind::Eager { send }, payload)
            }
            Packet::Rts {
                envelope,
                send,
                source,
            } => {
                let is_short = envelope.bytes() <= MAX_EAGER_BYTES;
                let is_prompt = matches!(source, Source::Prompt(_));
                require(is_short || !is_prompt, "a prompt message is short")?;
                self.on_message(peer, envelope, Kind::Rts { send, source }, Span::EMPTY)
            }
            Packet::Fragment => self.on_fragment(peer, payload),
            Packet::Cts {
                send,
                receive,
                part,
                wish,
            } => self.on_cts(peer, send as usize, receive, part, wish),
            Packet::Data {
                receive,
                offset,
                content,
            } => self.on_data(peer, receive as usize, offset, content, payload),
            Packet::Fin {
                send,
                part,
                outcome,
            } => self.on_fin(peer, send as usize, part, outcome),
            Packet::Cancel { send, context } => {
                self.on_cancel(peer, send, context);
                Ok(())
            }
            Packet::Throttle { is_on } => {
                self.peers[peer].is_throttling = is_on;
                Ok(())
            }
        }
    }

    /// Matches a new message, of which `fragment` has come.
    #[inline]
    fn on_message(
        &mut self,
        peer: usize,
        envelope: Envelope,
        kind: Kind,
        fragment: Span,
    ) -> Result<(), Violation> {
        require(
            self.peers[peer].fragments == Fragments::None,
            "an eager message ends before the next message begins",
        )?;
        let arrival = Arrival {
            peer,
            envelope,
            kind,
            ordinal: self.trace.as_mut().map_or(0, |it| it.arrived(peer) as u32),
            number: self.arrivals,
        };
        match self.posted.take(&envelope.pattern(peer)) {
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

    #[inline(always)]
    pub fn is_traced(&self) -> bool {
        self.trace.is_some()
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
        self.backlogged.len() + self.reads.len() + self.writes
    }

    /// A message whose data a transport is reading.
    pub fn unfinished_read(&self) -> Option<Status> {
        let read = self.reads.values().next()?;
        Some(self.receives[read.receive].status)
    }

    /// Notes that the rank polls, which ends a burst of sends.
    #[inline(always)]
    pub fn on_poll(&mut self) {
        self.bursts.end();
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
