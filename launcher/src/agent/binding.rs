//! Divides the cores that the agent may use among its ranks.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rmpi_control::text;

use crate::machine::{Core, Machine};
use crate::protocol::{Binding, Extent};

/// The cores that this job has for itself. A claim is an abstract socket named after the core, so other jobs on the node
/// see it, and it ends with the agent and leaves no file.
#[derive(Default)]
pub struct Claims(Vec<UnixDatagram>);

impl Claims {
    /// Claims a core, unless another job has.
    pub fn claim(&mut self, core: &Core) -> bool {
        let address = SocketAddr::from_abstract_name(format!("rmpi-core-{}", core.cpus[0]));
        let claim = address.and_then(|address| UnixDatagram::bind_addr(&address));
        claim.map(|claim| self.0.push(claim)).is_ok()
    }
}

/// The CPUs of each local rank. One with none is not bound. `claim` is [`Claims::claim`].
pub fn plan(
    machine: &Machine,
    binding: Binding,
    ranks: usize,
    mut claim: impl FnMut(&Core) -> bool,
) -> Vec<Vec<usize>> {
    let mut plan = vec![Vec::new(); ranks];
    if binding.extent == Extent::Unbound {
        return plan;
    }
    let groups = match binding.dealing {
        Some((domain, _)) => {
            let by_domain = text::group(
                machine
                    .cores
                    .iter()
                    .map(|core| (core.domain(domain), core.clone())),
            );
            by_domain.into_iter().map(|(_, cores)| cores).collect()
        }
        None => vec![machine.cores.clone()],
    };
    let at_a_time = binding.dealing.map_or(1, |(_, ranks)| ranks);
    let dealt = text::group((0..ranks).map(|rank| (rank / at_a_time % groups.len(), rank)));
    let shares = dealt
        .iter()
        .map(|(group, members)| share_out(&groups[*group], members.len(), binding));
    let Some(shares) = shares.collect::<Option<Vec<_>>>() else {
        return match binding.dealing {
            // Domains of unequal size may hold the ranks in another order.
            Some(_) => self::plan(
                machine,
                Binding {
                    dealing: None,
                    ..binding
                },
                ranks,
                claim,
            ),
            None => plan,
        };
    };
    let members = dealt.into_iter().flat_map(|(_, members)| members);
    for (rank, share) in members.zip(shares.into_iter().flatten()) {
        let cores: Vec<&Core> = match binding.extent {
            Extent::Domain(domain) => {
                let is_together = |core: &&Core| core.domain(domain) == share[0].domain(domain);
                machine.cores.iter().filter(is_together).collect()
            }
            Extent::Cores => {
                let own: Vec<_> = share
                    .iter()
                    .filter(|core| claim(core))
                    .take(binding.cores_per_rank)
                    .collect();
                // If other jobs have the cores, the kernel does best with the whole share.
                if own.len() == binding.cores_per_rank {
                    own
                } else {
                    share.iter().collect()
                }
            }
            Extent::Share | Extent::Unbound => share.iter().collect(),
        };
        plan[rank] = cores.iter().flat_map(|core| core.cpus.clone()).collect();
        plan[rank].sort_unstable();
    }
    plan
}

/// Gives each rank neighbouring cores, if there are enough. If only hardware threads are, each counts as a core.
fn share_out(cores: &[Core], ranks: usize, binding: Binding) -> Option<Vec<Vec<Core>>> {
    let needed = ranks * binding.cores_per_rank;
    let units: Vec<Core> = if binding.counts_threads || needed > cores.len() {
        cores.iter().flat_map(Core::threads).collect()
    } else {
        cores.to_vec()
    };
    let first = |rank: usize| rank * units.len() / ranks;
    let share = |rank| units[first(rank)..first(rank + 1)].to_vec();
    (needed <= units.len()).then(|| (0..ranks).map(share).collect())
}

/// A warning, if some ranks or their threads will take turns on a CPU. `threads` has each rank's `OMP_NUM_THREADS`, or 1.
pub fn shortage(
    machine: &Machine,
    binding: Binding,
    plan: &[Vec<usize>],
    threads: &[usize],
) -> Option<String> {
    let ranks = text::counted(plan.len(), "rank");
    let quota = if machine.has_quota() {
        " (the cgroup's quota)"
    } else {
        ""
    };
    let cpus = format!("{}{quota}", text::counted(machine.usable_cpus, "CPU"));
    let most_threads = threads.iter().max()?;
    let cramped = plan
        .iter()
        .zip(threads)
        .find(|(own, threads)| (1..**threads).contains(&own.len()));
    let problem = if plan.len() > machine.usable_cpus {
        format!("{ranks} share {cpus}\n  Start fewer")
    } else if plan.len() * binding.cores_per_rank > machine.usable_cpus {
        format!(
            "{ranks} with --cpus-per-rank {} have only {cpus}\n  Ask for less",
            binding.cores_per_rank
        )
    } else if let Some((own, threads)) = cramped {
        let own = text::counted(own.len(), "CPU");
        format!(
            "OMP_NUM_THREADS is {threads}, but a rank is bound to {own}\n  Use --cpus-per-rank or fewer threads"
        )
    } else if threads.iter().sum::<usize>() > machine.usable_cpus {
        format!(
            "OMP_NUM_THREADS is {most_threads}, but there are {cpus} for {ranks}\n  Use fewer threads"
        )
    } else {
        return None;
    };
    Some(format!(
        "{problem}, or pass --oversubscribe if you mean it."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Plan;

    /// Two sockets of two NUMA nodes, each of them one cache with two cores. CPUs N and N + 8 are one core.
    fn machine(mask: impl Iterator<Item = usize>) -> Machine {
        let sysfs = tempfile::tempdir().unwrap();
        for cpu in 0..16 {
            let core = cpu % 8;
            let list = |width: usize| {
                let first = core / width * width;
                format!(
                    "{first}-{},{}-{}\n",
                    first + width - 1,
                    first + 8,
                    first + width + 7
                )
            };
            for (file, text) in [
                ("topology/core_siblings_list".into(), list(4)),
                ("cache/index3/shared_cpu_list".into(), list(2)),
                ("topology/thread_siblings_list".into(), list(1)),
                (format!("node{}/distance", core / 2), String::new()),
            ] {
                let path = sysfs.path().join(format!("cpu{cpu}/{file}"));
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
        }
        let cpus: Vec<usize> = mask.collect();
        Machine {
            usable_cpus: cpus.len(),
            cores: crate::machine::cores_of(sysfs.path(), cpus),
        }
    }

    fn binding(options: &str) -> Binding {
        let words = format!("rmpirun {options} x");
        let args = crate::spellings::parse(words.split_whitespace().map(Into::into).collect());
        Plan::resolve(&args.unwrap()).unwrap().binding
    }

    fn spelled(plan: Vec<Vec<usize>>) -> String {
        plan.iter()
            .map(|cpus| text::runs(cpus))
            .collect::<Vec<_>>()
            .join(" | ")
    }

    #[test]
    fn each_option_binds_along_the_topology() {
        let machine = machine(0..16);
        for (options, ranks, expected) in [
            ("", 2, "0-3,8-11 | 4-7,12-15"),
            ("", 3, "0-1,8-9 | 2-4,10-12 | 5-7,13-15"),
            ("--bind-to core", 2, "0,8 | 4,12"),
            ("--bind-to hwthread", 2, "0 | 4"),
            ("--bind-to none", 2, " | "),
            ("--bind-to socket", 3, "0-3,8-11 | 0-3,8-11 | 4-7,12-15"),
            ("--bind-to numa", 2, "0-1,8-9 | 4-5,12-13"),
            (
                "--bind-to l3",
                4,
                "0-1,8-9 | 2-3,10-11 | 4-5,12-13 | 6-7,14-15",
            ),
            ("--cpus-per-rank 3", 2, "0-2,8-10 | 4-6,12-14"),
            (
                "--cpus-per-rank 4",
                4,
                "0-1,8-9 | 2-3,10-11 | 4-5,12-13 | 6-7,14-15",
            ),
            ("--cpus-per-rank 9", 2, " | "),
            (
                "--bind-to core --map-by socket:PE=2",
                4,
                "0-1,8-9 | 4-5,12-13 | 2-3,10-11 | 6-7,14-15",
            ),
            ("--map-by ppr:2:socket:pe=1", 4, "0,8 | 2,10 | 4,12 | 6,14"),
            ("--ranks-per-socket 2", 2, "0-1,8-9 | 2-3,10-11"),
            ("--map-by numa --bind-to core", 3, "0,8 | 2,10 | 4,12"),
            ("--depth 2 --cpu-bind depth", 2, "0,8 | 4,12"),
        ] {
            assert_eq!(
                spelled(plan(&machine, binding(options), ranks, |_| true)),
                expected,
                "{options}"
            );
        }
        assert_eq!(
            plan(&machine, binding(""), 16, |_| true).concat()[..4],
            [0, 8, 1, 9]
        );
        assert!(
            plan(&machine, binding("--bind-to socket"), 17, |_| true)
                .concat()
                .is_empty()
        );
    }

    #[test]
    fn binding_keeps_to_the_mask_and_avoids_other_jobs() {
        let lopsided = machine(3..8);
        let dealt = plan(
            &lopsided,
            binding("--map-by socket --bind-to core"),
            4,
            |_| true,
        );
        assert_eq!(spelled(dealt), "3 | 4 | 5 | 6");
        let is_free = |core: &Core| core.cpus[0] == 6;
        assert_eq!(
            spelled(plan(&lopsided, binding("--bind-to core"), 2, is_free)),
            "3-4 | 6"
        );
    }

    #[test]
    fn too_few_cpus_are_named() {
        let warning = |usable_cpus, options: &str, ranks, threads| {
            let machine = Machine {
                usable_cpus,
                ..machine(0..16)
            };
            let plan = plan(&machine, binding(options), ranks, |_| true);
            shortage(&machine, binding(options), &plan, &vec![threads; ranks]).unwrap_or_default()
        };
        assert_eq!(warning(16, "", 16, 1) + &warning(16, "", 2, 8), "");
        assert!(warning(16, "", 17, 1).starts_with("17 ranks share 16 CPUs\n"));
        assert!(warning(4, "", 5, 1).starts_with("5 ranks share 4 CPUs (the cgroup's quota)"));
        assert!(warning(16, "--cpus-per-rank 9", 2, 1).contains("--cpus-per-rank 9 have only 16"));
        assert!(
            warning(16, "--bind-to core", 2, 4).contains("is 4, but a rank is bound to 2 CPUs")
        );
        assert!(warning(16, "--bind-to none", 2, 9).contains("is 9, but there are 16 CPUs for 2"));
    }
}
