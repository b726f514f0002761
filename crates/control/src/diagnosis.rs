//! Turns the ranks' answers into the words that a user reads when a job is stuck.

use std::collections::BTreeMap;

use crate::message::{Summary, Waiting};
use crate::text;

const MAX_ROWS: usize = 24;
const MAX_HINTS: usize = 4;

/// What is known of one rank. A slice of these is indexed by rank.
pub struct RankState<'a> {
    /// Its node.
    pub host: &'a str,
    /// What it waits for, or else what it does instead.
    pub state: Result<&'a Waiting, &'a str>,
}

/// How a row names the peer of its ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Peer {
    None,
    Rank(usize),
    /// This far from each rank itself, round the ends.
    Offset(isize),
}

/// A row for each group of ranks that do the same thing, then the ranks' hints.
pub fn activities(ranks: &[RankState]) -> String {
    let keys = ranks
        .iter()
        .enumerate()
        .map(|(rank, RankState { state, .. })| match state {
            Ok(it) => (
                (
                    &*it.call,
                    it.peer.map_or(Peer::None, Peer::Rank),
                    &*it.detail,
                    &*it.site,
                ),
                rank,
            ),
            Err(activity) => ((*activity, Peer::None, "", ""), rank),
        });
    // Ranks that share a peer with no other rank may still share an offset, as in a ring.
    let regrouped =
        text::group(keys)
            .into_iter()
            .flat_map(|((call, peer, detail, site), members)| {
                let peer = match (peer, &members[..]) {
                    (Peer::Rank(peer), &[rank]) if ranks.len() > 2 => {
                        Peer::Offset(offset(rank, peer, ranks.len()))
                    }
                    _ => peer,
                };
                members
                    .into_iter()
                    .map(move |rank| ((call, peer, detail, site), rank))
            });
    let is_spread = ranks.iter().any(|rank| rank.host != ranks[0].host);
    let row = |((call, peer, detail, site), members): ((&str, Peer, &str, &str), Vec<usize>)| {
        let peer = match (peer, &members[..]) {
            (Peer::None, _) => String::new(),
            (Peer::Rank(peer), _) => format!(" rank {peer}"),
            (Peer::Offset(by), &[rank]) => format!(
                " rank {}",
                (rank as isize + by).rem_euclid(ranks.len() as isize)
            ),
            (Peer::Offset(by), _) => {
                format!(" own rank {} {}", if by < 0 { '-' } else { '+' }, by.abs())
            }
        };
        let hosts = is_spread.then(|| text::names(members.iter().map(|&rank| ranks[rank].host)));
        vec![
            text::ranks(&members),
            format!("{call}{peer}{detail}"),
            site.into(),
            hosts.unwrap_or_default(),
        ]
    };
    let rows: Vec<Vec<String>> = text::group(regrouped).into_iter().map(row).collect();
    let hints = text::group(
        waiting(ranks)
            .flat_map(|(_, it)| &it.hints)
            .map(|hint| (hint, ())),
    );
    let hints = hints
        .iter()
        .take(MAX_HINTS)
        .map(|(hint, _)| format!("\n  {hint}"));
    text::table(&rows, MAX_ROWS) + &hints.collect::<String>()
}

fn offset(rank: usize, peer: usize, size: usize) -> isize {
    let ahead = (peer % size + size - rank) % size;
    if ahead > size / 2 {
        ahead as isize - size as isize
    } else {
        ahead as isize
    }
}

fn waiting<'a>(ranks: &'a [RankState]) -> impl Iterator<Item = (usize, &'a Waiting)> {
    ranks
        .iter()
        .enumerate()
        .filter_map(|(rank, it)| Some((rank, it.state.ok()?)))
}

/// The first cause of a deadlock, and who waits for whom.
pub fn deadlock(ranks: &[RankState]) -> String {
    let cause = mismatch(ranks)
        .or_else(|| deserter(ranks))
        .unwrap_or_else(|| "every rank is waiting".into());
    format!("deadlock: {cause}\n{}", activities(ranks))
}

fn mismatch(ranks: &[RankState]) -> Option<String> {
    let mut first_callers = BTreeMap::new();
    waiting(ranks)
        .filter_map(|(rank, it)| Some((rank, it.collective.as_ref()?)))
        .find_map(|(rank, call)| {
            let (other, first) = *first_callers.entry(call.id).or_insert((rank, call));
            (first.fingerprint != call.fingerprint)
                .then(|| mismatched((other, &first.description), (rank, &call.description)))
        })
}

/// Says that two ranks disagree on a collective.
pub fn mismatched(one: (usize, &str), other: (usize, &str)) -> String {
    let ((low, low_call), (high, high_call)) = (one.min(other), one.max(other));
    format!(
        "mismatched collectives: rank {low} called {low_call}, but rank {high} called {high_call}"
    )
}

fn deserter(ranks: &[RankState]) -> Option<String> {
    let has_left = |rank: &&usize| {
        ranks
            .get(**rank)
            .is_some_and(|it| it.state.is_ok_and(|it| it.tally.blocked == 0))
    };
    let (rank, &left) =
        waiting(ranks).find_map(|(rank, it)| Some((rank, it.needs.iter().find(has_left)?)))?;
    Some(format!(
        "rank {left} on {} finalized while rank {rank} still needs it",
        ranks[left].host
    ))
}

/// Names the nodes between which frames are lost.
pub fn fabric_failure(ranks: &[RankState]) -> String {
    let mut missing = BTreeMap::<(&str, &str), i64>::new();
    for (rank, it) in waiting(ranks) {
        for traffic in &it.traffic {
            *missing
                .entry((ranks[rank].host, &traffic.host))
                .or_default() += traffic.sent as i64;
            *missing
                .entry((&traffic.host, ranks[rank].host))
                .or_default() -= traffic.received as i64;
        }
    }
    let links = missing
        .iter()
        .filter(|(_, count)| **count > 0)
        .map(|((from, to), _)| format!("from {from} to {to}"));
    let links: Vec<String> = links.collect();
    format!(
        "the fabric has failed: nothing arrives {}\n{}\n  Check the ports, cables and firewalls of those hosts; \
         `rmpirun --check` shows their ports.",
        if links.is_empty() {
            "between the nodes".into()
        } else {
            text::names(links.iter().map(String::as_str))
        },
        activities(ranks),
    )
}

/// The one warning about messages that were sent and never received.
pub fn unreceived<'a>(summaries: impl IntoIterator<Item = &'a Summary>) -> Option<String> {
    let mut lost = summaries
        .into_iter()
        .filter_map(|summary| summary.unreceived.as_ref());
    let (first_count, example) = lost.next()?;
    Some(
        match lost.fold(*first_count, |sum, (count, _)| sum.saturating_add(*count)) {
            1 => format!("1 message was never received: {example}"),
            count => format!("{count} messages were never received, such as {example}"),
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::termination::Tally;

    fn report(size: usize, peer: impl Fn(usize) -> usize) -> String {
        let receive = |rank| Waiting {
            tally: Tally {
                blocked: 1,
                ..Tally::default()
            },
            call: "recv from".into(),
            peer: Some(peer(rank)),
            detail: ", tag 7".into(),
            ..Waiting::default()
        };
        let waits: Vec<Waiting> = (0..size).map(receive).collect();
        deadlock(
            &waits
                .iter()
                .map(|it| RankState {
                    host: "a",
                    state: Ok(it),
                })
                .collect::<Vec<_>>(),
        )
    }

    #[test]
    fn alike_ranks_share_a_row() {
        let heading = "deadlock: every rank is waiting\n";
        let ring = report(1000, |rank| (rank + 999) % 1000);
        assert_eq!(
            ring,
            format!("{heading}  ranks 0-999  recv from own rank - 1, tag 7")
        );
        let star = report(64, |rank| usize::from(rank == 0));
        assert_eq!(
            star,
            format!(
                "{heading}  rank 0      recv from rank 1, tag 7\n  ranks 1-63  recv from rank 0, tag 7"
            )
        );
        assert!(report(1000, |rank| rank * 7 % 1000).lines().count() <= MAX_ROWS + 2);
    }
}
