//! Small questions to the kernel that both ranks and agents ask.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Duration;

use mio::{Events, Poll};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::time::ClockId;
use nix::unistd::Pid;

/// The name that this node gives itself.
pub fn hostname() -> String {
    nix::unistd::gethostname().map_or_else(
        |_| "localhost".into(),
        |name| name.to_string_lossy().into_owned(),
    )
}

/// Equal for exactly those processes that can reach each other's abstract sockets, and so share memory. Containers
/// on one machine have one boot id but different network namespaces.
pub fn node_identity() -> String {
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| hostname());
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!(
        "{} {} {}",
        boot.trim(),
        namespace.display(),
        nix::unistd::geteuid()
    )
}

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> Vec<usize> {
    match sched_getaffinity(Pid::from_raw(0)) {
        Ok(set) => (0..CpuSet::count())
            .filter(|&cpu| set.is_set(cpu) == Ok(true))
            .collect(),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

/// The size of a CPU's cache of level 2 or 3, if the kernel knows it.
pub fn cache_bytes(cpu: usize, level: usize) -> Option<usize> {
    // In sysfs, index0 and index1 are the data and the instruction cache of level 1, so from 2 the index is the level.
    let file = format!("/sys/devices/system/cpu/cpu{cpu}/cache/index{level}/size");
    let text = std::fs::read_to_string(file).ok()?;
    crate::settings::size(&text).ok()
}

/// The node's monotonic clock, which all its processes share.
pub fn clock_ns() -> u64 {
    ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// How many bytes this process may lock, or `None` for any amount.
pub fn memory_lock_limit() -> Option<usize> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft as usize)
}

/// The size of a page, which may be 64 KiB.
pub fn page_bytes() -> usize {
    let bytes = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    bytes.ok().flatten().map_or(4096, |bytes| bytes as usize)
}

/// A resource limit as it was before [`raise_limit`].
#[derive(Clone, Copy)]
pub struct Limit {
    resource: Resource,
    soft: u64,
    hard: u64,
}

impl Limit {
    /// Puts the limit back. This is one system call, so a child may do it between fork and exec.
    pub fn restore(self) -> nix::Result<()> {
        setrlimit(self.resource, self.soft, self.hard)
    }
}

/// Raises a soft limit to its hard limit, and returns the limit as it was.
pub fn raise_limit(resource: Resource) -> Option<Limit> {
    let (soft, hard) = getrlimit(resource).ok()?;
    setrlimit(resource, hard, hard).ok()?;
    Some(Limit {
        resource,
        soft,
        hard,
    })
}

/// Makes reads and writes on `descriptor` return instead of waiting.
pub fn set_nonblocking(descriptor: &impl AsFd) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(descriptor, FcntlArg::F_GETFL)?);
    fcntl(descriptor, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Waits for events. A signal is not an error: it only cuts the wait short.
pub fn wait(poll: &mut Poll, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
    match poll.poll(events, timeout) {
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
        result => result,
    }
}

/// Sends `tracing` output to stderr if `RMPI_LOG` names a level, unless the program has a subscriber of its own.
pub fn start_logging() -> Result<(), String> {
    if let Some(level) = crate::settings::variable::<tracing::Level>("RMPI_LOG")? {
        let _ = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(io::stderr)
            .try_init();
    }
    Ok(())
}
