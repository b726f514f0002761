//! What two nodes do when they meet: each in turn times its link to the other.
//!
//! A *sample* is a request, which gives a length, then a window of messages of that length, and then an empty answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rmpi::{Comm, Error, Result, Tag, Transfer};

use crate::{Depth, Link};

/// A link is dead if one message takes this long.
pub const TIME_LIMIT: Duration = Duration::from_secs(3);

const WINDOW: usize = 16;
/// The messages start short, for a slow link, and double until they are long enough for RDMA's full speed.
const SHORTEST_BYTES: usize = 4 << 10;
const LONGEST_BYTES: usize = 512 << 10;
/// They double only while a sample is this brief. Such a one may fit a switch's buffer, and does not count.
const BRIEF: Duration = Duration::from_millis(10);
/// The fewest samples that a figure is the best of.
const SAMPLES: usize = 3;

/// A node is busy if its rank has lacked a CPU for this share of a meeting.
const BUSY_SHARE: f64 = 0.02;

const REQUEST: Tag = Tag(0);
const DATA: Tag = Tag(1);
const ANSWER: Tag = Tag(2);
/// The request that ends a turn.
const END: usize = usize::MAX;
const FILLING: u8 = 0x5a;

/// The figures of the link to `peer`, or why it is dead. Wrong data is an error, since no later meeting may excuse it.
pub fn meet(comm: &Comm, peer: usize, depth: Depth) -> Result<Link> {
    let mut is_right = true;
    let mut follow = || follow(comm, peer, &mut is_right);
    let (start, queued_before) = (Instant::now(), time_queued());
    let both_turns = match comm.rank() < peer {
        true => lead(comm, peer, depth).and_then(|link| follow().map(|()| link)),
        false => follow().and_then(|()| lead(comm, peer, depth)),
    };
    if !is_right {
        return Err(Error::other(format!(
            "wrong data has arrived from {}",
            comm.route(peer)?.host
        )));
    }
    let link = both_turns.unwrap_or_else(|error| Link {
        error: error.to_string().lines().next().map(Into::into),
        ..Link::default()
    });
    Ok(Link {
        was_busy: time_queued().saturating_sub(queued_before) > start.elapsed().mul_f64(BUSY_SHARE),
        ..link
    })
}

/// How long this thread has been ready to run, and has had no CPU.
fn time_queued() -> Duration {
    let times = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    let nanoseconds = times.split(' ').nth(1).and_then(|it| it.parse().ok());
    Duration::from_nanos(nanoseconds.unwrap_or(0))
}

fn wait<T>(transfer: Transfer<T>) -> Result<T> {
    match transfer.wait_for(TIME_LIMIT) {
        true => transfer.wait(),
        false => Err(Error::other(format!("no answer in {TIME_LIMIT:?}"))),
    }
}

fn lead(comm: &Comm, peer: usize, depth: Depth) -> Result<Link> {
    let mut link = Link::default();
    match depth {
        // Long enough to need the whole MTU.
        Depth::Reach => drop(sample(
            comm,
            peer,
            &vec![FILLING; 4 * SHORTEST_BYTES].into(),
        )?),
        Depth::Speed(budget) => {
            link.latency_us = Some(latency_us(comm, peer, budget / 8)?);
            link.gbit_per_s = Some(gbit_per_s(comm, peer, budget)?);
        }
    }
    wait(comm.start_send(peer, REQUEST, vec![END])?)?;
    Ok(link)
}

fn latency_us(comm: &Comm, peer: usize, budget: Duration) -> Result<f64> {
    let (start, nothing) = (Instant::now(), Arc::default());
    let mut best = Duration::MAX;
    let mut samples = 0;
    while samples < SAMPLES || start.elapsed() < budget {
        best = best.min(sample(comm, peer, &nothing)?);
        samples += 1;
    }
    Ok(best.as_secs_f64() * 1e6 / 2.0)
}

fn gbit_per_s(comm: &Comm, peer: usize, budget: Duration) -> Result<f64> {
    let start = Instant::now();
    let mut message: Arc<[u8]> = vec![FILLING; SHORTEST_BYTES].into();
    let mut best = 0.0_f64;
    let mut samples = 0;
    while samples < SAMPLES || start.elapsed() < budget {
        let time = sample(comm, peer, &message)?;
        if time < BRIEF && message.len() < LONGEST_BYTES {
            message = message.repeat(2).into();
            continue;
        }
        best = best.max((8 * WINDOW * message.len()) as f64 / time.as_secs_f64() / 1e9);
        samples += 1;
    }
    Ok(best)
}

/// With an empty message, it is only a round trip.
fn sample(comm: &Comm, peer: usize, message: &Arc<[u8]>) -> Result<Duration> {
    let answer = comm.start_recv(peer, ANSWER, Vec::<u8>::new())?;
    let start = Instant::now();
    let request = comm.start_send(peer, REQUEST, vec![message.len()])?;
    let window = (0..WINDOW).filter(|_| !message.is_empty());
    let sends = window.map(|_| comm.start_send(peer, DATA, message.clone()));
    for send in sends.collect::<Result<Vec<_>>>()? {
        wait(send)?;
    }
    wait(answer)?;
    let time = start.elapsed();
    wait(request).map(|_| time)
}

/// Only the last sample's data is checked, since that takes time.
fn follow(comm: &Comm, peer: usize, is_right: &mut bool) -> Result<()> {
    let mut buffers = vec![Vec::new(); WINDOW];
    loop {
        let bytes = wait(comm.start_recv(peer, REQUEST, vec![0])?)?.0[0];
        if bytes == END {
            *is_right = buffers.iter().flatten().all(|&byte| byte == FILLING);
            return Ok(());
        }
        if bytes > 0 {
            let receive = |mut buffer: Vec<u8>| {
                buffer.resize(bytes, 0);
                comm.start_recv(peer, DATA, buffer)
            };
            let receives: Vec<_> = buffers.into_iter().map(receive).collect::<Result<_>>()?;
            let filled = receives.into_iter().map(|receive| Ok(wait(receive)?.0));
            buffers = filled.collect::<Result<_>>()?;
        }
        wait(comm.start_send(peer, ANSWER, Vec::<u8>::new())?)?;
    }
}
