//! A computation that writes a checkpoint after each step, and goes on from it on any number of ranks.
//!
//!     rmpirun -n 4 checkpoint state.bin 5     # steps 1 to 5
//!     rmpirun -n 3 checkpoint state.bin 8     # steps 6 to 8
//!
//! However a job ends, the file is one whole checkpoint.

use std::io::ErrorKind::NotFound;

use anyhow::Context;
use rmpi::{Block, Comm, File, op::Sum};

const ROWS: usize = 600;
const COLUMNS: usize = 500;

/// The file starts with the number of steps done. Every rank reads it, and one writes it.
fn header(has_it: bool) -> Block<[usize; 1]> {
    Block {
        global: [1],
        corner: [0],
        shape: [has_it.into()],
    }
}

/// Each rank has some of the columns, so its data lies in the file in short pieces.
fn own_columns(world: &Comm) -> Block<[usize; 2]> {
    let [first, end] = [world.rank(), world.rank() + 1].map(|rank| rank * COLUMNS / world.size());
    Block {
        global: [ROWS, COLUMNS],
        corner: [0, first],
        shape: [ROWS, end - first],
    }
}

fn save(world: &Comm, path: &str, step: u64, field: &[u64]) -> rmpi::Result<()> {
    let is_first = world.rank() == 0;
    let mut file = File::create(world, path)?;
    file.write_block(header(is_first), &[step][..is_first.into()])?;
    file.write_block(own_columns(world), field)?;
    file.commit()
}

/// The steps done, and this rank's part of the field.
fn restore(world: &Comm, path: &str) -> rmpi::Result<(u64, Vec<u64>)> {
    let block = own_columns(world);
    let (first, width) = (block.corner[1], block.shape[1]);
    let start = |index| (index / width * COLUMNS + first + index % width) as u64;
    let (mut step, mut field) = ([0], (0..ROWS * width).map(start).collect::<Vec<_>>());
    match File::open(world, path) {
        Err(error) if error.io_kind() == Some(NotFound) => {}
        opened => {
            let mut file = opened?;
            file.read_block(header(true), &mut step)?;
            file.read_block(block, &mut field)?;
        }
    }
    Ok((step[0], field))
}

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (path, steps) = arguments
        .next()
        .zip(arguments.next())
        .context("usage: checkpoint FILE STEPS")?;
    let steps: u64 = steps.parse().context("STEPS must be a number")?;
    rmpi::run(|world| {
        let (done, mut field) = restore(world, &path)?;
        for step in done + 1..=steps {
            field
                .iter_mut()
                .for_each(|cell| *cell = (*cell * 31 + step) % 1_000_003);
            save(world, &path, step, &field)?;
        }
        let sum = world.allreduce_one(field.iter().sum::<u64>(), Sum)?;
        if world.rank() == 0 {
            println!("went on after step {done}; the sum is {sum}");
        }
        Ok(())
    })
}
