//! The accesses to one rank's part of a window.

use std::fmt;
use std::marker::PhantomData;

use rmpi_engine::{
    Action, Completion, LockKind, RawSpan, RawSpanMut, RecvBuffer, SendBuffer, Update,
};

use super::open::{Open, block};
use crate::op::BuiltIn;
use crate::{Access, OneThread, Pod, Request, Result, Scope};

/// One rank's slice of a [`Window`](crate::Window), during an epoch. [`Epoch::at`](crate::Epoch::at) gives it.
///
/// Offsets count elements. An access that does not lie within the slice fails, and touches nothing. A put or an accumulate
/// is complete only after a [flush](Self::flush), or at the end of its lock or its epoch. Puts that race leave any of
/// their bytes. The other changes are atomic for each number, and one rank's take effect in order.
pub struct Target<'scope, 'env, T, A: Access = OneThread> {
    scope: &'scope Scope<'scope, 'env, A>,
    window: &'env Open<A>,
    rank: usize,
    items: PhantomData<[T]>,
}

impl<'scope, 'env, T: Pod, A: Access> Target<'scope, 'env, T, A> {
    #[inline]
    pub(super) fn new(
        scope: &'scope Scope<'scope, 'env, A>,
        window: &'env Open<A>,
        rank: usize,
    ) -> Self {
        Self {
            scope,
            window,
            rank,
            items: PhantomData,
        }
    }

    /// Writes `data` from `offset` on, and returns when `data` is free again.
    #[track_caller]
    #[inline]
    pub fn put(&self, offset: usize, data: &[T]) -> Result<()> {
        // SAFETY: the access has finished with it, or the job has ended, when this returns.
        self.window
            .complete("put", self.rank, offset, Action::Put(unsafe { sent(data) }))
    }

    /// Fills `data` from `offset` on.
    #[track_caller]
    #[inline]
    pub fn get(&self, offset: usize, data: &mut [T]) -> Result<()> {
        // SAFETY: as in `put`.
        self.window.complete(
            "get",
            self.rank,
            offset,
            Action::Get(unsafe { RawSpanMut::of(data) }.into()),
        )
    }

    /// Starts a [`put`](Self::put). The epoch waits for it, as a [scope](crate::Comm::scope) would.
    #[track_caller]
    #[inline]
    pub fn iput(&self, offset: usize, data: &'scope [T]) -> Request<'scope, (), A> {
        // SAFETY: the scope ends the operation, or the job, before `'scope` ends.
        let access = block(self.rank, offset, Action::Put(unsafe { sent(data) }));
        self.scope.post_plain("iput", Ok(()), |engine, _, ()| {
            engine.start_access(self.window.id, &access)
        })
    }

    /// Starts a [`get`](Self::get). Waiting gives the buffer back.
    #[track_caller]
    #[inline]
    pub fn iget(
        &self,
        offset: usize,
        data: &'scope mut [T],
    ) -> Request<'scope, &'scope mut [T], A> {
        self.scope
            .post_with_output("iget", data, None, Ok(()), |engine, _, data| {
                // SAFETY: the scope lends it to the operation.
                let action = Action::Get(unsafe { RawSpanMut::of(data) }.into());
                engine.start_access(self.window.id, &block(self.rank, offset, action))
            })
    }

    /// Combines the elements from `offset` on with `data`, and returns when `data` is free again.
    #[track_caller]
    #[inline]
    pub fn accumulate(&self, offset: usize, data: &[T], op: impl BuiltIn<T>) -> Result<()> {
        // SAFETY: as in `put`.
        let operand = unsafe { sent(data) };
        let action = Action::Update {
            update: reducing(op),
            operand,
            result: RecvBuffer::EMPTY,
        };
        self.window
            .complete("accumulate", self.rank, offset, action)
    }

    /// Combines the element at `offset` with `item`, and gives its value before that.
    #[track_caller]
    #[inline]
    pub fn fetch_and_op(&self, offset: usize, item: T, op: impl BuiltIn<T>) -> Result<T> {
        self.fetch("fetch_and_op", offset, reducing(op), &[item])
    }

    /// Sets the element at `offset` to `new` if it has the bits of `expected`. Either way it gives its value before that.
    /// An element must have 1, 2, 4, 8 or 16 bytes.
    #[track_caller]
    #[inline]
    pub fn compare_exchange(&self, offset: usize, expected: T, new: T) -> Result<T> {
        const {
            let is_atomic = matches!(size_of::<T>(), 1 | 2 | 4 | 8 | 16);
            assert!(
                is_atomic,
                "compare_exchange needs an element of 1, 2, 4, 8 or 16 bytes; use `exclusive` for others"
            );
        }
        self.fetch(
            "compare_exchange",
            offset,
            Update::CompareSwap,
            &[expected, new],
        )
    }

    /// Returns when all this rank's earlier accesses have taken effect there.
    #[track_caller]
    #[inline]
    pub fn flush(&self) -> Result<()> {
        if self.window.shortcut.flush(self.rank, true) {
            return Ok(());
        }
        self.scope.comm.call(
            "flush",
            #[inline(always)]
            |engine, _| engine.flush_window(self.window.id, Some(self.rank), Completion::Remote),
        )
    }

    /// Runs `body` while no other rank holds a lock of this target, and then flushes. Locks are granted in the order of
    /// their requests. They do not keep out a rank that accesses the slice without one. If `body` panics, the lock stays held.
    ///
    /// ```
    /// rmpi::local(4, |world| {
    ///     let mut window = world.window::<f64>(1)?;
    ///     window.local_mut()?[0] = 65536.0;
    ///     window.epoch(|epoch| {
    ///         epoch.at(0).exclusive(|there| {
    ///             let mut value = [0.0];
    ///             there.get(0, &mut value)?;
    ///             there.put(0, &value.map(f64::sqrt))
    ///         })
    ///     })?;
    ///     assert!(world.rank() > 0 || window.local_mut()? == [2.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn exclusive<R>(&self, body: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        self.locked("exclusive", LockKind::Exclusive, body)
    }

    /// The same, but other ranks may be in `shared` too.
    #[track_caller]
    pub fn shared<R>(&self, body: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        self.locked("shared", LockKind::Shared, body)
    }

    #[track_caller]
    #[inline]
    fn locked<R>(
        &self,
        name: &'static str,
        kind: LockKind,
        body: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R> {
        let comm = self.scope.comm;
        comm.call(name, |engine, _| {
            engine.lock_window(self.window.id, self.rank, Some(kind))
        })?;
        let outcome = body(self);
        let unlocked = comm.call("the end of a lock", |engine, _| {
            engine.unlock_window(self.window.id, self.rank)
        });
        outcome.and_then(|value| unlocked.map(|()| value))
    }

    #[track_caller]
    #[inline(always)]
    fn fetch(&self, name: &'static str, offset: usize, update: Update, operand: &[T]) -> Result<T> {
        let mut old = [T::zeroed()];
        // SAFETY: as in `put`.
        let (operand, result) = unsafe { (sent(operand), RawSpanMut::of(&mut old).into()) };
        self.window.complete(
            name,
            self.rank,
            offset,
            Action::Update {
                update,
                operand,
                result,
            },
        )?;
        Ok(old[0])
    }
}

/// # Safety
/// `data` must stay borrowed for as long as the result is used.
#[inline(always)]
pub unsafe fn sent<T: Pod>(data: &[T]) -> SendBuffer {
    // SAFETY: the caller's.
    unsafe { RawSpan::of(data) }.into()
}

#[inline(always)]
pub fn reducing<T>(op: impl BuiltIn<T>) -> Update {
    let reducer = op
        .built_in()
        .expect("only operations with a reducer are built in");
    Update::Reduce(reducer.code(), reducer)
}

impl<T, A: Access> fmt::Debug for Target<'_, '_, T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("rank", &self.rank)
            .finish_non_exhaustive()
    }
}
