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

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The scheduler whose allocation this is, and its hosts.
pub fn allocation(variable: Lookup) -> Option<(Scheduler, Result<HostList, String>)> {
    if variable("SLURM_JOB_NODELIST").is_some() || !het_suffixes(variable).is_empty() {
        let mut hosts = HostList::default();
        let read = add_slurm_components(&mut hosts, variable);
        return Some((Scheduler::Slurm, read.map(|()| hosts)));
    }
    for (name, scheduler) in [
        ("PE_HOSTFILE", Scheduler::GridEngine),
        ("PBS_NODEFILE", Scheduler::Other),
        ("LSB_DJOB_HOSTFILE", Scheduler::Other),
    ] {
        if let Some(path) = variable(name) {
            let hosts = file::read(Path::new(&path)).map_err(|reason| format!("{name}: {reason}"));
            return Some((scheduler, hosts));
        }
    }
    let list = variable("LSB_MCPU_HOSTS")?;
    let hosts = lsf(&list).map_err(|reason| format!("LSB_MCPU_HOSTS: {reason}"));
    Some((Scheduler::Other, hosts))
}

/// What ends the names of the variables of each component of a heterogeneous Slurm job.
pub fn het_suffixes(variable: Lookup) -> Vec<String> {
    let suffixes = (0..).map(|component| format!("_HET_GROUP_{component}"));
    let exists = |suffix: &String| variable(&format!("SLURM_JOB_NODELIST{suffix}")).is_some();
    suffixes.take_while(exists).collect()
}

fn add_slurm_components(hosts: &mut HostList, variable: Lookup) -> Result<(), String> {
    let mut suffixes = het_suffixes(variable);
    if suffixes.is_empty() {
        suffixes.push(String::new());
    }
    suffixes
        .iter()
        .try_for_each(|suffix| add_slurm_component(hosts, suffix, variable))
}

/// Adds the hosts of the Slurm variables whose names end in `suffix`.
pub fn add_slurm_component(
    hosts: &mut HostList,
    suffix: &str,
    variable: Lookup,
) -> Result<(), String> {
    let value = |name: &str| variable(&format!("{name}{suffix}"));
    let nodes = value("SLURM_JOB_NODELIST").unwrap_or_default();
    let tasks = value("SLURM_TASKS_PER_NODE").or_else(|| value("SLURM_JOB_CPUS_PER_NODE"));
    add_slurm(hosts, &nodes, tasks.as_deref()).map_err(|reason| {
        let tasks = tasks.unwrap_or_default();
        format!(
            "SLURM_JOB_NODELIST{suffix}={nodes:?}, SLURM_TASKS_PER_NODE{suffix}={tasks:?}: {reason}"
        )
    })
}

/// `nodes` looks like `x,y[01-03]`, and `tasks` like `2(x3),1`. Without `tasks`, each node has one slot.
fn add_slurm(hosts: &mut HostList, nodes: &str, tasks: Option<&str>) -> Result<(), String> {
    let mut names = Vec::new();
    for pattern in names::split_list(nodes) {
        names.extend(names::expand(pattern, MAX_RANKS - names.len())?);
    }
    let counts = match tasks {
        // One count more than there are nodes is enough to show a mismatch.
        Some(tasks) => task_counts(tasks, names.len() + 1)?,
        None => vec![1; names.len()],
    };
    if names.is_empty() || counts.len() != names.len() {
        return Err(
            "they do not list the same number of nodes\n  Name the hosts with --host.".into(),
        );
    }
    for (name, slots) in names.into_iter().zip(counts) {
        hosts.add(Host::named(name), slots, None)?;
    }
    if hosts.hosts.is_empty() {
        return Err("no node has a task\n  Name the hosts with --host.".into());
    }
    Ok(())
}

/// Expands `2(x3),1` to 2, 2, 2, 1, but to no more than `limit` counts.
fn task_counts(tasks: &str, limit: usize) -> Result<Vec<usize>, String> {
    let mut counts = Vec::new();
    for run in tasks.split(',') {
        let repeated = run.strip_suffix(')').and_then(|run| run.split_once("(x"));
        let (count, repeats) = repeated.unwrap_or((run, "1"));
        let count = names::count(count)?;
        let repeats = names::count(repeats)?.min(limit - counts.len());
        counts.extend(std::iter::repeat_n(count, repeats));
    }
    Ok(counts)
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

    fn slurm(nodes: &str, tasks: Option<&str>) -> Result<HostList, String> {
        let mut hosts = HostList::default();
        add_slurm(&mut hosts, nodes, tasks).map(|()| hosts)
    }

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

    #[test]
    fn an_allocation_needs_a_task() {
        assert!(
            slurm("c", Some("00"))
                .unwrap_err()
                .contains("no node has a task")
        );
        assert_eq!(slurm("c,d", Some("0,1")).unwrap().spelled(), "d");
    }

    proptest! {
        #[test]
        fn any_variables_give_few_enough_slots_or_an_error(nodes in r"[ab0-9\[\],-]{0,10}", tasks in r"[0-9(x),]{0,14}") {
            prop_assert!(slurm(&nodes, Some(&tasks)).map_or(0, |list| list.total_slots) <= MAX_RANKS);
        }
    }
}
