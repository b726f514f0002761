//! One rank's way to all the others.

use std::time::Duration;

use rmpi_control::message::{Summary, Traffic, Volume};

use crate::network::Tended;
use crate::shm::Shm;
use crate::tuning::{ALWAYS_EAGER_BYTES, Cache, SHM_EAGER_BYTES, shm_piece_bytes};
use crate::{Bulk, Event, Fault, Header, RawSpan, RawSpanMut, Reply, Window};

/// What frames travel over.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// Its name in `--transport`.
    pub transport: &'static str,
    /// The RDMA port or the network interface.
    pub device: Option<String>,
    /// The port's rated speed.
    pub gbit_per_s: Option<f64>,
}

/// The transport contract. Frames to one rank arrive once, and in order.
pub struct Fabric {
    pub(crate) shm: Shm,
    pub(crate) network: Option<(Tended, Route)>,
    /// The index of each rank's node.
    pub(crate) node_of: Vec<u32>,
    /// For each node: its name, and the frames that went to it and came from it over the network.
    pub(crate) nodes: Vec<Traffic>,
    pub(crate) is_crowded: bool,
    pub(crate) frames_sent: u64,
    pub(crate) frames_received: u64,
    /// What this rank has had the kernel copy, from or to its neighbours.
    pub(crate) kernel_volume: Volume,
}

impl Fabric {
    /// Sends a frame with as much of `payload` as fits, and says how much that was. `None` means full: poll, and try
    /// again. What was taken arrives without any further call.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: RawSpan,
    ) -> Result<Option<usize>, Fault> {
        let taken = match self.shm.try_send_short(peer, header, payload) {
            true => Some(payload.len()),
            false => self.try_send_any(peer, *header, payload)?,
        };
        self.frames_sent += u64::from(taken.is_some());
        Ok(taken)
    }

    #[inline(never)]
    fn try_send_any(
        &mut self,
        peer: usize,
        header: Header,
        payload: RawSpan,
    ) -> Result<Option<usize>, Fault> {
        if self.shares_memory(peer) {
            return Ok(self.shm.try_send(peer, &header, payload));
        }
        let Some(network) = self.network() else {
            return Ok(None);
        };
        let taken =
            network.with(|network, clock| network.try_send(peer, &header, payload, clock))?;
        self.nodes[self.node_of[peer] as usize].sent += u64::from(taken.is_some());
        Ok(taken)
    }

    /// Hands over some of what has happened, and says whether anything had. `sink` is also told whether it may
    /// reply [`Reply::Later`].
    #[inline(always)]
    pub fn poll(&mut self, mut sink: impl FnMut(Event, bool) -> Reply) -> Result<bool, Fault> {
        let (mut frames, mut bulk_ended) = (self.shm.poll(&mut sink), false);
        if let Some((network, _)) = &self.network {
            network.poll(&mut |event| {
                match event {
                    Event::Frame(from, ..) => {
                        frames += 1;
                        self.nodes[self.node_of[from] as usize].received += 1;
                    }
                    Event::PutDone(_) | Event::GetDone(_) => bulk_ended = true,
                    // As a frame to itself, this shows the census that a slow link works, and keeps the balance.
                    Event::Progress => {
                        (self.frames_sent, frames) = (self.frames_sent + 1, frames + 1)
                    }
                }
                sink(event, false);
            })?;
        }
        self.frames_received += frames;
        Ok(bulk_ended || frames > 0)
    }

    /// A short cut past [`Self::poll`], if `peer` has a queue of its own to this rank: looks there up to `tries`
    /// times, shows the next frame to `take`, and removes it if that returns true. Says whether it did.
    #[inline(always)]
    pub fn take_from(
        &mut self,
        peer: usize,
        tries: u32,
        take: impl FnOnce(&Header, RawSpan) -> bool,
    ) -> bool {
        let is_taken = self.shm.take_from(peer, tries, take);
        self.frames_received += u64::from(is_taken);
        is_taken
    }

    /// Whether `peer` has a queue of its own to this rank, and that is empty.
    #[inline]
    pub fn is_silent(&self, peer: usize) -> bool {
        self.shm.is_silent(peer)
    }

    /// How much of a message is worth sending before its receive is known to be posted.
    #[inline]
    pub fn eager_bytes(&self, peer: usize, data: RawSpan) -> usize {
        match self.network() {
            Some(network) if data.len() > ALWAYS_EAGER_BYTES && !self.shares_memory(peer) => {
                let (whole, prefix) = network.with(|network, _| network.eager_bytes(data));
                if data.len() <= whole {
                    data.len()
                } else {
                    prefix
                }
            }
            _ => data.len().min(SHM_EAGER_BYTES),
        }
    }

    /// The most that one frame of a message should carry.
    #[inline]
    pub fn piece_bytes(&self, peer: usize, data: RawSpan) -> usize {
        if self.shares_memory(peer) && !self.shm.repeats(data) {
            shm_piece_bytes(data.len())
        } else {
            data.len()
        }
    }

    /// Promises that `payload` stays as it is until the next call of this. Frames that carry just that, one after the
    /// other, then share one copy in shared memory.
    #[inline]
    pub fn repeat(&mut self, payload: RawSpan) {
        self.shm.repeat(payload);
    }

    /// Whether `payload` is what [`Self::repeat`] was last given.
    pub fn repeats(&self, payload: RawSpan) -> bool {
        self.shm.repeats(payload)
    }

    /// Whether the kernel lets this rank copy from and to the memory of `peer`.
    pub fn can_visit(&mut self, peer: usize) -> bool {
        self.shm.visits.reaches(peer)
    }

    /// Starts filling all of `target` from an address of `peer`, which has this key if it is on another node.
    /// [`Event::GetDone`] brings `token` back.
    pub fn get(
        &mut self,
        peer: usize,
        source: (u64, u32),
        target: RawSpanMut,
        token: usize,
    ) -> Result<Bulk, Fault> {
        if self.shares_memory(peer) {
            let is_done = self.shm.visits.get(peer, source.0, target);
            return Ok(self.copied_by_kernel(is_done, target.len()));
        }
        let get =
            |network: &Tended| network.with(|network, _| network.get(peer, source, target, token));
        self.network().map_or(Ok(Bulk::Unavailable), get)
    }

    fn copied_by_kernel(&mut self, is_done: bool, bytes: usize) -> Bulk {
        self.kernel_volume.bytes += if is_done { bytes as u64 } else { 0 };
        if is_done {
            Bulk::Done
        } else {
            Bulk::Unavailable
        }
    }

    /// True for the first of a node's ranks to ask about a loan of `owner`. Loans are numbered from 1, and each must be
    /// settled before the next is made.
    pub fn settle_loan(&self, owner: usize, loan: u64) -> bool {
        self.shm.visits.settle(owner, loan)
    }

    /// Counts a message that was offered for the kernel to copy.
    pub fn count_direct_message(&mut self) {
        self.kernel_volume.messages += 1;
    }

    /// [`Self::expose`] for a peer on this node. The window covers all of `target`.
    pub fn expose_nearby(&mut self, peer: usize, target: RawSpanMut) -> Option<Window> {
        let (address, bytes) = (
            target.as_ptr().expose_provenance() as u64,
            target.len() as u64,
        );
        self.can_visit(peer).then_some(Window {
            address,
            bytes,
            key: 0,
            id: 0,
        })
    }

    /// Lets `peer`, which is on another node, write to the start of `target`, as far as the window says, until
    /// [`Self::withdraw`].
    pub fn expose(&mut self, peer: usize, target: RawSpanMut) -> Option<Window> {
        self.network()
            .filter(|_| !self.shares_memory(peer))?
            .with(|network, _| network.expose(peer, target))
    }

    /// Lets `peer`, which is on another node, read all of `data` until [`Self::withdraw`], if there is room for that.
    pub fn share(&mut self, peer: usize, data: RawSpan) -> Option<Window> {
        self.network()
            .filter(|_| !self.shares_memory(peer))?
            .with(|network, _| network.share(peer, data))
    }

    /// Closes the window of this id, which `peer` is done with.
    pub fn withdraw(&mut self, peer: usize, window: u32) {
        if let Some(network) = self.network().filter(|_| !self.shares_memory(peer)) {
            network.with(|network, _| network.withdraw(window));
        }
    }

    /// Starts writing `data` to a window of `peer`, at `offset`. [`Event::PutDone`] brings `token` back.
    pub fn put(
        &mut self,
        peer: usize,
        data: RawSpan,
        window: Window,
        offset: usize,
        token: usize,
    ) -> Result<Bulk, Fault> {
        let window = Window {
            address: window.address.wrapping_add(offset as u64),
            ..window
        };
        if self.shares_memory(peer) {
            let is_done = self.shm.visits.put(peer, window.address, data);
            return Ok(self.copied_by_kernel(is_done, data.len()));
        }
        let put = |network: &Tended| {
            network.with(|network, clock| network.put(peer, data, window, token, clock))
        };
        self.network().map_or(Ok(Bulk::Unavailable), put)
    }

    /// Registers `memory` until [`Self::forget_registered`], so that bulk transfers need not.
    pub fn keep_registered(&mut self, memory: RawSpanMut) -> Result<(), Fault> {
        self.network().map_or(Ok(()), |network| {
            network.with(|network, _| network.keep_registered(memory))
        })
    }

    /// Undoes [`Self::keep_registered`].
    pub fn forget_registered(&mut self, memory: RawSpanMut) {
        self.network()
            .inspect(|network| network.with(|network, _| network.forget_registered(memory)));
    }

    /// Ends all bulk transfers for good. No device or other rank uses lent memory after this.
    pub fn fence(&mut self) {
        self.shm.visits.fence();
        self.network = None;
    }

    /// Makes a new frame, or room at one of the ranks in `full`, end the link's sleep. The caller must then poll once
    /// more, and [`Self::disarm`] when it wakes.
    pub fn arm(&mut self, full: &[usize]) -> Result<(), Fault> {
        self.shm.arm(full);
        self.network().map_or(Ok(()), Tended::arm)
    }

    /// How long the rank may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        self.network()?
            .with(|network, clock| network.timeout(clock))
    }

    /// Undoes [`Self::arm`].
    pub fn disarm(&mut self) {
        self.shm.disarm();
        self.network().inspect(|network| network.disarm());
    }

    #[inline]
    fn network(&self) -> Option<&Tended> {
        self.network.as_ref().map(|(network, _)| network)
    }

    /// Whether any frames go over a network.
    #[inline]
    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// Whether frames to `peer` go through shared memory.
    #[inline]
    pub fn shares_memory(&self, peer: usize) -> bool {
        self.shm.reaches(peer)
    }

    /// Whether ranks outnumber cores on this node. All its ranks agree.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.is_crowded
    }

    /// The cache that the job's sizes follow from.
    #[inline]
    pub fn cache(&self) -> Cache {
        self.shm.cache
    }

    /// The index of a rank's node.
    pub fn node(&self, rank: usize) -> usize {
        self.node_of[rank] as usize
    }

    /// The name of a rank's node.
    pub fn host(&self, rank: usize) -> &str {
        &self.nodes[self.node(rank)].host
    }

    /// What frames to `peer` travel over.
    pub fn route(&self, peer: usize) -> Route {
        match &self.network {
            Some((_, route)) if !self.shares_memory(peer) => route.clone(),
            _ => Route {
                transport: "shm",
                ..Route::default()
            },
        }
    }

    /// Frames sent and frames received.
    pub fn frames(&self) -> (u64, u64) {
        (self.frames_sent, self.frames_received)
    }

    /// The same for each node that the network leads to, counting a frame more for each rank in `full`.
    pub fn traffic(&self, full: &[usize]) -> Vec<Traffic> {
        let mut nodes = self.nodes.clone();
        full.iter()
            .filter(|&&peer| !self.shares_memory(peer))
            .for_each(|&peer| nodes[self.node(peer)].sent += 1);
        nodes.retain(|node| node.sent + node.received > 0);
        nodes
    }

    /// The transports' part of a rank's summary.
    pub fn summary(&self) -> Summary {
        let mut summary = Summary {
            sent: vec![("shm".into(), self.shm.volume)],
            ..Summary::default()
        };
        if self.kernel_volume.messages + self.kernel_volume.bytes > 0 {
            summary
                .sent
                .push(("kernel copy".into(), self.kernel_volume));
        }
        self.network()
            .inspect(|network| network.with(|network, _| network.summarize(&mut summary)));
        summary
    }
}
