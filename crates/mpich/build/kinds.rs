//! An implementation of `Kind` for each section of `constants.txt`.

use std::collections::BTreeSet;

pub fn all(constants: &str, header: &str) -> String {
    let sections = constants.split("\n[").skip(1);
    sections.map(|section| kind(section, header)).collect()
}

fn kind(section: &str, header: &str) -> String {
    let mut lines = section.lines();
    let heading: Vec<&str> = lines.next().unwrap().split([']', ' ']).collect();
    let [name, _, mpich, abi] = heading[..] else {
        panic!("cannot read the heading {heading:?}")
    };
    let constants = lines.filter_map(|line| line.split_once(' '));
    let mut pairs: Vec<(i64, i64)> = constants
        .map(|(name, value)| (number(value), standard_value(name, header)))
        .collect();
    // Other values pass unchanged, so one that is a constant only of the standard's would gain a meaning. It changes
    // places with one that has none there. MPICH's invalid rank -4 would be `MPI_ROOT`, and so becomes -2.
    let (theirs, ours): (BTreeSet<i64>, BTreeSet<i64>) = pairs.iter().copied().unzip();
    let displaced = ours.difference(&theirs).zip(theirs.difference(&ours));
    pairs.extend(displaced.map(|(&from, &to)| (from, to)));

    let to_abi = arms(pairs.iter().copied());
    let to_mpich = arms(pairs.iter().map(|&(from, to)| (to, from)));
    format!(
        "pub struct {name};\n\
         impl Kind for {name} {{\n\
         type Mpich = {mpich}; type Abi = {abi}; const UNSET: {abi} = c_int::MIN as {abi};\n\
         #[inline(always)] fn to_abi(value: {mpich}) -> {abi} {{ (match value as i64 {{ {to_abi} }}) as {abi} }}\n\
         #[inline(always)] fn to_mpich(value: {abi}) -> {mpich} {{ (match value as i64 {{ {to_mpich} }}) as {mpich} }}\n\
         }}\n"
    )
}

/// Of two names for one value, the first counts.
fn arms(pairs: impl Iterator<Item = (i64, i64)>) -> String {
    let mut seen = BTreeSet::new();
    let changed = pairs.filter(|&(from, to)| seen.insert(from) && from != to);
    let arms = changed.map(|(from, to)| format!("{from} => {to}, "));
    arms.collect::<String>() + "other => other"
}

/// Finds `NAME = 7`, `#define NAME ((MPI_Comm)0x101)` or `#define NAME OTHER_NAME`.
fn standard_value(name: &str, header: &str) -> i64 {
    let after = |start: String| Some(header.split_once(&start)?.1);
    if let Some(rest) = after(format!(" {name} = ")) {
        return number(rest.split([',', '\n']).next().unwrap());
    }
    let rest = after(format!("#define {name} ")).unwrap_or_else(|| panic!("mpi.h lacks {name}"));
    let definition = rest.lines().next().unwrap();
    match definition.split(')').nth(1) {
        Some(value) => number(value),
        None => standard_value(definition, header),
    }
}

/// Hexadecimal digits are the bits of an int.
fn number(text: &str) -> i64 {
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).map(|bits| bits as i32),
        None => text.parse(),
    };
    parsed
        .unwrap_or_else(|_| panic!("cannot read {text}"))
        .into()
}
