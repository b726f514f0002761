//! An eventfd, which any number of threads can watch edge-triggered.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use nix::errno::Errno;
use nix::libc;

pub struct Wakeup(File);

impl Wakeup {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointers, and nothing else owns the descriptor that it returns.
        unsafe {
            let descriptor = Errno::result(libc::eventfd(0, libc::EFD_CLOEXEC))?;
            Ok(Self(File::from_raw_fd(descriptor)))
        }
    }

    pub fn wake(&self) {
        // Writing to an eventfd cannot fail.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    /// Blocks until there has been a `wake` since the last `wait`.
    pub fn wait(&self) -> io::Result<()> {
        (&self.0).read_exact(&mut [0; 8])
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
