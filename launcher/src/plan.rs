//! The command line resolved: which rank goes where, how the hosts are reached, and what the ranks are started with.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rmpi_control::{settings::Settings, system, text};

use crate::args::Args;
use crate::environment::{self, Environment};
use crate::hosts::scheduler;
use crate::hosts::{self, Host, HostList};
use crate::program;
use crate::protocol::Program;
use crate::remote::Remote;

pub struct Plan {
    pub hosts: Vec<Host>,
    /// The index of each rank's host.
    pub placement: Vec<usize>,
    pub remote: Remote,
    pub program: Program,
    /// What the ranks will find in their `RMPI_*` variables.
    pub settings: Settings,
    /// This executable, which hosts are expected to have at the same path.
    pub own_path: PathBuf,
    /// The program's file, if it is to be sent.
    pub staged_program: Option<PathBuf>,
}

impl Plan {
    pub fn resolve(args: &Args) -> Result<Self, String> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let (scheduler, allocated) = scheduler::allocation(&variable).unzip();
        let list = match &args.hostfile {
            Some(path) => hosts::file::read(path)?,
            None if !args.host.is_empty() => HostList::from_option(&args.host)?,
            None => allocated.unwrap_or_else(this_machine)?,
        };
        let placement = list.place(args.ranks, args.ranks_per_node, args.map_by)?;
        if let Some(rank) = args.stdin.rank.filter(|&rank| rank >= placement.len()) {
            let size = text::counted(placement.len(), "rank");
            return Err(format!("--stdin {rank}: the job has only {size}"));
        }
        let remote = Remote::choose(args.rsh.as_deref(), scheduler)?;
        if args.stage && matches!(remote, Remote::GridEngine) {
            return Err(
                "--stage: Grid Engine's qrsh cannot carry a whole program\n  Add --rsh ssh, or use a shared folder."
                    .into(),
            );
        }
        let environment = environment::for_ranks(args, scheduler)?;
        let settings = Settings::read(&|name| {
            let value = environment.get(OsStr::new(name))?;
            Some(value.to_string_lossy().into())
        })?;
        let own_path = std::env::current_exe()
            .map_err(|error| format!("cannot find rmpirun itself: {error}"))?;
        let search_path = environment.get(OsStr::new("PATH")).cloned();
        let program = resolve_program(args, environment)?;
        let staged_program = (args.stage && !args.command.is_empty())
            .then(|| find_staged(&program, search_path.as_deref()))
            .transpose()?;
        Ok(Self {
            hosts: list.hosts,
            placement,
            remote,
            program,
            settings,
            own_path,
            staged_program,
        })
    }

    /// The output of `--dry-run`.
    pub fn write_placement(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        for (rank, &host) in self.placement.iter().enumerate() {
            writeln!(out, "rank {rank} host {}", self.hosts[host].name)?;
        }
        out.flush()
    }
}

/// This host, with a slot for each CPU that the launcher may use.
fn this_machine() -> Result<HostList, String> {
    let mut list = HostList::default();
    list.add(
        Host::named(system::hostname()),
        system::allowed_cpus().len(),
        None,
    )?;
    Ok(list)
}

fn resolve_program(args: &Args, environment: Environment) -> Result<Program, String> {
    let here = std::env::current_dir()
        .map_err(|error| format!("cannot tell the working directory: {error}"))?;
    let starts_second_program =
        |pair: &[OsString]| pair[0] == ":" && (pair[1] == "-n" || pair[1] == "-np");
    if args.command.windows(2).any(starts_second_program) {
        return Err(
            "a job has one program, so `: -n` does not work\n  Start a script that chooses by $RMPI_RANK.".into()
        );
    }
    let mut command = args.command.iter().cloned();
    let mut path = PathBuf::from(command.next().unwrap_or_default());
    // A relative path that exists from the launcher's directory means that file, whatever --wdir says.
    if program::has_slash(&path) && path.exists() {
        path = std::path::absolute(&path).unwrap_or(path);
    }
    let wdir = args
        .wdir
        .as_ref()
        .map_or(here.clone(), |wdir| here.join(wdir));
    Ok(Program {
        path: path.into(),
        arguments: command.collect(),
        environment: environment.into_iter().collect(),
        wdir: wdir.into(),
        is_wdir_required: args.wdir.is_some(),
    })
}

/// The file on this machine that `--stage` is to send.
fn find_staged(program: &Program, search_path: Option<&OsStr>) -> Result<PathBuf, String> {
    let path = Path::new(&program.path);
    program::find(path, search_path, Path::new(&program.wdir))
        .ok_or_else(|| format!("--stage: cannot find {} here", path.display()))
}
