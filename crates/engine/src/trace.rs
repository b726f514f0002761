//! Records a rank's timeline for `--trace`, and hands it to the agent in batches.

use rmpi_control::message::{FromRank, TraceEvent};
use rmpi_control::system::clock_ns;

use crate::Engine;
use crate::tuning::TRACE_EVENTS;

pub struct Trace {
    events: Vec<TraceEvent>,
    call_start_ns: u64,
    /// For each peer, the messages sent to it and those that have come from it. Both ends count alike, which is how
    /// the launcher joins a send to its receive.
    ordinals: Vec<[u64; 2]>,
}

impl Trace {
    pub fn new(size: usize) -> Self {
        Self {
            events: Vec::new(),
            call_start_ns: 0,
            ordinals: vec![[0; 2]; size],
        }
    }

    pub fn begin_call(&mut self) {
        self.call_start_ns = clock_ns();
    }

    #[cold]
    pub fn sent(&mut self, peer: usize, bytes: usize) {
        self.ordinals[peer][0] += 1;
        self.events.push(TraceEvent::Sent {
            peer,
            ordinal: self.ordinals[peer][0],
            bytes: bytes as u64,
            at_ns: clock_ns(),
        });
    }

    #[cold]
    pub fn arrived(&mut self, peer: usize) -> u64 {
        self.ordinals[peer][1] += 1;
        self.ordinals[peer][1]
    }

    #[cold]
    pub fn matched(&mut self, peer: usize, ordinal: u64) {
        self.events.push(TraceEvent::Matched {
            peer,
            ordinal,
            at_ns: clock_ns(),
        });
    }
}

impl Engine {
    #[cold]
    pub(crate) fn end_traced_call(&mut self) {
        if let Some(trace) = &mut self.messages.trace {
            let site = self.call.place().unwrap_or_default();
            trace.events.push(TraceEvent::Call {
                name: self.call.name.into(),
                site,
                start_ns: trace.call_start_ns,
                end_ns: clock_ns(),
            });
        }
        self.flush_trace(TRACE_EVENTS);
    }

    /// Hands the events over if there are at least `threshold`.
    pub(crate) fn flush_trace(&mut self, threshold: usize) {
        let Some(trace) = self
            .messages
            .trace
            .as_mut()
            .filter(|trace| trace.events.len() >= threshold)
        else {
            return;
        };
        for batch in std::mem::take(&mut trace.events).chunks(TRACE_EVENTS) {
            // A link that has failed shows at the next wait.
            let _ = self.link.tell(&FromRank::Trace(batch.to_vec()));
        }
    }
}
