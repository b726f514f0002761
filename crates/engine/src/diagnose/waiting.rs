//! Says what a blocked rank waits for, when its agent asks. None of this costs anything until then.

use rmpi_control::message::{ANY_RANK, CollectiveCall, Waiting};
use rmpi_control::termination::Tally;
use rmpi_control::text;

use crate::awaited::{Event, Wait};
use crate::core::Core;
use crate::envelope::Envelope;
use crate::matching::Pattern;
use crate::p2p::{Arrival, Send};
use crate::request::Request;
use crate::status::Status;
use crate::window;

/// How many of a wait's requests, and of the unexpected messages, a description looks at.
const MAX_EXAMINED: usize = 64;

/// One message that a rank waits for.
enum Need<'a> {
    Send(&'a Send),
    Window(window::Need),
    /// A probe expects no envelope.
    Receive {
        call: &'a str,
        pattern: Pattern,
        expected: Option<&'a Envelope>,
    },
}

impl Need<'_> {
    fn peer(&self) -> Option<usize> {
        match self {
            Self::Send(send) => Some(send.message.peer),
            Self::Window(window::Need::Answer(peer)) => Some(*peer as usize),
            Self::Window(_) => None,
            Self::Receive { pattern, .. } => pattern.source.map(|source| source as usize),
        }
    }

    fn context(&self) -> Option<u64> {
        match self {
            Self::Send(send) => Some(send.message.envelope.context()),
            Self::Receive { pattern, .. } => Some(pattern.context),
            Self::Window(_) => None,
        }
    }

    /// The collective call that it is a step of.
    fn collective(&self) -> Option<&Envelope> {
        let envelope = match self {
            Self::Send(send) => Some(&send.message.envelope),
            Self::Receive { expected, .. } => *expected,
            Self::Window(_) => None,
        };
        envelope.filter(|envelope| envelope.is_collective())
    }
}

impl Core {
    /// Describes a wait of the program's `call`. The caller adds the site and the traffic.
    pub fn describe(&self, call: &str, awaited: Wait) -> Waiting {
        let tally = Tally {
            pending: (self.p2p.transport_work() + self.windows.transport_work()) as u64,
            blocked: u64::from(!awaited.is_release()),
            ..self.router.tally()
        };
        let mut waiting = Waiting {
            tally,
            activity: (tally.sent + tally.received)
                .wrapping_add(self.windows.activity_beyond_frames()),
            call: call.into(),
            ..Waiting::default()
        };
        let mut needs = Vec::new();
        self.list_needs(awaited.requests, &mut needs);
        match awaited.event {
            Some(Event::Message(pattern)) if awaited.requests.is_empty() => {
                needs.push(Need::Receive {
                    call,
                    pattern,
                    expected: None,
                });
            }
            Some(Event::Window(need, _)) => needs.push(Need::Window(need)),
            Some(Event::Meeting(set)) => self.list_needs_on_areas(set, &mut needs),
            _ => {}
        }
        waiting.needs = needs
            .iter()
            .map(|need| need.peer().unwrap_or(ANY_RANK))
            .collect();
        waiting
            .needs
            .extend((needs.len() >= MAX_EXAMINED).then_some(ANY_RANK));
        if let Some(need) = needs.first() {
            self.describe_need(call, need, &mut waiting);
            self.describe_communicator(need, &mut waiting);
        }
        waiting.hints.extend(self.windows.holders());
        waiting.hints.extend(self.read_hint());
        waiting.hints.extend(self.budget_hint());
        waiting
    }

    /// The ranks that could end any of this rank's requests.
    pub fn peers_of_requests(&self) -> Vec<usize> {
        let peers = self.p2p.peers_of_requests().take(MAX_EXAMINED);
        let mut peers: Vec<_> = peers.map(|peer| peer.unwrap_or(ANY_RANK)).collect();
        peers.extend((peers.len() == MAX_EXAMINED || self.areas.has_waits()).then_some(ANY_RANK));
        peers
    }

    fn list_needs<'a>(&'a self, requests: &[Request], needs: &mut Vec<Need<'a>>) {
        for &request in requests
            .iter()
            .filter(|&&request| !self.is_done(request))
            .take(MAX_EXAMINED)
        {
            match request {
                Request::Done => {}
                Request::Window(id) => needs.push(Need::Window(window::Need::Answer(
                    self.windows.requests[id].peer,
                ))),
                Request::Send(id) => needs.push(Need::Send(self.p2p.send(id))),
                Request::Receive(id) => {
                    let receive = self.p2p.receive(id);
                    let expected = Some(&receive.destination.expected);
                    needs.push(Need::Receive {
                        call: receive.call,
                        pattern: receive.pattern,
                        expected,
                    });
                }
                Request::Collective(id) => match self.schedules[id].areas {
                    Some(set) => self.list_needs_on_areas(set, needs),
                    None => self.list_needs(self.schedules[id].pending(), needs),
                },
            }
        }
    }

    /// Those of the call whose turn it is. A meeting needs the ranks that have not come to it. If all have, the last is
    /// about to end it.
    fn list_needs_on_areas<'a>(&'a self, set: usize, needs: &mut Vec<Need<'a>>) {
        let set = &self.areas.sets[set];
        if let Some((goal, envelope)) = &set.waiting {
            let absent = set.absent(&self.router, *goal).take(MAX_EXAMINED);
            needs.extend(absent.map(|peer| Need::Receive {
                call: "a collective",
                pattern: envelope.pattern(peer),
                expected: Some(envelope),
            }));
        } else if let Some(&first) = set.queue.front() {
            self.list_needs(self.schedules[first].pending(), needs);
        }
    }

    fn describe_need(&self, waiting_call: &str, need: &Need, waiting: &mut Waiting) {
        if let Some(envelope) = need.collective() {
            let description = envelope.describe_call();
            let is_named_already = description.starts_with(waiting_call);
            waiting.call = if is_named_already {
                description.clone()
            } else {
                format!("{waiting_call}: {description}")
            };
            let id = (
                envelope.context(),
                self.p2p.contexts.lowest_member(envelope.context()),
                envelope.tag(),
            );
            waiting.collective = Some(CollectiveCall {
                id,
                fingerprint: envelope.fingerprint(),
                description,
            });
            return;
        }
        // A wait is named with the call that posted its request.
        let name = |call: &str| {
            if call == waiting_call {
                call.to_owned()
            } else {
                format!("{waiting_call} for {call}")
            }
        };
        waiting.peer = need.peer();
        match *need {
            Need::Window(window::Need::Answer(_)) => waiting.call += " at",
            Need::Window(window::Need::Lock(peer, kind)) => {
                waiting.call += &format!(", for {} of", kind.name());
                waiting.peer = Some(peer as usize);
            }
            Need::Window(window::Need::Change) => waiting.call += " on a window",
            Need::Send(send) => {
                waiting.call = format!("{} to", name(send.call));
                waiting.detail = format!(", tag {}", send.message.envelope.tag());
                waiting.hints.extend(self.send_hint(send).map(String::from));
            }
            Need::Receive { call, pattern, .. } => {
                waiting.call = format!(
                    "{} from{}",
                    name(call),
                    if pattern.source.is_none() {
                        " any rank"
                    } else {
                        ""
                    }
                );
                waiting.detail = pattern
                    .tag
                    .map_or(", any tag".into(), |tag| format!(", tag {tag}"));
                waiting.hints.extend(self.near_miss_hint(&pattern));
            }
        }
    }

    /// Names the communicator and the program's number for the peer, unless those are the world's.
    fn describe_communicator(&self, need: &Need, waiting: &mut Waiting) {
        let Some(live) = need.context().and_then(|it| self.p2p.contexts.find(it)) else {
            return;
        };
        let members: Vec<usize> = live.group.members.iter().map(|&it| it as usize).collect();
        if !members.iter().copied().eq(0..self.router.topology().size()) {
            waiting.communicator = text::ranks(&members);
            let peer = waiting.peer.filter(|_| !live.has_second_group);
            waiting.peer_in_communicator = members.iter().position(|&it| Some(it) == peer);
        }
    }

    fn send_hint(&self, send: &Send) -> Option<&str> {
        if !send.needs_receive() {
            None
        } else if self.p2p.is_eager_forbidden() {
            Some("RMPI_SYNC_SENDS=1 makes every send wait for its receive.")
        } else if self.p2p.is_throttled_by(send.message.peer) {
            // The receiver gives the hint about its budget.
            None
        } else {
            Some(
                "A long or synchronous send waits for its receive: post that first, or use sendrecv.",
            )
        }
    }

    /// Names an unexpected message that differs from `pattern` in only one way.
    fn near_miss_hint(&self, pattern: &Pattern) -> Option<String> {
        let me = self.router.topology().rank;
        let messages = self
            .p2p
            .unexpected()
            .filter(|message| !message.envelope.is_collective());
        messages
            .take(MAX_EXAMINED)
            .find_map(|Arrival { peer, envelope, .. }| {
                let is_accepted_by = |wider: Pattern| wider.accepts(&envelope.pattern(peer));
                let remark = if is_accepted_by(Pattern {
                    context: envelope.context(),
                    ..*pattern
                }) {
                    ", but on another communicator"
                } else if is_accepted_by(Pattern {
                    tag: None,
                    ..*pattern
                }) || is_accepted_by(Pattern {
                    source: None,
                    ..*pattern
                }) {
                    ""
                } else {
                    return None;
                };
                Some(format!(
                    "Rank {me} has an unmatched message from rank {peer} with tag {}{remark}.",
                    envelope.tag()
                ))
            })
    }

    /// An adapter moves this data without frames, so the counts of those do not show that it is stuck.
    fn read_hint(&self) -> Option<String> {
        let Status { source, bytes, .. } = self.p2p.unfinished_read()?;
        let topology = self.router.topology();
        Some(format!(
            "Rank {} has not finished an RDMA transfer of {} from rank {source} on {}.",
            topology.rank,
            text::bytes(bytes as u64),
            topology.host(source),
        ))
    }

    fn budget_hint(&self) -> Option<String> {
        let budget = text::bytes(self.p2p.exhausted_budget()? as u64);
        Some(format!(
            "Rank {} has used up its budget of {budget} for unmatched messages, so its senders wait. Receive those \
             sooner, or raise RMPI_UNMATCHED_BUDGET.",
            self.router.topology().rank,
        ))
    }
}
