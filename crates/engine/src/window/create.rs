//! Makes a window, and the memory that a node's ranks share for it.

use std::ptr::NonNull;
use std::sync::Arc;

use rmpi_control::{system, text};
use rmpi_transport::{Mapping, NoKey, Payload, RawSpanMut, Router, Transport};
use rustc_hash::FxHashMap;

use super::access::Kernels;
use super::link::Hold;
use super::locks::Locks;
use super::memory::Memory;
use super::record::{MAX_RECORD_BYTES, Record};
use super::regions::Regions;
use super::shortcut::Shortcut;
use super::state::{Neighbour, Window, WindowId, Windows};
use crate::coll::{Blocking, Parts, Run};
use crate::comm::Communicator;
use crate::element::Element;
use crate::engine::Engine;
use crate::envelope::Collective;
use crate::error::{Error, ErrorKind, Result};

/// The least that a frame must hold: a record with the longest element.
const MIN_FRAME_BYTES: usize = 4 << 10;
const LINE_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;

/// Where a window's memory comes from.
#[derive(Clone, Copy)]
pub enum Flavor {
    /// The engine gives so many zeros, which a node's ranks all have mapped.
    Allocated(usize),
    /// The same, and each rank's bytes follow those of the one before.
    Adjacent(usize),
    /// The program gives it, and keeps it until the window is closed.
    Given(RawSpanMut),
    /// The program attaches it later, and displacements are addresses.
    Dynamic,
    /// One `u64` of rank 0's, which stays until every rank has closed the window.
    Counter,
}

/// A new window.
pub struct Created {
    /// What the engine knows it by.
    pub id: WindowId,
    /// Its ranks, in a context of its own.
    pub comm: Arc<Communicator>,
    /// This rank's memory.
    pub memory: RawSpanMut,
    /// What keeps allocated memory, even after the window or the job.
    pub mapping: Arc<Mapping>,
    /// A faster way for some of its accesses.
    pub shortcut: Shortcut,
}

/// What each rank brings to the making of a window.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Wish {
    context: u64,
    /// All ranks must agree on this.
    kind: u64,
    bytes: usize,
    unit: usize,
}

/// Where the locks and the memory of a node's ranks lie in their mapping.
pub struct Plan {
    flavor: Flavor,
    /// Each rank of the node, with its bytes and its unit.
    members: Vec<(usize, std::ops::Range<usize>, usize)>,
    pub bytes: usize,
}

impl Flavor {
    fn allocated_bytes(self, rank: usize) -> usize {
        match self {
            Self::Allocated(bytes) | Self::Adjacent(bytes) => bytes,
            Self::Counter if rank == 0 => size_of::<u64>(),
            Self::Given(_) | Self::Dynamic | Self::Counter => 0,
        }
    }

    fn code(self) -> u64 {
        match self {
            Self::Allocated(_) => 0,
            Self::Adjacent(_) => 1,
            Self::Given(_) => 2,
            Self::Dynamic => 3,
            Self::Counter => 4,
        }
    }

    fn is_mapped(self) -> bool {
        !matches!(self, Self::Given(_) | Self::Dynamic)
    }
}

impl Plan {
    /// `wish` gives the allocated bytes and the unit of a rank.
    pub fn new(
        comm: &Communicator,
        flavor: Flavor,
        wish: impl Fn(usize) -> (usize, usize),
    ) -> Self {
        let ranks = comm.neighbours();
        let mut end = ranks.len() * size_of::<Locks>();
        let place = |(index, &rank): (usize, &usize)| {
            let (bytes, unit) = wish(rank);
            let alignment = match flavor {
                Flavor::Adjacent(_) if index > 0 => 1,
                // An element's size is a multiple of its alignment.
                _ if bytes < PAGE_BYTES => {
                    (1 << (unit | PAGE_BYTES).trailing_zeros()).max(LINE_BYTES)
                }
                _ => PAGE_BYTES,
            };
            let start = end
                .checked_next_multiple_of(alignment)
                .unwrap_or(usize::MAX);
            end = start.saturating_add(bytes);
            (rank, start..end, unit)
        };
        let members = ranks.iter().enumerate().map(place).collect();
        Self {
            flavor,
            members,
            bytes: end,
        }
    }
}

impl Windows {
    /// Opens a window on `mapping`, which the ranks of this node share and which has the bytes of `plan`.
    pub fn open(
        &mut self,
        router: &mut Router,
        comm: Arc<Communicator>,
        plan: Plan,
        mapping: Arc<Mapping>,
        kernels: Kernels,
    ) -> Created {
        let Plan {
            flavor, members, ..
        } = plan;
        // SAFETY: the window keeps the mapping.
        let shared = unsafe { mapping.bytes() };
        let locks = NonNull::new(shared.as_ptr())
            .expect("a mapping has an address")
            .cast::<Locks>();
        let own = comm.group.position - comm.group.own_node().start;
        let (unit, memory) = match (&members[own], flavor) {
            (&(_, _, unit), Flavor::Given(memory)) => (unit, memory),
            ((_, bytes, unit), _) => (*unit, shared.part(bytes.clone())),
        };
        let neighbour = |(place, (rank, bytes, unit)): (usize, (usize, _, usize))| Neighbour {
            rank,
            // SAFETY: the plan has room for the locks of each.
            locks: unsafe { locks.add(place) },
            mapped: match flavor {
                Flavor::Given(memory) => (place == own).then_some((memory, unit)),
                Flavor::Dynamic => None,
                _ => Some((shared.part(bytes), unit)),
            },
            hold: Hold::Free,
        };
        let neighbours: Vec<_> = members.into_iter().enumerate().map(neighbour).collect();

        let (is_dynamic, is_counter) = (
            matches!(flavor, Flavor::Dynamic),
            matches!(flavor, Flavor::Counter),
        );
        let ranks = || {
            (0..comm.size()).map(|rank| (comm.group.node_of[rank], comm.members()[rank] as usize))
        };
        let (own_node, me) = (comm.group.node_of[comm.rank()], router.topology().rank);
        let near = ranks()
            .find(|&(node, peer)| node == own_node && peer != me)
            .filter(|_| !flavor.is_mapped());
        let far = ranks().find(|&(node, _)| node != own_node);
        let peers = [near, far].map(|it| it.map(|(_, peer)| peer));
        let keys = peers.map(|peer| {
            let peer = peer
                .filter(|_| !is_dynamic && !is_counter)
                .ok_or(NoKey::Unsupported)?;
            Ok((peer, router.publish(peer, memory)?))
        });
        let long = Payload::Packed {
            len: MAX_RECORD_BYTES,
            pack: &|_| {},
        };
        let frame_bytes = peers.map(|peer| {
            let bytes = router.capabilities(peer.unwrap_or(me), long).fragment_bytes;
            bytes.clamp(MIN_FRAME_BYTES, MAX_RECORD_BYTES)
        });
        let mut regions = Regions::default();
        if !memory.is_empty() {
            regions.insert(0..memory.len() as isize);
        }
        let is_served = peers.iter().any(Option::is_some);
        let far_users = if is_counter && comm.rank() == 0 {
            comm.size() - neighbours.len()
        } else {
            0
        };
        let id = self.all.insert(Window {
            comm: comm.clone(),
            is_dynamic,
            kernels,
            memory: Memory {
                base: if is_dynamic {
                    0
                } else {
                    memory.as_ptr().expose_provenance()
                },
                locks: neighbours[own].locks,
                is_counter,
            },
            regions,
            unit,
            keys,
            frame_bytes,
            neighbours,
            _mapping: mapping.clone(),
            links: FxHashMap::default(),
            active: Vec::new(),
            flushes: 0,
            hold_on_all: Hold::Free,
            refused: None,
            users: 1 + far_users,
            is_served,
        });
        self.by_context.insert(comm.context(), id);
        self.served += usize::from(is_served);
        Created {
            shortcut: match flavor.is_mapped() {
                true => Shortcut::new(&self.all[id], &mapping),
                false => Shortcut::default(),
            },
            id: WindowId(id),
            comm,
            memory,
            mapping,
        }
    }

    /// Ends this rank's use of a window, in which it has nothing under way. Only a counter's memory stays for the others.
    pub fn close(&mut self, router: &mut Router, WindowId(id): WindowId) {
        let window = &mut self.all[id];
        window.users -= 1;
        if !window.memory.is_counter {
            self.withdraw(router, id);
        } else if window.neighbour(0).is_none() {
            self.tell(id, 0, &Record::Leave);
        }
        self.remove_if_unused(router, id);
    }
}

impl Engine<'_> {
    /// Makes a window whose displacements count `unit` bytes each. All ranks must pass the same flavour and `element`, and
    /// with an element the same unit. It is collective, and fails on all ranks or on none.
    pub fn create_window(
        &mut self,
        comm: &Arc<Communicator>,
        flavor: Flavor,
        (element, unit): (Option<Element>, usize),
        kernels: Kernels,
    ) -> Result<Created> {
        let own = Wish {
            context: self.propose_context()?,
            kind: flavor.code() | element.map_or(0, |it| it.0 << 8 | (unit as u64) << 16),
            bytes: flavor.allocated_bytes(comm.rank()),
            unit,
        };
        let mut wishes = vec![own; comm.size()];
        // SAFETY: the call is over, or the job has ended, before the vector is used again.
        let all = unsafe { RawSpanMut::of(&mut wishes) };
        let (run, parts) = (Run::new(Element::OPAQUE, 0), Parts::Even(size_of::<Wish>()));
        self.gather_all::<Blocking>(
            comm,
            Collective::Window,
            run,
            all.part(parts.of(comm.rank())).into(),
            all.into(),
            &parts,
        )?;
        if let Some(other) = wishes.iter().position(|it| it.kind != wishes[0].kind) {
            let [first, other] = [0, other].map(|rank| comm.members()[rank]);
            let message = format!(
                "mismatched collectives: rank {first} and rank {other} make windows of different kinds or element types"
            );
            return Err(self.give_up(Error::new(ErrorKind::CollectiveMismatch, message)));
        }
        let context = wishes.iter().map(|it| it.context).fold(0, u64::max);
        let own_comm = self.open_duplicate(comm, own.context, context)?;
        let plan = Plan::new(comm, flavor, |rank| (wishes[rank].bytes, wishes[rank].unit));
        let mapping = self.map_with_node(comm, plan.bytes)?;
        let core = &mut self.core;
        let mut created = mapping.map(|it| {
            core.windows
                .open(&mut core.router, own_comm, plan, it.into(), kernels)
        });
        if let Ok(created) = &mut created
            && (self.profile.has_sites() || self.core.p2p.is_traced())
        {
            // Only the engine counts and traces.
            created.shortcut = Shortcut::default();
        }
        if self.core.windows.are_served() {
            self.keep_moving().map_err(|error| self.give_up(error))?;
        }
        // After this every rank knows the window, and so can be sent its frames.
        let id = created.as_ref().map(|it| it.id).ok();
        self.agree(comm, created).inspect_err(|_| {
            if let Some(id) = id.filter(|_| self.ended.is_none()) {
                let core = &mut self.core;
                core.windows.all[id.0].users = 0;
                core.windows.remove_if_unused(&mut core.router, id.0);
            }
        })
    }

    /// So many zeros for each node, which its ranks of `comm` share. It is collective, and fails on all ranks or on none.
    pub fn share_memory(&mut self, comm: &Arc<Communicator>, bytes: usize) -> Result<Mapping> {
        let mapping = self.map_with_node(comm, bytes)?;
        self.agree(comm, mapping)
    }

    /// The mapping, or why there is none. The ranks must [agree](Self::agree) before any drops it.
    fn map_with_node(
        &mut self,
        comm: &Arc<Communicator>,
        bytes: usize,
    ) -> Result<std::result::Result<Mapping, String>> {
        let node = comm.neighbours();
        let is_leader = node.len() > 1 && node[0] == comm.rank();
        let mut offset = [if is_leader {
            self.core.router.reserve_shared(bytes)
        } else {
            0
        }];
        // SAFETY: the call is over, or the job has ended, before the number is used again.
        let number = unsafe { RawSpanMut::of(&mut offset) };
        self.broadcast_in_nodes(comm, Collective::Window, number.into())?;
        let mapping = match node.len() {
            1 => Mapping::private(bytes),
            _ => self.core.router.map_shared(offset[0], bytes),
        };
        let amount = text::bytes(bytes as u64);
        Ok(mapping.map_err(|error| {
            format!(
                "cannot map {amount} for the ranks of this node: {}",
                system::explain(&error)
            )
        }))
    }

    /// Gives `outcome` if every rank's is good.
    fn agree<T>(
        &mut self,
        comm: &Arc<Communicator>,
        outcome: std::result::Result<T, String>,
    ) -> Result<T> {
        let mut failed = [outcome.as_ref().map_or(1 + self.place().0 as u64, |_| 0)];
        // SAFETY: the call is over, or the job has ended, before the number is used again.
        self.highest::<Blocking>(comm, Collective::Window, unsafe {
            RawSpanMut::of(&mut failed)
        })?;
        match (outcome, failed[0].checked_sub(1)) {
            (Ok(value), None) => Ok(value),
            (Ok(_), Some(rank)) => {
                let host = self.topology().host(rank as usize);
                Err(self.invalid(format_args!(
                    "rank {rank} on {host} cannot map the memory of its node"
                )))
            }
            (Err(reason), _) => Err(self.invalid(reason)),
        }
    }
}
