//! Messages under way: the eager and rendezvous protocols, and flood control.
//!
//! A short message is sent whole, and stored if its receive is not posted yet. A long or synchronous one is offered,
//! perhaps with its first part, and the rest waits until the receiver clears it, as frames or into a window.
//! If the offer says where the data is, the receiver can fetch it instead: by RDMA, or within a node by [`direct`].

mod contest;
mod destination;
mod direct;
mod receive;
mod send;
mod unmatched;

use std::collections::VecDeque;

use rmpi_control::settings::Settings;
use rmpi_transport::{Event, Fabric, Fault, Header, Reply, Window};
use slab::Slab;

pub use self::destination::Destination;
use self::direct::Direct;
pub use self::receive::{Opening, Origin, Receive, Stage, Status, Transfer};
pub use self::send::{Meanwhile, Outgoing, Send};
use self::unmatched::{Stored, Strays};
use crate::communicator::Contexts;
use crate::envelope::{Envelope, kind};
use crate::matching::Queue;
use crate::trace::Trace;
use crate::tuning::REMEMBERED_CALLS;
use crate::{ErrorKind, Pool, RawSpan};

pub struct Messages {
    pub sends: Slab<Send>,
    pub receives: Pool<Receive>,
    pub posted: Queue<false>,
    pub unmatched: Queue<true>,
    pub stored: Slab<Stored>,
    pub peers: Vec<Peer>,
    /// Peers with something in their backlog.
    pub backlogged: Vec<usize>,
    /// Bulk transfers that the device is working on.
    pub puts: usize,
    pub gets: usize,
    pub contexts: Contexts,
    pub strays: Strays,
    pub trace: Option<Trace>,
    /// Something found while polling that ends the job.
    pub fatal: Option<(ErrorKind, String)>,
    /// The blocking collective that the rank waits in, unless it has waited long.
    pub awaited_call: Option<Envelope>,
    pub sync_sends: bool,
    /// Whether every send must go by the backlog, to be traced or made synchronous.
    are_sends_watched: bool,
    pub budget: usize,
    /// See [`rmpi_transport::tuning::Cache::uncached_bytes`].
    pub uncached_bytes: usize,
    /// The peers that this rank has throttled.
    pub throttled: Vec<usize>,
    direct: Direct,
    stored_bytes: usize,
    stored_of_collectives: usize,
    /// This rank's latest collective calls, as a ring, and how many there have been.
    calls: Box<[Envelope; REMEMBERED_CALLS]>,
    call_count: usize,
    rank: usize,
}

/// What a rank keeps for every other.
#[derive(Default)]
pub struct Peer {
    /// Bytes sent to it since a frame was last taken from it.
    pub unheard_bytes: usize,
    /// Whether it has asked for synchronous sends.
    pub throttles_us: bool,
    is_throttled: bool,
    is_backlogged: bool,
    /// Whether it is another rank of this node.
    is_near: bool,
    /// Where its `MORE` frames go.
    inflow: Inflow,
    /// Made when first needed.
    backlog: Option<Box<Backlog>>,
}

#[derive(Default, Clone, Copy)]
enum Inflow {
    #[default]
    Nowhere,
    Receive(u32),
    Stored(u32),
}

/// What waits to go to one peer, most urgent first. So a long message never holds up the other direction.
#[derive(Default)]
struct Backlog {
    /// A message that the peer has lent, and the number of the loan.
    to_claim: Option<(Opening, u64)>,
    /// Windows that the peer is done with, and their receives.
    finished_windows: Vec<(usize, u32)>,
    /// Matched receives that have not yet cleared all of their message.
    to_clear: VecDeque<usize>,
    /// Those of this rank's sends that the peer has no more use for.
    finished_shares: Vec<u32>,
    /// Windows and gets that are under way. The end of one makes room for more.
    open_windows: usize,
    control: VecDeque<Control>,
    /// Sends whose eager part is not out yet.
    openings: VecDeque<usize>,
    chunks: VecDeque<send::Chunk>,
}

/// A frame of the protocol's own.
type Control = (Header, Option<Window>);

impl Messages {
    pub fn new(
        (rank, size): (usize, usize),
        fabric: &Fabric,
        settings: &Settings,
        trace: Option<Trace>,
    ) -> Self {
        Self {
            are_sends_watched: settings.sync_sends || trace.is_some(),
            sends: Slab::new(),
            receives: Pool::default(),
            posted: Queue::default(),
            unmatched: Queue::default(),
            stored: Slab::new(),
            peers: (0..size)
                .map(|peer| Peer {
                    is_near: peer != rank && fabric.shares_memory(peer),
                    ..Peer::default()
                })
                .collect(),
            backlogged: Vec::new(),
            puts: 0,
            gets: 0,
            contexts: Contexts::default(),
            strays: Strays::default(),
            trace,
            fatal: None,
            awaited_call: None,
            sync_sends: settings.sync_sends,
            budget: settings.unexpected_budget,
            uncached_bytes: fabric.cache().uncached_bytes(),
            throttled: Vec::new(),
            direct: Direct::new(settings.cma),
            stored_bytes: 0,
            stored_of_collectives: 0,
            calls: Box::new([Envelope::default(); REMEMBERED_CALLS]),
            call_count: 0,
            rank,
        }
    }

    /// The backlog of `peer`, which the next flush will look at.
    fn backlog(&mut self, peer: usize) -> &mut Backlog {
        if !std::mem::replace(&mut self.peers[peer].is_backlogged, true) {
            self.backlogged.push(peer);
        }
        self.peers[peer].backlog.get_or_insert_default()
    }

    /// Deals with one event from the fabric. Answers wait for [`Self::flush`].
    #[inline(always)]
    pub fn on_event(&mut self, event: Event, may_leave: bool) -> Reply {
        let mut is_midway = false;
        match event {
            Event::Frame(peer, header, payload) => {
                if !self.complete_oldest(peer, &Envelope(*header), payload) {
                    if may_leave
                        && self.awaited_call.is_some()
                        && self.is_premature(peer, Envelope(*header))
                    {
                        return Reply::Later;
                    }
                    self.on_frame(peer, *header, payload);
                    is_midway = matches!(self.peers[peer].inflow, Inflow::Receive(_));
                }
                self.peers[peer].unheard_bytes = 0;
            }
            Event::PutDone(send) => self.on_put_done(send),
            Event::GetDone(receive) => self.on_get_done(receive),
            Event::Progress => {}
        }
        // A further frame should find its receive, and delay no answer.
        if (is_midway || !self.posted.is_empty()) && self.backlogged.is_empty() {
            Reply::More
        } else {
            Reply::Enough
        }
    }

    /// Whether a frame is for a later step or call than the collective that the rank waits in. If it stays in its
    /// queue it need not be stored and copied again. No algorithm relies on buffering, so this one does not need it
    /// gone.
    #[inline(never)]
    fn is_premature(&mut self, peer: usize, frame: Envelope) -> bool {
        let Some(call) = self
            .awaited_call
            .filter(|call| call.context() == frame.context())
        else {
            return false;
        };
        matches!(frame.kind(), kind::START | kind::OFFER | kind::DIRECT)
            && match frame.tag().wrapping_sub(call.tag()) as i32 {
                ..0 => false,
                // Behind it there may be the go-ahead for a send.
                0 => self.sends.is_empty() && self.posted.find(&frame.pattern(peer)).is_none(),
                1.. => true,
            }
    }

    #[inline(never)]
    fn on_frame(&mut self, peer: usize, header: Header, payload: RawSpan) {
        let understood = match header.detail as u8 {
            kind::START | kind::OFFER | kind::DIRECT => {
                self.on_opening(peer, &Envelope(header), payload)
            }
            _ => self.on_later_frame(peer, &header, payload),
        };
        if understood.is_none() {
            self.fail(
                ErrorKind::Transport,
                format!("rank {peer} sent a frame that makes no sense: {header:?}"),
            );
        }
    }

    fn on_later_frame(&mut self, peer: usize, header: &Header, payload: RawSpan) -> Option<()> {
        let (id, [first, second, third]) = (
            header.label as usize,
            header.words.map(|word| word as usize),
        );
        match header.detail as u8 {
            kind::MORE => self.on_more(peer, payload),
            kind::DATA => self.accept(id, Some(first), payload).map(drop),
            kind::CLEAR => {
                self.on_clear(peer, id, first, second..second.checked_add(third)?, payload)
            }
            kind::TAKEN => self.on_answer(peer, id, third).map(drop),
            kind::GRANT => self.on_grant(peer, id, first),
            kind::PLACED => self.on_placed(peer, id, first as u32, second),
            signal @ (kind::THROTTLE | kind::RESUME) => {
                self.peers[peer].throttles_us = signal == kind::THROTTLE;
                Some(())
            }
            _ => None,
        }
    }

    #[cold]
    fn fail(&mut self, kind: ErrorKind, words: String) {
        self.fatal.get_or_insert((kind, words));
    }

    /// Sends what the fabric takes of every backlog, and says whether anything moved.
    pub fn flush(&mut self, fabric: &mut Fabric) -> Result<bool, Fault> {
        let before = (fabric.frames().0, self.puts + self.gets);
        let mut position = 0;
        while let Some(&peer) = self.backlogged.get(position) {
            if let Some((opening, loan)) = self.backlog(peer).to_claim.take() {
                self.claim(&opening, loan, fabric);
            }
            let mut backlog = self.peers[peer].backlog.take().unwrap_or_default();
            let is_empty = self
                .clear_receives(peer, &mut backlog, fabric)
                .and_then(|()| self.drain(peer, &mut backlog, fabric));
            // The end of another peer's get would not bring this one back.
            let awaits_others = !backlog.to_clear.is_empty() && backlog.open_windows == 0;
            self.peers[peer].backlog = Some(backlog);
            if is_empty? && !awaits_others {
                self.peers[peer].is_backlogged = false;
                self.backlogged.swap_remove(position);
            } else {
                position += 1;
            }
        }
        Ok(before != (fabric.frames().0, self.puts + self.gets))
    }
}
