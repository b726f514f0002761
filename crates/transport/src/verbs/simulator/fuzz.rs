//! Feeds a rank arbitrary datagrams, for `cargo fuzz`.

use std::ops::ControlFlow;
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::gate::Secret;
use rmpi_control::settings::VerbsMode;
use rmpi_verbs::Address;

use super::fabric::Fabric;
use super::models::{Setup, model, verbs};
use crate::Transport;
use crate::frame::Header;
use crate::verbs::port::Job;

/// Sends each of `datagrams` to rank 0 of two, a millisecond apart, until that reports a fault. The job's key is 0, so
/// that a fuzzer soon gets past it. Rank 0 has frames of its own under way, for forged ACKs to act on.
pub fn inject_datagrams<'a>(datagrams: impl Iterator<Item = &'a [u8]>) {
    let random = &mut Rng::with_seed(0);
    let models = (0..2)
        .map(|index| model(Setup::Infiniband, index, random))
        .collect();
    let fabric = Fabric::new(0, 0.0, models);
    let secret = Secret {
        stream_key: [0; 16],
        datagram_key: 0,
        fabric_seed: 0,
    };
    // Without RC: a forged handshake would only make the strict adapter find a queue pair that does not exist.
    let job = Job {
        rank: 0,
        size: 2,
        secret,
        mode: VerbsMode::Ud,
        rc_limit: 0,
        cache_veto: Some("the test has none"),
        port: "sim0:1".into(),
    };
    let timed = fabric.clone();
    let mut rank = verbs(&fabric, job, Box::new(move || timed.lock().unwrap().now));
    let own = rank.address();
    // Rank 1 has no queue pair, so what goes there is lost.
    let silent = Address {
        lid: 2,
        mtu: 256,
        ..own
    };
    let addresses = [Address { mtu: 256, ..own }, silent];
    rank.datagrams
        .look_up_with(Box::new(move |rank| Ok(Some(addresses[rank]))));
    for datagram in datagrams.filter(|datagram| datagram.len() <= 4096) {
        {
            let mut fabric = fabric.lock().unwrap();
            fabric.transmit(0, own.queue_number, rank.port.job.qkey(), datagram.to_vec());
            fabric.advance(Duration::from_millis(1));
        }
        let sent = rank.send(1, &Header::default(), datagram.into());
        if sent
            .and_then(|_| rank.poll(&mut |_| ControlFlow::Continue(())))
            .is_err()
        {
            return;
        }
    }
}
