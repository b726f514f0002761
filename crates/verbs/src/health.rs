//! What sysfs says of a port's wear, and of its adapter's firmware and slot. Only `rmpirun --check` reads it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ports::{Port, read};

/// The counters of a link's own errors, and from what count each is a bad sign. A healthy port gathers a few of each
/// when its cable is plugged in, or a switch restarts. The last four stop at 255 or at 15.
const ERROR_COUNTERS: [(&str, u64); 6] = [
    ("symbol_error", 100),
    ("port_rcv_errors", 100),
    ("link_error_recovery", 10),
    ("link_downed", 20),
    ("local_link_integrity_errors", 10),
    ("excessive_buffer_overrun_errors", 10),
];

/// A virtual function may show none of this.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct Health {
    /// The version of the adapter's firmware.
    pub firmware: Option<String>,
    /// The counters of errors that are too high.
    pub errors: Vec<(String, u64)>,
    /// The adapter's connection to its host.
    pub pcie: Option<Pcie>,
    /// The best that the adapter is capable of.
    pub best_pcie: Option<Pcie>,
}

/// The width and the speed of a PCIe link.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Pcie {
    lanes: u64,
    megatransfers_per_s: u64,
}

impl Health {
    /// Reads the files beside those of `port`.
    pub fn of(port: &Port) -> Self {
        let adapter = port.folder.join("../..");
        let count = |(name, bad): (&str, u64)| {
            let count = read(port.folder.join("counters").join(name)).parse().ok()?;
            (count >= bad).then(|| (name.into(), count))
        };
        let pcie = |which: &str| {
            let file = |what: &str| read(adapter.join(format!("device/{which}_link_{what}")));
            // It reads as "2.5 GT/s PCIe", or as "8 GT/s" on an old kernel.
            let speed = file("speed");
            let speed = speed.split(' ').next()?;
            let (whole, tenths) = speed.split_once('.').unwrap_or((speed, "0"));
            let number = |text: &str| text.parse::<u8>().ok().map(u64::from);
            Some(Pcie {
                lanes: number(&file("width")).filter(|lanes| (1..=32).contains(lanes))?,
                megatransfers_per_s: 1000 * number(whole)? + 100 * number(tenths)?,
            })
        };
        Self {
            firmware: Some(read(adapter.join("fw_ver"))).filter(|it| !it.is_empty()),
            errors: ERROR_COUNTERS.into_iter().filter_map(count).collect(),
            pcie: pcie("current"),
            best_pcie: pcie("max"),
        }
    }
}

impl Pcie {
    /// Without the cost of its encoding and its headers.
    pub fn mbit_per_s(self) -> u64 {
        self.lanes * self.megatransfers_per_s
    }
}

impl fmt::Display for Pcie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tenths = self.megatransfers_per_s / 100;
        let speed = format!("{}.{}", tenths / 10, tenths % 10);
        write!(
            f,
            "x{} at {} GT/s",
            self.lanes,
            speed.trim_end_matches(".0")
        )
    }
}
