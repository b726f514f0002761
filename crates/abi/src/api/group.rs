//! The functions on groups.

use std::collections::HashSet;
use std::ffi::c_int;
use std::rc::Rc;

use crate::call::Mpi;
use crate::constants::{GROUP_EMPTY, GROUP_NULL, PROC_NULL, UNDEFINED};
use crate::count;
use crate::failure::{Class, Outcome};
use crate::group::Group;
use crate::pointer::Pointer;

fn register(mpi: Mpi, group: Group, made: Pointer<usize>) -> Outcome {
    if group.size() == 0 {
        return made.set(GROUP_EMPTY);
    }
    made.set(mpi.groups.add(Rc::new(group)))
}

/// The members of `group` that `ranks` name, each once.
fn subgroup(group: &Group, ranks: impl IntoIterator<Item = c_int>) -> Outcome<Group> {
    let mut seen = HashSet::new();
    let member = |rank: c_int| match seen.insert(rank) {
        true => group.world_rank(rank),
        false => Err(Class::Rank.because(format_args!("rank {rank} is named twice"))),
    };
    ranks.into_iter().map(member).collect()
}

/// The ranks of `count` triples of first, last and stride.
fn expand(count: c_int, ranges: Pointer<c_int>) -> Outcome<impl Iterator<Item = c_int>> {
    let triples = ranges
        .field::<[c_int; 3]>(0)
        .get_all(count::checked(count)?)?;
    let expand_one = |[first, last, stride]: [c_int; 3]| {
        let distance = i64::from(last) - i64::from(first);
        if stride == 0 || distance * i64::from(stride) < 0 {
            return Err(Class::Arg.because(format_args!(
                "a stride of {stride} does not lead from {first} to {last}"
            )));
        }
        let rank = move |step: i64| (i64::from(first) + step * i64::from(stride)) as c_int;
        Ok((0..=distance / i64::from(stride)).map(rank))
    };
    let expanded = triples.into_iter().map(expand_one);
    Ok(expanded.collect::<Outcome<Vec<_>>>()?.into_iter().flatten())
}

pub fn group_size(mpi: Mpi, group: usize, size: Pointer<c_int>) -> Outcome {
    size.set(mpi.group(group)?.size() as c_int)
}

pub fn group_rank(mpi: Mpi, group: usize, rank: Pointer<c_int>) -> Outcome {
    let group = mpi.group(group)?;
    rank.set(mpi.own_rank(&group).unwrap_or(UNDEFINED))
}

pub fn group_translate_ranks(
    mpi: Mpi,
    from: usize,
    count: c_int,
    ranks: Pointer<c_int>,
    to: usize,
    translated: Pointer<c_int>,
) -> Outcome {
    let from = mpi.group(from)?;
    let to = mpi.group(to)?;
    for index in 0..count::checked(count)? {
        let rank = match ranks.at(index).get()? {
            PROC_NULL => PROC_NULL,
            rank => to.rank_of(from.world_rank(rank)?).unwrap_or(UNDEFINED),
        };
        translated.at(index).set(rank)?;
    }
    Ok(())
}

pub fn group_compare(mpi: Mpi, first: usize, second: usize, result: Pointer<c_int>) -> Outcome {
    let first = mpi.group(first)?;
    let second = mpi.group(second)?;
    result.set(first.compare(&second))
}

pub fn group_incl(
    mpi: Mpi,
    group: usize,
    count: c_int,
    ranks: Pointer<c_int>,
    made: Pointer<usize>,
) -> Outcome {
    let group = mpi.group(group)?;
    register(
        mpi,
        subgroup(&group, ranks.get_all(count::checked(count)?)?)?,
        made,
    )
}

pub fn group_excl(
    mpi: Mpi,
    group: usize,
    count: c_int,
    ranks: Pointer<c_int>,
    made: Pointer<usize>,
) -> Outcome {
    let group = mpi.group(group)?;
    let excluded = subgroup(&group, ranks.get_all(count::checked(count)?)?)?;
    register(mpi, group.without(&excluded).collect(), made)
}

pub fn group_range_incl(
    mpi: Mpi,
    group: usize,
    count: c_int,
    ranges: Pointer<c_int>,
    made: Pointer<usize>,
) -> Outcome {
    let group = mpi.group(group)?;
    register(mpi, subgroup(&group, expand(count, ranges)?)?, made)
}

pub fn group_range_excl(
    mpi: Mpi,
    group: usize,
    count: c_int,
    ranges: Pointer<c_int>,
    made: Pointer<usize>,
) -> Outcome {
    let group = mpi.group(group)?;
    let excluded = subgroup(&group, expand(count, ranges)?)?;
    register(mpi, group.without(&excluded).collect(), made)
}

pub fn group_union(mpi: Mpi, first: usize, second: usize, made: Pointer<usize>) -> Outcome {
    let first = mpi.group(first)?;
    let second = mpi.group(second)?;
    let members = first.members().chain(second.without(&first));
    register(mpi, members.collect(), made)
}

pub fn group_intersection(mpi: Mpi, first: usize, second: usize, made: Pointer<usize>) -> Outcome {
    let first = mpi.group(first)?;
    let second = mpi.group(second)?;
    let members = first.members().filter(|&member| second.contains(member));
    register(mpi, members.collect(), made)
}

pub fn group_difference(mpi: Mpi, first: usize, second: usize, made: Pointer<usize>) -> Outcome {
    let first = mpi.group(first)?;
    let second = mpi.group(second)?;
    register(mpi, first.without(&second).collect(), made)
}

pub fn group_free(mpi: Mpi, group: Pointer<usize>) -> Outcome {
    let handle = group.get()?;
    // `MPI_GROUP_EMPTY` may be freed too, and is not in the table.
    mpi.group(handle)?;
    mpi.groups.remove(handle);
    group.set(GROUP_NULL)
}
