//! Host files, `--host` with its ranges, and the variables of Slurm and LSF.

#![no_main]

use libfuzzer_sys::fuzz_target;

use crate::args::MapBy;
use crate::hosts::{HostList, file, names, scheduler};

// The launcher is a program and not a library, so its source is compiled in.
#[allow(dead_code)]
#[path = "../../../launcher/src/hosts/mod.rs"]
mod hosts;

// `hosts` imports `rmpi_control::MAX_RANKS`, and gets this smaller one. With the real limit, the fuzzer would spend its
// time in spelling out a million names.
extern crate self as rmpi_control;
const MAX_RANKS: usize = 300;

/// Stands in for the launcher's command line, of which `hosts` needs one type.
mod args {
    #[derive(Clone, Copy, PartialEq)]
    pub enum MapBy {
        Slot,
        Node,
    }
}

/// The allocation that these variables describe. Those that name files are never set, so no file is read.
fn allocation(variables: &[(&str, &str)]) -> Result<HostList, String> {
    let lookup = |name: &str| {
        let (_, value) = variables.iter().find(|(known, _)| *known == name)?;
        Some(value.to_string())
    };
    let (_, hosts) = scheduler::allocation(&lookup).unwrap();
    hosts
}

fn check(list: &HostList, ranks: usize) {
    assert!(
        !list.hosts.is_empty(),
        "a list with no hosts must be refused"
    );
    // These become arguments of ssh.
    for host in &list.hosts {
        for name in [&host.name].into_iter().chain(&host.user) {
            assert_eq!(names::check(name), Ok(()));
        }
    }
    for map_by in [MapBy::Slot, MapBy::Node] {
        if let Ok(placement) = list.place(None, None, map_by) {
            assert!((list.hosts.len()..=MAX_RANKS).contains(&placement.len()));
        }
        for per_node in [None, Some(2)] {
            match list.place(Some(ranks), per_node, map_by) {
                Ok(placement) => {
                    assert_eq!(placement.len(), ranks);
                    assert!(placement.iter().all(|&host| host < list.hosts.len()));
                }
                Err(reason) => assert!(reason.contains("max_slots"), "{reason}"),
            }
        }
    }
}

fuzz_target!(|data: &[u8]| {
    let [selector, ranks, bytes @ ..] = data else {
        return;
    };
    let text = String::from_utf8_lossy(bytes);
    let parsed = match (selector % 4, text.split_once('\n')) {
        (0, _) => file::parse(bytes),
        (1, _) => HostList::from_option(&[text.to_string()]),
        (2, _) => allocation(&[("LSB_MCPU_HOSTS", &text)]),
        (_, None) => allocation(&[("SLURM_JOB_NODELIST", &text)]),
        (_, Some((nodes, tasks))) => allocation(&[
            ("SLURM_JOB_NODELIST", nodes),
            ("SLURM_TASKS_PER_NODE", tasks),
        ]),
    };
    if let Ok(list) = parsed {
        check(&list, usize::from(*ranks) + 1);
    }
});
