//! The bootstrap client: how a rank joins its job and exchanges address records, through an agent, a PMI server or
//! nothing at all.

mod client;
mod directory;
mod lineage;
mod starter;
mod variables;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mio::{Events, Poll, Token};

use self::client::{Agent, Server, wrong_answer};
pub use self::directory::Directory;
use self::directory::{Shared, lock};
pub use self::lineage::Role;
use self::starter::Starter;
use crate::call_slot::CallSlot;
use crate::exchange::{Digest, Publication, RecordId};
use crate::exit::exit_at_once;
use crate::framing::{Connection, identifier};
use crate::gate::Secret;
use crate::message::{Failure, FromRank, PREAMBLE, Query, Summary, ToRank, Welcome};
use crate::pmi::{Pmi1, Pmix, Store};
use crate::settings::{self, variable};
use crate::{diagnosis, system};

/// The token of every descriptor, since [`Bootstrap::check`] looks at all.
const ANYTHING: Token = Token(0);

/// A rank's connection to whatever started it.
pub struct Bootstrap {
    poll: Poll,
    events: Events,
    shared: Arc<Mutex<Shared>>,
    welcome: Welcome,
    call_slot: CallSlot,
    identifier: u32,
    query: Option<Query>,
    is_alone: bool,
    is_thread: bool,
    /// See [`Self::for_trial`].
    is_trial: bool,
    is_released: bool,
}

impl Bootstrap {
    /// Joins the job that this process was started in. It works once.
    pub fn join() -> io::Result<Self> {
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        // Relaxed: it pairs with nothing, as only the flag itself is shared.
        if HAS_JOINED.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other(
                "this process has already joined its job, and can do so only once",
            ));
        }
        claim_process()?;
        let singleton = Welcome::here(0, 1, Secret::generate()?);
        let client = match Starter::find()? {
            Starter::Nobody => Self::new(Server::None, singleton),
            Starter::Agent(socket) => Self::join_agent(socket, singleton),
            Starter::Pmi1 { socket, rank, size } => {
                let store = Box::new(Pmi1::connect(socket, rank)?);
                Self::join_pmi(
                    store,
                    Welcome {
                        rank,
                        size,
                        ..singleton
                    },
                )
            }
            Starter::Pmix => {
                let store = Box::new(Pmix::connect()?);
                let (rank, size) = (store.rank(), store.size()?);
                starter::check_place(rank, size)?;
                Self::join_pmi(
                    store,
                    Welcome {
                        rank,
                        size,
                        ..singleton
                    },
                )
            }
        }?;
        system::start_logging().map_err(io::Error::other)?;
        Ok(client)
    }

    /// `placeholder` stands in until the agent's welcome has arrived.
    fn join_agent(socket: OwnedFd, placeholder: Welcome) -> io::Result<Self> {
        let mut agent = Agent::new(Connection::new(socket, None, PREAMBLE)?);
        let answer = agent.ask(&FromRank::Join);
        let mut client = Self::new(Server::Agent(agent), placeholder)?;
        // This exits if the job is over.
        client.check()?;
        let ToRank::Welcome(mut welcome) = answer? else {
            return Err(wrong_answer());
        };
        if starter::lacks_agents_variables() {
            settings::supply(std::mem::take(&mut welcome.variables));
        }
        if let Some(address) = &welcome.call_slot {
            client.call_slot = CallSlot::open(address);
        }
        client.welcome = welcome;
        if system::may_use_gpu() {
            client.tell(&FromRank::MayUseGpu)?;
        }
        Ok(client)
    }

    /// PMI has no welcome, so each rank completes its own, and all take rank 0's secret.
    fn join_pmi(mut store: Box<dyn Store>, mut welcome: Welcome) -> io::Result<Self> {
        if welcome.rank == 0 {
            store.put_value("rmpi-secret", &welcome.secret)?;
        }
        store.barrier()?;
        welcome.secret = store.get_value(0, "rmpi-secret")?;
        let mut hasher = DefaultHasher::new();
        system::node_identity().hash(&mut hasher);
        welcome.node = hasher.finish();
        settings::supply(vec![(
            "RMPI_APPNUM".into(),
            store.application()?.to_string(),
        )]);
        Self::new(Server::Pmi(store), welcome)
    }

    pub(crate) fn for_thread(socket: UnixStream, welcome: Welcome) -> io::Result<Self> {
        let agent = Agent::new(Connection::new(socket.into(), None, PREAMBLE)?);
        Ok(Self {
            is_thread: true,
            ..Self::new(Server::Agent(agent), welcome)?
        })
    }

    /// A second client of the same server, for a *trial*: a job within the job, whose failure ends only itself. It passes
    /// exchanges and looks records up, and tells the server nothing else.
    pub fn for_trial(&self) -> io::Result<Self> {
        let welcome = Welcome {
            traced: false,
            ..self.welcome.clone()
        };
        Ok(Self {
            is_thread: self.is_thread,
            is_trial: true,
            ..Self::sharing(self.shared.clone(), welcome)?
        })
    }

    fn new(server: Server, welcome: Welcome) -> io::Result<Self> {
        Self::sharing(Arc::new(Mutex::new(Shared::new(server)?)), welcome)
    }

    fn sharing(shared: Arc<Mutex<Shared>>, welcome: Welcome) -> io::Result<Self> {
        let poll = Poll::new()?;
        lock(&shared).register(poll.registry())?;
        let is_alone = matches!(lock(&shared).server, Server::None);
        Ok(Self {
            poll,
            events: Events::with_capacity(8),
            is_alone,
            shared,
            call_slot: CallSlot::unread(welcome.rank),
            welcome,
            identifier: PREAMBLE.version,
            query: None,
            is_thread: false,
            is_trial: false,
            is_released: false,
        })
    }

    /// A function that any thread can call before it exits with a status, so that the other ranks end too. An agent sees
    /// to that by itself.
    pub fn aborter(&self) -> Box<dyn Fn(i32) + Send + Sync> {
        let shared = self.shared.clone();
        if !self.is_under_pmi() {
            return Box::new(|_| ());
        }
        Box::new(move |status| {
            // A signal handler may have interrupted the holder of the lock, so the wait for it is bounded.
            let try_lock = |_| {
                shared
                    .try_lock()
                    .inspect_err(|_| std::thread::sleep(Duration::from_millis(1)))
                    .ok()
            };
            if let Some(mut shared) = (0..1000).find_map(try_lock)
                && let Server::Pmi(store) = &mut shared.server
            {
                let _ = store.abort(status);
            }
        })
    }

    /// This rank's place in the job.
    pub fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    /// Where this rank notes the call that it is in.
    #[inline(always)]
    pub fn call_slot(&self) -> CallSlot {
        self.call_slot
    }

    /// Whether the rank is a thread among others, and must leave the process as it is.
    pub fn is_thread(&self) -> bool {
        self.is_thread
    }

    /// Whether the closing barrier is a PMI server's, which knows nothing of frames.
    pub fn is_under_pmi(&self) -> bool {
        matches!(lock(&self.shared).server, Server::Pmi(_))
    }

    /// Whether the rank was started by itself, so that no agent detects its deadlocks.
    pub fn is_alone(&self) -> bool {
        self.is_alone
    }

    /// What all ranks must have in common: the [`identifier`] of this crate, and of those that have been added.
    pub fn identifier(&self) -> u32 {
        self.identifier
    }

    /// Adds a crate, by its `RMPI_SOURCE_HASH`, before the first exchange.
    pub fn add_to_identifier(&mut self, source_hash: &str) {
        self.identifier = identifier(self.identifier, source_hash);
    }

    /// Passes the job's next [exchange](crate::exchange).
    pub fn exchange(&mut self, class: Vec<u8>, record: Vec<u8>) -> io::Result<(Digest, Directory)> {
        let Welcome {
            rank, node, size, ..
        } = self.welcome;
        let mut shared = lock(&self.shared);
        let number = shared.exchanges;
        shared.exchanges += 1;
        let id = RecordId {
            exchange: number,
            rank,
        };
        shared.records.insert(id, Some(record.clone()));
        let own = Publication {
            rank,
            node,
            class,
            record,
        };
        let digest = shared.server.exchange(number, own, size);
        drop(shared);
        self.check()?;
        Ok((digest?, Directory::new(&self.shared, number)))
    }

    /// Handles the messages that have come from the agent or the PMI server. When the job is over, a rank that is a
    /// process exits here, and one that is a thread gets an error.
    pub fn check(&mut self) -> io::Result<()> {
        system::wait(&mut self.poll, &mut self.events, Some(Duration::ZERO))?;
        let mut shared = lock(&self.shared);
        if self.is_trial {
            // That leaves the messages for the real job.
            return shared.read_ahead();
        }
        if matches!(shared.server, Server::Pmi(_)) {
            shared.read_ahead()?;
        }
        let stop = match &mut shared.server {
            Server::Agent(agent) => loop {
                match agent.receive() {
                    Ok(None) => break None,
                    Ok(Some(ToRank::Query(query))) => self.query = Some(query),
                    Ok(Some(ToRank::Release)) => self.is_released = true,
                    Ok(Some(ToRank::Stop(reason))) => break Some(reason),
                    Ok(Some(_)) => {}
                    Err(error) => break Some(format!("the job's supervisor is gone: {error}")),
                }
            },
            Server::Pmi(store) => {
                self.is_released = store.has_left_barrier();
                None
            }
            Server::None => None,
        };
        shared.keep_records();
        let Some(reason) = stop else {
            return Ok(());
        };
        if !self.is_thread {
            exit_at_once(1);
        }
        Err(io::Error::new(io::ErrorKind::ConnectionAborted, reason))
    }

    /// Whether a query waits for an answer.
    pub fn has_query(&self) -> bool {
        self.query.is_some()
    }

    /// It is readable from the server's next news until the next [`Self::check`].
    pub fn descriptor(&self) -> RawFd {
        self.poll.as_raw_fd()
    }

    /// The query that waits for an answer.
    pub fn take_query(&mut self) -> Option<Query> {
        self.query.take()
    }

    /// Sends to the agent, if there is one, and waits until the message has left.
    pub fn tell(&mut self, message: &FromRank) -> io::Result<()> {
        if self.is_trial {
            return Ok(());
        }
        if let Server::Agent(agent) = &mut lock(&self.shared).server {
            return agent.tell(message);
        }
        // With no launcher to merge the ranks' warnings, only rank 0 prints its own.
        if let FromRank::Warning(warning) = message
            && self.welcome.rank == 0
        {
            let _ = writeln!(io::stderr(), "rmpi: warning: {warning}");
        }
        Ok(())
    }

    /// Enters the closing barrier, which [`Self::is_released`] ends.
    pub fn start_closing(&mut self) -> io::Result<()> {
        self.is_released = self.is_alone;
        match &mut lock(&self.shared).server {
            Server::Agent(agent) => agent.tell(&FromRank::Finalizing),
            Server::Pmi(store) => store.enter_barrier(),
            Server::None => Ok(()),
        }
    }

    /// Whether every rank has entered the closing barrier.
    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Leaves the job after the closing barrier.
    pub fn leave(&mut self, summary: Summary) -> io::Result<()> {
        let server = &mut lock(&self.shared).server;
        if let Server::Agent(agent) = server {
            tracing::debug!(
                agent.requests,
                bytes = agent.connection.bytes_read,
                "leaving"
            );
            return agent.tell(&FromRank::Finished(summary.into()));
        }
        if let Some(warning) = diagnosis::unreceived([&summary]) {
            let _ = writeln!(io::stderr(), "rmpi: warning: {warning}");
        }
        match server {
            Server::Pmi(store) => store.finalize(),
            _ => Ok(()),
        }
    }

    /// Ends the job. This process lives on for a moment, to exit with a status of its own.
    pub fn fail(&mut self, failure: Failure, status: i32) {
        // Errors are ignored: a server that cannot be reached has ended the job already.
        match &mut lock(&self.shared).server {
            _ if self.is_trial => {}
            Server::Agent(agent) => _ = agent.tell(&FromRank::Failed(failure)),
            Server::Pmi(store) => {
                let Welcome { rank, host, .. } = &self.welcome;
                let line = format!("rmpi: rank {rank} on {host}{}\n", failure.message);
                let _ = io::stderr().write_all(line.as_bytes());
                let _ = store.abort(status);
            }
            Server::None => {}
        }
    }

    /// Ends the job for a fault that is not the program's to handle. Under an agent this process ends too, so that
    /// the user reads the reason once, from the launcher, and not from every rank.
    pub fn give_up(&mut self, failure: Failure) {
        self.fail(failure, 1);
        if !self.is_thread
            && !self.is_trial
            && matches!(lock(&self.shared).server, Server::Agent(_))
        {
            // The agent's `Stop`, or the end of its connection, exits the process from within `check`.
            while self.check().is_ok()
                && system::wait(&mut self.poll, &mut self.events, None).is_ok()
            {}
        }
    }
}

/// Which of the launcher's programs this is, counted from 0.
pub fn application_number() -> i32 {
    variable("RMPI_APPNUM").ok().flatten().unwrap_or(0)
}

/// A Rust program and the C library each have a copy of this code, and of its statics. A lock tells one of the other.
/// It also tells the processes that this one starts.
fn claim_process() -> io::Result<()> {
    let process = std::fs::File::open("/proc/self")
        .map_err(|error| io::Error::other(format!("cannot open /proc/self: {error}")))?;
    if let Err(std::fs::TryLockError::WouldBlock) = process.try_lock() {
        return Err(io::Error::other(
            "using both rmpi's Rust API and MPI_Init in one process is not supported\n  Use one of the two. To hand a communicator to a C library, call mpi_abi::lend.",
        ));
    }
    std::mem::forget(process);
    Ok(())
}
