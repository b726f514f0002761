//! A client of PMI-1, which `srun --mpi=pmi2` and MPICH's `mpiexec` serve: a key-value store and a barrier, on a socket.

mod wire;

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use self::wire::{FRAGMENT_BYTES, Fragment, Reply};

/// Slurm silently loses a longer request.
const MAX_REQUEST_BYTES: usize = 1024;
/// Room in a `put` for all but the value: the store's name of up to 256 bytes, a key of up to 64, and the field names.
const PUT_OVERHEAD_BYTES: usize = 256 + 64 + 32;
const _: () = assert!(PUT_OVERHEAD_BYTES + 2 * FRAGMENT_BYTES < MAX_REQUEST_BYTES);

pub(crate) struct Pmi {
    server: BufReader<UnixStream>,
    partial_reply: Vec<u8>,
    /// The name of the job's key-value store.
    kvs_name: String,
}

impl Pmi {
    pub fn connect(socket: OwnedFd) -> io::Result<Self> {
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(false)?;
        let mut pmi = Self {
            server: BufReader::new(socket),
            partial_reply: Vec::new(),
            kvs_name: String::new(),
        };
        pmi.request("cmd=init pmi_version=1 pmi_subversion=1")?;
        pmi.kvs_name = pmi.request("cmd=get_my_kvsname")?.field("kvsname")?.into();
        Ok(pmi)
    }

    /// A second client on the same socket, which may only abort.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            server: BufReader::new(self.server.get_ref().try_clone()?),
            partial_reply: Vec::new(),
            kvs_name: String::new(),
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.server.get_ref().as_raw_fd()
    }

    /// Stores a value, which other ranks see after the next barrier.
    pub fn put(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        for (index, fragment) in Fragment::split(value).enumerate() {
            self.request(&format!(
                "cmd=put kvsname={} key={key}-{index} value={}",
                self.kvs_name,
                fragment.encode()
            ))?;
        }
        Ok(())
    }

    pub fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        let mut value = Vec::new();
        for index in 0usize.. {
            let request = format!("cmd=get kvsname={} key={key}-{index}", self.kvs_name);
            let fragment = self.request(&request)?.fragment()?;
            value.extend(fragment.bytes);
            if fragment.is_last {
                break;
            }
        }
        Ok(value)
    }

    pub fn barrier(&mut self) -> io::Result<()> {
        self.request("cmd=barrier_in").map(drop)
    }

    /// Enters a barrier without waiting for its end, since the rank must go on answering its peers.
    pub fn enter_barrier(&mut self) -> io::Result<()> {
        self.write("cmd=barrier_in")?;
        self.server.get_ref().set_nonblocking(true)
    }

    /// Whether the barrier of [`Self::enter_barrier`] has ended.
    pub fn has_left_barrier(&mut self) -> io::Result<bool> {
        match self.read() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            reply => {
                self.server.get_ref().set_nonblocking(false)?;
                reply.map(|_| true)
            }
        }
    }

    pub fn finalize(&mut self) -> io::Result<()> {
        self.request("cmd=finalize").map(drop)
    }

    /// Ends the whole job. If this rank only exited, `srun` would let the others run on.
    pub fn abort(&self, status: i32) -> io::Result<()> {
        self.write(&format!("cmd=abort exitcode={status}"))
    }

    fn request(&mut self, line: &str) -> io::Result<Reply> {
        self.write(line)?;
        self.read()
    }

    fn write(&self, line: &str) -> io::Result<()> {
        // Slurm needs each request in one write.
        let line = format!("{line}\n");
        self.server.get_ref().write_all(line.as_bytes())
    }

    fn read(&mut self) -> io::Result<Reply> {
        Reply::read(&mut self.server, &mut self.partial_reply)
    }
}
