//! Making and freeing windows, and what can be asked about them.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Flavor, RawSpanMut};

use super::attribute::{Win, get_attr};
use super::info::{self, Info};
use crate::buffer::Address;
use crate::call::Mpi;
use crate::constants::{ERRORS_ARE_FATAL, PROC_NULL, WIN_NULL};
use crate::count::Counts;
use crate::failure::{Class, Outcome};
use crate::identity::Identity;
use crate::pointer::Pointer;
use crate::window::{Epoch, Window};
use crate::{attribute, kernels};

const FLAVOR_CREATE: c_int = 311;
const FLAVOR_ALLOCATE: c_int = 312;
const FLAVOR_DYNAMIC: c_int = 313;
const FLAVOR_SHARED: c_int = 314;
const UNIFIED: c_int = 321;

const BASE: c_int = 601;
const DISP_UNIT: c_int = 602;
const SIZE: c_int = 603;
const CREATE_FLAVOR: c_int = 604;
const MODEL: c_int = 605;

/// What rmpi provides, whatever the program has hinted.
const HINTS_IN_USE: [(&str, &str); 6] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
    ("alloc_shared_noncontig", "false"),
];

fn checked_size(size: i64) -> Outcome<usize> {
    usize::try_from(size).map_err(|_| Class::Size.because(format_args!("the size is {size}")))
}

fn checked_memory(base: Address, size: i64) -> Outcome<RawSpanMut> {
    match checked_size(size)? {
        1.. if base.as_ptr().is_null() => Err(Class::Base.because("the memory is null")),
        bytes => Ok(base.span(0, bytes)),
    }
}

/// Makes a window, and gives the address of this rank's memory.
fn create(
    mpi: Mpi,
    flavor: Flavor,
    unit: i64,
    hints: usize,
    comm: usize,
    made: Pointer<usize>,
) -> Outcome<*mut u8> {
    let parent = mpi.intracomm(comm)?;
    info::check_hints(hints)?;
    made.set(WIN_NULL)?;
    if unit <= 0 {
        return Err(Class::Disp.because(format_args!("the displacement unit is {unit}")));
    }
    kernels::prepare(mpi.predefined_types());
    let created = mpi.call(|engine| {
        engine.create_window(&parent.inner, flavor, (None, unit as usize), kernels::find)
    });
    let created = created.map_err(|it| it.reclassed(Class::NoMem))?;
    let (base, flavor) = match flavor {
        Flavor::Given(memory) => (memory.as_ptr(), FLAVOR_CREATE),
        Flavor::Dynamic => (std::ptr::null_mut(), FLAVOR_DYNAMIC),
        Flavor::Adjacent(_) => (created.memory.as_ptr(), FLAVOR_SHARED),
        _ => (created.memory.as_ptr(), FLAVOR_ALLOCATE),
    };
    let comm = parent.child(created.comm, None);
    comm.identity.set_handler(ERRORS_ARE_FATAL);
    let handle = mpi.windows.add(Rc::new(Window {
        id: created.id,
        shortcut: created.shortcut,
        comm: comm.clone(),
        base,
        size: created.memory.len() as i64,
        unit: unit.try_into().unwrap_or(c_int::MAX),
        flavor,
        _mapping: created.mapping,
        epoch: Cell::new(Epoch::None),
        last_locked: Cell::new(None),
        targets: RefCell::default(),
        exposure: RefCell::default(),
        kept_types: RefCell::default(),
    }));
    comm.publish(handle);
    made.set(handle).map(|()| base)
}

pub fn win_create(
    mpi: Mpi,
    base: Address,
    size: i64,
    unit: i64,
    hints: usize,
    comm: usize,
    made: Pointer<usize>,
) -> Outcome {
    create(
        mpi,
        Flavor::Given(checked_memory(base, size)?),
        unit,
        hints,
        comm,
        made,
    )
    .map(drop)
}

pub fn win_create_dynamic(mpi: Mpi, hints: usize, comm: usize, made: Pointer<usize>) -> Outcome {
    create(mpi, Flavor::Dynamic, 1, hints, comm, made).map(drop)
}

pub fn win_allocate(
    mpi: Mpi,
    size: i64,
    unit: i64,
    hints: usize,
    comm: usize,
    base: Pointer<*mut u8>,
    made: Pointer<usize>,
) -> Outcome {
    base.set(create(
        mpi,
        Flavor::Allocated(checked_size(size)?),
        unit,
        hints,
        comm,
        made,
    )?)
}

pub fn win_allocate_shared(
    mpi: Mpi,
    size: i64,
    unit: i64,
    hints: usize,
    comm: usize,
    base: Pointer<*mut u8>,
    made: Pointer<usize>,
) -> Outcome {
    let ranks = &mpi.intracomm(comm)?.inner;
    if ranks.neighbours().len() < ranks.size() {
        let reason = "the ranks do not all share memory; split them with MPI_Comm_split_type, and keep shm among the transports";
        return Err(Class::RmaShared.because(reason));
    }
    base.set(create(
        mpi,
        Flavor::Adjacent(checked_size(size)?),
        unit,
        hints,
        comm,
        made,
    )?)
}

/// Memory that this rank cannot reach counts as empty.
pub fn win_shared_query(
    mpi: Mpi,
    win: usize,
    rank: c_int,
    size: Pointer<i64>,
    unit: Counts,
    base: Pointer<*mut u8>,
) -> Outcome {
    let window = mpi.window(win)?;
    if window.flavor == FLAVOR_DYNAMIC {
        return Err(Class::RmaFlavor.because("the window is dynamic"));
    }
    let ranks = match rank {
        PROC_NULL => 0..window.comm.inner.size(),
        _ => window.comm.checked_rank(rank).map(|it| it..it + 1)?,
    };
    let found = mpi.between_calls(|engine| {
        let mapped = ranks.filter_map(|rank| engine.window_memory(window.id, rank));
        mapped.min_by_key(|(memory, _)| memory.is_empty())
    })?;
    size.set(found.map_or(0, |(memory, _)| memory.len() as i64))?;
    unit.set(Some(found.map_or(1, |(_, unit)| unit)))?;
    base.set(found.map_or(std::ptr::null_mut(), |(memory, _)| memory.as_ptr()))
}

fn dynamic(mpi: Mpi, win: usize) -> Outcome<Rc<Window>> {
    let window = Some(mpi.window(win)?).filter(|it| it.flavor == FLAVOR_DYNAMIC);
    window.ok_or_else(|| Class::RmaFlavor.because("the window is not from MPI_Win_create_dynamic"))
}

pub fn win_attach(mpi: Mpi, win: usize, base: Address, size: i64) -> Outcome {
    let (window, memory) = (dynamic(mpi, win)?, checked_memory(base, size)?);
    mpi.call(|engine| engine.attach(window.id, memory))
        .map_err(|it| it.reclassed(Class::RmaAttach))
}

pub fn win_detach(mpi: Mpi, win: usize, base: Address) -> Outcome {
    let window = dynamic(mpi, win)?;
    mpi.call(|engine| engine.detach_memory(window.id, base.as_ptr().addr()))
        .map_err(|it| it.reclassed(Class::RmaAttach))
}

pub fn win_free(mpi: Mpi, win: Pointer<usize>) -> Outcome {
    let handle = win.get()?;
    let window = mpi.window(handle)?;
    let free = || {
        window.check_no_epoch()?;
        window.check_not_posted()?;
        attribute::delete_all(mpi, handle)?;
        mpi.call(|engine| {
            engine.last_fence(window.id)?;
            engine.close_window(window.id);
            Ok(())
        })
    };
    free().map_err(|it| it.to(window.comm.recipient()))?;
    Identity::withdraw(handle);
    mpi.attributes.borrow_mut().forget(handle);
    mpi.windows.remove(handle);
    win.set(WIN_NULL)
}

pub fn win_get_attr(
    mpi: Mpi,
    win: usize,
    key: c_int,
    value: Address,
    flag: Pointer<c_int>,
) -> Outcome {
    let window = mpi.window(win)?;
    let predefined: *const u8 = match key {
        BASE => window.base,
        SIZE => (&raw const window.size).cast(),
        DISP_UNIT => (&raw const window.unit).cast(),
        CREATE_FLAVOR => (&raw const window.flavor).cast(),
        MODEL => std::ptr::from_ref::<c_int>(&UNIFIED).cast(),
        _ => return get_attr(mpi, win, key, value.into(), flag, Win),
    };
    Pointer::from(value).set(predefined)?;
    flag.set(1)
}

pub fn win_get_group(mpi: Mpi, win: usize, group: Pointer<usize>) -> Outcome {
    group.set(mpi.groups.add(mpi.window(win)?.comm.group().clone()))
}

pub fn win_set_info(mpi: Mpi, win: usize, hints: usize) -> Outcome {
    mpi.window(win)?;
    info::check_hints(hints)
}

pub fn win_get_info(mpi: Mpi, win: usize, made: Pointer<usize>) -> Outcome {
    mpi.window(win)?;
    let mut hints = Info::default();
    HINTS_IN_USE
        .into_iter()
        .for_each(|(key, value)| hints.put(key, value));
    info::register(hints, made)
}
