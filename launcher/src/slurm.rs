//! The `srun` commands that start agents inside a Slurm allocation.

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::Command;

use crate::environment::variable;
use crate::hosts::{Host, HostList, scheduler};

/// What `sbatch` and `salloc` say about each task. srun would take these for options, and confine an agent, with all
/// its ranks, to the CPUs or GPUs of one task. The ranks get them back, to size their threads.
pub const TASK_VARIABLES: &[&str] = &[
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
];
/// More that srun would take for options which do not fit an agent.
const STEP_VARIABLES: &[&str] = &[
    "SLURM_EXACT",
    "SLURM_HINT",
    "SLURM_LABELIO",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_GPU",
];
/// From Slurm 23.11, it gives a step all of the job's resources on its nodes. Older releases ignore it.
const EXTERNAL_LAUNCHER: &str = "SLURM_EXTERNAL_LAUNCHER";
/// These describe the agents' step, and would mislead a program that a rank starts.
pub const AGENT_VARIABLES: [&str; 2] = [EXTERNAL_LAUNCHER, "SLURM_STEP_NUM_TASKS"];

pub struct Slurm {
    /// In a heterogeneous job, the component that each host belongs to.
    components: HashMap<String, usize>,
}

impl Slurm {
    pub fn new() -> Result<Self, String> {
        let mut components = HashMap::new();
        for (component, suffix) in scheduler::het_suffixes(&variable).iter().enumerate() {
            let mut list = HostList::default();
            scheduler::add_slurm_component(&mut list, suffix, &variable)?;
            for host in list.hosts {
                components.entry(host.name).or_insert(component);
            }
        }
        Ok(Self { components })
    }

    /// A job step can span only hosts for which this is equal.
    pub fn component(&self, host: &Host) -> Option<usize> {
        self.components.get(&host.name).copied()
    }

    /// A step of one task, whose standard input and output pass through unchanged.
    pub fn step_on(&self, host: &Host, task: &[OsString]) -> Command {
        let mut command = self.srun(&[host]);
        command.arg("--unbuffered").args(task);
        command
    }

    /// A step with a task on each of `hosts`. All read the same input, and each outlives the others.
    pub fn step_across(&self, hosts: &[&Host], task: &[OsString]) -> Command {
        let mut command = self.srun(hosts);
        command.args(["--input=all", "--wait=0", "--kill-on-bad-exit=0"]);
        command.args(task);
        command
    }

    fn srun(&self, hosts: &[&Host]) -> Command {
        let count = hosts.len().to_string();
        let names: Vec<&str> = hosts.iter().map(|host| &*host.name).collect();
        let component = self.component(hosts[0]);
        let mut command = Command::new("srun");
        command.args(component.map(|component| format!("--het-group={component}")));
        command.args(["-N", &count, "-n", &count]);
        // An argument holds 128 KiB, so the list is left out where it says nothing.
        if component.is_some() || hosts.len() == 1 || variable("SLURM_JOB_NUM_NODES") != Some(count)
        {
            command.args(["-w", &names.join(",")]);
        }
        // An agent gets all the allocated CPUs of its node, and binds the ranks itself.
        command.args(["--overlap", "--whole", "--cpu-bind=none", "--mpi=none"]);
        command.env(EXTERNAL_LAUNCHER, "1");
        for name in TASK_VARIABLES.iter().chain(STEP_VARIABLES) {
            command.env_remove(name);
            command.env_remove(format!("{name}_HET_GROUP_{}", component.unwrap_or(0)));
        }
        command
    }
}
