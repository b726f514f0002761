//! What the verbs transport promises, on simulated clusters.

use std::time::Duration;

use fastrand::Rng;
use rmpi_control::message::RdmaSummary;
use rmpi_control::settings::{self, Settings, VerbsMode};
use rmpi_verbs::ports::LOCKED_BYTES;

use super::cluster::Cluster;
use super::fabric::Model;
use super::models::{Setup, model};
use crate::tuning::{EVICTION_DATAGRAMS, OUTAGE_GRACE};
use crate::{MIN_EAGER_BYTES, Transport};

/// Ports like mlx5's.
fn flawless(random: &mut Rng, size: usize, lock_limit: Option<usize>) -> Vec<Model> {
    let flawless = |index| {
        let mut model = model(Setup::Infiniband, index, random);
        model.max_inline_bytes = 400;
        model.probe.address.mtu = 4096;
        model.probe.address.max_reads = 16;
        model.probe.lock_limit = lock_limit;
        model
    };
    (0..size).map(flawless).collect()
}

fn rdma(cluster: &Cluster, rank: usize) -> RdmaSummary {
    cluster.summary(rank).rdma.unwrap()
}

fn is_connected(cluster: &Cluster, rank: usize, peer: usize) -> bool {
    let mut peers = cluster.ranks[rank].verbs.connections.established();
    peers.any(|it| it == peer)
}

#[test]
fn everything_arrives_in_order_with_up_to_a_fifth_lost() {
    let mut totals = [0; 6];
    let seeds = settings::variable("RMPI_TEST_SEEDS").unwrap();
    for seed in 0..seeds.unwrap_or(240) {
        let random = &mut Rng::with_seed(seed);
        let setup = Setup::ALL[seed as usize % 3];
        let mode = [
            VerbsMode::Hybrid,
            VerbsMode::Hybrid,
            VerbsMode::Rc,
            VerbsMode::Ud,
        ][seed as usize % 4];
        let size = random.usize(2..7);
        let rc_limit = random.usize(..4);
        let loss = [0.0, 0.01, 0.05, 0.1, 0.2][seed as usize % 5];
        println!(
            "seed {seed}: {setup:?}, {mode:?}, {size} ranks, at most {rc_limit} connections, loss {loss}"
        );
        let mut models: Vec<_> = (0..size).map(|index| model(setup, index, random)).collect();
        models[0].probe.has_shared_receive_queue = mode == VerbsMode::Rc || random.u8(..8) > 0;
        let mut cluster = Cluster::new(random, models, mode, rc_limit, loss, |rank| rank % 2 == 1);
        for _ in 0..3 {
            // Most of the traffic is between new partners each time, so that connections are given back.
            let favourite = random.usize(1..size);
            for _ in 0..100 {
                let from = random.usize(..size);
                let distance = if random.u8(..50) == 0 {
                    random.usize(1..size)
                } else {
                    favourite
                };
                let longest = [100, 100, 5000, 40_000, 40_000, 400_000][random.usize(..6)];
                let len = random.usize(..longest);
                cluster.plan(random, from, (from + distance) % size, len);
            }
            cluster.run(random);
        }
        assert!(
            mode != VerbsMode::Hybrid || cluster.most(|node| node.most_connections) <= rc_limit
        );
        for rank in 0..size {
            let summary = cluster.summary(rank);
            let rdma = rdma(&cluster, rank);
            let counts = [
                summary.connections,
                summary.resends,
                rdma.evictions,
                rdma.stalls,
                rdma.registrations,
                rdma.zero_copy_bytes,
            ];
            totals = std::array::from_fn(|index| totals[index] + counts[index]);
        }
    }
    assert!(totals.iter().all(|&total| total >= 20), "{totals:?}");
}

#[test]
fn no_rank_of_1024_passes_the_cap_or_locks_more() {
    let random = &mut Rng::with_seed(1);
    let size = 1024;
    let cap = Settings::RC_LIMIT;
    let mut models: Vec<_> = (0..size)
        .map(|index| model(Setup::VirtualFunctions, index, random))
        .collect();
    for (index, model) in models.iter_mut().enumerate() {
        model.probe.lock_limit = (index > 0).then_some(2 * LOCKED_BYTES);
    }
    let mut cluster = Cluster::new(random, models, VerbsMode::Hybrid, cap, 0.01, |_| false);
    // Everyone talks enough to earn a connection, with rank 0 all at once, and with a neighbour.
    for rank in 1..size {
        for (from, to) in [(rank, 0), (0, rank), (rank, rank ^ 1)] {
            (0..70).for_each(|_| cluster.plan(random, from, to, 8));
        }
    }
    cluster.run(random);
    assert_eq!(cluster.most(|node| node.most_connections), cap);
    let fabric = cluster.fabric.lock().unwrap();
    assert!(
        fabric.nodes[1..]
            .iter()
            .all(|node| node.locked_bytes <= LOCKED_BYTES)
    );
}

#[test]
fn each_of_1024_ranks_gives_a_connection_to_a_busier_peer_under_loss() {
    let random = &mut Rng::with_seed(2);
    let size = 1024;
    let models = flawless(random, size, Some(2 * LOCKED_BYTES));
    let mut cluster = Cluster::new(random, models, VerbsMode::Hybrid, 1, 0.02, |_| false);
    let mut talk = |cluster: &mut Cluster, distance: usize, messages: usize| {
        for rank in 0..size {
            (0..messages).for_each(|_| cluster.plan(random, rank, rank ^ distance, 8));
        }
        cluster.run(random);
        (0..size)
            .filter(|&rank| is_connected(cluster, rank, rank ^ distance))
            .count()
    };
    assert_eq!(talk(&mut cluster, 1, 100), size);
    assert_eq!(
        talk(&mut cluster, 2, 100),
        0,
        "that is too little to pay for the change"
    );
    // The first partners talk again while their connections close, so order is checked across that too.
    talk(&mut cluster, 2, EVICTION_DATAGRAMS / 2);
    talk(&mut cluster, 1, 10);
    assert_eq!(talk(&mut cluster, 2, EVICTION_DATAGRAMS), size);
    assert_eq!(cluster.most(|node| node.most_connections), 1);
}

#[test]
fn sixty_four_senders_never_find_a_computing_receiver_not_ready() {
    for (lock_limit, mode) in [(None, VerbsMode::Hybrid), (Some(8 << 20), VerbsMode::Rc)] {
        let random = &mut Rng::with_seed(3);
        let models = flawless(random, 65, lock_limit);
        let mut cluster = Cluster::new(random, models, mode, 64, 0.0, |_| false);
        for _ in 0..2 {
            cluster.ranks[0].computes_until = cluster.now() + Duration::from_secs(1);
            for sender in 1..65 {
                (0..64).for_each(|_| cluster.plan(random, sender, 0, MIN_EAGER_BYTES));
            }
            cluster.run(random);
        }
        assert_eq!(cluster.summary(0).connections, 64);
        assert!((1..65).all(|sender| rdma(&cluster, sender).stalls > 0));
        assert_eq!(cluster.most(|node| node.not_ready), 0);
    }
}

/// Two ranks that have a connection. Rank 0 has pinned what it sends if it `pins`.
fn pair(random: &mut Rng, pins: bool) -> Cluster {
    let models = flawless(random, 2, Some(8 << 20));
    let mut cluster = Cluster::new(random, models, VerbsMode::Rc, 1, 0.0, |rank| {
        pins && rank == 0
    });
    cluster.plan(random, 0, 1, 8);
    cluster.run(random);
    cluster
}

#[test]
fn reads_need_no_poll_by_the_owner_and_share_doorbells() {
    let random = &mut Rng::with_seed(5);
    let mut cluster = pair(random, true);
    (0..20).for_each(|_| cluster.plan(random, 0, 1, 16 << 10));
    cluster.send(0);
    assert_eq!(cluster.ranks[0].exposed, 20);
    cluster.ranks[0].computes_until = Duration::MAX;
    cluster.run_until(random, Cluster::has_arrived);
    assert!(rdma(&cluster, 0).cache_hits > 0);
    {
        let reader = &cluster.fabric.lock().unwrap().nodes[1];
        assert!(reader.doorbells < reader.requests);
    }
    cluster.ranks[0].computes_until = Duration::ZERO;
    cluster.run(random);
}

#[test]
fn only_a_port_that_stays_down_ends_the_job() {
    let mut cluster = pair(&mut Rng::with_seed(6), false);
    let mut after = |outage, time| {
        cluster.fabric.lock().unwrap().nodes[0].outage = outage;
        cluster.ranks[0].verbs.arm(&[]).unwrap();
        cluster.fabric.lock().unwrap().advance(time);
        cluster.ranks[0]
            .verbs
            .arm(&[])
            .map_err(|fault| fault.message().to_owned())
    };
    for _ in 0..3 {
        assert!(after(Some("down"), OUTAGE_GRACE / 2).is_ok());
        assert!(after(None, OUTAGE_GRACE).is_ok());
    }
    assert_eq!(
        after(Some("down"), OUTAGE_GRACE),
        Err("sim0:1: down".into())
    );
}
