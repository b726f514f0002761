//! Says what a blocked rank waits for, when its agent asks. None of this costs anything until then.

use rmpi_control::message::{CollectiveCall, Waiting};
use rmpi_control::termination::Tally;
use rmpi_control::text;

use crate::envelope::Envelope;
use crate::matching::Pattern;
use crate::{Engine, Request};

/// How many of a wait's requests, and of the unmatched messages, a description looks at.
const MAX_EXAMINED: usize = 64;

#[derive(Clone, Copy)]
pub enum Awaited<'a> {
    /// Any one of them.
    Requests(&'a [Request]),
    Message(Pattern),
    /// The end of the closing barrier.
    Release,
}

/// One thing that a rank waits for.
enum Need<'a> {
    Send {
        call: &'a str,
        peer: usize,
        envelope: &'a Envelope,
        is_unmatched: bool,
    },
    Receive {
        call: &'a str,
        pattern: Pattern,
        envelope: Option<&'a Envelope>,
    },
}

impl Engine {
    pub(crate) fn describe(&self, awaited: Awaited, with_traffic: bool) -> Waiting {
        let (sent, received) = self.fabric.frames();
        let pending =
            (self.messages.backlogged.len() + self.messages.puts + self.messages.gets) as u64;
        let mut waiting = Waiting {
            tally: Tally {
                sent,
                received,
                pending,
                blocked: u64::from(!matches!(awaited, Awaited::Release)),
            },
            call: self.call.name.into(),
            site: self.call.place().unwrap_or_default(),
            traffic: if with_traffic {
                self.fabric.traffic(&self.messages.backlogged)
            } else {
                Vec::new()
            },
            ..Waiting::default()
        };
        let mut needs = Vec::new();
        match awaited {
            Awaited::Requests(requests) => self.list_needs(requests, &mut needs),
            Awaited::Message(pattern) => needs.push(Need::Receive {
                call: self.call.name,
                pattern,
                envelope: None,
            }),
            Awaited::Release => {}
        }
        waiting.needs = needs.iter().filter_map(Need::peer).collect();
        if let Some(need) = needs.first() {
            self.put_in_words(need, &mut waiting);
        }
        waiting.hints.extend(self.budget_hint());
        waiting
    }

    fn list_needs<'a>(&'a self, requests: &[Request], needs: &mut Vec<Need<'a>>) {
        for &request in requests
            .iter()
            .filter(|&&request| !self.is_done(request))
            .take(MAX_EXAMINED)
        {
            match request {
                Request::Done => {}
                Request::Send(id) => {
                    let send = &self.messages.sends[id];
                    needs.push(Need::Send {
                        call: send.call,
                        peer: send.peer,
                        envelope: &send.envelope,
                        is_unmatched: send.is_unmatched(),
                    });
                }
                Request::Receive(id) => {
                    let receive = &self.messages.receives[id];
                    let envelope = Some(&receive.destination.expected);
                    needs.push(Need::Receive {
                        call: receive.call,
                        pattern: receive.pattern,
                        envelope,
                    });
                }
                Request::Collective(id) => self.list_needs(self.schedules[id].pending(), needs),
            }
        }
    }

    fn put_in_words(&self, need: &Need, waiting: &mut Waiting) {
        let me = self.link.welcome().rank;
        let (Need::Send { call, .. } | Need::Receive { call, .. }) = *need;
        // A wait is named with the call that posted its request.
        let lead = if call == self.call.name {
            String::new()
        } else {
            format!("{} for ", self.call.name)
        };
        match *need {
            Need::Send { envelope, .. }
            | Need::Receive {
                envelope: Some(envelope),
                ..
            } if envelope.is_collective() => {
                let words = envelope.call_words();
                let is_named_already = words.starts_with(self.call.name);
                waiting.call = if is_named_already {
                    words.clone()
                } else {
                    format!("{}: {words}", self.call.name)
                };
                let id = (
                    envelope.context(),
                    self.messages.contexts.lowest_member(envelope.context()),
                    envelope.tag(),
                );
                waiting.collective = Some(CollectiveCall {
                    id,
                    fingerprint: envelope.fingerprint(),
                    description: words,
                });
            }
            Need::Send {
                peer,
                envelope,
                is_unmatched,
                ..
            } => {
                (waiting.call, waiting.peer) = (format!("{lead}{call} to"), Some(peer));
                waiting.detail = format!(", tag {}", envelope.tag());
                if is_unmatched && self.messages.sync_sends {
                    waiting
                        .hints
                        .push("RMPI_SYNC_SENDS=1 makes every send wait for its receive.".into());
                } else if is_unmatched && !self.messages.peers[peer].throttles_us {
                    waiting.hints.push(
                        "A long or synchronous send waits for its receive: post that first, or use sendrecv.".into(),
                    );
                }
            }
            Need::Receive { pattern, .. } => {
                waiting.call = format!(
                    "{lead}{call} from{}",
                    if pattern.source.is_none() {
                        " any rank"
                    } else {
                        ""
                    }
                );
                waiting.peer = need.peer();
                waiting.detail = pattern
                    .tag
                    .map_or(", any tag".into(), |tag| format!(", tag {tag}"));
                waiting.hints.extend(
                    self.near_miss(&pattern)
                        .map(|words| format!("Rank {me} has an unmatched message {words}.")),
                );
            }
        }
    }

    /// The unmatched message that differs from `pattern` in only one way.
    fn near_miss(&self, pattern: &Pattern) -> Option<String> {
        let messages = self
            .messages
            .stored
            .iter()
            .map(|(_, stored)| &stored.opening);
        messages
            .filter(|message| !message.envelope.is_collective())
            .take(MAX_EXAMINED)
            .find_map(|message| {
                let is_accepted_by = |wider: Pattern| wider.accepts(&message.pattern());
                let words = format!(
                    "from rank {} with tag {}",
                    message.peer,
                    message.envelope.tag()
                );
                if is_accepted_by(Pattern {
                    context: message.envelope.context(),
                    ..*pattern
                }) {
                    return Some(format!("{words}, but on another communicator"));
                }
                (is_accepted_by(Pattern {
                    tag: None,
                    ..*pattern
                }) || is_accepted_by(Pattern {
                    source: None,
                    ..*pattern
                }))
                .then_some(words)
            })
    }

    fn budget_hint(&self) -> Option<String> {
        (!self.messages.throttled.is_empty()).then(|| {
            format!(
                "Rank {} has used up its budget of {} for unmatched messages, so its senders wait. Receive those \
                 sooner, or raise RMPI_UNMATCHED_BUDGET.",
                self.link.welcome().rank,
                text::bytes(self.messages.budget as u64),
            )
        })
    }
}

impl Need<'_> {
    fn peer(&self) -> Option<usize> {
        match self {
            Self::Send { peer, .. } => Some(*peer),
            Self::Receive { pattern, .. } => pattern.source.map(|source| source as usize),
        }
    }
}
