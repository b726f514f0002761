//! The agents' TCP ring. Each connects to the next and accepts the previous, so a node has two connections however
//! large the job. A ring of one node has none.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::Instant;

use mio::net::TcpListener;
use mio::{Registry, Token};
use rmpi_control::framing::Connection;
use rmpi_control::gate::Gate;
use rmpi_control::message::Failure;

use super::connector::Connector;
use crate::protocol::{PeerTimeout, RingMessage, RingPosition, Setup, Start, connection_over};

pub struct Ring {
    token: Token,
    peer_timeout: PeerTimeout,
    position: RingPosition,
    previous_host: String,
    next_host: String,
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
            next_host: start.next_host.clone(),
            gate,
            connector: has_peers.then(|| {
                Connector::new(
                    start.next_addresses.clone().into(),
                    setup.secret,
                    position.node,
                    position.next(),
                    setup.peer_timeout.silence(),
                )
            }),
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
            self.previous = Some(connection_over(stream, registry, self.token)?);
            // Only the previous node ever connects, so stop listening.
            self.gate = None;
        }
        let unreachable = |tried| {
            io::Error::other(format!(
                "cannot reach {} for the control ring at {tried}\n  If a firewall is in the way, open some ports between \
                 the hosts and name them with --port-range; or choose a network with --control-net.",
                self.next_host,
            ))
        };
        if let Some(connector) = &mut self.connector
            && let Some(next) = connector
                .progress(registry, self.token)
                .map_err(unreachable)?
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
