//! The table of the hosts and their RDMA ports.

use rmpi_control::text;

use super::ports::usable_ports;
use crate::hosts::Host;
use crate::plan::Plan;
use crate::protocol::{Hello, PREAMBLE, RdmaPort};

pub const HEADING: [&str; 12] = [
    "hosts", "login", "rmpirun", "memlock", "port", "state", "link", "rate", "MTU", "function",
    "firmware", "PCIe",
];

/// A row for each of a host's RDMA ports, or one if it has none. The rows lack the first column.
pub fn host_rows(host: &Host, hello: &Hello, plan: &Plan) -> Vec<Vec<String>> {
    let login = if plan.remote.is_here(host) {
        "local"
    } else {
        "ok"
    };
    let is_waived = usable_ports(hello, plan, None).any(|(_, it)| it.lock_limit.is_none());
    let lock_limit = match hello.lock_limit.map(|bytes| text::bytes(bytes as u64)) {
        Some(limit) if is_waived => format!("{limit}, waived"),
        Some(limit) => limit,
        None => "unlimited".into(),
    };
    let host_cells = [
        login.into(),
        format!("{}+{:08x}", env!("CARGO_PKG_VERSION"), PREAMBLE.version),
        lock_limit,
    ];
    let row = |port_cells: &[String]| [&host_cells, port_cells].concat();
    if hello.rdma.is_empty() {
        return vec![row(&["none".into()])];
    }
    hello.rdma.iter().map(|it| row(&port_cells(it))).collect()
}

fn port_cells(
    RdmaPort {
        port,
        probe,
        health,
    }: &RdmaPort,
) -> [String; 8] {
    let (state, mtu) = match probe {
        Some(Ok(probe)) if probe.has_shared_receive_queue => {
            (&*port.state, probe.address.mtu.to_string())
        }
        Some(Ok(probe)) => ("UD only", probe.address.mtu.to_string()),
        Some(Err(_)) => ("unusable", "?".into()),
        None => (&*port.state, "?".into()),
    };
    let function = if port.is_virtual_function {
        "virtual"
    } else {
        "physical"
    };
    [
        port.to_string(),
        state.into(),
        port.fabric().to_string(),
        format!("{} Gb/s", port.gbit_per_s),
        mtu,
        function.into(),
        health.firmware.clone().unwrap_or("?".into()),
        health.pcie.map_or("?".into(), |pcie| pcie.to_string()),
    ]
}
