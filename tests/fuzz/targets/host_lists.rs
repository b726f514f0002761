//! Host files, `--host` with its ranges, and the variables of Slurm and LSF.

#![no_main]

use libfuzzer_sys::fuzz_target;

use crate::hosts::{HostList, Order, file, names, scheduler};

// The launcher is a program and not a library, so its source is compiled in.
#[allow(dead_code)]
#[path = "../../../launcher/src/hosts/mod.rs"]
mod hosts;

// `hosts` imports `rmpi_control::MAX_RANKS`, and gets this smaller one. With the real limit, the fuzzer would spend its
// time in spelling out a million names.
extern crate self as rmpi_control;
const MAX_RANKS: usize = 300;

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
    for order in [Order::AsWritten, Order::RoundRobin] {
        if let Ok(placement) = list.place(list.total_slots(), order) {
            assert!((list.hosts.len()..=MAX_RANKS).contains(&placement.len()));
        }
        for list in [list, &list.with_slots(|_, _| 2)] {
            match list.place(ranks, order) {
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
