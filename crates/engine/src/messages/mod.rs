//! Messages under way: the eager and rendezvous protocols, and flood control.
//!
//! A short message is sent whole, and stored if its receive is not posted yet. A long or synchronous one is offered,
//! perhaps with its first part, and the rest waits until the receiver clears it, as frames or into a window.

mod receive;
mod send;
mod unmatched;

use std::collections::VecDeque;
use std::rc::Rc;

use rmpi_control::settings::Settings;
use rmpi_transport::{Event, Fault, Header};
use slab::Slab;

pub use self::receive::{Destination, Receive, Status};
pub use self::send::Send;
use self::unmatched::{Stored, Strays};
use crate::communicator::Contexts;
use crate::envelope::{Envelope, kind};
use crate::matching::Queue;
use crate::trace::Trace;
use crate::tuning::REMEMBERED_CALLS;
use crate::{Communicator, ErrorKind, Span};

pub struct Messages {
    pub sends: Slab<Send>,
    pub receives: Slab<Receive>,
    pub posted: Queue<false>,
    pub unmatched: Queue<true>,
    pub stored: Slab<Stored>,
    pub peers: Vec<Peer>,
    /// Peers with something in their backlog.
    pub backlogged: Vec<usize>,
    /// Bulk transfers that the device is working on.
    pub puts: usize,
    pub contexts: Contexts,
    pub strays: Strays,
    pub trace: Option<Trace>,
    /// Something found while polling that ends the job.
    pub fatal: Option<(ErrorKind, String)>,
    pub sync_sends: bool,
    /// Whether every send must go by the backlog, to be traced or made synchronous.
    are_sends_watched: bool,
    pub budget: usize,
    /// The peers that this rank has throttled.
    pub throttled: Vec<usize>,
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
    /// Windows that the peer is done with, and their receives.
    finished_windows: Vec<(usize, u32)>,
    /// Matched receives that have not yet cleared all of their message.
    to_clear: VecDeque<usize>,
    open_windows: usize,
    control: VecDeque<(Header, Option<rmpi_transport::Window>)>,
    /// Sends whose eager part is not out yet.
    openings: VecDeque<usize>,
    chunks: VecDeque<send::Chunk>,
}

impl Messages {
    pub fn new(rank: usize, size: usize, settings: &Settings, trace: Option<Trace>) -> Self {
        Self {
            are_sends_watched: settings.sync_sends || trace.is_some(),
            sends: Slab::new(),
            receives: Slab::new(),
            posted: Queue::default(),
            unmatched: Queue::default(),
            stored: Slab::new(),
            peers: (0..size).map(|_| Peer::default()).collect(),
            backlogged: Vec::new(),
            puts: 0,
            contexts: Contexts::default(),
            strays: Strays::default(),
            trace,
            fatal: None,
            sync_sends: settings.sync_sends,
            budget: settings.unmatched_budget,
            throttled: Vec::new(),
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

    /// Deals with one event from the fabric, and says whether a further frame would find its receive and delay no
    /// answer. Answers wait for [`Self::flush`].
    #[inline(always)]
    pub fn on_event(&mut self, event: Event) -> bool {
        match event {
            Event::Frame(peer, header, payload) => {
                self.peers[peer].unheard_bytes = 0;
                if !self.complete_oldest(peer, &Envelope(*header), payload) {
                    self.on_frame(peer, header, payload);
                }
            }
            Event::PutDone(send) => self.on_put_done(send),
        }
        !self.posted.is_empty() && self.backlogged.is_empty()
    }

    fn on_frame(&mut self, peer: usize, header: &Header, payload: &[u8]) {
        let understood = match header.detail as u8 {
            kind::START | kind::OFFER => self.on_opening(peer, &Envelope(*header), payload),
            _ => self.on_later_frame(peer, header, payload),
        };
        if understood.is_none() {
            self.fail(ErrorKind::Transport, format!("rank {peer} sent a frame that makes no sense: {header:?}"));
        }
    }

    fn on_later_frame(&mut self, peer: usize, header: &Header, payload: &[u8]) -> Option<()> {
        let (id, [first, second, third]) = (header.label as usize, header.words.map(|word| word as usize));
        match header.detail as u8 {
            kind::MORE => self.on_more(peer, payload),
            kind::DATA => Span::during(payload, |piece| self.receives.get_mut(id)?.accept(first, piece)),
            kind::CLEAR => self.on_clear(peer, id, first, second..second.checked_add(third)?, payload),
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
    pub fn flush(&mut self, fabric: &mut rmpi_transport::Fabric) -> Result<bool, Fault> {
        let before = (fabric.frames().0, self.puts);
        let mut position = 0;
        while let Some(&peer) = self.backlogged.get(position) {
            let mut backlog = self.peers[peer].backlog.take().unwrap_or_default();
            self.clear_receives(peer, &mut backlog, fabric);
            let is_empty = self.drain(peer, &mut backlog, fabric);
            self.peers[peer].backlog = Some(backlog);
            if is_empty? {
                self.peers[peer].is_backlogged = false;
                self.backlogged.swap_remove(position);
            } else {
                position += 1;
            }
        }
        Ok(before != (fabric.frames().0, self.puts))
    }
}

/// Who posted an operation, for its status and for what is said when it fails or hangs.
#[derive(Clone)]
pub struct Origin {
    pub call: &'static str,
    /// Absent inside a collective.
    pub comm: Option<Rc<Communicator>>,
}
