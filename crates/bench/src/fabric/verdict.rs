//! Says in words what limits the measured paths.

use super::paths::{Memory, Row};

/// A speed of at least this share of another is as good.
const LEVEL: f64 = 0.85;
/// Adapters take 1 to 2 µs for a short message, and a few switches add less than as much again.
const SLOW_LATENCY_US: f64 = 5.0;

/// What the two ends say of themselves.
#[derive(Default)]
pub struct Limits {
    pub lock_limit: Option<u64>,
    pub cache_off: Option<String>,
    pub has_reads: bool,
}

pub fn sentences(rows: &[Row], limits: &Limits) -> [String; 4] {
    let longest = |memory| {
        let row = rows.iter().rfind(|row| row.memory == memory);
        row.expect("each kind of memory has a path")
    };
    let best = longest(Memory::Registered);
    [
        latency(&rows[0]),
        registered(best, limits),
        reused(longest(Memory::Reused), best, limits),
        used_once(longest(Memory::UsedOnce), best),
    ]
}

fn latency(shortest: &Row) -> String {
    let cause = if shortest.latency_us < SLOW_LATENCY_US {
        "as is usual for an adapter."
    } else {
        "where an adapter takes 1 to 2.\n  The adapter may be software, or the ranks may share cores with other work."
    };
    format!(
        "A short message takes {:.1} µs, {cause}",
        shortest.latency_us
    )
}

fn registered(row: &Row, limits: &Limits) -> String {
    let cause = match row.share_of_rated() {
        Some(LEVEL..) => "the wire limits them.",
        _ if !limits.has_reads => {
            "the processors limit them, since UD copies every datagram.\n  Pass --transport shm,verbs."
        }
        _ if limits.cache_off.is_some() => {
            "no buffer stays registered, since the registration cache is off."
        }
        _ if row.zero_copy_share < LEVEL => {
            "the processors limit them, since they were copied.\n  \
             The pair has no RC connection that can read: see `rmpirun --check`, and RMPI_RC_LIMIT."
        }
        None => "the port gives no rated speed to compare that with.",
        Some(_) => {
            "they need no copy and no registering, so the limit is outside rmpi.\n  \
             Look at the adapter's PCIe link, its NUMA node and the switches, and compare with ib_read_bw."
        }
    };
    format!(
        "Registered buffers reach {:.2} Gb/s: {cause}",
        row.gbit_per_s
    )
}

fn reused(row: &Row, best: &Row, limits: &Limits) -> String {
    let cause = match &limits.cache_off {
        Some(reason) => format!("the registration cache is off, because {reason}."),
        None if row.gbit_per_s >= LEVEL * best.gbit_per_s => "nothing more limits them.".into(),
        None if row.failed_registrations > 0 => {
            "they do not fit the lock limit, and are copied.\n  Raise `ulimit -l`.".into()
        }
        None if row.zero_copy_share < LEVEL => "they are copied, not cached.".into(),
        None => "they take the same path, so the machine is noisy.\n  Raise --seconds.".into(),
    };
    format!("Reused buffers reach {:.2} Gb/s: {cause}", row.gbit_per_s)
}

fn used_once(row: &Row, best: &Row) -> String {
    let cause = if row.gbit_per_s >= LEVEL * best.gbit_per_s {
        "nothing more limits them."
    } else if row.zero_copy_share > 0.5 {
        "registering limits them.\n  Reuse buffers, or take them from Comm::buffer or MPI_Alloc_mem."
    } else {
        "copying limits them.\n  Reuse buffers, or take them from Comm::buffer or MPI_Alloc_mem."
    };
    format!(
        "Buffers used once reach {:.2} Gb/s: {cause}",
        row.gbit_per_s
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the speeds and the zero-copy shares of registered, reused and once-used buffers, on a 100 Gb/s port.
    fn said(speeds: [f64; 3], shares: [f64; 3], cache_off: Option<&str>) -> [String; 4] {
        let memories = [Memory::Registered, Memory::Reused, Memory::UsedOnce];
        let rows = [0, 1, 2].map(|index| Row {
            memory: memories[index],
            latency_us: 1.2,
            gbit_per_s: speeds[index],
            rated_gbit_per_s: Some(100.0),
            zero_copy_share: shares[index],
            ..Row::default()
        });
        let limits = Limits {
            cache_off: cache_off.map(Into::into),
            has_reads: true,
            ..Limits::default()
        };
        sentences(&rows, &limits)
    }

    #[test]
    fn each_limit_is_named() {
        let [latency, registered, reused, once] = said([96.0, 95.0, 60.0], [1.0; 3], None);
        assert!(latency.contains("usual") && registered.contains("the wire limits"));
        assert!(reused.contains("nothing more") && once.contains("registering limits"));
        let [_, registered, _, once] = said([50.0, 30.0, 30.0], [1.0, 0.0, 0.0], None);
        assert!(registered.contains("PCIe") && once.contains("copying limits"));
        let [_, registered, reused, _] = said([30.0; 3], [0.0; 3], Some("it is"));
        assert!(registered.contains("cache is off") && reused.contains("off, because it is."));
    }
}
