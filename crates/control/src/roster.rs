//! The supervising end of the connections to one node's ranks, for an agent and for `rmpi::local` alike.

use std::io;
use std::os::unix::net::UnixStream;

use mio::{Registry, Token};

use crate::framing::Connection;
use crate::message::{Failure, FromRank, PREAMBLE, Query, ToRank, Waiting};
use crate::termination::Tally;

/// The ranks of one node, by their index on it.
#[derive(Default)]
pub struct Roster {
    members: Vec<Member>,
    last_query: u64,
}

struct Member {
    /// Absent once the rank has closed its end.
    connection: Option<Connection>,
    has_joined: bool,
    is_finalizing: bool,
    /// The latest answer, and the number of its query.
    answer: Option<(u64, Waiting)>,
}

impl Roster {
    /// Adds a rank, and returns its end of the connection. `token` asks for [`Self::receive`].
    pub fn enrol(&mut self, registry: &Registry, token: Token) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let connection = Connection::new(ours.into(), None, PREAMBLE)?;
        connection.register(registry, token)?;
        self.members.push(Member {
            connection: Some(connection),
            has_joined: false,
            is_finalizing: false,
            answer: None,
        });
        Ok(theirs)
    }

    /// The next message from a rank that the roster does not deal with itself.
    pub fn receive(&mut self, index: usize) -> Option<FromRank> {
        let failed = |words: &str| {
            Some(FromRank::Failed(Failure {
                message: words.into(),
                is_echo: false,
            }))
        };
        let member = &mut self.members[index];
        loop {
            let connection = member.connection.as_mut()?;
            connection.flush();
            if matches!(connection.version(), Ok(Some(version)) if version > PREAMBLE.version) {
                member.connection = None;
                return failed(
                    " was built with a newer rmpi than this rmpirun\n  Install the newer rmpirun.",
                );
            }
            match connection.receive() {
                Ok(Some(FromRank::Join)) => {
                    member.has_joined = true;
                    return Some(FromRank::Join);
                }
                Ok(Some(FromRank::Waiting(number, waiting))) => {
                    member.answer = Some((number, *waiting))
                }
                Ok(Some(FromRank::Finalizing)) => member.is_finalizing = true,
                Ok(message) => return message,
                Err(error) => {
                    member.connection = None;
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
    pub fn send(&mut self, index: usize, message: &ToRank) {
        if let Some(connection) = &mut self.members[index].connection {
            connection.send(message);
        }
    }

    /// Sends to every rank.
    pub fn broadcast(&mut self, message: &ToRank) {
        (0..self.members.len()).for_each(|index| self.send(index, message));
    }

    /// Asks every rank what it waits for, and returns the number of the query.
    pub fn ask(&mut self, traffic: bool) -> u64 {
        self.last_query += 1;
        self.broadcast(&ToRank::Query(Query {
            number: self.last_query,
            traffic,
        }));
        self.last_query
    }

    /// Each rank's answer, if it has given one since query `number`.
    pub fn answers(&self, number: u64) -> impl Iterator<Item = Option<&Waiting>> {
        let answers = self.members.iter().map(|member| member.answer.as_ref());
        answers.map(move |answer| {
            answer
                .filter(|(answered, _)| *answered >= number)
                .map(|(_, waiting)| waiting)
        })
    }

    /// The sums of those answers, once all are in.
    pub fn tally(&self, number: u64) -> Option<Tally> {
        self.answers(number)
            .try_fold(Tally::default(), |sum, waiting| Some(sum + waiting?.tally))
    }

    /// Whether a rank has called `run` or `MPI_Init`.
    pub fn has_joined(&self, index: usize) -> bool {
        self.members[index].has_joined
    }

    /// Whether every rank has entered the closing barrier.
    pub fn all_finalizing(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|member| member.is_finalizing)
    }
}
