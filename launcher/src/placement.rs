//! Which host each rank of each program runs on.

use std::collections::HashMap;

use rmpi_control::{MAX_RANKS, system, text};

use crate::args::{Args, MapBy, Part};
use crate::hosts::{self, Host, HostList, Order};
use crate::machine;
use crate::protocol::{Binding, Domain, NodeSize};

pub struct Placement {
    /// Each rank's index into [`Placer::hosts`].
    pub hosts: Vec<usize>,
    /// The lowest rank of each program.
    pub first_ranks: Vec<usize>,
}

pub struct Placer {
    /// Every host that the command line names, once.
    pub hosts: Vec<Host>,
    indices: HashMap<Host, usize>,
    /// The first is the first program's, and also serves the programs that name no hosts.
    lists: Vec<HostList>,
    programs: Vec<Request>,
    order: Order,
    slots: Slots,
    /// The ranks that options name, each after its option.
    named_ranks: Vec<(&'static str, usize)>,
}

/// What one program asks for.
struct Request {
    /// An index into [`Placer::lists`].
    list: usize,
    /// By default there is a rank for each slot.
    ranks: Option<usize>,
}

/// How many slots a host has.
#[derive(Clone, Copy)]
enum Slots {
    AsWritten,
    PerNode(usize),
    PerDomain(Domain, usize),
    /// As written, or fewer if the host lacks the cores for them and the ranks still fit.
    WithCores(Binding),
}

impl Placer {
    /// `allocated` is the scheduler's list, if there is one.
    pub fn new(
        args: &Args,
        binding: Binding,
        allocated: Option<Result<HostList, String>>,
    ) -> Result<Self, String> {
        let first = if args.first.names_hosts() {
            named_by(&args.first)?
        } else {
            allocated.unwrap_or_else(|| this_machine(args, binding))?
        };
        let mut lists = vec![first];
        let mut programs = Vec::new();
        for (index, part) in args.parts().enumerate() {
            if !args.others.is_empty() && part.ranks.is_none() && !part.names_hosts() {
                let name = part.command.first().cloned().unwrap_or_default();
                return Err(format!(
                    "the job has several programs, so {name:?} needs -n or -H\n  {COLON_ADVICE}"
                ));
            }
            let mut list = 0;
            if index > 0 && part.names_hosts() {
                list = lists.len();
                lists.push(named_by(part)?);
            }
            programs.push(Request {
                list,
                ranks: part.ranks,
            });
        }
        let hosts: Vec<Host> = text::distinct(lists.iter().flat_map(|list| &list.hosts))
            .cloned()
            .collect();
        let debugged = args.debug.iter().map(|debugger| ("--debug", debugger.rank));
        Ok(Self {
            indices: hosts.iter().cloned().zip(0..).collect(),
            hosts,
            lists,
            programs,
            order: match args.map_by {
                MapBy::Node => Order::RoundRobin,
                _ => Order::AsWritten,
            },
            slots: match (
                args.ranks_per_node,
                args.ranks_per_domain(),
                args.cpus_per_rank,
            ) {
                (Some(ranks), ..) => Slots::PerNode(ranks),
                (_, Some((domain, ranks)), _) => Slots::PerDomain(domain, ranks),
                (.., Some(_)) => Slots::WithCores(binding),
                _ => Slots::AsWritten,
            },
            named_ranks: debugged
                .chain(args.stdin_rank().map(|rank| ("--stdin", rank)))
                .collect(),
        })
    }

    /// Whether the placement depends on the hosts' hardware.
    pub fn needs_sizes(&self) -> bool {
        matches!(self.slots, Slots::PerDomain(..) | Slots::WithCores(_))
    }

    /// `size_of` takes an index into [`Self::hosts`].
    pub fn place(&self, size_of: &dyn Fn(usize) -> Option<NodeSize>) -> Result<Placement, String> {
        let mut counts = vec![0; self.programs.len()];
        let mut total = 0;
        let mut queues = Vec::new();
        for (index, written) in self.lists.iter().enumerate() {
            let users = || (0..).zip(&self.programs).filter(|(_, it)| it.list == index);
            let wanted = users().map(|(_, it)| it.ranks).sum();
            let list = self.with_slots(written, wanted, &|host| size_of(self.indices[host]));
            let mut ranks = 0;
            for (program, request) in users() {
                counts[program] = request.ranks.unwrap_or(list.total_slots());
                ranks += counts[program];
            }
            total += ranks;
            if total > MAX_RANKS {
                return Err(hosts::too_many());
            }
            let indices: Vec<usize> = list.hosts.iter().map(|host| self.indices[host]).collect();
            queues.push(
                list.place(ranks, self.order)?
                    .into_iter()
                    .map(move |host| indices[host]),
            );
        }
        if let Some((option, rank)) = self.named_ranks.iter().find(|&&(_, rank)| rank >= total) {
            return Err(format!(
                "{option} {rank}: the job has only {}",
                text::counted(total, "rank")
            ));
        }
        let mut hosts = Vec::new();
        let mut first_ranks = Vec::new();
        for (request, count) in self.programs.iter().zip(counts) {
            first_ranks.push(hosts.len());
            hosts.extend(queues[request.list].by_ref().take(count));
        }
        Ok(Placement { hosts, first_ranks })
    }

    /// `wanted` is the number of ranks that `list` must hold, if the user has given one.
    fn with_slots(
        &self,
        list: &HostList,
        wanted: Option<usize>,
        size_of: &dyn Fn(&Host) -> Option<NodeSize>,
    ) -> HostList {
        match self.slots {
            Slots::AsWritten => list.clone(),
            Slots::PerNode(ranks) => list.with_slots(|_, _| ranks),
            Slots::PerDomain(domain, ranks) => list.with_slots(|host, _| {
                let domains = size_of(host).map(|size| match domain {
                    Domain::Numa => size.numa_nodes,
                    _ => size.sockets,
                });
                ranks * domains.unwrap_or(1)
            }),
            Slots::WithCores(binding) => {
                let fewer = list.with_slots(|host, slots| {
                    size_of(host).map_or(slots, |size| slots.min(capacity(size, binding)))
                });
                let do_ranks_fit = wanted.is_some_and(|ranks| ranks <= fewer.total_slots());
                if do_ranks_fit && fewer.total_slots() < list.total_slots() {
                    fewer
                } else {
                    list.clone()
                }
            }
        }
    }
}

pub const COLON_ADVICE: &str = "To pass `:` as an argument, put `--` before the program.";

/// How many ranks a node has the cores for, and at least one.
fn capacity(size: NodeSize, binding: Binding) -> usize {
    let cores = if binding.counts_threads {
        size.cpus
    } else {
        size.cores
    };
    (cores / binding.cores_per_rank).max(1)
}

fn named_by(part: &Part) -> Result<HostList, String> {
    match &part.hostfile {
        Some(path) => hosts::file::read(path),
        None => HostList::from_option(&part.host),
    }
}

/// This host, with as many slots as the launcher has CPUs for.
fn this_machine(args: &Args, binding: Binding) -> Result<HostList, String> {
    let slots = match args.cpus_per_rank {
        Some(_) => capacity(machine::Machine::read().size(), binding),
        None => machine::usable_cpus(),
    };
    let mut list = HostList::default();
    list.add(Host::named(system::hostname()), slots, None)?;
    Ok(list)
}

#[cfg(test)]
mod tests {
    use crate::plan::Plan;
    use crate::protocol::NodeSize;

    /// The ranks' hosts, where `a` has two sockets of four cores with two threads each, and `b` is half of that.
    fn placed(line: &str) -> String {
        let words = format!("rmpirun {line}")
            .split(' ')
            .map(Into::into)
            .collect();
        let placer = Plan::resolve(&crate::spellings::parse(words).unwrap())
            .unwrap()
            .placer;
        let size_of = |host: usize| {
            let sockets = if placer.hosts[host].name == "a" { 2 } else { 1 };
            Some(NodeSize {
                sockets,
                numa_nodes: 2 * sockets,
                cores: 4 * sockets,
                cpus: 8 * sockets,
            })
        };
        let hosts = placer.place(&size_of).unwrap().hosts;
        hosts
            .into_iter()
            .map(|host| &*placer.hosts[host].name)
            .collect()
    }

    #[test]
    fn slots_follow_each_hosts_own_hardware() {
        assert_eq!(placed("-H a,b --map-by ppr:2:socket:pe=2 x"), "aaaabb");
        assert_eq!(placed("-H a:8,b:4 -n 3 --map-by socket:PE=4 x"), "aab");
        assert_eq!(
            placed("-H a:8,b:4 -n 5 --cpus-per-rank 4 --use-hwthread-cpus x"),
            "aaaab"
        );
        assert_eq!(placed("-H a:3,b:1 --cpus-per-rank 4 x"), "aaab");
    }

    #[test]
    fn a_program_without_hosts_takes_the_next_slots_of_the_first() {
        assert_eq!(placed("-H a:2,b:2 -n 1 x : -H c:2 y : -n 2 z"), "accab");
    }
}
