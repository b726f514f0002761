//! Host lists: `--host`, host files and schedulers' allocations, and the placement of ranks on them.

pub mod file;
pub mod names;
pub mod scheduler;

use std::collections::HashMap;

use rmpi_control::MAX_RANKS;

use self::file::Attributes;

/// Where to log in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

impl Host {
    /// A host with ssh's default user and port.
    pub fn named(name: String) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }
}

/// Distinct hosts, and their slots in the order written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostList {
    pub hosts: Vec<Host>,
    runs: Vec<Run>,
    /// The most ranks that a host may have, by its index.
    max_slots: HashMap<usize, usize>,
    indices: HashMap<Host, usize>,
    total_slots: usize,
}

/// Consecutive slots on one host.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Run {
    /// An index into [`HostList::hosts`].
    host: usize,
    slots: usize,
}

/// The order in which ranks take slots.
#[derive(Clone, Copy)]
pub enum Order {
    AsWritten,
    RoundRobin,
}

pub fn too_many() -> String {
    format!("this passes the limit of {MAX_RANKS} ranks")
}

impl HostList {
    /// Adds slots on a host, which may be in the list already. With no slots, the host is left out.
    pub fn add(
        &mut self,
        host: Host,
        slots: usize,
        max_slots: Option<usize>,
    ) -> Result<(), String> {
        if slots > MAX_RANKS - self.total_slots {
            return Err(too_many());
        }
        if slots == 0 {
            return Ok(());
        }
        self.total_slots += slots;
        let index = *self.indices.entry(host.clone()).or_insert(self.hosts.len());
        if index == self.hosts.len() {
            self.hosts.push(host);
        }
        self.runs.push(Run { host: index, slots });
        if let Some(max_slots) = max_slots {
            *self.max_slots.entry(index).or_default() += max_slots.min(MAX_RANKS);
        }
        Ok(())
    }

    /// Adds what `[user@]host[:slots]` stands for, where the host may have ranges. `attributes` are the rest of its
    /// line in a host file.
    fn add_entry(&mut self, text: &str, attributes: &Attributes) -> Result<(), String> {
        let entry = names::split_entry(text)?;
        if entry.slots.is_some() && attributes.slots.is_some() {
            return Err("the slots are given twice".into());
        }
        let slots = entry
            .slots
            .or(attributes.slots)
            .or(attributes.max_slots)
            .unwrap_or(1);
        let user = entry.user.or(attributes.user.as_deref());
        if let Some(user) = user {
            names::check(user)?;
        }
        if slots == 0 {
            return Ok(());
        }
        let max_names = (MAX_RANKS - self.total_slots) / slots;
        for name in names::expand(entry.pattern, max_names)? {
            let host = Host {
                name,
                user: user.map(String::from),
                port: attributes.port,
            };
            self.add(host, slots, attributes.max_slots)?;
        }
        Ok(())
    }

    /// Reads the values of `--host`.
    pub fn from_option(lists: &[String]) -> Result<Self, String> {
        let mut hosts = Self::default();
        for entry in lists.iter().flat_map(|list| names::split_list(list)) {
            hosts
                .add_entry(entry, &Attributes::default())
                .map_err(|reason| format!("--host {entry:?}: {reason}"))?;
        }
        if hosts.hosts.is_empty() {
            Err("--host names no slots\n  Write it as a:2,b:2.".into())
        } else {
            Ok(hosts)
        }
    }

    pub fn total_slots(&self) -> usize {
        self.total_slots
    }

    /// The same hosts, each with the slots that `slots_of` makes of its own.
    pub fn with_slots(&self, slots_of: impl Fn(&Host, usize) -> usize) -> Self {
        let mut runs = self.one_run_each();
        for run in &mut runs {
            run.slots = slots_of(&self.hosts[run.host], run.slots);
        }
        Self {
            total_slots: runs.iter().map(|run| run.slots).sum(),
            runs,
            ..self.clone()
        }
    }

    /// The index of each rank's host. More ranks than slots wrap round.
    pub fn place(&self, ranks: usize, order: Order) -> Result<Vec<usize>, String> {
        if ranks > MAX_RANKS {
            return Err(too_many());
        }
        let one_pass = match order {
            Order::AsWritten => {
                let slots = self
                    .runs
                    .iter()
                    .flat_map(|run| std::iter::repeat_n(run.host, run.slots));
                slots.take(ranks).collect()
            }
            Order::RoundRobin => self.round_robin(ranks),
        };
        let placement: Vec<usize> = one_pass.into_iter().cycle().take(ranks).collect();
        self.check_max_slots(&placement)?;
        Ok(placement)
    }

    fn one_run_each(&self) -> Vec<Run> {
        let mut merged: Vec<Run> = (0..self.hosts.len())
            .map(|host| Run { host, slots: 0 })
            .collect();
        for run in &self.runs {
            merged[run.host].slots += run.slots;
        }
        merged
    }

    /// Takes a slot from each host in turn, until there are `ranks` or more, or none is free.
    fn round_robin(&self, ranks: usize) -> Vec<usize> {
        let mut free = self.one_run_each();
        let mut placement = Vec::new();
        while !free.is_empty() && placement.len() < ranks {
            for run in &mut free {
                placement.push(run.host);
                run.slots -= 1;
            }
            free.retain(|run| run.slots > 0);
        }
        placement
    }

    fn check_max_slots(&self, placement: &[usize]) -> Result<(), String> {
        let mut counts = vec![0; self.hosts.len()];
        for &host in placement {
            counts[host] += 1;
        }
        for (host, count) in counts.into_iter().enumerate() {
            if let Some(&max_slots) = self.max_slots.get(&host)
                && count > max_slots
            {
                return Err(format!(
                    "{} would get {count} ranks, but has max_slots={max_slots}\n  Ask for fewer ranks.",
                    self.hosts[host].name
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
impl HostList {
    /// The ranks' hosts when every slot gets one.
    pub fn spelled(&self) -> String {
        self.spell(self.place(self.total_slots, Order::AsWritten).unwrap())
    }

    fn spell(&self, placement: Vec<usize>) -> String {
        placement
            .into_iter()
            .map(|host| &*self.hosts[host].name)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_follow_the_order_written_and_wrap_round() {
        let list = HostList::from_option(&["a:2,b".into(), "a".into()]).unwrap();
        let placed = |list: &HostList, ranks, order| list.spell(list.place(ranks, order).unwrap());
        assert_eq!(list.spelled(), "a a b a");
        assert_eq!(placed(&list, 6, Order::AsWritten), "a a b a a a");
        assert_eq!(placed(&list, 6, Order::RoundRobin), "a b a a a b");
        let two_each = list.with_slots(|_, _| 2);
        assert_eq!(two_each.spelled(), "a a b b");
        assert_eq!(placed(&two_each, 3, Order::RoundRobin), "a b a");
        let refused = list.place(MAX_RANKS + 1, Order::AsWritten);
        assert!(refused.unwrap_err().contains("limit of 1000000"));
    }
}
