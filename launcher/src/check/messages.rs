//! Sends messages between the hosts, in a real job whose program is rmpirun itself. So its ranks choose their network
//! just as a user's would. A second launcher runs that job, with the same command line.

use std::io::{self, Write};
use std::process::{Command, ExitCode, Stdio};

use nix::sys::signal::{SigSet, Signal};
use rmpi_survey::{Depth, Survey};

use crate::args::Args;
use crate::signals;

/// Makes rmpirun a rank of that job.
pub const RANK_OPTION: &str = "--check-rank";
pub const REMEDY: &str = "Check its cable, switch port, MTU and firewall. --data-net and --device choose another network.";

/// The links between the hosts, or why the job has failed.
pub fn send() -> io::Result<Result<Survey, String>> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("--check-messages")
        .args(std::env::args_os().skip(1))
        .stdin(Stdio::null());
    // A signal now ends this launcher, and through that the other.
    SigSet::all().thread_unblock()?;
    // SAFETY: the closure does nothing.
    unsafe { signals::prepare_child(&mut command, Signal::SIGTERM, || Ok(())) };
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    // The cause is the launcher's last message.
    let cause = errors
        .rsplit("rmpirun: ")
        .next()
        .unwrap_or_default()
        .trim_end();
    Ok(serde_json::from_slice(&output.stdout).map_err(|_| cause.into()))
}

/// Keeps what `args` say of the hosts and the networks, and puts one rank on each host.
pub fn turn_into_job(args: &mut Args) -> io::Result<()> {
    args.first.command = vec![std::env::current_exe()?.into(), RANK_OPTION.into()];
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
    Ok(())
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
