//! The command line resolved: which rank goes where, how the hosts are reached, and what the ranks are started with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rmpi_control::{settings::Settings, system};

use crate::args::Args;
use crate::hosts::scheduler::{self, Scheduler};
use crate::hosts::{self, Host, HostList};
use crate::protocol::{Program, find_program};
use crate::remote::Remote;

/// Variables that belong to a host or a login. A name that ends in `_` is a prefix.
const OWN_VARIABLES: &[&str] = &[
    "HOSTNAME",
    "HOST",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "MAIL",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "DISPLAY",
    "XAUTHORITY",
    "WAYLAND_DISPLAY",
    "DBUS_SESSION_BUS_ADDRESS",
    "KRB5CCNAME",
    "TMUX",
    "STY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_",
    "SSH_",
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
];
/// Those that a scheduler sets for each host by itself.
const SCHEDULED_VARIABLES: &[&str] = &[
    "SLURM_",
    "SLURMD_",
    "TMPDIR",
    "TMP",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];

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
        let (scheduler, allocated) = scheduler::allocation(&|name| {
            std::env::var(name).ok().filter(|value| !value.is_empty())
        })
        .unzip();
        let list = match &args.hostfile {
            Some(path) => hosts::file::read(path)?,
            None if !args.host.is_empty() => HostList::from_option(&args.host)?,
            None => allocated.unwrap_or_else(this_machine)?,
        };
        let placement = list.place(args.ranks, args.ranks_per_node, args.map_by)?;
        if let Some(reader) = args.stdin.0.filter(|&reader| reader >= placement.len()) {
            return Err(format!(
                "--stdin {reader}: the job has only {}",
                rmpi_control::text::counted(placement.len(), "rank")
            ));
        }
        let remote = Remote::choose(args.rsh.as_deref(), scheduler)?;
        if args.stage && matches!(remote, Remote::GridEngine) {
            return Err(
                "--stage: Grid Engine's qrsh cannot carry a whole program\n  Add --rsh ssh, or use a shared folder."
                    .into(),
            );
        }
        let environment = environment(args, scheduler)?;
        let settings = Settings::read(&|name| {
            environment
                .get(OsStr::new(name))
                .map(|value| value.to_string_lossy().into())
        })?;
        let own_path = std::env::current_exe()
            .map_err(|error| format!("cannot find rmpirun itself: {error}"))?;
        let here = std::env::current_dir()
            .map_err(|error| format!("cannot tell the working directory: {error}"))?;

        if args
            .command
            .windows(2)
            .any(|words| words[0] == ":" && (words[1] == "-n" || words[1] == "-np"))
        {
            return Err(
                "a job has one program, so `: -n` does not work\n  Start a script that chooses by $RMPI_RANK.".into()
            );
        }
        let mut command = args.command.iter().cloned();
        let name = PathBuf::from(command.next().unwrap_or_default());
        // A path that leads somewhere from here means that file, whatever --wdir says.
        let is_path_from_here = name.as_os_str().as_bytes().contains(&b'/') && name.exists();
        let path = if is_path_from_here {
            std::path::absolute(&name).unwrap_or(name)
        } else {
            name
        };
        let wdir = args
            .wdir
            .as_ref()
            .map_or(here.clone(), |wdir| here.join(wdir));
        let find_staged = || {
            let missing = || format!("--stage: cannot find {} here", path.display());
            find_program(
                &path,
                environment.get(OsStr::new("PATH")).map(OsString::as_os_str),
                &wdir,
            )
            .ok_or_else(missing)
        };
        let staged_program = (args.stage && !args.command.is_empty())
            .then(find_staged)
            .transpose()?;
        let program = Program {
            path: path.into(),
            arguments: command.collect(),
            environment: environment.into_iter().collect(),
            wdir: wdir.into(),
            is_wdir_required: args.wdir.is_some(),
        };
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
        self.placement
            .iter()
            .enumerate()
            .try_for_each(|(rank, &host)| {
                writeln!(out, "rank {rank} host {}", self.hosts[host].name)
            })?;
        out.flush()
    }
}

fn this_machine() -> Result<HostList, String> {
    let mut list = HostList::default();
    list.add(
        Host {
            name: system::hostname(),
            ..Host::default()
        },
        system::allowed_cpus().len(),
        None,
    )
    .map(|()| list)
}

/// What the ranks get on top of their agent's environment.
fn environment(
    args: &Args,
    scheduler: Option<Scheduler>,
) -> Result<BTreeMap<OsString, OsString>, String> {
    let left_behind = OWN_VARIABLES
        .iter()
        .chain(SCHEDULED_VARIABLES.iter().filter(|_| scheduler.is_some()));
    let stays = |name: &OsStr| {
        let fits = |entry: &&str| {
            name == *entry || entry.ends_with('_') && name.as_bytes().starts_with(entry.as_bytes())
        };
        name == "_" || left_behind.clone().any(fits)
    };
    let mut environment: BTreeMap<_, _> = std::env::vars_os()
        .filter(|(name, _)| !stays(name))
        .collect();
    for setting in &args.export {
        let mut halves = setting
            .as_bytes()
            .splitn(2, |&byte| byte == b'=')
            .map(OsStr::from_bytes);
        let name = halves
            .next()
            .filter(|name| !name.is_empty())
            .ok_or("-x needs the name of a variable")?;
        let value = halves
            .next()
            .map(OsString::from)
            .or_else(|| std::env::var_os(name));
        // Job scripts often pass on variables that may not be set.
        environment.extend(value.map(|value| (name.into(), value)));
    }
    let options = [
        ("RMPI_TRANSPORT", args.transport.map(|it| it.to_string())),
        ("RMPI_DEVICE", args.device.as_ref().map(ToString::to_string)),
        (
            "RMPI_DATA_NET",
            args.data_net.as_ref().map(ToString::to_string),
        ),
        ("RMPI_PORT_RANGE", args.port_range.map(|it| it.to_string())),
    ];
    environment.extend(
        options
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into()))),
    );
    Ok(environment)
}

/// Says which file an error is about.
pub fn about(option: &str, path: &Path) -> impl Fn(io::Error) -> io::Error + use<> {
    let subject = format!("{option} {}", path.display());
    move |error| io::Error::new(io::ErrorKind::InvalidInput, format!("{subject}: {error}"))
}
