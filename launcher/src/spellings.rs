//! Rewrites other launchers' spellings of options, such as `-np 4` and `-genv NAME VALUE`, so that clap can read them.

use std::ffi::{OsStr, OsString};

use clap::{Arg, CommandFactory};

use crate::args::Args;

/// Gives each option its usual number of dashes. It stops at the program, whose arguments are its own.
pub fn respell(arguments: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let mut command = Args::command();
    command.build();
    let mut rest = arguments.into_iter();
    let mut respelled: Vec<OsString> = rest.next().into_iter().collect();
    while let Some(argument) = rest.next() {
        let Some(undashed) = without_dashes(&argument) else {
            respelled.push(argument);
            break;
        };
        match undashed {
            "mca" | "gmca" => {
                let parameter = rest.next().unwrap_or_default();
                return Err(mca_advice(&parameter.to_string_lossy()));
            }
            "genv" | "env" => {
                let mut setting = rest.next().unwrap_or_default();
                if !setting.as_encoded_bytes().contains(&b'=') {
                    setting.push("=");
                    setting.push(rest.next().ok_or("-genv needs a name and a value")?);
                }
                respelled.extend(["-x".into(), setting]);
            }
            _ => {
                let name = undashed.split('=').next().unwrap_or_default();
                let Some(option) = command.get_arguments().find(|it| is_named(it, name)) else {
                    respelled.push(argument);
                    continue;
                };
                let dashes = if name.len() == 1 { "-" } else { "--" };
                respelled.push(format!("{dashes}{undashed}").into());
                // Copy a separate value now, so that it is not taken for the program.
                if option.get_action().takes_values() && !undashed.contains('=') {
                    respelled.extend(rest.next());
                }
            }
        }
    }
    respelled.extend(rest);
    Ok(respelled)
}

/// An option's text after its dashes, or `None` if `argument` is no option.
fn without_dashes(argument: &OsStr) -> Option<&str> {
    let text = argument.to_str()?;
    (text.starts_with('-') && text != "--").then(|| text.trim_start_matches('-'))
}

/// Whether `name` is the option's long or short name, or one of their aliases.
fn is_named(option: &Arg, name: &str) -> bool {
    let mut longs = option.get_all_aliases().unwrap_or_default();
    longs.extend(option.get_long());
    let mut shorts = option.get_all_short_aliases().unwrap_or_default();
    shorts.extend(option.get_short());
    longs.contains(&name) || name.parse().is_ok_and(|short| shorts.contains(&short))
}

fn mca_advice(parameter: &str) -> String {
    let ours = match parameter {
        "btl_tcp_if_include" | "btl_tcp_if_exclude" => "--data-net",
        "oob_tcp_if_include" | "oob_tcp_if_exclude" => "--control-net",
        "btl_openib_if_include" => "--device",
        "plm_rsh_agent" | "plm_ssh_agent" => "--rsh",
        "btl" | "pml" | "mtl" => "--transport",
        _ => "--transport, --device or --data-net",
    };
    format!("--mca {parameter} is an option of Open MPI\n  Leave it out, or use {ours}.")
}
