//! Writes `--trace` as events arrive, in the JSON trace format that Perfetto opens: a process for each node, a thread
//! for each rank, a slice for each call and an arrow for each message.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rmpi_control::message::TraceEvent;
use rmpi_control::system::clock_ns;
use serde_json::{Value, json};

use crate::plan::about;

/// Round trips to each node. The shortest gives its clock's offset, to within half its length.
const PINGS: usize = 16;

const OPENING: &str = r#"{"displayTimeUnit":"ns","traceEvents":["#;

pub struct Timeline {
    path: PathBuf,
    file: io::Result<BufWriter<File>>,
    origin_ns: u64,
    clocks: Vec<Clock>,
    named_ranks: HashSet<usize>,
}

#[derive(Clone, Default)]
struct Clock {
    pings: usize,
    /// The shortest round trip, and by how much the node's clock was ahead in it.
    best: Option<(u64, i64)>,
}

impl Timeline {
    pub fn create(path: &Path, nodes: usize) -> io::Result<Self> {
        if fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o100 != 0) {
            return Err(about("--trace", path)(io::Error::other(
                "this is a program\n  Name the trace's file first: --trace FILE PROGRAM.",
            )));
        }
        // An older trace stays until there is something to replace it with.
        let file = BufWriter::new(
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
                .map_err(about("--trace", path))?,
        );
        Ok(Self {
            path: path.into(),
            file: Ok(file),
            origin_ns: clock_ns(),
            clocks: vec![Clock::default(); nodes],
            named_ranks: HashSet::new(),
        })
    }

    /// Takes the answer to a ping, and says whether to send another.
    pub fn on_clock(&mut self, node: usize, asked_ns: u64, answer_ns: u64) -> bool {
        let (clock, round_trip) = (&mut self.clocks[node], clock_ns().saturating_sub(asked_ns));
        let ahead = answer_ns.wrapping_sub(asked_ns + round_trip / 2) as i64;
        // A clock that agrees to within the error is taken to be this very one.
        let sample = (
            round_trip,
            if ahead.unsigned_abs() <= round_trip / 2 {
                0
            } else {
                ahead
            },
        );
        // Once events have been placed by an offset, it must stay.
        if clock.pings < PINGS {
            clock.best = Some(clock.best.map_or(sample, |best| best.min(sample)));
        }
        clock.pings += 1;
        clock.pings < PINGS
    }

    pub fn record(&mut self, node: usize, host: &str, rank: usize, events: &[TraceEvent]) {
        self.clocks[node].pings = PINGS;
        let origin_ns = self
            .origin_ns
            .wrapping_add_signed(self.clocks[node].best.map_or(0, |(_, ahead)| ahead));
        let time = |ns: u64| ns.wrapping_sub(origin_ns) as i64 as f64 / 1000.0;
        // Perfetto treats process and thread 0 as the kernel's.
        let (pid, tid) = (node + 1, rank + 1);
        let mut separator = if self.named_ranks.is_empty() {
            OPENING
        } else {
            ","
        };
        let names = self.named_ranks.insert(rank).then(|| {
            [("process_name", host.to_owned()), ("thread_name", format!("rank {rank}"))]
                .map(|(kind, name)| json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}))
        });
        let entry = |event: &TraceEvent| match *event {
            TraceEvent::Call {
                ref name,
                ref site,
                start_ns,
                end_ns,
            } => {
                let duration = end_ns.saturating_sub(start_ns) as f64 / 1000.0;
                json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": time(start_ns), "dur": duration, "args": {"at": site}})
            }
            TraceEvent::Sent {
                peer,
                ordinal,
                bytes,
                at_ns,
            } => json!({
                "ph": "s", "cat": "message", "name": "message", "id": arrow_id(rank, peer, ordinal),
                "pid": pid, "tid": tid, "ts": time(at_ns), "args": {"to": peer, "bytes": bytes},
            }),
            TraceEvent::Matched {
                peer,
                ordinal,
                at_ns,
            } => json!({
                "ph": "f", "bp": "e", "cat": "message", "name": "message", "id": arrow_id(peer, rank, ordinal),
                "pid": pid, "tid": tid, "ts": time(at_ns), "args": {"from": peer},
            }),
        };
        let Ok(file) = &mut self.file else { return };
        let write =
            |entry: Value| write!(file, "{}\n{entry}", std::mem::replace(&mut separator, ","));
        if let Err(error) = names
            .into_iter()
            .flatten()
            .chain(events.iter().map(entry))
            .try_for_each(write)
        {
            self.file = Err(error);
        }
    }

    pub fn finish(self) -> io::Result<()> {
        let close = |mut file: BufWriter<File>| {
            let (is_empty, older) = (self.named_ranks.is_empty(), file.get_ref().metadata()?);
            if is_empty && older.len() > 0 {
                return Ok(());
            }
            writeln!(file, "{}\n]}}", if is_empty { OPENING } else { "" })?;
            file.flush()?;
            if older.is_file() {
                file.get_ref().set_len(file.get_ref().stream_position()?)
            } else {
                Ok(())
            }
        };
        self.file
            .and_then(close)
            .map_err(about("--trace", &self.path))
    }
}

/// Perfetto drops an arrow unless its id is a hexadecimal number of 64 bits. One may be used again once it has ended.
fn arrow_id(from: usize, to: usize, ordinal: u64) -> String {
    format!("0x{from:05x}{to:05x}{:06x}", ordinal & 0xff_ffff)
}
