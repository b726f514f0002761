//! Another process's memory, through `process_vm_readv` and `process_vm_writev`.
//!
//! In another PID namespace, or once a rank has died, its process id may be a stranger's. So each rank keeps a PID
//! cookie: a random number at a known address, which must be found there before the id is trusted.

use nix::errno::Errno;
use nix::libc::{self, iovec};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::span::SpanMut;
use crate::tuning::MAX_READ_BYTES;

/// This rank's PID cookie, at an address that stays.
pub struct Cookie(Box<u64>);

/// How to find a rank's memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Process {
    pub(super) pid: i32,
    pub(super) cookie: u64,
    cookie_address: u64,
}

impl Cookie {
    pub fn new(random: u64) -> Self {
        Self(Box::new(random))
    }

    pub fn process(&self) -> Process {
        Process {
            pid: Pid::this().as_raw(),
            cookie: *self.0,
            cookie_address: (&raw const *self.0).expose_provenance() as u64,
        }
    }
}

impl Process {
    /// Fills `target` from the process's `address` on, and says whether all of it came.
    pub fn read(&self, address: u64, target: SpanMut) -> bool {
        let own = target.as_ptr().expose_provenance() as u64;
        // SAFETY: the span is writable, and the kernel checks the other side.
        in_parts(own, address, target.len(), |own, theirs| unsafe {
            libc::process_vm_readv(self.pid, own, 1, theirs, 1, 0)
        })
    }

    /// Copies from this process's address `source` to the other's `target`, and says whether all of it went.
    ///
    /// # Safety
    /// The other process, which may be this one, must have given up `target` for the length of the call.
    pub unsafe fn write(&self, source: u64, target: u64, bytes: usize) -> bool {
        // SAFETY: the caller's. The kernel checks that both sides are mapped.
        in_parts(source, target, bytes, |own, theirs| unsafe {
            libc::process_vm_writev(self.pid, own, 1, theirs, 1, 0)
        })
    }

    pub fn has_cookie(&self) -> bool {
        let mut found = [!self.cookie];
        // SAFETY: the span is not used after the call.
        self.read(self.cookie_address, unsafe { SpanMut::of(&mut found) }) && found == [self.cookie]
    }

    pub fn is_gone(&self) -> bool {
        nix::sys::signal::kill(Pid::from_raw(self.pid), None) == Err(Errno::ESRCH)
    }
}

/// Copies in parts of [`MAX_READ_BYTES`], since the kernel cuts one call short at 2 GiB.
fn in_parts(own: u64, theirs: u64, bytes: usize, call: impl Fn(&iovec, &iovec) -> isize) -> bool {
    (0..bytes).step_by(MAX_READ_BYTES).all(|offset| {
        let iov_len = MAX_READ_BYTES.min(bytes - offset);
        let at = |start: u64| iovec {
            iov_base: std::ptr::with_exposed_provenance_mut((start as usize).wrapping_add(offset)),
            iov_len,
        };
        call(&at(own), &at(theirs)) == iov_len as isize
    })
}
