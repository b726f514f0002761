//! What an agent tells the launcher about its node's interfaces, RDMA ports and limits.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use rmpi_control::ports::{self, Port};
use rmpi_control::{network, system};

use crate::protocol::{Hello, RdmaPort, Setup};

/// RoCE v2's headers, with IPv6 and immediate data.
const ROCE_HEADER_BYTES: usize = 96;

pub fn hello(setup: &Setup, ring_port: u16) -> Result<Hello, String> {
    let interfaces = network::interfaces(setup.control_net.as_ref())
        .map_err(|error| format!("--control-net: {error}"))?;
    network::interfaces(setup.data_net.as_ref()).map_err(|error| format!("--data-net: {error}"))?;
    let rdma = if setup.is_check {
        ports::discover().into_iter().map(examine).collect()
    } else {
        Vec::new()
    };
    Ok(Hello {
        identity: system::node_identity(),
        port: ring_port,
        interfaces,
        ssh_address: ssh_address(),
        rdma,
        lock_limit: system::memory_lock_limit(),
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

fn examine(port: Port) -> RdmaPort {
    let mtu = if port.is_infiniband {
        infiniband_mtu(&port)
    } else {
        roce_mtu(&port)
    };
    let may_open = may_open(&port);
    RdmaPort {
        port,
        mtu,
        may_open,
    }
}

/// Sysfs does not show the MTU and the launcher has no verbs library, so this asks `ibv_devinfo`.
fn infiniband_mtu(port: &Port) -> Option<usize> {
    let output = Command::new("ibv_devinfo")
        .args(["-d", &port.device, "-i", &port.number.to_string()])
        .output()
        .ok()?;
    let output = String::from_utf8_lossy(&output.stdout);
    let (_, rest) = output.split_once("active_mtu:")?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The largest RDMA MTU that fits in a frame of the port's Ethernet interface.
fn roce_mtu(port: &Port) -> Option<usize> {
    let gid_index = port.gids().first()?.index;
    let interface =
        fs::read_to_string(port.folder.join(format!("gid_attrs/ndevs/{gid_index}"))).ok()?;
    let ethernet_mtu =
        fs::read_to_string(format!("/sys/class/net/{}/mtu", interface.trim())).ok()?;
    let ethernet_mtu: usize = ethernet_mtu.trim().parse().ok()?;
    [4096, 2048, 1024, 512, 256]
        .into_iter()
        .find(|mtu| mtu + ROCE_HEADER_BYTES <= ethernet_mtu)
}

/// Whether this user may open the `uverbs` device of the port's adapter.
fn may_open(port: &Port) -> bool {
    let Ok(entries) = fs::read_dir("/sys/class/infiniband_verbs") else {
        return false;
    };
    entries.flatten().any(|entry| {
        let adapter = fs::read_to_string(entry.path().join("ibdev")).unwrap_or_default();
        let device = Path::new("/dev/infiniband").join(entry.file_name());
        adapter.trim() == port.device && File::options().read(true).write(true).open(device).is_ok()
    })
}
