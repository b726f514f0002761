//! The agents' TCP ring. Each calls the next and is called by the previous, so a node has two connections however
//! large the job. A ring of one node has none.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Registry, Token};
use rmpi_control::framing::Connection;
use rmpi_control::gate::{Gate, Secret};
use rmpi_control::message::{Failure, RankCard};
use rmpi_control::termination::Tally;
use serde::{Deserialize, Serialize};

use crate::protocol::{PREAMBLE, Patience, Setup, Start};

/// How long one of the next node's addresses is tried alone before another joins in.
const HEAD_START: Duration = Duration::from_millis(700);

#[derive(Serialize, Deserialize)]
pub enum RingMessage {
    /// The cards of one node's ranks, and that node's place.
    Cards(usize, Vec<RankCard>),
    /// A wave of the census, with its sums so far.
    Wave(Tally),
    /// Every rank on the nodes so far has entered the closing barrier.
    Closing,
    Release,
    Heartbeat,
}

pub struct Ring {
    token: Token,
    secret: Secret,
    patience: Patience,
    place: (usize, usize),
    names: [String; 2],
    gate: Option<Gate>,
    /// Addresses of the next node: not tried yet, being tried, and failed with their errors.
    untried: VecDeque<SocketAddr>,
    calls: Vec<(SocketAddr, Connection)>,
    refusals: Vec<String>,
    next_call: Instant,
    give_up_at: Instant,
    next: Option<Connection>,
    previous: Option<Connection>,
    /// The address at which the previous node has reached this one.
    pub address: Option<IpAddr>,
    pub last_heard: Instant,
    /// What a ring of one has sent to itself.
    echoes: VecDeque<RingMessage>,
}

impl Ring {
    pub fn new(
        listener: Option<TcpListener>,
        registry: &Registry,
        token: Token,
        setup: &Setup,
        start: &Start,
    ) -> io::Result<Self> {
        let guard = |listener| Gate::new(listener, registry, token, setup.secret, start.node.0, 1);
        let now = Instant::now();
        Ok(Self {
            token,
            secret: setup.secret,
            patience: setup.patience,
            place: start.node,
            names: [start.previous.clone(), start.next.0.clone()],
            gate: listener
                .filter(|_| start.node.1 > 1)
                .map(guard)
                .transpose()?,
            untried: start.next.1.iter().copied().collect(),
            calls: Vec::new(),
            refusals: Vec::new(),
            next_call: now,
            give_up_at: now + setup.patience.silence(),
            next: None,
            previous: None,
            address: None,
            last_heard: now,
            echoes: VecDeque::new(),
        })
    }

    fn is_alone(&self) -> bool {
        self.place.1 == 1
    }

    pub fn is_formed(&self) -> bool {
        self.is_alone() || self.next.is_some() && self.previous.is_some()
    }

    /// When [`Self::form`] has something to do even if nothing arrives.
    pub fn due(&self) -> Option<Instant> {
        (!self.is_alone() && self.next.is_none()).then_some(if self.untried.is_empty() {
            self.give_up_at
        } else {
            self.next_call
        })
    }

    /// Moves the making of the two connections along.
    pub fn form(&mut self, registry: &Registry) -> io::Result<()> {
        if let Some(gate) = &mut self.gate
            && let Some((_, stream)) = gate.admit(registry)?.pop()
        {
            self.address = Some(stream.local_addr()?.ip().to_canonical());
            self.previous = Some(self.adopt(stream, registry)?);
            self.previous.iter_mut().for_each(Connection::flush);
            // Nobody else has any business here.
            self.gate = None;
        }
        while !self.is_alone() && self.next.is_none() {
            for (address, mut call) in std::mem::take(&mut self.calls) {
                let answer = call.version();
                call.flush();
                match answer {
                    Ok(Some(_)) => self.next = Some(call),
                    Ok(None) => self.calls.push((address, call)),
                    Err(error) => self.refusals.push(format!("{address} ({error})")),
                }
            }
            let now = Instant::now();
            if self.next.is_some() {
                self.calls.clear();
            } else if now >= self.give_up_at || self.calls.is_empty() && self.untried.is_empty() {
                return Err(self.unreachable());
            } else if now < self.next_call && !self.calls.is_empty() || self.untried.is_empty() {
                break;
            } else if let Some(address) = self.untried.pop_front() {
                self.next_call = now + HEAD_START;
                match TcpStream::connect(address).and_then(|stream| self.adopt(stream, registry)) {
                    Ok(mut call) => {
                        call.hold_behind(
                            &self
                                .secret
                                .greeting(self.place.0, (self.place.0 + 1) % self.place.1),
                        );
                        self.calls.push((address, call));
                    }
                    Err(error) => self.refusals.push(format!("{address} ({error})")),
                }
            }
        }
        Ok(())
    }

    fn adopt(&self, stream: TcpStream, registry: &Registry) -> io::Result<Connection> {
        stream.set_nodelay(true)?;
        let connection = Connection::new(stream.into(), None, PREAMBLE)?;
        connection
            .register(registry, self.token)
            .map(|()| connection)
    }

    fn unreachable(&self) -> io::Error {
        let silent = self
            .calls
            .iter()
            .map(|(address, _)| format!("{address} (no answer)"));
        let tried: Vec<String> = silent.chain(self.refusals.iter().cloned()).collect();
        io::Error::other(format!(
            "cannot reach {} for the control ring at {}\n  If a firewall is in the way, open some ports between the \
             hosts and name them with --port-range; or choose a network with --control-net.",
            self.names[1],
            if tried.is_empty() {
                "any address: it has none of its own".into()
            } else {
                tried.join(", ")
            },
        ))
    }

    /// Queues a message for the next node, until [`Self::flush`].
    pub fn send(&mut self, message: RingMessage) {
        match &mut self.next {
            Some(next) => next.queue(&message),
            None if self.place.1 == 1 => self.echoes.push_back(message),
            None => {}
        }
    }

    pub fn flush(&mut self) {
        self.next.iter_mut().for_each(Connection::flush);
    }

    /// The next message from the previous node.
    pub fn receive(&mut self) -> Result<Option<RingMessage>, Failure> {
        let (Some(previous), Some(_)) = (&mut self.previous, &self.next) else {
            self.last_heard = Instant::now();
            return Ok(self.echoes.pop_front());
        };
        let trouble = match previous.receive() {
            Ok(Some(message)) => {
                self.last_heard = Instant::now();
                return Ok(Some(message));
            }
            // The launcher notices a frozen node first, and names it.
            Ok(None)
                if self.last_heard.elapsed()
                    < self.patience.silence() + self.patience.heartbeat() =>
            {
                return Ok(None);
            }
            Ok(None) => "it has fallen silent".into(),
            Err(error) => error.to_string(),
        };
        self.previous = None;
        Err(Failure {
            message: format!(
                "the control ring from {} is broken: {trouble}",
                self.names[0]
            ),
            is_echo: true,
        })
    }
}
