//! Forwards the standard streams of a node's ranks, with flow control in both directions.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Child;

use mio::{Interest, Registry, unix::SourceFd};
use rmpi_control::system;

use super::source::Source;
use crate::protocol::{CHUNK_BYTES, Stream};

#[derive(Default)]
pub struct Forwarder {
    /// The ranks' output pipes, each until its end.
    pipes: Vec<Option<Pipe>>,
    /// The indices of pipes that may have output, served round-robin.
    readable: VecDeque<usize>,
    /// How many more bytes of output the launcher will take.
    credit_bytes: usize,
    /// The pipe to the rank that reads standard input, if that is on this node.
    stdin: Option<File>,
    unwritten_input: VecDeque<Vec<u8>>,
}

struct Pipe {
    stream: Stream,
    file: File,
}

fn watch(
    pipe: OwnedFd,
    registry: &Registry,
    source: Source,
    interest: Interest,
) -> io::Result<File> {
    system::set_nonblocking(&pipe)?;
    registry.register(&mut SourceFd(&pipe.as_raw_fd()), source.token(), interest)?;
    Ok(pipe.into())
}

impl Forwarder {
    /// Takes over the pipes of the process of `rank`.
    pub fn add_rank(&mut self, rank: usize, child: Child, registry: &Registry) -> io::Result<()> {
        let outputs = [
            child.stdout.map(OwnedFd::from),
            child.stderr.map(OwnedFd::from),
        ];
        for (stream, pipe) in Stream::both(rank).into_iter().zip(outputs) {
            if let Some(pipe) = pipe {
                let file = watch(
                    pipe,
                    registry,
                    Source::Pipe(self.pipes.len()),
                    Interest::READABLE,
                )?;
                self.pipes.push(Some(Pipe { stream, file }));
            }
        }
        if let Some(stdin) = child.stdin {
            self.stdin = Some(watch(
                stdin.into(),
                registry,
                Source::Other,
                Interest::WRITABLE,
            )?);
        }
        Ok(())
    }

    /// Whether all output has been read.
    pub fn is_drained(&self) -> bool {
        self.pipes.iter().all(Option::is_none)
    }

    pub fn on_credit(&mut self, bytes: usize) {
        self.credit_bytes += bytes;
    }

    pub fn on_readable(&mut self, index: usize) {
        if !self.readable.contains(&index) {
            self.readable.push_back(index);
        }
    }

    /// The next chunk of output, if there is any and the credit allows it.
    pub fn read_output(&mut self) -> Option<(Stream, Vec<u8>)> {
        while self.credit_bytes > 0 {
            let index = self.readable.pop_front()?;
            let Some(pipe) = &mut self.pipes[index] else {
                continue;
            };
            let mut buffer = [0; CHUNK_BYTES];
            match pipe
                .file
                .read(&mut buffer[..self.credit_bytes.min(CHUNK_BYTES)])
            {
                Ok(length @ 1..) => {
                    self.credit_bytes -= length;
                    self.readable.push_back(index);
                    return Some((pipe.stream, buffer[..length].to_vec()));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => self.pipes[index] = None,
            }
        }
        None
    }

    pub fn on_input(&mut self, chunk: Vec<u8>) {
        self.unwritten_input.push_back(chunk);
    }

    /// Writes to the rank that reads input, and says whether that finished a chunk.
    pub fn write_input(&mut self) -> bool {
        while let Some(stdin) = &mut self.stdin
            && let Some(chunk) = self.unwritten_input.front_mut()
        {
            match stdin.write(chunk) {
                Ok(written @ 1..) if written == chunk.len() => {
                    self.unwritten_input.pop_front();
                    return true;
                }
                Ok(written @ 1..) => drop(chunk.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // This is the empty chunk that ends the input, or the rank has closed its end.
                _ => self.stdin = None,
            }
        }
        false
    }
}
