//! Integrates 4 / (1 + x²) from 0 to 1. Each rank takes every size-th strip, and a reduction adds them up.

use rmpi::op::Sum;

const STRIPS: usize = 1_000_000;

fn main() -> rmpi::Result<()> {
    rmpi::run(|world| {
        let height = |strip: usize| 4.0 / (1.0 + ((strip as f64 + 0.5) / STRIPS as f64).powi(2));
        let mine: f64 = (world.rank()..STRIPS)
            .step_by(world.size())
            .map(height)
            .sum();
        let pi = world.allreduce_one(mine / STRIPS as f64, Sum)?;
        assert!((pi - std::f64::consts::PI).abs() < 1e-10);
        if world.rank() == 0 {
            println!("pi is about {pi:.9}");
        }
        Ok(())
    })
}
