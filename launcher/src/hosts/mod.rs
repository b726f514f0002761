//! Host lists: `--host`, host files and schedulers' allocations, and the placement of ranks on them.

pub mod file;
pub mod names;
pub mod scheduler;

use std::collections::HashMap;

use rmpi_control::MAX_RANKS;

use crate::args::MapBy;

/// Where to log in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

/// Distinct hosts, and their slots in the order written.
#[derive(Debug, Default, PartialEq)]
pub struct HostList {
    pub hosts: Vec<Host>,
    /// A host's index, and a number of slots.
    runs: Vec<(usize, usize)>,
    /// The most ranks that a host may have, by its index.
    limits: HashMap<usize, usize>,
    indices: HashMap<Host, usize>,
    slots: usize,
}

pub fn too_many() -> String {
    format!("this passes the limit of {MAX_RANKS} ranks")
}

impl HostList {
    pub fn add(&mut self, host: Host, slots: usize, limit: Option<usize>) -> Result<(), String> {
        self.slots = self.slots.saturating_add(slots);
        if self.slots > MAX_RANKS {
            return Err(too_many());
        }
        if slots > 0 {
            let index = *self.indices.entry(host.clone()).or_insert(self.hosts.len());
            self.hosts
                .extend((index == self.hosts.len()).then_some(host));
            self.runs.push((index, slots));
            if let Some(limit) = limit {
                *self.limits.entry(index).or_default() += limit.min(MAX_RANKS);
            }
        }
        Ok(())
    }

    /// Adds what `[user@]host[:slots]` stands for, where the host may have ranges. `rest` supplies what it leaves out.
    pub fn add_entry(&mut self, entry: &str, rest: &file::Attributes) -> Result<(), String> {
        let (user, pattern, slots) = names::split_entry(entry)?;
        if slots.is_some() && rest.slots.is_some() {
            return Err("the slots are given twice".into());
        }
        let slots = slots.or(rest.slots).or(rest.max_slots).unwrap_or(1);
        let user = user.map(String::from).or_else(|| rest.user.clone());
        user.as_deref().map(names::check).transpose()?;
        let room = (MAX_RANKS - self.slots.min(MAX_RANKS)).checked_div(slots);
        // A host with no slots is left out.
        let names = room
            .map(|room| names::expand(pattern, room))
            .transpose()?
            .unwrap_or_default();
        names.into_iter().try_for_each(|name| {
            self.add(
                Host {
                    name,
                    user: user.clone(),
                    port: rest.port,
                },
                slots,
                rest.max_slots,
            )
        })
    }

    /// Reads the values of `--host`.
    pub fn from_option(lists: &[String]) -> Result<Self, String> {
        let mut hosts = Self::default();
        for entry in lists.iter().flat_map(|list| names::split_list(list)) {
            hosts
                .add_entry(entry, &file::Attributes::default())
                .map_err(|reason| format!("--host {entry:?}: {reason}"))?;
        }
        if hosts.hosts.is_empty() {
            Err("--host names no slots\n  Write it as a:2,b:2.".into())
        } else {
            Ok(hosts)
        }
    }

    /// The index of each rank's host. More ranks than slots wrap round.
    pub fn place(
        &self,
        ranks: Option<usize>,
        per_node: Option<usize>,
        map_by: MapBy,
    ) -> Result<Vec<usize>, String> {
        let runs = per_node.map_or(self.runs.clone(), |slots| {
            (0..self.hosts.len()).map(|host| (host, slots)).collect()
        });
        let slots: usize = runs.iter().map(|(_, slots)| slots).sum();
        let ranks = Some(ranks.unwrap_or(slots))
            .filter(|&ranks| ranks <= MAX_RANKS)
            .ok_or_else(too_many)?;
        let mut one_round: Vec<usize> = Vec::new();
        if map_by == MapBy::Slot {
            one_round.extend(
                runs.iter()
                    .flat_map(|&(host, slots)| std::iter::repeat_n(host, slots))
                    .take(ranks),
            );
        } else {
            let mut free: Vec<(usize, usize)> =
                (0..self.hosts.len()).map(|host| (host, 0)).collect();
            runs.iter().for_each(|&(host, slots)| free[host].1 += slots);
            while !free.is_empty() && one_round.len() < ranks {
                free.retain_mut(|(host, slots)| {
                    one_round.push(*host);
                    *slots -= 1;
                    *slots > 0
                });
            }
        }
        let placement: Vec<usize> = one_round.into_iter().cycle().take(ranks).collect();
        let mut counts = vec![0; self.hosts.len()];
        placement.iter().for_each(|&host| counts[host] += 1);
        match counts
            .iter()
            .enumerate()
            .find(|(host, count)| self.limits.get(host).is_some_and(|limit| *count > limit))
        {
            Some((host, count)) => Err(format!(
                "{} would get {count} ranks, but has max_slots={}\n  Ask for fewer ranks.",
                self.hosts[host].name, self.limits[&host]
            )),
            None => Ok(placement),
        }
    }
}

#[cfg(test)]
impl HostList {
    /// The ranks' hosts when every slot gets one.
    pub fn spelled(&self) -> String {
        self.spell(self.place(None, None, MapBy::Slot).unwrap())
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
        let placed =
            |ranks, per_node, map_by| list.spell(list.place(ranks, per_node, map_by).unwrap());
        assert_eq!(placed(None, None, MapBy::Slot), "a a b a");
        assert_eq!(placed(Some(6), None, MapBy::Slot), "a a b a a a");
        assert_eq!(placed(Some(6), None, MapBy::Node), "a b a a a b");
        assert_eq!(placed(None, Some(2), MapBy::Slot), "a a b b");
        assert_eq!(placed(Some(3), Some(2), MapBy::Node), "a b a");
        assert!(
            list.place(None, Some(MAX_RANKS), MapBy::Slot)
                .unwrap_err()
                .contains("limit of 1000000")
        );
    }
}
