//! Windows: memory that other ranks read, write and update, with no call by its owner.

mod counter;
mod open;
mod target;

use std::fmt;
use std::marker::PhantomData;

use rmpi_engine::{Element, Flavor};

pub use self::counter::Counter;
use self::open::Open;
pub use self::target::Target;
use crate::node_slice::check_alignment;
use crate::{Access, Comm, Error, ErrorKind, OneThread, Pod, Result, Scope};

/// A slice on each rank, which all ranks may access during an [epoch](Self::epoch). [`Comm::window`] makes one.
///
/// No access waits for its target to make a call. Dropping a window involves no other rank.
pub struct Window<T, A: Access = OneThread> {
    open: Open<A>,
    len: usize,
    /// It stays set after an epoch that did not end on all ranks, since their accesses may go on.
    is_in_epoch: bool,
    items: PhantomData<[T]>,
}

/// The time in which a [`Window`] may be accessed.
pub struct Epoch<'scope, 'env, T, A: Access = OneThread> {
    scope: &'scope Scope<'scope, 'env, A>,
    window: &'env Open<A>,
    items: PhantomData<[T]>,
}

impl<A: Access> Comm<A> {
    /// A [`Window`] in which this rank has `len` zeros. The lengths may differ. Collective.
    ///
    /// ```
    /// rmpi::local(3, |world| {
    ///     let mut window = world.window::<usize>(3)?;
    ///     window.epoch(|epoch| {
    ///         (0..3).try_for_each(|rank| epoch.at(rank).put(world.rank(), &[10 * world.rank()]))
    ///     })?;
    ///     assert_eq!(window.local_mut()?, [0, 10, 20]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn window<T: Pod>(&self, len: usize) -> Result<Window<T, A>> {
        const { check_alignment::<T>() };
        let flavor = Flavor::Allocated(len.saturating_mul(size_of::<T>()));
        Ok(Window {
            open: Open::new(
                self,
                "window",
                flavor,
                (Some(Element::of::<T>()), size_of::<T>()),
            )?,
            len,
            is_in_epoch: false,
            items: PhantomData,
        })
    }
}

impl<T: Pod, A: Access> Window<T, A> {
    /// This rank's slice. It fails only after an epoch that has panicked, or in which the job has ended.
    ///
    /// It cannot be kept into an epoch, so no reference ever sees another rank's write.
    ///
    /// ```compile_fail,E0499
    /// # fn f(window: &mut rmpi::Window<u8>) -> rmpi::Result<()> {
    /// let mine = window.local_mut()?;
    /// window.epoch(|_| Ok(mine[0] = 1))
    /// # }
    /// ```
    pub fn local_mut(&mut self) -> Result<&mut [T]> {
        self.check_epoch_ended("local_mut")?;
        // SAFETY: the window keeps so many aligned items mapped. Other ranks access them only after this one has entered an
        // epoch, which needs `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.open.start().cast(), self.len) })
    }

    /// Runs `body`, in which this rank may access every rank's slice. Collective. When it returns, all ranks' accesses are
    /// complete, even if `body` has failed.
    #[track_caller]
    pub fn epoch<'env, R>(
        &'env mut self,
        body: impl for<'scope> FnOnce(&Epoch<'scope, 'env, T, A>) -> Result<R>,
    ) -> Result<R> {
        self.check_epoch_ended("epoch")?;
        let (comm, window) = (&self.open.comm, &self.open);
        self.is_in_epoch = true;
        comm.call("epoch", |engine, _| engine.fence(window.id))?;
        // Accesses wait for no rank, so those of a body that has failed can end too.
        let outcome = comm.scope(|scope| {
            Ok(body(&Epoch {
                scope,
                window,
                items: PhantomData,
            }))
        });
        let outcome = outcome.and_then(|of_body| of_body);
        let fenced = comm.call("the end of an epoch", |engine, _| {
            // Other ranks may be waiting for something that the body did not get to.
            engine.set_unreported(outcome.as_ref().err().map(Error::to_string));
            let fenced = engine.fence(window.id);
            engine.set_unreported(None);
            fenced
        });
        self.is_in_epoch = fenced.is_err();
        outcome.and_then(|value| fenced.map(|()| value))
    }

    fn check_epoch_ended(&self, name: &str) -> Result<()> {
        if self.is_in_epoch {
            let message = format!(
                "{name}: the window's last epoch has not ended, so other ranks may still change it"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(())
    }
}

impl<'scope, 'env, T: Pod, A: Access> Epoch<'scope, 'env, T, A> {
    /// The slice of `rank`, which may be this one.
    #[inline]
    pub fn at(&self, rank: usize) -> Target<'scope, 'env, T, A> {
        Target::new(self.scope, self.window, rank)
    }
}

impl<T, A: Access> fmt::Debug for Window<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

impl<T, A: Access> fmt::Debug for Epoch<'_, '_, T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").finish_non_exhaustive()
    }
}
