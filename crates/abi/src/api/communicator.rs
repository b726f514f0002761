//! The functions on communicators.

use std::cell::Cell;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{Communicator, NonBlocking, RawSpanMut};

use super::point::checked_tag;
use super::{buffered, info};
use crate::attribute;
use crate::call::Mpi;
use crate::communicator::{Comm, Topology};
use crate::constants::{COMM_NULL, CONGRUENT, IDENT, INFO_NULL, UNDEFINED};
use crate::failure::{Class, Outcome};
use crate::group::Group;
use crate::identity::Identity;
use crate::pointer::Pointer;
use crate::request::{Pending, Role};

const COMM_TYPE_SHARED: c_int = 221;
const COMM_TYPE_HW_UNGUIDED: c_int = 222;
const COMM_TYPE_HW_GUIDED: c_int = 223;
const COMM_TYPE_RESOURCE_GUIDED: c_int = 224;

/// See [`Comm::twin`].
pub const FIRST_GROUP_TAG: u32 = 1 << 31;

pub fn register(mpi: Mpi, comm: Rc<Comm>) -> usize {
    let handle = mpi.comms.add(comm.clone());
    comm.publish(handle);
    handle
}

/// The child of `parent` that has the ranks of `all`. That of an intercommunicator needs some from each group.
fn child(
    mpi: Mpi,
    parent: &Comm,
    all: Arc<Communicator>,
    topology: Option<Rc<Topology>>,
) -> Outcome<Option<Rc<Comm>>> {
    if parent.inter.is_none() {
        return Ok(Some(parent.child(all, topology)));
    }
    let (local, remote): (Vec<u32>, Vec<u32>) = all
        .members()
        .iter()
        .partition(|&&it| parent.group().contains(it));
    mpi.between_calls(|engine| {
        let _lock = mpi.lock();
        (!remote.is_empty()).then(|| parent.inter_child(engine, all, [&local, &remote]))
    })
}

/// Splits `parent`, and gives the new handle. A rank with no colour takes part, and gets null.
pub fn split(
    mpi: Mpi,
    parent: &Comm,
    colour: Option<u64>,
    key: c_int,
    topology: Option<Topology>,
) -> Outcome<usize> {
    // The engine's keys have no sign.
    let key = key.abs_diff(c_int::MIN).into();
    let all = mpi.call(|engine| engine.split(parent.all(), colour.unwrap_or(u64::MAX), key))?;
    let child = child(mpi, parent, all, topology.map(Rc::new))?.filter(|_| colour.is_some());
    Ok(child.map_or(COMM_NULL, |child| register(mpi, child)))
}

/// Gives the ranks of `parent` a new communicator, with no attributes.
pub fn duplicate(mpi: Mpi, parent: &Comm, topology: Option<Rc<Topology>>) -> Outcome<usize> {
    let all = mpi.call(|engine| engine.duplicate(parent.all()))?;
    Ok(child(mpi, parent, all, topology)?.map_or(COMM_NULL, |child| register(mpi, child)))
}

fn inherit_attributes(mpi: Mpi, parent: usize, handle: usize, made: Pointer<usize>) -> Outcome {
    made.set(handle)?;
    attribute::copy_all(mpi, parent, made, comm_free)
}

pub fn comm_rank(comm: usize, rank: Pointer<c_int>) -> Outcome {
    rank.set(Identity::read(comm, |identity| identity.rank)? as c_int)
}

pub fn comm_size(comm: usize, size: Pointer<c_int>) -> Outcome {
    size.set(Identity::read(comm, |identity| identity.size)? as c_int)
}

pub fn comm_group(mpi: Mpi, comm: usize, group: Pointer<usize>) -> Outcome {
    group.set(mpi.groups.add(mpi.comm(comm)?.group().clone()))
}

pub fn comm_compare(mpi: Mpi, first: usize, second: usize, result: Pointer<c_int>) -> Outcome {
    let (one, other) = (mpi.comm(first)?, mpi.comm(second)?);
    let mut of_groups = one.group().compare(other.group());
    if one.inter.is_some() || other.inter.is_some() {
        // The standard's results rise from identical to unequal.
        of_groups = of_groups.max(one.remote_group().compare(&other.remote_group()));
    }
    let is_congruent = of_groups == IDENT && first != second;
    result.set(if is_congruent { CONGRUENT } else { of_groups })
}

pub fn comm_test_inter(mpi: Mpi, comm: usize, flag: Pointer<c_int>) -> Outcome {
    flag.set(mpi.comm(comm)?.inter.is_some().into())
}

/// No process of rmpi has been spawned.
pub fn comm_get_parent(_mpi: Mpi, parent: Pointer<usize>) -> Outcome {
    parent.set(COMM_NULL)
}

pub fn comm_dup(mpi: Mpi, comm: usize, made: Pointer<usize>) -> Outcome {
    comm_dup_with_info(mpi, comm, INFO_NULL, made)
}

pub fn comm_dup_with_info(mpi: Mpi, comm: usize, hints: usize, made: Pointer<usize>) -> Outcome {
    let parent = mpi.comm(comm)?;
    info::check_hints(hints)?;
    let handle = duplicate(mpi, &parent, parent.topology.clone())?;
    inherit_attributes(mpi, comm, handle, made)
}

pub fn comm_idup(mpi: Mpi, comm: usize, made: Pointer<usize>, request: Pointer<usize>) -> Outcome {
    comm_idup_with_info(mpi, comm, INFO_NULL, made, request)
}

/// The new handle has its attributes at once, and its own context when the request is completed.
pub fn comm_idup_with_info(
    mpi: Mpi,
    comm: usize,
    hints: usize,
    made: Pointer<usize>,
    request: Pointer<usize>,
) -> Outcome {
    let parent = mpi.comm(comm)?;
    info::check_hints(hints)?;
    mpi.issue(request, || {
        let stand_in = parent.stand_in();
        let handle = register(mpi, stand_in.clone());
        inherit_attributes(mpi, comm, handle, made)?;
        let context = Rc::new(Cell::new(0));
        // SAFETY: the request keeps the number, and reads it only when the engine has done with it.
        let span = unsafe { RawSpanMut::new(context.as_ptr().cast(), size_of::<u64>()) };
        let (proposal, started) = mpi.call(|engine| {
            let proposal = engine.propose_context()?;
            context.set(proposal);
            let started = engine.agree_on_context::<NonBlocking>(parent.all(), span)?;
            Ok((proposal, started))
        })?;
        let pending = Pending::new(started, Role::Collective, parent.clone());
        Ok(pending.finishing(move || {
            let all =
                mpi.call(|engine| engine.open_duplicate(stand_in.all(), proposal, context.get()))?;
            if let Some(child) = child(mpi, &stand_in, all, None)? {
                // Holding `stand_in` keeps the handle, even if the program has freed it.
                mpi.comms
                    .with(handle, |entry| *entry = stand_in.moved_to(&child));
            }
            Ok(())
        }))
    })
}

pub fn comm_split(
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
    made.set(split(mpi, &parent, color.try_into().ok(), key, None)?)
}

/// The only hardware that it splits by is the node. For any other the standard allows `MPI_COMM_NULL`.
pub fn comm_split_type(
    mpi: Mpi,
    comm: usize,
    kind: c_int,
    key: c_int,
    hints: usize,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.comm(comm)?;
    let is_by_node = match kind {
        COMM_TYPE_SHARED => true,
        COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED => {
            info::hint(hints, "mpi_hw_resource_type")?.is_some_and(|it| it == b"mpi_shared_memory")
        }
        COMM_TYPE_HW_UNGUIDED | UNDEFINED => false,
        _ => return Err(Class::Arg.because(format_args!("{kind} is no type of split"))),
    };
    let node = mpi.call(|engine| Ok(engine.node()))?;
    made.set(split(mpi, &parent, is_by_node.then_some(node), key, None)?)
}

fn subgroup(mpi: Mpi, parent: &Comm, group: usize) -> Outcome<Rc<Group>> {
    let group = mpi.group(group)?;
    if !group.is_subset(parent.group()) {
        return Err(Class::Group.because("the group is not a part of the communicator"));
    }
    Ok(group)
}

pub fn comm_create(mpi: Mpi, comm: usize, group: usize, made: Pointer<usize>) -> Outcome {
    let parent = mpi.comm(comm)?;
    let group = subgroup(mpi, &parent, group)?;
    // Ranks of an intracommunicator may pass different groups. Those are disjoint, so a first member identifies each.
    let first = if parent.inter.is_some() {
        Some(0)
    } else {
        group.members().next()
    };
    let key = mpi.own_rank(&group);
    let colour = key.and(first).map(u64::from);
    made.set(split(mpi, &parent, colour, key.unwrap_or(0), None)?)
}

pub fn comm_create_group(
    mpi: Mpi,
    comm: usize,
    group: usize,
    tag: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    let group = subgroup(mpi, &parent, group)?;
    let tag = FIRST_GROUP_TAG + checked_tag(tag)?;
    let ranks = group.members().filter_map(|it| parent.group().rank_of(it));
    let ranks: Vec<usize> = ranks.map(|rank| rank as usize).collect();
    let twin = parent.twin();
    let inner = mpi.call(|engine| engine.subgroup(twin, tag, &ranks))?;
    made.set(inner.map_or(COMM_NULL, |inner| register(mpi, parent.child(inner, None))))
}

pub fn comm_set_info(mpi: Mpi, comm: usize, hints: usize) -> Outcome {
    mpi.comm(comm)?;
    info::check_hints(hints)
}

/// It gives the hints in use, which are none.
pub fn comm_get_info(mpi: Mpi, comm: usize, made: Pointer<usize>) -> Outcome {
    mpi.comm(comm)?;
    info::info_create(made)
}

pub fn comm_free(mpi: Mpi, comm: Pointer<usize>) -> Outcome {
    let handle = comm.get()?;
    let Some(freed) = mpi.comms.get(handle).filter(|_| !mpi.is_retired(handle)) else {
        return Err(Class::Comm.because("this is no communicator that can be freed"));
    };
    attribute::delete_all(mpi, handle).map_err(|it| it.to(freed.recipient()))?;
    buffered::abandon(mpi, handle);
    drop(freed);
    mpi.retire(handle);
    comm.set(COMM_NULL)
}
