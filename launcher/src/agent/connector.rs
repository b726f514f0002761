//! Connects to a host at whichever of its addresses answers first. A firewall may drop packets to one silently, so the
//! attempts are staggered and overlap, as in Happy Eyeballs.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Registry, Token};
use rmpi_control::framing::Connection;

use crate::protocol::connection_over;

/// How long the attempts to connect so far get, before one to a further address is started beside them.
const ATTEMPT_DELAY: Duration = Duration::from_millis(700);

pub struct Connector {
    greeting: Vec<u8>,
    untried: VecDeque<SocketAddr>,
    attempts: Vec<(SocketAddr, Connection)>,
    /// Each address that has failed, with its error.
    failures: Vec<String>,
    next_attempt_at: Instant,
    give_up_at: Instant,
}

impl Connector {
    /// `addresses` come the likeliest first.
    pub fn new(addresses: VecDeque<SocketAddr>, greeting: Vec<u8>, patience: Duration) -> Self {
        let now = Instant::now();
        Self {
            greeting,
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

    /// The connection, once the host has admitted one. An error lists the addresses, each with what went wrong.
    pub fn progress(
        &mut self,
        registry: &Registry,
        token: Token,
    ) -> Result<Option<Connection>, String> {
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
            match TcpStream::connect(address)
                .and_then(|stream| connection_over(stream, registry, token))
            {
                Ok(mut connection) => {
                    connection.send_before_preamble(&self.greeting);
                    self.attempts.push((address, connection));
                }
                Err(error) => self.failures.push(format!("{address} ({error})")),
            }
        }
    }

    /// An attempt on which the host has sent its preamble.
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

    fn unreachable(&self) -> String {
        let silent = self
            .attempts
            .iter()
            .map(|(address, _)| format!("{address} (no answer)"));
        let tried: Vec<String> = silent.chain(self.failures.iter().cloned()).collect();
        if tried.is_empty() {
            "any address: it has none of its own".into()
        } else {
            tried.join(", ")
        }
    }
}
