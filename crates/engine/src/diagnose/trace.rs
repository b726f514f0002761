//! Records a rank's timeline for `--trace`.

use rmpi_control::message::TraceEvent;
use rustc_hash::FxHashMap;

pub struct Trace {
    /// The core reads no clock, so whoever asks for a trace brings one.
    clock_ns: fn() -> u64,
    events: Vec<TraceEvent>,
    call_start_ns: u64,
    /// Whether the current call is a test or a probe that has found nothing.
    pub is_empty_poll: bool,
    /// Whether the last call was one.
    was_empty_poll: bool,
    counts: FxHashMap<usize, Counts>,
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
            call_start_ns: 0,
            is_empty_poll: false,
            was_empty_poll: false,
            counts: FxHashMap::default(),
        }
    }

    pub fn begin_call(&mut self) {
        self.call_start_ns = (self.clock_ns)();
    }

    /// A run of empty polls becomes one slice, which is named after the first.
    pub fn end_call(&mut self, name: &'static str, site: impl FnOnce() -> String) {
        let end_ns = (self.clock_ns)();
        let is_empty_poll = std::mem::take(&mut self.is_empty_poll);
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
            start_ns: self.call_start_ns,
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
