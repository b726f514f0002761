//! A client of PMI-1, which `srun --mpi=pmi2` and MPICH's `mpiexec` serve on a socket.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use super::Store;
use super::wire::{FRAGMENT_BYTES, Fragment, Reply};

/// Slurm silently loses a longer request.
const MAX_REQUEST_BYTES: usize = 1024;
/// Room in a `put` for all but the value: the store's name of up to 256 bytes, a key of up to 64, and the field names.
const PUT_OVERHEAD_BYTES: usize = 256 + 64 + 32;
const _: () = assert!(PUT_OVERHEAD_BYTES + 2 * FRAGMENT_BYTES < MAX_REQUEST_BYTES);

pub struct Pmi1 {
    server: BufReader<UnixStream>,
    partial_reply: Vec<u8>,
    /// The name of the job's key-value store.
    kvs_name: String,
    rank: usize,
    is_in_barrier: bool,
    requests: usize,
    bytes_read: usize,
}

impl Pmi1 {
    pub fn connect(socket: OwnedFd, rank: usize) -> io::Result<Self> {
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(false)?;
        let mut pmi = Self {
            server: BufReader::new(socket),
            partial_reply: Vec::new(),
            kvs_name: String::new(),
            rank,
            is_in_barrier: false,
            requests: 0,
            bytes_read: 0,
        };
        pmi.request("cmd=init pmi_version=1 pmi_subversion=1")?;
        pmi.kvs_name = pmi.request("cmd=get_my_kvsname")?.field("kvsname")?.into();
        Ok(pmi)
    }

    fn request(&mut self, line: &str) -> io::Result<Reply> {
        self.requests += 1;
        self.write(line)?;
        let reply = self.read()?;
        // A rank may look a peer up from within the closing barrier, whose end may then come before the answer.
        if self.is_in_barrier && reply.field("cmd")? == "barrier_out" {
            self.is_in_barrier = false;
            return self.read();
        }
        Ok(reply)
    }

    fn write(&self, line: &str) -> io::Result<()> {
        // Slurm needs each request in one write.
        let line = format!("{line}\n");
        self.server.get_ref().write_all(line.as_bytes())
    }

    fn read(&mut self) -> io::Result<Reply> {
        let reply = Reply::read(&mut self.server, &mut self.partial_reply)?;
        self.bytes_read += reply.0.len();
        Ok(reply)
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
        let mut value = Vec::new();
        for index in 0usize.. {
            let request = format!("cmd=get kvsname={} key={key}-{rank}-{index}", self.kvs_name);
            let fragment = self.request(&request)?.fragment()?;
            value.extend(fragment.bytes);
            if fragment.is_last {
                break;
            }
        }
        Ok(value)
    }

    fn barrier(&mut self) -> io::Result<()> {
        self.request("cmd=barrier_in").map(drop)
    }

    fn enter_barrier(&mut self) -> io::Result<()> {
        self.is_in_barrier = true;
        self.write("cmd=barrier_in")
    }

    fn has_left_barrier(&mut self) -> io::Result<bool> {
        if self.is_in_barrier {
            self.server.get_ref().set_nonblocking(true)?;
            let reply = self.read();
            self.server.get_ref().set_nonblocking(false)?;
            match reply {
                Ok(_) => self.is_in_barrier = false,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(!self.is_in_barrier)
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
        self.write(&format!("cmd=abort exitcode={status}"))
    }
}
