//! `--generate`: the man page and the completions.

use std::io::{self, Write};

use clap::ValueEnum;
use clap_complete::Shell;
use clap_mangen::roff::{Roff, bold, roman};

/// The names that the installer gives the launcher.
const NAMES: [&str; 3] = ["rmpirun", "mpirun", "mpiexec"];

/// Each line has one or more names, a tab, and their meaning.
const VARIABLES: &str = include_str!("variables.txt");

#[derive(ValueEnum, Clone, Copy)]
pub enum Page {
    Man,
    Bash,
    Zsh,
    Fish,
}

impl Page {
    pub fn write(self, mut command: clap::Command, out: &mut impl Write) -> io::Result<()> {
        let shell = match self {
            Self::Man => return man_page(command, out),
            Self::Bash => Shell::Bash,
            Self::Zsh => Shell::Zsh,
            Self::Fish => Shell::Fish,
        };
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, NAMES[0], &mut script);
        let script = String::from_utf8_lossy(&script);
        let [own, others @ ..] = NAMES;
        let all = NAMES.join(" ");
        let script = match self {
            Self::Bash => {
                script.replace(&format!("-o default {own}"), &format!("-o default {all}"))
            }
            Self::Zsh => script
                .replace(&format!("#compdef {own}"), &format!("#compdef {all}"))
                .replace(
                    &format!("compdef _{own} {own}"),
                    &format!("compdef _{own} {all}"),
                ),
            _ => others.iter().fold(script.into(), |script, name| {
                format!("{script}complete -c {name} --wraps {own}\n")
            }),
        };
        out.write_all(script.as_bytes())
    }
}

fn man_page(command: clap::Command, out: &mut impl Write) -> io::Result<()> {
    clap_mangen::Man::new(command).render(out)?;
    let mut section = Roff::new();
    section.control("SH", ["ENVIRONMENT"]);
    for (names, meaning) in VARIABLES.lines().filter_map(|line| line.split_once('\t')) {
        section
            .control("TP", [])
            .text([bold(names)])
            .text([roman(meaning)]);
    }
    section.to_writer(out)
}
