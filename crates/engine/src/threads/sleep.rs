//! The sleep of a thread that waits for other ranks, and the bell by which another thread of its own rank ends that.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub struct Bell(EventFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(EventFd::from_flags(flags)?))
    }

    /// Ends the sleep that listens to it, or the next one.
    pub fn ring(&self) {
        // It fails only if the count is full, and then it is ringing already.
        let _ = self.0.write(1);
    }
}

/// Sleeps until one of `descriptors` is readable, the `bell` rings, or `time` has passed. Says whether it has rung.
pub fn sleep(
    descriptors: &[RawFd],
    bell: Option<&Bell>,
    time: Option<Duration>,
) -> io::Result<bool> {
    // SAFETY: the kernel only looks at them. One that another thread closes meanwhile at most ends the sleep early.
    let borrow = |&descriptor: &RawFd| unsafe { BorrowedFd::borrow_raw(descriptor) };
    let all = bell.map(|bell| bell.0.as_fd()).into_iter();
    let all = all.chain(descriptors.iter().map(borrow));
    let mut all: Vec<_> = all.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
    match ppoll(&mut all, time.map(Into::into), None) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(bell.is_some_and(|bell| all[0].any() != Some(false) && bell.0.read().is_ok()))
}
