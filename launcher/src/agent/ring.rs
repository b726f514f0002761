//! The agents' TCP ring. Each connects to the next and accepts the previous, so a node has two connections however
//! large the job. A ring of one node has none.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Registry, Token};
use rmpi_control::framing::Connection;
use rmpi_control::gate::Gate;
use rmpi_control::message::Failure;

use crate::protocol::{PREAMBLE, PeerTimeout, RingMessage, RingPosition, Setup, Start};

/// How long the attempts to connect so far get, before one to a further address is started beside them.
const ATTEMPT_DELAY: Duration = Duration::from_millis(700);

pub struct Ring {
    token: Token,
    peer_timeout: PeerTimeout,
    position: RingPosition,
    previous_host: String,
    /// Until the previous node has connected.
    gate: Option<Gate>,
    /// Until the next node has answered.
    connector: Option<Connector>,
    next: Option<Connection>,
    previous: Option<Connection>,
    /// The address at which the previous node has reached this one.
    pub address: Option<IpAddr>,
    /// When the previous node was last heard from.
    pub last_heard: Instant,
    /// What a ring of one has sent to itself.
    loopback: VecDeque<RingMessage>,
}

impl Ring {
    /// An event for `token` means that [`Self::form`], [`Self::receive`] or [`Self::flush`] may get further.
    pub fn new(
        listener: Option<TcpListener>,
        registry: &Registry,
        token: Token,
        setup: &Setup,
        start: &Start,
    ) -> io::Result<Self> {
        let position = start.position;
        let has_peers = position.nodes > 1;
        let gate = listener
            .filter(|_| has_peers)
            .map(|listener| Gate::new(listener, registry, token, setup.secret, position.node, 1))
            .transpose()?;
        Ok(Self {
            token,
            peer_timeout: setup.peer_timeout,
            position,
            previous_host: start.previous_host.clone(),
            gate,
            connector: has_peers.then(|| Connector::new(setup, start)),
            next: None,
            previous: None,
            address: None,
            last_heard: Instant::now(),
            loopback: VecDeque::new(),
        })
    }

    fn is_alone(&self) -> bool {
        self.position.nodes == 1
    }

    pub fn is_formed(&self) -> bool {
        self.is_alone() || (self.next.is_some() && self.previous.is_some())
    }

    /// When [`Self::form`] has something to do even if nothing arrives.
    pub fn due(&self) -> Option<Instant> {
        self.connector.as_ref().map(Connector::due)
    }

    /// Makes progress with accepting the previous node and connecting to the next.
    pub fn form(&mut self, registry: &Registry) -> io::Result<()> {
        if let Some(gate) = &mut self.gate
            && let Some((_, stream)) = gate.admit(registry)?.pop()
        {
            self.address = Some(stream.local_addr()?.ip().to_canonical());
            let mut previous = open(stream, registry, self.token)?;
            // This sends the preamble, which tells the previous node that it has been admitted.
            previous.flush();
            self.previous = Some(previous);
            // Only the previous node ever connects, so stop listening.
            self.gate = None;
        }
        if let Some(connector) = &mut self.connector
            && let Some(next) = connector.progress(registry, self.token)?
        {
            self.next = Some(next);
            self.connector = None;
        }
        Ok(())
    }

    /// Queues a message for the next node, until [`Self::flush`].
    pub fn send(&mut self, message: RingMessage) {
        if self.is_alone() {
            self.loopback.push_back(message);
        } else if let Some(next) = &mut self.next {
            next.queue(&message);
        }
    }

    pub fn flush(&mut self) {
        if let Some(next) = &mut self.next {
            next.flush();
        }
    }

    /// The next message from the previous node. A broken ring gives its error once.
    pub fn receive(&mut self) -> Result<Option<RingMessage>, Failure> {
        // Nothing is read until it can also be forwarded.
        let (Some(previous), Some(_)) = (&mut self.previous, &self.next) else {
            self.last_heard = Instant::now();
            return Ok(self.loopback.pop_front());
        };
        // One heartbeat longer than the launcher waits, so that the launcher is the first to name a frozen node.
        let max_silence = self.peer_timeout.silence() + self.peer_timeout.heartbeat();
        let reason = match previous.receive() {
            Ok(Some(message)) => {
                self.last_heard = Instant::now();
                return Ok(Some(message));
            }
            Ok(None) if self.last_heard.elapsed() < max_silence => return Ok(None),
            Ok(None) => "it has fallen silent".into(),
            Err(error) => error.to_string(),
        };
        self.previous = None;
        Err(Failure {
            message: format!(
                "the control ring from {} is broken: {reason}",
                self.previous_host
            ),
            is_echo: true,
        })
    }
}

fn open(stream: TcpStream, registry: &Registry, token: Token) -> io::Result<Connection> {
    stream.set_nodelay(true)?;
    let connection = Connection::new(stream.into(), None, PREAMBLE)?;
    connection.register(registry, token)?;
    Ok(connection)
}

/// Connects to the next node at whichever of its addresses answers first. A firewall may drop packets to one
/// silently, so the attempts are staggered and overlap, as in Happy Eyeballs.
struct Connector {
    host: String,
    greeting: Vec<u8>,
    untried: VecDeque<SocketAddr>,
    attempts: Vec<(SocketAddr, Connection)>,
    /// Each address that has failed, with its error.
    failures: Vec<String>,
    next_attempt_at: Instant,
    give_up_at: Instant,
}

impl Connector {
    fn new(setup: &Setup, start: &Start) -> Self {
        let now = Instant::now();
        Self {
            host: start.next_host.clone(),
            greeting: setup
                .secret
                .greeting(start.position.node, start.position.next()),
            untried: start.next_addresses.iter().copied().collect(),
            attempts: Vec::new(),
            failures: Vec::new(),
            next_attempt_at: now,
            give_up_at: now + setup.peer_timeout.silence(),
        }
    }

    fn due(&self) -> Instant {
        if self.untried.is_empty() {
            self.give_up_at
        } else {
            self.next_attempt_at
        }
    }

    /// The connection, once the next node has admitted one.
    fn progress(&mut self, registry: &Registry, token: Token) -> io::Result<Option<Connection>> {
        loop {
            if let Some(connection) = self.take_admitted() {
                return Ok(Some(connection));
            }
            let now = Instant::now();
            let have_all_failed = self.attempts.is_empty() && self.untried.is_empty();
            if have_all_failed || now >= self.give_up_at {
                return Err(self.unreachable());
            }
            if now < self.next_attempt_at && !self.attempts.is_empty() {
                return Ok(None);
            }
            let Some(address) = self.untried.pop_front() else {
                return Ok(None);
            };
            self.next_attempt_at = now + ATTEMPT_DELAY;
            match TcpStream::connect(address).and_then(|stream| open(stream, registry, token)) {
                Ok(mut connection) => {
                    connection.send_before_preamble(&self.greeting);
                    self.attempts.push((address, connection));
                }
                Err(error) => self.failures.push(format!("{address} ({error})")),
            }
        }
    }

    /// An attempt on which the next node has sent its preamble.
    fn take_admitted(&mut self) -> Option<Connection> {
        for (address, mut connection) in std::mem::take(&mut self.attempts) {
            // Read before flushing, which would consume the error of a refused connection.
            let version = connection.version();
            connection.flush();
            match version {
                Ok(Some(_)) => return Some(connection),
                Ok(None) => self.attempts.push((address, connection)),
                Err(error) => self.failures.push(format!("{address} ({error})")),
            }
        }
        None
    }

    fn unreachable(&self) -> io::Error {
        let silent = self
            .attempts
            .iter()
            .map(|(address, _)| format!("{address} (no answer)"));
        let tried: Vec<String> = silent.chain(self.failures.iter().cloned()).collect();
        let tried = if tried.is_empty() {
            "any address: it has none of its own".into()
        } else {
            tried.join(", ")
        };
        io::Error::other(format!(
            "cannot reach {} for the control ring at {tried}\n  If a firewall is in the way, open some ports between the \
             hosts and name them with --port-range; or choose a network with --control-net.",
            self.host,
        ))
    }
}
