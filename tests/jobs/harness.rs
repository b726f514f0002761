//! Starts commands, and examines what they did.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// No test takes this long unless something hangs.
const LIMIT: Duration = Duration::from_secs(600);

pub static ROOT: LazyLock<&Path> =
    LazyLock::new(|| Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());

/// The folder of the workspace's programs. `cargo test` alone does not build them all.
pub static BIN: LazyLock<PathBuf> = LazyLock::new(|| {
    if std::env::var_os("RMPI_TEST_BUILT").is_none() {
        let mut build = Command::new(env!("CARGO"));
        build
            .args([
                "build",
                "--quiet",
                "--workspace",
                "--lib",
                "--bins",
                "--examples",
            ])
            .current_dir(*ROOT);
        build
            .args(cfg!(feature = "verbs").then_some("--features=verbs"))
            .args(cfg!(feature = "simulator").then_some("--features=simulator"))
            .args((!cfg!(debug_assertions)).then_some("--release"));
        assert!(build.status().unwrap().success());
    }
    Path::new(env!("CARGO_BIN_EXE_scenario"))
        .parent()
        .unwrap()
        .into()
});

/// `line` for bash, with the workspace's programs in `PATH`, on a host of a rig or here.
pub fn shell(place: Option<(&str, &str)>, line: &str) -> Command {
    let mut command =
        Command::new(place.map_or("env".into(), |(rig, _)| ROOT.join("tests/rig").join(rig)));
    command
        .args(place.iter().flat_map(|(_, host)| ["on", host]))
        .args(["bash", "-o", "pipefail", "-c", line]);
    let path = format!(
        "{0}:{0}/examples:{1}:/usr/sbin",
        BIN.display(),
        std::env::var("PATH").unwrap()
    );
    command
        .env("PATH", path)
        .env("ROOT", *ROOT)
        .env("BIN", &*BIN)
        // Most jobs here have more ranks than the machine has CPUs.
        .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
        .env_remove("RUST_BACKTRACE")
        .current_dir("/tmp");
    command
}

/// Runs `line` here, in an empty folder.
pub fn run(line: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    Running::start(shell(None, line).current_dir(&folder)).finish()
}

/// Starts `line` here. With `exec` in front, signals go to what it runs.
pub fn start(line: &str) -> Running {
    Running::start(&mut shell(None, line))
}

/// Tests plant faults in the crowd, so only one uses it at a time.
pub fn crowd() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// The head of a rig. Tests change rigs, so only one uses each at a time.
pub struct Rig(
    &'static str,
    &'static str,
    #[allow(dead_code)] MutexGuard<'static, ()>,
);

impl Rig {
    pub fn hosts() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self(
            "hosts",
            "head",
            TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()),
        )
    }

    pub fn guests() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self(
            "guests",
            "gate",
            TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()),
        )
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut shell(Some((self.0, self.1)), line))
    }

    pub fn run(&self, line: &str) -> Finished {
        self.start(line).finish()
    }

    /// Runs `change` now, and `undo` when the result is dropped.
    pub fn with(&self, change: &str, undo: &str) -> Undo<'_> {
        let undo = Undo(self, undo.into());
        self.run(change).succeeded();
        undo
    }
}

pub struct Undo<'a>(&'a Rig, String);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        let undone = self.0.run(&self.1);
        assert!(undone.status == 0 || thread::panicking(), "{undone:#?}");
    }
}

pub struct Running {
    line: String,
    pub child: Child,
    out: Option<BufReader<ChildStdout>>,
    err: Option<JoinHandle<String>>,
}

fn drain(mut stream: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into()
    })
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (out, err) = (
            child.stdout.take().map(BufReader::new),
            child.stderr.take().map(drain),
        );
        Self {
            line: command.get_args().last().unwrap().to_string_lossy().into(),
            child,
            out,
            err,
        }
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.out.as_mut().unwrap().read_line(&mut line).unwrap();
        assert!(
            !line.is_empty(),
            "{} ended early: {}",
            self.line,
            self.err.take().unwrap().join().unwrap()
        );
        line.trim_end().into()
    }

    /// Reads a line of `ready RANK PID` from each rank, and returns the process ids in rank order.
    pub fn ready(&mut self, ranks: usize) -> Vec<i32> {
        let mut lines: Vec<Vec<i32>> = (0..ranks)
            .map(|_| {
                self.line()
                    .split(' ')
                    .skip(1)
                    .map(|word| word.parse().unwrap())
                    .collect()
            })
            .collect();
        lines.sort();
        lines.into_iter().map(|numbers| numbers[1]).collect()
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Ends its input, and waits for it.
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        self.wait()
    }

    pub fn wait(mut self) -> Finished {
        use std::os::unix::process::ExitStatusExt;
        let (out, since) = (drain(self.out.take().unwrap()), Instant::now());
        let status = loop {
            match self.child.try_wait().unwrap() {
                Some(status) => {
                    break status
                        .code()
                        .unwrap_or_else(|| 128 + status.signal().unwrap());
                }
                None => assert!(since.elapsed() < LIMIT, "{} hangs", self.line),
            }
            thread::sleep(Duration::from_millis(5));
        };
        Finished {
            line: self.line.clone(),
            status,
            out: out.join().unwrap(),
            err: self.err.take().unwrap().join().unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    #[allow(dead_code, reason = "it is for the message of a failure")]
    line: String,
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0, &[])
    }

    /// It has this status, and all of `words` on standard error.
    #[track_caller]
    pub fn exited(self, status: i32, words: &[&str]) -> Self {
        assert!(
            self.status == status && words.iter().all(|words| self.err.contains(words)),
            "expected {status} and {words:?}: {self:#?}"
        );
        self
    }

    /// The same, and the launcher has named only one cause.
    #[track_caller]
    pub fn failed(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(
            self.err
                .lines()
                .filter(|line| line.starts_with("rmpirun: "))
                .count(),
            1,
            "{self:#?}"
        );
        self.exited(status, words)
    }

    /// It succeeded, and printed these lines in any order.
    #[track_caller]
    pub fn printed(self, expected: &[&str]) -> Self {
        let (mut lines, mut expected) = (self.out.lines().collect::<Vec<_>>(), expected.to_vec());
        lines.sort();
        expected.sort();
        assert!(lines == expected, "expected {expected:?}: {self:#?}");
        self.succeeded()
    }

    /// It succeeded, and its last line is a number.
    #[track_caller]
    pub fn number(self) -> u64 {
        self.succeeded()
            .out
            .lines()
            .last()
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

/// A process's state and its parent.
pub fn process(pid: i32) -> Option<(char, i32)> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit(") ").next()?.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
        .filter(|(state, _)| !"ZX".contains(*state))
}

#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let since = Instant::now();
    while !is_true() {
        assert!(
            since.elapsed() < Duration::from_secs(60),
            "it never happens that {what}"
        );
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn all_end(pids: &[i32]) {
    eventually("all processes end", || {
        pids.iter().all(|&pid| process(pid).is_none())
    });
}

/// The mistakes that make a job of four ranks wait for ever, and what is said about each.
pub const DEADLOCKS: [(&str, &[&str]); 5] = [
    (
        "receive-first",
        &[
            "deadlock: every rank is waiting",
            "ranks 0-3  recv from own rank + 1, tag 7  tests/src/bin/scenario.rs:",
        ],
    ),
    (
        "wrong-tag",
        &[
            "recv from rank 3, tag 7",
            "ranks 1-2  barrier",
            "Rank 0 has an unmatched message from rank 3 with tag 8",
        ],
    ),
    (
        "finalize-early",
        &[
            "deadlock: rank 3 on ",
            " finalized while rank 0 still needs it",
        ],
    ),
    (
        "wrong-call",
        &[
            "mismatched collectives",
            "called barrier",
            "rank 3 called broadcast of 1 u8, root 0",
        ],
    ),
    (
        "no-root",
        &[
            "mismatched collectives",
            "called broadcast of 1 u32, root 3",
            "rank 3 called broadcast of 1 u32, root 0",
        ],
    ),
];
