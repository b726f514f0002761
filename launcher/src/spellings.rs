//! Cuts the command line into its programs, and rewrites each option so that clap can read it: `-np 4` as `--np 4`.
//!
//! clap alone would split a word with one dash into letters, and so take `-host-file` for `-h`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::{Arg, Command, CommandFactory, Parser};

use crate::args::{Args, Part};
use crate::foreign::Translator;
use crate::placement::COLON_ADVICE;

/// This exits for `--help`, and for a mistake that clap finds.
pub fn parse(arguments: Vec<OsString>) -> Result<Args, String> {
    let mut ours = Args::command();
    ours.build();
    let mut rest = arguments.into_iter();
    let name = rest.next().unwrap_or_default();
    let mut translator = Translator::default();
    let mut parts = Vec::new();
    loop {
        let mut words = vec![name.clone()];
        let program = respell_options(&ours, &mut translator, &mut rest, &mut words)?;
        let is_literal = program.as_ref().is_some_and(|word| word == "--");
        let mut has_more = false;
        words.extend(program.into_iter().chain(&mut rest).take_while(|word| {
            has_more = !is_literal && word == ":";
            !has_more
        }));
        parts.push(words);
        if !has_more {
            break;
        }
    }
    let mut parts = parts.into_iter();
    let mut args = Args::parse_from(parts.next().unwrap_or_default());
    for words in parts {
        args.others.push(parse_later_part(words)?);
    }
    translator.finish(&mut args);
    Ok(args)
}

fn parse_later_part(words: Vec<OsString>) -> Result<Part, String> {
    let part = Part::try_parse_from(words).map_err(|error| {
        let text = error.to_string();
        let reason = text
            .lines()
            .next()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        format!(
            "after `:`, {reason}\n  A later program takes only -n, -H, -f, -x and --wdir. \
             Put other options before the first. {COLON_ADVICE}"
        )
    })?;
    if part.command.is_empty() {
        return Err(format!("no program follows `:`\n  {COLON_ADVICE}"));
    }
    Ok(part)
}

/// Moves the options at the start of `rest` to `words`, and returns the word after them.
fn respell_options(
    ours: &Command,
    translator: &mut Translator,
    rest: &mut impl Iterator<Item = OsString>,
    words: &mut Vec<OsString>,
) -> Result<Option<OsString>, String> {
    while let Some(word) = rest.next() {
        let text = word.to_string_lossy();
        if !text.starts_with('-') || text == "--" {
            return Ok(Some(word));
        }
        let dashes = text.len() - text.trim_start_matches('-').len();
        let (name, attached) = match text[dashes..].split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (&text[dashes..], None),
        };
        let mut values = attached.map(OsString::from).into_iter().chain(&mut *rest);
        if let Some(translation) =
            translator.translate(&text[..dashes + name.len()], &mut values)?
        {
            words.extend(translation);
            continue;
        }
        let option = ours.get_arguments().find(|option| is_named(option, name));
        let is_letters = option.is_none() && dashes == 1 && is_short_options(&text[1..]);
        let takes_value = match option {
            Some(option) => option.get_action().takes_values() && attached.is_none(),
            None => is_letters && text[1..].trim_start_matches('l').len() == 1,
        };
        // With two dashes, clap refuses an unknown word by its whole name, and suggests the nearest option.
        let mut respelled = OsString::from(if is_letters || name.len() == 1 {
            "-"
        } else {
            "--"
        });
        respelled.push(OsStr::from_bytes(&word.as_bytes()[dashes..]));
        words.push(respelled);
        // Copy a separate value now, so that it is not taken for the program.
        if takes_value {
            words.extend(rest.next());
        }
    }
    Ok(None)
}

/// Whether `letters` plainly are short options with perhaps a value, as in `-n4`, `-Ha:2` and `-ln 4`.
fn is_short_options(letters: &str) -> bool {
    let Some((letter, value)) = letters.trim_start_matches('l').split_at_checked(1) else {
        return false;
    };
    let value = value.trim_start_matches('=');
    match letter {
        "n" | "N" => value.chars().all(|it| it.is_ascii_digit()),
        "f" => value.is_empty() || Path::new(value).exists(),
        "H" | "x" => true,
        _ => false,
    }
}

/// Whether `name` is the option's long or short name, or one of their aliases.
fn is_named(option: &Arg, name: &str) -> bool {
    let mut longs = option.get_all_aliases().unwrap_or_default();
    longs.extend(option.get_long());
    let mut shorts = option.get_all_short_aliases().unwrap_or_default();
    shorts.extend(option.get_short());
    longs.contains(&name) || name.parse().is_ok_and(|short| shorts.contains(&short))
}
