//! Puts the ranks of `rmpi::local` on simulated adapters, in real time, so that the engine runs on them too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::bootstrap::Bootstrap;
use rmpi_control::settings::{self, Settings, VerbsMode};

use super::adapter::Fabric;
use super::{Setup, model, verbs};
use crate::network::Opened;
use crate::verbs::Job;
use crate::{Fault, Route};

const TICK: Duration = Duration::from_micros(50);

/// By the key of their jobs.
static FABRICS: Mutex<BTreeMap<u64, Weak<Mutex<Fabric>>>> = Mutex::new(BTreeMap::new());

/// The network of a rank that is a thread, if `RMPI_SIMULATOR` gives a seed. Seed 0 is RC on flawless, mlx5-like ports.
pub fn open(link: &mut Bootstrap, settings: &Settings) -> Result<Option<Opened>, Fault> {
    let Some(seed) = settings::variable::<u64>("RMPI_SIMULATOR")?.filter(|_| link.is_thread())
    else {
        return Ok(None);
    };
    let rmpi_control::message::Welcome {
        rank, size, secret, ..
    } = *link.welcome();
    let (random, setup) = (&mut Rng::with_seed(seed), Setup::ALL[seed as usize % 3]);
    let mut models: Vec<_> = (0..size).map(|index| model(setup, index, random)).collect();
    for model in models.iter_mut().filter(|_| seed == 0) {
        (
            model.max_inline_bytes,
            model.facts.mtu,
            model.facts.lock_limit,
        ) = (400, 4096, None);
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
    let mut verbs = verbs(
        &fabric,
        Job {
            rank,
            size,
            secret,
            mode,
            rc_limit: settings.rc_limit,
            port: "sim0:1".into(),
        },
    );
    verbs.meet(crate::setup::exchange(link, "verbs", &verbs.local.address)?)?;
    Ok(Some((
        Box::new(verbs),
        Route {
            transport: mode.name(),
            device: Some("sim0:1".into()),
            gbit_per_s: None,
        },
    )))
}
