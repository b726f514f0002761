//! Asks every rank what it is doing, and turns the answers into a diagnosis.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::Waiting;

use super::{GRACE, Job, SIGNAL_GRACE};
use crate::protocol::ToAgent;
use crate::{FAILURE, TIMED_OUT};

/// How long agents get to answer.
const ANSWER_TIME: Duration = Duration::from_millis(1500);

/// Why the ranks are asked, the most serious last.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Reason {
    /// SIGQUIT.
    UserRequest,
    Timeout,
    FabricFailed,
    Deadlock,
}

/// A query that is under way.
pub struct StateQuery {
    reason: Reason,
    awaited_nodes: HashSet<usize>,
    pub deadline: Instant,
}

impl Job<'_> {
    /// Starts a query, unless one is under way for a reason that is at least as serious.
    pub(super) fn query_states(&mut self, reason: Reason) {
        let is_superfluous = self
            .state_query
            .as_ref()
            .is_some_and(|query| query.reason >= reason);
        if self.is_ending || is_superfluous {
            return;
        }
        for rank in &mut self.ranks {
            rank.waiting = None;
        }
        self.agents.broadcast(&ToAgent::QueryStates {
            with_traffic: reason == Reason::FabricFailed,
        });
        self.state_query = Some(StateQuery {
            reason,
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

    /// Gives the diagnosis, if every node has answered or the deadline has passed.
    pub(super) fn finish_state_query(&mut self, now: Instant) {
        let is_over =
            |query: &mut StateQuery| query.awaited_nodes.is_empty() || query.deadline <= now;
        let Some(query) = self.state_query.take_if(is_over) else {
            return;
        };
        let mut states = Vec::new();
        for (index, rank) in self.ranks.iter().enumerate() {
            let instead = match rank.exit {
                Some(_) => "has exited",
                None => "running, not waiting in rmpi",
            };
            states.push(RankState {
                host: self.host_of_rank(index),
                state: rank.waiting.as_ref().ok_or(instead),
            });
        }
        match query.reason {
            Reason::UserRequest => {
                let activities = diagnosis::activities(&states);
                self.output.say(format!("the ranks are at:\n{activities}"));
            }
            Reason::Timeout => {
                let activities = diagnosis::activities(&states);
                let message = format!(
                    "{} has passed. The ranks were at:\n{activities}",
                    self.args.timeout_name()
                );
                self.outcome.fail(message, TIMED_OUT);
                self.leave_at = Some(Instant::now() + GRACE + SIGNAL_GRACE);
            }
            Reason::FabricFailed => self
                .outcome
                .fail(diagnosis::fabric_failure(&states), FAILURE),
            Reason::Deadlock => self.outcome.fail(diagnosis::deadlock(&states), FAILURE),
        }
    }
}
