//! How an agent reaches the launcher from a Slurm job step, in which all agents share one standard input and output.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use rmpi_control::framing::Connection;
use rmpi_control::{network, system};

use super::connector::Connector;
use crate::protocol::{Invitation, LAUNCHER, PREAMBLE};

/// The launcher has another way to start agents, so a firewall should not hold it up for long.
const PATIENCE: Duration = Duration::from_secs(5);

/// Reads the invitation and follows it. The connection is registered for `token`.
pub fn connect(poll: &mut Poll, token: Token) -> io::Result<Connection> {
    let mut input = Connection::new(io::stdin().as_fd().try_clone_to_owned()?, None, PREAMBLE)?;
    let invitation: Invitation = loop {
        match input.receive()? {
            Some(invitation) => break invitation,
            None => input.wait_for_input()?,
        }
    };
    let name = std::env::var("SLURMD_NODENAME").unwrap_or_default();
    let Some((_, number)) = invitation.nodes.iter().find(|(node, _)| *node == name) else {
        return Err(io::Error::other(format!(
            "Slurm calls this node {name:?}, which is none of the job's hosts"
        )));
    };
    let interfaces = network::interfaces(None).map_err(io::Error::other)?;
    // On any other node, one of its own addresses would lead back to that node.
    let addresses = if invitation.identity == system::node_identity() {
        vec![Ipv4Addr::LOCALHOST.into()]
    } else {
        let mut far = network::by_promise(&invitation.addresses, &interfaces);
        far.retain(|address| !address.is_loopback());
        far
    };
    let addresses = addresses
        .into_iter()
        .map(|address| SocketAddr::new(address, invitation.port));
    let mut connector = Connector::new(
        addresses.collect(),
        invitation.secret,
        *number,
        LAUNCHER,
        PATIENCE,
    );
    let mut events = Events::with_capacity(8);
    loop {
        match connector.progress(poll.registry(), token) {
            Ok(Some(connection)) => return Ok(connection),
            Ok(None) => {}
            Err(tried) => {
                return Err(io::Error::other(format!(
                    "{name} cannot reach rmpirun at {tried}"
                )));
            }
        }
        let timeout = connector.due().saturating_duration_since(Instant::now());
        system::wait(poll, &mut events, Some(timeout))?;
    }
}
