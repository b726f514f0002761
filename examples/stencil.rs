//! A seven-point stencil on a periodic cube. Each rank has a block. It sends the block's faces as views, with no packed
//! copy, and relaxes the inner cells on rayon's threads between the beginning and the end of the halo exchange.

use rayon::prelude::*;
use rmpi::{Comm, Grid, Result, Status, Tag, Transfer, View};

/// The cells along each edge of a rank's block.
const EDGE: usize = 12;
const STRIDES: [usize; 3] = [EDGE * EDGE, EDGE, 1];
const STEPS: usize = 10;

/// One of the six faces of a block.
#[derive(Clone, Copy)]
struct Side {
    dimension: usize,
    direction: isize,
}

impl Side {
    fn all() -> impl Iterator<Item = Self> {
        (0..3).flat_map(|dimension| {
            [-1, 1].map(|direction| Self {
                dimension,
                direction,
            })
        })
    }

    /// The face's position along its dimension.
    fn position(self) -> usize {
        if self.direction < 0 { 0 } else { EDGE - 1 }
    }

    /// The two dimensions that the face spans.
    fn others(self) -> [usize; 2] {
        [[1, 2], [0, 2], [0, 1]][self.dimension]
    }

    fn face(self, block: &[f64]) -> Result<View<'_, f64>> {
        let offset = self.position() * STRIDES[self.dimension];
        View::strided(block, offset, &self.others().map(|it| (EDGE, STRIDES[it])))
    }
}

/// An exchange under way. The receives own their planes, so it can be kept and passed around.
struct Halo(Vec<Transfer<(Vec<f64>, Status)>>);

impl Halo {
    fn begin(world: &Comm, grid: &Grid<3>, block: &[f64]) -> Result<Self> {
        let neighbor = |side: Side| {
            grid.neighbor(world.rank(), side.dimension, side.direction)
                .expect("the grid is periodic")
        };
        // Both neighbours along a dimension may be one rank, so the tag says which way a plane travels.
        let tag = |dimension: usize, direction: isize| {
            Tag(2 * dimension as u32 + u32::from(direction > 0))
        };
        let receive = |side: Side| {
            world.start_recv(
                neighbor(side),
                tag(side.dimension, -side.direction),
                vec![0.0; EDGE * EDGE],
            )
        };
        let receives = Side::all().map(receive).collect::<Result<_>>()?;
        for side in Side::all() {
            world.send_view(
                neighbor(side),
                tag(side.dimension, side.direction),
                side.face(block)?,
            )?;
        }
        Ok(Self(receives))
    }

    /// The neighbours' planes, in the order of the sides.
    fn end(self) -> Result<Vec<Vec<f64>>> {
        self.0.into_iter().map(|it| Ok(it.wait()?.0)).collect()
    }
}

fn place(index: usize) -> [usize; 3] {
    STRIDES.map(|stride| index / stride % EDGE)
}

/// Gives the mean of its neighbours to each inner cell, or with `planes` to each outer one.
fn relax(before: &[f64], planes: Option<&[Vec<f64>]>, after: &mut [f64]) {
    after.par_iter_mut().enumerate().for_each(|(index, cell)| {
        let place = place(index);
        let is_on = |side: Side| place[side.dimension] == side.position();
        if Side::all().any(is_on) != planes.is_some() {
            return;
        }
        let neighbor = |(number, side): (usize, Side)| match planes {
            Some(planes) if is_on(side) => {
                let [row, column] = side.others().map(|it| place[it]);
                planes[number][row * EDGE + column]
            }
            _ => {
                before[index.wrapping_add_signed(side.direction * STRIDES[side.dimension] as isize)]
            }
        };
        *cell = Side::all().enumerate().map(neighbor).sum::<f64>() / 6.0;
    });
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let grid = Grid::balanced(world.size(), [true; 3])?;
        let corner = grid
            .coordinates(world.rank())
            .expect("the grid has every rank");
        // A wave keeps its shape, and fades at a known rate.
        let angles = grid
            .dimensions()
            .map(|blocks| std::f64::consts::TAU / (blocks * EDGE) as f64);
        let wave = |index: usize| {
            let phase = |it: usize| angles[it] * (corner[it] * EDGE + place(index)[it]) as f64;
            (0..3).map(phase).sum::<f64>().sin()
        };
        let mut block: Vec<f64> = (0..EDGE.pow(3)).map(wave).collect();
        let mut next = block.clone();
        for _ in 0..STEPS {
            let halo = Halo::begin(world, &grid, &block)?;
            relax(&block, None, &mut next);
            relax(&block, Some(&halo.end()?), &mut next);
            std::mem::swap(&mut block, &mut next);
        }
        let fading = (angles.map(f64::cos).iter().sum::<f64>() / 3.0).powi(STEPS as i32);
        for (index, cell) in block.iter().enumerate() {
            assert!((cell - fading * wave(index)).abs() < 1e-12);
        }
        if world.rank() == 0 {
            println!("after {STEPS} steps the wave has faded to {fading:.4}, as it should");
        }
        Ok(())
    })
}
