//! The variables that the ranks get on top of their agent's environment.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::args::{Args, Part};
use crate::hosts::scheduler::Scheduler;
use crate::protocol::Environment;
use crate::slurm;

/// Variables that belong to a host or a login. A name that ends in `_` is a prefix.
const HOST_VARIABLES: &[&str] = &[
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
/// Variables that a scheduler sets for each host by itself.
const SCHEDULER_VARIABLES: &[&str] = &[
    "SLURM_",
    "SLURMD_",
    "TMPDIR",
    "TMP",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];

/// One of the launcher's own variables. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// What every program gets: the launcher's environment without what belongs to this host, then `--genv`, then the
/// options that ranks read as `RMPI_*` variables.
pub fn for_job(args: &Args, scheduler: Option<Scheduler>) -> Result<Environment, String> {
    let is_left_behind = |name: &OsStr| {
        // A shell sets `_` to the command that it runs.
        name == "_"
            || is_listed(name, HOST_VARIABLES)
            || (scheduler.is_some()
                && is_listed(name, SCHEDULER_VARIABLES)
                && !is_listed(name, slurm::TASK_VARIABLES))
    };
    let mut environment: Environment = std::env::vars_os()
        .filter(|(name, _)| !is_left_behind(name))
        .collect();
    environment.extend(exported(&args.genv)?);
    for part in args.parts() {
        environment.extend(
            exported(&part.export)?
                .into_iter()
                .filter(|(name, _)| is_setting(name)),
        );
    }
    let options = [
        ("RMPI_TRANSPORT", args.transport.map(|it| it.to_string())),
        ("RMPI_DEVICE", args.device.as_ref().map(ToString::to_string)),
        (
            "RMPI_DATA_NET",
            args.data_net.as_ref().map(ToString::to_string),
        ),
        ("RMPI_PORT_RANGE", args.port_range.map(|it| it.to_string())),
        ("RMPI_PROGRESS", args.progress.clone()),
        ("RMPI_REPORT", args.report.then(|| "1".into())),
    ];
    for (name, value) in options {
        if let Some(value) = value {
            environment.insert(name.into(), value.into());
        }
    }
    Ok(environment)
}

/// What `-x` adds to that for one program.
pub fn for_program(part: &Part) -> Result<Environment, String> {
    let mut environment = exported(&part.export)?;
    environment.retain(|name, _| !is_setting(name));
    Ok(environment)
}

/// Whether rmpi itself reads the variable. All ranks must agree on those.
pub fn is_setting(name: &OsStr) -> bool {
    is_listed(name, &["RMPI_"])
}

/// Reads the values of `-x`.
fn exported(settings: &[OsString]) -> Result<Environment, String> {
    let mut environment = Environment::new();
    for setting in settings {
        let mut halves = setting
            .as_bytes()
            .splitn(2, |&byte| byte == b'=')
            .map(OsStr::from_bytes);
        let name = halves.next().unwrap_or_default();
        if name.is_empty() {
            return Err("-x needs the name of a variable".into());
        }
        let value = halves.next().map(OsString::from);
        // An unset variable is no error, since job scripts often pass on variables just in case.
        if let Some(value) = value.or_else(|| std::env::var_os(name)) {
            environment.insert(name.into(), value);
        }
    }
    Ok(environment)
}

fn is_listed(name: &OsStr, list: &[&str]) -> bool {
    list.iter().any(|entry| {
        if entry.ends_with('_') {
            name.as_bytes().starts_with(entry.as_bytes())
        } else {
            name == *entry
        }
    })
}
