//! Records a rank's timeline for `--trace`.

use rmpi_control::message::TraceEvent;
use rustc_hash::FxHashMap;

pub struct Trace {
    /// The core reads no clock, so whoever asks for a trace brings one.
    clock_ns: fn() -> u64,
    events: Vec<TraceEvent>,
    /// Whether the last call was an [empty poll](TracedCall::is_empty_poll).
    was_empty_poll: bool,
    counts: FxHashMap<usize, Counts>,
}

/// What one call keeps for its slice.
#[derive(Clone, Copy)]
pub struct TracedCall {
    start_ns: u64,
    /// Whether it is a test or a probe that has found nothing.
    pub is_empty_poll: bool,
}

impl TracedCall {
    /// That of a call which gets no slice.
    pub const NONE: Self = Self {
        start_ns: 0,
        is_empty_poll: false,
    };
}

/// The messages to and from one peer. Both ends count alike, which is how the launcher joins a send to its receive.
#[derive(Default)]
struct Counts {
    sent: u64,
    arrived: u64,
}

impl Trace {
    pub fn new(clock_ns: fn() -> u64) -> Self {
        Self {
            clock_ns,
            events: Vec::new(),
            was_empty_poll: false,
            counts: FxHashMap::default(),
        }
    }

    pub fn begin_call(&self) -> TracedCall {
        TracedCall {
            start_ns: (self.clock_ns)(),
            is_empty_poll: false,
        }
    }

    /// A run of empty polls becomes one slice, which is named after the first.
    pub fn end_call(
        &mut self,
        call: TracedCall,
        name: &'static str,
        site: impl FnOnce() -> String,
    ) {
        let TracedCall {
            start_ns: start_ns @ 1..,
            is_empty_poll,
        } = call
        else {
            return;
        };
        let end_ns = (self.clock_ns)();
        if std::mem::replace(&mut self.was_empty_poll, is_empty_poll)
            && is_empty_poll
            && let Some(TraceEvent::Call {
                end_ns: run_end_ns, ..
            }) = self.events.last_mut()
        {
            *run_end_ns = end_ns;
            return;
        }
        self.events.push(TraceEvent::Call {
            name: if is_empty_poll {
                format!("{name} (polling)").into()
            } else {
                name.into()
            },
            site: site(),
            start_ns,
            end_ns,
        });
    }

    #[cold]
    pub fn sent(&mut self, peer: usize, bytes: usize) {
        let ordinal = &mut self.counts.entry(peer).or_default().sent;
        *ordinal += 1;
        self.events.push(TraceEvent::Sent {
            peer,
            ordinal: *ordinal,
            bytes: bytes as u64,
            at_ns: (self.clock_ns)(),
        });
    }

    /// Returns the message's number among those from `peer`.
    #[cold]
    pub fn arrived(&mut self, peer: usize) -> u64 {
        let ordinal = &mut self.counts.entry(peer).or_default().arrived;
        *ordinal += 1;
        *ordinal
    }

    #[cold]
    pub fn matched(&mut self, peer: usize, ordinal: u64) {
        self.events.push(TraceEvent::Matched {
            peer,
            ordinal,
            at_ns: (self.clock_ns)(),
        });
    }

    /// Takes the events, if there are at least `threshold`.
    pub fn take_events(&mut self, threshold: usize) -> Vec<TraceEvent> {
        if self.events.len() >= threshold {
            std::mem::take(&mut self.events)
        } else {
            Vec::new()
        }
    }
}
