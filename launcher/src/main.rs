//! `rmpirun`: the launcher and, with `--agent`, its deputy on each node.
//!
//! To follow a launch: [`args`] are read raw and resolved into a [`plan`]; [`job`] starts an [`agent`] on each host
//! through [`remote`], and speaks [`protocol`] with it; the agent starts the ranks.

mod agent;
mod args;
mod check;
mod hosts;
mod job;
mod plan;
mod protocol;
mod remote;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::args::Args;
use crate::plan::Plan;

/// The exit status for a failure that is no rank's.
const FAILURE: u8 = 1;
/// The exit status for bad usage or input.
const USAGE: u8 = 2;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    if arguments
        .get(1)
        .is_some_and(|first| first == remote::AGENT_OPTION)
    {
        return agent::main(arguments.get(2).map(Into::into));
    }
    launch(arguments).map_or_else(
        |(status, words)| {
            let _ = writeln!(io::stderr(), "rmpirun: {words}");
            status.into()
        },
        ExitCode::from,
    )
}

fn launch(arguments: Vec<std::ffi::OsString>) -> Result<u8, (u8, String)> {
    let usage = |words: String| (USAGE, words);
    let args = Args::read(arguments).map_err(usage)?;
    rmpi_control::system::start_logging().map_err(usage)?;
    let outcome = match args.generate {
        Some(page) => page.write(&mut io::stdout()).map(|()| 0),
        None => match Plan::resolve(&args).map_err(usage)? {
            plan if args.dry_run => plan.write_placement(io::stdout().lock()).map(|()| 0),
            plan if args.check => check::run(&plan, &args),
            plan => job::run(&plan, &args),
        },
    };
    outcome.or_else(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(0),
        io::ErrorKind::InvalidInput => Err(usage(error.to_string())),
        _ => Err((FAILURE, error.to_string())),
    })
}
