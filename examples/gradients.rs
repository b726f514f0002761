//! Data-parallel training. The backward pass gives each layer's gradients in turn. They are gathered into buckets, and a
//! full bucket is summed over the ranks, in half precision, while the next is computed.
//!
//! Run it with `--progress thread`, and the sums move without the calls of `is_done`.

use half::bf16;
use rmpi::{Comm, Result, Transfer, op::Sum};

/// Each layer's number of weights, in the order of the backward pass.
const LAYERS: [usize; 6] = [1000, 300_000, 40_000, 40_000, 250_000, 5000];
const BUCKET: usize = 100_000;
const STEPS: usize = 12;

/// Each rank's data pulls a weight to another place. The mean of those is the weight's index, modulo 8.
fn pull(world: &Comm, index: usize) -> f32 {
    let offset = (2 * world.rank() + 1) as f32 / world.size() as f32 - 1.0;
    (index % 8) as f32 + offset
}

/// Starts the sums of the gradients, in the order of the weights.
fn backward(world: &Comm, weights: &[f32]) -> Result<Vec<Transfer<Vec<bf16>>>> {
    let (mut sums, mut bucket, mut start) = (Vec::new(), Vec::new(), 0);
    for len in LAYERS {
        let gradient = |index: usize| bf16::from_f32(weights[index] - pull(world, index));
        bucket.extend((start..start + len).map(gradient));
        start += len;
        if bucket.len() >= BUCKET || start == weights.len() {
            sums.push(world.start_allreduce(std::mem::take(&mut bucket), Sum)?);
        }
        // Asking about one operation moves them all along.
        sums.last().map(Transfer::is_done);
    }
    Ok(sums)
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let mut weights = vec![0.0; LAYERS.iter().sum()];
        let rate = 0.5 / world.size() as f32;
        for _ in 0..STEPS {
            let sums = backward(world, &weights)?;
            let mut remaining = weights.iter_mut();
            for sum in sums {
                for (gradient, weight) in sum.wait()?.into_iter().zip(&mut remaining) {
                    *weight -= rate * gradient.to_f32();
                }
            }
        }
        let errors = weights
            .iter()
            .enumerate()
            .map(|(index, weight)| (weight - (index % 8) as f32).abs());
        let worst = errors.fold(0.0, f32::max);
        assert!(worst < 0.02, "a weight is off by {worst}");
        if world.rank() == 0 {
            println!("{} weights have converged in {STEPS} steps", weights.len());
        }
        Ok(())
    })
}
