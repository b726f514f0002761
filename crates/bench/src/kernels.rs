//! What each benchmark does in one step, and how its result is checked.
//!
//! Every step changes the first number that a rank sends, and checks the first that it gets. After the last step all
//! of the result is checked.

use std::fmt;
use std::ops::DerefMut;

use clap::ValueEnum;
use rmpi::{Comm, Error, Result, Tag, op::Sum};

use crate::table::Measurement;
use crate::{Args, timing};

/// The most messages, and the most bytes, that a stream has in flight.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 64 << 20;

#[derive(ValueEnum, Clone, Copy, PartialEq)]
pub enum Benchmark {
    /// Half a round trip between the first and the last rank
    Pingpong,
    /// A stream of messages from the first rank to the last
    Bandwidth,
    /// Streams from each rank of the first half to one of the second, at once
    MessageRate,
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Scan,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    /// A put from the first rank into the last one's window, and its flush
    Put,
    /// A get by the first rank from the last one's window
    Get,
    /// An atomic addition to one number there, which gives the old value
    FetchAndAdd,
    /// Latency and bandwidth between pairs of nodes, both ways. It exits with 1 if it finds a slow or dead one
    Links,
    /// Every RDMA path between the first and the last rank: checks its data, and says what limits its speed
    Fabric,
}

impl Benchmark {
    pub fn is_pairwise(self) -> bool {
        matches!(
            self,
            Self::Pingpong | Self::Bandwidth | Self::MessageRate | Self::Links | Self::Fabric
        ) || self.is_one_sided()
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Put | Self::Get | Self::FetchAndAdd)
    }
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            self.to_possible_value()
                .as_ref()
                .map_or("", |value| value.get_name()),
        )
    }
}

pub type Numbers = Box<dyn DerefMut<Target = [f64]>>;

pub fn numbers(comm: &Comm, len: usize, is_registered: bool) -> Result<Numbers> {
    Ok(if is_registered {
        Box::new(comm.buffer::<f64>(len)?)
    } else {
        Box::new(vec![0.0; len])
    })
}

/// What `rank` sends at `index`. These are small whole numbers, so every sum is exact.
fn sent(rank: usize, index: usize, step: u64) -> f64 {
    (rank + index % 251 + if index == 0 { step as usize % 1024 } else { 0 }) as f64
}

#[inline]
pub fn check(got: &[f64], expected: impl Fn(usize) -> f64) -> Result<()> {
    match got
        .iter()
        .enumerate()
        .find(|&(index, &got)| got != expected(index))
    {
        Some((index, got)) => Err(Error::other(format!(
            "wrong data: element {index} is {got}, not {}",
            expected(index)
        ))),
        None => Ok(()),
    }
}

/// Measures one size, which is rounded up to whole `f64`s.
pub fn measure(
    comm: &Comm,
    benchmark: Benchmark,
    bytes: usize,
    args: &Args,
) -> Result<Measurement> {
    use Benchmark::*;
    let me = comm.rank();
    let size = comm.size();
    let len = bytes.div_ceil(8);
    let window = (WINDOW_BYTES / bytes.max(1)).clamp(1, WINDOW);
    let pairs = if benchmark == MessageRate {
        size / 2
    } else {
        1
    };
    let sends = me < pairs;
    let receives = me >= size - pairs;
    let peer = if sends {
        me + size - pairs
    } else {
        (me + pairs) % size
    };
    let (in_parts, out_parts) = match benchmark {
        ReduceScatter | Scatter => (size, 1),
        Gather | Allgather => (1, size),
        Alltoall => (size, size),
        Bandwidth | MessageRate => (usize::from(sends), if receives { window } else { 0 }),
        _ => (1, 1),
    };
    let mut input = numbers(comm, in_parts * len, args.registered)?;
    let mut output = numbers(comm, out_parts * len, args.registered)?;
    let (input, output): (&mut [f64], &mut [f64]) = (&mut input, &mut output);
    input
        .iter_mut()
        .enumerate()
        .for_each(|(index, number)| *number = sent(me, index, 0));

    let root = |step: u64| step as usize % size;
    let sum = |ranks: usize, index: usize, step: u64| {
        sent(0, index, step) * ranks as f64 + (ranks * (ranks - 1) / 2) as f64
    };
    let has_result = |step: u64| match benchmark {
        Pingpong => sends || receives,
        Broadcast => me != root(step),
        Reduce | Gather => me == root(step),
        _ => true,
    };
    let expected = |index: usize, step: u64| match benchmark {
        Pingpong => sent(peer, index, step),
        Bandwidth | MessageRate => sent(peer, index % len, step),
        Broadcast => sent(root(step), index, step),
        Reduce | Allreduce => sum(size, index, step),
        ReduceScatter => sum(size, me * len + index, step),
        Scan => sum(me + 1, index, step),
        Scatter => sent(root(step), me * len + index, step),
        Alltoall => sent(index / len, me * len + index % len, step),
        _ => sent(index / len, index % len, step),
    };

    let mut last_step = 0;
    // A root that moves on keeps one call from overlapping the next.
    let period = if matches!(benchmark, Broadcast | Reduce | Gather | Scatter) {
        size
    } else {
        1
    };
    let (median_us, p99_us) = timing::time(comm, args.seconds, period, |step| {
        last_step = step;
        input
            .iter_mut()
            .take(1)
            .for_each(|first| *first = sent(me, 0, step));
        match benchmark {
            Pingpong if sends => comm
                .send(peer, Tag(0), input)
                .and_then(|()| comm.recv(peer, Tag(0), output).map(drop))?,
            Pingpong if receives => comm
                .recv(peer, Tag(0), output)
                .and_then(|_| comm.send(peer, Tag(0), input))?,
            Bandwidth | MessageRate if sends || receives => {
                stream(comm, peer, sends.then_some(input), output, window)?
            }
            Pingpong | Bandwidth | MessageRate | Put | Get | FetchAndAdd | Links | Fabric => {}
            Barrier => comm.barrier()?,
            Broadcast => {
                comm.broadcast(root(step), if me == root(step) { input } else { output })?
            }
            Allreduce => comm.allreduce_into(input, output, Sum)?,
            Reduce | Scan => {
                output.copy_from_slice(input);
                if benchmark == Scan {
                    comm.scan(output, Sum)?
                } else {
                    comm.reduce(root(step), output, Sum)?
                }
            }
            ReduceScatter => comm.reduce_scatter(input, output, Sum)?,
            Gather => comm.gather(root(step), input, output)?,
            Scatter => comm.scatter(root(step), input, output)?,
            Allgather => comm.allgather(input, output)?,
            Alltoall => comm.alltoall(input, output)?,
        }
        check(
            &output[..output.len().min(has_result(step).into())],
            |index| expected(index, step),
        )
    })?;
    check(if has_result(last_step) { output } else { &[] }, |index| {
        expected(index, last_step)
    })?;

    let messages = match benchmark {
        Pingpong => 2.0,
        Bandwidth | MessageRate => (window * pairs) as f64,
        _ => 1.0,
    };
    Ok(Measurement::new(
        8 * len,
        median_us / messages,
        p99_us / messages,
    ))
}

/// A window of messages one way, and an empty one back.
fn stream(
    comm: &Comm,
    peer: usize,
    input: Option<&mut [f64]>,
    output: &mut [f64],
    window: usize,
) -> Result<()> {
    let input = input.as_deref();
    let mut rest = output;
    let len = rest.len() / window;
    comm.scope(|s| {
        for _ in 0..window {
            match input {
                Some(input) => drop(s.isend(peer, Tag(0), input)),
                None => drop(s.irecv(peer, Tag(0), rest.split_off_mut(..len).unwrap_or_default())),
            }
        }
        Ok(())
    })?;
    if input.is_some() {
        comm.recv::<u8>(peer, Tag(1), &mut []).map(drop)
    } else {
        comm.send::<u8>(peer, Tag(1), &[])
    }
}
