//! Runs the cores of several ranks on the simulated network, through random programs in virtual time.

mod cluster;
mod program;
mod rank;
mod windows;

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::settings::Settings;
use rmpi_transport::sim::{Model, Simulation};

use self::cluster::give_areas;
use self::program::Program;
use self::rank::Rank;
use crate::core::Duty;
use crate::p2p::state::{self, RecvState, SendState, State};

fn run(seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let model = Model::random(seed);
    let ranks = random.usize(1..8);
    let settings = Settings {
        unexpected_budget: [0, 20_000, 64 << 20][random.usize(..3)],
        sync_sends: random.u8(..10) == 0,
        ..Settings::default()
    };
    println!(
        "seed {seed}: {ranks} ranks, budget {}, {model:?}",
        settings.unexpected_budget
    );
    let ranks_per_node = random.u32(1..6);
    let node_of: Vec<u32> = (0..ranks as u32)
        .map(|rank| rank / ranks_per_node)
        .collect();
    let (network, routers) = Simulation::new(seed, model, &node_of);
    let program = Program::random(random, ranks);
    let mut ranks: Vec<Rank> = routers
        .into_iter()
        .map(|router| Rank::new(router, &settings, &program))
        .collect();
    if random.bool() {
        give_areas(
            ranks
                .iter_mut()
                .map(|it| (&mut it.core, &*it.world))
                .collect(),
        );
    }
    // A rank that has finished makes no further call, so nothing may depend on one. Its sends that are cancelled need
    // their receivers, though, which would be in the closing barrier.
    while !ranks.iter().all(Rank::has_finished) {
        assert!(
            network.now() < Duration::from_secs(10),
            "seed {seed}: the job is stuck"
        );
        network.advance(Duration::from_micros(random.u64(..10)));
        let is_cancelling = ranks.iter().any(Rank::is_cancelling);
        for rank in ranks
            .iter_mut()
            .filter(|it| is_cancelling || !it.has_finished())
        {
            rank.take_turn(random, network.now());
        }
    }
    // Only throttles can be left.
    while !network.is_quiet() || ranks.iter().any(|rank| rank.core.p2p.transport_work() > 0) {
        assert!(
            network.now() < Duration::from_secs(20),
            "seed {seed}: a key or a packet is left"
        );
        network.advance(model.max_delay);
        for rank in &mut ranks {
            rank.core.progress(Duty::All).unwrap();
        }
    }
    let tally = ranks
        .iter()
        .map(|rank| rank.core.router.tally())
        .reduce(|a, b| a + b)
        .unwrap();
    assert_eq!(tally.sent, tally.received, "seed {seed}");
    for rank in &mut ranks {
        assert_eq!(rank.core.p2p.drop_all_unexpected(), None, "seed {seed}");
        assert_eq!(rank.core.p2p.exhausted_budget(), None, "seed {seed}");
    }
}

fn transitions<S: State>() -> impl Iterator<Item = String> {
    S::TRANSITIONS
        .iter()
        .map(|&(from, to)| state::name(from, to))
}

#[test]
fn random_programs_give_the_right_data_and_take_every_transition() {
    let seeds = rmpi_control::settings::variable("RMPI_TEST_SEEDS")
        .unwrap()
        .unwrap_or(600);
    (0..seeds).for_each(run);
    let all: BTreeSet<String> = transitions::<SendState>()
        .chain(transitions::<RecvState>())
        .collect();
    assert_eq!(state::TAKEN.take(), all);
}
