//! Asks every rank what it is doing, and turns the answers into a diagnosis.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::Waiting;
use rmpi_control::{system, text};

use super::{GRACE, Job, Rank, SIGNAL_GRACE, json};
use crate::protocol::{PeerTimeout, ToAgent};
use crate::{FAILURE, TIMED_OUT, status};

/// How long agents get to answer.
const ANSWER_TIME: Duration = Duration::from_millis(1500);
/// A program that is often still for long should not fill its log with notices.
const MAX_NOTICES: usize = 4;

/// Why the ranks are asked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// `rmpirun --status`, here or on this node.
    Status(Option<usize>),
    /// SIGQUIT.
    UserRequest,
    /// Stalled ranks seem to wait for each other, or for one that does not run.
    Standstill,
    // The rest end the job, and the most serious is last.
    Timeout,
    FabricFailed,
    Deadlock,
}

impl Reason {
    /// Whether the ranks also give their traffic, and hand in their trace.
    fn needs_detail(self) -> bool {
        matches!(self, Self::Standstill | Self::Timeout | Self::FabricFailed)
    }
}

/// A query that is under way.
pub struct StateQuery {
    reasons: Vec<Reason>,
    awaited_nodes: HashSet<usize>,
    pub deadline: Instant,
}

/// What the launcher keeps about ranks that have been still for long.
#[derive(Default)]
pub struct Standstill {
    /// When to examine them, once the other agents have had their next look.
    pub due: Option<Instant>,
    notices: HashSet<String>,
}

impl Job<'_> {
    /// Starts a query, unless one is under way that serves `reason` too.
    pub(super) fn query_states(&mut self, reason: Reason) {
        if self.is_ending {
            return;
        }
        if let Some(query) = &mut self.state_query
            && (reason < Reason::Standstill || query.reasons.iter().any(|&other| other >= reason))
        {
            query.reasons.push(reason);
            return;
        }
        let mut reasons = self
            .state_query
            .take()
            .map_or(Vec::new(), |query| query.reasons);
        reasons.push(reason);
        for rank in &mut self.ranks {
            rank.waiting = None;
        }
        self.agents.broadcast(&ToAgent::QueryStates {
            with_traffic: reason.needs_detail(),
        });
        self.state_query = Some(StateQuery {
            reasons,
            awaited_nodes: self.busy_nodes.clone(),
            deadline: Instant::now() + ANSWER_TIME,
        });
    }

    pub(super) fn on_states(&mut self, node: usize, states: Vec<(usize, Waiting)>) {
        for (rank, waiting) in states {
            self.ranks[rank].waiting = Some(waiting);
        }
        if let Some(query) = &mut self.state_query {
            query.awaited_nodes.remove(&node);
        }
    }

    pub(super) fn on_stalled(&mut self, states: Vec<(usize, Waiting)>) {
        for (rank, waiting) in states {
            let activity = waiting.activity;
            let known = self.ranks[rank].stalled.replace(waiting.into());
            if known.is_none_or(|it| it.activity != activity) {
                self.plan_examination();
            }
        }
    }

    pub(super) fn on_dormant(&mut self, rank: usize, is_dormant: bool) {
        self.ranks[rank].is_dormant = is_dormant;
        if is_dormant {
            self.plan_examination();
        }
    }

    fn plan_examination(&mut self) {
        let delay = PeerTimeout(self.args.peer_timeout).stall_interval() * 3 / 2;
        self.standstill.due.get_or_insert(Instant::now() + delay);
    }

    /// Asks the ranks again if the stalled ones cannot go on, since some may have moved since.
    pub(super) fn examine_standstill(&mut self, now: Instant) {
        if self.standstill.due.take_if(|due| *due <= now).is_some()
            && self.standstill.notices.len() < MAX_NOTICES
            && (!self.stuck_ranks().is_empty() || self.late_for_finalize().is_some())
        {
            self.query_states(Reason::Standstill);
        }
    }

    fn stuck_ranks(&self) -> Vec<usize> {
        let stalled: Vec<_> = self
            .ranks
            .iter()
            .map(|rank| rank.stalled.as_deref())
            .collect();
        diagnosis::stuck(&stalled)
    }

    /// The ranks that are stalled in the closing barrier and the dormant ones, if there are both.
    fn late_for_finalize(&self) -> Option<[Vec<usize>; 2]> {
        let those = |is_one: fn(&Rank) -> bool| -> Vec<usize> {
            let ranks = self.ranks.iter().enumerate();
            ranks
                .filter_map(|(index, rank)| is_one(rank).then_some(index))
                .collect()
        };
        let finalizing = those(|rank| {
            rank.stalled
                .as_ref()
                .is_some_and(|it| it.tally.blocked == 0)
        });
        let dormant = those(|rank| rank.is_dormant);
        (!finalizing.is_empty() && !dormant.is_empty()).then_some([finalizing, dormant])
    }

    /// Gives the diagnosis, if every node has answered or the deadline has passed.
    pub(super) fn finish_state_query(&mut self, now: Instant) {
        let is_over =
            |query: &mut StateQuery| query.awaited_nodes.is_empty() || query.deadline <= now;
        let Some(StateQuery { mut reasons, .. }) = self.state_query.take_if(is_over) else {
            return;
        };
        reasons.sort_unstable();
        reasons.dedup();
        // The job keeps the first cause that it is given.
        for reason in reasons.into_iter().rev() {
            self.diagnose(reason);
        }
    }

    fn states(&self) -> Vec<RankState<'_>> {
        let state = |(index, rank): (usize, _)| {
            let rank: &Rank = rank;
            let instead = match rank.exit {
                Some(_) => "has exited",
                None => "running, not waiting in rmpi",
            };
            RankState {
                host: self.host_of_rank(index),
                state: rank.waiting.as_ref().ok_or(instead),
            }
        };
        self.ranks.iter().enumerate().map(state).collect()
    }

    fn diagnose(&mut self, reason: Reason) {
        let activities = |job: &Self| diagnosis::activities(&job.states());
        match reason {
            Reason::Status(node) => {
                let program = self
                    .args
                    .first
                    .command
                    .first()
                    .map_or(Path::new(""), Path::new);
                let text = format!(
                    "{}: {}, started by process {} on {}\n{}",
                    program.display(),
                    text::counted(self.ranks.len(), "rank"),
                    std::process::id(),
                    system::hostname(),
                    activities(self)
                );
                let json = json::status(
                    &program.to_string_lossy(),
                    &system::hostname(),
                    &self.states(),
                );
                let text = format!("{text}{}{json}", status::SEPARATOR);
                match node {
                    Some(node) => self.send(node, &ToAgent::Status(text)),
                    None => self.status_listener.answer(&text),
                }
            }
            Reason::UserRequest => self
                .output
                .say(format!("the ranks are at:\n{}", activities(self))),
            Reason::Standstill => self.confirm_standstill(),
            Reason::Timeout => {
                let limit = self.args.timeout_name();
                let message = format!(
                    "{limit} has passed. The ranks were at:\n{}",
                    activities(self)
                );
                self.outcome.fail(message, TIMED_OUT);
                self.leave_at = Some(Instant::now() + GRACE + SIGNAL_GRACE);
            }
            Reason::FabricFailed => self
                .outcome
                .fail(diagnosis::fabric_failure(&self.states()), FAILURE),
            Reason::Deadlock => self
                .outcome
                .fail(diagnosis::deadlock(&self.states()).report, FAILURE),
        }
    }

    fn confirm_standstill(&mut self) {
        for rank in &mut self.ranks {
            let activity = rank.waiting.as_ref().map(|it| it.activity);
            rank.stalled
                .take_if(|stalled| activity != Some(stalled.activity));
        }
        let stuck = self.stuck_ranks();
        let time = PeerTimeout(self.args.peer_timeout).silence();
        let notice = if !stuck.is_empty() {
            diagnosis::standstill(&self.states(), &stuck, time)
        } else if let Some([finalizing, dormant]) = self.late_for_finalize() {
            diagnosis::late_for_finalize(&self.states(), &finalizing, &dormant, time)
        } else {
            return;
        };
        if self.standstill.notices.insert(notice.clone()) {
            self.output.say(notice);
        }
    }
}
