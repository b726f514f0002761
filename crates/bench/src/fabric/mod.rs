//! Tries each path that a message can take over RDMA between two nodes, and says what limits its speed.

mod paths;
mod verdict;

use std::io::{Write, stdout};
use std::time::Duration;

use rmpi::{Comm, Error, Result};

use self::paths::{COLUMNS, PATHS, Row};
use crate::table::{Format, print_row};

/// Measures between the first and the last rank.
pub fn run(world: &Comm, budget: Duration, format: Format) -> Result<()> {
    let is_end = [0, world.size() - 1].contains(&world.rank());
    let pair = world.split(is_end.into(), 0)?;
    if !is_end {
        return Ok(());
    }
    let here = pair.route(pair.rank())?;
    let there = pair.route(1 - pair.rank())?;
    let is_rdma = matches!(there.transport, "verbs" | "rc" | "ud");
    let Some(before) = pair.rdma_statistics()?.filter(|_| is_rdma) else {
        return Err(Error::other(format!(
            "fabric measures RDMA, but the first and the last rank talk over {}\n  \
             Start it with `rmpirun -H a,b rmpi-bench fabric`. `rmpirun --check` shows whether the hosts can use verbs.",
            there.transport
        )));
    };
    // The end that has less to lock, or no cache, holds both back.
    let limits = pair.allgather_value(&(before.lock_limit, before.cache_off))?;
    let limits = verdict::Limits {
        lock_limit: limits.iter().filter_map(|(limit, _)| *limit).min(),
        cache_off: limits.into_iter().find_map(|(_, reason)| reason),
        has_reads: there.transport != "ud",
    };
    let is_printed = pair.rank() == 0;
    let rated = there.gbit_per_s.filter(|&rate| rate > 0.0);
    match format {
        Format::Text if is_printed => writeln!(
            stdout(),
            "# fabric: {} to {}, over {} on {}, rated {} Gb/s\n{:<24} {:>8} {:>11} {:>8} {:>9} {:>8}",
            here.host,
            there.host,
            there.transport,
            there.device.unwrap_or_default(),
            rated.map_or("?".into(), |rate| rate.to_string()),
            "path",
            "bytes",
            "latency µs",
            "Gb/s",
            "of rated",
            "no copy"
        )?,
        Format::Csv if is_printed => writeln!(stdout(), "{}", COLUMNS.join(","))?,
        _ => {}
    }
    paths::check_datagrams(&pair)?;
    let mut rows = Vec::new();
    for path in PATHS {
        let row = path.measure(&pair, budget, limits.lock_limit, rated)?;
        if is_printed {
            print_row(format, &text(&row), &row, &COLUMNS)?;
        }
        rows.push(row);
    }
    if is_printed && format == Format::Text {
        let microseconds = |time: Duration| time.as_secs_f64() * 1e6;
        writeln!(
            stdout(),
            "\nThe data was right on every path, and in datagrams.\n\
             Registering and deregistering takes {:.0} µs, and {:.0} µs more for each MiB.\n{}",
            microseconds(before.registration_time),
            microseconds(before.registration_time_per_mib),
            verdict::sentences(&rows, &limits).join("\n")
        )?;
    }
    Ok(())
}

fn text(row: &Row) -> String {
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    format!(
        "{:<24} {:>8} {:>11.2} {:>8.2} {:>9} {:>8}",
        row.path,
        row.bytes,
        row.latency_us,
        row.gbit_per_s,
        row.share_of_rated().map_or("-".into(), percent),
        percent(row.zero_copy_share)
    )
}
