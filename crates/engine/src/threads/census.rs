//! Finds out whether any other thread of this process could still make a call, for the proof of a deadlock.
//!
//! A thread cannot if it sleeps without a time limit on a futex in the process's private memory, since only another
//! thread or a signal handler could then wake it. The threads are looked at one after the other, so that alone proves
//! nothing. But if none has run since the last census either, they were all asleep at once, and will stay so.

use std::fs;
use std::path::Path;

use nix::libc;
use rmpi_transport::UNMAP_WATCHER;

/// Signals that are no way to wake a thread for more work: the faults of a running thread, those that end a job, and the
/// two of the C library. A handler for any other might be.
const IDLE_SIGNALS: [libc::c_int; 13] = [
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGPIPE,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    32,
    33,
];

/// A sleeping thread's id, and how often it has left a core.
type Sleeper = (u64, u64);

#[derive(Default)]
pub struct Census {
    /// The other threads at the last census, if all of them slept.
    last: Option<Vec<Sleeper>>,
}

impl Census {
    /// Whether no other thread has run since the last call, or can run again.
    pub fn is_still(&mut self) -> bool {
        let last = std::mem::replace(&mut self.last, sleepers(Path::new("/proc/self")));
        last.is_some() && last == self.last
    }
}

/// The other threads of `process`, unless one may run or something cannot be read.
fn sleepers(process: &Path) -> Option<Vec<Sleeper>> {
    let mut sleepers = Vec::new();
    // `gettid` would not do, since /proc may belong to another PID namespace.
    let me = fs::read_link(process.with_file_name("thread-self")).ok()?;
    for task in fs::read_dir(process.join("task")).ok()? {
        let task = task.ok()?.path();
        if task.file_name() == me.file_name() {
            continue;
        }
        // The counts must be read after the call, to show that the thread has not run up to then.
        let call = fs::read_to_string(task.join("syscall")).ok()?;
        let status = String::from_utf8_lossy(&fs::read(task.join("status")).ok()?).into_owned();
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name));
        let number = |name: &str, radix| u64::from_str_radix(field(name)?.trim(), radix).ok();
        let has_exited = field("State:")?.trim().starts_with('Z');
        if has_exited || field("Name:")?.trim() == UNMAP_WATCHER {
            continue;
        }
        let idle_signals = IDLE_SIGNALS.iter().fold(0, |all, it| all | 1 << (it - 1));
        if number("SigCgt:", 16)? & !idle_signals != 0 || !is_private_wait(&call, process)? {
            return None;
        }
        let switches =
            number("voluntary_ctxt_switches:", 10)? + number("nonvoluntary_ctxt_switches:", 10)?;
        sleepers.push((number("Pid:", 10)?, switches));
    }
    Some(sleepers)
}

/// Whether `call`, the text of a thread's `syscall` file, is a wait without a time limit that no other process can end.
fn is_private_wait(call: &str, process: &Path) -> Option<bool> {
    let mut words = call.split_whitespace();
    if words.next()?.parse() != Ok(libc::SYS_futex) {
        return Some(false);
    }
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (address, operation) = (argument()?, argument()? as libc::c_int);
    let (_value, time_limit) = (argument()?, argument()?);
    let command = operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);
    if ![libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&command) || time_limit != 0 {
        return Some(false);
    }
    // `pthread_join` lacks the flag.
    Some(operation & libc::FUTEX_PRIVATE_FLAG != 0 || is_private_memory(address, process)?)
}

fn is_private_memory(address: u64, process: &Path) -> Option<bool> {
    let maps = fs::read(process.join("maps")).ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, rest) = rest.split_once(' ')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range
            .contains(&address)
            .then(|| rest.get(3..4) == Some("p"))
    })
}
