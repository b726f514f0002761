//! All ranks open one file. The first makes it, and the others check that they have the same.

use std::io;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use rmpi_engine::{Blocking, Element, Engine, Parts, RawSpanMut};

use crate::disk::{self, Disk, Identity, Mode};
use crate::error::{Outcome, Result, Step};
use crate::group::Group;
use crate::hints::Hints;

/// By default, so many ranks of each node are aggregators. One cannot fill a fast file system's link.
const AGGREGATORS_PER_NODE: usize = 4;

pub struct Opened {
    pub disk: Disk,
    /// Unset if the ranks read their nodes' own copies.
    pub is_one_file: bool,
    /// The first rank's.
    pub hints: Hints,
    pub block_bytes: usize,
}

/// What the first rank tells the others.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct News {
    identity: Identity,
    block_bytes: usize,
    hints: Hints,
}

pub fn open(
    engine: &mut Engine,
    group: &Group,
    path: &Path,
    mode: Mode,
    hints: Hints,
) -> Result<Opened> {
    group.check_same(engine, ("open", mode, env!("RMPI_SOURCE_HASH")), 0)?;
    // The file is made with O_EXCL, which follows no link.
    let path = &match mode.create && !mode.exclusive {
        true => disk::follow_links(path),
        false => path.into(),
    };
    let mut is_new = false;
    let opened = open_in_turn(engine, group, path, mode, hints, &mut is_new);
    if is_new && opened.is_err() {
        // The error that the user needs is the first.
        let _ = std::fs::remove_file(path);
    }
    opened
}

fn open_in_turn(
    engine: &mut Engine,
    group: &Group,
    path: &Path,
    mode: Mode,
    hints: Hints,
    is_new: &mut bool,
) -> Result<Opened> {
    let first = group.on_all(engine, (), |_| {
        let disk = group
            .is_first()
            .then(|| create_or_open(path, mode, hints, is_new));
        disk.transpose().map_err(|it| Step::Open.failed(it))
    })?;
    let news = first.as_ref().map(|disk| News {
        identity: disk.identity,
        block_bytes: disk.block_bytes,
        hints,
    });
    let news = group.broadcast(engine, 0, news.unwrap_or_default())?;
    let is_shared_by_nodes = mode.write && engine.nodes() > 1;
    let disk = group.on_all(engine, (), |_| {
        let disk = first.map_or_else(|| open_same(path, mode, news.identity), Ok)?;
        if is_shared_by_nodes {
            disk.share_with_other_nodes()
                .map_err(|it| Step::Open.failed(it))?;
        }
        Ok(disk)
    })?;
    let differs = !disk.identity.may_be(news.identity);
    Ok(Opened {
        disk,
        is_one_file: group.check_same(engine, (), differs.into())? == 0,
        hints: news.hints,
        block_bytes: news.block_bytes,
    })
}

fn create_or_open(path: &Path, mode: Mode, hints: Hints, is_new: &mut bool) -> io::Result<Disk> {
    let permissions = if hints.permissions == 0 {
        0o666
    } else {
        hints.permissions as u32
    };
    match Disk::open(path, mode, permissions) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !mode.exclusive => {
            Disk::open(
                path,
                Mode {
                    create: false,
                    ..mode
                },
                0,
            )
        }
        result => result.inspect(|_| *is_new = mode.create),
    }
}

fn open_same(path: &Path, mode: Mode, first: Identity) -> Outcome<Disk> {
    // A folder that may only be searched cannot be opened, and that is no error.
    let _ = disk::open_folder(path);
    let opened = Disk::open(
        path,
        Mode {
            create: false,
            ..mode
        },
        0,
    )
    .map_err(|it| Step::Open.failed(it));
    let is_another = opened.as_ref().map_or_else(
        |fault| fault.is(Errno::ENOENT),
        |disk| !disk.identity.may_be(first),
    );
    if mode.write && is_another {
        return Err(Step::NotShared.fault());
    }
    opened
}

/// The ranks in the order in which they become aggregators, which is each node's first, then each node's second and so on.
/// With them comes the number that are by default.
pub fn aggregators(engine: &mut Engine, group: &Group) -> Result<(Vec<u32>, usize)> {
    let comm = &group.comm;
    let own_place = comm
        .neighbours()
        .partition_point(|&rank| rank < comm.rank());
    let mut places = vec![own_place as u32; comm.size()];
    // SAFETY: the call is over, or the job has ended, before the vector is used again.
    let all = unsafe { RawSpanMut::of(&mut places) };
    let parts = Parts::Even(size_of::<u32>());
    engine.allgather::<Blocking>(
        comm,
        Element::OPAQUE,
        all.part(parts.of(comm.rank())).into(),
        all.into(),
        &parts,
    )?;
    let mut ranks: Vec<u32> = (0..comm.size() as u32).collect();
    ranks.sort_by_key(|&rank| places[rank as usize]);
    let few = places
        .iter()
        .filter(|&&place| place < AGGREGATORS_PER_NODE as u32)
        .count();
    Ok((ranks, few))
}
