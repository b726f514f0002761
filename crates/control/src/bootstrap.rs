//! The bootstrap client: how a rank joins its job and exchanges address records, through an agent, a PMI server or
//! nothing at all. A waiting rank also sleeps here, since a message from its agent must wake it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mio::{Events, Interest, Poll, Token, unix::SourceFd};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;

use crate::framing::Connection;
use crate::gate::Secret;
use crate::message::{
    BOOTSTRAP_VARIABLE, Failure, FromRank, PREAMBLE, Query, Summary, ToRank, Welcome,
};
use crate::pmi::Pmi;
use crate::settings::variable;
use crate::{MAX_RANKS, codec, diagnosis, system};

/// The token of every descriptor. A rank polls all its transports when it wakes, so it need not know which woke it.
const ANYTHING: Token = Token(0);

/// A rank's connection to whatever started it.
pub struct Bootstrap {
    poll: Poll,
    events: Events,
    server: Server,
    welcome: Welcome,
    query: Option<Query>,
    is_closing: bool,
    is_released: bool,
}

/// The other end of the bootstrap client.
enum Server {
    /// The program was started by itself, as a job of one rank.
    None,
    Agent(Connection),
    /// A [`crate::supervisor::Supervisor`] in this process.
    Supervisor(Connection),
    Pmi(Pmi),
}

/// What a PMI server tells a rank through its environment.
struct PmiVariables {
    descriptor: RawFd,
    rank: usize,
    size: usize,
}

impl PmiVariables {
    fn read() -> io::Result<Option<Self>> {
        let number = |name: &str| variable::<usize>(name).map_err(io::Error::other);
        let found = (number("PMI_FD")?, number("PMI_RANK")?, number("PMI_SIZE")?);
        let (Some(descriptor), Some(rank), Some(size)) = found else {
            return Ok(None);
        };
        Ok(Some(Self {
            descriptor: descriptor as RawFd,
            rank,
            size,
        }))
    }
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
        system::start_logging().map_err(io::Error::other)?;
        let singleton = Welcome {
            rank: 0,
            size: 1,
            node: 0,
            host: system::hostname(),
            address: None,
            traced: false,
            secret: Secret::generate()?,
        };
        if let Ok(socket_name) = std::env::var(BOOTSTRAP_VARIABLE) {
            return Self::join_agent(&socket_name, singleton);
        }
        if let Some(pmi) = PmiVariables::read()? {
            return Self::join_pmi(pmi, singleton);
        }
        // Under another launcher, each task would silently run as rank 0 of a job of its own.
        for name in ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
            if let Ok(Some(tasks @ 2..)) = variable::<usize>(name) {
                return Err(io::Error::other(format!(
                    "this is one of {tasks} tasks ({name}), but their launcher gives them no way to meet\n  \
                     Start the program with `rmpirun` or `srun --mpi=pmi2`."
                )));
            }
        }
        Self::new(Server::None, singleton)
    }

    /// `placeholder` stands in until the agent's welcome has arrived.
    fn join_agent(socket_name: &str, placeholder: Welcome) -> io::Result<Self> {
        let parse = || {
            let (descriptor, inode) = socket_name.split_once(':')?;
            Some((descriptor.parse().ok()?, inode.parse().ok()?))
        };
        // No descriptor is -1, so a malformed name gets the same advice as a closed socket.
        let (descriptor, inode) = parse().unwrap_or((-1, 0));
        let socket = inherited_socket(descriptor, Some(inode))?;
        let connection = Connection::new(socket, None, PREAMBLE)?;
        let mut client = Self::new(Server::Agent(connection), placeholder)?;
        client.tell(&FromRank::Join)?;
        loop {
            if let ToRank::Welcome(welcome) = client.wait_for_message()? {
                client.welcome = welcome;
                return Ok(client);
            }
        }
    }

    /// PMI has no welcome, so each rank fills in its own from `singleton`, and all take rank 0's secret.
    fn join_pmi(variables: PmiVariables, singleton: Welcome) -> io::Result<Self> {
        let PmiVariables {
            descriptor,
            rank,
            size,
        } = variables;
        if rank >= size || size > MAX_RANKS {
            return Err(io::Error::other(format!(
                "PMI says rank {rank} of {size}; the limit is {MAX_RANKS} ranks"
            )));
        }
        let mut pmi = Pmi::connect(inherited_socket(descriptor, None)?)?;
        if rank == 0 {
            let secret = codec::encode(&singleton.secret).map_err(io::Error::other)?;
            pmi.put("rmpi-secret", &secret)?;
        }
        pmi.barrier()?;
        let secret = codec::decode(&pmi.get("rmpi-secret")?).map_err(io::Error::other)?;
        let mut hasher = DefaultHasher::new();
        system::node_identity().hash(&mut hasher);
        let welcome = Welcome {
            rank,
            size,
            secret,
            node: hasher.finish(),
            ..singleton
        };
        Self::new(Server::Pmi(pmi), welcome)
    }

    pub(crate) fn for_thread(socket: UnixStream, welcome: Welcome) -> io::Result<Self> {
        let connection = Connection::new(socket.into(), None, PREAMBLE)?;
        Self::new(Server::Supervisor(connection), welcome)
    }

    fn new(server: Server, welcome: Welcome) -> io::Result<Self> {
        let client = Self {
            poll: Poll::new()?,
            events: Events::with_capacity(8),
            server,
            welcome,
            query: None,
            is_closing: false,
            is_released: false,
        };
        match &client.server {
            Server::Agent(connection) | Server::Supervisor(connection) => {
                connection.register(client.poll.registry(), ANYTHING)?;
            }
            Server::Pmi(pmi) => client.watch(pmi.descriptor())?,
            Server::None => {}
        }
        Ok(client)
    }

    /// A client with this one's place in the job, and no connection.
    pub fn stand_in(&self) -> io::Result<Self> {
        Self::new(Server::None, self.welcome.clone())
    }

    /// A function with which another thread ends a [`Self::sleep`]. There can be only one.
    pub fn waker(&self) -> io::Result<Box<dyn Fn() + Send + Sync>> {
        let waker = mio::Waker::new(self.poll.registry(), ANYTHING)?;
        // Writing to an eventfd cannot fail.
        Ok(Box::new(move || _ = waker.wake()))
    }

    /// A function that any thread can call before it exits with a status, so that the other ranks end too. An agent sees
    /// to that by itself.
    pub fn aborter(&self) -> io::Result<Box<dyn Fn(i32) + Send + Sync>> {
        let Server::Pmi(pmi) = &self.server else {
            return Ok(Box::new(|_| ()));
        };
        let pmi = pmi.try_clone()?;
        Ok(Box::new(move |status| _ = pmi.abort(status)))
    }

    /// This rank's place in the job.
    pub fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    /// Whether the rank is a thread among others, and must leave the process as it is.
    pub fn is_thread(&self) -> bool {
        matches!(self.server, Server::Supervisor(_))
    }

    /// Whether the rank was started by itself, so that no agent detects its deadlocks.
    pub fn is_alone(&self) -> bool {
        matches!(self.server, Server::None)
    }

    /// A fence: publishes this rank's address record, and returns every rank's, in rank order. Each fence of a job
    /// needs a `topic` of its own.
    pub fn exchange(&mut self, topic: &str, record: Vec<u8>) -> io::Result<Vec<Vec<u8>>> {
        let Welcome { rank, size, .. } = self.welcome;
        match &mut self.server {
            Server::None => Ok(vec![record]),
            Server::Pmi(pmi) => {
                let key = |rank: usize| format!("rmpi-{topic}-{rank}");
                pmi.put(&key(rank), &record)?;
                pmi.barrier()?;
                (0..size).map(|rank| pmi.get(&key(rank))).collect()
            }
            Server::Agent(_) | Server::Supervisor(_) => {
                self.tell(&FromRank::AddressRecord(record))?;
                let mut records = Vec::with_capacity(size);
                while records.len() < size {
                    if let ToRank::AddressRecords(batch) = self.wait_for_message()? {
                        records.extend(batch);
                    }
                }
                records.sort_unstable_by_key(|record| record.rank);
                records.truncate(size);
                Ok(records.into_iter().map(|record| record.bytes).collect())
            }
        }
    }

    /// Makes input on `descriptor` end a [`Self::sleep`].
    pub fn watch(&self, descriptor: RawFd) -> io::Result<()> {
        self.poll
            .registry()
            .register(&mut SourceFd(&descriptor), ANYTHING, Interest::READABLE)
    }

    /// Sleeps until there is new input anywhere, and then does [`Self::check`].
    pub fn sleep(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        system::wait(&mut self.poll, &mut self.events, timeout)?;
        self.check()
    }

    /// Handles the messages that have come from the agent or the PMI server. An error means that the job is over.
    pub fn check(&mut self) -> io::Result<()> {
        if let Server::Pmi(pmi) = &mut self.server
            && self.is_closing
            && !self.is_released
        {
            self.is_released = pmi.has_left_barrier()?;
        }
        while self.receive()?.is_some() {}
        Ok(())
    }

    /// The query that waits for an answer.
    pub fn take_query(&mut self) -> Option<Query> {
        self.query.take()
    }

    /// Sends to the agent, if there is one, and waits until the message has left.
    pub fn tell(&mut self, message: &FromRank) -> io::Result<()> {
        let (Server::Agent(connection) | Server::Supervisor(connection)) = &mut self.server else {
            // With no launcher to merge the ranks' warnings, only rank 0 prints its own.
            if let FromRank::Warning(warning) = message
                && self.welcome.rank == 0
            {
                let _ = writeln!(io::stderr(), "rmpi: warning: {warning}");
            }
            return Ok(());
        };
        connection.send(message);
        while connection.unsent_bytes() > 0 {
            // This wait may consume a transport's event. That loses nothing: a rank polls every transport before it
            // sleeps.
            system::wait(&mut self.poll, &mut self.events, None)?;
            connection.flush();
        }
        Ok(())
    }

    /// Enters the closing barrier, which [`Self::is_released`] ends.
    pub fn start_closing(&mut self) -> io::Result<()> {
        self.is_closing = true;
        self.is_released = self.is_alone();
        match &mut self.server {
            Server::Pmi(pmi) => pmi.enter_barrier(),
            _ => self.tell(&FromRank::Finalizing),
        }
    }

    /// Whether every rank has entered the closing barrier.
    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Leaves the job after the closing barrier.
    pub fn leave(&mut self, mut summary: Summary) -> io::Result<()> {
        if let Server::Agent(_) | Server::Supervisor(_) = self.server {
            if let Some(rdma) = summary.rdma.take() {
                self.tell(&FromRank::Rdma(rdma))?;
            }
            return self.tell(&FromRank::Finished(summary));
        }
        if let Some(warning) = diagnosis::unreceived([&summary]) {
            let _ = writeln!(io::stderr(), "rmpi: warning: {warning}");
        }
        if let Server::Pmi(pmi) = &mut self.server {
            pmi.finalize()
        } else {
            Ok(())
        }
    }

    /// Ends the job. This process lives on for a moment, to exit with a status of its own.
    pub fn fail(&mut self, failure: Failure, status: i32) {
        // Errors are ignored: a server that cannot be reached has ended the job already.
        if let Server::Pmi(pmi) = &mut self.server {
            let Welcome { rank, host, .. } = &self.welcome;
            let _ = writeln!(
                io::stderr(),
                "rmpi: rank {rank} on {host}{}",
                failure.message
            );
            let _ = pmi.abort(status);
        }
        let _ = self.tell(&FromRank::Failed(failure));
    }

    /// Ends the job for a fault that is not the program's to handle. Under an agent this process ends too, so that
    /// the user reads the reason once, from the launcher, and not from every rank.
    pub fn give_up(&mut self, failure: Failure) {
        self.fail(failure, 1);
        if matches!(self.server, Server::Agent(_)) {
            // The agent's `Stop`, or the end of its connection, exits the process from within `receive`.
            while self.wait_for_message().is_ok() {}
        }
    }

    fn wait_for_message(&mut self) -> io::Result<ToRank> {
        loop {
            if let Some(message) = self.receive()? {
                return Ok(message);
            }
            system::wait(&mut self.poll, &mut self.events, None)?;
        }
    }

    /// The agent's next message, after recording a query or a release. When the job is over, a rank that is a
    /// process exits here, and one that is a thread gets an error.
    fn receive(&mut self) -> io::Result<Option<ToRank>> {
        let (Server::Agent(connection) | Server::Supervisor(connection)) = &mut self.server else {
            return Ok(None);
        };
        let reason = match connection.receive() {
            Ok(Some(ToRank::Stop(reason))) => reason,
            Ok(message) => {
                match message {
                    Some(ToRank::Query(query)) => self.query = Some(query),
                    Some(ToRank::Release) => self.is_released = true,
                    _ => {}
                }
                return Ok(message);
            }
            Err(error) => format!("the job's supervisor is gone: {error}"),
        };
        if !self.is_thread() {
            exit_at_once(1);
        }
        Err(io::Error::new(io::ErrorKind::ConnectionAborted, reason))
    }
}

/// Which of the launcher's programs this is, counted from 0.
pub fn application_number() -> i32 {
    variable("RMPI_APPNUM").ok().flatten().unwrap_or(0)
}

/// Ends the process with its output flushed. Exit handlers do not run, since they might call rmpi again.
pub fn exit_at_once(status: i32) -> ! {
    let _ = io::stdout().flush();
    // SAFETY: a null stream asks fflush for all of them, and _exit has no preconditions.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// A Rust program and the C library each have a copy of this code, and of its statics. A lock tells one of the other.
fn claim_process() -> io::Result<()> {
    let process = std::fs::File::open("/proc/self")
        .map_err(|error| io::Error::other(format!("cannot open /proc/self: {error}")))?;
    if let Err(std::fs::TryLockError::WouldBlock) = process.try_lock() {
        return Err(io::Error::other(
            "using both rmpi's Rust API and MPI_Init in one process is not supported\n  Use one of the two.",
        ));
    }
    std::mem::forget(process);
    Ok(())
}

/// Takes over the socket that the launcher left open, and hides it from this process's children.
fn inherited_socket(descriptor: RawFd, inode: Option<u64>) -> io::Result<OwnedFd> {
    // The inode tells the launcher's socket from another one that has been given the same descriptor since.
    let is_expected = |found: std::fs::Metadata| {
        found.file_type().is_socket() && inode.is_none_or(|inode| inode == found.ino())
    };
    if !std::fs::metadata(format!("/proc/self/fd/{descriptor}")).is_ok_and(is_expected) {
        return Err(io::Error::other(format!(
            "the connection to the launcher (descriptor {descriptor}) is closed\n  A wrapper must leave it open. \
             To run a program on its own from inside a job, unset {BOOTSTRAP_VARIABLE} and PMI_FD."
        )));
    }
    // SAFETY: it is the open socket that the launcher made for this process, and `Bootstrap::join` runs only once.
    let socket = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(socket)
}
