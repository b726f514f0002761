//! The command that starts an agent on a host. Only rmpirun's own path passes through a shell; all that the user gave
//! goes down the agent's standard input.

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use rmpi_control::system;

use crate::hosts::{Host, scheduler::Scheduler};
use crate::slurm::Slurm;

pub const AGENT_OPTION: &str = "--agent";
/// Follows that, for an agent that is to read an [`Invitation`](crate::protocol::Invitation).
pub const CALL_BACK_OPTION: &str = "--call-back";
/// The exit status of [`FIND`] when the host has no rmpirun.
pub const NOT_FOUND: i32 = 127;

/// Runs the rmpirun at the path `$0`, or else the one in the host's `PATH`.
const FIND: &str = r#"test -x "$0" && exec "$0" --agent; exec rmpirun --agent"#;
/// The same for an agent that calls back. Any output tells the launcher that it will not.
const FIND_AND_CALL_BACK: &str = r#"test -x "$0" && exec "$0" --agent --call-back; command -v rmpirun >/dev/null || echo; exec rmpirun --agent --call-back"#;
/// Reads `$0` bytes of rmpirun from standard input, and runs them. Nothing more is sent until the agent has spoken,
/// so `head` cannot read too far.
const STAGE: &str = r#"d=$(mktemp -d "${TMPDIR:-/tmp}/rmpi.XXXXXX") || exit; trap 'rm -rf "$d"' EXIT; trap exit HUP INT TERM PIPE; head -c "$0" >"$d/rmpirun" && chmod u+x "$d/rmpirun" && "$d/rmpirun" --agent "$d""#;

pub enum Remote {
    /// A command that takes a host and a line for its shell, as ssh does.
    Shell(Vec<String>),
    Slurm(Slurm),
    GridEngine,
}

impl Remote {
    pub fn choose(rsh: Option<&str>, scheduler: Option<Scheduler>) -> Result<Self, String> {
        match (rsh, scheduler) {
            // A path with spaces in it needs no quotes.
            (Some(rsh), _) if Path::new(rsh).is_file() => Ok(Self::Shell(vec![rsh.into()])),
            (Some(rsh), _) => match shlex::split(rsh) {
                Some(words) if !words.is_empty() => Ok(Self::Shell(words)),
                _ => Err(format!("--rsh {rsh:?} is not a command")),
            },
            (None, Some(Scheduler::Slurm)) => Ok(Self::Slurm(Slurm::new()?)),
            (None, Some(Scheduler::GridEngine)) => Ok(Self::GridEngine),
            (None, _) => Ok(Self::Shell(vec!["ssh".into()])),
        }
    }

    /// Whether `host` plainly is this machine, so that its agent needs no login. Any other name for this machine is
    /// found out from the agent's hello.
    pub fn is_here(&self, host: &Host) -> bool {
        if host.user.is_some() || host.port.is_some() {
            return false;
        }
        let is_loopback = host.name == "localhost"
            || host.name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
        let full_name = system::hostname();
        let short_name = full_name.split('.').next().unwrap_or_default();
        let is_own_name = host.name.eq_ignore_ascii_case(&full_name)
            || host.name.eq_ignore_ascii_case(short_name);
        // Under Slurm even this node's agent goes through srun: the launcher itself may have only some of the CPUs
        // that were allocated here.
        is_loopback || (is_own_name && !matches!(self, Self::Slurm(_)))
    }

    /// With `staged_bytes`, the command first reads that much of rmpirun from its standard input.
    pub fn command(&self, host: &Host, own_path: &Path, staged_bytes: Option<usize>) -> Command {
        if self.is_here(host) {
            let mut command = Command::new(own_path);
            command.arg(AGENT_OPTION);
            return command;
        }
        let on_host = match staged_bytes {
            Some(bytes) => sh(STAGE, bytes.to_string().into()),
            None => sh(FIND, own_path.into()),
        };
        match self {
            Self::Slurm(slurm) => slurm.step_on(host, &on_host),
            Self::GridEngine => qrsh(host, &on_host),
            Self::Shell(words) => remote_shell(words, host, &on_host),
        }
    }
}

/// What each task of a Slurm job step runs.
pub fn calling_agent(own_path: &Path) -> [OsString; 4] {
    sh(FIND_AND_CALL_BACK, own_path.into())
}

/// Whether what ssh has printed means that a server dropped the connection before the login, as sshd does to some of
/// those past its `MaxStartups`. Newer clients say only that the connection was closed.
pub fn was_dropped(printed: &str) -> bool {
    [
        "_exchange_identification",
        "banner exchange",
        "Connection reset by",
        "Connection closed by",
    ]
    .iter()
    .any(|words| printed.contains(words))
}

/// The command that runs `script` with `argument` as its `$0`.
fn sh(script: &str, argument: OsString) -> [OsString; 4] {
    ["/bin/sh".into(), "-c".into(), script.into(), argument]
}

fn qrsh(host: &Host, on_host: &[OsString]) -> Command {
    let mut command = Command::new("qrsh");
    // qrsh joins its arguments into a line for the user's shell, so they need quotes.
    command
        .args(["-inherit", &host.name])
        .arg(shell_line(on_host));
    command
}

fn remote_shell(words: &[String], host: &Host, on_host: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    if Path::new(&words[0]).ends_with("ssh") {
        // No terminal, no X11 and no prompt. Key checking stays as the user has set it.
        command.args(["-T", "-x", "-o", "BatchMode=yes"]);
        // ssh refuses a command if the user's configuration has one too.
        command.args(["-o", "RemoteCommand=none"]);
    }
    if let Some(user) = &host.user {
        command.args(["-l", user]);
    }
    if let Some(port) = host.port {
        command.args(["-p", &port.to_string()]);
    }
    command.arg(&host.name).arg(shell_line(on_host));
    command
}

/// Quotes so that sh, tcsh and fish all read the same words.
fn shell_line(words: &[OsString]) -> OsString {
    let mut line = b"exec".to_vec();
    for word in words {
        line.extend(b" '");
        for &byte in word.as_bytes() {
            match byte {
                b'\'' | b'!' | b'\\' => line.extend([b'\'', b'\\', byte, b'\'']),
                _ => line.push(byte),
            }
        }
        line.push(b'\'');
    }
    OsString::from_vec(line)
}
