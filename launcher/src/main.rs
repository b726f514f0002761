//! `rmpirun`: the launcher and, with `--agent`, its daemon on each node.
//!
//! To follow a launch: [`args`] are read raw and resolved into a [`plan`]; [`job`] starts an [`agent`] on each host
//! through [`remote`], and speaks [`protocol`] with it; the agent starts the ranks.

mod agent;
mod args;
mod check;
mod environment;
mod foreign;
mod hosts;
mod job;
mod machine;
mod pages;
mod placement;
mod plan;
mod program;
mod protocol;
mod remote;
mod signals;
mod slurm;
mod spellings;
mod status;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;
use rmpi_control::system;

use crate::args::Args;
use crate::plan::Plan;

/// The exit status for a failure that is no rank's.
const FAILURE: u8 = 1;
/// The exit status for bad usage or input.
const USAGE: u8 = 2;
/// The exit status when `--timeout` has passed, as that of timeout(1).
const TIMED_OUT: u8 = 124;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    match arguments.get(1).and_then(|first| first.to_str()) {
        Some(remote::AGENT_OPTION) => return agent::main(arguments.get(2)),
        Some(check::RANK_OPTION) => return check::rank_main(),
        _ => {}
    }
    let error = match launch(arguments) {
        Ok(status) => return status.into(),
        Err(error) => error,
    };
    let status = match error.kind() {
        // The reader has seen enough, as in `rmpirun --dry-run | head`.
        io::ErrorKind::BrokenPipe => return ExitCode::SUCCESS,
        io::ErrorKind::InvalidInput => USAGE,
        _ => FAILURE,
    };
    say(&system::explain(&error));
    status.into()
}

/// Writes a message of the launcher's own, while no job has output.
fn say(message: &str) {
    let _ = writeln!(io::stderr(), "rmpirun: {message}");
}

/// Does what the command line says, and returns the exit status.
fn launch(arguments: Vec<OsString>) -> io::Result<u8> {
    let mut args = spellings::parse(arguments).map_err(usage_error)?;
    system::start_logging().map_err(usage_error)?;
    if let Some(page) = args.generate {
        page.write(Args::command(), &mut io::stdout())?;
        return Ok(0);
    }
    if args.status {
        return status::run(args.json);
    }
    if args.check_messages {
        check::turn_into_job(&mut args);
    }
    foreign::apply_variables(&mut args).map_err(usage_error)?;
    let plan = Plan::resolve(&args).map_err(usage_error)?;
    if args.dry_run {
        plan.write_placement(io::stdout().lock())?;
        Ok(0)
    } else if args.check {
        check::run(&plan, &args)
    } else {
        job::run(&plan, &args)
    }
}

/// An error that ends the launcher with the status [`USAGE`].
fn usage_error(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Makes a usage error of a failure with the file at `path`, which the user has given to `option`.
fn file_error(option: &str, path: &Path) -> impl Fn(io::Error) -> io::Error + use<> {
    let subject = format!("{option} {}", path.display());
    move |error| usage_error(format!("{subject}: {}", system::explain(&error)))
}
