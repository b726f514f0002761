//! Standard input, read by a thread because it may be a file or a terminal, which must stay blocking.

use std::io::{self, ErrorKind, Read};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mio::Waker;
use nix::sys::signal::{SigSet, Signal};

use crate::protocol::CHUNK_BYTES;

/// Chunks that may be on their way to the rank. This bounds memory however slowly it reads.
const WINDOW: usize = 16;

pub struct Input {
    chunks: mpsc::Receiver<Vec<u8>>,
    allowed: usize,
}

impl Input {
    pub fn start(waker: Arc<Waker>) -> io::Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            // Reading the terminal from the background then fails, instead of stopping the launcher.
            let _ = SigSet::from(Signal::SIGTTIN).thread_block();
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let length = match io::stdin().read(&mut buffer) {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::Interrupted | ErrorKind::WouldBlock
                        ) || error.raw_os_error() == Some(nix::libc::EIO) =>
                    {
                        std::thread::sleep(Duration::from_millis(100));
                        continue;
                    }
                    result => result.unwrap_or(0),
                };
                if sender.send(buffer[..length].to_vec()).is_err()
                    || waker.wake().is_err()
                    || length == 0
                {
                    return;
                }
            }
        })?;
        Ok(Self {
            chunks,
            allowed: WINDOW,
        })
    }

    /// The next chunk that may be sent. An empty one is the end.
    pub fn next(&mut self) -> Option<Vec<u8>> {
        let rest = self.allowed.checked_sub(1)?;
        self.chunks.try_recv().ok().inspect(|_| self.allowed = rest)
    }

    pub fn allow_one_more(&mut self) {
        self.allowed += 1;
    }
}
