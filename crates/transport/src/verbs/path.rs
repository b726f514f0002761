//! This rank's side of the path to every other port.

use rmpi_control::settings::Settings;
use rmpi_verbs::ports::{Fabric, Port};
use rmpi_verbs::{Address, Probe};

use super::device::{GlobalRoute, Path};
use crate::tuning::{RC_READS, ROCE_TRAFFIC_CLASS};

#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub probe: Probe,
    pub mbit_per_s: u64,
    service_level: u8,
    traffic_class: u8,
}

impl Local {
    pub fn new(port: &Port, probe: Probe, settings: &Settings) -> Self {
        // A RoCE site makes one class lossless, and traffic in any other may be dropped.
        let lossless = || {
            (port.fabric() == Fabric::Roce)
                .then(|| port.traffic_class().unwrap_or(ROCE_TRAFFIC_CLASS))
        };
        Self {
            probe,
            mbit_per_s: port.mbit_per_s(),
            service_level: settings.service_level,
            traffic_class: settings.traffic_class.or_else(lossless).unwrap_or(0),
        }
    }

    pub fn path_to(&self, remote: &Address) -> Path {
        let is_global = self.probe.address.needs_global_route || remote.needs_global_route;
        let route = GlobalRoute {
            gid: remote.gid,
            source_gid_index: self.probe.gid_index,
            hop_limit: 64,
            traffic_class: self.traffic_class,
        };
        Path {
            lid: remote.lid,
            service_level: self.service_level,
            global: is_global.then_some(route),
        }
    }

    pub fn reads_with(&self, remote: &Address) -> u8 {
        RC_READS
            .min(self.probe.address.max_reads)
            .min(remote.max_reads)
    }

    pub fn mtu_to(&self, remote: &Address) -> usize {
        self.probe.address.mtu.min(remote.mtu).max(256).into()
    }
}
