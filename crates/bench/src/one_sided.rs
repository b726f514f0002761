//! The benchmarks on a window. The first rank accesses the last, which waits in a collective meanwhile.

use rmpi::{Comm, Result, op::Sum};

use crate::kernels::{Benchmark, check, numbers};
use crate::table::Measurement;
use crate::{Args, timing};

/// Measures one size, which is rounded up to whole `f64`s.
pub fn measure(
    comm: &Comm,
    benchmark: Benchmark,
    bytes: usize,
    args: &Args,
) -> Result<Measurement> {
    let (len, last) = (bytes.div_ceil(8), comm.size() - 1);
    let mut window = comm.window::<f64>(if comm.rank() == last { len } else { 0 })?;
    let mut data = numbers(comm, len, args.registered)?;
    let data: &mut [f64] = &mut data;
    let source = if benchmark == Benchmark::Put {
        &mut *data
    } else {
        window.local_mut()?
    };
    source
        .iter_mut()
        .zip(0..)
        .for_each(|(number, index)| *number = f64::from(index));

    let (median_us, p99_us) = window.epoch(|epoch| {
        let there = epoch.at(last);
        timing::time(comm, args.seconds, 1, |step| match benchmark {
            _ if comm.rank() > 0 => Ok(()),
            Benchmark::Put => there.put(0, data).and_then(|()| there.flush()),
            Benchmark::Get => there.get(0, data),
            _ => check(&[there.fetch_and_op(0, 1.0, Sum)?], |_| (step - 1) as f64),
        })
    })?;
    let copy = match benchmark {
        Benchmark::Put => window.local_mut()?,
        Benchmark::Get if comm.rank() == 0 => data,
        _ => &mut [],
    };
    check(copy, |index| index as f64)?;
    Ok(Measurement::new(8 * len, median_us, p99_us))
}
