//! The other end of the bootstrap client, and the directory through which any thread looks address records up there.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::fence::{Digest, Publication};
use crate::framing::Connection;
use crate::message::{FromRank, ToRank};
use crate::pmi::Store;

pub enum Server {
    /// The program was started by itself, as a job of one rank. These are its own records, one for each fence.
    None(Vec<Vec<u8>>),
    /// An agent, or a [`crate::supervisor::Supervisor`] in this process.
    Agent(Agent),
    Pmi(Box<dyn Store>),
}

pub struct Agent {
    pub connection: Connection,
    /// Messages that came while an answer was awaited.
    set_aside: VecDeque<ToRank>,
    pub requests: usize,
}

impl Agent {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            set_aside: VecDeque::new(),
            requests: 0,
        }
    }

    /// The next message, if it has come.
    pub fn receive(&mut self) -> io::Result<Option<ToRank>> {
        match self.set_aside.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.connection.receive(),
        }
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
            match self.connection.receive()? {
                None => self.connection.wait_for_input()?,
                Some(ToRank::Stop(reason)) => {
                    self.set_aside.push_back(ToRank::Stop(reason.clone()));
                    return Err(io::Error::other(reason));
                }
                Some(answer @ (ToRank::Welcome(_) | ToRank::Digest(_) | ToRank::Records(_))) => {
                    return Ok(answer);
                }
                Some(other) => self.set_aside.push_back(other),
            }
        }
    }
}

pub fn wrong_answer() -> io::Error {
    io::Error::other("the agent broke the protocol: each request has one answer, of its own kind")
}

impl Server {
    pub fn fence(&mut self, number: u32, own: Publication, size: usize) -> io::Result<Digest> {
        match self {
            Self::None(records) => {
                records.push(own.record.clone());
                Ok(Digest::of(&[own]))
            }
            Self::Pmi(store) => store.fence(number, own, size),
            Self::Agent(agent) => {
                let Publication { class, record, .. } = own;
                match agent.ask(&FromRank::Publish { class, record })? {
                    ToRank::Digest(digest) => Ok(digest),
                    _ => Err(wrong_answer()),
                }
            }
        }
    }

    fn look_up(&mut self, fence: u32, ranks: &[usize]) -> io::Result<Vec<Vec<u8>>> {
        match self {
            Self::None(records) => Ok(vec![records[fence as usize].clone(); ranks.len()]),
            Self::Pmi(store) => ranks
                .iter()
                .map(|&rank| store.look_up(fence, rank))
                .collect(),
            Self::Agent(agent) => {
                let ranks = ranks.to_vec();
                let count = ranks.len();
                match agent.ask(&FromRank::LookUp { fence, ranks })? {
                    ToRank::Records(records) if records.len() == count => Ok(records),
                    _ => Err(wrong_answer()),
                }
            }
        }
    }
}

/// A server that the rank shares with its directories.
pub struct Shared {
    pub server: Server,
    /// A look-up may have read other messages along with its answer, and those would not end a sleep.
    pub may_have_unread: bool,
}

pub fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address records that the ranks have published in one fence.
#[derive(Clone)]
pub struct Directory {
    shared: Weak<Mutex<Shared>>,
    fence: u32,
}

impl Directory {
    pub(super) fn new(shared: &Arc<Mutex<Shared>>, fence: u32) -> Self {
        let shared = Arc::downgrade(shared);
        Self { shared, fence }
    }

    /// The records of `ranks`. It waits for an answer from this node's agent or PMI server.
    pub fn look_up(&self, ranks: &[usize]) -> io::Result<Vec<Vec<u8>>> {
        let shared = self.shared.upgrade();
        let shared = shared.ok_or_else(|| io::Error::other("this rank has left its job"))?;
        let mut shared = lock(&shared);
        shared.may_have_unread = true;
        shared.server.look_up(self.fence, ranks)
    }
}
