//! A client of PMI-1, which `srun --mpi=pmi2` and MPICH's `mpiexec` serve on a socket.
//!
//! Slurm takes one `read` for one request, and drops the rest. So a request is written only once the server has read the
//! one before. Its answer shows that, except for the last barrier's, during which the rank may still look peers up.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::wire::{FRAGMENT_BYTES, Fragment, Reply};
use super::{Store, record_key};
use crate::exchange::RecordId;

/// Slurm silently loses a longer request.
const MAX_REQUEST_BYTES: usize = 1024;
/// Room in a `put` for all but the value: the store's name of up to 256 bytes, a key of up to 64, and the field names.
const PUT_OVERHEAD_BYTES: usize = 256 + 64 + 32;
const _: () = assert!(PUT_OVERHEAD_BYTES + 2 * FRAGMENT_BYTES < MAX_REQUEST_BYTES);
/// The time between looks at a request that the server has not read, since `poll` cannot wait for that.
const UNREAD_PAUSE_MS: u8 = 1;

pub struct Pmi1 {
    server: BufReader<UnixStream>,
    partial_reply: Vec<u8>,
    /// The name of the job's key-value store.
    kvs_name: String,
    rank: usize,
    /// The gets that have not ended. They go to the server in turn, a fragment at a time.
    gets: VecDeque<Get>,
    /// Whether the first of those waits for an answer.
    is_get_written: bool,
    records: Vec<(RecordId, Vec<u8>)>,
    /// The value of the last get that was not a look-up.
    value: Vec<u8>,
    last_barrier: Barrier,
    requests: usize,
    bytes_read: usize,
}

struct Get {
    rank: usize,
    key: String,
    look_up: Option<RecordId>,
    fragments: usize,
    value: Vec<u8>,
}

#[derive(PartialEq)]
enum Barrier {
    Ahead,
    /// The rank has reached it, but a get is in the way of the request.
    Due,
    Entered,
    Left,
}

impl Pmi1 {
    pub fn connect(socket: OwnedFd, rank: usize) -> io::Result<Self> {
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        let mut pmi = Self {
            server: BufReader::new(socket),
            partial_reply: Vec::new(),
            kvs_name: String::new(),
            rank,
            gets: VecDeque::new(),
            is_get_written: false,
            records: Vec::new(),
            value: Vec::new(),
            last_barrier: Barrier::Ahead,
            requests: 0,
            bytes_read: 0,
        };
        pmi.request("cmd=init pmi_version=1 pmi_subversion=1")?;
        pmi.kvs_name = pmi.request("cmd=get_my_kvsname")?.field("kvsname")?.into();
        Ok(pmi)
    }

    /// Sends a request after the gets so far, and waits for its answer.
    fn request(&mut self, line: &str) -> io::Result<Reply> {
        self.finish_gets()?;
        self.write(line)?;
        loop {
            match self.read()? {
                Some(reply) => return Ok(reply),
                None => self.wait_for_input(PollTimeout::NONE)?,
            }
        }
    }

    fn start_get(&mut self, rank: usize, key: String, look_up: Option<RecordId>) {
        self.gets.push_back(Get {
            rank,
            key,
            look_up,
            fragments: 0,
            value: Vec::new(),
        });
    }

    fn finish_gets(&mut self) -> io::Result<()> {
        self.progress()?;
        while !self.gets.is_empty() {
            self.wait()?;
            self.progress()?;
        }
        Ok(())
    }

    fn on_reply(&mut self, reply: &Reply) -> io::Result<()> {
        if self.last_barrier == Barrier::Entered && reply.field("cmd")? == "barrier_out" {
            self.last_barrier = Barrier::Left;
            return Ok(());
        }
        let Some(mut get) = self.gets.pop_front().filter(|_| self.is_get_written) else {
            return Err(reply.refuse(", but nothing had asked for that"));
        };
        self.is_get_written = false;
        let fragment = reply.fragment()?;
        get.fragments += 1;
        get.value.extend(fragment.bytes);
        match get.look_up {
            _ if !fragment.is_last => self.gets.push_front(get),
            Some(id) => self.records.push((id, get.value)),
            None => self.value = get.value,
        }
        Ok(())
    }

    /// Writes the next request of a get or of the last barrier, if there is one and the server is ready for it.
    fn write_next(&mut self) -> io::Result<()> {
        if self.is_get_written {
            return Ok(());
        }
        if let Some(get) = self.gets.front() {
            if self.last_barrier == Barrier::Entered && self.has_unread_request() {
                return Ok(());
            }
            self.is_get_written = true;
            let key = format!("{}-{}-{}", get.key, get.rank, get.fragments);
            self.write(&format!("cmd=get kvsname={} key={key}", self.kvs_name))?;
        } else if self.last_barrier == Barrier::Due {
            self.last_barrier = Barrier::Entered;
            self.write("cmd=barrier_in")?;
        }
        Ok(())
    }

    /// Whether the server has yet to read a request. Once it does, the socket has an event for writing.
    fn has_unread_request(&self) -> bool {
        let mut bytes: c_int = 0;
        // SAFETY: this request, SIOCOUTQ under its other name, writes one int.
        unsafe { libc::ioctl(self.descriptor(), libc::TIOCOUTQ, &mut bytes) };
        // The kernel takes the last byte off this count only after it has raised the event.
        bytes > 1
    }

    fn write(&mut self, line: &str) -> io::Result<()> {
        self.requests += 1;
        // Slurm needs each request in one write.
        let line = format!("{line}\n");
        self.server.get_ref().write_all(line.as_bytes())
    }

    fn read(&mut self) -> io::Result<Option<Reply>> {
        match Reply::read(&mut self.server, &mut self.partial_reply) {
            Ok(reply) => {
                self.bytes_read += reply.0.len();
                Ok(Some(reply))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn wait_for_input(&self, timeout: PollTimeout) -> io::Result<()> {
        let socket = PollFd::new(self.server.get_ref().as_fd(), PollFlags::POLLIN);
        match poll(&mut [socket], timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Store for Pmi1 {
    fn put(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        for (index, fragment) in Fragment::split(value).enumerate() {
            self.request(&format!(
                "cmd=put kvsname={} key={key}-{}-{index} value={}",
                self.kvs_name,
                self.rank,
                fragment.encode()
            ))?;
        }
        Ok(())
    }

    fn get(&mut self, rank: usize, key: &str) -> io::Result<Vec<u8>> {
        self.start_get(rank, key.into(), None);
        self.finish_gets()?;
        Ok(std::mem::take(&mut self.value))
    }

    fn barrier(&mut self) -> io::Result<()> {
        self.request("cmd=barrier_in").map(drop)
    }

    fn start_look_up(&mut self, id: RecordId) -> io::Result<()> {
        self.start_get(id.rank, record_key(id.exchange), Some(id));
        Ok(())
    }

    fn enter_barrier(&mut self) -> io::Result<()> {
        self.last_barrier = Barrier::Due;
        // A get's answer is left for `progress`, whose callers tell the other threads of it.
        self.write_next()
    }

    fn progress(&mut self) -> io::Result<()> {
        while (self.is_get_written || self.last_barrier == Barrier::Entered)
            && let Some(reply) = self.read()?
        {
            self.on_reply(&reply)?;
        }
        self.write_next()
    }

    fn wait(&mut self) -> io::Result<()> {
        self.wait_for_input(match self.is_get_written {
            true => PollTimeout::NONE,
            false => UNREAD_PAUSE_MS.into(),
        })
    }

    fn take_records(&mut self) -> Vec<(RecordId, Vec<u8>)> {
        std::mem::take(&mut self.records)
    }

    fn has_left_barrier(&self) -> bool {
        self.last_barrier == Barrier::Left
    }

    fn descriptor(&self) -> RawFd {
        self.server.get_ref().as_raw_fd()
    }

    fn application(&mut self) -> io::Result<u32> {
        // Slurm answers -1.
        let reply = self.request("cmd=get_appnum")?;
        Ok(reply.field("appnum")?.parse().unwrap_or(0))
    }

    fn finalize(&mut self) -> io::Result<()> {
        tracing::debug!(self.requests, bytes = self.bytes_read, "leaving");
        self.request("cmd=finalize").map(drop)
    }

    fn abort(&mut self, status: i32) -> io::Result<()> {
        while self.has_unread_request() {
            std::thread::sleep(Duration::from_millis(UNREAD_PAUSE_MS.into()));
        }
        self.write(&format!("cmd=abort exitcode={status}"))
    }
}
