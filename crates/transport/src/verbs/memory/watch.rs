//! Learns from the kernel when an address loses its pages.
//!
//! A mapping is registered with a `userfaultfd` in write-protect mode, though no page is ever protected. Whoever then
//! unmaps, moves or discards a part of it sleeps until the event has been read, which a thread does here. Only private
//! anonymous memory is watched: a file can be truncated under its mapping with no event. The few calls that cause no
//! event for such memory have [`wrappers`].
//!
//! A mapping can have only one such descriptor, so the caches of a process share one [`Watch`]. It ends with the last.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};
use nix::errno::Errno;
use nix::libc;
use rmpi_control::system;
use rustix::event::{PollFd, PollFlags, poll};

use super::changes::CHANGES;
use super::{mappings, wrappers};

/// How often to give way to a thread that is in the middle of a change, before its memory is taken for lost.
const PATIENCE: usize = 1000;

/// The second came with the kernels that keep a pinned page in place. Before, a store after `mprotect` could replace it.
const FEATURES: u32 = UFFD_FEATURE_PAGEFAULT_FLAG_WP
    | UFFD_FEATURE_WP_HUGETLBFS_SHMEM
    | UFFD_FEATURE_EVENT_UNMAP
    | UFFD_FEATURE_EVENT_REMOVE
    | UFFD_FEATURE_EVENT_REMAP;

const KERNELS: &str = "Linux has it from 5.19 on x86-64 and 6.10 on AArch64, and so has RHEL 9.5";

pub struct Watch {
    events: Arc<Events>,
    /// A byte ends the thread. Closing the pipe would not, while a forked child has it open.
    stop: PipeWriter,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

/// What the thread shares.
struct Events {
    descriptor: OwnedFd,
    stop: PipeReader,
    has_started: AtomicBool,
    /// Set from before an event is read, which lets its cause go on, until it is in the log.
    is_reading: AtomicBool,
}

impl Watch {
    /// The process's watch, or why it cannot have one.
    pub fn get() -> Result<Arc<Self>, String> {
        static SHARED: Mutex<Weak<Watch>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(watch) = shared.upgrade() {
            return Ok(watch);
        }
        let watch = Arc::new(Self::start()?);
        *shared = Arc::downgrade(&watch);
        Ok(watch)
    }

    fn start() -> Result<Self, String> {
        let descriptor = open()?;
        wrappers::install()?;
        Self::spawn(descriptor).map_err(|error| format!("cannot start a thread: {error}"))
    }

    fn spawn(descriptor: OwnedFd) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        let events = Arc::new(Events {
            descriptor,
            stop: stopped,
            has_started: AtomicBool::new(false),
            is_reading: AtomicBool::new(false),
        });
        let theirs = events.clone();
        let builder = thread::Builder::new().name(crate::UNMAP_WATCHER.into());
        let thread = system::without_signals(|| builder.spawn(move || theirs.read_all()))??;
        // A starting thread still uses the allocator. Acquire pairs with the Release in `read_all`.
        while !events.has_started.load(Acquire) {
            thread::yield_now();
        }
        Ok(Self {
            events,
            stop,
            thread: Some(thread),
            process: std::process::id(),
        })
    }

    /// Waits until the log has every change whose call had returned before this one.
    pub fn await_log(&self) {
        // SeqCst pairs with the stores in `read_all`.
        while self.events.is_reading.load(SeqCst) {
            thread::yield_now();
        }
    }

    /// Whether `pages` lie in one watched mapping, and all changes to them have been read. Events alone cannot tell: a
    /// thread can map a freed address while the one that freed it still waits for its event to be read.
    pub fn is_watched(&self, pages: &Range<usize>) -> bool {
        for _ in 0..PATIENCE {
            match ask(&self.events.descriptor, pages) {
                Err(Errno::EAGAIN) => thread::yield_now(),
                answer => return answer == Err(Errno::EINVAL),
            }
        }
        false
    }

    /// Watches `mapping`, which should be a whole one unless it is watched already: watching a part splits it, and
    /// `realloc` then copies it. It fails if another descriptor has the mapping.
    pub fn add(&self, mapping: &Range<usize>) -> nix::Result<()> {
        let mut argument = uffdio_register {
            range: kernel_range(mapping),
            // UFFDIO_REGISTER_MODE_WP.
            mode: 2,
            ioctls: 0,
        };
        request(&self.events.descriptor, UFFDIO_REGISTER, &mut argument)
    }

    /// Stops watching each mapping that it finds, and says whether there was one.
    fn remove_mappings(&self) -> bool {
        let mut has_found = false;
        for mapping in mappings::all().into_iter().flatten() {
            // Adding fails for a mapping of the program's own descriptor, which some kernels would let this one remove.
            if mapping.is_anonymous
                && self.is_watched(&mapping.pages)
                && self.add(&mapping.pages).is_ok()
            {
                let mut range = kernel_range(&mapping.pages);
                has_found |=
                    request(&self.events.descriptor, UFFDIO_UNREGISTER, &mut range).is_ok();
            }
        }
        has_found
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child has no thread, and its descriptors stand for the parent's watch.
        if std::process::id() != self.process {
            return std::mem::forget(thread);
        }
        // Closing the descriptor ends the watch only if no forked child has it open. With no thread to read the event, the
        // next `munmap` would then sleep until the child ends. Other threads may move a mapping past a search.
        for _ in 0..PATIENCE {
            let before = CHANGES.end();
            let has_found = self.remove_mappings();
            self.await_log();
            if !has_found && CHANGES.end() == before {
                break;
            }
        }
        if let (Ok(()), Some(thread)) = (self.stop.write_all(&[0]), thread) {
            let _ = thread.join();
        }
    }
}

impl Events {
    /// The thread's body. It must take no lock that a sleeping thread could hold. So it does not allocate, and calls nothing
    /// in the C library: I/O tracers wrap `read` and `poll` with a lock.
    fn read_all(&self) {
        // Release pairs with the Acquire in `spawn`.
        self.has_started.store(true, Release);
        loop {
            let mut wanted = [
                PollFd::new(&self.descriptor, PollFlags::IN),
                PollFd::new(&self.stop, PollFlags::IN),
            ];
            let _ = poll(&mut wanted, None);
            // SeqCst pairs with the load in `await_log`, and keeps this store before the read.
            self.is_reading.store(true, SeqCst);
            let outcome = self.read_one();
            self.is_reading.store(false, SeqCst);
            match outcome {
                Ok(()) | Err(rustix::io::Errno::INTR) => {}
                Err(rustix::io::Errno::AGAIN) if wanted[1].revents().is_empty() => {}
                // Or the program has closed the descriptor. Then no event can come, and nothing counts as watched.
                Err(_) => return,
            }
        }
    }

    fn read_one(&self) -> rustix::io::Result<()> {
        let mut message = [0u64; size_of::<uffd_msg>() / 8];
        if rustix::io::read(&self.descriptor, bytemuck::bytes_of_mut(&mut message))? == 0 {
            return Err(rustix::io::Errno::BADF);
        }
        let kind = message[0].to_ne_bytes()[0];
        let [_, first, second, third] = message.map(|word| word as usize);
        if u32::from(kind) == UFFD_EVENT_REMAP {
            CHANGES.append(first..first.saturating_add(third));
            CHANGES.append(second..second.saturating_add(third));
        } else {
            CHANGES.append(first..second);
        }
        Ok(())
    }
}

/// A `userfaultfd` that has all that is needed, whatever the kernel's version number.
fn open() -> Result<OwnedFd, String> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
    let lacking = || format!("this kernel's userfaultfd cannot watch memory: {KERNELS}");
    // SAFETY: the call takes only flags.
    let descriptor = match Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) }) {
        // SAFETY: the descriptor is new.
        Ok(descriptor) => unsafe { OwnedFd::from_raw_fd(descriptor as i32) },
        Err(Errno::EINVAL) => return Err(lacking()),
        Err(errno) => {
            return Err(format!(
                "userfaultfd is refused ({}): it needs a kernel that has it, and a seccomp profile that allows it",
                errno.desc()
            ));
        }
    };
    let mut api = uffdio_api {
        api: 0xaa,
        features: FEATURES.into(),
        ioctls: 0,
    };
    let page = system::page_bytes();
    // Nobody watches the page of a function.
    let code = (open as *const ()).addr() / page * page;
    // Older kernels leave a feature out of their reply, and do not fail.
    let is_able = request(&descriptor, UFFDIO_API, &mut api).is_ok()
        && api.features as u32 & FEATURES == FEATURES
        && ask(&descriptor, &(code..code + page)) == Err(Errno::ENOENT);
    is_able.then_some(descriptor).ok_or_else(lacking)
}

/// `argument` must be the struct of that request.
fn request<T>(descriptor: &OwnedFd, request: u32, argument: &mut T) -> nix::Result<()> {
    // SAFETY: each caller in this file passes the request's own struct, and none of those requests changes memory.
    let status = unsafe { libc::ioctl(descriptor.as_raw_fd(), request as _, argument) };
    Errno::result(status).map(drop)
}

/// Makes a request that the kernel refuses for any anonymous memory, at a cost that does not grow with the range. The order
/// of its checks tells what is wanted here: EAGAIN while an event is unread, ENOENT unless one watched mapping holds all of
/// `pages`, and else EINVAL.
fn ask(descriptor: &OwnedFd, pages: &Range<usize>) -> nix::Result<()> {
    let mut argument = uffdio_continue {
        range: kernel_range(pages),
        mode: 0,
        mapped: 0,
    };
    request(descriptor, UFFDIO_CONTINUE, &mut argument)
}

fn kernel_range(range: &Range<usize>) -> uffdio_range {
    uffdio_range {
        start: range.start as u64,
        len: range.len() as u64,
    }
}
