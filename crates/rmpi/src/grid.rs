//! Ranks laid out on a Cartesian grid.

use rmpi_engine::grid;

use crate::{Error, ErrorKind, Result};

/// Lays ranks out in `D` dimensions, the last varying fastest. It is only arithmetic, and sends nothing.
///
/// ```
/// let grid = rmpi::Grid::balanced(6, [false, true])?;
/// assert_eq!(grid.dimensions(), [3, 2]);
/// assert_eq!(grid.coordinates(5), Some([2, 1]));
/// assert_eq!(grid.neighbor(5, 0, 1), None); // the edge
/// assert_eq!(grid.neighbor(5, 1, 1), Some(4)); // round the back
/// # Ok::<(), rmpi::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid<const D: usize> {
    dimensions: [usize; D],
    periodic: [bool; D],
    ranks: usize,
}

impl<const D: usize> Grid<D> {
    /// A grid of these dimensions. A periodic one wraps round.
    pub fn new(dimensions: [usize; D], periodic: [bool; D]) -> Result<Self> {
        match dimensions
            .iter()
            .try_fold(1, |product: usize, &length| product.checked_mul(length))
        {
            Some(ranks @ 1..) => Ok(Self {
                dimensions,
                periodic,
                ranks,
            }),
            _ => Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("Grid::new: {dimensions:?} holds no ranks, or too many"),
            )),
        }
    }

    /// The grid of exactly `ranks` whose dimensions lie closest together, the longest first.
    pub fn balanced(ranks: usize, periodic: [bool; D]) -> Result<Self> {
        let dimensions = u32::try_from(ranks)
            .ok()
            .and_then(|_| grid::balanced(ranks, D)?.try_into().ok());
        let impossible = || {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("Grid::balanced: cannot lay out {ranks} ranks in {D} dimensions"),
            )
        };
        Self::new(dimensions.ok_or_else(impossible)?, periodic)
    }

    /// The number of ranks along each dimension.
    pub fn dimensions(&self) -> [usize; D] {
        self.dimensions
    }

    /// Where `rank` lies, if it is on the grid.
    pub fn coordinates(&self, rank: usize) -> Option<[usize; D]> {
        grid::coordinates(&self.dimensions, rank)
            .try_into()
            .ok()
            .filter(|_| rank < self.ranks)
    }

    /// The rank at `coordinates`, if they are on the grid.
    pub fn rank(&self, coordinates: [usize; D]) -> Option<usize> {
        grid::rank(
            &self.dimensions,
            &self.periodic,
            coordinates.map(|coordinate| coordinate as i128),
        )
    }

    /// The rank that lies `distance` from `rank` along `dimension`, if there is one.
    pub fn neighbor(&self, rank: usize, dimension: usize, distance: isize) -> Option<usize> {
        grid::neighbor(
            &self.dimensions,
            &self.periodic,
            rank,
            dimension,
            distance as i128,
        )
        .filter(|_| rank < self.ranks && dimension < D)
    }
}
