//! What the launcher does with each message from an agent or a rank.

use rmpi_control::message::FromRank;
use rmpi_control::termination::Verdict;
use rmpi_control::text;

use super::Job;
use super::report::RingInterface;
use super::reprint::Reprint;
use super::states::Reason;
use crate::protocol::FromAgent;

impl Job<'_> {
    pub(super) fn on_agent_message(&mut self, node: usize, message: FromAgent) {
        let host = self.host_of_node(node);
        match message {
            FromAgent::Started { rank, pid, cpus } => {
                if self.args.report_bindings {
                    self.output.say(match cpus[..] {
                        [] => format!("rank {rank} on {host} is not bound"),
                        _ => format!(
                            "rank {rank} on {host} is bound to CPUs {}",
                            text::runs(&cpus)
                        ),
                    });
                }
                self.ranks[rank].pid = pid;
                self.ranks[rank].cpus = cpus;
            }
            FromAgent::RingFormed { interface } => {
                self.ring_interfaces.push(RingInterface { interface, host })
            }
            FromAgent::Rank(rank, message) => self.on_rank_message(rank, message),
            FromAgent::Output(stream, bytes) => self.output.write(node, stream, bytes),
            FromAgent::StdinCredit => {
                if let Some(input) = &mut self.input {
                    input.on_credit();
                }
            }
            FromAgent::Exited(ended) => {
                let rank = &mut self.ranks[ended.rank];
                rank.exit = Some(ended.exit);
                self.outcome.on_exit(ended, host, rank);
            }
            FromAgent::Verdict(Verdict::Deadlock) => self.query_states(Reason::Deadlock),
            FromAgent::Verdict(Verdict::FabricFailed) => self.query_states(Reason::FabricFailed),
            FromAgent::States(states) => self.on_states(node, states),
            FromAgent::Stalled(states) => self.on_stalled(states),
            FromAgent::Dormant(rank, is_dormant) => self.on_dormant(rank, is_dormant),
            FromAgent::StatusRequest => self.query_states(Reason::Status(Some(node))),
            FromAgent::Quit => self.query_states(Reason::UserRequest),
            FromAgent::Warning(warning) => self.warn(Some(host), warning),
            FromAgent::Failed(failure) => self.outcome.on_agent_failure(host, failure),
            FromAgent::Clock {
                launcher_ns,
                node_ns,
            } => {
                if let Some(timeline) = &mut self.timeline
                    && timeline.on_clock(node, launcher_ns, node_ns)
                {
                    self.ping(node);
                }
            }
            FromAgent::Done => {
                self.busy_nodes.remove(&node);
            }
            // The agents end a job that has finished by themselves.
            FromAgent::Verdict(Verdict::Finished) => {}
            // The node's connection has dealt with these.
            FromAgent::Hello(_) | FromAgent::Read(_) | FromAgent::Heartbeat => {}
        }
    }

    fn on_rank_message(&mut self, rank: usize, message: FromRank) {
        let host = self.host_of_rank(rank);
        match message {
            FromRank::Join => self.outcome.on_join(),
            FromRank::Failed(failure) => {
                if self.outcome.would_blame(&failure) {
                    self.output
                        .leave_out(Reprint::new(rank, failure.message.clone()));
                }
                self.outcome.on_rank_failure(rank, host, failure);
            }
            FromRank::Finished(summary) => self.ranks[rank].summary = Some(*summary),
            FromRank::MayUseGpu => self.ranks[rank].may_use_gpu = true,
            FromRank::Warning(warning) => self.warn(None, warning),
            FromRank::Attached(routes) => {
                self.ranks[rank].routes = Some(routes);
                self.attached_ranks += 1;
                if self.attached_ranks == self.ranks.len() {
                    self.report_placement();
                }
            }
            FromRank::Trace(events) => {
                if let Some(timeline) = &mut self.timeline {
                    timeline.record(self.ranks[rank].node, host, rank, &events);
                }
            }
            // Agents handle these, and do not forward them.
            FromRank::Publish { .. }
            | FromRank::LookUp(_)
            | FromRank::Temporary { .. }
            | FromRank::Waiting(..)
            | FromRank::Finalizing => {}
        }
    }
}
