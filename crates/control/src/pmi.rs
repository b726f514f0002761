//! A client of PMI-1, which `srun --mpi=pmi2` and MPICH's `mpiexec` serve: lines of `key=value` words on a socket.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

/// Slurm silently loses a longer request.
const MAX_LINE_BYTES: usize = 1024;
/// Values are cut into pieces that fit any server, and spelled in hexadecimal because a space would end one.
const PIECE_BYTES: usize = 120;

pub(crate) struct Pmi {
    server: BufReader<UnixStream>,
    line: String,
    space: String,
}

impl Pmi {
    pub fn connect(socket: OwnedFd) -> io::Result<Self> {
        let mut pmi = Self {
            server: BufReader::new(socket.into()),
            line: String::new(),
            space: String::new(),
        };
        pmi.server.get_ref().set_nonblocking(false)?;
        pmi.request("cmd=init pmi_version=1 pmi_subversion=1")?;
        pmi.space = pmi
            .request("cmd=get_my_kvsname")?
            .remove("kvsname")
            .unwrap_or_default();
        Ok(pmi)
    }

    pub fn descriptor(&self) -> RawFd {
        self.server.get_ref().as_raw_fd()
    }

    /// Others see the value after the next barrier.
    pub fn put(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let last = value.len() / PIECE_BYTES;
        for index in 0..=last {
            let piece = value[index * PIECE_BYTES..].iter().take(PIECE_BYTES);
            let digits: String = piece.map(|byte| format!("{byte:02x}")).collect();
            let ending = if index == last { '.' } else { '+' };
            self.request(&format!(
                "cmd=put kvsname={} key={key}-{index} value={digits}{ending}",
                self.space
            ))?;
        }
        Ok(())
    }

    pub fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        let mut value = Vec::new();
        for index in 0.. {
            let mut reply =
                self.request(&format!("cmd=get kvsname={} key={key}-{index}", self.space))?;
            let piece = reply.remove("value").unwrap_or_default();
            let digit = |byte: u8| char::from(byte).to_digit(16).unwrap_or(0) as u8;
            value.extend(
                piece
                    .as_bytes()
                    .chunks_exact(2)
                    .map(|pair| digit(pair[0]) << 4 | digit(pair[1])),
            );
            if !piece.ends_with('+') {
                break;
            }
        }
        Ok(value)
    }

    pub fn barrier(&mut self) -> io::Result<()> {
        self.request("cmd=barrier_in").map(drop)
    }

    /// Enters a barrier without waiting, since the rank must go on answering its peers.
    pub fn enter_barrier(&mut self) -> io::Result<()> {
        self.write("cmd=barrier_in")?;
        self.server.get_ref().set_nonblocking(true)
    }

    pub fn has_left_barrier(&mut self) -> io::Result<bool> {
        match self.reply() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            reply => reply
                .and(self.server.get_ref().set_nonblocking(false))
                .map(|()| true),
        }
    }

    pub fn finalize(&mut self) -> io::Result<()> {
        self.request("cmd=finalize").map(drop)
    }

    /// Without this, `srun` lets the other ranks run on.
    pub fn abort(&mut self, status: i32) -> io::Result<()> {
        self.write(&format!("cmd=abort exitcode={status}"))
    }

    fn request(&mut self, line: &str) -> io::Result<HashMap<String, String>> {
        self.write(line)?;
        self.reply()
    }

    fn write(&mut self, line: &str) -> io::Result<()> {
        // Slurm needs each request in one write.
        self.server
            .get_ref()
            .write_all(format!("{line}\n").as_bytes())
    }

    fn reply(&mut self) -> io::Result<HashMap<String, String>> {
        self.server
            .by_ref()
            .take(4 * MAX_LINE_BYTES as u64)
            .read_line(&mut self.line)?;
        let line = std::mem::take(&mut self.line);
        let pairs = line
            .split_whitespace()
            .filter_map(|word| word.split_once('='));
        let reply: HashMap<String, String> = pairs
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        if !line.ends_with('\n') || reply.get("rc").is_some_and(|code| code != "0") {
            return Err(io::Error::other(format!(
                "the PMI server answered {line:?}"
            )));
        }
        Ok(reply)
    }
}
