//! A node's RDMA ports, as sysfs shows them. Reading them needs no verbs library.

use std::path::{Path, PathBuf};
use std::{fmt, fs, net::Ipv6Addr};

use rmpi_control::settings::DeviceChoice;
use serde::{Deserialize, Serialize};

/// What a rank must be able to lock to use a port.
pub const LOCKED_BYTES: usize = 4 << 20;

/// One port of an adapter.
#[derive(Serialize, Deserialize, Debug, Clone, Default)]
pub struct Port {
    /// "mlx5_0".
    pub device: String,
    /// Counted from 1.
    pub number: u8,
    /// "ACTIVE", "INIT" or "DOWN".
    pub state: String,
    /// What its adapter speaks.
    pub protocol: Protocol,
    /// Whether the link layer is InfiniBand.
    pub is_infiniband: bool,
    /// The rated speed, a multiple of one half.
    pub gbit_per_s: f64,
    /// Whether the adapter is an SR-IOV virtual function.
    pub is_virtual_function: bool,
    /// The CPUs on the adapter's NUMA node, as ranges.
    pub near_cpus: Vec<(usize, usize)>,
    /// Zero without a subnet manager, and on RoCE.
    pub lid: u16,
    /// Its folder in sysfs.
    pub folder: PathBuf,
}

/// What an adapter speaks, over whichever link layer.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, Default, PartialEq)]
pub enum Protocol {
    /// InfiniBand's transports, which RoCE carries over Ethernet.
    #[default]
    Infiniband,
    /// AWS's Elastic Fabric Adapter, which has UD but no RC.
    Efa,
    /// It has no UD.
    Iwarp,
}

/// A kind of fabric. Only ports of one kind can talk to each other.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Fabric {
    Infiniband,
    Roce,
    Efa,
    Iwarp,
}

impl Fabric {
    /// In the order in which a job tries them. InfiniBand is first, since a management port may be RoCE and faster on paper.
    pub const ALL: [Self; 4] = [Self::Infiniband, Self::Roce, Self::Efa, Self::Iwarp];
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Infiniband => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Efa => "EFA",
            Self::Iwarp => "iWARP",
        })
    }
}

/// One used entry of a port's GID table.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// Its value.
    pub address: Ipv6Addr,
    /// Whether it is for RoCE v2, which routes.
    pub is_v2: bool,
}

/// This node's ports, in order of name.
pub fn discover() -> Vec<Port> {
    discover_in(Path::new("/sys/class/infiniband"))
}

/// The ports in `root`, which is laid out like `/sys/class/infiniband`.
pub fn discover_in(root: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for (device, adapter) in entries(root) {
        let Some(protocol) = protocol(&adapter) else {
            continue;
        };
        for (number, folder) in entries(&adapter.join("ports")) {
            let Ok(number) = number.parse() else {
                continue;
            };
            // It reads as "4: ACTIVE".
            let state = read(folder.join("state"));
            ports.push(Port {
                device: device.clone(),
                number,
                state: state.rsplit(' ').next().unwrap_or_default().into(),
                protocol,
                is_infiniband: read(folder.join("link_layer")) == "InfiniBand",
                gbit_per_s: rate(&read(folder.join("rate"))),
                is_virtual_function: is_virtual_function(&adapter.join("device")),
                near_cpus: cpu_ranges(&read(adapter.join("device/local_cpulist"))),
                lid: hexadecimal(&read(folder.join("lid"))).unwrap_or(0),
                folder,
            });
        }
    }
    ports
}

/// `None` for a switch, or for a device that is no RDMA adapter, such as usNIC.
fn protocol(adapter: &Path) -> Option<Protocol> {
    const AMAZON: u16 = 0x1d0f;
    match read(adapter.join("node_type")).rsplit(' ').next()? {
        "CA" => Some(Protocol::Infiniband),
        "RNIC" => Some(Protocol::Iwarp),
        // EFA's node type is "unspecified".
        _ => (hexadecimal(&read(adapter.join("device/vendor"))) == Some(AMAZON))
            .then_some(Protocol::Efa),
    }
}

/// Reads "200 Gb/sec (4X HDR)" or "2.5 Gb/sec (1X SDR)", and anything else as 0. The kernel prints only whole numbers
/// and halves. Parsing them as `f64` could raise the inexact flag, which is the program's.
#[expect(
    clippy::float_arithmetic,
    reason = "halving a 32-bit integer is exact, and so raises no flag"
)]
fn rate(text: &str) -> f64 {
    let number = text.split(' ').next().unwrap_or_default();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let Ok(whole) = whole.parse::<u16>() else {
        return 0.0;
    };
    let halves = 2 * u32::from(whole) + u32::from(fraction >= "5");
    f64::from(halves) / 2.0
}

/// On a host, a virtual function links to its physical function. In a guest it does not, so there the PCI ids of
/// ConnectX's virtual functions tell.
fn is_virtual_function(device: &Path) -> bool {
    const MELLANOX: u16 = 0x15b3;
    const VIRTUAL_FUNCTIONS: [u16; 8] = [
        0x1004, 0x1012, 0x1014, 0x1016, 0x1018, 0x101a, 0x101c, 0x101e,
    ];
    let id = |file: &str| hexadecimal(&read(device.join(file)));
    device.join("physfn").exists()
        || (id("vendor") == Some(MELLANOX)
            && id("device").is_some_and(|id| VIRTUAL_FUNCTIONS.contains(&id)))
}

impl Port {
    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state.starts_with("ACTIVE") && !(self.is_infiniband && self.lid == 0)
    }

    /// Whether `--device` allows it.
    pub fn is_allowed(&self, choice: Option<&DeviceChoice>) -> bool {
        choice.is_none_or(|choice| choice.includes(&self.device, self.number))
    }

    /// Why the port cannot carry traffic, and what to do; or `None` if it can.
    pub fn trouble(&self) -> Option<String> {
        (!self.is_active()).then(|| match self.state.as_str() {
            "DOWN" => format!("{self} is down: check its cable, switch port and driver"),
            _ => {
                format!("{self} has a link but no address: start a subnet manager, such as opensm")
            }
        })
    }

    /// The kind of fabric that it is on.
    pub fn fabric(&self) -> Fabric {
        match self.protocol {
            Protocol::Infiniband if self.is_infiniband => Fabric::Infiniband,
            Protocol::Infiniband => Fabric::Roce,
            Protocol::Efa => Fabric::Efa,
            Protocol::Iwarp => Fabric::Iwarp,
        }
    }

    /// The entries of the GID table that are in use, which are those with a non-zero interface id.
    pub fn gids(&self) -> Vec<Gid> {
        let gid = |(index, file): (String, PathBuf)| {
            let address: Ipv6Addr = read(file).parse().ok()?;
            let is_v2 = || read(self.folder.join("gid_attrs/types").join(&index)) == "RoCE v2";
            (address.to_bits() as u64 != 0).then_some(Gid {
                index: index.parse().ok()?,
                address,
                is_v2: is_v2(),
            })
        };
        let mut gids: Vec<Gid> = entries(&self.folder.join("gids"))
            .into_iter()
            .filter_map(gid)
            .collect();
        gids.sort_by_key(|gid| gid.index);
        gids
    }

    /// The P_Key table, each entry read when it is asked for.
    pub fn pkeys(&self) -> impl Iterator<Item = u16> {
        (0..=u16::MAX)
            .map_while(|index| hexadecimal(&read(self.folder.join(format!("pkeys/{index}")))))
    }

    /// The traffic class that the site has set for the port, as NVIDIA's driver shows it.
    pub fn traffic_class(&self) -> Option<u8> {
        let file = format!("../../tc/{}/traffic_class", self.number);
        let rules = read(self.folder.join(file));
        let global = rules.lines().next()?.strip_prefix("Global tclass=")?;
        global.parse().ok()
    }

    /// The rated speed as an integer.
    #[expect(
        clippy::float_arithmetic,
        reason = "a number of halves times 1,000 is exact, and so raises no flag"
    )]
    pub fn mbit_per_s(&self) -> u64 {
        // A cast straight to `u64` subtracts 2^63 on x86-64, which is not exact.
        (self.gbit_per_s * 1000.0) as i32 as u64
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

pub(crate) fn read(file: PathBuf) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut named: Vec<_> = entries
        .map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
        .collect();
    named.sort();
    named
}

fn hexadecimal(text: &str) -> Option<u16> {
    u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn cpu_ranges(list: &str) -> Vec<(usize, usize)> {
    let ranges = list
        .split(',')
        .map(|range| range.split_once('-').unwrap_or((range, range)));
    ranges
        .filter_map(|(first, last)| first.parse().ok().zip(last.parse().ok()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_exact_and_raise_no_flag() {
        // SAFETY: these are the declarations of <fenv.h>, and both functions accept any argument.
        unsafe extern "C" {
            safe fn feclearexcept(flags: i32) -> i32;
            safe fn fetestexcept(flags: i32) -> i32;
        }
        for (text, expected) in [
            ("2.5 Gb/sec (1X SDR)", 2.5),
            ("56 Gb/sec (4X FDR)", 56.0),
            ("14.0625 Gb/sec", 14.0),
            ("1600 Gb/sec (8X XDR)", 1600.0),
            ("", 0.0),
        ] {
            feclearexcept(!0);
            let read = std::hint::black_box(rate(std::hint::black_box(text)));
            assert_eq!((fetestexcept(!0), read), (0, expected));
        }
    }

    #[test]
    fn reads_a_virtual_function_and_names_other_adapters() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("efa_0/node_type", "7: unspecified"),
            ("efa_0/device/vendor", "0x1d0f"),
            ("efa_0/ports/1/state", "4: ACTIVE"),
            ("efa_0/ports/1/link_layer", "Unknown"),
            ("usnic_0/node_type", "6: usNIC UDP"),
            ("usnic_0/ports/1/state", "4: ACTIVE"),
            ("iwarp0/node_type", "4: RNIC"),
            ("iwarp0/ports/1/state", "4: ACTIVE"),
            ("mlx5_0/node_type", "1: CA"),
            ("mlx5_0/device/vendor", "0x15b3"),
            ("mlx5_0/device/device", "0x101c"),
            ("mlx5_0/device/local_cpulist", "0-3,8"),
            ("mlx5_0/ports/1/state", "4: ACTIVE"),
            ("mlx5_0/ports/1/link_layer", "InfiniBand"),
            ("mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)"),
            ("mlx5_0/ports/1/lid", "0x2a"),
            (
                "mlx5_0/ports/1/gids/0",
                "fe80:0000:0000:0000:0015:5dff:fd33:ff0b",
            ),
            (
                "mlx5_0/ports/1/gids/1",
                "fe80:0000:0000:0000:0000:0000:0000:0000",
            ),
            ("mlx5_0/ports/1/pkeys/0", "0x7fff"),
            ("mlx5_0/ports/1/pkeys/1", "0x800b"),
            ("mlx5_0/tc/1/traffic_class", "Global tclass=96"),
            ("mlx5_0/ports/2/state", "2: INIT"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
        let [efa, iwarp, first, second] = &discover_in(root.path())[..] else {
            panic!("expected four ports")
        };
        assert_eq!(
            [efa, iwarp, first].map(Port::fabric),
            [Fabric::Efa, Fabric::Iwarp, Fabric::Infiniband]
        );
        assert!(efa.is_active());
        let choice: DeviceChoice = "efa_0, mlx5_0:2".parse().unwrap();
        assert_eq!(
            [efa, iwarp, first, second].map(|port| port.is_allowed(Some(&choice))),
            [true, false, false, true]
        );
        assert_eq!(choice.to_string(), "efa_0,mlx5_0:2");
        assert!("mlx5_0,".parse::<DeviceChoice>().is_err());
        assert!(first.is_active() && first.is_infiniband && first.is_virtual_function);
        assert_eq!(
            (first.to_string(), first.lid, first.gbit_per_s),
            ("mlx5_0:1".into(), 42, 200.0)
        );
        assert_eq!(first.near_cpus, [(0, 3), (8, 8)]);
        assert_eq!(
            (first.gids().len(), first.pkeys().collect()),
            (1, vec![0x7fff, 0x800b])
        );
        assert_eq!(
            [first.traffic_class(), second.traffic_class()],
            [Some(96), None]
        );
        assert!(second.trouble().unwrap().contains("subnet manager"));
    }
}
