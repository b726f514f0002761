//! The calls that open and end a window's epochs, and that complete its accesses.

use std::ffi::c_int;

pub use rmpi_engine::Completion::{Local, Remote};
use rmpi_engine::{
    Completion, Element, Engine, LockKind, Message, RawSpan, RawSpanMut, Request, SendMode,
};

use crate::buffer::Buffer;
use crate::call::Mpi;
use crate::constants::PROC_NULL;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::window::{Epoch, Notice, Window, not_locked};

const MODE_NOCHECK: c_int = 1024;
const MODE_NOPRECEDE: c_int = 2048;
const MODE_NOPUT: c_int = 4096;
const MODE_NOSTORE: c_int = 8192;
const MODE_NOSUCCEED: c_int = 16384;

const LOCK_EXCLUSIVE: c_int = 301;
const LOCK_SHARED: c_int = 302;

/// Whether `assertions` has `mode`. No call knows any others than these five.
#[inline]
fn asserts(assertions: c_int, mode: c_int) -> Outcome<bool> {
    match assertions & !(MODE_NOCHECK | MODE_NOPRECEDE | MODE_NOPUT | MODE_NOSTORE | MODE_NOSUCCEED)
    {
        0 => Ok(assertions & mode != 0),
        _ => Err(Class::Assert.because(format_args!(
            "{assertions} is no sum of a window's MPI_MODE constants"
        ))),
    }
}

/// Runs `body`, which completes accesses. It lets go of the types that the window has kept, if none is left.
#[inline(always)]
fn completing<R>(
    mpi: Mpi,
    window: &Window,
    body: impl FnOnce(&mut Engine) -> rmpi_engine::Result<R>,
) -> Outcome<R> {
    // Other threads may add to them during the call.
    let has_kept = !window.kept_types.borrow().is_empty();
    let kept = has_kept.then(|| window.kept_types.take());
    let mut has_accesses = true;
    let outcome = mpi.call(
        #[inline(always)]
        |engine| {
            body(engine).inspect(|_| has_accesses = has_kept && engine.has_accesses(window.id))
        },
    );
    if let Some(kept) = kept.filter(|_| has_accesses) {
        window.kept_types.borrow_mut().extend(kept);
    }
    outcome.map_err(|it| it.reclassed(Class::RmaRange))
}

pub fn win_fence(mpi: Mpi, assertions: c_int, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    let is_last = asserts(assertions, MODE_NOSUCCEED)?;
    window.check_no_epoch()?;
    window.check_not_posted()?;
    window
        .epoch
        .set(if is_last { Epoch::None } else { Epoch::Fence });
    completing(mpi, &window, |engine| engine.fence(window.id))
}

/// The window's ranks for the members of `group`.
fn ranks_of(mpi: Mpi, window: &Window, group: usize) -> Outcome<Vec<usize>> {
    let rank_of = |member: u32| {
        let rank = window.comm.group().rank_of(member).map(|it| it as usize);
        rank.ok_or_else(|| {
            Class::Group.because(format_args!(
                "rank {member} is in the group, but not in the window"
            ))
        })
    };
    mpi.group(group)?.members().map(rank_of).collect()
}

fn send(
    engine: &mut Engine,
    window: &Window,
    notice: Notice,
    to: usize,
) -> rmpi_engine::Result<Request> {
    let message = Message {
        to,
        tag: notice as u32,
        element: Element::OPAQUE,
        data: RawSpan::EMPTY.into(),
    };
    engine.isend(&window.comm.inner, message, SendMode::Standard)
}

fn receive(
    engine: &mut Engine,
    window: &Window,
    notice: Notice,
    from: usize,
) -> rmpi_engine::Result<Request> {
    engine.irecv(
        &window.comm.inner,
        notice.from(from),
        Buffer::of_bytes(RawSpanMut::EMPTY).destination(),
    )
}

fn wait_all(engine: &mut Engine, requests: Vec<Request>) -> rmpi_engine::Result<()> {
    requests
        .into_iter()
        .try_for_each(|it| engine.wait(it).map(drop))
}

pub fn win_post(mpi: Mpi, group: usize, assertions: c_int, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    let (origins, has_notices) = (
        ranks_of(mpi, &window, group)?,
        !asserts(assertions, MODE_NOCHECK)?,
    );
    window.check_not_posted()?;
    let mut requests = Vec::new();
    mpi.call(|engine| {
        for origin in origins {
            requests.push(receive(engine, &window, Notice::Completed, origin)?);
            if has_notices {
                requests.push(send(engine, &window, Notice::Posted, origin)?);
            }
        }
        Ok(())
    })?;
    window.exposure.replace(Some(requests));
    Ok(())
}

/// It does not block. The first access to each target waits for that one's post.
pub fn win_start(mpi: Mpi, group: usize, assertions: c_int, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    let (targets, has_notices) = (
        ranks_of(mpi, &window, group)?,
        !asserts(assertions, MODE_NOCHECK)?,
    );
    window.check_no_epoch()?;
    window
        .targets
        .borrow_mut()
        .extend(targets.into_iter().map(|it| (it, !has_notices)));
    window.epoch.set(Epoch::Started { has_notices });
    Ok(())
}

pub fn win_complete(mpi: Mpi, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    let Epoch::Started { has_notices } = window.epoch.get() else {
        return Err(Class::RmaSync.because("MPI_Win_start has not been called"));
    };
    window.epoch.set(Epoch::None);
    let targets: Vec<usize> = window.targets.borrow_mut().drain().map(|it| it.0).collect();
    completing(mpi, &window, |engine| {
        let flushed = engine.flush_window(window.id, None, Remote);
        let mut requests = Vec::new();
        for target in targets {
            requests.push(send(engine, &window, Notice::Completed, target)?);
            if has_notices {
                requests.push(receive(engine, &window, Notice::Posted, target)?);
            }
        }
        wait_all(engine, requests).and(flushed)
    })
}

fn take_exposure(window: &Window) -> Outcome<Vec<Request>> {
    window
        .exposure
        .take()
        .ok_or_else(|| Class::RmaSync.because("MPI_Win_post has not been called"))
}

pub fn win_wait(mpi: Mpi, win: usize) -> Outcome {
    let requests = take_exposure(&*mpi.window(win)?)?;
    mpi.call(|engine| wait_all(engine, requests))
}

pub fn win_test(mpi: Mpi, win: usize, flag: Pointer<c_int>) -> Outcome {
    let window = mpi.window(win)?;
    flag.set(0)?;
    let mut requests = take_exposure(&window)?;
    mpi.call(|engine| {
        while let Some(&last) = requests.last()
            && engine.test(last)?
        {
            requests.pop();
            engine.wait(last)?;
        }
        Ok(())
    })?;
    flag.set(requests.is_empty().into())?;
    window
        .exposure
        .replace(Some(requests).filter(|it| !it.is_empty()));
    Ok(())
}

/// Changes the count of this rank's locks.
#[inline]
fn count_locks(window: &Window, change: isize) {
    let before = if let Epoch::Locks(count) = window.epoch.get() {
        count
    } else {
        0
    };
    window
        .epoch
        .set(match before.saturating_add_signed(change) {
            0 => Epoch::None,
            count => Epoch::Locks(count),
        });
}

pub fn win_lock(mpi: Mpi, lock_type: c_int, rank: c_int, assertions: c_int, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    let kind = match lock_type {
        LOCK_EXCLUSIVE => LockKind::Exclusive,
        LOCK_SHARED => LockKind::Shared,
        _ => return Err(Class::LockType.because(format_args!("{lock_type} is no type of lock"))),
    };
    let kind = (!asserts(assertions, MODE_NOCHECK)?).then_some(kind);
    if rank == PROC_NULL {
        return Ok(());
    }
    let rank = window.comm.checked_rank(rank)?;
    if !matches!(window.epoch.get(), Epoch::Locks(_)) {
        window.check_no_epoch()?;
    }
    let locked = mpi.call(
        #[inline(always)]
        |engine| engine.lock_window(window.id, rank, kind),
    );
    locked.map_err(|it| it.reclassed(Class::RmaSync))?;
    count_locks(&window, 1);
    window.last_locked.set(Some(rank));
    Ok(())
}

pub fn win_unlock(mpi: Mpi, rank: c_int, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    if rank == PROC_NULL {
        return Ok(());
    }
    let rank = window.comm.checked_rank(rank)?;
    window.last_locked.set(None);
    let mut is_locked = matches!(window.epoch.get(), Epoch::Locks(_));
    let unlocked = completing(
        mpi,
        &window,
        #[inline(always)]
        |engine| {
            is_locked &= engine.is_locked(window.id, rank);
            if is_locked {
                engine.unlock_window(window.id, rank)
            } else {
                Ok(())
            }
        },
    );
    if !is_locked {
        return Err(not_locked(rank));
    }
    count_locks(&window, -1);
    unlocked
}

pub fn win_lock_all(mpi: Mpi, assertions: c_int, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    let kind = (!asserts(assertions, MODE_NOCHECK)?).then_some(LockKind::Shared);
    window.check_no_epoch()?;
    mpi.call(|engine| engine.lock_all(window.id, kind))?;
    window.epoch.set(Epoch::AllLocked);
    Ok(())
}

pub fn win_unlock_all(mpi: Mpi, win: usize) -> Outcome {
    let window = mpi.window(win)?;
    if window.epoch.get() != Epoch::AllLocked {
        return Err(Class::RmaSync.because("MPI_Win_lock_all has not been called"));
    }
    window.epoch.set(Epoch::None);
    completing(mpi, &window, |engine| engine.unlock_all(window.id))
}

#[inline(always)]
fn flush_to(mpi: Mpi, window: &Window, rank: Option<usize>, completion: Completion) -> Outcome {
    if !matches!(window.epoch.get(), Epoch::Locks(_) | Epoch::AllLocked) {
        return Err(Class::RmaSync.because(
            "this rank holds no lock of the window; call MPI_Win_lock or MPI_Win_lock_all first",
        ));
    }
    completing(
        mpi,
        window,
        #[inline(always)]
        |engine| engine.flush_window(window.id, rank, completion),
    )
}

#[inline(always)]
pub fn flush(mpi: Mpi, rank: c_int, win: usize, completion: Completion) -> Outcome {
    let is_flushed = mpi.windows.with(
        win,
        #[inline(always)]
        |window| {
            matches!(window.epoch.get(), Epoch::Locks(_) | Epoch::AllLocked)
                && window.shortcut.flush(rank as usize, completion == Remote)
        },
    );
    if is_flushed == Some(true) {
        Ok(())
    } else {
        flush_in_engine(mpi, rank, win, completion)
    }
}

#[inline(never)]
fn flush_in_engine(mpi: Mpi, rank: c_int, win: usize, completion: Completion) -> Outcome {
    let window = mpi.window(win)?;
    match rank {
        PROC_NULL => Ok(()),
        _ => flush_to(
            mpi,
            &window,
            Some(window.comm.checked_rank(rank)?),
            completion,
        ),
    }
}

pub fn flush_all(mpi: Mpi, win: usize, completion: Completion) -> Outcome {
    flush_to(mpi, &*mpi.window(win)?, None, completion)
}

pub fn win_sync(mpi: Mpi, win: usize) -> Outcome {
    mpi.window(win)?;
    mpi.call(|engine| engine.sync_window())
}
