//! Groups, which are lists of world ranks.

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::rc::Rc;

use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::state::{Mpi, State};
use crate::{PROC_NULL, UNDEFINED};

const GROUP_NULL: usize = 0x108;
const GROUP_EMPTY: usize = 0x109;
const IDENT: c_int = 201;
const SIMILAR: c_int = 203;
const UNEQUAL: c_int = 204;

impl State {
    pub fn group(&self, handle: usize) -> Outcome<Rc<[u32]>> {
        let empty = || (handle == GROUP_EMPTY).then(Rc::default);
        self.groups
            .get(handle)
            .or_else(empty)
            .ok_or_else(|| Class::Group.because(format_args!("{handle:#x} is no group")))
    }
}

pub fn own_rank(mpi: Mpi, members: &[u32]) -> c_int {
    members
        .iter()
        .position(|&member| member as usize == mpi.world.inner.rank())
        .map_or(UNDEFINED, |rank| rank as c_int)
}

pub fn without(members: &[u32], others: &[u32]) -> Vec<u32> {
    let others: HashSet<&u32> = others.iter().collect();
    members
        .iter()
        .filter(|member| !others.contains(member))
        .copied()
        .collect()
}

pub fn compare(first: &[u32], second: &[u32]) -> c_int {
    match first == second {
        true => IDENT,
        false if first.len() == second.len() && without(first, second).is_empty() => SIMILAR,
        false => UNEQUAL,
    }
}

fn make(mpi: Mpi, members: Vec<u32>, made: Pointer<usize>) -> Outcome {
    made.set(if members.is_empty() {
        GROUP_EMPTY
    } else {
        mpi.groups.add(members.into())
    })
}

fn member(members: &[u32], rank: c_int) -> Outcome<u32> {
    members
        .get(rank as usize)
        .copied()
        .ok_or_else(|| Class::Rank.because(format_args!("there is no rank {rank} in the group")))
}

/// The members that `ranks` name, each once.
fn pick(members: &[u32], count: c_int, ranks: Pointer<c_int>) -> Outcome<Vec<u32>> {
    let picked = ranks
        .get_all(failure::count(count)?)?
        .into_iter()
        .map(|rank| member(members, rank))
        .collect::<Outcome<Vec<u32>>>()?;
    if picked.iter().collect::<HashSet<_>>().len() == picked.len() {
        Ok(picked)
    } else {
        Err(Class::Rank.because("a rank is named twice"))
    }
}

functions! { mpi;
    fn MPI_Group_size(group: usize, size: Pointer<c_int>) {
        size.set(mpi.group(group)?.len() as c_int)
    }

    fn MPI_Group_rank(group: usize, rank: Pointer<c_int>) {
        rank.set(own_rank(mpi, &mpi.group(group)?))
    }

    fn MPI_Group_translate_ranks(from: usize, count: c_int, ranks: Pointer<c_int>, to: usize, translated: Pointer<c_int>) {
        let (from, to): (_, HashMap<u32, c_int>) = (mpi.group(from)?, mpi.group(to)?.iter().copied().zip(0..).collect());
        (0..failure::count(count)?).try_for_each(|index| translated.at(index).set(match ranks.at(index).get()? {
            PROC_NULL => PROC_NULL,
            rank => to.get(&member(&from, rank)?).copied().unwrap_or(UNDEFINED),
        }))
    }

    fn MPI_Group_compare(first: usize, second: usize, result: Pointer<c_int>) {
        result.set(compare(&mpi.group(first)?, &mpi.group(second)?))
    }

    fn MPI_Group_incl(group: usize, count: c_int, ranks: Pointer<c_int>, made: Pointer<usize>) {
        make(mpi, pick(&mpi.group(group)?, count, ranks)?, made)
    }

    fn MPI_Group_excl(group: usize, count: c_int, ranks: Pointer<c_int>, made: Pointer<usize>) {
        let members = mpi.group(group)?;
        make(mpi, without(&members, &pick(&members, count, ranks)?), made)
    }

    fn MPI_Group_union(first: usize, second: usize, made: Pointer<usize>) {
        let first = mpi.group(first)?;
        make(mpi, [&first[..], &without(&mpi.group(second)?, &first)].concat(), made)
    }

    fn MPI_Group_intersection(first: usize, second: usize, made: Pointer<usize>) {
        let first = mpi.group(first)?;
        make(mpi, without(&first, &without(&first, &mpi.group(second)?)), made)
    }

    fn MPI_Group_difference(first: usize, second: usize, made: Pointer<usize>) {
        make(mpi, without(&mpi.group(first)?, &mpi.group(second)?), made)
    }

    fn MPI_Group_free(group: Pointer<usize>) {
        mpi.group(group.get()?)?;
        mpi.groups.remove(group.get()?);
        group.set(GROUP_NULL)
    }
}
