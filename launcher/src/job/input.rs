//! Standard input, read by a thread because it may be a file or a terminal, which must stay blocking.

use std::io::{self, ErrorKind, Read};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mio::Waker;
use nix::sys::signal::{SigSet, Signal};

use crate::protocol::CHUNK_BYTES;

/// Chunks that may be on their way to the rank. This bounds memory however slowly it reads.
const ALLOWANCE_CHUNKS: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Input {
    chunks: mpsc::Receiver<Vec<u8>>,
    credit_chunks: usize,
}

impl Input {
    /// Starts the thread, which uses `waker` whenever it has read a chunk.
    pub fn start(waker: Arc<Waker>) -> io::Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            // With SIGTTIN blocked, reading the terminal from the background gives EIO, and does not stop the launcher.
            let _ = SigSet::from(Signal::SIGTTIN).thread_block();
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let length = read_stdin(&mut buffer);
                let is_delivered =
                    sender.send(buffer[..length].to_vec()).is_ok() && waker.wake().is_ok();
                if !is_delivered || length == 0 {
                    return;
                }
            }
        })?;
        Ok(Self {
            chunks,
            credit_chunks: ALLOWANCE_CHUNKS,
        })
    }

    /// The next chunk that may be sent. An empty one is the end.
    pub fn next(&mut self) -> Option<Vec<u8>> {
        if self.credit_chunks == 0 {
            return None;
        }
        let chunk = self.chunks.try_recv().ok()?;
        self.credit_chunks -= 1;
        Some(chunk)
    }

    /// Notes that the rank has taken a chunk.
    pub fn on_credit(&mut self) {
        self.credit_chunks += 1;
    }
}

/// Waits for some input, and returns its length. A lasting error counts as the end.
fn read_stdin(buffer: &mut [u8]) -> usize {
    let is_temporary = |error: &io::Error| {
        let is_in_background = error.raw_os_error() == Some(nix::libc::EIO);
        is_in_background || matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
    };
    loop {
        match io::stdin().read(buffer) {
            Err(error) if is_temporary(&error) => std::thread::sleep(RETRY_PAUSE),
            result => return result.unwrap_or(0),
        }
    }
}
