//! A rank's requests to its server: an agent, a PMI server, or none.

use std::collections::VecDeque;
use std::io;

use mio::{Interest, Registry, Token, unix::SourceFd};

use crate::exchange::{Digest, Publication, RecordId};
use crate::framing::Connection;
use crate::message::{FromRank, ToRank};
use crate::pmi::Store;

pub enum Server {
    /// The program was started by itself, as a job of one rank.
    None,
    /// An agent, or a [`crate::supervisor::Supervisor`] in this process.
    Agent(Agent),
    Pmi(Box<dyn Store>),
}

pub struct Agent {
    pub connection: Connection,
    /// Messages that were read on the way to an answer.
    set_aside: VecDeque<ToRank>,
    /// Answers to look-ups that have been read.
    records: Vec<(RecordId, Vec<u8>)>,
    pub requests: usize,
}

impl Agent {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            set_aside: VecDeque::new(),
            records: Vec::new(),
            requests: 0,
        }
    }

    /// The next message, if it has come.
    pub fn receive(&mut self) -> io::Result<Option<ToRank>> {
        match self.set_aside.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.read(),
        }
    }

    /// The next message on the connection that is not an answer to a look-up.
    fn read(&mut self) -> io::Result<Option<ToRank>> {
        self.connection.flush();
        loop {
            match self.connection.receive()? {
                Some(ToRank::Records(records)) => self.records.extend(records),
                other => return Ok(other),
            }
        }
    }

    /// Keeps a message for [`Self::receive`]. An error means that the job is over.
    fn put_aside(&mut self, message: ToRank) -> io::Result<()> {
        let result = match &message {
            ToRank::Stop(reason) => Err(io::Error::other(reason.clone())),
            _ => Ok(()),
        };
        self.set_aside.push_back(message);
        result
    }

    /// Sends a message, and waits until it has left.
    pub fn tell(&mut self, message: &FromRank) -> io::Result<()> {
        self.connection.send(message);
        while self.connection.unsent_bytes() > 0 {
            self.connection.wait_for_room()?;
            self.connection.flush();
        }
        Ok(())
    }

    /// Sends a request, and waits for the answer. An error means that the job is over.
    pub fn ask(&mut self, request: &FromRank) -> io::Result<ToRank> {
        self.requests += 1;
        self.tell(request)?;
        loop {
            match self.read()? {
                None => self.connection.wait_for_input()?,
                Some(answer @ (ToRank::Welcome(_) | ToRank::Digest(_))) => return Ok(answer),
                Some(other) => self.put_aside(other)?,
            }
        }
    }
}

pub fn wrong_answer() -> io::Error {
    io::Error::other("the agent broke the protocol: each request has one answer, of its own kind")
}

impl Server {
    pub fn exchange(&mut self, number: u32, own: Publication, size: usize) -> io::Result<Digest> {
        match self {
            Self::None => Ok(Digest::of(&[own])),
            Self::Pmi(store) => store.exchange(number, own, size),
            Self::Agent(agent) => {
                let Publication { class, record, .. } = own;
                match agent.ask(&FromRank::Publish { class, record })? {
                    ToRank::Digest(digest) => Ok(digest),
                    _ => Err(wrong_answer()),
                }
            }
        }
    }

    /// Reports `token` whenever there may be news from the server, or room for a request that was held back.
    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Agent(agent) => agent.connection.register(registry, token),
            Self::Pmi(store) => {
                let interest = Interest::READABLE | Interest::WRITABLE;
                registry.register(&mut SourceFd(&store.descriptor()), token, interest)
            }
        }
    }

    /// Asks for address records, without waiting.
    pub fn start_look_up(&mut self, ids: Vec<RecordId>) -> io::Result<()> {
        match self {
            Self::None => Err(io::Error::other(
                "a job of one rank has no other to look up",
            )),
            Self::Pmi(store) => ids.into_iter().try_for_each(|id| store.start_look_up(id)),
            Self::Agent(agent) => {
                agent.requests += 1;
                agent.connection.send(&FromRank::LookUp(ids));
                Ok(())
            }
        }
    }

    /// Reads what has come, without waiting, and says whether that was anything but address records.
    pub fn read_ahead(&mut self) -> io::Result<bool> {
        match self {
            Self::None => Ok(false),
            Self::Pmi(store) => {
                let had_left = store.has_left_barrier();
                store.progress()?;
                Ok(store.has_left_barrier() != had_left)
            }
            Self::Agent(agent) => {
                let before = agent.set_aside.len();
                while let Some(message) = agent.read()? {
                    agent.put_aside(message)?;
                }
                Ok(agent.set_aside.len() > before)
            }
        }
    }

    /// The address records that have been read since the last call.
    pub fn take_records(&mut self) -> Vec<(RecordId, Vec<u8>)> {
        match self {
            Self::None => Vec::new(),
            Self::Pmi(store) => store.take_records(),
            Self::Agent(agent) => std::mem::take(&mut agent.records),
        }
    }

    /// Blocks until [`Self::read_ahead`] may get further with a look-up.
    pub fn wait(&mut self) -> io::Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Pmi(store) => store.wait(),
            Self::Agent(agent) if agent.connection.unsent_bytes() > 0 => {
                agent.connection.wait_for_room()
            }
            Self::Agent(agent) => agent.connection.wait_for_input(),
        }
    }
}
