//! Frames over InfiniBand or RoCE.
//!
//! One UD queue pair reaches every rank, so a job's size costs no connections. A busy peer is promoted to RC, which
//! needs no ACKs in software and can move long messages in place. The device and the clock are parameters, so the
//! simulator runs the very code that ships.

mod addressing;
mod connection;
mod datagram;
mod device;
mod endpoint;
#[cfg(feature = "verbs")]
mod ibverbs;
mod registry;
mod reliable;
#[cfg(any(test, feature = "simulator"))]
pub mod simulator;
mod state;
mod transport;

use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::ports::Port;
use rmpi_control::settings::{Settings, VerbsMode};

pub use self::addressing::choose_port;
use crate::fault::Fault;
use crate::progress::Opened;

#[cfg(not(feature = "verbs"))]
pub fn open(_: &mut Bootstrap, _: &Settings, _: VerbsMode, port: &Port) -> Result<Opened, Fault> {
    let advice = "Turn on rmpi's `verbs` feature in Cargo.toml (see \"On a cluster\" in rmpi's README), or pass \
                  --transport shm,tcp.\n  For rmpi-bench or the C library, install with --features verbs.";
    Err(format!("every node has an RDMA port, here {port}, but this program was built without verbs\n  {advice}").into())
}

#[cfg(feature = "verbs")]
pub fn open(
    bootstrap: &mut Bootstrap,
    settings: &Settings,
    mode: VerbsMode,
    port: &Port,
) -> Result<Opened, Fault> {
    use self::device::Device;

    let rmpi_control::message::Welcome {
        rank, size, secret, ..
    } = *bootstrap.welcome();
    let advice = "Install its provider (ibverbs-providers) and allow access to /dev/infiniband, or pass \
                  --transport shm,tcp.";
    let mut device =
        ibverbs::Adapter::open(port).map_err(|error| format!("{port}: {error}\n  {advice}"))?;
    let local = addressing::Local::choose(
        port,
        &port.gids(),
        &port.pkeys(),
        device.attributes(),
        settings,
    )?;
    device.watch_address(local.gid_index, local.pkey_index);
    tracing::debug!(rank, %port, ?local, "chose an RDMA port");
    let job = state::Job {
        rank,
        size,
        secret,
        mode,
        rc_limit: settings.rc_limit,
        port: port.to_string(),
    };
    let epoch = std::time::Instant::now();
    let mut verbs = state::Verbs::new(device, local, job, Box::new(move || epoch.elapsed()))?;
    verbs.set_addresses(crate::exchange::exchange(
        bootstrap,
        "verbs",
        &verbs.local.address,
    )?)?;
    let route = crate::topology::Route {
        transport: mode.name(),
        device: Some(port.to_string()),
        gbit_per_s: Some(port.gbit_per_s),
    };
    Ok((crate::progress::start(verbs, bootstrap)?, route))
}
