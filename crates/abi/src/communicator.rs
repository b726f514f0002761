//! Communicators and their error handlers.

use std::cell::Cell;
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::Communicator;

use crate::cart::Cart;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;
use crate::state::{Mpi, State};
use crate::{UNDEFINED, group};

pub const COMM_NULL: usize = 0x100;
pub const COMM_WORLD: usize = 0x101;
pub const COMM_SELF: usize = 0x102;
const ERRHANDLER_NULL: usize = 0x140;
const ERRORS_ARE_FATAL: usize = 0x141;
pub const ERRORS_RETURN: usize = 0x143;
const COMM_TYPE_SHARED: c_int = 221;
const CONGRUENT: c_int = 202;
const TAG_UB: c_int = 501;
/// The standard's other predefined attributes, which rmpi leaves unset.
const OTHER_KEYS: std::ops::RangeInclusive<c_int> = 502..=507;

pub struct Comm {
    pub inner: Rc<Communicator>,
    /// Absent until the program sets one.
    handler: Cell<Option<usize>>,
    pub cart: Option<Cart>,
}

impl Comm {
    pub fn new(inner: Rc<Communicator>, handler: Option<usize>, cart: Option<Cart>) -> Rc<Self> {
        Rc::new(Self {
            inner,
            handler: handler.into(),
            cart,
        })
    }

    #[inline(always)]
    pub fn handler(&self) -> usize {
        self.handler.get().unwrap_or(ERRORS_ARE_FATAL)
    }

    /// The handler, unless `may_pass` and the program has set none.
    pub fn own_handler(&self, may_pass: bool) -> Option<usize> {
        if may_pass {
            self.handler.get()
        } else {
            Some(self.handler())
        }
    }

    /// Checks a rank, or with [`Class::Root`] a root.
    #[inline(always)]
    pub fn rank(&self, rank: c_int, class: Class) -> Outcome<usize> {
        let size = self.inner.size();
        usize::try_from(rank)
            .ok()
            .filter(|&rank| rank < size)
            .ok_or_else(|| {
                class.because(format_args!(
                    "there is no rank {rank} in a communicator of {size}"
                ))
            })
    }
}

impl State {
    #[inline(always)]
    pub fn comm(&self, handle: usize) -> Outcome<Rc<Comm>> {
        match handle {
            COMM_WORLD => Ok(self.world.clone()),
            COMM_SELF => Ok(self.alone.clone()),
            _ => self
                .comms
                .get(handle)
                .ok_or_else(|| Class::Comm.because(format_args!("{handle:#x} is no communicator"))),
        }
    }
}

/// Splits `parent`. A rank with no colour takes part, and gets a null handle.
pub fn split(
    mpi: Mpi,
    parent: &Comm,
    colour: Option<u64>,
    key: c_int,
    cart: Option<Cart>,
) -> Outcome<usize> {
    let inner = mpi.call(|engine| {
        engine.split(
            &parent.inner,
            colour.unwrap_or(u64::MAX),
            key.abs_diff(c_int::MIN).into(),
        )
    })?;
    Ok(colour.map_or(COMM_NULL, |_| {
        mpi.comms.add(Comm::new(inner, parent.handler.get(), cart))
    }))
}

functions! { mpi;
    fn MPI_Comm_rank(comm: usize, rank: Pointer<c_int>) on comm {
        rank.set(mpi.comm(comm)?.inner.rank() as c_int)
    }

    fn MPI_Comm_size(comm: usize, size: Pointer<c_int>) on comm {
        size.set(mpi.comm(comm)?.inner.size() as c_int)
    }

    fn MPI_Comm_dup(comm: usize, made: Pointer<usize>) on comm {
        let parent = mpi.comm(comm)?;
        let inner = mpi.call(|engine| engine.duplicate(&parent.inner))?;
        made.set(mpi.comms.add(Comm::new(inner, parent.handler.get(), parent.cart.clone())))
    }

    fn MPI_Comm_split(comm: usize, color: c_int, key: c_int, made: Pointer<usize>) on comm {
        if color < 0 && color != UNDEFINED {
            return Err(Class::Arg.because(format_args!("the color is {color}")));
        }
        made.set(split(mpi, &*mpi.comm(comm)?, color.try_into().ok(), key, None)?)
    }

    fn MPI_Comm_split_type(comm: usize, kind: c_int, key: c_int, _info: usize, made: Pointer<usize>) on comm {
        if kind != COMM_TYPE_SHARED && kind != UNDEFINED {
            return Err(Class::Arg.because("only MPI_COMM_TYPE_SHARED is implemented"));
        }
        let node = mpi.call(|engine| Ok(engine.node()))?;
        made.set(split(mpi, &*mpi.comm(comm)?, (kind != UNDEFINED).then_some(node), key, None)?)
    }

    fn MPI_Comm_create(comm: usize, group: usize, made: Pointer<usize>) on comm {
        let (parent, members) = (mpi.comm(comm)?, mpi.group(group)?);
        if !group::without(&members, parent.inner.members()).is_empty() {
            return Err(Class::Group.because("the group is not a part of the communicator"));
        }
        // Ranks may pass different groups, which then have no member in common.
        let key = group::own_rank(mpi, &members);
        made.set(split(mpi, &parent, (key != UNDEFINED).then(|| members[0].into()), key, None)?)
    }

    fn MPI_Comm_compare(first: usize, second: usize, result: Pointer<c_int>) on first {
        let likeness = group::compare(mpi.comm(first)?.inner.members(), mpi.comm(second)?.inner.members());
        result.set(if first == second { likeness } else { likeness.max(CONGRUENT) })
    }

    fn MPI_Comm_free(comm: Pointer<usize>) {
        mpi.comms.remove(comm.get()?).ok_or_else(|| Class::Comm.because("this is no communicator that can be freed"))?;
        comm.set(COMM_NULL)
    }

    fn MPI_Comm_get_attr(comm: usize, key: c_int, value: Pointer<&'static c_int>, flag: Pointer<c_int>) on comm {
        mpi.comm(comm)?;
        match key {
            TAG_UB => value.set(&c_int::MAX).and(flag.set(1)),
            _ if OTHER_KEYS.contains(&key) => flag.set(0),
            _ => Err(Class::Keyval.because(format_args!("{key} is no attribute key"))),
        }
    }

    fn MPI_Comm_group(comm: usize, group: Pointer<usize>) on comm {
        group.set(mpi.groups.add(mpi.comm(comm)?.inner.members().into()))
    }

    fn MPI_Comm_set_errhandler(comm: usize, handler: usize) on comm {
        mpi.comm(comm)?.handler.set(Some(predefined_handler(handler)?));
        Ok(())
    }

    fn MPI_Comm_get_errhandler(comm: usize, handler: Pointer<usize>) on comm {
        handler.set(mpi.comm(comm)?.handler())
    }
}

functions! { _mpi;
    fn MPI_Errhandler_free(handler: Pointer<usize>) {
        predefined_handler(handler.get()?)?;
        handler.set(ERRHANDLER_NULL)
    }
}

fn predefined_handler(handler: usize) -> Outcome<usize> {
    Some(handler)
        .filter(|it| (ERRORS_ARE_FATAL..=ERRORS_RETURN).contains(it))
        .ok_or_else(|| Class::Arg.because("this is no predefined error handler"))
}
