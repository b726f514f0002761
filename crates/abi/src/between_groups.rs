//! The collectives of an intercommunicator. Each rank sends its data straight to those of the other group that get it.

use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Blocking, RecvBuffer};

use crate::buffer::{Address, Buffer, Elements};
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::constants::{PROC_NULL, ROOT};
use crate::ending::Ending;
use crate::exchange::{self, Messages, Peer};
use crate::failure::Outcome;
use crate::per_rank::PerRank;
use crate::reduction::Reduction;
use crate::request::Pending;
use crate::scratch::Scratch;

/// This rank's part in a call.
#[derive(Clone, Copy)]
enum Place {
    Root,
    /// In the root's group, with nothing to do.
    Beside,
    /// In the other group, where the root is this remote rank.
    Across(usize),
}

impl Place {
    fn of(comm: &Comm, root: c_int) -> Outcome<Self> {
        match root {
            ROOT => Ok(Self::Root),
            PROC_NULL => Ok(Self::Beside),
            _ => comm.checked_root(root).map(Self::Across),
        }
    }
}

/// One buffer for each rank from `first` on.
fn from_rank(first: usize, buffers: Vec<Buffer>) -> Messages {
    let ranks = first..first + buffers.len();
    Messages {
        peers: ranks
            .map(|rank| Peer {
                rank: Some(rank),
                tag: 0,
            })
            .collect(),
        buffers,
    }
}

/// The same `data` for each remote rank.
fn same(mpi: Mpi, comm: &Comm, data: Elements) -> Outcome<Messages> {
    let buffers = (0..comm.inner.size()).map(|_| mpi.buffer(data));
    Ok(from_rank(0, buffers.collect::<Outcome<_>>()?))
}

fn parts(mpi: Mpi, comm: &Comm, all: PerRank) -> Outcome<Messages> {
    Ok(from_rank(0, all.runs(&mpi, comm.inner.size())?))
}

/// The messages of the root, and that of a rank across from it. A rank has at most one kind.
fn rooted(
    mpi: Mpi,
    comm: &Comm,
    root: c_int,
    at_root: impl FnOnce() -> Outcome<Messages>,
    own: Elements,
) -> Outcome<[Messages; 2]> {
    Ok(match Place::of(comm, root)? {
        Place::Root => [at_root()?, Messages::default()],
        Place::Beside => Default::default(),
        Place::Across(root) => [Messages::default(), from_rank(root, vec![mpi.buffer(own)?])],
    })
}

#[cold]
pub fn bcast(mpi: Mpi, comm: Rc<Comm>, data: Elements, root: c_int) -> Outcome<Pending> {
    let [sent, received] = rooted(mpi, &comm, root, || same(mpi, &comm, data), data)?;
    exchange::start(mpi, comm, sent, received)
}

#[cold]
pub fn scatter(
    mpi: Mpi,
    comm: Rc<Comm>,
    all: PerRank,
    own: Elements,
    root: c_int,
) -> Outcome<Pending> {
    let [sent, received] = rooted(mpi, &comm, root, || parts(mpi, &comm, all), own)?;
    exchange::start(mpi, comm, sent, received)
}

/// Without a `root`, every rank is one.
#[cold]
pub fn gather(
    mpi: Mpi,
    comm: Rc<Comm>,
    own: Elements,
    all: PerRank,
    root: Option<c_int>,
) -> Outcome<Pending> {
    let [received, sent] = match root {
        Some(root) => rooted(mpi, &comm, root, || parts(mpi, &comm, all), own)?,
        None => [parts(mpi, &comm, all)?, same(mpi, &comm, own)?],
    };
    exchange::start(mpi, comm, sent, received)
}

#[cold]
pub fn alltoall(mpi: Mpi, comm: Rc<Comm>, input: PerRank, out: PerRank) -> Outcome<Pending> {
    let (sent, received) = (parts(mpi, &comm, input)?, parts(mpi, &comm, out)?);
    exchange::start(mpi, comm, sent, received)
}

/// Who gets the reduction of the other group's input.
pub enum Share<'a> {
    Root(c_int),
    All,
    /// Each rank of this group gets so many of its elements, in order.
    Parts(&'a [i64]),
}

/// `whole` is the input, and `out` has this rank's share.
///
/// A blocking call first reduces each group's input at its first rank. A non-blocking one can have only one round, so there
/// every rank sends its input, and each receiver reduces them all.
#[cold]
pub fn reduce<E: Ending>(
    mpi: Mpi,
    comm: Rc<Comm>,
    whole: Elements,
    out: Address,
    op: usize,
    share: Share,
) -> Outcome<Pending> {
    let targets = match share {
        Share::Root(root) => match Place::of(&comm, root)? {
            Place::Root => 0..0,
            Place::Beside => {
                return exchange::start(mpi, comm, Messages::default(), Messages::default());
            }
            Place::Across(root) => root..root + 1,
        },
        Share::All | Share::Parts(_) => 0..comm.inner.size(),
    };
    let reduction = Reduction::new(mpi, op, whole)?;
    let (rank, has_result) = (
        comm.local().rank(),
        matches!(share, Share::All | Share::Parts(_) | Share::Root(ROOT)),
    );

    let own = Scratch::copy_of(if targets.is_empty() {
        RecvBuffer::EMPTY
    } else {
        mpi.buffer(whole)?.data
    })?;
    if E::IS_BLOCKING && !targets.is_empty() {
        let out = if rank == 0 {
            own.bytes.into()
        } else {
            RecvBuffer::EMPTY
        };
        mpi.call(|engine| {
            engine.reduce::<Blocking>(comm.local(), 0, own.bytes.into(), out, reduction.reducer)
        })?;
    }
    let sends = if E::IS_BLOCKING && rank > 0 {
        0
    } else {
        targets.len()
    };
    let sent = from_rank(
        targets.start,
        (0..sends).map(|_| Buffer::of_bytes(own.bytes)).collect(),
    );

    let element_bytes = if whole.count == 0 {
        0
    } else {
        mpi.datatype(whole.datatype)?.size()
    };
    let (first, count) = match share {
        _ if !has_result => (0, 0),
        Share::Parts(counts) => (counts[..rank].iter().sum(), counts[rank]),
        _ => (0, whole.count),
    };
    let out = mpi.buffer(Elements {
        address: out,
        count,
        ..whole
    })?;
    let sources = match has_result {
        true if E::IS_BLOCKING => 1,
        true => comm.inner.size(),
        false => 0,
    };
    let inputs =
        (0..sources).map(|_| Scratch::new(element_bytes.saturating_mul(whole.count as usize)));
    let inputs: Vec<Scratch> = inputs.collect::<Outcome<_>>()?;
    let received = from_rank(
        0,
        inputs.iter().map(|it| Buffer::of_bytes(it.bytes)).collect(),
    );

    let start = first as usize * element_bytes;
    Ok(
        exchange::start(mpi, comm, sent, received)?.finishing(move || {
            drop(own);
            let parts: Vec<_> = inputs
                .iter()
                .map(|it| it.bytes.part(start..start + out.data.len()))
                .collect();
            let result = out.data;
            mpi.call_back(|| {
                if let Some(total) = reduction.fold(&parts) {
                    result.unpack(0, total.span());
                }
            });
            drop(out);
            Ok(())
        }),
    )
}
