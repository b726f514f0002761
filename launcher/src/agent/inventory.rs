//! What an agent tells the launcher about its node's interfaces, RDMA ports and limits.

use std::net::IpAddr;

use rmpi_control::settings::Overrides;
use rmpi_control::{network, system};
use rmpi_verbs::Library;
use rmpi_verbs::health::Health;
use rmpi_verbs::ports;

use crate::protocol::{Hello, NodeSize, RdmaPort, Setup};

pub fn hello(setup: &Setup, ring_port: u16, size: NodeSize) -> Result<Hello, String> {
    let interfaces = network::interfaces(setup.control_net.as_ref())
        .map_err(|error| format!("--control-net: {error}"))?;
    network::interfaces(setup.data_net.as_ref()).map_err(|error| format!("--data-net: {error}"))?;
    Ok(Hello {
        identity: system::node_identity(),
        port: ring_port,
        interfaces,
        ssh_address: ssh_address(),
        rdma: setup.check.map(examine_ports).unwrap_or_default(),
        lock_limit: system::memory_lock_limit(),
        size,
    })
}

/// "eth0 (10.0.0.0/24)", for the interface that has `address`.
pub fn describe_interface(address: IpAddr) -> String {
    let interfaces = network::interfaces(None).unwrap_or_default();
    match interfaces.iter().find(|it| it.network.addr() == address) {
        Some(interface) => format!("{} ({})", interface.name, interface.network.trunc()),
        None => address.to_string(),
    }
}

fn ssh_address() -> Option<IpAddr> {
    // It holds the client's address and port, and then the server's.
    let connection = std::env::var("SSH_CONNECTION").ok()?;
    connection.split(' ').nth(2)?.parse().ok()
}

/// Probes each active port just as a rank would.
fn examine_ports(overrides: Overrides) -> Vec<RdmaPort> {
    let probe =
        |port: &_| rmpi_verbs::probe(Library::load, port, overrides).map(|(_, probe)| probe);
    let ports = ports::discover().into_iter();
    ports
        .map(|port| RdmaPort {
            probe: port.is_active().then(|| probe(&port)),
            health: Health::of(&port),
            port,
        })
        .collect()
}
