//! Conjugate gradients on a tridiagonal system. A product with the matrix needs one number from each neighbour, and a
//! dot product is a reduction.

use rmpi::{Comm, Result, Tag, op::Sum};

const UNKNOWNS_PER_RANK: usize = 500;
/// The matrix has this on its diagonal, and -1 beside it.
const DIAGONAL: f64 = 2.1;

fn dot(world: &Comm, a: &[f64], b: &[f64]) -> Result<f64> {
    world.allreduce_one(a.iter().zip(b).map(|(a, b)| a * b).sum(), Sum)
}

fn multiply(world: &Comm, x: &[f64]) -> Result<Vec<f64>> {
    let me = world.rank();
    let size = world.size();
    let below = (me + size - 1) % size;
    let above = (me + 1) % size;
    let mut padded = [&[0.0], x, &[0.0]].concat();
    // The first and the last rank trade nothing, which leaves their zeros.
    let down = usize::from(me > 0);
    let up = usize::from(me + 1 < size);
    world.sendrecv(below, &x[..down], above, &mut padded[x.len() + 1..], Tag(0))?;
    world.sendrecv(above, &x[x.len() - up..], below, &mut padded[..1], Tag(1))?;
    Ok(padded
        .windows(3)
        .map(|three| DIAGONAL * three[1] - three[0] - three[2])
        .collect())
}

/// Solves the whole system by elimination.
fn solve_serially(mut x: Vec<f64>) -> Vec<f64> {
    let mut pivots = vec![DIAGONAL; x.len()];
    for row in 1..x.len() {
        pivots[row] -= 1.0 / pivots[row - 1];
        x[row] += x[row - 1] / pivots[row - 1];
    }
    for row in (0..x.len()).rev() {
        x[row] = (x[row] + x.get(row + 1).unwrap_or(&0.0)) / pivots[row];
    }
    x
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let right_side: Vec<f64> = (0..UNKNOWNS_PER_RANK * world.size())
            .map(|row| (row as f64).sin())
            .collect();
        let mine = world.rank() * UNKNOWNS_PER_RANK..(world.rank() + 1) * UNKNOWNS_PER_RANK;
        let mut x = vec![0.0; UNKNOWNS_PER_RANK];
        let mut residual = right_side[mine.clone()].to_vec();
        let (mut direction, mut norm, mut iterations) =
            (residual.clone(), dot(world, &residual, &residual)?, 0);
        // Every rank gets the same bits from a reduction, so all leave the loop together.
        while norm > 1e-22 {
            let product = multiply(world, &direction)?;
            let distance = norm / dot(world, &direction, &product)?;
            for row in 0..UNKNOWNS_PER_RANK {
                x[row] += distance * direction[row];
                residual[row] -= distance * product[row];
            }
            let previous = std::mem::replace(&mut norm, dot(world, &residual, &residual)?);
            direction
                .iter_mut()
                .zip(&residual)
                .for_each(|(direction, residual)| {
                    *direction = residual + norm / previous * *direction
                });
            iterations += 1;
        }
        assert!(
            x.iter()
                .zip(&solve_serially(right_side)[mine])
                .all(|(ours, serial)| (ours - serial).abs() < 1e-8)
        );
        if world.rank() == 0 {
            println!("converged to the serial solution in {iterations} iterations");
        }
        Ok(())
    })
}
