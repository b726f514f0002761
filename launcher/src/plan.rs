//! The command line resolved: which rank goes where, how the hosts are reached, and what the ranks are started with.

use std::ffi::OsStr;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rmpi_control::settings::Settings;

use crate::args::{Args, BindTo, MapBy, Part};
use crate::environment;
use crate::hosts::scheduler;
use crate::machine::Machine;
use crate::placement::{Placement, Placer};
use crate::program;
use crate::protocol::{Binding, Domain, Environment, Extent, Program};
use crate::remote::Remote;

pub struct Plan {
    pub placer: Placer,
    /// If that depends on the hosts' hardware, this assumes that they are like this machine.
    pub placement: Placement,
    pub binding: Binding,
    pub remote: Remote,
    pub programs: Vec<Program>,
    pub environment: Environment,
    /// What the ranks will find in their `RMPI_*` variables.
    pub settings: Settings,
    /// This executable, which hosts are expected to have at the same path.
    pub own_path: PathBuf,
    /// The programs' files, if they are to be sent.
    pub staged_programs: Vec<PathBuf>,
}

impl Plan {
    pub fn resolve(args: &Args) -> Result<Self, String> {
        let (scheduler, allocated) = scheduler::allocation(&environment::variable).unzip();
        let binding = binding(args);
        let placer = Placer::new(args, binding, allocated)?;
        let own_size = placer.needs_sizes().then(|| Machine::read().size());
        let placement = placer.place(&|_| own_size)?;
        let remote = Remote::choose(args.rsh.as_deref(), scheduler)?;
        if args.stage && matches!(remote, Remote::GridEngine) {
            return Err(
                "--stage: Grid Engine's qrsh cannot carry a whole program\n  Add --rsh ssh, or use a shared folder."
                    .into(),
            );
        }
        let environment = environment::for_job(args, scheduler)?;
        let settings = Settings::read(&|name| {
            let value = environment.get(OsStr::new(name))?;
            Some(value.to_string_lossy().into())
        })?;
        let own_path = std::env::current_exe()
            .map_err(|error| format!("cannot find rmpirun itself: {error}"))?;
        let programs: Vec<Program> = args
            .parts()
            .map(resolve_program)
            .collect::<Result<_, _>>()?;
        let staged_programs = programs
            .iter()
            .filter(|program| args.stage && !program.path.is_empty())
            .map(|program| find_staged(program, &environment))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            placer,
            placement,
            binding,
            remote,
            programs,
            environment,
            settings,
            own_path,
            staged_programs,
        })
    }

    /// The output of `--dry-run`.
    pub fn write_placement(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        for (rank, &host) in self.placement.hosts.iter().enumerate() {
            writeln!(out, "rank {rank} host {}", self.placer.hosts[host].name)?;
        }
        out.flush()
    }
}

fn binding(args: &Args) -> Binding {
    let extent = match args.bind_to {
        BindTo::Auto if args.cpus_per_rank.is_none() => Extent::Share,
        BindTo::Auto | BindTo::Core | BindTo::Hwthread => Extent::Cores,
        BindTo::Socket => Extent::Domain(Domain::Socket),
        BindTo::Numa => Extent::Domain(Domain::Numa),
        BindTo::L3 => Extent::Domain(Domain::L3),
        BindTo::None => Extent::Unbound,
    };
    let dealing = match (args.ranks_per_domain(), args.map_by) {
        (Some(dealing), _) => Some(dealing),
        (_, MapBy::Socket) => Some((Domain::Socket, 1)),
        (_, MapBy::Numa) => Some((Domain::Numa, 1)),
        (_, MapBy::L3) => Some((Domain::L3, 1)),
        (_, MapBy::Slot | MapBy::Node) => None,
    };
    Binding {
        extent,
        cores_per_rank: args.cpus_per_rank.unwrap_or(1),
        dealing,
        counts_threads: args.use_hwthread_cpus || args.bind_to == BindTo::Hwthread,
        may_oversubscribe: args.oversubscribe,
    }
}

fn resolve_program(part: &Part) -> Result<Program, String> {
    let here = std::env::current_dir()
        .map_err(|error| format!("cannot tell the working directory: {error}"))?;
    let mut command = part.command.iter().cloned();
    let mut path = PathBuf::from(command.next().unwrap_or_default());
    // A relative path that exists from the launcher's directory means that file, whatever --wdir says.
    if program::has_slash(&path) && path.exists() {
        path = std::path::absolute(&path).unwrap_or(path);
    }
    let wdir = part
        .wdir
        .as_ref()
        .map_or(here.clone(), |wdir| here.join(wdir));
    Ok(Program {
        path: path.into(),
        arguments: command.collect(),
        environment: environment::for_program(part)?,
        wdir: wdir.into(),
        is_wdir_required: part.wdir.is_some(),
    })
}

/// The file on this machine that `--stage` is to send.
fn find_staged(program: &Program, environment: &Environment) -> Result<PathBuf, String> {
    let path = Path::new(&program.path);
    program::find(
        path,
        program.variable("PATH", environment),
        Path::new(&program.wdir),
    )
    .ok_or_else(|| format!("--stage: cannot find {} here", path.display()))
}
