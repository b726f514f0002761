//! Small questions to the kernel that both ranks and agents ask.

use std::ffi::{CStr, c_int, c_void};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::time::Duration;

use mio::{Events, Poll};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::text;

/// Gives `command` to membarrier(2), and says whether the kernel has obeyed.
pub fn membarrier(command: c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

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
    format!(
        "{} {} {}",
        kernel_identity(),
        network_namespace(),
        nix::unistd::geteuid()
    )
}

/// Equal for the processes of one running kernel.
pub fn kernel_identity() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    boot.map_or_else(|_| hostname(), |id| id.trim().into())
}

/// The number of this process's network namespace on its machine.
pub fn network_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino())
}

/// A field after the name in a process's `stat` file, by its `number` in proc(5).
pub(crate) fn stat_field(process: Pid, number: usize) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The line is "PID (NAME) STATE PARENT ...", and the name may contain anything, even parentheses.
    let (_, after_name) = stat.rsplit_once(')')?;
    Some(after_name.split_whitespace().nth(number - 3)?.into())
}

/// The parent of a process, if both exist.
pub fn parent_of(process: Pid) -> Option<Pid> {
    let parent = stat_field(process, 4)?.parse().ok()?;
    (parent > 0).then(|| Pid::from_raw(parent))
}

/// The CPU time that a process and its descendants have used, those that have ended too.
pub fn cpu_time_of_tree(process: Pid) -> Option<std::time::Duration> {
    // The kernel counts these four in hundredths of a second, whatever its own tick.
    let ticks = (14..=17).map(|field| stat_field(process, field)?.parse::<u64>().ok());
    let mut time = std::time::Duration::from_millis(10 * ticks.sum::<Option<u64>>()?);
    for task in std::fs::read_dir(format!("/proc/{process}/task")).ok()? {
        let children = std::fs::read_to_string(task.ok()?.path().join("children")).ok()?;
        for child in children.split_whitespace() {
            time += cpu_time_of_tree(Pid::from_raw(child.parse().ok()?))?;
        }
    }
    Some(time)
}

/// A process, its parent, and so on.
pub fn ancestry(process: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Some(process), |&process| parent_of(process))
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

/// The processor time that this process has used.
pub fn cpu_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID
        .now()
        .map_or(Duration::ZERO, Duration::from)
}

/// How many bytes this process may lock, or `None` for any amount.
pub fn memory_lock_limit() -> Option<usize> {
    soft_limit(Resource::RLIMIT_MEMLOCK).map(|bytes| bytes as usize)
}

/// This process's limit, if it has one.
pub fn soft_limit(resource: Resource) -> Option<u64> {
    let (soft, _) = getrlimit(resource).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

/// The text of an error, and the remedy if one of this process's limits may have caused it.
pub fn explain(error: &io::Error) -> String {
    let in_bytes = |option, resource| Some((option, text::bytes(soft_limit(resource)?)));
    let counted = |option, resource| Some((option, soft_limit(resource)?.to_string()));
    let limit = match error.raw_os_error() {
        Some(libc::EMFILE) => counted('n', Resource::RLIMIT_NOFILE),
        Some(libc::EFBIG) => in_bytes('f', Resource::RLIMIT_FSIZE),
        Some(libc::ENOMEM) => in_bytes('v', Resource::RLIMIT_AS),
        // A thread or a process could not be started.
        Some(libc::EAGAIN) => {
            in_bytes('v', Resource::RLIMIT_AS).or_else(|| counted('u', Resource::RLIMIT_NPROC))
        }
        _ => None,
    };
    match limit {
        Some((option, limit)) => format!("{error}\n  Raise `ulimit -{option}`, which is {limit}."),
        None => error.to_string(),
    }
}

/// Runs `start`, so that the threads which it starts inherit a mask that blocks every signal. Signals are the program's.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> io::Result<T> {
    let programs_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = start();
    programs_mask.thread_set_mask()?;
    Ok(started)
}

/// Loads a shared library for good, with `RTLD_LOCAL` or `RTLD_GLOBAL` as its `scope`.
pub fn load_library(name: &CStr, scope: c_int) -> Result<NonNull<c_void>, String> {
    // SAFETY: the name is a C string, and the message of `dlerror` is copied before any other call of the loader.
    unsafe {
        let library = NonNull::new(libc::dlopen(name.as_ptr(), libc::RTLD_NOW | scope));
        library.ok_or_else(|| CStr::from_ptr(libc::dlerror()).to_string_lossy().into())
    }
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
            .with_ansi(false)
            .with_writer(io::stderr)
            .try_init();
    }
    Ok(())
}

/// Whether this process has loaded a GPU's library, or can do so later because the node has the driver.
pub fn may_use_gpu() -> bool {
    const LIBRARIES: [&str; 3] = ["/libcuda", "/libamdhip64", "/libze_loader"];
    const DEVICES: [&str; 2] = ["/dev/nvidiactl", "/dev/kfd"];
    let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
    let mappings = String::from_utf8_lossy(&mappings);
    LIBRARIES.iter().any(|library| mappings.contains(library))
        || DEVICES
            .iter()
            .any(|device| std::path::Path::new(device).exists())
}
