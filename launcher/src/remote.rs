//! The command that starts an agent on a host. Only rmpirun's own path passes through a shell; all that the user gave
//! goes down the agent's standard input.

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use rmpi_control::system;

use crate::hosts::{Host, scheduler::Scheduler};

pub const AGENT_OPTION: &str = "--agent";
/// The exit status of [`FIND`] when the host has no rmpirun.
pub const NOT_FOUND: i32 = 127;

/// Runs the rmpirun at the path `$0`, or else the one in the host's `PATH`.
const FIND: &str = r#"test -x "$0" && exec "$0" --agent; exec rmpirun --agent"#;
/// Reads `$0` bytes of rmpirun from standard input, and runs them. Nothing more is sent until the agent has spoken,
/// so `head` cannot read too far.
const STAGE: &str = r#"d=$(mktemp -d "${TMPDIR:-/tmp}/rmpi.XXXXXX") || exit; trap 'rm -rf "$d"' EXIT; trap exit HUP INT TERM PIPE; head -c "$0" >"$d/rmpirun" && chmod u+x "$d/rmpirun" && "$d/rmpirun" --agent "$d""#;

pub enum Remote {
    /// A command that takes a host and a line for its shell, as ssh does.
    Shell(Vec<String>),
    Slurm,
    GridEngine,
}

impl Remote {
    pub fn choose(rsh: Option<&str>, scheduler: Option<Scheduler>) -> Result<Self, String> {
        Ok(match (rsh, scheduler) {
            (Some(rsh), _) if Path::new(rsh).is_file() => Self::Shell(vec![rsh.into()]),
            (Some(rsh), _) => Self::Shell(
                shlex::split(rsh)
                    .filter(|words| !words.is_empty())
                    .ok_or(format!("--rsh {rsh:?} is not a command"))?,
            ),
            (None, Some(Scheduler::Slurm)) => Self::Slurm,
            (None, Some(Scheduler::GridEngine)) => Self::GridEngine,
            (None, _) => Self::Shell(vec!["ssh".into()]),
        })
    }

    /// Whether `host` plainly is this machine. Any other name for it is found out by the handshake.
    pub fn is_here(&self, host: &Host) -> bool {
        let own = system::hostname();
        let is_own_name = [&*own, own.split('.').next().unwrap_or_default()]
            .iter()
            .any(|own| own.eq_ignore_ascii_case(&host.name));
        let is_loopback = host.name == "localhost"
            || host.name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
        // Only a step of its own has all that Slurm allocated on a node.
        host.user.is_none()
            && host.port.is_none()
            && (is_loopback || is_own_name && !matches!(self, Self::Slurm))
    }

    /// With `staged_bytes`, the command first reads that much of rmpirun.
    pub fn command(&self, host: &Host, own_path: &Path, staged_bytes: Option<usize>) -> Command {
        let command_of = |words: &[&str]| {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]);
            command
        };
        let (script, argument) = staged_bytes.map_or((FIND, own_path.into()), |bytes| {
            (STAGE, OsString::from(bytes.to_string()))
        });
        let on_host: [OsString; 4] = ["/bin/sh".into(), "-c".into(), script.into(), argument];
        let mut command;
        match self {
            _ if self.is_here(host) => {
                command = Command::new(own_path);
                command.arg(AGENT_OPTION);
            }
            Self::Slurm => {
                command = command_of(&[
                    "srun",
                    "-N1",
                    "-n1",
                    "-w",
                    &host.name,
                    "--overlap",
                    "--whole",
                    "--cpu-bind=none",
                    "--unbuffered",
                    "--mpi=none",
                ]);
                command
                    .env_remove("SRUN_CPUS_PER_TASK")
                    .env_remove("SLURM_NTASKS_PER_NODE")
                    .env_remove("SLURM_LABELIO")
                    .args(on_host);
            }
            Self::GridEngine => {
                // qrsh joins its arguments into a line for the user's shell.
                command = command_of(&["qrsh", "-inherit", &host.name]);
                command.arg(shell_line(&on_host));
            }
            Self::Shell(words) => {
                command = command_of(&words.iter().map(String::as_str).collect::<Vec<_>>());
                if Path::new(&words[0])
                    .file_name()
                    .is_some_and(|name| name == "ssh")
                {
                    // No prompt and no terminal. Key checking stays as the user has set it.
                    command.args(["-T", "-x", "-o", "BatchMode=yes"]);
                }
                command.args(host.user.iter().flat_map(|user| ["-l", user]));
                command.args(
                    host.port
                        .iter()
                        .flat_map(|port| ["-p".into(), port.to_string()]),
                );
                command.arg(&host.name).arg(shell_line(&on_host));
            }
        }
        command
    }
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
