//! A rank's way into its job, through an agent, a PMI server or nothing at all. It is also where the rank sleeps.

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
use crate::message::{Failure, FromRank, LINK_VARIABLE, PREAMBLE, Query, Summary, ToRank, Welcome};
use crate::pmi::Pmi;
use crate::settings::variable;
use crate::{MAX_RANKS, codec, diagnosis, system};

/// A rank looks at everything when it wakes, so it need not know what woke it.
const ANYTHING: Token = Token(0);

/// A rank's connection to whatever started it.
pub struct Bootstrap {
    poll: Poll,
    events: Events,
    starter: Starter,
    welcome: Welcome,
    query: Option<Query>,
    is_closing: bool,
    is_released: bool,
}

enum Starter {
    Nobody,
    Agent(Connection),
    /// [`crate::supervisor::Supervisor`].
    Supervisor(Connection),
    Pmi(Pmi),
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
        system::start_logging().map_err(io::Error::other)?;
        let number = |name: &str| variable::<usize>(name).map_err(io::Error::other);
        let (host, secret) = (system::hostname(), Secret::generate()?);
        let alone = Welcome {
            rank: 0,
            size: 1,
            node: 0,
            host,
            address: None,
            traced: false,
            secret,
        };

        if let Ok(name) = std::env::var(LINK_VARIABLE) {
            let named = name
                .split_once(':')
                .and_then(|(fd, inode)| fd.parse().ok().zip(inode.parse().ok()));
            let (descriptor, inode) = named.unwrap_or((-1, 0));
            let connection =
                Connection::new(inherited_socket(descriptor, Some(inode))?, None, PREAMBLE)?;
            let mut link = Self::new(Starter::Agent(connection), alone)?;
            link.tell(&FromRank::Join)?;
            link.welcome = link.await_message(|message| match message {
                ToRank::Welcome(welcome) => Some(welcome),
                _ => None,
            })?;
            return Ok(link);
        }
        if let (Some(descriptor), Some(rank), Some(size)) =
            (number("PMI_FD")?, number("PMI_RANK")?, number("PMI_SIZE")?)
        {
            if rank >= size || size > MAX_RANKS {
                return Err(io::Error::other(format!(
                    "PMI says rank {rank} of {size}; the limit is {MAX_RANKS} ranks"
                )));
            }
            let mut pmi = Pmi::connect(inherited_socket(descriptor as RawFd, None)?)?;
            if rank == 0 {
                pmi.put(
                    "rmpi-secret",
                    &codec::encode(&secret).map_err(io::Error::other)?,
                )?;
            }
            pmi.barrier()?;
            let secret = codec::decode(&pmi.get("rmpi-secret")?).map_err(io::Error::other)?;
            let mut node = DefaultHasher::new();
            system::node_identity().hash(&mut node);
            return Self::new(
                Starter::Pmi(pmi),
                Welcome {
                    rank,
                    size,
                    secret,
                    node: node.finish(),
                    ..alone
                },
            );
        }
        for name in ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
            if let Ok(Some(tasks @ 2..)) = number(name) {
                return Err(io::Error::other(format!(
                    "this is one of {tasks} tasks ({name}), but their launcher gives them no way to meet\n  \
                     Start the program with `rmpirun` or `srun --mpi=pmi2`."
                )));
            }
        }
        Self::new(Starter::Nobody, alone)
    }

    pub(crate) fn for_thread(socket: UnixStream, welcome: Welcome) -> io::Result<Self> {
        Self::new(
            Starter::Supervisor(Connection::new(socket.into(), None, PREAMBLE)?),
            welcome,
        )
    }

    fn new(starter: Starter, welcome: Welcome) -> io::Result<Self> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(8));
        let link = Self {
            poll,
            events,
            starter,
            welcome,
            query: None,
            is_closing: false,
            is_released: false,
        };
        match &link.starter {
            Starter::Agent(connection) | Starter::Supervisor(connection) => {
                connection.register(link.poll.registry(), ANYTHING)?;
            }
            Starter::Pmi(pmi) => link.watch(pmi.descriptor())?,
            Starter::Nobody => {}
        }
        Ok(link)
    }

    /// This rank's place in the job.
    pub fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    /// Whether the rank is a thread among others, and must leave the process as it is.
    pub fn is_thread(&self) -> bool {
        matches!(self.starter, Starter::Supervisor(_))
    }

    /// Whether nobody else could notice a deadlock.
    pub fn is_alone(&self) -> bool {
        matches!(self.starter, Starter::Nobody)
    }

    /// Publishes this rank's card and returns everyone's, in rank order. Each exchange of a job has its own `topic`.
    pub fn exchange(&mut self, topic: &str, card: Vec<u8>) -> io::Result<Vec<Vec<u8>>> {
        let Welcome { rank, size, .. } = self.welcome;
        match &mut self.starter {
            Starter::Nobody => Ok(vec![card]),
            Starter::Pmi(pmi) => {
                pmi.put(&format!("rmpi-{topic}-{rank}"), &card)?;
                pmi.barrier()?;
                (0..size)
                    .map(|rank| pmi.get(&format!("rmpi-{topic}-{rank}")))
                    .collect()
            }
            Starter::Agent(_) | Starter::Supervisor(_) => {
                self.tell(&FromRank::Card(card))?;
                let mut cards = Vec::with_capacity(size);
                self.await_message(|message| {
                    if let ToRank::Cards(more) = message {
                        cards.extend(more);
                    }
                    (cards.len() >= size).then_some(())
                })?;
                cards.sort_unstable_by_key(|(rank, _)| *rank);
                Ok(cards.into_iter().take(size).map(|(_, card)| card).collect())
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

    /// Reads what the starter has said. An error means that the job is over.
    pub fn check(&mut self) -> io::Result<()> {
        if let Starter::Pmi(pmi) = &mut self.starter {
            self.is_released = self.is_released || self.is_closing && pmi.has_left_barrier()?;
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
        let (Starter::Agent(connection) | Starter::Supervisor(connection)) = &mut self.starter
        else {
            if let (FromRank::Warning(warning), 0) = (message, self.welcome.rank) {
                let _ = writeln!(io::stderr(), "rmpi: warning: {warning}");
            }
            return Ok(());
        };
        connection.send(message);
        while connection.unsent_bytes() > 0 {
            // The wait may swallow another event, which does no harm: a rank looks everywhere before it sleeps.
            system::wait(&mut self.poll, &mut self.events, None)?;
            connection.flush();
        }
        Ok(())
    }

    /// Enters the closing barrier, which [`Self::is_released`] ends.
    pub fn start_closing(&mut self) -> io::Result<()> {
        self.is_closing = true;
        self.is_released = self.is_alone();
        match &mut self.starter {
            Starter::Pmi(pmi) => pmi.enter_barrier(),
            _ => self.tell(&FromRank::Finalizing),
        }
    }

    /// Whether every rank has entered the closing barrier.
    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Leaves the job after the closing barrier.
    pub fn leave(&mut self, summary: Summary) -> io::Result<()> {
        if let Starter::Agent(_) | Starter::Supervisor(_) = self.starter {
            return self.tell(&FromRank::Finished(summary));
        }
        if let Some(warning) = diagnosis::unreceived([&summary]) {
            let _ = writeln!(io::stderr(), "rmpi: warning: {warning}");
        }
        if let Starter::Pmi(pmi) = &mut self.starter {
            pmi.finalize()
        } else {
            Ok(())
        }
    }

    /// Ends the job. This process lives on for a moment, to exit with a status of its own.
    pub fn fail(&mut self, failure: Failure, status: i32) {
        // A starter that cannot be told has ended the job already.
        if let Starter::Pmi(pmi) = &mut self.starter {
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
        while matches!(self.starter, Starter::Agent(_))
            && self.check().and_then(|()| self.sleep(None)).is_ok()
        {}
    }

    fn await_message<T>(&mut self, mut accept: impl FnMut(ToRank) -> Option<T>) -> io::Result<T> {
        loop {
            match self.receive()?.map(&mut accept) {
                Some(Some(value)) => return Ok(value),
                Some(None) => {}
                None => system::wait(&mut self.poll, &mut self.events, None)?,
            }
        }
    }

    fn receive(&mut self) -> io::Result<Option<ToRank>> {
        let (Starter::Agent(connection) | Starter::Supervisor(connection)) = &mut self.starter
        else {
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

/// Ends the process with its output flushed. Exit handlers do not run, since they might call rmpi again.
pub fn exit_at_once(status: i32) -> ! {
    let _ = io::stdout().flush();
    // SAFETY: a null stream asks fflush for all of them, and _exit has no preconditions.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// Takes over the socket that the launcher left open, and hides it from this process's children.
fn inherited_socket(descriptor: RawFd, inode: Option<u64>) -> io::Result<OwnedFd> {
    let found = std::fs::metadata(format!("/proc/self/fd/{descriptor}"));
    if !found.is_ok_and(|found| {
        found.file_type().is_socket() && inode.is_none_or(|inode| inode == found.ino())
    }) {
        return Err(io::Error::other(format!(
            "the connection to the launcher (descriptor {descriptor}) is closed\n  A wrapper must leave it open. \
             To run a program on its own from inside a job, unset {LINK_VARIABLE} and PMI_FD."
        )));
    }
    // SAFETY: it is the open socket that the launcher made for this process, and `Bootstrap::join` runs only once.
    let socket = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(socket)
}
