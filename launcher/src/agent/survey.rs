//! What an agent tells the launcher about its node.

use std::fs;
use std::path::Path;
use std::process::Command;

use rmpi_control::ports::{self, Port};
use rmpi_control::{network, system};

use crate::protocol::{Hello, Setup};

/// RoCE v2's headers, with IPv6 and immediate data.
const ROCE_HEADER_BYTES: usize = 96;

pub fn hello(setup: &Setup, port: u16) -> Result<Hello, String> {
    let interfaces = network::interfaces(setup.control_net.as_ref())
        .map_err(|error| format!("--control-net: {error}"))?;
    network::interfaces(setup.data_net.as_ref()).map_err(|error| format!("--data-net: {error}"))?;
    let examined = |port: Port| {
        let (mtu, may_open) = (mtu(&port), may_open(&port));
        (port, mtu, may_open)
    };
    Ok(Hello {
        identity: system::node_identity(),
        port,
        interfaces,
        ssh_address: std::env::var("SSH_CONNECTION")
            .ok()
            .and_then(|words| words.split(' ').nth(2)?.parse().ok()),
        rdma: if setup.examines {
            ports::discover().into_iter().map(examined).collect()
        } else {
            Vec::new()
        },
        lock_limit: system::memory_lock_limit(),
    })
}

/// Sysfs does not show it. On RoCE it follows from the interface's; on InfiniBand only the verbs library knows.
fn mtu(port: &Port) -> Option<usize> {
    if port.is_infiniband {
        let output = Command::new("ibv_devinfo")
            .args(["-d", &port.device, "-i", &port.number.to_string()])
            .output()
            .ok()?;
        return String::from_utf8_lossy(&output.stdout)
            .split("active_mtu:")
            .nth(1)?
            .split_whitespace()
            .next()?
            .parse()
            .ok();
    }
    let interface = fs::read_to_string(
        port.folder
            .join("gid_attrs/ndevs")
            .join(port.gids().first()?.index.to_string()),
    )
    .ok()?;
    let frame: usize = fs::read_to_string(
        Path::new("/sys/class/net")
            .join(interface.trim())
            .join("mtu"),
    )
    .ok()?
    .trim()
    .parse()
    .ok()?;
    [4096, 2048, 1024, 512, 256]
        .into_iter()
        .find(|mtu| mtu + ROCE_HEADER_BYTES <= frame)
}

fn may_open(port: &Port) -> bool {
    fs::read_dir("/sys/class/infiniband_verbs")
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| {
            fs::read_to_string(entry.path().join("ibdev"))
                .is_ok_and(|device| device.trim() == port.device)
                && fs::File::options()
                    .read(true)
                    .write(true)
                    .open(Path::new("/dev/infiniband").join(entry.file_name()))
                    .is_ok()
        })
}
