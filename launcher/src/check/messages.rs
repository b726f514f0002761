//! Sends messages between the hosts, in a real job whose program is rmpirun itself. So its ranks choose their network
//! just as a user's would. A second launcher runs that job, with the same options.

use std::io::{self, Write};
use std::process::{Command, ExitCode, Stdio};

use nix::sys::signal::{SigSet, Signal};
use rmpi_survey::{Depth, Survey};

use crate::args::Args;
use crate::hosts::Host;
use crate::signals;

/// Makes rmpirun a rank of that job.
pub const RANK_OPTION: &str = "--check-rank";
pub const REMEDY: &str = "Check its cable, switch port, MTU and firewall. --data-net and --device choose another network.";

/// The links between the hosts, or why the job has failed.
pub fn send(hosts: &[&Host]) -> io::Result<Result<Survey, String>> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("--check-messages")
        .args(std::env::args_os().skip(1))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    // A signal now ends this launcher, and through that the other.
    SigSet::all().thread_unblock()?;
    // SAFETY: the closure does nothing.
    unsafe { signals::prepare_child(&mut command, Signal::SIGTERM, || Ok(())) };
    let mut child = command.spawn()?;
    // The user's host file may be a pipe, which cannot be read twice.
    let host_file: String = hosts.iter().copied().map(host_line).collect();
    if let Some(mut input) = child.stdin.take() {
        // If the other launcher has failed, it says why.
        let _ = input.write_all(host_file.as_bytes());
    }
    let output = child.wait_with_output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    // The cause is the launcher's last message.
    let cause = errors
        .rsplit("rmpirun: ")
        .next()
        .unwrap_or_default()
        .trim_end();
    Ok(serde_json::from_slice(&output.stdout).map_err(|_| cause.into()))
}

fn host_line(Host { name, user, port }: &Host) -> String {
    let user = user
        .as_ref()
        .map_or(String::new(), |it| format!(" user={it}"));
    let port = port.map_or(String::new(), |it| format!(" port={it}"));
    format!("{name}{user}{port}\n")
}

/// Keeps what `args` say of the networks, and puts one rank on each host that [`send`] lists.
pub fn turn_into_job(args: &mut Args) {
    // A rank starts as a child of its agent, wherever that host has rmpirun.
    args.first.command = vec!["/proc/self/exe".into(), RANK_OPTION.into()];
    args.first.host.clear();
    args.first.hostfile = Some("/dev/stdin".into());
    args.first.ranks = None;
    args.ranks_per_node = Some(1);
    args.oversubscribe = true;
    args.debug.clear();
    for option in [
        &mut args.check,
        &mut args.json,
        &mut args.report,
        &mut args.tag_output,
        &mut args.timestamp_output,
    ] {
        *option = false;
    }
    args.output_dir = None;
    args.trace = None;
}

pub fn rank_main() -> ExitCode {
    let surveyed = rmpi::run(|world| {
        let survey = rmpi_survey::run(world, Depth::Reach, drop)?;
        if world.rank() == 0 {
            writeln!(io::stdout(), "{}", serde_json::json!(survey))?;
        }
        Ok::<(), rmpi::Error>(())
    });
    // The launcher says why.
    surveyed.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
