//! The hosts that a batch system has allocated.

use std::path::Path;

use rmpi_control::MAX_RANKS;

use super::{Host, HostList, file, names};

#[derive(Clone, Copy, PartialEq)]
pub enum Scheduler {
    Slurm,
    GridEngine,
    /// PBS or LSF, whose hosts are reached by ssh.
    Other,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The scheduler whose allocation this is, and its hosts.
pub fn allocation(variable: Lookup) -> Option<(Scheduler, Result<HostList, String>)> {
    let from_file = |name: &str| {
        variable(name)
            .map(|path| file::read(Path::new(&path)).map_err(|reason| format!("{name}: {reason}")))
    };
    if let Some(nodes) = variable("SLURM_JOB_NODELIST") {
        let tasks =
            variable("SLURM_TASKS_PER_NODE").or_else(|| variable("SLURM_JOB_CPUS_PER_NODE"));
        let context = |reason: String| {
            format!(
                "SLURM_JOB_NODELIST={nodes:?}, SLURM_TASKS_PER_NODE={:?}: {reason}",
                tasks.as_deref().unwrap_or("")
            )
        };
        return Some((
            Scheduler::Slurm,
            slurm(&nodes, tasks.as_deref()).map_err(context),
        ));
    }
    let lsf = || {
        variable("LSB_MCPU_HOSTS")
            .map(|list| lsf(&list).map_err(|reason| format!("LSB_MCPU_HOSTS: {reason}")))
    };
    let others = || {
        from_file("PBS_NODEFILE")
            .or_else(|| from_file("LSB_DJOB_HOSTFILE"))
            .or_else(lsf)
    };
    from_file("PE_HOSTFILE")
        .map(|hosts| (Scheduler::GridEngine, hosts))
        .or_else(|| Some((Scheduler::Other, others()?)))
}

/// `tasks` looks like `2(x3),1`.
fn slurm(nodes: &str, tasks: Option<&str>) -> Result<HostList, String> {
    let mut names = Vec::new();
    for pattern in names::split_list(nodes) {
        names.extend(names::expand(pattern, MAX_RANKS - names.len())?);
    }
    let mut counts = Vec::new();
    for run in tasks.into_iter().flat_map(|tasks| tasks.split(',')) {
        let (count, repeats) = run
            .strip_suffix(')')
            .and_then(|run| run.split_once("(x"))
            .unwrap_or((run, "1"));
        counts.extend(
            std::iter::repeat_n(names::count(count)?, names::count(repeats)?)
                .take(names.len() + 1 - counts.len()),
        );
    }
    if names.is_empty() || tasks.is_some() && counts.len() != names.len() {
        return Err(
            "they do not list the same number of nodes\n  Name the hosts with --host.".into(),
        );
    }
    let mut hosts = HostList::default();
    let counts = counts.into_iter().chain(std::iter::repeat(1));
    names
        .into_iter()
        .zip(counts)
        .try_for_each(|(name, slots)| {
            hosts.add(
                Host {
                    name,
                    ..Host::default()
                },
                slots,
                None,
            )
        })?;
    Ok(hosts)
}

/// `list` looks like `n1 4 n2 2`.
fn lsf(list: &str) -> Result<HostList, String> {
    let words: Vec<&str> = list.split_whitespace().collect();
    let entries: Vec<String> = words
        .chunks(2)
        .map(|pair| format!("{}:{}", pair[0], pair.get(1).unwrap_or(&"")))
        .collect();
    HostList::from_option(&entries)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_slurm_and_lsf() {
        assert_eq!(
            slurm("x,y[01-03]", Some("2(x3),1")).unwrap().spelled(),
            "x x y01 y01 y02 y02 y03"
        );
        assert!(slurm("x,y", Some("2(x99999999999)")).is_err());
        assert_eq!(lsf("n1 2 n2 1").unwrap().spelled(), "n1 n1 n2");
        assert!(lsf("n1 2 n2").is_err());
    }

    proptest! {
        #[test]
        fn any_variables_give_few_enough_slots_or_an_error(nodes in r"[ab0-9\[\],-]{0,10}", tasks in r"[0-9(x),]{0,14}") {
            prop_assert!(slurm(&nodes, Some(&tasks)).map_or(0, |list| list.slots) <= MAX_RANKS);
        }
    }
}
