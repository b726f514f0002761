//! Heat spreads over a square plate whose edge is kept at zero. Each rank has a tile, and trades its border cells with
//! its neighbours while it computes the cells that need none of theirs. The argument is the number of steps.

use std::ops::Range;

use rmpi::{Comm, Error, Grid, Result, Tag, op::Max};

const CELLS: usize = 96;

/// A rectangle of cells with a halo one cell wide, row by row.
#[derive(Clone)]
struct Tile {
    extent: [Range<usize>; 2],
    cells: Vec<f64>,
}

impl Tile {
    /// Rows and columns are counted from 1, which leaves room for the plate's edge.
    fn new(extent: [Range<usize>; 2]) -> Self {
        let mut tile = Self {
            cells: vec![0.0; (extent[0].len() + 2) * (extent[1].len() + 2)],
            extent,
        };
        for place @ [row, column] in tile.places() {
            let index = tile.index(place);
            tile.cells[index] = ((row * 7 + column * 13) % 100) as f64;
        }
        tile
    }

    fn index(&self, [row, column]: [usize; 2]) -> usize {
        (row + 1 - self.extent[0].start) * (self.extent[1].len() + 2) + column + 1
            - self.extent[1].start
    }

    fn places(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let [rows, columns] = self.extent.clone();
        rows.flat_map(move |row| columns.clone().map(move |column| [row, column]))
    }

    /// The indices of the line of cells at `position` along `dimension`.
    fn line(&self, dimension: usize, position: usize) -> Vec<usize> {
        self.extent[1 - dimension]
            .clone()
            .map(|along| {
                self.index(if dimension == 0 {
                    [position, along]
                } else {
                    [along, position]
                })
            })
            .collect()
    }

    fn is_inner(&self, place: &[usize; 2]) -> bool {
        place
            .iter()
            .zip(&self.extent)
            .all(|(&at, range)| at > range.start && at + 1 < range.end)
    }

    fn relax(&mut self, before: &Self, places: impl Iterator<Item = [usize; 2]>) {
        for [row, column] in places {
            let around = [
                [row - 1, column],
                [row + 1, column],
                [row, column - 1],
                [row, column + 1],
            ];
            self.cells[before.index([row, column])] = around
                .iter()
                .map(|&place| before.cells[before.index(place)])
                .sum::<f64>()
                / 4.0;
        }
    }
}

fn step(world: &Comm, grid: &Grid<2>, before: &mut Tile, after: &mut Tile) -> Result<()> {
    // For each neighbour: its rank, the halo that it fills, what it is sent, and room for what it sends.
    let mut sides = Vec::new();
    for (dimension, Range { start, end }) in before.extent.clone().into_iter().enumerate() {
        for (distance, border, halo) in [(-1, start, start - 1), (1, end - 1, end)] {
            if let Some(peer) = grid.neighbor(world.rank(), dimension, distance) {
                let outgoing: Vec<f64> = before
                    .line(dimension, border)
                    .into_iter()
                    .map(|index| before.cells[index])
                    .collect();
                sides.push((
                    peer,
                    before.line(dimension, halo),
                    outgoing.clone(),
                    outgoing,
                ));
            }
        }
    }
    world.scope(|s| {
        for (peer, _, outgoing, incoming) in &mut sides {
            s.irecv(*peer, Tag(0), incoming);
            s.isend(*peer, Tag(0), outgoing);
        }
        after.relax(
            before,
            before.places().filter(|place| before.is_inner(place)),
        );
        Ok(())
    })?;
    for (_, halo, _, incoming) in sides {
        halo.into_iter()
            .zip(incoming)
            .for_each(|(index, value)| before.cells[index] = value);
    }
    after.relax(
        before,
        before.places().filter(|place| !before.is_inner(place)),
    );
    Ok(())
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let steps: usize = std::env::args()
            .nth(1)
            .map_or(Ok(50), |text| text.parse())
            .map_err(Error::other)?;
        let grid = Grid::balanced(world.size(), [false; 2])?;
        let Some(coordinates) = grid
            .coordinates(world.rank())
            .filter(|_| grid.dimensions()[0] <= CELLS)
        else {
            return Err(Error::other("the plate is too small for so many ranks"));
        };
        let edge = |dimension: usize, part: usize| 1 + part * CELLS / grid.dimensions()[dimension];
        let tile = Tile::new([0, 1].map(|dimension| {
            edge(dimension, coordinates[dimension])..edge(dimension, coordinates[dimension] + 1)
        }));
        let whole = Tile::new([1..CELLS + 1, 1..CELLS + 1]);
        let ([mut tile, mut next], [mut serial, mut serial_next]) =
            ([tile.clone(), tile], [whole.clone(), whole]);
        for _ in 0..steps {
            step(world, &grid, &mut tile, &mut next)?;
            serial_next.relax(&serial, serial.places());
            (tile, next, serial, serial_next) = (next, tile, serial_next, serial);
        }
        assert!(
            tile.places()
                .all(|place| tile.cells[tile.index(place)] == serial.cells[serial.index(place)])
        );
        let hottest = world.allreduce_one(
            tile.places()
                .map(|place| tile.cells[tile.index(place)])
                .fold(0.0, f64::max),
            Max,
        )?;
        if world.rank() == 0 {
            println!("after {steps} steps the hottest cell has {hottest:.4}, as in a serial run");
        }
        Ok(())
    })
}
