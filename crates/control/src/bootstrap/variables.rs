//! The variables through which launchers tell a task its place.

use crate::message::BOOTSTRAP_VARIABLE;
use crate::settings::variable;

/// Variables in which launchers give the number of their tasks. Slurm's is late, since others run within its steps.
pub const TASK_COUNTS: [&str; 7] = [
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "MPIRUN_NPROCS",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
    "SLURM_STEP_NUM_TASKS",
];
/// Those in which they give a task's own number.
pub const TASK_NUMBERS: [&str; 6] = [
    "PMI_RANK",
    "PMI_ID",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "MP_CHILD",
    "OMPI_COMM_WORLD_RANK",
];
/// The pairs of those that an agent sets too, for programs that look for their place in them.
const BORROWED: [[&str; 2]; 2] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
];

/// The number in a variable, unless that is an agent's, and so speaks of no other launcher.
pub fn number(name: &str) -> Option<usize> {
    let value = |name: &str| variable::<usize>(name).ok().flatten();
    let agents = ["RMPI_RANK", "RMPI_SIZE"].map(value);
    let is_agents = |pair: &[&str; 2]| pair.contains(&name) && pair.map(value) == agents;
    value(name).filter(|_| !BORROWED.iter().any(is_agents))
}

/// Whether launchers tell a task its place through this variable.
pub fn is_launchers_variable(name: &str) -> bool {
    let others = [BOOTSTRAP_VARIABLE, "PMI_FD", "PMIX_NAMESPACE", "PMIX_RANK"];
    others.contains(&name) || TASK_COUNTS.contains(&name) || TASK_NUMBERS.contains(&name)
}
