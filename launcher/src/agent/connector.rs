//! Connects to a host at whichever of its addresses answers first. A firewall may drop packets to one silently, so the
//! attempts are staggered and overlap, as in Happy Eyeballs.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rmpi_control::framing::Connection;
use rmpi_control::gate::{Call, Secret};

use crate::protocol::connection_over;

/// How long the attempts to connect so far get, before one to a further address is started beside them.
const ATTEMPT_DELAY: Duration = Duration::from_millis(700);

pub struct Connector {
    secret: Secret,
    /// The numbers of this member of the job, and of the one that it calls.
    from: usize,
    to: usize,
    untried: VecDeque<SocketAddr>,
    attempts: Vec<(SocketAddr, TcpStream, Call)>,
    /// Each address that has failed, with its error.
    failures: Vec<String>,
    next_attempt_at: Instant,
    give_up_at: Instant,
}

impl Connector {
    /// `addresses` come the likeliest first.
    pub fn new(
        addresses: VecDeque<SocketAddr>,
        secret: Secret,
        from: usize,
        to: usize,
        patience: Duration,
    ) -> Self {
        let now = Instant::now();
        Self {
            secret,
            from,
            to,
            untried: addresses,
            attempts: Vec::new(),
            failures: Vec::new(),
            next_attempt_at: now,
            give_up_at: now + patience,
        }
    }

    /// When [`Self::progress`] has something to do even if nothing arrives.
    pub fn due(&self) -> Instant {
        if self.untried.is_empty() {
            self.give_up_at
        } else {
            self.next_attempt_at
        }
    }

    /// The connection, once the host has proved that it has the secret. An error lists the addresses, each with what went wrong.
    pub fn progress(
        &mut self,
        registry: &Registry,
        token: Token,
    ) -> Result<Option<Connection>, String> {
        loop {
            if let Some(connection) = self.take_answered(registry, token) {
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
            if let Err(error) = self.call(address, registry, token) {
                self.failures.push(format!("{address} ({error})"));
            }
        }
    }

    fn call(&mut self, address: SocketAddr, registry: &Registry, token: Token) -> io::Result<()> {
        let (mut stream, call) = Call::start(address, &self.secret, self.from, self.to)?;
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        self.attempts.push((address, stream, call));
        Ok(())
    }

    /// The first attempt whose handshake ends. The others go no further, so the host admits only that one.
    fn take_answered(&mut self, registry: &Registry, token: Token) -> Option<Connection> {
        for (address, mut stream, mut call) in std::mem::take(&mut self.attempts) {
            let connection = match call.advance(&stream) {
                Ok(false) => {
                    self.attempts.push((address, stream, call));
                    continue;
                }
                Ok(true) => registry
                    .deregister(&mut stream)
                    .and_then(|()| connection_over(stream, registry, token)),
                Err(error) => Err(error),
            };
            match connection {
                Ok(connection) => return Some(connection),
                Err(error) => self.failures.push(format!("{address} ({error})")),
            }
        }
        None
    }

    fn unreachable(&self) -> String {
        let silent = self
            .attempts
            .iter()
            .map(|(address, ..)| format!("{address} (no answer)"));
        let tried: Vec<String> = silent.chain(self.failures.iter().cloned()).collect();
        if tried.is_empty() {
            "any address: it has none of its own".into()
        } else {
            tried.join(", ")
        }
    }
}
