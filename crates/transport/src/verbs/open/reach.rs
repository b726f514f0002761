//! Finds out which ports are on rank 0's fabric.
//!
//! The lowest rank on each port of each node is that port's *delegate*. The delegates form a tree, and each sends its
//! parent one datagram. So no queue pair hears more than [`CHILDREN`] ranks, however large the job.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::ops::ControlFlow;

use rmpi_verbs::Address;

use crate::Transport;
use crate::fault::Fault;
use crate::tuning::UD_RECEIVES;
use crate::verbs::device::Device;
use crate::verbs::message::Kind;
use crate::verbs::transport::Verbs;

/// A wide tree is shallow, and a port below two that are on other fabrics takes another round for each level.
const CHILDREN: usize = 32;
// The datagrams wait in posted receives until their parent looks.
const _: () = assert!(CHILDREN <= UD_RECEIVES / 2);

/// The fabric of a rank's port, against that of rank 0's.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Reach {
    Same,
    Other,
    /// It did not reach its parent, which may itself be on the wrong fabric.
    Unknown,
}

/// Who sends to whom in one round. Every rank makes the same.
pub struct Tree {
    /// For each rank.
    delegates: Vec<usize>,
    /// The delegates that are known to be on rank 0's fabric. They send nothing.
    roots: Vec<usize>,
    /// Each other delegate and its parent. A parent comes before its children.
    edges: Vec<(usize, usize)>,
}

impl Tree {
    /// `sites` names each rank's node and port. `known` has the last round's verdicts, if rank 0 is still on that port.
    pub fn new(sites: &[impl Hash + Eq], known: &[Reach]) -> Self {
        let mut lowest = HashMap::new();
        let delegates: Vec<usize> = (0..)
            .zip(sites)
            .map(|(rank, site)| *lowest.entry(site).or_insert(rank))
            .collect();
        let confirmed: HashSet<usize> = (delegates.iter().zip(known))
            .filter_map(|(&delegate, &reach)| (reach == Reach::Same).then_some(delegate))
            .collect();
        let (roots, others): (Vec<usize>, Vec<usize>) = (0..delegates.len())
            .filter(|&rank| delegates[rank] == rank)
            .partition(|rank| *rank == 0 || confirmed.contains(rank));
        let parents = roots.iter().chain(&others);
        let parents = parents.flat_map(|&parent| [parent; CHILDREN]);
        let edges = others.iter().copied().zip(parents).collect();
        Self {
            delegates,
            roots,
            edges,
        }
    }

    fn parent(&self, rank: usize) -> Option<usize> {
        let at = self.edges.binary_search_by_key(&rank, |edge| edge.0).ok()?;
        Some(self.edges[at].1)
    }

    /// Sends this rank's datagram, if it has one to send, or says why that cannot be.
    pub fn greet(
        &self,
        verbs: &mut Verbs<impl Device>,
        address_of: impl FnOnce(usize) -> Result<Address, Fault>,
    ) -> Result<(), String> {
        let Some(parent) = self.parent(verbs.port.job.rank) else {
            return Ok(());
        };
        let text = |fault: Fault| fault.message().to_owned();
        let theirs = address_of(parent).map_err(text)?;
        if let Some(obstacle) = verbs.address().obstacle(&theirs) {
            return Err(format!(
                "{} and the port of rank {parent} {obstacle}",
                verbs.port.job.port
            ));
        }
        let sent = verbs
            .datagrams
            .send(&mut verbs.port, parent, Kind::Hello, &[]);
        sent.map_err(text)
    }

    /// Takes what has come and resends what is due. Says whether this rank has no more to wait for. `have_sent` is
    /// whether each rank's [`Self::greet`] has succeeded.
    pub fn listen(
        &self,
        verbs: &mut Verbs<impl Device>,
        have_sent: &[bool],
    ) -> Result<bool, Fault> {
        // No rank sends a frame before all have opened their ports.
        verbs.poll(&mut |_| ControlFlow::Continue(()))?;
        let me = verbs.port.job.rank;
        let parent = self.parent(me).filter(|_| have_sent[me]);
        let is_acknowledged = parent.is_none_or(|parent| verbs.datagrams.sender(parent).is_idle());
        Ok(is_acknowledged && !self.unheard(verbs).iter().any(|&child| have_sent[child]))
    }

    /// This rank's children whose datagrams have not come.
    pub fn unheard(&self, verbs: &Verbs<impl Device>) -> Vec<usize> {
        let is_unheard = |&&(child, parent): &&(usize, usize)| {
            parent == verbs.port.job.rank && !verbs.greeters.contains(&child)
        };
        self.edges
            .iter()
            .filter(is_unheard)
            .map(|edge| edge.0)
            .collect()
    }

    /// Each rank's verdict, if `unheard` are all the delegates whose datagrams have not come.
    pub fn verdicts(&self, unheard: &[usize]) -> Vec<Reach> {
        let unheard: HashSet<&usize> = unheard.iter().collect();
        let mut reach = vec![Reach::Unknown; self.delegates.len()];
        for &root in &self.roots {
            reach[root] = Reach::Same;
        }
        for &(child, parent) in &self.edges {
            reach[child] = match reach[parent] {
                inherited if !unheard.contains(&child) => inherited,
                Reach::Same => Reach::Other,
                _ => Reach::Unknown,
            };
        }
        self.delegates
            .iter()
            .map(|&delegate| reach[delegate])
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use fastrand::Rng;
    use rmpi_control::gate::Secret;
    use rmpi_control::settings::VerbsMode;

    use super::*;
    use crate::tuning::HELLO_TIMEOUT;
    use crate::verbs::port::Job;
    use crate::verbs::simulator::fabric::Fabric;
    use crate::verbs::simulator::models::{Setup, model, verbs};

    #[test]
    fn the_ports_of_2000_nodes_on_two_fabrics_are_sorted_out_in_a_few_rounds() {
        let random = &mut Rng::with_seed(1);
        let is_crossed: Vec<bool> = (0..2000).map(|_| random.bool()).collect();
        let fabric = |(node, port): (usize, bool)| is_crossed[node] != port;
        let mut sites: Vec<_> = (0..16_000).map(|rank| (rank / 8, rank % 2 == 1)).collect();
        let mut reach = Vec::new();
        for _ in 0..4 {
            let tree = Tree::new(&sites, &reach);
            assert!(tree.roots.len() + tree.edges.len() <= 4000);
            let edges = tree.edges.iter();
            let lost =
                edges.filter(|(child, parent)| fabric(sites[*child]) != fabric(sites[*parent]));
            reach = tree.verdicts(&lost.map(|edge| edge.0).collect::<Vec<_>>());
            let wanted = fabric(sites[0]);
            for (site, &verdict) in sites.iter_mut().zip(&reach) {
                let truth = if fabric(*site) == wanted {
                    Reach::Same
                } else {
                    Reach::Other
                };
                assert!(verdict == truth || verdict == Reach::Unknown);
                site.1 ^= verdict == Reach::Other;
            }
        }
        assert!(reach.iter().all(|&verdict| verdict == Reach::Same));
    }

    #[test]
    fn no_rank_hears_more_than_its_children_and_losses_are_made_up() {
        let size = 400;
        let random = &mut Rng::with_seed(2);
        let models = (0..size).map(|index| model(Setup::Infiniband, index, random));
        let fabric = Fabric::new(3, 0.1, models.collect());
        let secret = Secret::generate().unwrap();
        let open = |rank| {
            let job = Job {
                rank,
                size,
                secret,
                mode: VerbsMode::Ud,
                rc_limit: 0,
                cache_veto: Some("the test has none"),
                port: "sim0:1".into(),
            };
            let timed = fabric.clone();
            verbs(&fabric, job, Box::new(move || timed.lock().unwrap().now))
        };
        let mut ranks: Vec<_> = (0..size).map(open).collect();
        let addresses: Vec<_> = ranks.iter().map(Verbs::address).collect();
        let tree = Tree::new(&(0..size).map(|rank| rank / 2).collect::<Vec<_>>(), &[]);
        for rank in &mut ranks {
            let known = addresses.clone();
            let look_up = move |rank: usize| Ok(Some(known[rank]));
            rank.datagrams.look_up_with(Box::new(look_up));
            tree.greet(rank, |rank| Ok(addresses[rank])).unwrap();
        }
        let have_sent = vec![true; size];
        let mut listening: Vec<_> = ranks.iter_mut().collect();
        while fabric.lock().unwrap().now < HELLO_TIMEOUT {
            fabric.lock().unwrap().advance(Duration::from_millis(1));
            listening.retain_mut(|rank| !tree.listen(rank, &have_sent).unwrap());
        }
        assert!(ranks.iter().all(|rank| tree.unheard(rank).is_empty()));
        let heard = ranks.iter().map(|rank| rank.greeters.len());
        assert_eq!(
            (heard.clone().max(), heard.sum()),
            (Some(CHILDREN), size / 2 - 1)
        );
    }
}
