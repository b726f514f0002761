//! The functions on groups.

use std::collections::HashSet;
use std::ffi::c_int;
use std::rc::Rc;

use crate::constants::{GROUP_EMPTY, GROUP_NULL, PROC_NULL, UNDEFINED};
use crate::entry::functions;
use crate::failure::{self, Class, Outcome};
use crate::group::Group;
use crate::pointer::Pointer;
use crate::state::Mpi;

fn register(mpi: Mpi, group: Group, made: Pointer<usize>) -> Outcome {
    if group.size() == 0 {
        return made.set(GROUP_EMPTY);
    }
    made.set(mpi.groups.add(Rc::new(group)))
}

/// The members of `group` that `ranks` name, each once.
fn subgroup(group: &Group, count: c_int, ranks: Pointer<c_int>) -> Outcome<Group> {
    let subgroup = (0..failure::count(count)?)
        .map(|index| group.world_rank(ranks.at(index).get()?))
        .collect::<Outcome<Group>>()?;
    if subgroup.members().collect::<HashSet<_>>().len() < subgroup.size() {
        return Err(Class::Rank.because("a rank is named twice"));
    }
    Ok(subgroup)
}

functions!(
    fn MPI_Group_size(mpi: Mpi, group: usize, size: Pointer<c_int>) -> Outcome {
        size.set(mpi.group(group)?.size() as c_int)
    }

    fn MPI_Group_rank(mpi: Mpi, group: usize, rank: Pointer<c_int>) -> Outcome {
        let group = mpi.group(group)?;
        rank.set(mpi.own_rank(&group).unwrap_or(UNDEFINED))
    }

    fn MPI_Group_translate_ranks(
        mpi: Mpi,
        from: usize,
        count: c_int,
        ranks: Pointer<c_int>,
        to: usize,
        translated: Pointer<c_int>,
    ) -> Outcome {
        let from = mpi.group(from)?;
        let to = mpi.group(to)?;
        for index in 0..failure::count(count)? {
            let rank = match ranks.at(index).get()? {
                PROC_NULL => PROC_NULL,
                rank => to.rank_of(from.world_rank(rank)?).unwrap_or(UNDEFINED),
            };
            translated.at(index).set(rank)?;
        }
        Ok(())
    }

    fn MPI_Group_compare(mpi: Mpi, first: usize, second: usize, result: Pointer<c_int>) -> Outcome {
        let first = mpi.group(first)?;
        let second = mpi.group(second)?;
        result.set(first.compare(&second))
    }

    fn MPI_Group_incl(
        mpi: Mpi,
        group: usize,
        count: c_int,
        ranks: Pointer<c_int>,
        made: Pointer<usize>,
    ) -> Outcome {
        let group = mpi.group(group)?;
        register(mpi, subgroup(&group, count, ranks)?, made)
    }

    fn MPI_Group_excl(
        mpi: Mpi,
        group: usize,
        count: c_int,
        ranks: Pointer<c_int>,
        made: Pointer<usize>,
    ) -> Outcome {
        let group = mpi.group(group)?;
        let excluded = subgroup(&group, count, ranks)?;
        register(mpi, group.without(&excluded).collect(), made)
    }

    fn MPI_Group_union(mpi: Mpi, first: usize, second: usize, made: Pointer<usize>) -> Outcome {
        let first = mpi.group(first)?;
        let second = mpi.group(second)?;
        let members = first.members().chain(second.without(&first));
        register(mpi, members.collect(), made)
    }

    fn MPI_Group_intersection(
        mpi: Mpi,
        first: usize,
        second: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        let first = mpi.group(first)?;
        let second = mpi.group(second)?;
        let members = first.members().filter(|&member| second.contains(member));
        register(mpi, members.collect(), made)
    }

    fn MPI_Group_difference(
        mpi: Mpi,
        first: usize,
        second: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        let first = mpi.group(first)?;
        let second = mpi.group(second)?;
        register(mpi, first.without(&second).collect(), made)
    }

    fn MPI_Group_free(mpi: Mpi, group: Pointer<usize>) -> Outcome {
        let handle = group.get()?;
        // `MPI_GROUP_EMPTY` may be freed too, and is not in the table.
        mpi.group(handle)?;
        mpi.groups.remove(handle);
        group.set(GROUP_NULL)
    }
);
