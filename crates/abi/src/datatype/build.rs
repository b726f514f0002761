//! Makes a datatype from its constructor's arguments, which it checks.

use std::ffi::c_int;
use std::rc::Rc;

use super::definition::{Combiner, Contents, Type};
use super::derived::{self, Block, Dimension, Padding};
use crate::count;
use crate::failure::{Class, Outcome};

const ORDER_C: i64 = 12;
const ORDER_FORTRAN: i64 = 15;
const DISTRIBUTE_NONE: i64 = 16;
const DISTRIBUTE_BLOCK: i64 = 17;
const DISTRIBUTE_CYCLIC: i64 = 18;
const DISTRIBUTE_DFLT_DARG: i64 = 19;
/// So the standard ABI cannot ask for blocks of 19. MPICH's interface can, and `libmpi.so.12` passes this for it.
const BLOCKS_OF_19: i64 = -49767;

impl Contents {
    /// The type that these numbers make of `types`.
    pub fn build(&self, types: &[Rc<Type>]) -> Outcome<Type> {
        let in_bytes = |number: i64| match self.combiner {
            Combiner::Vector | Combiner::Indexed | Combiner::IndexedBlock => {
                i128::from(number) * types[0].extent() as i128
            }
            _ => number.into(),
        };
        let listed = |offsets: &[i64], padding, length: &dyn Fn(usize) -> i64| {
            let blocks = offsets.iter().zip(types.iter().cycle()).enumerate();
            let blocks = blocks.map(|(index, (&offset, datatype))| {
                Ok(Block {
                    datatype: datatype.clone(),
                    length: count::checked(length(index))?,
                    offset: in_bytes(offset),
                })
            });
            derived::listed(blocks, padding)
        };
        match (self.combiner, &self.numbers()[..]) {
            (Combiner::Contiguous, &[count]) => {
                derived::strided(1, count::checked(count)?, 0, &types[0])
            }
            (Combiner::Vector | Combiner::Hvector, &[count, length, stride]) => {
                // If there are no blocks, any length is accepted.
                let length = count::checked(if count == 0 { 0 } else { length })?;
                derived::strided(count::checked(count)?, length, in_bytes(stride), &types[0])
            }
            (Combiner::Indexed | Combiner::Hindexed, [_, arrays @ ..]) => {
                let [lengths, offsets] = equal_parts(arrays);
                listed(offsets, Padding::None, &|index| lengths[index])
            }
            (Combiner::IndexedBlock | Combiner::HindexedBlock, [_, length, offsets @ ..]) => {
                listed(offsets, Padding::None, &|_| *length)
            }
            (Combiner::Struct, [_, arrays @ ..]) => {
                let [lengths, offsets] = equal_parts(arrays);
                listed(offsets, Padding::ToAlignment, &|index| lengths[index])
            }
            (Combiner::Subarray, [_, arrays @ .., order]) => {
                array(subarray(equal_parts(arrays))?, *order, &types[0])
            }
            (Combiner::Darray, [ranks, rank, _, arrays @ .., order]) => array(
                darray(*ranks, *rank, equal_parts(arrays))?,
                *order,
                &types[0],
            ),
            (Combiner::Resized, &[lower_bound, extent]) => Ok(derived::resized(
                &types[0],
                lower_bound as isize,
                extent as isize,
            )),
            _ => Ok(derived::duplicate(&types[0])),
        }
    }

    /// All its numbers, in the order of the constructor's parameters.
    fn numbers(&self) -> Vec<i64> {
        let (before, after) = self.integers.split_at(match self.combiner {
            Combiner::Subarray => 1,
            Combiner::Darray => 3,
            _ => 0,
        });
        let wide = |ints: &[c_int]| ints.iter().map(|&it| i64::from(it)).collect::<Vec<_>>();
        [
            &wide(before)[..],
            &self.large_counts,
            &wide(after),
            &self.addresses,
        ]
        .concat()
    }
}

fn equal_parts<const N: usize>(numbers: &[i64]) -> [&[i64]; N] {
    let len = numbers.len() / N;
    std::array::from_fn(|index| &numbers[index * len..][..len])
}

fn array(mut dimensions: Vec<Dimension>, order: i64, old: &Rc<Type>) -> Outcome<Type> {
    match order {
        ORDER_C => dimensions.reverse(),
        ORDER_FORTRAN => {}
        _ => return Err(Class::Arg.because(format_args!("{order} is no order of an array"))),
    }
    derived::array(dimensions.into_iter(), old)
}

fn subarray([sizes, lengths, starts]: [&[i64]; 3]) -> Outcome<Vec<Dimension>> {
    let dimension = |index: usize| {
        let (size, length, start) = (sizes[index], lengths[index], starts[index]);
        if !(0..=size).contains(&length) || !(0..=size - length).contains(&start) {
            return Err(Class::Arg.because(format_args!(
                "{length} elements from {start} on do not lie within the {size} of dimension {index}"
            )));
        }
        Ok(Dimension {
            size: size as usize,
            first: start as usize,
            block: length as usize,
            period: 0,
        })
    };
    (0..sizes.len()).map(dimension).collect()
}

fn darray(
    ranks: i64,
    rank: i64,
    [sizes, distributions, arguments, grid]: [&[i64]; 4],
) -> Outcome<Vec<Dimension>> {
    let lengths: Vec<usize> = grid.iter().map(|&length| length.max(0) as usize).collect();
    let product = lengths.iter().copied().fold(1, usize::saturating_mul);
    if !(0..ranks).contains(&rank) || product != ranks as usize {
        return Err(Class::Arg.because(format_args!(
            "rank {rank} of {ranks} does not fit a grid of {grid:?}"
        )));
    }
    let coordinates = rmpi_engine::grid::coordinates(&lengths, rank as usize);
    let dimension = |index: usize| {
        let size = count::checked(sizes[index])?;
        let distribution = (distributions[index], arguments[index]);
        dealt(size, distribution, lengths[index], coordinates[index]).ok_or_else(|| {
            Class::Arg.because(format_args!(
                "dimension {index} cannot be distributed that way"
            ))
        })
    };
    (0..sizes.len()).map(dimension).collect()
}

/// What the rank at `coordinate` of `ranks` gets of one dimension.
fn dealt(
    size: usize,
    (how, argument): (i64, i64),
    ranks: usize,
    coordinate: usize,
) -> Option<Dimension> {
    let chosen = match argument {
        DISTRIBUTE_DFLT_DARG => None,
        BLOCKS_OF_19 => Some(19),
        _ => Some(argument.max(0) as usize),
    };
    let block = match (how, chosen) {
        (DISTRIBUTE_NONE, _) if ranks == 1 => size,
        (DISTRIBUTE_BLOCK, None) => size.div_ceil(ranks),
        (DISTRIBUTE_BLOCK, Some(block @ 1..)) if block * ranks >= size => block,
        (DISTRIBUTE_CYCLIC, None) => 1,
        (DISTRIBUTE_CYCLIC, Some(block @ 1..)) => block,
        _ => return None,
    };
    Some(Dimension {
        size,
        first: coordinate * block,
        block,
        period: ranks * block,
    })
}
