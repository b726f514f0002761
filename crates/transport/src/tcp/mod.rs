//! Frames over TCP, for nodes without RDMA.
//!
//! A connection is made at the first send and then serves both ways, so that acknowledgements ride on replies. If two
//! ranks call each other at once, the higher closes its own and moves over, with a mark that keeps the order.
//! A connection opens with the handshake of [`rmpi_control::gate`], which polls carry on.

mod connection;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use nix::errno::Errno;
use nix::sys::resource::Resource;
use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::gate::{Call, Gate, Secret};
use rmpi_control::message::{Summary, Volume};
use rmpi_control::network::Interface;
use rmpi_control::settings::Settings;
use rmpi_control::{network, system};
use rustc_hash::FxHashSet;

use self::connection::{Connection, Exposed};
use crate::exchange::{Records, exchange};
use crate::fault::Fault;
use crate::frame::{Event, GRAIN_BYTES, Header, Payload};
use crate::remote::{Key, Memory, Reach, Registration, Start};
use crate::router::Opened;
use crate::span::RawSpan;
use crate::topology::{Route, Topology};
use crate::tuning::{LOOK_UP_PAUSE, TCP_EAGER_BYTES, TCP_FRAME_BYTES};
use crate::{Capabilities, MIN_EAGER_BYTES, Sink, Transport};

const _: () =
    assert!(TCP_EAGER_BYTES >= MIN_EAGER_BYTES && TCP_FRAME_BYTES.is_multiple_of(GRAIN_BYTES));

const GATE: Token = Token(usize::MAX);
/// Polls in a row that try only the connection that last had data, which saves a system call for each message.
const DIRECT_READS: u32 = 3;

struct Tcp {
    poll: Poll,
    events: Events,
    gate: Gate,
    secret: Secret,
    rank: usize,
    addresses: Addresses,
    /// Whether a send has found its peer's address unknown since the last poll.
    is_looking_up: bool,
    connections: Vec<Connection>,
    /// The connection that frames to each rank take.
    outgoing: Vec<Option<u32>>,
    /// The ranks whose own connection to this one has been read to its end.
    ended: FxHashSet<usize>,
    /// Connections with bytes that the kernel has not taken yet.
    unflushed: Vec<usize>,
    /// Connections that may have bytes to read.
    readable: Vec<usize>,
    last_read: Option<usize>,
    direct_reads_left: u32,
    exposed: Exposed,
    /// What the next poll will report of writes.
    write_events: Vec<Event<'static>>,
    /// Where a payload that is not contiguous is packed for the kernel.
    packed: Vec<u8>,
    volume: Volume,
}

/// Finds where a peer listens.
struct Addresses {
    /// Each rank's addresses and its port.
    records: Records<(Vec<IpAddr>, u16)>,
    interfaces: Vec<Interface>,
}

impl Addresses {
    /// Absent until the look-up has been answered.
    fn of(&self, peer: usize) -> Result<Option<SocketAddr>, Fault> {
        Ok(self.records.try_look_up(peer)?.map(|it| self.choose(it)))
    }

    fn choose(&self, (theirs, port): (Vec<IpAddr>, u16)) -> SocketAddr {
        let promising = network::by_promise(&theirs, &self.interfaces);
        // Ranks of this node have only addresses that are ours too.
        let address = promising.first().or(theirs.first()).copied();
        SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port)
    }
}

pub fn open(
    bootstrap: &mut Bootstrap,
    settings: &Settings,
    topology: &Topology,
) -> Result<Opened, Fault> {
    let me = bootstrap.welcome().clone();
    let interfaces = network::interfaces(settings.data_net.as_ref())
        .map_err(|error| format!("--data-net: {error}"))?;
    let stays_here = settings.data_net.is_none() && topology.nodes() == 1;
    let offered: Vec<IpAddr> = match me.address.filter(|_| settings.data_net.is_none()) {
        Some(known_good) => vec![known_good],
        None if stays_here || interfaces.is_empty() => vec![Ipv4Addr::LOCALHOST.into()],
        None => interfaces
            .iter()
            .map(|interface| interface.network.addr())
            .collect(),
    };
    let (listener, port) = network::listen(
        offered.first().copied().filter(|_| offered.len() == 1),
        settings.port_range,
    )?;
    let records = exchange(bootstrap, &(), &(offered.clone(), port))?.records;
    let addresses = Addresses {
        records,
        interfaces,
    };
    // Of several interfaces, the report names the one that leads to another node.
    let is_far = |&rank: &usize| topology.node(rank) != topology.node(me.rank);
    let far = match (0..me.size).find(is_far) {
        Some(rank) if offered.len() > 1 => addresses.choose(addresses.records.look_up(rank)?).ip(),
        _ => offered[0],
    };
    let mut own = addresses
        .interfaces
        .iter()
        .filter(|interface| offered.contains(&interface.network.addr()));
    let interface = own
        .clone()
        .find(|interface| interface.network.contains(&far))
        .or(own.next());
    let device = Some(interface.map_or("lo".into(), |interface| interface.name.clone()));
    if me.size > 256 {
        system::raise_limit(Resource::RLIMIT_NOFILE);
    }

    let poll = Poll::new()?;
    let tcp = Tcp {
        gate: Gate::new(listener, poll.registry(), GATE, me.secret, me.rank, me.size)?,
        poll,
        events: Events::with_capacity(256),
        secret: me.secret,
        rank: me.rank,
        addresses,
        is_looking_up: false,
        connections: Vec::new(),
        outgoing: vec![None; me.size],
        ended: FxHashSet::default(),
        unflushed: Vec::new(),
        readable: Vec::new(),
        last_read: None,
        direct_reads_left: 0,
        exposed: Exposed::new(),
        write_events: Vec::new(),
        packed: Vec::new(),
        volume: Volume::default(),
    };
    Ok((
        Box::new(tcp),
        Route {
            transport: "tcp",
            device,
            gbit_per_s: None,
        },
    ))
}

impl Tcp {
    fn watch(&self, stream: &mut TcpStream, index: usize) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll
            .registry()
            .register(stream, Token(index), interest)
    }

    fn add(&mut self, mut stream: TcpStream, peer: usize, call: Option<Call>) -> io::Result<usize> {
        let index = self.connections.len();
        self.watch(&mut stream, index)?;
        self.connections.push(Connection::new(stream, peer, call));
        self.outgoing[peer].get_or_insert(index as u32);
        Ok(index)
    }

    fn connect(&mut self, peer: usize, address: SocketAddr) -> Result<usize, Fault> {
        let index = Call::start(address, &self.secret, self.rank, peer)
            .and_then(|(stream, call)| self.add(stream, peer, Some(call)))
            .map_err(|error| self.fault(peer, error))?;
        self.unflushed.push(index);
        Ok(index)
    }

    /// Only an error of the network is blamed on that.
    #[cold]
    fn fault(&self, peer: usize, error: io::Error) -> Fault {
        let advice = "If a firewall is in the way, open the ports of --port-range, or choose a network with --data-net.";
        match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EFAULT) => format!(
                "the buffer of a message to or from rank {peer} is not valid memory ({error})\n  \
                 Check the address and the count that the program has passed, and that it has not freed the buffer."
            )
            .into(),
            Some(Errno::EMFILE | Errno::ENOMEM) => {
                format!("TCP to rank {peer}: {}", system::explain(&error)).into()
            }
            _ => match self.addresses.of(peer) {
                Ok(Some(address)) => Fault::towards(peer, format!("TCP to {address}: {error}\n  {advice}")),
                _ => Fault::towards(peer, format!("TCP: {error}")),
            },
        }
    }

    fn flush(&mut self) -> Result<(), Fault> {
        for index in std::mem::take(&mut self.unflushed) {
            let peer = self.connections[index].peer;
            let had_unsent = self.connections[index].has_unsent();
            let write_events = self.connections[index]
                .flush()
                .map_err(|error| self.fault(peer, error))?;
            self.write_events.extend(write_events);
            if self.connections[index].has_unsent() {
                self.unflushed.push(index);
            } else if had_unsent {
                // The rank may be waiting until no frames are held.
                self.write_events.push(Event::Progress);
            }
        }
        Ok(())
    }

    fn collect_events(&mut self) -> io::Result<()> {
        // A rank may sleep after this, so no event may be left for want of room.
        loop {
            system::wait(&mut self.poll, &mut self.events, Some(Duration::ZERO))?;
            self.readable.extend(
                self.events
                    .iter()
                    .filter(|event| event.is_readable())
                    .map(|event| event.token().0),
            );
            if self.events.iter().count() < self.events.capacity() {
                break;
            }
        }
        self.readable.sort_unstable();
        self.readable.dedup();
        if self.readable.pop_if(|index| *index == GATE.0).is_some() {
            for (peer, stream) in self.gate.admit(self.poll.registry())? {
                if peer < self.outgoing.len() {
                    let index = self.accept(peer, stream)?;
                    self.readable.push(index);
                }
            }
        }
        Ok(())
    }

    /// Takes the connection that `peer` has made, and sends on it from now on if this rank is the one to give way.
    fn accept(&mut self, peer: usize, mut stream: TcpStream) -> io::Result<usize> {
        let own = self.outgoing[peer]
            .map(|own| own as usize)
            .filter(|_| self.rank > peer);
        if let Some(own) = own.filter(|&own| self.connections[own].is_calling()) {
            self.watch(&mut stream, own)?;
            self.connections[own].replace_call(stream);
            return Ok(own);
        }
        let theirs = self.add(stream, peer, None)?;
        if own.is_some_and(|own| self.connections[own].close()) {
            self.outgoing[peer] = Some(theirs as u32);
            self.connections[theirs].mark_as_moved();
            self.unflushed.push(theirs);
        }
        Ok(theirs)
    }

    fn write_and_read(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        if let Some(index) = self.last_read.filter(|_| self.direct_reads_left > 0) {
            self.direct_reads_left -= 1;
            return self.flush().and_then(|()| self.read(index, sink)).map(drop);
        }
        self.direct_reads_left = DIRECT_READS;
        // Events are collected before the flush, so that room which comes after the flush is a new event and ends a sleep.
        self.collect_events()?;
        self.flush()?;
        // Readiness is reported only once, so a connection stays listed until a read finds nothing.
        for position in (0..self.readable.len()).rev() {
            if !self.read(self.readable[position], sink)? {
                self.readable.swap_remove(position);
            }
        }
        Ok(())
    }

    /// Reads once, and says whether there was anything.
    fn read(&mut self, index: usize, sink: &mut Sink) -> Result<bool, Fault> {
        let peer = self.connections[index].peer;
        let read = self.connections[index].read(self.ended.contains(&peer), &self.exposed, sink);
        match read.map_err(|error| self.fault(peer, error))? {
            Some(true) => self.last_read = Some(index),
            Some(false) => return Ok(false),
            // If the peer has not moved over it has left, which is the control plane's business.
            None if self.ended.insert(peer) => self
                .readable
                .extend(self.outgoing[peer].map(|index| index as usize)),
            None => return Ok(false),
        }
        Ok(true)
    }
}

impl Transport for Tcp {
    fn capabilities(&self, _peer: usize, _message: Payload) -> Capabilities {
        Capabilities {
            eager_bytes: TCP_EAGER_BYTES,
            fragment_bytes: TCP_FRAME_BYTES,
            reach: Reach::Stream,
            copied_burst_bytes: usize::MAX,
        }
    }

    fn send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: Payload,
    ) -> Result<Option<usize>, Fault> {
        let is_new = self.outgoing[peer].is_none();
        let index = match self.outgoing[peer] {
            Some(index) if !self.connections[index as usize].has_room() => return Ok(None),
            Some(index) => index as usize,
            None => match self.addresses.of(peer)? {
                Some(address) => self.connect(peer, address)?,
                None => {
                    self.is_looking_up = true;
                    return Ok(None);
                }
            },
        };
        // An answer is now likelier on this connection, so the next poll must not try only the last one.
        if self.last_read != Some(index) {
            self.direct_reads_left = 0;
        }
        let is_listed = self.connections[index].has_unsent();
        let payload = payload.first(TCP_FRAME_BYTES);
        let bytes = payload.contiguous().unwrap_or_else(|| {
            self.packed.resize(payload.len().max(self.packed.len()), 0);
            payload.write_to_slice(&mut self.packed);
            self.packed[..payload.len()].into()
        });
        self.connections[index]
            .send(header, bytes)
            .map_err(|error| self.fault(peer, error))?;
        if is_new {
            self.flush()?;
        } else if !is_listed && self.connections[index].has_unsent() {
            self.unflushed.push(index);
        }
        header.count(payload.len(), &mut self.volume);
        Ok(Some(payload.len()))
    }

    fn poll(&mut self, sink: &mut Sink) -> Result<(), Fault> {
        self.is_looking_up = false;
        self.write_and_read(sink)?;
        for event in self.write_events.drain(..) {
            let _ = sink(event);
        }
        Ok(())
    }

    fn expose(&mut self, peer: usize, memory: Memory, _: Registration) -> Option<Key> {
        let Memory::Writable(target) = memory else {
            return None;
        };
        Some(Key {
            address: 0,
            bytes: target.len() as u64,
            remote_key: 0,
            id: self.exposed.insert((peer, target)) as u32,
        })
    }

    fn conceal(&mut self, _peer: usize, key: Key) {
        self.exposed.remove(key.id as usize);
    }

    fn write(
        &mut self,
        peer: usize,
        key: Key,
        data: RawSpan,
        token: usize,
    ) -> Result<Start, Fault> {
        let Some(index) = self.outgoing[peer].map(|index| index as usize) else {
            return Ok(Start::Refused);
        };
        if self.connections[index].has_unsent() {
            return Ok(Start::Full);
        }
        self.connections[index].start_write(data, key, token);
        self.unflushed.push(index);
        self.volume.bytes += data.len() as u64;
        self.flush()?;
        Ok(Start::Pending)
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.poll.as_raw_fd()]
    }

    fn arm(&mut self, _backlogged: &[usize]) -> Result<(), Fault> {
        // The last poll before a sleep must look at every connection.
        self.direct_reads_left = 0;
        Ok(())
    }

    fn holds_frames(&self) -> bool {
        let holds = |&index: &usize| self.connections[index].has_unsent();
        self.unflushed.iter().any(holds)
    }

    fn timeout(&self) -> Option<Duration> {
        let has_news = !self.readable.is_empty() || !self.write_events.is_empty();
        let pause = self.is_looking_up.then_some(LOOK_UP_PAUSE);
        has_news.then_some(Duration::ZERO).or(pause)
    }

    fn summarize(&self, summary: &mut Summary) {
        summary.sent.push(("tcp".into(), self.volume));
    }
}
