//! Prints rows as they are measured: as text, CSV or lines of JSON.

use std::io::{Write, stdout};

use rmpi::{Comm, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::kernels::Benchmark;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
    Csv,
}

/// Times are for one message or one call.
#[derive(Serialize, Deserialize, Clone, Default)]
#[serde(default)]
pub struct Measurement {
    pub bytes: usize,
    pub median_us: f64,
    pub p99_us: f64,
    pub mb_per_s: f64,
    pub per_s: f64,
}

impl Measurement {
    pub fn new(bytes: usize, median_us: f64, p99_us: f64) -> Self {
        Self {
            bytes,
            median_us,
            p99_us,
            mb_per_s: bytes as f64 / median_us,
            per_s: 1e6 / median_us,
        }
    }
}

#[derive(Serialize, Deserialize, Clone, Default)]
#[serde(default)]
pub struct Row {
    pub benchmark: String,
    ranks: usize,
    hosts: String,
    transport: String,
    /// The speed of rank 0's port, if it uses one that has a rating.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rated_gbit_per_s: Option<f64>,
    #[serde(flatten)]
    pub measurement: Measurement,
}

impl Row {
    /// "2 ranks on a, b over tcp on eth0", if the row says where it was measured.
    pub fn setting(&self) -> Option<String> {
        let hosts: Vec<&str> = self.hosts.split_whitespace().collect();
        let hosts = match hosts[..] {
            [] => return None,
            [first, _, _, .., last] => format!("{} hosts, {first} to {last},", hosts.len()),
            _ => hosts.join(", "),
        };
        Some(format!(
            "{} ranks on {hosts} over {}",
            self.ranks, self.transport
        ))
    }
}

const COLUMNS: [&str; 9] = [
    "benchmark",
    "ranks",
    "hosts",
    "transport",
    "bytes",
    "median_us",
    "p99_us",
    "mb_per_s",
    "per_s",
];

pub struct Table {
    format: Format,
    is_printed: bool,
    /// What the rows of the current benchmark share.
    heading: Row,
    pub rows: Vec<Row>,
}

impl Table {
    pub fn new(format: Format, is_printed: bool) -> Self {
        Self {
            format,
            is_printed,
            heading: Row::default(),
            rows: Vec::new(),
        }
    }

    /// Starts a benchmark, with the hosts and the transports that it really uses.
    pub fn begin(&mut self, world: &Comm, benchmark: Benchmark) -> Result<()> {
        let ends = [0, world.size() - 1];
        let is_between_ends = matches!(benchmark, Benchmark::Pingpong | Benchmark::Bandwidth)
            || benchmark.is_one_sided();
        let ranks: Vec<usize> = if is_between_ends {
            ends.into()
        } else {
            (0..world.size()).collect()
        };
        let mut hosts = Vec::new();
        let mut transports = Vec::new();
        let mut rated_gbit_per_s = None;
        for &rank in ranks.iter().filter(|_| self.is_printed) {
            let route = world.route(rank)?;
            rated_gbit_per_s = rated_gbit_per_s.or(route.gbit_per_s);
            let transport = route.device.map_or(route.transport.into(), |device| {
                format!("{} on {device}", route.transport)
            });
            hosts.extend(Some(route.host).filter(|host| !hosts.contains(host)));
            transports.extend(
                Some(transport)
                    .filter(|it| (rank > 0 || world.size() == 1) && !transports.contains(it)),
            );
        }
        let hosts = hosts.join(" ");
        let transport = transports.join(" + ");
        match self.format {
            Format::Text if self.is_printed => {
                writeln!(
                    stdout(),
                    "# {benchmark}: {} ranks on {hosts}, over {transport}",
                    ranks.len()
                )?;
                writeln!(
                    stdout(),
                    "{:>10} {:>12} {:>12} {:>12} {:>12}",
                    "bytes",
                    "median µs",
                    "99% µs",
                    "MB/s",
                    "per second"
                )?;
            }
            Format::Csv if self.is_printed && self.rows.is_empty() => {
                writeln!(stdout(), "{}", COLUMNS.join(","))?
            }
            _ => {}
        }
        self.heading = Row {
            benchmark: benchmark.to_string(),
            ranks: ranks.len(),
            hosts,
            transport,
            rated_gbit_per_s,
            measurement: Measurement::default(),
        };
        Ok(())
    }

    pub fn add(&mut self, measurement: Measurement) -> Result<()> {
        let Measurement {
            bytes,
            median_us,
            p99_us,
            mb_per_s,
            per_s,
        } = measurement;
        let row = Row {
            measurement,
            ..self.heading.clone()
        };
        if self.is_printed {
            let text = format!(
                "{bytes:>10} {median_us:>12.3} {p99_us:>12.3} {mb_per_s:>12.1} {per_s:>12.0}"
            );
            print_row(self.format, &text, &row, &COLUMNS)?;
        }
        self.rows.push(row);
        Ok(())
    }
}

/// Prints `text`, or else `row`, whose fields are `columns`.
pub fn print_row(format: Format, text: &str, row: &impl Serialize, columns: &[&str]) -> Result<()> {
    let row = serde_json::to_value(row).map_err(rmpi::Error::other)?;
    let cell = |column: &&str| match &row[column] {
        // A spreadsheet would take a name that starts with one of these for a formula.
        Value::String(text) => format!(
            "\"{}{}\"",
            if text.starts_with(['=', '+', '-', '@']) {
                "'"
            } else {
                ""
            },
            text.replace('"', "\"\"")
        ),
        Value::Null => String::new(),
        number => number.to_string(),
    };
    Ok(match format {
        Format::Text => writeln!(stdout(), "{text}"),
        Format::Json => writeln!(stdout(), "{row}"),
        Format::Csv => writeln!(
            stdout(),
            "{}",
            columns.iter().map(cell).collect::<Vec<_>>().join(",")
        ),
    }?)
}
