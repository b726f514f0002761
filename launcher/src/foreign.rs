//! The options and variables of other launchers. Each is of one of three kinds. It has an equivalent, and works. Or it
//! only tunes that MPI's insides, and is ignored with a notice. Or it would change the job in a way that rmpirun cannot,
//! and is refused.

use std::ffi::OsString;

use crate::args::{self, Args};
use crate::environment::variable;
use crate::hosts::{file, scheduler};
use crate::say;

/// Options without a value, and ours for each.
const EQUIVALENTS: &[(&str, &str)] = &[
    ("pernode", "--ranks-per-node=1"),
    ("bynode", "--map-by=node"),
    ("rr", "--map-by=node"),
    ("byslot", "--map-by=slot"),
    ("bycore", "--map-by=slot"),
    ("bysocket", "--map-by=socket"),
    ("bind-to-core", "--bind-to=core"),
    ("bind-to-socket", "--bind-to=socket"),
    ("bind-to-none", "--bind-to=none"),
];
/// Options that are ignored, with the number of their values.
const IGNORED: &[(&str, usize)] = &[
    ("prefix", 1),
    ("noprefix", 0),
    ("enable-orterun-prefix-by-default", 0),
    ("hetero-nodes", 0),
    ("tune", 1),
    ("am", 1),
    ("genvall", 0),
    ("envall", 0),
    ("demux", 1),
    ("disable-auto-cleanup", 0),
    ("disable-x", 0),
    ("ordered-output", 0),
    ("quiet", 0),
    ("q", 0),
    ("verbose", 0),
    ("v", 0),
];
/// Options that are refused, and what to use instead. clap refuses all that are in no list here.
const REFUSED: &[(&[&str], &str)] = &[
    (
        &["rankfile", "rf", "rank-by"],
        "List the hosts in rank order with -H or -f, and use --map-by and --bind-to.",
    ),
    (
        &["cpu-set", "cpu-list", "slot-list", "binding"],
        "Use --bind-to and --cpus-per-rank, or start rmpirun under taskset.",
    ),
    (
        &[
            "nolocal",
            "hosts-group",
            "hybrid-hosts",
            "add-host",
            "add-hostfile",
        ],
        "Name the hosts with -H or -f.",
    ),
    (
        &["nooversubscribe"],
        "Give the hosts max_slots in a file for -f.",
    ),
    (
        &["app", "configfile"],
        "Write the programs on the command line, with `:` between them.",
    ),
    (
        &["genvnone", "envnone"],
        "Start the program through `env -i`.",
    ),
    (&["gwdir"], "Give each program its --wdir."),
    (
        &["outfile-pattern", "errfile-pattern", "output"],
        "Use --output-dir or --tag-output.",
    ),
    (&["xterm", "gdb", "tv"], "Use --debug."),
    (&["xml", "xml-file"], "Use --tag-output."),
];

const HOST_FILES: [&str; 4] = [
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
];
const SHELLS: [&str; 4] = [
    "OMPI_MCA_plm_rsh_agent",
    "PRTE_MCA_plm_ssh_agent",
    "HYDRA_LAUNCHER_EXEC",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC",
];
const SHELL_ARGUMENTS: [&str; 4] = [
    "OMPI_MCA_plm_rsh_args",
    "PRTE_MCA_plm_ssh_args",
    "HYDRA_LAUNCH_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
];
const TIME_LIMITS: [&str; 3] = [
    "MPIEXEC_TIMEOUT",
    "I_MPI_JOB_TIMEOUT",
    "I_MPI_MPIEXEC_TIMEOUT",
];

#[derive(Default)]
pub struct Translator {
    /// What has been ignored, as it was typed.
    ignored: Vec<String>,
    /// Whether some of that would have chosen a network.
    has_ignored_transport: bool,
    wants_ssh: bool,
    shell_arguments: Option<String>,
}

impl Translator {
    /// Our words for `option`, which takes what it needs of `values`. `None` means that it is not another launcher's.
    pub fn translate(
        &mut self,
        option: &str,
        values: &mut impl Iterator<Item = OsString>,
    ) -> Result<Option<Vec<OsString>>, String> {
        let name = option.trim_start_matches('-');
        let mut value = || {
            values
                .next()
                .ok_or_else(|| format!("{option} lacks a value"))
        };
        if let "env" | "genv" = name {
            let mut setting = value()?;
            if !setting.as_encoded_bytes().contains(&b'=') {
                setting.push("=");
                setting.push(value()?);
            }
            let for_all = ["--genv".into(), setting.clone()]
                .into_iter()
                .filter(|_| name == "genv");
            // -x too, so that the last setting of a variable wins, whichever option has made it.
            return Ok(Some(for_all.chain(["-x".into(), setting]).collect()));
        }
        let mut text = || value().map(|value| value.to_string_lossy().into_owned());
        let words = match name {
            "mca" | "gmca" | "prtemca" | "pmixmca" => self.mca(option, &text()?, &text()?)?,
            "map-by" => map_by(&text()?)?,
            "bind-to" | "cpu-bind" => bind_to(option, &text()?)?,
            "genvlist" => text()?
                .split(',')
                .map(|name| format!("--genv={name}"))
                .collect(),
            "envlist" => text()?
                .split(',')
                .map(|name| format!("-x={name}"))
                .collect(),
            "bootstrap" | "launcher" => {
                // A scheduler's own way is the default inside its allocations.
                match &*text()? {
                    "ssh" => self.wants_ssh = true,
                    "slurm" | "sge" => {}
                    other => self.ignored.push(format!("{option} {other}")),
                }
                Vec::new()
            }
            _ => {
                if let Some((_, advice)) = REFUSED.iter().find(|(names, _)| names.contains(&name)) {
                    return Err(refusal(option, advice));
                }
                if let Some((_, ours)) = EQUIVALENTS.iter().find(|(known, _)| *known == name) {
                    return Ok(Some(vec![ours.into()]));
                }
                let Some(&(_, count)) = IGNORED.iter().find(|(known, _)| *known == name) else {
                    return Ok(None);
                };
                let typed = std::iter::once(Ok(option.into())).chain((0..count).map(|_| text()));
                self.ignored
                    .push(typed.collect::<Result<Vec<_>, _>>()?.join(" "));
                Vec::new()
            }
        };
        Ok(Some(words.into_iter().map(Into::into).collect()))
    }

    /// One of Open MPI's parameters.
    fn mca(&mut self, option: &str, parameter: &str, value: &str) -> Result<Vec<String>, String> {
        let typed = format!("{option} {parameter} {value}");
        let ours = match parameter {
            "btl_tcp_if_include" => "--data-net",
            "oob_tcp_if_include" => "--control-net",
            "btl_openib_if_include" => "--device",
            "plm_rsh_agent" | "plm_ssh_agent" => "--rsh",
            "orte_default_hostfile" | "prte_default_hostfile" => "--hostfile",
            "rmaps_base_mapping_policy" | "rmaps_default_mapping_policy" => return map_by(value),
            "hwloc_base_binding_policy" | "hwloc_default_binding_policy" => {
                return bind_to(&typed, value);
            }
            "rmaps_base_oversubscribe" if value == "0" => return Ok(Vec::new()),
            "rmaps_base_oversubscribe" => return Ok(vec!["--oversubscribe".into()]),
            "plm_rsh_args" | "plm_ssh_args" => {
                self.shell_arguments = Some(value.into());
                return Ok(Vec::new());
            }
            "mca_base_env_list" => return Err(refusal(&typed, "Use -x.")),
            _ if parameter.starts_with("rmaps") || parameter.starts_with("hwloc_base_cpu") => {
                return Err(refusal(&typed, "Use --map-by and --bind-to."));
            }
            _ => {
                self.has_ignored_transport |= ["btl", "pml", "mtl"].contains(&parameter);
                self.ignored.push(typed);
                return Ok(Vec::new());
            }
        };
        if value.contains(',') && parameter.ends_with("tcp_if_include") {
            return Err(refusal(&typed, &format!("Name one with {ours}.")));
        }
        Ok(vec![format!("{ours}={value}")])
    }

    /// Completes `args`, and tells the user what has been ignored.
    pub fn finish(self, args: &mut Args) {
        if self.wants_ssh || self.shell_arguments.is_some() {
            args.rsh = Some(shell(args.rsh.take(), self.shell_arguments));
        }
        if !self.ignored.is_empty() {
            let advice = if self.has_ignored_transport {
                " (--transport chooses the network)"
            } else {
                ""
            };
            say(&format!(
                "ignoring what only tunes another MPI: {}{advice}",
                self.ignored.join(", ")
            ));
        }
    }
}

fn refusal(typed: &str, advice: &str) -> String {
    format!("{typed} is another launcher's option, which rmpirun cannot follow\n  {advice}")
}

/// A value for `--rsh`.
fn shell(command: Option<String>, arguments: Option<String>) -> String {
    let command = command.unwrap_or("ssh".into());
    match arguments {
        Some(arguments) => format!("{command} {arguments}"),
        None => command,
    }
}

/// Reads Open MPI's `socket:PE=4` or `ppr:2:node`.
fn map_by(policy: &str) -> Result<Vec<String>, String> {
    let refused = || {
        let advice =
            "Use --ranks-per-node, --ranks-per-socket, --ranks-per-numa and --cpus-per-rank.";
        refusal(&format!("--map-by {policy}"), advice)
    };
    let lower = policy.to_lowercase();
    let fields: Vec<&str> = lower.split([':', ',']).collect();
    let (first, modifiers) = match &fields[..] {
        ["ppr", count, "node", rest @ ..] => (format!("--ranks-per-node={count}"), rest),
        ["ppr", count, "socket" | "package", rest @ ..] => {
            (format!("--ranks-per-socket={count}"), rest)
        }
        ["ppr", count, "numa", rest @ ..] => (format!("--ranks-per-numa={count}"), rest),
        ["", rest @ ..] if !rest.is_empty() => ("--map-by=slot".into(), rest),
        [] | ["ppr", ..] => return Err(refused()),
        [how, rest @ ..] => (format!("--map-by={how}"), rest),
    };
    let modifiers = modifiers
        .iter()
        .map(|&modifier| match modifier.strip_prefix("pe=") {
            Some(count) => Ok(format!("--cpus-per-rank={count}")),
            None if modifier == "oversubscribe" => Ok("--oversubscribe".into()),
            None if modifier == "hwtcpus" => Ok("--use-hwthread-cpus".into()),
            None => Err(refused()),
        });
    std::iter::once(Ok(first)).chain(modifiers).collect()
}

/// Reads Open MPI's `core:overload-allowed`, or Cray's `depth`.
fn bind_to(option: &str, policy: &str) -> Result<Vec<String>, String> {
    match policy.to_lowercase().split_once(':') {
        None if policy == "depth" => Ok(vec!["--bind-to=hwthread".into()]),
        None => Ok(vec![format!("--bind-to={policy}")]),
        Some((what, "overload-allowed" | "if-supported")) => Ok(vec![format!("--bind-to={what}")]),
        Some(_) => Err(refusal(
            &format!("{option} {policy}"),
            "Use --bind-to and --cpus-per-rank.",
        )),
    }
}

/// Fills in what the command line leaves open from the variables in which a site configures another launcher.
pub fn apply_variables(args: &mut Args) -> Result<(), String> {
    let first_set =
        |names: &[&'static str]| names.iter().find_map(|&name| Some((name, variable(name)?)));
    if let Some((name, text)) = first_set(&TIME_LIMITS)
        && args.timeout.is_none()
        // These mean no limit.
        && !matches!(&*text, "0" | "-1")
    {
        args.timeout =
            Some(args::seconds(&text).map_err(|advice| format!("{name}={text:?}: {advice}"))?);
        args.timeout_variable = Some(name);
    }
    args.oversubscribe |= variable("OMPI_MCA_rmaps_base_oversubscribe").is_some_and(|it| it != "0");
    let Some((name, path)) = first_set(&HOST_FILES)
        .filter(|(_, path)| !args.first.names_hosts() && !is_placeholder(path))
    else {
        return Ok(());
    };
    if scheduler::allocation(&variable).is_some() {
        say(&format!(
            "ignoring {name}, since the scheduler has given this job its hosts"
        ));
        return Ok(());
    }
    // Checked here, so that the error names the variable.
    file::read(path.as_ref()).map_err(|reason| format!("{name}: {reason}"))?;
    args.first.hostfile = Some(path.into());
    // The other variables count only beside a host file, since Slurm sets some of them for its own srun.
    let [command, arguments] =
        [SHELLS, SHELL_ARGUMENTS].map(|names| first_set(&names).map(|(_, value)| value));
    args.rsh.get_or_insert_with(|| shell(command, arguments));
    if let Some(text) = variable("I_MPI_PERHOST")
        && args.ranks_per_node.is_none()
        && args.ranks_per_domain().is_none()
    {
        args.ranks_per_node =
            Some(args::count(&text).map_err(|advice| format!("I_MPI_PERHOST={text:?}: {advice}"))?);
    }
    Ok(())
}

/// Open MPI takes "none" for no host file, and installs one that has only comments.
fn is_placeholder(path: &str) -> bool {
    let is_blank = |line: &str| line.trim().chars().next().is_none_or(|first| first == '#');
    let is_small = std::fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() < 1 << 16);
    path == "none"
        || is_small && std::fs::read_to_string(path).is_ok_and(|text| text.lines().all(is_blank))
}
