//! Learns from the kernel when an address loses its pages, without patching any library.
//!
//! A mapping is registered with a `userfaultfd` in write-protect mode, though no page is ever protected. Whoever then
//! unmaps, moves or discards a part of it sleeps until the event has been read, which a thread does here. Only private
//! anonymous memory is watched: a file can be truncated under its mapping with no event.
//!
//! A mapping can have only one such descriptor, and a forked child may keep that open for ever. So there is one
//! [`Watch`] for the process, and its thread never ends.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rmpi_control::system;

use crate::progress::spawn_without_signals;

/// Changes that a cache may fall behind by before it must drop everything.
const LOG_LENGTH: usize = 1024;
/// How often to give way to a thread that is in the middle of a change, before its memory is taken for lost.
const PATIENCE: usize = 1000;

pub struct Watch {
    descriptor: OwnedFd,
    has_started: AtomicBool,
    /// Set from before an event is read, which lets its cause go on, until it is in the log.
    is_reading: AtomicBool,
    /// The latest changes, as their first address and the one after. The thread must never allocate, free or wait: the
    /// thread that it keeps asleep may hold the allocator's lock.
    log: [[AtomicUsize; 2]; LOG_LENGTH],
    logged: AtomicUsize,
}

impl Watch {
    /// The process's watch, or why it cannot have one.
    pub fn get() -> Result<&'static Self, String> {
        static WATCH: OnceLock<Result<&Watch, String>> = OnceLock::new();
        WATCH.get_or_init(Self::start).clone()
    }

    fn start() -> Result<&'static Self, String> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
        // SAFETY: the call takes only flags.
        let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })
            .map_err(|errno| {
                format!(
                    "userfaultfd is refused ({}): it needs Linux 5.19, and a seccomp profile that allows it",
                    errno.desc()
                )
            })?;
        let watch = Box::new(Self {
            // SAFETY: the descriptor is new.
            descriptor: unsafe { OwnedFd::from_raw_fd(descriptor as i32) },
            has_started: AtomicBool::new(false),
            is_reading: AtomicBool::new(false),
            log: [const { [const { AtomicUsize::new(0) }; 2] }; LOG_LENGTH],
            logged: AtomicUsize::new(0),
        });
        // The second feature stands for Linux 5.19. Before that, a store after `mprotect` could replace a pinned page.
        let features = UFFD_FEATURE_PAGEFAULT_FLAG_WP
            | UFFD_FEATURE_WP_HUGETLBFS_SHMEM
            | UFFD_FEATURE_EVENT_UNMAP
            | UFFD_FEATURE_EVENT_REMOVE
            | UFFD_FEATURE_EVENT_REMAP;
        let api = uffdio_api {
            api: 0xaa,
            features: features.into(),
            ioctls: 0,
        };
        let page = system::page_bytes();
        let own_page = (&raw const *watch).addr() / page * page;
        if watch.request(UFFDIO_API, api).is_err()
            || watch.ask(&(own_page..own_page + page)) != Err(Errno::ENOENT)
        {
            return Err(
                "this kernel's userfaultfd cannot watch anonymous memory: it needs Linux 5.19"
                    .into(),
            );
        }
        let watch: &Self = Box::leak(watch);
        spawn_without_signals("rmpi-unmaps", || watch.read_events())
            .map_err(|error| format!("cannot start a thread: {error}"))?;
        // A starting thread still uses the allocator. Acquire pairs with the Release in `read_events`.
        while !watch.has_started.load(Acquire) {
            thread::yield_now();
        }
        Ok(watch)
    }

    /// `argument` must be the struct of that request.
    fn request<T>(&self, request: u32, mut argument: T) -> nix::Result<()> {
        // SAFETY: each caller in this file passes the request's own struct, and none of those requests changes memory.
        let status =
            unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request as _, &mut argument) };
        Errno::result(status).map(drop)
    }

    fn read_events(&self) {
        // Release pairs with the Acquire in `start`.
        self.has_started.store(true, Release);
        loop {
            let mut wanted = [PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN)];
            let _ = poll(&mut wanted, PollTimeout::NONE);
            // SeqCst pairs with the load in `changes`, and keeps this store before the read.
            self.is_reading.store(true, SeqCst);
            let outcome = self.read_event();
            self.is_reading.store(false, SeqCst);
            // The program has closed the descriptor. No event can come any more, and nothing counts as watched.
            if outcome.is_err_and(|errno| !matches!(errno, Errno::EAGAIN | Errno::EINTR)) {
                return;
            }
        }
    }

    fn read_event(&self) -> nix::Result<()> {
        let mut message = [0u64; size_of::<uffd_msg>() / 8];
        if nix::unistd::read(&self.descriptor, bytemuck::bytes_of_mut(&mut message))? == 0 {
            return Err(Errno::EBADF);
        }
        let kind = message[0].to_ne_bytes()[0];
        let [_, first, second, third] = message.map(|word| word as usize);
        if u32::from(kind) == UFFD_EVENT_REMAP {
            self.append(first..first.saturating_add(third));
            self.append(second..second.saturating_add(third));
        } else {
            self.append(first..second);
        }
        Ok(())
    }

    /// Its stores pair with the loads in [`Self::changes`].
    fn append(&self, change: Range<usize>) {
        let logged = self.logged.load(Acquire);
        let [start, end] = &self.log[logged % LOG_LENGTH];
        start.store(change.start, Release);
        end.store(change.end, Release);
        self.logged.store(logged + 1, Release);
    }

    /// How many changes there have been. Acquire pairs with the Release in [`Self::append`].
    #[inline]
    pub fn logged(&self) -> usize {
        self.logged.load(Acquire)
    }

    /// Shows `each` the changes after the first `seen`, and returns how many have been seen then. Those include every
    /// change whose call had returned before this one.
    pub fn changes(&self, seen: usize, mut each: impl FnMut(Range<usize>)) -> usize {
        // SeqCst pairs with the stores in `read_events`.
        while self.is_reading.load(SeqCst) {
            thread::yield_now();
        }
        let logged = self.logged();
        for number in (seen..logged).take(LOG_LENGTH) {
            // Acquire pairs with the Release in `append`, so that the check below notices an overwritten entry.
            let [start, end] = &self.log[number % LOG_LENGTH];
            each(start.load(Acquire)..end.load(Acquire));
        }
        if self.logged() - seen >= LOG_LENGTH {
            each(0..usize::MAX);
        }
        logged
    }

    /// Makes a request that the kernel refuses for any anonymous memory, at a cost that does not grow with the range.
    /// The order of its checks tells what is wanted here: EAGAIN while an event is unread, ENOENT unless one watched
    /// mapping holds all of `pages`, and else EINVAL.
    fn ask(&self, pages: &Range<usize>) -> nix::Result<()> {
        let request = uffdio_continue {
            range: kernel_range(pages),
            mode: 0,
            mapped: 0,
        };
        self.request(UFFDIO_CONTINUE, request)
    }

    /// Whether `pages` lie in one watched mapping, and all changes to them have been read. Events alone cannot tell:
    /// `shmat` replaces a mapping with none, and a thread can map a freed address while the one that freed it still
    /// waits for its event to be read.
    pub fn is_watched(&self, pages: &Range<usize>) -> bool {
        for _ in 0..PATIENCE {
            match self.ask(pages) {
                Err(Errno::EAGAIN) => thread::yield_now(),
                answer => return answer == Err(Errno::EINVAL),
            }
        }
        false
    }

    /// Watches `mapping`, which must be a whole one unless it is watched already: watching a part would split it, and
    /// make `mremap` fail. It fails if another descriptor has the mapping.
    pub fn add(&self, mapping: &Range<usize>) -> nix::Result<()> {
        let request = uffdio_register {
            range: kernel_range(mapping),
            // UFFDIO_REGISTER_MODE_WP.
            mode: 2,
            ioctls: 0,
        };
        self.request(UFFDIO_REGISTER, request)
    }
}

fn kernel_range(range: &Range<usize>) -> uffdio_range {
    uffdio_range {
        start: range.start as u64,
        len: range.len() as u64,
    }
}

/// The mappings that hold `pages`, if all are private, anonymous and writable.
pub fn anonymous_mappings(pages: &Range<usize>) -> io::Result<Option<Vec<Range<usize>>>> {
    let maps = std::fs::read("/proc/self/maps")?;
    // A line reads "7f00-7f10 rw-p 00000000 00:00 0 [heap]": addresses, rights, offset, device, inode and name.
    let anonymous = |line: &str| {
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        (fields.next()? == "rw-p" && fields.nth(2)? == "0").then_some(start?..end?)
    };
    let mut covered = pages.start;
    let mut mappings = Vec::new();
    for mapping in String::from_utf8_lossy(&maps).lines().filter_map(anonymous) {
        if covered < pages.end && mapping.contains(&covered) {
            covered = mapping.end;
            mappings.push(mapping);
        }
    }
    Ok((covered >= pages.end).then_some(mappings))
}
