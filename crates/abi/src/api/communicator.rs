//! The functions on communicators and their error handlers.

use std::ffi::c_int;
use std::ops::RangeInclusive;

use crate::constants::{
    COMM_NULL, CONGRUENT, ERRHANDLER_NULL, ERRORS_ARE_FATAL, ERRORS_RETURN, IDENT, UNDEFINED,
};
use crate::entry::functions;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::state::Mpi;

const COMM_TYPE_SHARED: c_int = 221;
const TAG_UB: c_int = 501;
/// The standard's other predefined attributes, which rmpi leaves unset.
const UNSET_KEYS: RangeInclusive<c_int> = 502..=507;

fn check_handler(handler: usize) -> Outcome {
    if !(ERRORS_ARE_FATAL..=ERRORS_RETURN).contains(&handler) {
        return Err(Class::Arg.because("this is no predefined error handler"));
    }
    Ok(())
}

functions!(
    #[errors_to(comm)]
    fn MPI_Comm_rank(mpi: Mpi, comm: usize, rank: Pointer<c_int>) -> Outcome {
        rank.set(mpi.comm(comm)?.inner.rank() as c_int)
    }

    #[errors_to(comm)]
    fn MPI_Comm_size(mpi: Mpi, comm: usize, size: Pointer<c_int>) -> Outcome {
        size.set(mpi.comm(comm)?.inner.size() as c_int)
    }

    #[errors_to(comm)]
    fn MPI_Comm_dup(mpi: Mpi, comm: usize, made: Pointer<usize>) -> Outcome {
        let parent = mpi.comm(comm)?;
        let inner = mpi.call(|engine| engine.duplicate(&parent.inner))?;
        made.set(mpi.comms.add(parent.child(inner, parent.cart.clone())))
    }

    #[errors_to(comm)]
    fn MPI_Comm_split(
        mpi: Mpi,
        comm: usize,
        color: c_int,
        key: c_int,
        made: Pointer<usize>,
    ) -> Outcome {
        if color < 0 && color != UNDEFINED {
            return Err(Class::Arg.because(format_args!("the color is {color}")));
        }
        let parent = mpi.comm(comm)?;
        made.set(mpi.split(&parent, color.try_into().ok(), key, None)?)
    }

    #[errors_to(comm)]
    fn MPI_Comm_split_type(
        mpi: Mpi,
        comm: usize,
        kind: c_int,
        key: c_int,
        _info: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        if kind != COMM_TYPE_SHARED && kind != UNDEFINED {
            return Err(Class::Arg.because("only MPI_COMM_TYPE_SHARED is implemented"));
        }
        let node = mpi.call(|engine| Ok(engine.node()))?;
        let colour = (kind != UNDEFINED).then_some(node);
        let parent = mpi.comm(comm)?;
        made.set(mpi.split(&parent, colour, key, None)?)
    }

    #[errors_to(comm)]
    fn MPI_Comm_create(mpi: Mpi, comm: usize, group: usize, made: Pointer<usize>) -> Outcome {
        let parent = mpi.comm(comm)?;
        let group = mpi.group(group)?;
        if !group.is_subset(parent.group()) {
            return Err(Class::Group.because("the group is not a part of the communicator"));
        }
        // Ranks may pass different groups. Those are disjoint, so a first member identifies each.
        let key = mpi.own_rank(&group);
        let colour = key.and(group.members().next()).map(u64::from);
        made.set(mpi.split(&parent, colour, key.unwrap_or(0), None)?)
    }

    #[errors_to(first)]
    fn MPI_Comm_compare(mpi: Mpi, first: usize, second: usize, result: Pointer<c_int>) -> Outcome {
        let of_groups = mpi.comm(first)?.group().compare(mpi.comm(second)?.group());
        let is_congruent = of_groups == IDENT && first != second;
        result.set(if is_congruent { CONGRUENT } else { of_groups })
    }

    fn MPI_Comm_free(mpi: Mpi, comm: Pointer<usize>) -> Outcome {
        if mpi.comms.remove(comm.get()?).is_none() {
            return Err(Class::Comm.because("this is no communicator that can be freed"));
        }
        comm.set(COMM_NULL)
    }

    #[errors_to(comm)]
    fn MPI_Comm_get_attr(
        mpi: Mpi,
        comm: usize,
        key: c_int,
        value: Pointer<&'static c_int>,
        flag: Pointer<c_int>,
    ) -> Outcome {
        mpi.comm(comm)?;
        if key == TAG_UB {
            value.set(&c_int::MAX)?;
            flag.set(1)
        } else if UNSET_KEYS.contains(&key) {
            flag.set(0)
        } else {
            Err(Class::Keyval.because(format_args!("{key} is no attribute key")))
        }
    }

    #[errors_to(comm)]
    fn MPI_Comm_group(mpi: Mpi, comm: usize, group: Pointer<usize>) -> Outcome {
        group.set(mpi.groups.add(mpi.comm(comm)?.group().clone()))
    }

    #[errors_to(comm)]
    fn MPI_Comm_set_errhandler(mpi: Mpi, comm: usize, handler: usize) -> Outcome {
        let comm = mpi.comm(comm)?;
        check_handler(handler)?;
        comm.chosen_handler.set(Some(handler));
        Ok(())
    }

    #[errors_to(comm)]
    fn MPI_Comm_get_errhandler(mpi: Mpi, comm: usize, handler: Pointer<usize>) -> Outcome {
        handler.set(mpi.comm(comm)?.handler())
    }

    fn MPI_Errhandler_free(_mpi: Mpi, handler: Pointer<usize>) -> Outcome {
        check_handler(handler.get()?)?;
        handler.set(ERRHANDLER_NULL)
    }
);
