//! Frames over TCP, for nodes without RDMA.
//!
//! A connection is made at the first send and then serves both ways, so that acknowledgements ride on replies. If two
//! ranks call each other at once, the higher closes its own and moves over, with a mark that keeps the order.

mod connection;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use nix::sys::resource::Resource;
use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::gate::{Gate, Secret};
use rmpi_control::message::{Summary, Volume};
use rmpi_control::settings::Settings;
use rmpi_control::{network, system};
use rustc_hash::FxHashSet;

use self::connection::{Connection, Windows};
use crate::network::{Clock, Network, Opened};
use crate::tuning::{TCP_EAGER_BYTES, TCP_FRAME_BYTES, TCP_PREFIX_BYTES, TCP_WINDOW_BYTES};
use crate::{Bulk, Event, Fault, Header, RawSpan, RawSpanMut, Route, Window, setup};

const GATE: Token = Token(usize::MAX);
/// Polls in a row that try only the connection that last had data, which saves a system call for each message.
const HUNCHES: u32 = 3;

struct Tcp {
    poll: Poll,
    events: Events,
    gate: Gate,
    secret: Secret,
    rank: usize,
    addresses: Vec<SocketAddr>,
    connections: Vec<Connection>,
    /// The connection that frames to each rank take.
    outlets: Vec<Option<u32>>,
    /// The ranks whose own connection to this one has been read to its end.
    ended: FxHashSet<usize>,
    /// Connections with bytes that the kernel has not taken yet.
    clogged: Vec<usize>,
    /// Connections that may have bytes to read.
    readable: Vec<usize>,
    last_read: Option<usize>,
    hunches_left: u32,
    windows: Windows,
    /// What the next poll will report of puts.
    news: Vec<Event<'static>>,
    volume: Volume,
}

pub fn open(link: &mut Bootstrap, settings: &Settings) -> Result<Opened, Fault> {
    let me = link.welcome().clone();
    let interfaces = network::interfaces(settings.data_net.as_ref())
        .map_err(|error| format!("--data-net: {error}"))?;
    let offered: Vec<IpAddr> = match me.address.filter(|_| settings.data_net.is_none()) {
        Some(known_good) => vec![known_good],
        None if interfaces.is_empty() => vec![Ipv4Addr::LOCALHOST.into()],
        None => interfaces
            .iter()
            .map(|interface| interface.network.addr())
            .collect(),
    };
    let (listener, port) = network::listen(
        offered.first().copied().filter(|_| offered.len() == 1),
        settings.port_range,
    )?;
    let cards = setup::exchange(link, "tcp", &(offered.clone(), port))?;
    // Ranks of this node have only addresses that are ours too.
    let best = |(theirs, port): &(Vec<IpAddr>, u16)| {
        let address = network::by_promise(theirs, &interfaces)
            .into_iter()
            .chain(theirs.iter().copied())
            .next();
        SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), *port)
    };
    let addresses: Vec<SocketAddr> = cards.iter().map(best).collect();
    let far = addresses
        .iter()
        .map(SocketAddr::ip)
        .find(|address| !offered.contains(address))
        .unwrap_or(offered[0]);
    let mut own = interfaces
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
        connections: Vec::new(),
        outlets: vec![None; me.size],
        ended: FxHashSet::default(),
        clogged: Vec::new(),
        readable: Vec::new(),
        last_read: None,
        hunches_left: 0,
        windows: Windows::new(),
        news: Vec::new(),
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
    fn add(&mut self, mut stream: TcpStream, peer: usize, unsent: Vec<u8>) -> io::Result<usize> {
        let index = self.connections.len();
        stream.set_nodelay(true)?;
        self.poll.registry().register(
            &mut stream,
            Token(index),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        self.connections.push(Connection::new(stream, peer, unsent));
        self.outlets[peer].get_or_insert(index as u32);
        Ok(index)
    }

    fn connect(&mut self, peer: usize) -> io::Result<usize> {
        let index = self.add(
            TcpStream::connect(self.addresses[peer])?,
            peer,
            self.secret.greeting(self.rank, peer),
        )?;
        self.clogged.push(index);
        Ok(index)
    }

    fn fault(&self, peer: usize, error: io::Error) -> Fault {
        let advice = "If a firewall is in the way, open the ports of --port-range, or choose a network with --data-net.";
        Fault::towards(
            peer,
            format!("TCP to {}: {error}\n  {advice}", self.addresses[peer]),
        )
    }

    fn flush(&mut self) -> Result<(), Fault> {
        for index in std::mem::take(&mut self.clogged) {
            let peer = self.connections[index].peer;
            let news = self.connections[index]
                .flush()
                .map_err(|error| self.fault(peer, error))?;
            self.news.extend(news);
            if self.connections[index].is_clogged() {
                self.clogged.push(index);
            }
        }
        Ok(())
    }

    fn collect_events(&mut self) -> io::Result<()> {
        system::wait(&mut self.poll, &mut self.events, Some(Duration::ZERO))?;
        self.readable.extend(
            self.events
                .iter()
                .filter(|event| event.is_readable())
                .map(|event| event.token().0),
        );
        self.readable.sort_unstable();
        self.readable.dedup();
        if self.readable.pop_if(|index| *index == GATE.0).is_some() {
            for (peer, stream) in self.gate.admit(self.poll.registry())? {
                if peer < self.outlets.len() {
                    let index = self.add(stream, peer, Vec::new())?;
                    self.readable.push(index);
                    self.move_over(peer, index);
                }
            }
        }
        Ok(())
    }

    /// Sends to `peer` on its connection from now on, if this rank has one too and is the one to give way.
    fn move_over(&mut self, peer: usize, theirs: usize) {
        let own = self.outlets[peer]
            .map(|own| own as usize)
            .filter(|&own| own != theirs && self.rank > peer);
        if own.is_some_and(|own| self.connections[own].close()) {
            self.outlets[peer] = Some(theirs as u32);
            self.connections[theirs].mark_as_moved();
            self.clogged.push(theirs);
        }
    }

    /// Writes and reads what can be.
    fn exchange(&mut self, sink: &mut dyn FnMut(Event)) -> Result<(), Fault> {
        if let Some(index) = self.last_read.filter(|_| self.hunches_left > 0) {
            self.hunches_left -= 1;
            return self.flush().and_then(|()| self.read(index, sink)).map(drop);
        }
        self.hunches_left = HUNCHES;
        // In this order, room that comes after the flush still ends a sleep.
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
    fn read(&mut self, index: usize, sink: &mut dyn FnMut(Event)) -> Result<bool, Fault> {
        let peer = self.connections[index].peer;
        let read = self.connections[index].read(self.ended.contains(&peer), &self.windows, sink);
        match read.map_err(|error| self.fault(peer, error))? {
            Some(true) => self.last_read = Some(index),
            Some(false) => return Ok(false),
            // If the peer has not moved over it has left, which is the control plane's business.
            None if self.ended.insert(peer) => self
                .readable
                .extend(self.outlets[peer].map(|outlet| outlet as usize)),
            None => return Ok(false),
        }
        Ok(true)
    }
}

impl Network for Tcp {
    fn try_send(
        &mut self,
        peer: usize,
        header: &Header,
        payload: RawSpan,
        _: Clock,
    ) -> Result<Option<usize>, Fault> {
        let (index, is_new) = match self.outlets[peer] {
            Some(index) => (index as usize, false),
            None => (
                self.connect(peer)
                    .map_err(|error| self.fault(peer, error))?,
                true,
            ),
        };
        if !is_new && self.connections[index].is_clogged() {
            return Ok(None);
        }
        let payload = payload.first(TCP_FRAME_BYTES);
        let sent = payload.inspect(|payload| self.connections[index].send(header, payload));
        sent.map_err(|error| self.fault(peer, error))?;
        if is_new {
            self.flush()?;
        } else if self.connections[index].is_clogged() {
            self.clogged.push(index);
        }
        header.count(payload.len(), &mut self.volume);
        Ok(Some(payload.len()))
    }

    fn poll(&mut self, _: Clock, sink: &mut dyn FnMut(Event)) -> Result<(), Fault> {
        self.exchange(sink)?;
        self.news.drain(..).for_each(sink);
        Ok(())
    }

    fn tend(&mut self, _: Clock) -> Result<(), Fault> {
        self.flush()
    }

    fn needs_tending(&self) -> bool {
        !self.clogged.is_empty()
    }

    fn timeout(&self, _: Clock) -> Option<Duration> {
        (!self.readable.is_empty() || !self.news.is_empty()).then_some(Duration::ZERO)
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.poll.as_raw_fd()]
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.hunches_left = 0;
        Ok(())
    }

    fn eager_bytes(&self, _: RawSpan) -> (usize, usize) {
        (TCP_EAGER_BYTES, TCP_PREFIX_BYTES)
    }

    fn summarize(&self, summary: &mut Summary) {
        summary.sent.push(("tcp".into(), self.volume));
    }

    fn expose(&mut self, peer: usize, target: RawSpanMut) -> Option<Window> {
        let memory = target.part(0..target.len().min(TCP_WINDOW_BYTES));
        Some(Window {
            address: 0,
            bytes: memory.len() as u64,
            key: 0,
            id: self.windows.insert((peer, memory)) as u32,
        })
    }

    fn withdraw(&mut self, window: u32) {
        self.windows.try_remove(window as usize);
    }

    fn put(
        &mut self,
        peer: usize,
        data: RawSpan,
        window: Window,
        token: usize,
        _: Clock,
    ) -> Result<Bulk, Fault> {
        let Some(index) = self.outlets[peer].map(|index| index as usize) else {
            return Ok(Bulk::Unavailable);
        };
        if self.connections[index].is_clogged() {
            return Ok(Bulk::Full);
        }
        self.connections[index].lend(data, window, token);
        self.clogged.push(index);
        self.volume.bytes += data.len() as u64;
        self.flush().map(|()| Bulk::Started(data.len()))
    }
}
