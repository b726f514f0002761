//! One Slurm job step that starts the agents of many nodes. Its tasks share their standard streams, so each agent
//! connects back to the launcher by TCP.

use std::io;

use mio::net::TcpStream;
use mio::{Registry, Token};
use rmpi_control::framing::Connection;
use rmpi_control::gate::Gate;
use rmpi_control::network;
use rmpi_control::system::{self, Limit};

use super::login::{self, Login};
use super::node::Node;
use crate::plan::Plan;
use crate::protocol::{Invitation, LAUNCHER, Setup};
use crate::remote;
use crate::slurm::Slurm;

pub struct Step {
    /// The indices of its nodes, in rising order.
    pub nodes: Vec<usize>,
    pub login: Login,
    streams: Connection,
    /// Until all its agents have called.
    gate: Option<Gate>,
}

/// What all steps are started with.
pub struct Starter<'a> {
    pub slurm: &'a Slurm,
    pub plan: &'a Plan,
    pub setup: &'a Setup,
    pub descriptor_limit: Option<Limit>,
    pub registry: &'a Registry,
    /// An event for it means that the step may have news.
    pub token: Token,
}

impl Starter<'_> {
    /// Starts a step on those of `all` nodes that have these `indices`.
    pub fn start(&self, all: &[Node], indices: Vec<usize>) -> io::Result<Step> {
        let Setup {
            secret,
            port_range,
            control_net,
            ..
        } = self.setup;
        let (listener, port) = network::listen(None, *port_range).map_err(io::Error::other)?;
        // The launching machine need not be on the control ring's network.
        let interfaces =
            network::interfaces(control_net.as_ref()).or_else(|_| network::interfaces(None));
        let addresses = interfaces
            .map_err(io::Error::other)?
            .into_iter()
            .map(|it| it.network.addr());
        let hosts: Vec<_> = indices.iter().map(|&index| all[index].host).collect();
        let command = self
            .slurm
            .step_across(&hosts, &remote::calling_agent(&self.plan.own_path));
        let gate = Gate::new(
            listener,
            self.registry,
            self.token,
            *secret,
            LAUNCHER,
            hosts.len(),
        )?;
        let (login, mut streams) =
            Login::start(command, self.descriptor_limit, self.registry, self.token)?;
        streams.send(&Invitation {
            secret: *secret,
            identity: system::node_identity(),
            addresses: addresses.collect(),
            port,
            nodes: hosts
                .iter()
                .map(|host| host.name.clone())
                .zip(indices.clone())
                .collect(),
        });
        Ok(Step {
            nodes: indices,
            login,
            streams,
            gate: Some(gate),
        })
    }
}

impl Step {
    /// The agents that have just called, each with its node's index.
    pub fn admit(&mut self, registry: &Registry) -> io::Result<Vec<(usize, TcpStream)>> {
        let mut callers = self
            .gate
            .as_mut()
            .map_or(Ok(Vec::new()), |gate| gate.admit(registry))?;
        callers.retain(|(index, _)| self.nodes.binary_search(index).is_ok());
        Ok(callers)
    }

    pub fn stop_listening(&mut self) {
        self.gate = None;
    }

    /// What the step has printed, if some agent will not call. Such an agent says so on its standard output.
    pub fn failure(&mut self) -> Option<String> {
        self.streams.flush();
        let is_silent =
            matches!(self.streams.version(), Ok(None)) && self.streams.banner().is_empty();
        (!is_silent).then(|| self.printed())
    }

    pub fn printed(&mut self) -> String {
        login::readable(&[login::tail(self.streams.banner()), self.login.read_stderr()].concat())
    }
}
