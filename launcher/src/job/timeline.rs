//! Writes `--trace` as events arrive, in the JSON trace format that Perfetto opens: a process for each node, a thread
//! for each rank, a slice for each call and an arrow for each message.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rmpi_control::MAX_RANKS;
use rmpi_control::message::TraceEvent;
use rmpi_control::system::clock_ns;
use serde_json::{Value, json};

use crate::file_error;

/// Round trips to each node. The shortest gives its clock's offset, to within half its length.
const PINGS: usize = 16;

const OPENING: &str = r#"{"displayTimeUnit":"ns","traceEvents":["#;

pub struct Timeline {
    path: PathBuf,
    /// The first error in writing takes the file's place, until [`Self::finish`] reports it.
    file: io::Result<BufWriter<File>>,
    origin_ns: u64,
    clocks: Vec<Clock>,
    /// The ranks that have events in the file.
    named_ranks: HashSet<usize>,
}

/// What is known of a node's clock.
#[derive(Clone, Default)]
struct Clock {
    pings: usize,
    /// The ping with the shortest round trip.
    best: Option<Sample>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Sample {
    round_trip_ns: u64,
    /// How far the node's clock is ahead of the launcher's.
    offset_ns: i64,
}

impl Timeline {
    pub fn create(path: &Path, nodes: usize) -> io::Result<Self> {
        let file = open(path).map_err(file_error("--trace", path))?;
        Ok(Self {
            path: path.into(),
            file: Ok(BufWriter::new(file)),
            origin_ns: clock_ns(),
            clocks: vec![Clock::default(); nodes],
            named_ranks: HashSet::new(),
        })
    }

    /// Takes the answer to a ping that was sent at `launcher_ns`, and says whether to send another.
    pub fn on_clock(&mut self, node: usize, launcher_ns: u64, node_ns: u64) -> bool {
        let clock = &mut self.clocks[node];
        if clock.pings >= PINGS {
            return false;
        }
        let round_trip_ns = clock_ns().saturating_sub(launcher_ns);
        let mut offset_ns = node_ns.wrapping_sub(launcher_ns + round_trip_ns / 2) as i64;
        // An offset within the error of the measurement is taken to mean that the node has the launcher's own clock.
        if offset_ns.unsigned_abs() <= round_trip_ns / 2 {
            offset_ns = 0;
        }
        let sample = Sample {
            round_trip_ns,
            offset_ns,
        };
        clock.best = Some(clock.best.map_or(sample, |best| best.min(sample)));
        clock.pings += 1;
        clock.pings < PINGS
    }

    pub fn record(&mut self, node: usize, host: &str, rank: usize, events: &[TraceEvent]) {
        let clock = &mut self.clocks[node];
        // Ignore further pings, since all of a node's events must be placed by the same offset.
        clock.pings = PINGS;
        let offset_ns = clock.best.map_or(0, |best| best.offset_ns);
        let track = Track {
            node,
            rank,
            origin_ns: self.origin_ns.wrapping_add_signed(offset_ns),
        };
        let mut separator = if self.named_ranks.is_empty() {
            OPENING
        } else {
            ","
        };
        let names = self.named_ranks.insert(rank).then(|| track.names(host));
        let entries = events.iter().map(|event| track.entry(event));
        let Ok(file) = &mut self.file else { return };
        for entry in names.into_iter().flatten().chain(entries) {
            if let Err(error) = write!(file, "{separator}\n{entry}") {
                self.file = Err(error);
                return;
            }
            separator = ",";
        }
    }

    pub fn finish(self) -> io::Result<()> {
        let has_events = !self.named_ranks.is_empty();
        let close = |mut file: BufWriter<File>| {
            let metadata = file.get_ref().metadata()?;
            if !has_events {
                // Leave an older trace as it is.
                if metadata.len() > 0 {
                    return Ok(());
                }
                write!(file, "{OPENING}")?;
            }
            writeln!(file, "\n]}}")?;
            file.flush()?;
            // Cut off the rest of an older, longer trace. A pipe or a device has no length.
            if metadata.is_file() {
                let length = file.stream_position()?;
                file.get_ref().set_len(length)?;
            }
            Ok(())
        };
        self.file
            .and_then(close)
            .map_err(file_error("--trace", &self.path))
    }
}

fn open(path: &Path) -> io::Result<File> {
    // `rmpirun --trace ./app input` would overwrite the program.
    let is_executable = |it: fs::Metadata| it.is_file() && it.permissions().mode() & 0o100 != 0;
    if fs::metadata(path).is_ok_and(is_executable) {
        return Err(io::Error::other(
            "this is a program\n  Name the trace's file first: --trace FILE PROGRAM.",
        ));
    }
    // An older trace stays until there is something to replace it with.
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

/// One rank's row in the viewer.
struct Track {
    node: usize,
    rank: usize,
    /// The trace's time zero, on the node's clock.
    origin_ns: u64,
}

impl Track {
    /// Perfetto treats process 0 as the kernel's.
    fn pid(&self) -> usize {
        self.node + 1
    }

    /// Perfetto treats thread 0 as the kernel's.
    fn tid(&self) -> usize {
        self.rank + 1
    }

    fn names(&self, host: &str) -> [Value; 2] {
        let name = |kind: &str, name: &str| json!({"ph": "M", "name": kind, "pid": self.pid(), "tid": self.tid(), "args": {"name": name}});
        [
            name("process_name", host),
            name("thread_name", &format!("rank {}", self.rank)),
        ]
    }

    fn entry(&self, event: &TraceEvent) -> Value {
        let time_us = |ns: u64| ns.wrapping_sub(self.origin_ns) as i64 as f64 / 1000.0;
        match *event {
            TraceEvent::Call {
                ref name,
                ref site,
                start_ns,
                end_ns,
            } => json!({
                "ph": "X", "name": name, "pid": self.pid(), "tid": self.tid(), "ts": time_us(start_ns),
                "dur": end_ns.saturating_sub(start_ns) as f64 / 1000.0, "args": {"at": site},
            }),
            TraceEvent::Sent {
                peer,
                ordinal,
                bytes,
                at_ns,
            } => json!({
                "ph": "s", "cat": "message", "name": "message", "id": arrow_id(self.rank, peer, ordinal),
                "pid": self.pid(), "tid": self.tid(), "ts": time_us(at_ns), "args": {"to": peer, "bytes": bytes},
            }),
            TraceEvent::Matched {
                peer,
                ordinal,
                at_ns,
            } => json!({
                "ph": "f", "bp": "e", "cat": "message", "name": "message", "id": arrow_id(peer, self.rank, ordinal),
                "pid": self.pid(), "tid": self.tid(), "ts": time_us(at_ns), "args": {"from": peer},
            }),
        }
    }
}

/// Perfetto drops an arrow unless its id is a hexadecimal number of 64 bits: here 20 for each rank, and the low 24 of
/// the ordinal. An id may be used again once its arrow has ended.
fn arrow_id(from: usize, to: usize, ordinal: u64) -> String {
    const _: () = assert!(MAX_RANKS <= 1 << 20);
    format!("0x{from:05x}{to:05x}{:06x}", ordinal & 0xff_ffff)
}
