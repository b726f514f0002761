//! The other end of the bootstrap clients of one node's ranks. An agent has one, and so has `rmpi::local`.

use std::io;
use std::os::unix::net::UnixStream;

use mio::{Registry, Token};

use crate::framing::Connection;
use crate::message::{Failure, FromRank, PREAMBLE, Query, ToRank, Waiting};
use crate::termination::Tally;

/// The connections to the ranks of one node, by their local rank.
#[derive(Default)]
pub struct BootstrapServer {
    clients: Vec<Client>,
    last_query: u64,
}

struct Client {
    /// Absent once the rank has closed its end.
    connection: Option<Connection>,
    has_joined: bool,
    is_finalizing: bool,
    last_answer: Option<Answer>,
}

struct Answer {
    query: u64,
    waiting: Waiting,
}

/// How much of [`Waiting`] a query asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// All but [`Waiting::traffic`].
    Brief,
    /// That too, which grows with the number of nodes.
    WithTraffic,
}

impl BootstrapServer {
    /// Adds the next local rank, and returns its end of the connection. An event for `token` means that
    /// [`Self::receive`] may have a message from it.
    pub fn add_client(&mut self, registry: &Registry, token: Token) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let connection = Connection::new(ours.into(), None, PREAMBLE)?;
        connection.register(registry, token)?;
        self.clients.push(Client {
            connection: Some(connection),
            has_joined: false,
            is_finalizing: false,
            last_answer: None,
        });
        Ok(theirs)
    }

    /// The next message from a rank, except `Waiting` and `Finalizing`, which are only recorded. A rank that breaks
    /// the protocol is disconnected, and appears to have sent `Failed`.
    pub fn receive(&mut self, local_rank: usize) -> Option<FromRank> {
        let failed = |message: &str| {
            Some(FromRank::Failed(Failure {
                message: message.into(),
                is_echo: false,
            }))
        };
        let client = &mut self.clients[local_rank];
        loop {
            let connection = client.connection.as_mut()?;
            connection.flush();
            if matches!(connection.version(), Ok(Some(version)) if version > PREAMBLE.version) {
                client.connection = None;
                return failed(
                    " was built with a newer rmpi than this rmpirun\n  Install the newer rmpirun.",
                );
            }
            match connection.receive() {
                Ok(Some(FromRank::Join)) => {
                    client.has_joined = true;
                    return Some(FromRank::Join);
                }
                Ok(Some(FromRank::Waiting(query, waiting))) => {
                    let waiting = *waiting;
                    client.last_answer = Some(Answer { query, waiting });
                }
                Ok(Some(FromRank::Finalizing)) => client.is_finalizing = true,
                Ok(message) => return message,
                Err(error) => {
                    client.connection = None;
                    if error.kind() == io::ErrorKind::InvalidData {
                        return failed(
                            " sent its agent something unreadable\n  A rank may start only one rmpi program, once.",
                        );
                    }
                }
            }
        }
    }

    /// Sends to one rank.
    pub fn send(&mut self, local_rank: usize, message: &ToRank) {
        if let Some(connection) = &mut self.clients[local_rank].connection {
            connection.send(message);
        }
    }

    /// Sends to every rank.
    pub fn broadcast(&mut self, message: &ToRank) {
        for local_rank in 0..self.clients.len() {
            self.send(local_rank, message);
        }
    }

    /// Asks every rank what it waits for, and returns the number of the query.
    pub fn query(&mut self, detail: Detail) -> u64 {
        self.last_query += 1;
        self.broadcast(&ToRank::Query(Query {
            number: self.last_query,
            traffic: detail == Detail::WithTraffic,
        }));
        self.last_query
    }

    /// Each rank's answer to `query` or to a later one, if it has given one.
    pub fn answers(&self, query: u64) -> impl Iterator<Item = Option<&Waiting>> {
        self.clients.iter().map(move |client| {
            let answer = client.last_answer.as_ref()?;
            (answer.query >= query).then_some(&answer.waiting)
        })
    }

    /// The sum of the ranks' frame counts, once every rank has answered `query`.
    pub fn tally(&self, query: u64) -> Option<Tally> {
        self.answers(query)
            .try_fold(Tally::default(), |sum, waiting| Some(sum + waiting?.tally))
    }

    /// Whether a rank has called `run` or `MPI_Init`.
    pub fn has_joined(&self, local_rank: usize) -> bool {
        self.clients[local_rank].has_joined
    }

    /// Whether every rank has entered the closing barrier.
    pub fn all_finalizing(&self) -> bool {
        !self.clients.is_empty() && self.clients.iter().all(|client| client.is_finalizing)
    }
}
