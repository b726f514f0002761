//! Which peers get an RC connection, the handshakes that open and close one, and messages on it.
//!
//! In each handshake both sides say the same things, so it does not matter who starts, or whether both do.
//!
//! - To open: `Connect`, and then `Connected`. A rank switches to RC only when its earlier datagrams have their ACKs.
//! - To close: `Last` on the connection itself, and `Closed` once the peer's `Last` has come and nothing is under way.
//!   A rank goes back to UD only when it has the peer's `Closed`.

use rmpi_control::settings::VerbsMode;
use rmpi_verbs::Address;
use rustc_hash::FxHashMap;

use super::credit::{COUNT_MASK, Credits, Receives};
use super::datagram::Datagrams;
use super::device::{Action, Completion, Device, QueuePair, Service};
use super::message::{Connect, Kind, broken, require};
use super::pool::Slot;
use super::port::OpenPort;
use crate::fault::Fault;
use crate::frame::{Header, Payload};
use crate::peer_table::PeerTable;
use crate::tuning::{EVICTION_DATAGRAMS, PROMOTION_BYTES, PROMOTION_FRAME_BYTES, RECEIVE_BATCH};

const PSN_MASK: u32 = (1 << 24) - 1;

/// What a connection is made and closed over.
pub struct Handshake<'a, D> {
    pub port: &'a mut OpenPort<D>,
    pub datagrams: &'a mut Datagrams,
}

impl<D: Device> Handshake<'_, D> {
    fn send(&mut self, rank: usize, kind: Kind, body: &[u8]) -> Result<(), Fault> {
        self.datagrams.send(self.port, rank, kind, &[body.into()])
    }
}

/// How the next frame to a peer must go.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Ud,
    Rc,
    /// It must wait while a connection opens or closes, so that order holds across the switch.
    Closed,
}

#[derive(Default)]
struct Peer {
    connection: Option<Connection>,
    demand: Demand,
}

/// The traffic with a peer that has no connection, in both directions.
#[derive(Default)]
struct Demand {
    bytes: usize,
    datagrams: usize,
    /// The rank's count of such datagrams when this count began.
    since: u64,
    /// Each makes the next try take more traffic.
    refusals: u32,
}

struct Connection {
    queue_pair: QueuePair,
    state: State,
    /// This side's first packet sequence number.
    psn: u32,
    credits: Credits,
    receives: Receives,
    /// Whether the last try to send found no credit.
    is_stalled: bool,
    /// The rank's count of datagrams without a connection, when this one was last used.
    last_used: u64,
    /// Whether both adapters can do RDMA reads, and how many reads and writes have begun and not ended.
    can_read: bool,
    transfers: usize,
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum State {
    /// This side has sent `Connect`.
    Connecting,
    /// The peer can receive on it. It is not used until the datagrams before this number have their ACKs.
    Switching(u32),
    Open,
    Closing(Closing),
}

/// Which of the four messages that close a connection have passed.
#[derive(Clone, Copy, PartialEq, Debug, Default)]
struct Closing {
    has_sent_last: bool,
    has_got_last: bool,
    has_sent_closed: bool,
    has_got_closed: bool,
}

impl Connection {
    /// Whether the handshake is over, and neither side has begun to close.
    fn is_established(&self) -> bool {
        matches!(self.state, State::Open | State::Switching(_))
    }

    /// The action that sends a message of `kind`, and the count of freed receives with it.
    #[inline]
    fn action(&self, kind: Kind) -> Action {
        Action::Send {
            immediate: (kind as u32) << COUNT_MASK.count_ones() | self.receives.count(),
        }
    }

    #[inline]
    fn on_sent(&mut self) {
        self.credits.spend();
        self.receives.on_told();
    }
}

pub struct Connections {
    peers: PeerTable<Peer>,
    /// The rank behind each queue pair, by its number.
    ranks: FxHashMap<u32, usize>,
    made: u32,
    /// Datagrams to and from peers without a connection. It is the clock by which a connection grows stale.
    unconnected_datagrams: u64,
    /// The peer whose connection is being given back, and the one that it is for.
    eviction: Option<(usize, usize)>,
    closing: Vec<usize>,
    /// What peers have asked whose addresses are still being looked up.
    unanswered: Vec<(usize, Connect)>,
    /// Receive slots that have been dealt with, and wait to be posted together, with their senders.
    spent_slots: Vec<(Option<usize>, Slot)>,
    stalls: u64,
    evictions: u64,
}

/// What the others may know.
impl Connections {
    pub fn new(ranks: usize) -> Self {
        Self {
            peers: PeerTable::new(ranks),
            ranks: FxHashMap::default(),
            made: 0,
            unconnected_datagrams: 0,
            eviction: None,
            closing: Vec::new(),
            unanswered: Vec::new(),
            spent_slots: Vec::new(),
            stalls: 0,
            evictions: 0,
        }
    }

    #[inline]
    fn get(&self, rank: usize) -> Option<&Connection> {
        self.peers.get(rank)?.connection.as_ref()
    }

    #[inline]
    fn get_mut(&mut self, rank: usize) -> Option<&mut Connection> {
        self.peers.get_mut(rank)?.connection.as_mut()
    }

    /// The peers with a connection that is ready for use.
    pub fn established(&self) -> impl Iterator<Item = usize> {
        let is_established = |rank: &usize| self.get(*rank).is_some_and(Connection::is_established);
        self.ranks.values().copied().filter(is_established)
    }

    /// The peer of a queue pair, and whether their connection is closing.
    pub fn owner(&self, queue_number: u32) -> Option<(usize, bool)> {
        let &rank = self.ranks.get(&queue_number)?;
        Some((rank, self.closing.contains(&rank)))
    }

    /// How often a frame has had to wait for credits.
    pub fn stalls(&self) -> u64 {
        self.stalls
    }

    /// How many connections have been given up for a busier peer.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    /// Whether the adapters could read between this rank and `rank` now.
    #[inline]
    pub fn can_read(&self, rank: usize) -> bool {
        self.get(rank)
            .is_some_and(|it| it.can_read && it.is_established())
    }

    /// The send queue for a read from `rank` or a write to it, if one [can begin](Self::can_read). It stays until [`Self::end_transfer`].
    pub fn begin_transfer(&mut self, rank: usize) -> Option<usize> {
        let (can_read, now) = (self.can_read(rank), self.unconnected_datagrams);
        let connection = self.get_mut(rank).filter(|_| can_read)?;
        connection.transfers += 1;
        connection.last_used = now;
        Some(connection.queue_pair.handle)
    }

    pub fn end_transfer(&mut self, rank: usize) {
        if let Some(connection) = self.get_mut(rank) {
            connection.transfers -= 1;
        }
    }
}

/// Messages on a connection.
impl Connections {
    #[inline]
    pub fn lane(&mut self, mut via: Handshake<impl Device>, rank: usize) -> Result<Lane, Fault> {
        let is_rc_only = via.port.job.mode == VerbsMode::Rc;
        Ok(match self.get_mut(rank).map(|it| &mut it.state) {
            Some(State::Open) => Lane::Rc,
            Some(state @ &mut State::Switching(end))
                if via.datagrams.sender(rank).has_delivered(end) =>
            {
                *state = State::Open;
                Lane::Rc
            }
            None | Some(State::Connecting) if !is_rc_only => Lane::Ud,
            None => {
                self.connect(&mut via, rank)?;
                Lane::Closed
            }
            Some(_) => Lane::Closed,
        })
    }

    /// Sends `header` and as much of `payload` as fits, on [`Lane::Rc`]. Returns how much that was, if there was room.
    #[inline]
    pub fn send_frame(
        &mut self,
        port: &mut OpenPort<impl Device>,
        rank: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let Some(connection) = &mut self.peers[rank].connection else {
            return Ok(None);
        };
        if connection.credits.left() == 0 {
            self.stalls += u64::from(!std::mem::replace(&mut connection.is_stalled, true));
            return Ok(None);
        }
        let queue = connection.queue_pair.handle;
        let head = bytemuck::bytes_of(header);
        let payload = payload.first(port.endpoint.room_bytes(queue, head.len()));
        let action = connection.action(Kind::Frame);
        let endpoint = &mut port.endpoint;
        if !endpoint.try_send(queue, action, head, payload)? {
            return Ok(None);
        }
        connection.on_sent();
        connection.is_stalled = false;
        connection.last_used = self.unconnected_datagrams;
        Ok(Some(payload.len()))
    }

    /// Takes the message in `slot`, which stays until the next [`Self::repost`]. Returns its sender and its kind, unless its
    /// connection is gone.
    #[inline]
    pub fn accept(&mut self, completion: Completion, slot: Slot) -> Option<(usize, Kind)> {
        let rank = self.ranks.get(&completion.queue_number).copied();
        self.spent_slots.push((rank, slot));
        let connection = self.peers[rank?].connection.as_mut()?;
        connection.receives.on_received();
        connection.credits.update(completion.immediate);
        connection.last_used = self.unconnected_datagrams;
        let kind = Kind::from_code((completion.immediate >> COUNT_MASK.count_ones()) as u8);
        Some((rank?, kind.unwrap_or(Kind::Ack)))
    }

    pub fn on_credit(&mut self, rank: usize, freed: u32) {
        if let Some(connection) = self.get_mut(rank) {
            connection.credits.update(freed);
        }
    }

    /// Posts the spent receive slots again, once they are a batch or the rank `is_idle`, and returns credits for them.
    #[inline]
    pub fn repost(&mut self, mut via: Handshake<impl Device>, is_idle: bool) -> Result<(), Fault> {
        let batch = match is_idle {
            true => 1,
            false => (via.port.endpoint.sizes.credits / 4).clamp(1, RECEIVE_BATCH),
        };
        if self.spent_slots.len() >= batch {
            self.repost_all(&mut via)?;
        }
        Ok(())
    }

    fn repost_all(&mut self, via: &mut Handshake<impl Device>) -> Result<(), Fault> {
        let mut spent = std::mem::take(&mut self.spent_slots);
        let endpoint = &mut via.port.endpoint;
        endpoint.post_receives(spent.iter().map(|&(_, slot)| slot))?;
        let quota = endpoint.sizes.credits as u32;
        for rank in spent.iter().filter_map(|&(rank, _)| rank) {
            if let Some(connection) = self.get_mut(rank) {
                connection.receives.on_freed();
            }
        }
        for rank in spent.drain(..).filter_map(|(rank, _)| rank) {
            if let Some(Connection { receives, .. }) = self.get_mut(rank)
                && receives.is_due(quota)
            {
                receives.on_told();
                // On RC it would need a credit itself.
                via.send(rank, Kind::Credit, bytemuck::bytes_of(&receives.count()))?;
            }
        }
        self.spent_slots = spent;
        Ok(())
    }

    /// Goes on with the handshakes that wait for this rank.
    #[inline]
    pub fn advance(&mut self, mut via: Handshake<impl Device>) -> Result<(), Fault> {
        if self.unanswered.is_empty() && self.closing.is_empty() {
            return Ok(());
        }
        for (rank, theirs) in std::mem::take(&mut self.unanswered) {
            self.on_connect(&mut via, rank, theirs)?;
        }
        for rank in self.closing.clone() {
            self.go_on_closing(&mut via, rank)?;
        }
        Ok(())
    }
}

/// Who gets a connection.
impl Connections {
    fn has_room(&self, port: &OpenPort<impl Device>) -> bool {
        self.ranks.len() < port.endpoint.sizes.connections
    }

    /// Counts a datagram of `bytes` to or from `rank`, and connects if that has become worth its cost.
    pub fn count_demand(
        &mut self,
        mut via: Handshake<impl Device>,
        rank: usize,
        bytes: usize,
    ) -> Result<(), Fault> {
        if self.get(rank).is_some() || via.port.endpoint.sizes.connections == 0 {
            return Ok(());
        }
        self.unconnected_datagrams += 1;
        let has_room = self.has_room(via.port);
        let demand = &mut self.peers.get_or_insert_with(rank, Peer::default).demand;
        if demand.datagrams == 0 {
            demand.since = self.unconnected_datagrams;
        }
        demand.datagrams += 1;
        demand.bytes = demand
            .bytes
            .saturating_add(bytes.max(PROMOTION_FRAME_BYTES));
        // A refused try wastes a queue pair, so each makes the next take 16 times the traffic. Little is lost by that: a
        // peer that gets room asks for the connection itself.
        let patience = 16usize.pow(demand.refusals.min(4));
        if has_room && demand.bytes >= PROMOTION_BYTES * patience {
            self.connect(&mut via, rank)?;
        } else if !has_room && demand.datagrams >= EVICTION_DATAGRAMS * patience {
            demand.datagrams = 0;
            let since = demand.since;
            self.evict_for(via.datagrams, rank, since);
        }
        Ok(())
    }

    /// Closes the least recently used connection for `successor`, if it has not been used `since`.
    fn evict_for(&mut self, datagrams: &mut Datagrams, successor: usize, since: u64) {
        // A peer that has not had this side's `Connected` could not answer a `Last`.
        let settled = self
            .established()
            .filter(|&rank| datagrams.sender(rank).is_idle());
        let uses = settled.filter_map(|rank| Some((self.get(rank)?.last_used, rank)));
        if let Some((last_used, victim)) = uses.min()
            && last_used < since
            && self.eviction.is_none()
        {
            self.closing(victim);
            self.eviction = Some((victim, successor));
            self.evictions += 1;
        }
    }
}

/// Opening.
impl Connections {
    /// Makes a queue pair for `rank`, which has none, and sends `Connect`, if there is room and its address is known.
    fn connect(&mut self, via: &mut Handshake<impl Device>, rank: usize) -> Result<(), Fault> {
        let address = via.datagrams.address(via.port, rank)?;
        let Some(address) = address.filter(|_| self.has_room(via.port)) else {
            return Ok(());
        };
        self.peers.get_or_insert_with(rank, Peer::default);
        let OpenPort {
            endpoint,
            job,
            local,
            ..
        } = via.port;
        let queue_pair = match endpoint.create_connection(self.ranks.len()) {
            Ok(queue_pair) => queue_pair,
            Err(error) if job.mode == VerbsMode::Rc => {
                return Err(job.port_fault(format!(
                    "{error}\n  --transport shm,verbs needs fewer connections."
                )));
            }
            Err(_) => {
                self.on_refusal(rank);
                return Ok(());
            }
        };
        // Only the job knows its packet sequence numbers, so the adapter itself rejects a stranger's packets, and those
        // of an earlier connection.
        self.made = self.made.wrapping_add(1);
        let seed = (job.secret.fabric_seed >> 32) as u32 | 1;
        let psn = seed.wrapping_mul(self.made) & PSN_MASK;
        self.ranks.insert(queue_pair.number, rank);
        self.peers[rank].connection = Some(Connection {
            queue_pair,
            state: State::Connecting,
            psn,
            credits: Credits::default(),
            receives: Receives::default(),
            is_stalled: false,
            last_used: self.unconnected_datagrams,
            can_read: local.reads_with(&address) > 0,
            transfers: 0,
        });
        let connect = Connect {
            queue_number: queue_pair.number,
            psn,
            credits: endpoint.sizes.credits as u32,
        };
        via.send(rank, Kind::Connect, bytemuck::bytes_of(&connect))
    }

    pub fn on_connect(
        &mut self,
        via: &mut Handshake<impl Device>,
        rank: usize,
        theirs: Connect,
    ) -> Result<(), Fault> {
        let Some(address) = via.datagrams.address(via.port, rank)? else {
            self.unanswered.push((rank, theirs));
            return Ok(());
        };
        if self.get(rank).is_none() {
            self.connect(via, rank)?;
        }
        let Some(connection) = self.get_mut(rank) else {
            return via.send(rank, Kind::Refuse, &[]);
        };
        let is_first = connection.credits.quota == 0 && theirs.credits > 0;
        require(is_first, rank, "a connection opens once, with credits")?;
        connection.credits.quota = theirs.credits;
        start(via.port, connection, &address, theirs)
            .map_err(|error| via.port.job.unreachable(rank, error))?;
        via.send(rank, Kind::Connected, &[])
    }

    pub fn on_connected(&mut self, via: Handshake<impl Device>, rank: usize) -> Result<(), Fault> {
        let is_started =
            |it: &&mut Connection| it.state == State::Connecting && it.credits.quota > 0;
        let Some(connection) = self.get_mut(rank).filter(is_started) else {
            return Err(broken(rank, "`Connected` follows `Connect`"));
        };
        tracing::debug!(
            rank = via.port.job.rank,
            peer = rank,
            "an RC connection is made"
        );
        connection.state = State::Switching(via.datagrams.sender(rank).end());
        self.peers[rank].demand = Demand::default();
        // The peer may not switch to RC until it has the ACK of its `Connected`.
        via.datagrams.hurry_ack(rank);
        Ok(())
    }

    pub fn on_refuse(&mut self, mut via: Handshake<impl Device>, rank: usize) -> Result<(), Fault> {
        let is_asked = self.get(rank).is_some_and(|it| it.credits.quota == 0);
        require(is_asked, rank, "`Refuse` answers `Connect`")?;
        self.on_refusal(rank);
        self.destroy(&mut via, rank)
    }

    fn on_refusal(&mut self, rank: usize) {
        let demand = &mut self.peers[rank].demand;
        *demand = Demand {
            refusals: demand.refusals.saturating_add(1),
            ..Demand::default()
        };
    }
}

/// Takes the queue pair of `connection` to the state in which it can send to the peer at `address`.
fn start(
    port: &mut OpenPort<impl Device>,
    connection: &Connection,
    address: &Address,
    theirs: Connect,
) -> std::io::Result<()> {
    let service = Service::Rc {
        path: port.local.path_to(address),
        mtu: port.local.mtu_to(address),
        reads: port.local.reads_with(address),
        remote_number: theirs.queue_number,
        remote_psn: theirs.psn & PSN_MASK,
        psn: connection.psn,
    };
    let (queue, pkey_index) = (connection.queue_pair.handle, port.local.probe.pkey_index);
    port.endpoint.device.start(queue, pkey_index, service)
}

/// Closing.
impl Connections {
    /// How far the connection to `rank` has closed. It begins to if it had not.
    fn closing(&mut self, rank: usize) -> Option<&mut Closing> {
        let state = &mut self.peers.get_mut(rank)?.connection.as_mut()?.state;
        if !matches!(state, State::Closing(_)) {
            *state = State::Closing(Closing::default());
            self.closing.push(rank);
        }
        match state {
            State::Closing(closing) => Some(closing),
            _ => None,
        }
    }

    pub fn on_last(&mut self, rank: usize) {
        if let Some(closing) = self.closing(rank) {
            closing.has_got_last = true;
        }
    }

    pub fn on_closed(&mut self, mut via: Handshake<impl Device>, rank: usize) -> Result<(), Fault> {
        let Some(State::Closing(closing)) = self.get_mut(rank).map(|it| &mut it.state) else {
            return Err(broken(rank, "`Closed` follows `Last`"));
        };
        closing.has_got_closed = true;
        // The peer's next datagram may ask for a new connection.
        self.go_on_closing(&mut via, rank)
    }

    fn go_on_closing(
        &mut self,
        via: &mut Handshake<impl Device>,
        rank: usize,
    ) -> Result<(), Fault> {
        let Some(connection) = self.get_mut(rank) else {
            return Ok(());
        };
        let State::Closing(mut closing) = connection.state else {
            return Ok(());
        };
        let queue = connection.queue_pair.handle;
        let endpoint = &mut via.port.endpoint;
        if !closing.has_sent_last && connection.credits.left() > 0 && endpoint.has_room(queue) {
            endpoint.send_last(queue, connection.action(Kind::Last))?;
            connection.on_sent();
            closing.has_sent_last = true;
        }
        let is_quiet = connection.transfers == 0 && endpoint.is_drained(queue);
        if closing.has_sent_last && closing.has_got_last && is_quiet && !closing.has_sent_closed {
            via.send(rank, Kind::Closed, &[])?;
            closing.has_sent_closed = true;
        }
        connection.state = State::Closing(closing);
        if closing.has_sent_closed && closing.has_got_closed {
            tracing::debug!(
                rank = via.port.job.rank,
                peer = rank,
                "an RC connection is given back"
            );
            self.destroy(via, rank)?;
            if let Some((_, successor)) = self.eviction.take_if(|(victim, _)| *victim == rank)
                && self.get(successor).is_none()
            {
                self.connect(via, successor)?;
            }
        }
        Ok(())
    }

    fn destroy(&mut self, via: &mut Handshake<impl Device>, rank: usize) -> Result<(), Fault> {
        if let Some(Connection { queue_pair, .. }) = self.peers[rank].connection.take() {
            self.ranks.remove(&queue_pair.number);
            self.closing.retain(|&other| other != rank);
            let device = &mut via.port.endpoint.device;
            device.destroy_queue_pair(queue_pair.handle);
        }
        // The next connection needs this one's receives.
        self.repost_all(via)
    }
}
