//! `cargo rmpirun`: builds a target, and has cargo run it through `rmpirun`.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use serde_json::Value;

const HELP: &str = "\
Builds a program with cargo, and launches it with rmpirun.

Usage: cargo rmpirun [OPTIONS] [-- ARGS]

These options go to `cargo run`, and all others to rmpirun (see `rmpirun --help`):
  --release  --profile NAME  --bin NAME  --example NAME  -p/--package NAME  -F/--features LIST  --all-features
  --no-default-features  --manifest-path FILE  --target TRIPLE  --target-dir DIR  --locked  --offline  -q  -v  -j N

With --test NAME, they go to `cargo test` instead, and that integration test is the program.

Examples:
  cargo rmpirun -n 4 --release --example heat -- 1000
  cargo rmpirun -n 4 --test halo";

/// Cargo's options that take no value.
const FLAGS: &[&str] = &[
    "--release",
    "-r",
    "--all-features",
    "--no-default-features",
    "--locked",
    "--offline",
    "--frozen",
    "-q",
    "--quiet",
    "-v",
    "--verbose",
];
/// Cargo's options that take one.
const WITH_VALUE: &[&str] = &[
    "-j",
    "--jobs",
    "--profile",
    "--bin",
    "--example",
    "--test",
    "-p",
    "--package",
    "-F",
    "--features",
    "--manifest-path",
    "--target",
    "--target-dir",
];

/// As in `-j1`.
fn is_job_count(word: &str) -> bool {
    word.strip_prefix("-j")
        .is_some_and(|count| count.parse::<i32>().is_ok())
}

/// Whether the next word can be the value of one of rmpirun's options. If not, rmpirun would take it for the program.
fn expects_value(words: &[OsString]) -> bool {
    match words {
        [.., option, _] if option == "-genv" || option == "-env" => true,
        [_, .., last] => last.as_encoded_bytes().starts_with(b"-"),
        _ => false,
    }
}

/// Every key of cargo's `target` table that may apply to this build. `cfg(all())` alone is not enough: a runner that
/// the user has set for a target triple would win over it, and the program would run as one rank.
fn target_keys(cargo: &Command) -> BTreeSet<String> {
    let version = Command::new(cargo.get_program())
        .arg("-vV")
        .output()
        .map(|done| done.stdout)
        .unwrap_or_default();
    let version = String::from_utf8_lossy(&version);
    let host = version.lines().find_map(|line| line.strip_prefix("host: "));
    let words: Vec<&str> = cargo
        .get_args()
        .filter_map(OsStr::to_str)
        .flat_map(|word| word.splitn(2, '='))
        .collect();
    let named = words
        .windows(2)
        .filter(|pair| pair[0] == "--target")
        .map(|pair| pair[1]);
    let configured = std::env::var("CARGO_BUILD_TARGET").ok();
    named
        .chain(host)
        .chain(configured.as_deref())
        .chain(["cfg(all())"])
        .map(Into::into)
        .collect()
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let mut arguments = arguments.into_iter().peekable();
    arguments.next_if(|first| first == "rmpirun");
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    let mut options = arguments.clone().take_while(|argument| argument != "--");
    let is_test = options.any(|it| it.to_string_lossy().split('=').next() == Some("--test"));
    cargo.arg(if is_test { "test" } else { "run" });
    let beside = std::env::current_exe()
        .map(|own| own.with_file_name("rmpirun"))
        .ok()
        .filter(|path| path.exists());
    let mut runner: Vec<OsString> = vec![beside.map_or("rmpirun".into(), Into::into)];
    while let Some(argument) = arguments.next().filter(|argument| argument != "--") {
        let text = argument.to_string_lossy();
        match text.split('=').next().unwrap_or_default() {
            "-h" | "--help" => {
                println!("{HELP}");
                return ExitCode::SUCCESS;
            }
            name if WITH_VALUE.contains(&name) && argument == name => {
                cargo.arg(&argument).args(arguments.next());
            }
            name if WITH_VALUE.contains(&name) || FLAGS.contains(&name) || is_job_count(name) => {
                cargo.arg(&argument);
            }
            name if !name.starts_with('-') && !expects_value(&runner) => {
                eprintln!(
                    "cargo rmpirun: unexpected argument {}\n  Put the program's arguments after `--`.",
                    argument.display()
                );
                return ExitCode::from(2);
            }
            _ => runner.push(argument),
        }
    }
    // The program's arguments may include a `:`.
    runner.push("--".into());
    let runner: Option<Vec<&str>> = runner.iter().map(|word| word.to_str()).collect();
    let Some(runner) = runner else {
        eprintln!(
            "cargo rmpirun: cargo can pass on only options that are UTF-8\n  Build first, and call rmpirun yourself."
        );
        return ExitCode::from(2);
    };
    // JSON's strings, and its arrays of them, are TOML too.
    let runner = Value::from(runner);
    for key in target_keys(&cargo) {
        cargo.args([
            "--config",
            &format!("target.{}.runner={runner}", Value::from(key)),
        ]);
    }
    let error = cargo.arg("--").args(arguments).exec();
    eprintln!("cargo rmpirun: cannot run cargo: {error}");
    ExitCode::FAILURE
}
