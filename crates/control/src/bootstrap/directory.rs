//! Looks address records up at the rank's server, from any thread.
//!
//! The answers come on the connection behind [`super::Bootstrap::descriptor`], among other messages. So a thread may
//! read what another one sleeps for, and then wakes that one through an eventfd.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use mio::{Interest, Registry, unix::SourceFd};

use super::ANYTHING;
use super::client::Server;
use crate::exchange::RecordId;
use crate::pmi::Wakeup;

/// A server that the rank shares with its directories.
pub struct Shared {
    pub server: Server,
    /// How many the rank has begun.
    pub exchanges: u32,
    /// Each record that has been asked for, with its bytes once they have come.
    pub records: HashMap<RecordId, Option<Vec<u8>>>,
    /// Why no more answers will come.
    failure: Option<String>,
    wakeup: Wakeup,
}

pub fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    pub fn new(server: Server) -> io::Result<Self> {
        Ok(Self {
            server,
            exchanges: 0,
            records: HashMap::new(),
            failure: None,
            wakeup: Wakeup::new()?,
        })
    }

    /// Makes all news from the server an event of `registry`, whichever thread reads it.
    pub fn register(&self, registry: &Registry) -> io::Result<()> {
        self.server.register(registry, ANYTHING)?;
        let wakeup = &mut SourceFd(&self.wakeup.descriptor());
        registry.register(wakeup, ANYTHING, Interest::READABLE)
    }

    /// Keeps the records that the server has read.
    pub fn keep_records(&mut self) {
        for (id, record) in self.server.take_records() {
            self.records.insert(id, Some(record));
            self.wakeup.wake();
        }
    }

    /// Reads what has come from the server, without waiting.
    pub fn read_ahead(&mut self) -> io::Result<()> {
        if let Some(failure) = &self.failure {
            return Err(io::Error::other(failure.clone()));
        }
        let has_other_news = self.server.read_ahead();
        self.failure = has_other_news.as_ref().err().map(ToString::to_string);
        if !matches!(has_other_news, Ok(false)) {
            self.wakeup.wake();
        }
        self.keep_records();
        has_other_news.map(drop)
    }

    fn known(&self, ids: &[RecordId]) -> Option<Vec<Vec<u8>>> {
        ids.iter().map(|id| self.records.get(id)?.clone()).collect()
    }

    fn try_look_up(&mut self, ids: &[RecordId]) -> io::Result<Option<Vec<Vec<u8>>>> {
        if let Some(records) = self.known(ids) {
            return Ok(Some(records));
        }
        let mut new = ids.to_vec();
        new.retain(|id| !self.records.contains_key(id));
        if !new.is_empty() {
            self.server.start_look_up(new.clone())?;
            self.records.extend(new.into_iter().map(|id| (id, None)));
        }
        self.read_ahead()?;
        Ok(self.known(ids))
    }
}

/// The address records that the ranks have published in one exchange. Each is fetched once, and then kept.
#[derive(Clone)]
pub struct Directory {
    shared: Weak<Mutex<Shared>>,
    exchange: u32,
}

impl Directory {
    pub(super) fn new(shared: &Arc<Mutex<Shared>>, exchange: u32) -> Self {
        let shared = Arc::downgrade(shared);
        Self { shared, exchange }
    }

    /// The records of `ranks`. It waits for an answer from this node's agent or PMI server.
    pub fn look_up(&self, ranks: &[usize]) -> io::Result<Vec<Vec<u8>>> {
        let ids: Vec<RecordId> = ranks.iter().map(|&rank| self.id(rank)).collect();
        self.with_shared(|shared| {
            loop {
                match shared.try_look_up(&ids)? {
                    Some(records) => return Ok(records),
                    None => shared.server.wait()?,
                }
            }
        })
    }

    /// The record of `rank`, if it has come. The first call asks for it, and none waits.
    pub fn try_look_up(&self, rank: usize) -> io::Result<Option<Vec<u8>>> {
        let records = self.with_shared(|shared| shared.try_look_up(&[self.id(rank)]))?;
        Ok(records.and_then(|mut records| records.pop()))
    }

    fn id(&self, rank: usize) -> RecordId {
        let exchange = self.exchange;
        RecordId { exchange, rank }
    }

    fn with_shared<T>(&self, work: impl FnOnce(&mut Shared) -> io::Result<T>) -> io::Result<T> {
        let shared = self.shared.upgrade();
        let shared = shared.ok_or_else(|| io::Error::other("this rank has left its job"))?;
        work(&mut lock(&shared))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use mio::Poll;

    use super::*;
    use crate::bootstrap::Bootstrap;
    use crate::bootstrap_server::BootstrapServer;
    use crate::exchange::Publication;
    use crate::gate::Secret;
    use crate::message::Welcome;
    use crate::system;

    /// Rank 0 of 3 after an exchange, and its server. That answers only in `receive`.
    fn rank_and_server() -> (Bootstrap, Directory, BootstrapServer) {
        let mut server = BootstrapServer::default();
        let socket = server.add_client(Poll::new().unwrap().registry(), ANYTHING);
        let welcome = Welcome::here(0, 3, Secret::generate().unwrap());
        let mut rank = Bootstrap::for_thread(socket.unwrap(), welcome).unwrap();
        let publication = |rank| Publication {
            rank,
            node: 0,
            class: Vec::new(),
            record: vec![rank as u8],
        };
        server.publish((0..3).map(publication), 3);
        let (_, directory) = rank.exchange(Vec::new(), vec![0]).unwrap();
        server.receive(0).unwrap();
        (rank, directory, server)
    }

    #[test]
    fn a_look_up_does_not_wait_and_gets_its_answer_whoever_reads_it() {
        let (mut rank, directory, mut server) = rank_and_server();
        for peer in [1, 2] {
            assert_eq!(directory.try_look_up(peer).unwrap(), None);
            assert!(server.receive(0).is_none());
            if peer == 2 {
                rank.check().unwrap();
            }
            assert_eq!(directory.try_look_up(peer).unwrap(), Some(vec![peer as u8]));
        }
    }

    #[test]
    fn a_sleeper_gets_the_message_that_a_look_up_has_read() {
        let (mut rank, directory, mut server) = rank_and_server();
        let sleeper = thread::spawn(move || {
            while rank.take_query().is_none() {
                system::wait(&mut rank.poll, &mut rank.events, None).unwrap();
                rank.check().unwrap();
            }
            rank
        });
        server.query();
        assert_eq!(directory.try_look_up(1).unwrap(), None);
        sleeper.join().unwrap();
    }
}
