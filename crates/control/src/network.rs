//! This node's IP addresses, and the user's choice among them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::{fmt, str::FromStr};

use ipnet::IpNet;
use mio::net::TcpListener;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt,
};
use serde::{Deserialize, Serialize};

/// One address of an interface that is up.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Interface {
    /// "eth0".
    pub name: String,
    /// The address, with its prefix length.
    pub network: IpNet,
}

/// The value of `--control-net` or `--data-net`.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub enum NetworkChoice {
    /// Every address of this interface.
    Named(String),
    /// Every address in this block.
    Block(IpNet),
}

impl FromStr for NetworkChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(block) = text.parse() {
            return Ok(Self::Block(block));
        }
        let is_address = text.parse::<IpAddr>().is_ok();
        if text.is_empty() || text.contains(['/', ' ']) || is_address {
            return Err(
                "give an interface, such as ib0, or a block of addresses, such as 10.1.0.0/16"
                    .into(),
            );
        }
        Ok(Self::Named(text.into()))
    }
}

impl fmt::Display for NetworkChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Block(block) => block.fmt(f),
        }
    }
}

/// The addresses that fit `choice`, IPv4 first. With no choice, all but the loopback ones.
pub fn interfaces(choice: Option<&NetworkChoice>) -> Result<Vec<Interface>, String> {
    let entries = nix::ifaddrs::getifaddrs()
        .map_err(|error| format!("cannot list the network interfaces: {error}"))?;
    let up = entries.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let mut all: Vec<Interface> = up
        .filter_map(|entry| {
            let network =
                IpNet::with_netmask(ip_address(&entry.address?)?, ip_address(&entry.netmask?)?)
                    .ok()?;
            // A link-local address means nothing without a scope, which differs between nodes.
            let is_scoped =
                matches!(network.addr(), IpAddr::V6(address) if address.is_unicast_link_local());
            (!is_scoped).then_some(Interface {
                name: entry.interface_name,
                network,
            })
        })
        .collect();
    all.sort_by_key(|interface| interface.network.addr().is_ipv6());
    let fits = |interface: &&Interface| match choice {
        Some(NetworkChoice::Named(name)) => interface.name == *name,
        Some(NetworkChoice::Block(block)) => block.contains(&interface.network.addr()),
        None => !interface.network.addr().is_loopback(),
    };
    let chosen: Vec<Interface> = all.iter().filter(fits).cloned().collect();
    match choice {
        Some(choice) if chosen.is_empty() => {
            let known: Vec<String> = all
                .iter()
                .map(|it| format!("{} {}", it.name, it.network))
                .collect();
            Err(format!(
                "no address is on {choice}\n  Choose among {}.",
                known.join(", ")
            ))
        }
        _ => Ok(chosen),
    }
}

fn ip_address(address: &SockaddrStorage) -> Option<IpAddr> {
    address
        .as_sockaddr_in()
        .map(|v4| v4.ip().into())
        .or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// A peer's addresses in the order worth trying: those on a subnet of this node first. An address that this node has
/// too, as docker0's, is left out, since a connection to it would come back here.
pub fn by_promise(theirs: &[IpAddr], mine: &[Interface]) -> Vec<IpAddr> {
    let is_mine = |address: &IpAddr| {
        mine.iter()
            .any(|interface| interface.network.addr() == *address)
    };
    let mut addresses: Vec<IpAddr> = theirs
        .iter()
        .copied()
        .filter(|address| !is_mine(address))
        .collect();
    addresses.sort_by_key(|address| {
        !mine
            .iter()
            .any(|interface| interface.network.contains(address))
    });
    addresses
}

/// The value of `--port-range`.
#[derive(Serialize, Deserialize, Debug, Clone, Copy)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match (first.parse(), last.parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err("give two ports from 1 to 65535, the lower first, such as 50000-50100".into()),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

/// Listens on `address`, or on all addresses, at a free port of `range` or at any free port.
pub fn listen(
    address: Option<IpAddr>,
    range: Option<PortRange>,
) -> Result<(TcpListener, u16), String> {
    // Port 0 lets the kernel choose.
    let PortRange { first, last } = range.unwrap_or(PortRange { first: 0, last: 0 });
    for port in first..=last {
        let bound = match address {
            Some(address) => listen_at((address, port).into()),
            None => listen_at((Ipv6Addr::UNSPECIFIED, port).into())
                .or_else(|_| listen_at((Ipv4Addr::UNSPECIFIED, port).into())),
        };
        match bound {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) => return Err(format!("cannot listen on TCP port {port}: {error}")),
        }
    }
    Err(format!(
        "no TCP port from {first} to {last} is free\n  Widen --port-range: a node needs one for each rank, and one more."
    ))
}

fn listen_at(address: SocketAddr) -> io::Result<(TcpListener, u16)> {
    let family = if address.is_ipv6() {
        AddressFamily::Inet6
    } else {
        AddressFamily::Inet
    };
    let descriptor = socket::socket(
        family,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        None,
    )?;
    socket::setsockopt(&descriptor, sockopt::ReuseAddr, &true)?;
    if address.is_ipv6() {
        socket::setsockopt(&descriptor, sockopt::Ipv6V6Only, &false)?;
    }
    socket::bind(descriptor.as_raw_fd(), &SockaddrStorage::from(address))?;
    // Every rank of the job may connect while this one computes and accepts nothing.
    socket::listen(&descriptor, Backlog::MAXALLOWABLE)?;
    let listener = TcpListener::from_std(descriptor.into());
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_subnet_comes_first_and_a_shared_address_never() {
        let mine = ["172.17.0.1/16", "10.0.0.1/24"].map(|net| Interface {
            name: "".into(),
            network: net.parse().unwrap(),
        });
        let theirs =
            ["172.17.0.1", "192.168.1.2", "10.0.0.2"].map(|address| address.parse().unwrap());
        assert_eq!(by_promise(&theirs, &mine), [theirs[2], theirs[1]]);
    }
}
