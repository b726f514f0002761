//! A communicator as C sees it: the engine's, with an error handler and perhaps a topology.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use rmpi_engine::{Communicator, Engine, grid};

use crate::constants::{COMM_NULL, PROC_NULL, UNDEFINED};
use crate::failure::{Class, Outcome, Recipient};
use crate::group::Group;
use crate::identity::Identity;

pub struct Comm {
    /// Its ranks are those that a message can go to, which for an intercommunicator are the remote ones.
    pub inner: Arc<Communicator>,
    pub inter: Option<Rc<Inter>>,
    pub handle: Cell<usize>,
    pub identity: Arc<Identity>,
    pub topology: Option<Rc<Topology>>,
    /// Made at the first use, and shared by every handle that `MPI_Comm_group` gives out.
    group: OnceCell<Rc<Group>>,
}

/// What only an intercommunicator has. All its parts share one context, or that one's twin.
pub struct Inter {
    /// The ranks of both groups. Those of each keep their order.
    pub all: Arc<Communicator>,
    /// For collectives within the local group.
    pub local: Arc<Communicator>,
    remote_twin: Arc<Communicator>,
}

pub enum Topology {
    Cart(Cart),
    /// The neighbours of every rank.
    Graph(Vec<Vec<c_int>>),
    Distributed(DistributedGraph),
}

pub struct Cart {
    pub dimensions: Vec<usize>,
    pub periodic: Vec<bool>,
}

/// This rank's edges.
pub struct DistributedGraph {
    pub sources: Vec<Edge>,
    pub destinations: Vec<Edge>,
    pub is_weighted: bool,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub rank: c_int,
    pub weight: c_int,
}

impl Cart {
    /// The rank that lies `distance` from `rank` along `dimension`, or `MPI_PROC_NULL`.
    pub fn neighbor(&self, rank: usize, dimension: usize, distance: i128) -> c_int {
        grid::neighbor(&self.dimensions, &self.periodic, rank, dimension, distance)
            .map_or(PROC_NULL, |rank| rank as c_int)
    }
}

impl Comm {
    fn new(
        inner: Arc<Communicator>,
        inter: Option<Rc<Inter>>,
        identity: Arc<Identity>,
        topology: Option<Rc<Topology>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            inner,
            inter,
            handle: Cell::new(COMM_NULL),
            identity,
            topology,
            group: OnceCell::new(),
        })
    }

    pub fn predefined(handle: usize, inner: Arc<Communicator>) -> Rc<Self> {
        let identity = Identity::new(inner.rank(), inner.size(), None);
        let comm = Self::new(inner, None, identity, None);
        comm.publish(handle);
        comm
    }

    /// A communicator that was made from this one, and so inherits its error handler.
    pub fn child(&self, inner: Arc<Communicator>, topology: Option<Rc<Topology>>) -> Rc<Self> {
        let identity = Identity::new(inner.rank(), inner.size(), self.identity.chosen_handler());
        Self::new(inner, None, identity, topology)
    }

    /// The same for an intercommunicator. `all` has the world ranks `local` and `remote`.
    pub fn inter_child(
        &self,
        engine: &mut Engine,
        all: Arc<Communicator>,
        [local, remote]: [&[u32]; 2],
    ) -> Rc<Self> {
        let inner = engine.with_group(&all, remote.iter().copied());
        let remote_twin = inner.twin().clone();
        let local = engine.with_group(&remote_twin, local.iter().copied());
        let identity = Identity::new(local.rank(), local.size(), self.identity.chosen_handler());
        Self::new(
            inner,
            Some(
                Inter {
                    all,
                    local,
                    remote_twin,
                }
                .into(),
            ),
            identity,
            None,
        )
    }

    /// A duplicate that shares this one's context, until it is [moved](Self::moved_to) to its own.
    pub fn stand_in(&self) -> Rc<Self> {
        let Identity { rank, size, .. } = *self.identity;
        let identity = Identity::new(rank, size, self.identity.chosen_handler());
        Self::new(
            self.inner.clone(),
            self.inter.clone(),
            identity,
            self.topology.clone(),
        )
    }

    /// The same communicator, in the context of `other`.
    pub fn moved_to(&self, other: &Self) -> Rc<Self> {
        let moved = Self::new(
            other.inner.clone(),
            other.inter.clone(),
            self.identity.clone(),
            self.topology.clone(),
        );
        moved.handle.set(self.handle.get());
        moved
    }

    /// The ranks that take part in making a communicator from this one.
    pub fn all(&self) -> &Arc<Communicator> {
        self.inter.as_ref().map_or(&self.inner, |inter| &inter.all)
    }

    /// The ranks of this one's own group.
    pub fn local(&self) -> &Arc<Communicator> {
        self.inter
            .as_ref()
            .map_or(&self.inner, |inter| &inter.local)
    }

    pub fn publish(&self, handle: usize) {
        self.handle.set(handle);
        self.identity.clone().publish(handle);
    }

    #[cold]
    pub fn recipient(&self) -> Recipient {
        Recipient {
            comm: self.handle.get(),
            handler: self.identity.handler(),
            _identity: self.identity.clone(),
        }
    }

    /// For the library's own messages. Collectives among neighbours or between groups use the lower half of the tags, and the
    /// rest is for making communicators.
    pub fn twin(&self) -> &Arc<Communicator> {
        match &self.inter {
            Some(inter) => &inter.remote_twin,
            None => self.inner.twin(),
        }
    }

    pub fn group(&self) -> &Rc<Group> {
        self.group
            .get_or_init(|| Rc::new(self.local().members().iter().copied().collect()))
    }

    /// The ranks that a message can go to.
    pub fn remote_group(&self) -> Group {
        self.inner.members().iter().copied().collect()
    }

    /// This rank's number in a topology of the first `ranks`, or `MPI_UNDEFINED`.
    pub fn rank_among_first(&self, ranks: usize) -> c_int {
        match self.inner.rank() {
            rank if rank < ranks => rank as c_int,
            _ => UNDEFINED,
        }
    }

    #[inline(always)]
    pub fn checked_rank(&self, rank: c_int) -> Outcome<usize> {
        self.checked(rank, Class::Rank)
    }

    #[inline(always)]
    pub fn checked_root(&self, root: c_int) -> Outcome<usize> {
        self.checked(root, Class::Root)
    }

    #[inline(always)]
    fn checked(&self, rank: c_int, class: Class) -> Outcome<usize> {
        let size = self.inner.size();
        match usize::try_from(rank) {
            Ok(rank) if rank < size => Ok(rank),
            _ => Err(class.because(format_args!(
                "there is no rank {rank} in a communicator of {size}"
            ))),
        }
    }
}
