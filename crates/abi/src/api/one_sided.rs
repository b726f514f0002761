//! Puts, gets and accumulates.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{
    Access, Action, RawSpanMut, RecvBuffer, Request, SendBuffer, Shape, Shortcut, Update,
};

use crate::buffer::{Address, Buffer, Elements, too_large};
use crate::call::Mpi;
use crate::constants::{BYTE, NO_OP, OP_NULL, PROC_NULL, REPLACE};
use crate::datatype::Type;
use crate::failure::{Class, Failure, Outcome};
use crate::overlap::{addresses, overlap};
use crate::pointer::Pointer;
use crate::reduction::no_operation;
use crate::request::{FINISHED_SEND, Pending, Role};
use crate::scratch::Scratch;
use crate::state::type_for_count;
use crate::window::{Epoch, Notice, Window, not_locked};
use crate::{count, kernels, operation};

/// The arguments that describe elements in another rank's window, unchecked.
#[derive(Clone, Copy)]
pub struct Place {
    rank: c_int,
    displacement: i64,
    count: i64,
    datatype: usize,
}

impl<Count: Into<i64>> From<(c_int, i64, Count, usize)> for Place {
    #[inline(always)]
    fn from((rank, displacement, count, datatype): (c_int, i64, Count, usize)) -> Self {
        Self {
            rank,
            displacement,
            count: count.into(),
            datatype,
        }
    }
}

/// The same, checked.
struct Target {
    window: Rc<Window>,
    /// Absent for `MPI_PROC_NULL`.
    rank: Option<usize>,
    displacement: isize,
    bytes: usize,
    /// Absent if the bytes are one block.
    elements: Option<(Rc<Type>, usize)>,
}

impl Target {
    #[inline(always)]
    fn new(mpi: Mpi, place: Place, win: usize) -> Outcome<Self> {
        let (window, count) = (mpi.window(win)?, count::checked(place.count)?);
        let (size, elements) = match mpi.dense_size(place.datatype) {
            Some(size) => (size, None),
            None => {
                let datatype = mpi.committed(type_for_count(place.datatype, count))?;
                (
                    datatype.size(),
                    (!datatype.is_dense()).then_some((datatype, count)),
                )
            }
        };
        let bytes = size
            .checked_mul(count)
            .filter(|&it| isize::try_from(it).is_ok());
        Ok(Self {
            rank: (place.rank != PROC_NULL)
                .then(|| window.comm.checked_rank(place.rank))
                .transpose()?,
            window,
            displacement: place.displacement as isize,
            bytes: bytes.ok_or_else(too_large)?,
            elements,
        })
    }

    /// Starts `action`, with a `request` or without. `result_type` is what that unpacks by.
    #[inline(always)]
    fn access(
        self,
        mpi: Mpi,
        action: Action,
        result_type: Option<Rc<Type>>,
        request: Option<Pointer<usize>>,
    ) -> Outcome {
        request.map_or(Ok(()), |it| it.set(FINISHED_SEND))?;
        let (window, Some(rank)) = (&*self.window, self.rank) else {
            return Ok(());
        };
        let needs_lock = match window.epoch.get() {
            Epoch::Fence | Epoch::AllLocked => false,
            Epoch::Locks(_) => true,
            Epoch::Started { .. } | Epoch::None => await_post(mpi, window, rank).map(|()| false)?,
        };
        let shape = self.elements.as_ref().map_or(Shape::Block, |(it, count)| {
            Shape::Elements(&it.layout, *count)
        });
        let access = Access {
            rank,
            displacement: self.displacement,
            shape,
            action,
        };
        let started = mpi.call(
            #[inline(always)]
            |engine| match request {
                _ if needs_lock && !engine.is_locked(window.id, rank) => Ok(None),
                Some(_) => engine.start_access(window.id, &access).map(Some),
                None => engine
                    .access(window.id, &access)
                    .map(|()| Some(Request::Done)),
            },
        );
        let started = started.map_err(|it| it.reclassed(Class::RmaRange))?;
        if let Some(datatype) = result_type {
            window
                .kept_types
                .borrow_mut()
                .insert(Rc::as_ptr(&datatype), datatype);
        }
        match (started.ok_or_else(|| not_locked(rank))?, request) {
            (Request::Done, _) | (_, None) => Ok(()),
            (started, Some(request)) => request.set(mpi.requests.add(Pending::new(
                started,
                Role::Send,
                window.comm.clone(),
            ))),
        }
    }
}

/// Waits until `rank` has posted, if `MPI_Win_start` has named it. The notice stays, for other threads to see.
#[inline(never)]
fn await_post(mpi: Mpi, window: &Window, rank: usize) -> Outcome {
    let has_posted = window.targets.borrow().get(&rank).copied().ok_or_else(|| {
        Class::RmaSync.because(format_args!(
            "no epoch is open on the window of rank {rank}; call MPI_Win_fence, MPI_Win_start or MPI_Win_lock first"
        ))
    })?;
    if !has_posted {
        mpi.call(|engine| engine.probe(&window.comm.inner, Notice::Posted.from(rank)))?;
        window
            .targets
            .borrow_mut()
            .entry(rank)
            .and_modify(|it| *it = true);
    }
    Ok(())
}

/// Checks that so many `bytes` fit the `room` of their `destination`.
#[inline(always)]
fn check_room(bytes: usize, room: usize, destination: &str) -> Outcome {
    #[cold]
    fn truncated(bytes: usize, room: usize, destination: &str) -> Failure {
        Class::Truncate.because(format_args!("{bytes} bytes do not fit the {room} that the {destination}'s count and datatype describe"))
    }
    if bytes <= room {
        Ok(())
    } else {
        Err(truncated(bytes, room, destination))
    }
}

#[inline(never)]
fn start_put(
    mpi: Mpi,
    origin: Elements,
    place: Place,
    win: usize,
    request: Option<Pointer<usize>>,
) -> Outcome {
    let (target, origin) = (Target::new(mpi, place, win)?, mpi.buffer(origin)?);
    check_room(origin.data.len(), target.bytes, "target")?;
    target.access(mpi, Action::Put(origin.data.readable()), None, request)
}

#[inline(never)]
fn start_get(
    mpi: Mpi,
    origin: Elements,
    place: Place,
    win: usize,
    request: Option<Pointer<usize>>,
) -> Outcome {
    let (target, origin) = (Target::new(mpi, place, win)?, mpi.buffer(origin)?);
    check_room(target.bytes, origin.data.len(), "origin")?;
    let action = Action::Get(origin.data.part(0..target.bytes));
    target.access(mpi, action, origin.datatype, request)
}

/// The predefined type that all of `datatype` consists of.
#[inline(always)]
fn basic_type(mpi: Mpi, datatype: usize) -> Outcome<usize> {
    if mpi.predefined_type(datatype).is_some() {
        return Ok(datatype);
    }
    let basic = mpi.committed(datatype)?.basic;
    basic.ok_or_else(|| {
        mpi.wrong_type(
            datatype,
            "is not made of one predefined type, as an accumulate needs",
        )
    })
}

#[inline(never)]
fn start_update(
    mpi: Mpi,
    origin: Elements,
    result: Option<Elements>,
    mut place: Place,
    op: usize,
    win: usize,
    request: Option<Pointer<usize>>,
) -> Outcome {
    let mut target = Target::new(mpi, place, win)?;
    if target.bytes == 0 {
        return target.access(mpi, Action::Get(RecvBuffer::EMPTY), None, request);
    }
    let basic = basic_type(mpi, place.datatype)?;
    let (size, bytes) = mpi
        .predefined_type(basic)
        .map_or((0, 0), |it| (it.size(), kernels::element_bytes(it)));
    let code = kernels::code(op, basic);
    let update = match op {
        REPLACE => Update::Replace(bytes as u8),
        NO_OP => Update::Fetch(bytes as u8),
        _ => {
            let reducer = (OP_NULL..REPLACE)
                .contains(&op)
                .then(|| kernels::find(code))
                .flatten();
            Update::Reduce(code, reducer.ok_or_else(|| no_update(mpi, op, basic))?)
        }
    };
    let buffer = |elements: Option<Elements>| match elements {
        None => Ok(Buffer::of_bytes(RawSpanMut::EMPTY)),
        Some(it) if size != bytes => {
            mpi.buffer((it.address, padded_bytes(mpi, it.count, it.datatype)?, BYTE).into())
        }
        Some(it) if it.count == 0 || is_made_of(mpi, it.datatype, basic)? => mpi.buffer(it),
        Some(it) => Err(mpi.wrong_type(
            it.datatype,
            &format!("is not made of the target's {}", mpi.type_name(basic)),
        )),
    };
    if size != bytes {
        (place.count, place.datatype) = (padded_bytes(mpi, place.count, place.datatype)?, BYTE);
        target = Target::new(mpi, place, win)?;
    }
    let (operand, old) = (
        buffer(Some(origin).filter(|_| op != NO_OP))?,
        buffer(result)?,
    );
    check_room(operand.data.len(), target.bytes, "target")?;
    if result.is_some() {
        check_room(target.bytes, old.data.len(), "result")?;
        if op != NO_OP && operand.data.len() < target.bytes {
            return Err(Class::Count
                .because("the origin has fewer elements than the target; pass the same number"));
        }
    }
    // The old values would overwrite the operand.
    let copy = operand
        .may_overlap(&old)
        .then(|| Scratch::new(operand.data.len()))
        .transpose()?;
    let operand = copy.as_ref().map_or(operand.data.readable(), |copy| {
        operand.data.readable().pack(0, copy.bytes);
        copy.bytes.span().into()
    });
    let result = old.data.part(0..target.bytes.min(old.data.len()));
    target.access(
        mpi,
        Action::Update {
            update,
            operand,
            result,
        },
        old.datatype,
        request,
    )
}

/// Types that are one number under two names count as the same.
#[inline(always)]
fn is_made_of(mpi: Mpi, datatype: usize, basic: usize) -> Outcome<bool> {
    let own = basic_type(mpi, datatype)?;
    let element = |handle: usize| mpi.predefined_type(handle)?.element;
    Ok(own == basic || element(own).is_some() && element(own) == element(basic))
}

/// `MPI_SHORT_INT` has a gap, and an update needs each element in one block. So it takes the gap too.
#[cold]
fn padded_bytes(mpi: Mpi, count: i64, datatype: usize) -> Outcome<i64> {
    let predefined = mpi
        .predefined_type(datatype)
        .filter(|it| it.size() != kernels::element_bytes(it));
    let refusal = || {
        mpi.wrong_type(
            datatype,
            "cannot be accumulated with MPI_SHORT_INT; pass that type itself for all buffers",
        )
    };
    Ok(count.saturating_mul(predefined.ok_or_else(refusal)?.extent() as i64))
}

#[cold]
fn no_update(mpi: Mpi, op: usize, basic: usize) -> Failure {
    match mpi.ops.get(op) {
        Some(_) => Class::Op.because("an accumulate takes only predefined operations"),
        None => no_operation(mpi, op, basic),
    }
}

/// Lets `access` take the window's shortcut with the bytes of `own`, if those are just as many of the target's plain type. Says
/// whether it has.
#[inline(always)]
fn shortcut(
    mpi: Mpi,
    own: Elements,
    place: Place,
    win: usize,
    access: impl FnOnce(&Shortcut, usize, usize, RawSpanMut) -> bool,
) -> bool {
    // A negative one becomes too large.
    let (rank, displacement) = (place.rank as usize, place.displacement as usize);
    let Some(bytes) = mpi
        .dense_span(own)
        .filter(|_| (own.count, own.datatype) == (place.count, place.datatype))
    else {
        return false;
    };
    let has_accessed = mpi.windows.with(
        win,
        #[inline(always)]
        |it| {
            it.is_open_to(rank)
                && !mpi.is_barred()
                && access(&it.shortcut, rank, displacement, bytes)
        },
    );
    has_accessed == Some(true)
}

/// The same for an operation that is built in. `result` has the count and the type of `origin`.
#[inline(always)]
fn update_by_shortcut(
    mpi: Mpi,
    origin: Elements,
    result: Option<Address>,
    place: Place,
    op: usize,
    win: usize,
) -> bool {
    let reducer = mpi
        .predefined_type(place.datatype)
        .and_then(|it| *it.reducers.get(operation::of_handle(op) as usize)?);
    let old = result.map_or(Some(RawSpanMut::EMPTY), |it| mpi.dense_span(origin.at(it)));
    let (Some(reducer), Some(old)) = (reducer, old) else {
        return false;
    };
    shortcut(
        mpi,
        origin,
        place,
        win,
        #[inline(always)]
        |shortcut, rank, at, operand| {
            !overlap(addresses(operand), addresses(old))
                && shortcut.update(rank, at, &Update::Reduce(0, reducer), operand.span(), old)
        },
    )
}

#[inline(always)]
pub fn put(mpi: Mpi, origin: Elements, place: Place, win: usize) -> Outcome {
    match shortcut(
        mpi,
        origin,
        place,
        win,
        #[inline(always)]
        |it, rank, at, data| it.put(rank, at, data.span()),
    ) {
        true => Ok(()),
        false => start_put(mpi, origin, place, win, None),
    }
}

pub fn rput(
    mpi: Mpi,
    origin: Elements,
    place: Place,
    win: usize,
    request: Pointer<usize>,
) -> Outcome {
    start_put(mpi, origin, place, win, Some(request))
}

#[inline(always)]
pub fn get(mpi: Mpi, origin: Elements, place: Place, win: usize) -> Outcome {
    match shortcut(mpi, origin, place, win, Shortcut::get) {
        true => Ok(()),
        false => start_get(mpi, origin, place, win, None),
    }
}

pub fn rget(
    mpi: Mpi,
    origin: Elements,
    place: Place,
    win: usize,
    request: Pointer<usize>,
) -> Outcome {
    start_get(mpi, origin, place, win, Some(request))
}

#[inline(always)]
pub fn accumulate(mpi: Mpi, origin: Elements, place: Place, op: usize, win: usize) -> Outcome {
    match update_by_shortcut(mpi, origin, None, place, op, win) {
        true => Ok(()),
        false => start_update(mpi, origin, None, place, op, win, None),
    }
}

pub fn raccumulate(
    mpi: Mpi,
    origin: Elements,
    place: Place,
    op: usize,
    win: usize,
    request: Pointer<usize>,
) -> Outcome {
    start_update(mpi, origin, None, place, op, win, Some(request))
}

pub fn get_accumulate(
    mpi: Mpi,
    origin: Elements,
    result: Elements,
    place: Place,
    op: usize,
    win: usize,
) -> Outcome {
    start_update(mpi, origin, Some(result), place, op, win, None)
}

pub fn rget_accumulate(
    mpi: Mpi,
    origin: Elements,
    result: Elements,
    place: Place,
    op: usize,
    win: usize,
    request: Pointer<usize>,
) -> Outcome {
    start_update(mpi, origin, Some(result), place, op, win, Some(request))
}

#[inline(always)]
pub fn fetch_and_op(
    mpi: Mpi,
    origin: Address,
    result: Address,
    datatype: usize,
    rank: c_int,
    displacement: i64,
    op: usize,
    win: usize,
) -> Outcome {
    let (one, place) = (
        Elements::from((origin, 1, datatype)),
        (rank, displacement, 1, datatype).into(),
    );
    match update_by_shortcut(mpi, one, Some(result), place, op, win) {
        true => Ok(()),
        false => start_update(mpi, one, Some(one.at(result)), place, op, win, None),
    }
}

pub fn compare_and_swap(
    mpi: Mpi,
    new: Address,
    expected: Address,
    result: Address,
    datatype: usize,
    rank: c_int,
    displacement: i64,
    win: usize,
) -> Outcome {
    let target = Target::new(mpi, (rank, displacement, 1, datatype).into(), win)?;
    let bytes = mpi
        .dense_size(datatype)
        .filter(|&it| it <= size_of::<u128>());
    let bytes =
        bytes.ok_or_else(|| mpi.wrong_type(datatype, "is no predefined type of up to 16 bytes"))?;
    let one = |address: Address| mpi.buffer((address, 1, datatype).into()).map(|it| it.data);
    let mut both = [0u128; 2];
    // SAFETY: an update has finished with its operand when it has been started.
    let both = unsafe { RawSpanMut::of(&mut both) }.part(0..2 * bytes);
    one(expected)?.readable().pack(0, both.part(0..bytes));
    one(new)?.readable().pack(0, both.part(bytes..2 * bytes));
    let operand = SendBuffer::from(both.span());
    target.access(
        mpi,
        Action::Update {
            update: Update::CompareSwap,
            operand,
            result: one(result)?,
        },
        None,
        None,
    )
}
