//! Turns the ranks' answers into the report that a user reads when a job is stuck.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::message::{ANY_RANK, Summary, Waiting};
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
    /// The rank's own number plus this, modulo the job's size.
    Offset(isize),
}

/// What a rank is doing. Ranks with equal activities share a row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Activity<'a> {
    call: &'a str,
    peer: Peer,
    detail: &'a str,
    communicator: &'a str,
    site: &'a str,
}

impl<'a> Activity<'a> {
    fn of(rank: &RankState<'a>) -> Self {
        match rank.state {
            Ok(waiting) => Self {
                call: &waiting.call,
                peer: waiting.peer.map_or(Peer::None, Peer::Rank),
                detail: &waiting.detail,
                communicator: &waiting.communicator,
                site: &waiting.site,
            },
            Err(instead) => Self {
                call: instead,
                peer: Peer::None,
                detail: "",
                communicator: "",
                site: "",
            },
        }
    }

    /// "recv from rank 3, tag 7", for these `members` of `ranks`.
    fn describe(&self, members: &[usize], ranks: &[RankState]) -> String {
        let first = ranks[members[0]].state.ok();
        let peer = match (self.peer, members, first.and_then(|it| it.peer)) {
            (Peer::Offset(offset), [_, _, ..], _) => {
                let sign = if offset < 0 { '-' } else { '+' };
                format!(" own rank {sign} {}", offset.abs())
            }
            (.., Some(peer)) => match first.and_then(|it| it.peer_in_communicator) {
                Some(number) => format!(" rank {peer} ({number} in the communicator)"),
                None => format!(" rank {peer}"),
            },
            (.., None) => String::new(),
        };
        let mut text = format!("{}{peer}{}", self.call, self.detail);
        if !self.communicator.is_empty() {
            text += &format!(", on the communicator of {}", self.communicator);
        }
        text
    }
}

/// Ranks that do the same thing.
pub struct Row<'a> {
    /// In rising order.
    pub members: Vec<usize>,
    /// "recv from rank 3, tag 7".
    pub activity: String,
    /// See [`Waiting::site`].
    pub site: &'a str,
}

/// What the ranks do.
pub fn rows<'a>(ranks: &[RankState<'a>]) -> impl Iterator<Item = Row<'a>> {
    group_by_activity(ranks)
        .into_iter()
        .map(|(activity, members)| Row {
            activity: activity.describe(&members, ranks),
            members,
            site: activity.site,
        })
}

/// The first few of the likely reasons that the ranks give.
pub fn hints<'a>(ranks: &'a [RankState]) -> impl Iterator<Item = &'a String> {
    text::distinct(waiting(ranks).flat_map(|(_, waiting)| &waiting.hints)).take(MAX_HINTS)
}

/// The [`rows`] as a table, and then the [`hints`].
pub fn activities(ranks: &[RankState]) -> String {
    let has_several_hosts = ranks.iter().any(|rank| rank.host != ranks[0].host);
    let cells = |row: Row| {
        let hosts = || text::names(row.members.iter().map(|&rank| ranks[rank].host));
        let mut cells = vec![
            text::ranks(&row.members),
            row.activity.clone(),
            row.site.into(),
        ];
        cells.extend(has_several_hosts.then(hosts));
        cells
    };
    let mut report = text::table(&rows(ranks).map(cells).collect::<Vec<_>>(), MAX_ROWS);
    for hint in hints(ranks) {
        report += &format!("\n  {hint}");
    }
    report
}

fn group_by_activity<'a>(ranks: &[RankState<'a>]) -> Vec<(Activity<'a>, Vec<usize>)> {
    let by_peer = text::group(ranks.iter().map(Activity::of).zip(0..));
    let mut regrouped = Vec::new();
    for (mut activity, members) in by_peer {
        // A rank that shares its peer with no other rank may still share the offset to it, as in a ring.
        if let (Peer::Rank(peer), &[rank]) = (activity.peer, &members[..])
            && ranks.len() > 2
        {
            activity.peer = Peer::Offset(offset(rank, peer, ranks.len()));
        }
        regrouped.extend(members.into_iter().map(|rank| (activity, rank)));
    }
    text::group(regrouped)
}

/// The shorter way round from `rank` to `peer`: from rank 0 of 8, rank 7 is at -1.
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

/// Why every rank waits for good.
pub struct Deadlock {
    /// The first cause, and who waits for whom.
    pub report: String,
    /// Whether that cause is an operation that could not start.
    pub is_from_error: bool,
}

/// Explains a proved deadlock.
pub fn deadlock(ranks: &[RankState]) -> Deadlock {
    let error = failure_to_start(ranks);
    let is_from_error = error.is_some();
    let cause = error.unwrap_or_else(|| {
        let cause = mismatch(ranks).or_else(|| finalized_too_early(ranks));
        format!(
            "deadlock: {}",
            cause.as_deref().unwrap_or("every rank is waiting")
        )
    });
    Deadlock {
        report: format!("{cause}\n{}", activities(ranks)),
        is_from_error,
    }
}

/// Finds a rank that waits although an operation of its own could not start, which is then the real cause.
fn failure_to_start(ranks: &[RankState]) -> Option<String> {
    waiting(ranks).find_map(|(rank, waiting)| {
        let error = waiting.not_started.as_ref()?;
        Some(format!("rank {rank} could not start an operation: {error}"))
    })
}

/// Finds two ranks that are in the same collective call with different arguments.
fn mismatch(ranks: &[RankState]) -> Option<String> {
    let mut first_callers = BTreeMap::new();
    for (rank, waiting) in waiting(ranks) {
        let Some(call) = &waiting.collective else {
            continue;
        };
        let (first_rank, first_call) = *first_callers.entry(call.id).or_insert((rank, call));
        if first_call.fingerprint != call.fingerprint {
            return Some(mismatched(
                (first_rank, &first_call.description),
                (rank, &call.description),
            ));
        }
    }
    None
}

/// Says that two ranks disagree on a collective. Each argument is a rank and a description of its call.
pub fn mismatched(one: (usize, &str), other: (usize, &str)) -> String {
    let (low, low_call) = one.min(other);
    let (high, high_call) = one.max(other);
    format!(
        "mismatched collectives: rank {low} called {low_call}, but rank {high} called {high_call}"
    )
}

/// Finds a rank in the closing barrier that another rank waits for.
fn finalized_too_early(ranks: &[RankState]) -> Option<String> {
    let is_finalizing = |rank: usize| {
        let waiting = ranks.get(rank).and_then(|rank| rank.state.ok());
        waiting.is_some_and(|waiting| waiting.tally.blocked == 0)
    };
    waiting(ranks).find_map(|(rank, waiting)| {
        let needed = *waiting
            .needs
            .iter()
            .find(|&&needed| is_finalizing(needed))?;
        Some(format!(
            "rank {needed} on {} finalized while rank {rank} still needs it",
            ranks[needed].host
        ))
    })
}

/// Of the `stalled` ranks, those that wait only for each other. It is indexed by rank.
pub fn stuck(stalled: &[Option<&Waiting>]) -> Vec<usize> {
    let mut is_stuck: Vec<bool> = stalled.iter().map(Option::is_some).collect();
    let waits = || {
        (0..)
            .zip(stalled)
            .filter_map(|(rank, it)| Some((rank, (*it)?)))
    };
    if is_stuck.contains(&false) {
        // A rank may go on if any rank at all could end its wait, or if one that it needs may go on.
        let waits_for_anyone = |waiting: &Waiting| {
            waiting.needs.contains(&ANY_RANK)
                || waiting.needs.is_empty() && waiting.tally.blocked > 0
        };
        let mut free: Vec<usize> = (0..stalled.len())
            .filter(|&rank| stalled[rank].is_none_or(waits_for_anyone))
            .collect();
        let mut dependants = BTreeMap::<usize, Vec<usize>>::new();
        for (rank, waiting) in waits() {
            for &needed in &waiting.needs {
                dependants.entry(needed).or_default().push(rank);
            }
        }
        while let Some(rank) = free.pop() {
            is_stuck[rank] = false;
            free.extend(dependants.remove(&rank).unwrap_or_default());
        }
    }
    // A rank that has finalized waits for nothing but the others' end.
    let is_blocked =
        |(rank, waiting): &(usize, &Waiting)| is_stuck[*rank] && waiting.tally.blocked > 0;
    waits().filter(is_blocked).map(|(rank, _)| rank).collect()
}

/// The notice that the `stuck` ranks have not moved for `time`.
pub fn standstill(ranks: &[RankState], stuck: &[usize], time: Duration) -> String {
    let are_all_still = ranks.iter().enumerate().all(|(rank, it)| {
        stuck.binary_search(&rank).is_ok()
            || it.state.is_ok_and(|waiting| waiting.tally.blocked == 0)
    });
    let who = match are_all_still {
        true => "every rank has only waited or polled".into(),
        false => format!(
            "only waiting ranks could end the wait of {}",
            text::ranks(stuck)
        ),
    };
    let lost = lost_paths(ranks).filter(|_| are_all_still);
    let lost = lost.map(|paths| format!("the fabric may have failed: nothing arrives {paths}"));
    let cause = lost
        .or_else(|| mismatch(ranks))
        .or_else(|| finalized_too_early(ranks));
    format!(
        "warning: {who}, and no message has moved there for {time:.0?}\n{}{}\n  \
         This is no proof of a deadlock, so the job goes on.",
        activities(ranks),
        cause.map_or(String::new(), |cause| format!("\n  Note: {cause}.")),
    )
}

/// The notice that the `finalizing` ranks have waited for `time`, and that the `dormant` ones have not run meanwhile.
pub fn late_for_finalize(
    ranks: &[RankState],
    finalizing: &[usize],
    dormant: &[usize],
    time: Duration,
) -> String {
    let have = |ranks: &[usize]| if ranks.len() == 1 { "has" } else { "have" };
    format!(
        "warning: {} {} waited {time:.0?} for the job's end, and {} {} not run meanwhile\n{}\n  \
         Such a rank is blocked outside rmpi, or asleep. This is no proof of a deadlock, so the job goes on.",
        text::ranks(finalizing),
        have(finalizing),
        text::ranks(dormant),
        have(dormant),
        activities(ranks),
    )
}

/// "from a to b", for the nodes between which frames have been sent and not received.
fn lost_paths(ranks: &[RankState]) -> Option<String> {
    // Frames sent less frames received, by the sending and the receiving host.
    let mut missing = BTreeMap::<(&str, &str), i128>::new();
    for (rank, waiting) in waiting(ranks) {
        let host = ranks[rank].host;
        for traffic in &waiting.traffic {
            *missing.entry((host, &traffic.host)).or_default() += i128::from(traffic.sent);
            *missing.entry((&traffic.host, host)).or_default() -= i128::from(traffic.received);
        }
    }
    let paths: Vec<String> = missing
        .iter()
        .filter(|(_, count)| **count > 0)
        .map(|((from, to), _)| format!("from {from} to {to}"))
        .collect();
    (!paths.is_empty()).then(|| text::names(paths.iter().map(String::as_str)))
}

/// Names the nodes between which frames are lost.
pub fn fabric_failure(ranks: &[RankState]) -> String {
    format!(
        "the fabric has failed: nothing arrives {}\n{}\n  Check the ports, cables and firewalls of those hosts; \
         `rmpirun --check` shows their ports.",
        lost_paths(ranks).unwrap_or("between the nodes".into()),
        activities(ranks),
    )
}

/// The one warning about messages that were sent and never received.
pub fn unreceived<'a>(summaries: impl IntoIterator<Item = &'a Summary>) -> Option<String> {
    let mut lost = summaries
        .into_iter()
        .filter_map(|summary| summary.unreceived.as_ref());
    let (first_count, example) = lost.next()?;
    let count = lost.fold(*first_count, |sum, (count, _)| sum.saturating_add(*count));
    Some(match count {
        1 => format!("1 message was never received: {example}"),
        _ => format!("{count} messages were never received, such as {example}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Traffic;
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
        .report
    }

    #[test]
    fn huge_frame_counts_do_not_overflow() {
        let traffic = Traffic {
            host: "b".into(),
            sent: 1 << 62,
            received: 0,
        };
        let waiting = Waiting {
            traffic: vec![traffic; 2],
            ..Waiting::default()
        };
        let report = fabric_failure(&[RankState {
            host: "a",
            state: Ok(&waiting),
        }]);
        assert!(report.contains("nothing arrives from a to b"), "{report}");
    }

    #[test]
    fn only_ranks_that_nobody_can_free_are_stuck() {
        // `None` computes, and a rank that needs no one in particular receives from any.
        let stuck_among = |needs: &[Option<&[usize]>]| {
            let wait = |needs: &[usize]| Waiting {
                tally: Tally {
                    blocked: 1,
                    ..Tally::default()
                },
                needs: needs.into(),
                ..Waiting::default()
            };
            let waits: Vec<_> = needs.iter().map(|needs| needs.map(wait)).collect();
            stuck(&waits.iter().map(Option::as_ref).collect::<Vec<_>>())
        };
        assert_eq!(
            stuck_among(&[Some(&[1]), Some(&[0]), Some(&[1]), Some(&[4]), None]),
            [0, 1, 2]
        );
        assert_eq!(stuck_among(&[Some(&[1]), Some(&[0, 2]), None]), []);
        assert_eq!(stuck_among(&[Some(&[1]), Some(&[0, ANY_RANK]), None]), []);
        assert_eq!(stuck_among(&[Some(&[1]), Some(&[]), None]), []);
        assert_eq!(stuck_among(&[Some(&[1]), Some(&[])]), [0, 1]);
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
