//! The other end of the bootstrap clients of one node's ranks. An agent has one, and so has `rmpi::local`.

use std::io;
use std::os::unix::net::UnixStream;

use mio::{Registry, Token};

use crate::exchange::{Digest, Publication, RecordId};
use crate::framing::Connection;
use crate::message::{Failure, FromRank, PREAMBLE, Query, ToRank, Waiting, Welcome};
use crate::termination::Tally;

/// How every request of PMI begins.
const PMI_REQUEST: &[u8] = b"cmd=";

/// The [`Failure::message`] of a rank whose program was built with another MPI, whose `library` may be known.
pub fn other_mpi(library: Option<&str>) -> String {
    let library = library.map_or(String::new(), |name| format!(", {name},"));
    format!(
        " uses another MPI's library{library} and so cannot join the job\n  \
         Build the program with rmpicc, or start it with that MPI's mpiexec."
    )
}

/// The connections to the ranks of one node, by their local rank.
#[derive(Default)]
pub struct BootstrapServer {
    clients: Vec<Client>,
    last_query: u64,
    /// Whether queries ask for [`Waiting::traffic`], which grows with the number of nodes. It holds for all queries while
    /// it is set, since an answer to a later one replaces the one before.
    pub wants_traffic: bool,
    /// What has come so far of the current exchange.
    publications: Vec<Publication>,
    /// The address records of each exchange that has ended, by rank.
    tables: Vec<Vec<Vec<u8>>>,
}

#[derive(Default)]
struct Client {
    /// Absent once the rank has closed its end.
    connection: Option<Connection>,
    has_joined: bool,
    is_finalizing: bool,
    /// The number of the last query that it was sent.
    asked: u64,
    last_answer: Option<Answer>,
}

struct Answer {
    query: u64,
    waiting: Waiting,
}

impl BootstrapServer {
    /// Adds the next local rank, and returns its end of the connection. An event for `token` means that
    /// [`Self::receive`] may have a message from it.
    pub fn add_client(&mut self, registry: &Registry, token: Token) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.clients.push(Client::default());
        self.reconnect(self.clients.len() - 1, ours, registry, token)?;
        Ok(theirs)
    }

    /// Makes `socket` the connection to a rank that has not joined.
    pub fn reconnect(
        &mut self,
        local_rank: usize,
        socket: UnixStream,
        registry: &Registry,
        token: Token,
    ) -> io::Result<()> {
        let connection = Connection::new(socket.into(), None, PREAMBLE)?;
        connection.register(registry, token)?;
        self.clients[local_rank] = Client {
            connection: Some(connection),
            ..Client::default()
        };
        Ok(())
    }

    /// The next message from a rank, except those that are only recorded or answered here. A rank that breaks the
    /// protocol appears to have sent `Failed`.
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
            let received = connection.receive();
            if let Some(theirs) = connection.other_version() {
                client.connection = None;
                return failed(&format!(
                    " was built with another rmpi than this rmpirun: its protocol is {theirs:08x}, not {:08x}\n  \
                     Rebuild the program with this rmpirun's rmpi, or install the rmpirun of the program's. \
                     A C or Python program needs only this rmpirun's libmpi_abi.so.",
                    PREAMBLE.version
                ));
            }
            if connection.banner().starts_with(PMI_REQUEST) {
                client.connection = None;
                return failed(&other_mpi(None));
            }
            match received {
                Ok(Some(FromRank::Join)) => {
                    client.has_joined = true;
                    return Some(FromRank::Join);
                }
                Ok(Some(FromRank::Waiting(query, waiting))) => {
                    client.last_answer = Some(Answer {
                        query,
                        waiting: *waiting,
                    });
                }
                Ok(Some(FromRank::Finalizing)) => client.is_finalizing = true,
                Ok(Some(FromRank::LookUp(ids))) => {
                    let record = |id: RecordId| {
                        let record = self.tables.get(id.exchange as usize)?.get(id.rank)?;
                        Some((id, record.clone()))
                    };
                    let Some(records) = ids.into_iter().map(record).collect() else {
                        return failed(
                            " asked its agent for an address that no rank has published",
                        );
                    };
                    connection.queue(&ToRank::Records(records));
                }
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

    /// Answers a rank's `Join`.
    pub fn welcome(&mut self, local_rank: usize, welcome: Welcome) {
        self.send(local_rank, &ToRank::Welcome(welcome));
    }

    /// Takes publications for the current exchange, and ends that once it has those of all `size` ranks.
    pub fn publish(&mut self, publications: impl IntoIterator<Item = Publication>, size: usize) {
        self.publications.extend(publications);
        if self.publications.len() < size {
            return;
        }
        let mut publications = std::mem::take(&mut self.publications);
        publications.sort_unstable_by_key(|it| it.rank);
        self.broadcast(&ToRank::Digest(Digest::of(&publications)));
        let table = publications.into_iter().map(|it| it.record);
        self.tables.push(table.collect());
    }

    /// Whether an exchange has ended. By then every rank of the job has joined.
    pub fn has_ended_an_exchange(&self) -> bool {
        !self.tables.is_empty()
    }

    /// Sends to one rank.
    fn send(&mut self, local_rank: usize, message: &ToRank) {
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
    pub fn query(&mut self) -> u64 {
        self.query_those(|_| true)
    }

    /// The same for the ranks that have answered their last query. So queries do not pile up for one that computes.
    pub fn query_responsive(&mut self) -> u64 {
        self.query_those(|client| {
            client.has_joined
                && client.last_answer.as_ref().map_or(0, |answer| answer.query) == client.asked
        })
    }

    fn query_those(&mut self, is_asked: fn(&Client) -> bool) -> u64 {
        self.last_query += 1;
        let query = ToRank::Query(Query {
            number: self.last_query,
            traffic: self.wants_traffic,
        });
        for client in self.clients.iter_mut().filter(|client| is_asked(client)) {
            client.asked = self.last_query;
            if let Some(connection) = &mut client.connection {
                connection.send(&query);
            }
        }
        self.last_query
    }

    /// A rank's answer to `query` or to a later one, if it has given one and does nothing but wait or poll.
    pub fn idle_answer(&self, local_rank: usize, query: u64) -> Option<&Waiting> {
        let answer = self.clients[local_rank].last_answer.as_ref()?;
        (answer.query >= query && !answer.waiting.is_computing).then_some(&answer.waiting)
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
