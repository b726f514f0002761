//! Making intercommunicators, and merging their groups. `between_groups.rs` has their collectives.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Blocking, Destination, Element, Engine, Message, RawSpanMut, Selector};

use super::communicator::{FIRST_GROUP_TAG, register};
use super::point::checked_tag;
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

fn intercomm(mpi: Mpi, handle: usize) -> Outcome<Rc<Comm>> {
    let comm = Some(mpi.comm(handle)?).filter(|comm| comm.inter.is_some());
    comm.ok_or_else(|| Class::Comm.because("this is no intercommunicator"))
}

pub fn comm_remote_size(mpi: Mpi, comm: usize, size: Pointer<c_int>) -> Outcome {
    size.set(intercomm(mpi, comm)?.inner.size() as c_int)
}

pub fn comm_remote_group(mpi: Mpi, comm: usize, group: Pointer<usize>) -> Outcome {
    group.set(mpi.groups.add(intercomm(mpi, comm)?.remote_group().into()))
}

/// How a group reaches the other one.
struct Bridge<'a> {
    local: &'a Comm,
    leader: usize,
    /// At the leader: where the other leader is, and the tag.
    peer: Option<(Rc<Comm>, usize, u32)>,
}

impl Bridge<'_> {
    /// Gives all ranks the `len` numbers that the other group's leader passes as its `own`.
    fn exchange(
        &self,
        engine: &mut Engine,
        mut own: Vec<u64>,
        len: usize,
    ) -> rmpi_engine::Result<Vec<u64>> {
        let mut theirs = vec![0; len];
        // SAFETY: the calls are over, or the job has ended, before the vectors are used again.
        let (sent, received) = unsafe { (RawSpanMut::of(&mut own), RawSpanMut::of(&mut theirs)) };
        let element = Element::OPAQUE;
        if let Some((ref peers, to, tag)) = self.peer {
            let message = Message {
                to,
                tag,
                element,
                data: sent.into(),
            };
            let from = Selector {
                source: Some(to),
                tag: Some(tag),
            };
            engine.sendrecv(
                peers.twin(),
                message,
                from,
                Destination::new(received, element, 1),
            )?;
        }
        engine.broadcast::<Blocking>(&self.local.inner, self.leader, element, received.into())?;
        Ok(theirs)
    }
}

pub fn intercomm_create(
    mpi: Mpi,
    local: usize,
    leader: c_int,
    peers: usize,
    remote_leader: c_int,
    tag: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let local = mpi.intracomm(local)?;
    let mut bridge = Bridge {
        local: &local,
        leader: local.checked_rank(leader)?,
        peer: None,
    };
    if bridge.leader == local.inner.rank() {
        let peers = mpi.comm(peers)?;
        bridge.peer = Some((
            peers.clone(),
            peers.checked_rank(remote_leader)?,
            FIRST_GROUP_TAG + checked_tag(tag)?,
        ));
    }
    let own = local.inner.members();
    let child = mpi.call(|engine| {
        let proposal = engine.propose_context()?;
        let mut context = [proposal];
        // SAFETY: the call is over, or the job has ended, before the number is used again.
        let span = unsafe { RawSpanMut::of(&mut context) };
        engine.agree_on_context::<Blocking>(&local.inner, span)?;
        let head = bridge.exchange(engine, vec![context[0], own.len() as u64], 2)?;
        let remote = bridge.exchange(
            engine,
            own.iter().map(|&it| it.into()).collect(),
            head[1] as usize,
        )?;
        let remote: Vec<u32> = remote.into_iter().map(|it| it as u32).collect();
        let both = [own.min(&remote), own.max(&remote)].concat();
        let all = engine.open_among(both.into_iter(), proposal, context[0].max(head[0]))?;
        let _lock = mpi.lock();
        let is_disjoint = !remote.iter().any(|&it| local.group().contains(it));
        Ok(is_disjoint.then(|| local.inter_child(engine, all, [own, &remote])))
    })?;
    let child =
        child.ok_or_else(|| Class::Group.because("the two groups have a process in common"))?;
    made.set(register(mpi, child))
}

pub fn intercomm_merge(mpi: Mpi, comm: usize, high: c_int, made: Pointer<usize>) -> Outcome {
    let parent = intercomm(mpi, comm)?;
    // If both groups pass the same, the first members decide.
    let is_second = parent.local().members()[0] > parent.inner.members()[0];
    let key = 2 * u64::from(high != 0) + u64::from(is_second);
    let inner = mpi.call(|engine| engine.split(parent.all(), 0, key))?;
    made.set(register(mpi, parent.child(inner, None)))
}
