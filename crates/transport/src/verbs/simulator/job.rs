//! Puts the ranks of `rmpi::local` on simulated adapters, in real time, so that the engine runs on them too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::settings::{self, Settings, VerbsMode};

use super::fabric::Fabric;
use super::models::{Setup, model, verbs};
use crate::exchange::exchange;
use crate::fault::Fault;
use crate::router::Opened;
use crate::topology::Route;
use crate::verbs::port::Job;

const TICK: Duration = Duration::from_micros(50);

/// By the key of their jobs.
static FABRICS: Mutex<BTreeMap<u64, Weak<Mutex<Fabric>>>> = Mutex::new(BTreeMap::new());

/// The network of a rank that is a thread, if `RMPI_SIMULATOR` gives a seed. Seed 0 is RC on flawless, mlx5-like ports.
pub fn open(bootstrap: &mut Bootstrap, settings: &Settings) -> Result<Option<Opened>, Fault> {
    let Some(seed) = settings::variable::<u64>("RMPI_SIMULATOR")?.filter(|_| bootstrap.is_thread())
    else {
        return Ok(None);
    };
    let rmpi_control::message::Welcome {
        rank, size, secret, ..
    } = *bootstrap.welcome();
    let random = &mut Rng::with_seed(seed);
    let setup = Setup::ALL[seed as usize % 3];
    let mut models: Vec<_> = (0..size).map(|index| model(setup, index, random)).collect();
    for model in models.iter_mut().filter(|_| seed == 0) {
        model.max_inline_bytes = 400;
        model.probe.address.mtu = 4096;
        model.probe.lock_limit = None;
    }
    let fabric = {
        let mut fabrics = FABRICS.lock().unwrap();
        let known = fabrics.entry(secret.datagram_key).or_default();
        known.upgrade().unwrap_or_else(|| {
            let fabric = Fabric::new(seed, if seed % 2 == 0 { 0.0 } else { 0.01 }, models);
            *known = Arc::downgrade(&fabric);
            let hardware = known.clone();
            std::thread::spawn(move || {
                while hardware
                    .upgrade()
                    .map(|fabric| fabric.lock().unwrap().advance(TICK))
                    .is_some()
                {
                    std::thread::sleep(TICK);
                }
            });
            fabric
        })
    };
    fabric.lock().unwrap().nodes[rank].add_channel()?;
    let mode = if seed % 4 == 0 {
        VerbsMode::Rc
    } else {
        VerbsMode::Hybrid
    };
    let job = Job {
        rank,
        size,
        secret,
        mode,
        rc_limit: settings.rc_limit,
        cache_veto: (!settings.has_registration_cache).then_some("RMPI_REG_CACHE is 0"),
        port: "sim0:1".into(),
    };
    let epoch = Instant::now();
    let mut verbs = verbs(&fabric, job, Box::new(move || epoch.elapsed()));
    let records = exchange(bootstrap, &(), &verbs.address())?.records;
    verbs
        .datagrams
        .look_up_with(Box::new(move |rank| records.try_look_up(rank)));
    let route = Route {
        transport: mode.name(),
        device: Some("sim0:1".into()),
        gbit_per_s: None,
    };
    Ok(Some((Box::new(verbs), route)))
}
