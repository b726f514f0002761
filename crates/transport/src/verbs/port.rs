//! One rank's open port, with what never changes about its job.

use std::fmt::Display;
use std::time::Duration;

use rmpi_control::gate::Secret;
use rmpi_control::settings::VerbsMode;

use super::device::Device;
use super::endpoint::Endpoint;
use super::path::Local;
use super::pool::Sizes;
use crate::fault::Fault;
use crate::tuning::OUTAGE_GRACE;

/// The time since start-up, which the simulator makes up. A frame on RC does not read it unless a timer is running.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// What never changes during a job.
pub struct Job {
    pub rank: usize,
    pub size: usize,
    pub secret: Secret,
    pub mode: VerbsMode,
    pub rc_limit: usize,
    /// Why there must be no registration cache.
    pub cache_veto: Option<&'static str>,
    pub port: String,
}

impl Job {
    /// With its top bit set, a Q_Key would need privilege.
    pub fn qkey(&self) -> u32 {
        self.secret.fabric_seed as u32 >> 1
    }

    fn sizes(&self, local: &Local) -> Result<Sizes, Fault> {
        let peers = self.size - 1;
        let (wanted, needed) = match (self.mode, local.probe.has_shared_receive_queue) {
            (VerbsMode::Hybrid, true) => (self.rc_limit.min(peers), 0),
            (VerbsMode::Rc, true) => (peers, peers),
            (VerbsMode::Rc, false) => {
                let problem = "RC needs a shared receive queue, and the adapter has none\n  \
                               Pass --transport shm,verbs to use UD.";
                return Err(self.port_fault(problem));
            }
            _ => (0, 0),
        };
        Ok(Sizes::new(local.probe.lock_limit, wanted, needed))
    }

    pub fn unreachable(&self, rank: usize, error: impl Display) -> Fault {
        let advice = "Check the ports, cables and firewalls of both hosts; `rmpirun --check` shows their ports.";
        Fault::towards(rank, format!("{}: {error}\n  {advice}", self.port))
    }

    pub fn port_fault(&self, error: impl Display) -> Fault {
        format!("{}: {error}", self.port).into()
    }
}

pub struct OpenPort<D> {
    pub endpoint: Endpoint<D>,
    pub job: Job,
    pub local: Local,
    pub clock: Clock,
    /// Since when it has been down, or without its address.
    outage_since: Option<Duration>,
}

impl<D: Device> OpenPort<D> {
    pub fn new(device: D, mut local: Local, job: Job, clock: Clock) -> Result<Self, Fault> {
        let sizes = job.sizes(&local)?;
        let endpoint = Endpoint::open(device, &local.probe, job.qkey(), sizes)
            .map_err(|error| job.port_fault(error))?;
        local.probe.address.queue_number = endpoint.ud.number;
        Ok(Self {
            endpoint,
            job,
            local,
            clock,
            outage_since: None,
        })
    }

    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// Fails if the adapter has failed, or if the port has been down for longer than RC would have waited.
    pub fn check(&mut self) -> Result<(), Fault> {
        let device = &mut self.endpoint.device;
        device
            .check_events()
            .map_err(|error| self.job.port_fault(error))?;
        let Some(outage) = device.outage() else {
            self.outage_since = None;
            return Ok(());
        };
        let now = self.now();
        if now - *self.outage_since.get_or_insert(now) >= OUTAGE_GRACE {
            return Err(self.job.port_fault(outage));
        }
        Ok(())
    }

    /// When [`Self::check`] is due again.
    pub fn deadline(&self) -> Option<Duration> {
        self.outage_since.map(|since| since + OUTAGE_GRACE)
    }
}
