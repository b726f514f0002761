//! The `RMPI_*` variables. Ranks read them, so that they work under any launcher; `rmpirun` sets some from its
//! options, and checks all of them before it starts anything.

use std::sync::OnceLock;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::network::{NetworkChoice, PortRange};

/// All that a user can set in a rank. Ranks may differ in any of it, so a setting that a choice of the whole job depends on
/// must be exchanged at start-up, and only the combined value be used.
#[derive(Debug, Clone)]
pub struct Settings {
    /// `RMPI_TRANSPORT`.
    pub transports: Option<Transports>,
    /// `RMPI_DEVICE`.
    pub device: Option<DeviceChoice>,
    /// `RMPI_DATA_NET`.
    pub data_net: Option<NetworkChoice>,
    /// `RMPI_PORT_RANGE`.
    pub port_range: Option<PortRange>,
    /// The GID, the P_Key and the MTU.
    pub overrides: Overrides,
    /// `RMPI_SERVICE_LEVEL`.
    pub service_level: u8,
    /// `RMPI_TRAFFIC_CLASS`.
    pub traffic_class: Option<u8>,
    /// `RMPI_REG_CACHE`: whether buffers that are used again stay registered.
    pub has_registration_cache: bool,
    /// `RMPI_RELAXED_ORDERING`: whether registrations that last ask for it.
    pub has_relaxed_ordering: bool,
    /// `RMPI_RC_LIMIT`: the most RC connections of a rank.
    pub rc_limit: usize,
    /// `RMPI_UNMATCHED_BUDGET`: the bytes of unexpected messages past which a rank throttles its senders.
    pub unexpected_budget: usize,
    /// `RMPI_SYNC_SENDS`.
    pub sync_sends: bool,
    /// `RMPI_KERNEL_COPY`: whether long messages within a node go by CMA. Unset, they do where that is faster.
    pub cma: Option<bool>,
    /// `RMPI_OVERSUBSCRIBED`: whether ranks share cores, in place of what their CPU masks say.
    pub is_oversubscribed: Option<bool>,
    /// `RMPI_CACHE_SIZE`: the bytes of a core's level-2 cache, in place of the kernel's figure.
    pub cache_bytes: Option<usize>,
    /// `RMPI_PROGRESS`.
    pub progress: Progress,
    /// `RMPI_REPORT`, which `--report` sets: whether the launcher wants [`crate::message::Summary::sites`].
    pub is_profiled: bool,
    /// Valgrind sees no write to memory by another process or by an adapter, and does not know `userfaultfd`.
    pub is_under_valgrind: bool,
}

/// What moves non-blocking operations along.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Progress {
    /// The program's calls of rmpi.
    #[default]
    Calls,
    /// Between those, a thread too.
    Thread,
}

impl FromStr for Progress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "calls" => Ok(Self::Calls),
            "thread" => Ok(Self::Thread),
            _ => Err("give thread or calls".into()),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transports: None,
            device: None,
            data_net: None,
            port_range: None,
            overrides: Overrides::default(),
            service_level: 0,
            traffic_class: None,
            has_registration_cache: true,
            has_relaxed_ordering: true,
            rc_limit: Self::RC_LIMIT,
            unexpected_budget: 64 << 20,
            sync_sends: false,
            cma: None,
            is_oversubscribed: None,
            cache_bytes: None,
            progress: Progress::default(),
            is_profiled: false,
            is_under_valgrind: false,
        }
    }
}

impl Settings {
    /// The default of `RMPI_RC_LIMIT`.
    pub const RC_LIMIT: usize = 64;

    /// Reads this process's environment.
    pub fn from_environment() -> Result<Self, String> {
        Self::read(&environment)
    }

    /// Reads the variables that `lookup` gives.
    pub fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self, String> {
        let default = Self::default();
        let up_to = |name: &str, most: usize| parse(lookup, name, |text| number(text, most));
        let is_under_valgrind =
            lookup("LD_PRELOAD").is_some_and(|list| list.contains("vgpreload_memcheck"));
        Ok(Self {
            is_under_valgrind,
            is_profiled: up_to("RMPI_REPORT", 1)? == Some(1),
            transports: parse(lookup, "RMPI_TRANSPORT", str::parse)?,
            device: parse(lookup, "RMPI_DEVICE", str::parse)?,
            data_net: parse(lookup, "RMPI_DATA_NET", str::parse)?,
            port_range: parse(lookup, "RMPI_PORT_RANGE", str::parse)?,
            overrides: Overrides {
                gid_index: up_to("RMPI_GID_INDEX", 255)?.map(|index| index as u8),
                pkey: up_to("RMPI_PKEY", 0xffff)?.map(|key| key as u16),
                mtu: parse(lookup, "RMPI_MTU", mtu)?,
            },
            service_level: up_to("RMPI_SERVICE_LEVEL", 15)?
                .map_or(default.service_level, |level| level as u8),
            traffic_class: up_to("RMPI_TRAFFIC_CLASS", 255)?.map(|class| class as u8),
            has_registration_cache: up_to("RMPI_REG_CACHE", 1)? != Some(0) && !is_under_valgrind,
            has_relaxed_ordering: up_to("RMPI_RELAXED_ORDERING", 1)? != Some(0),
            rc_limit: up_to("RMPI_RC_LIMIT", crate::MAX_RANKS)?.unwrap_or(default.rc_limit),
            unexpected_budget: parse(lookup, "RMPI_UNMATCHED_BUDGET", size)?
                .unwrap_or(default.unexpected_budget),
            sync_sends: up_to("RMPI_SYNC_SENDS", 1)? == Some(1),
            cma: up_to("RMPI_KERNEL_COPY", 1)?
                .map(|value| value == 1)
                .or(is_under_valgrind.then_some(false)),
            is_oversubscribed: up_to("RMPI_OVERSUBSCRIBED", 1)?.map(|value| value == 1),
            cache_bytes: parse(lookup, "RMPI_CACHE_SIZE", size)?,
            progress: parse(lookup, "RMPI_PROGRESS", str::parse)?.unwrap_or_default(),
        })
    }
}

/// The value of one variable of this process. An empty one counts as unset.
pub fn variable<T: FromStr<Err: fmt::Display>>(name: &str) -> Result<Option<T>, String> {
    parse(&environment, name, |text| {
        text.parse().map_err(|error: T::Err| error.to_string())
    })
}

static SUPPLIED: OnceLock<Vec<(String, String)>> = OnceLock::new();

/// Gives values to variables that this process's environment lacks, without changing that. It works once.
pub(crate) fn supply(variables: Vec<(String, String)>) {
    let _ = SUPPLIED.set(variables);
}

fn environment(name: &str) -> Option<String> {
    let own = std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    own.or_else(|| {
        let (_, value) = SUPPLIED.get()?.iter().find(|(known, _)| known == name)?;
        Some(value.clone())
    })
}

fn parse<T>(
    lookup: &dyn Fn(&str) -> Option<String>,
    name: &str,
    convert: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let text = lookup(name).filter(|text| !text.is_empty());
    text.map(|text| convert(text.trim()).map_err(|advice| format!("{name}={text:?}: {advice}")))
        .transpose()
}

fn number(text: &str, most: usize) -> Result<usize, String> {
    let parsed = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| usize::from_str_radix(digits, 16));
    parsed
        .ok()
        .filter(|&value| value <= most)
        .ok_or_else(|| format!("give a number from 0 to {most}"))
}

fn mtu(text: &str) -> Result<usize, String> {
    let valid = text
        .parse()
        .ok()
        .filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu));
    valid.ok_or_else(|| "give 256, 512, 1024, 2048 or 4096".into())
}

/// Reads "4096", "64K" or "2 MiB" as bytes.
pub fn size(text: &str) -> Result<usize, String> {
    let digit_count = text.bytes().take_while(u8::is_ascii_digit).count();
    let (digits, unit) = text.split_at(digit_count);
    let unit = unit.trim().to_ascii_lowercase();
    let prefix = unit.trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|name| *name == prefix);
    let bytes = digits
        .parse::<usize>()
        .ok()
        .zip(power)
        .and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
    bytes.ok_or_else(|| "give a number of bytes, such as 4096, 64K or 2G".into())
}

/// The value of `--device`: adapters, each perhaps with one of its ports.
#[derive(Debug, Clone)]
pub struct DeviceChoice(Vec<(String, Option<u8>)>);

impl DeviceChoice {
    /// Whether the choice includes this `port` of this `adapter`.
    pub fn includes(&self, adapter: &str, port: u8) -> bool {
        self.0
            .iter()
            .any(|(device, number)| adapter == device && number.is_none_or(|number| number == port))
    }
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let item = |text: &str| {
            let (device, port) = match text.split_once(':') {
                Some((device, port)) => (device, Some(port.parse().ok()?)),
                None => (text, None),
            };
            (!device.is_empty() && port != Some(0)).then(|| (device.into(), port))
        };
        let items: Option<_> = text.split(',').map(str::trim).map(item).collect();
        let advice = "give adapters or ports, such as mlx5_0 or mlx5_0:1,mlx5_1:1";
        items.map(Self).ok_or_else(|| advice.into())
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.0.iter().map(|(device, port)| match port {
            Some(port) => format!("{device}:{port}"),
            None => device.clone(),
        });
        f.write_str(&items.collect::<Vec<_>>().join(","))
    }
}

/// What the user has chosen in place of what an RDMA port offers.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default)]
pub struct Overrides {
    /// `RMPI_GID_INDEX`.
    pub gid_index: Option<u8>,
    /// `RMPI_PKEY`.
    pub pkey: Option<u16>,
    /// `RMPI_MTU`.
    pub mtu: Option<usize>,
}

/// Which queue pairs verbs may use.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum VerbsMode {
    /// UD, with RC for busy peers.
    Hybrid,
    /// RC alone.
    Rc,
    /// UD alone.
    Ud,
}

impl VerbsMode {
    /// Its name in `--transport`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hybrid => "verbs",
            Self::Rc => "rc",
            Self::Ud => "ud",
        }
    }
}

/// The value of `--transport`: what may be used.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Transports {
    /// Shared memory.
    pub shm: bool,
    /// Verbs.
    pub verbs: Option<VerbsMode>,
    /// TCP.
    pub tcp: bool,
}

impl Transports {
    /// What may be used when the user does not say.
    pub const ALL: Self = Self {
        shm: true,
        verbs: Some(VerbsMode::Hybrid),
        tcp: true,
    };

    /// What both allow.
    pub fn intersection(self, other: Self) -> Self {
        let verbs = match (self.verbs, other.verbs) {
            (Some(VerbsMode::Hybrid), mode) | (mode, Some(VerbsMode::Hybrid)) => mode,
            (ours, theirs) => ours.filter(|_| ours == theirs),
        };
        Self {
            shm: self.shm && other.shm,
            verbs,
            tcp: self.tcp && other.tcp,
        }
    }
}

impl FromStr for Transports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut allowed = Self::default();
        for name in text.split(',').map(str::trim) {
            let mode = [VerbsMode::Hybrid, VerbsMode::Rc, VerbsMode::Ud]
                .into_iter()
                .find(|mode| mode.name() == name);
            match (name, mode) {
                ("shm", _) => allowed.shm = true,
                ("tcp", _) => allowed.tcp = true,
                (_, Some(_)) if allowed.verbs.is_none_or(|earlier| Some(earlier) == mode) => {
                    allowed.verbs = mode
                }
                // Two different modes together allow both RC and UD.
                (_, Some(_)) => allowed.verbs = Some(VerbsMode::Hybrid),
                _ => {
                    return Err(format!(
                        "{name:?} is no transport: choose among shm, verbs, rc, ud and tcp"
                    ));
                }
            }
        }
        Ok(allowed)
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            self.shm.then_some("shm"),
            self.verbs.map(VerbsMode::name),
            self.tcp.then_some("tcp"),
        ];
        f.write_str(&names.into_iter().flatten().collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        Settings::read(&|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        assert_eq!(
            with("RMPI_PKEY", "0x800b").unwrap().overrides.pkey,
            Some(0x800b)
        );
        assert_eq!(
            with("RMPI_UNMATCHED_BUDGET", "2 MiB")
                .unwrap()
                .unexpected_budget,
            2 << 20
        );
        assert_eq!(
            with("RMPI_TRANSPORT", "ud, shm,rc")
                .unwrap()
                .transports
                .unwrap()
                .to_string(),
            "shm,verbs"
        );
    }

    #[test]
    fn two_lists_of_transports_allow_what_they_share() {
        for (one, other, shared) in [
            ("shm,verbs,tcp", "tcp", "tcp"),
            ("shm,verbs", "ud,tcp", "ud"),
            ("shm,rc", "shm,ud", "shm"),
            ("rc", "rc", "rc"),
            ("verbs", "shm", ""),
        ] {
            let [one, other] = [one, other].map(|list| list.parse::<Transports>().unwrap());
            assert_eq!(one.intersection(other).to_string(), shared);
            assert_eq!(other.intersection(one).to_string(), shared);
        }
    }

    #[test]
    fn a_bad_value_is_named() {
        for (name, value) in [
            ("RMPI_MTU", "1500"),
            ("RMPI_SERVICE_LEVEL", "16"),
            ("RMPI_UNMATCHED_BUDGET", "1.5G"),
        ] {
            assert!(
                with(name, value)
                    .unwrap_err()
                    .starts_with(&format!("{name}=\"{value}\": give"))
            );
        }
    }
}
