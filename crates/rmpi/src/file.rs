//! One file that all ranks write or read: checkpoints.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use rmpi_engine::{Engine, Layout, RawSpan, RawSpanMut};
use rmpi_io::{Data, Group, Hints, Mode, Region, Replacement};

use crate::{Access, Comm, Error, ErrorKind, OneThread, Pod, Result, View, ViewMut};

/// A file that all ranks of a communicator write, or read.
///
/// Every call on it is collective, goes on where the last one ended, and fails on all ranks or on none. It holds the items'
/// bytes as they lie in memory and nothing else, so any number of ranks can read it, and so can other programs.
///
/// ```
/// use rmpi::{Block, File};
///
/// let path = std::env::temp_dir().join(format!("matrix-{}", std::process::id()));
/// rmpi::local(2, |world| {
///     // Each rank writes a column, and reads a row.
///     let (rank, global) = (world.rank(), [2, 2]);
///     let mut file = File::create(world, &path)?;
///     file.write_block(Block { global, corner: [0, rank], shape: [2, 1] }, &[11 + rank, 21 + rank])?;
///     file.commit()?;
///
///     let mut row = [0; 2];
///     File::open(world, &path)?.read_block(Block { global, corner: [rank, 0], shape: [1, 2] }, &mut row)?;
///     assert_eq!(row, [11 + 10 * rank, 12 + 10 * rank]);
///     Ok(())
/// })?;
/// # std::fs::remove_file(path)?;
/// # Ok::<(), rmpi::Error>(())
/// ```
pub struct File<A: Access = OneThread> {
    comm: Comm<A>,
    file: rmpi_io::File,
    /// Present if the file was created.
    replacement: Option<Replacement>,
    /// Set once the disk has refused a write, so that a file with a part missing is never committed.
    is_spoilt: bool,
    position: u64,
    /// The end of the furthest array that was written. The ranks' blocks need not reach it.
    end: u64,
}

/// A rank's box in a row-major array. Each field has a number of elements for each dimension, the outermost first, as an
/// array, a slice or a vector.
#[derive(Clone, Copy, Debug)]
pub struct Block<D> {
    /// The whole array's lengths, which all ranks must pass alike.
    pub global: D,
    /// The index of the box's first element.
    pub corner: D,
    /// The box's lengths. A rank without a part passes a zero.
    pub shape: D,
}

/// Where a box lies in its array, in bytes.
struct Placed {
    layout: Layout,
    offset: u64,
    array_bytes: u64,
}

impl<D: AsRef<[usize]>> Block<D> {
    /// Checks that the box lies within the array, and that it has `bytes` of `T`.
    fn place<T>(&self, bytes: usize) -> Result<Placed, String> {
        let [global, corner, shape] = [&self.global, &self.corner, &self.shape].map(AsRef::as_ref);
        let fits = |axis: usize| {
            corner[axis]
                .checked_add(shape[axis])
                .is_some_and(|end| end <= global[axis])
        };
        if corner.len() != global.len()
            || shape.len() != global.len()
            || !(0..global.len()).all(fits)
        {
            return Err(format!(
                "a block of {shape:?} at {corner:?} does not lie within an array of {global:?}"
            ));
        }
        let widen = |inner: Placed, axis: usize| {
            let row_bytes = isize::try_from(inner.array_bytes).ok()?;
            let array_bytes = row_bytes.checked_mul(global[axis].try_into().ok()?)?;
            Some(Placed {
                layout: Layout::stride(shape[axis], row_bytes, &inner.layout)?,
                offset: inner.offset + corner[axis] as u64 * inner.array_bytes,
                array_bytes: array_bytes as u64,
            })
        };
        let placed = Layout::block(size_of::<T>()).and_then(|layout| {
            let element = Placed {
                layout,
                offset: 0,
                array_bytes: size_of::<T>() as u64,
            };
            (0..global.len()).rev().try_fold(element, widen)
        });
        match placed {
            None => Err(format!("an array of {global:?} is too large for a file")),
            Some(placed) if placed.layout.size() == bytes => Ok(placed),
            Some(_) => Err(format!(
                "a block of {shape:?} does not have {} items",
                bytes / size_of::<T>()
            )),
        }
    }
}

impl<A: Access> File<A> {
    /// Starts a file that [`commit`](Self::commit) puts at `path`. Until then `path` is untouched, and dropping the file
    /// leaves nothing.
    #[track_caller]
    pub fn create(comm: &Comm<A>, path: impl AsRef<Path>) -> Result<Self> {
        let (comm, group) = join(comm, "File::create", path.as_ref())?;
        let (replacement, file) = call(&comm, "File::create", |engine| {
            Replacement::begin(engine, group, path.as_ref())
        })?;
        Ok(Self::new(comm, file, Some(replacement)))
    }

    /// Opens a file for reading.
    #[track_caller]
    pub fn open(comm: &Comm<A>, path: impl AsRef<Path>) -> Result<Self> {
        let (comm, group) = join(comm, "File::open", path.as_ref())?;
        let mode = Mode {
            read: true,
            ..Mode::default()
        };
        let file = call(&comm, "File::open", |engine| {
            rmpi_io::File::open(engine, group, path.as_ref(), mode, Hints::default())
        })?;
        Ok(Self::new(comm, file, None))
    }

    fn new(comm: Comm<A>, file: rmpi_io::File, replacement: Option<Replacement>) -> Self {
        Self {
            comm,
            file,
            replacement,
            is_spoilt: false,
            position: 0,
            end: 0,
        }
    }

    /// Writes each rank's items, in rank order, and gives the offsets of this rank's bytes.
    #[track_caller]
    pub fn write_ordered<T: Pod>(&mut self, items: &[T]) -> Result<Range<u64>> {
        // SAFETY: the borrow outlasts the call.
        self.ordered(
            "write_ordered",
            Data::Write(unsafe { RawSpan::of(items) }.into()),
        )
    }

    /// Fills each rank's items, in rank order, and gives the offsets of this rank's bytes. The file must have them all.
    #[track_caller]
    pub fn read_ordered<T: Pod>(&mut self, items: &mut [T]) -> Result<Range<u64>> {
        // SAFETY: the borrow outlasts the call.
        self.ordered(
            "read_ordered",
            Data::ReadExact(unsafe { RawSpanMut::of(items) }.into()),
        )
    }

    /// Writes an array of which this rank has the `block`, as a slice or a [`View`]. The next call goes on after the array.
    /// What lies in no rank's block is left as it was, which is zero in a new part of the file.
    #[track_caller]
    pub fn write_block<'a, T: Pod>(
        &mut self,
        block: Block<impl AsRef<[usize]>>,
        items: impl Into<View<'a, T>>,
    ) -> Result<()> {
        let items = items.into();
        let layout = items.layout()?;
        // SAFETY: the layout and the borrow outlast the call.
        self.block::<T>(
            "write_block",
            block,
            Data::Write(unsafe { items.data(&layout) }),
        )
    }

    /// Reads a `block` of an array into a slice or a [`ViewMut`]. The ranks' blocks may overlap. The next call goes on after
    /// the array.
    #[track_caller]
    pub fn read_block<'a, T: Pod>(
        &mut self,
        block: Block<impl AsRef<[usize]>>,
        items: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let items = items.into();
        let layout = items.layout()?;
        // SAFETY: the layout and the borrow outlast the call.
        self.block::<T>(
            "read_block",
            block,
            Data::ReadExact(unsafe { items.buffer(&layout) }),
        )
    }

    /// Its length in bytes.
    #[track_caller]
    #[allow(clippy::len_without_is_empty, reason = "it is no collection")]
    pub fn len(&mut self) -> Result<u64> {
        let size = call(&self.comm, "len", |engine| self.file.size_together(engine))?;
        Ok(size.max(self.end))
    }

    /// Makes the next call begin at the byte `offset`, which all ranks must pass alike.
    #[track_caller]
    pub fn seek(&mut self, offset: u64) -> Result<()> {
        call(&self.comm, "seek", |engine| {
            self.file.group.check_same(engine, ("seek", offset), 0)
        })?;
        self.position = offset;
        Ok(())
    }

    /// Puts the file on the disk, and then in the place of its path in one step. It fails if any write has.
    #[track_caller]
    pub fn commit(mut self) -> Result<()> {
        match self.replacement.take() {
            None => self.refuse("commit", "the file was opened for reading"),
            Some(_) if self.is_spoilt => {
                self.refuse("commit", "a write has failed, so the file is not whole")
            }
            Some(replacement) => call(&self.comm, "commit", |engine| {
                replacement.commit(engine, self.file, self.end)
            }),
        }
    }

    #[track_caller]
    fn ordered(&mut self, name: &'static str, data: Data) -> Result<Range<u64>> {
        self.begin(name, data)?;
        let bytes = data.bytes() as u64;
        let (offset, total) = call(&self.comm, name, |engine| {
            self.file.group.in_rank_order(engine, bytes)
        })?;
        let start = self.position.saturating_add(offset);
        let layout = Layout::block(data.bytes()).unwrap_or_default();
        self.transfer(
            name,
            Placed {
                layout,
                offset,
                array_bytes: total,
            },
            data,
        )?;
        Ok(start..start + bytes)
    }

    #[track_caller]
    fn block<T>(
        &mut self,
        name: &'static str,
        block: Block<impl AsRef<[usize]>>,
        data: Data,
    ) -> Result<()> {
        self.begin(name, data)?;
        let placed = match block.place::<T>(data.bytes()) {
            Ok(placed) => placed,
            Err(reason) => return self.refuse(name, reason),
        };
        let array = (block.global.as_ref(), size_of::<T>());
        call(&self.comm, name, |engine| {
            self.file.group.check_same(engine, array, 0)
        })?;
        self.transfer(name, placed, data)
    }

    #[track_caller]
    fn begin(&self, name: &'static str, data: Data) -> Result<()> {
        match (data.is_write(), &self.replacement) {
            (true, None) => self.refuse(name, "the file was opened for reading; use File::create"),
            (false, Some(_)) => self.refuse(
                name,
                "the file is being written; commit it, and use File::open",
            ),
            _ => Ok(()),
        }
    }

    /// Moves this rank's part of an array that starts at the current position.
    #[track_caller]
    fn transfer(&mut self, name: &'static str, placed: Placed, data: Data) -> Result<()> {
        let end = self.position.saturating_add(placed.array_bytes);
        let region = Region::new(
            self.position.saturating_add(placed.offset),
            &placed.layout,
            0,
            data.bytes(),
        );
        let Some(region) = region.filter(|_| end < i64::MAX as u64) else {
            return self.refuse(name, "that reaches beyond the largest file");
        };
        let access = rmpi_io::Access { region, data };
        let moved = call(&self.comm, name, |engine| {
            self.file.transfer_together(engine, access)
        });
        self.is_spoilt |= moved.is_err();
        moved?;
        self.position = end;
        if data.is_write() {
            self.end = self.end.max(end);
        }
        Ok(())
    }

    /// Makes the call fail on all ranks.
    #[track_caller]
    fn refuse(&self, name: &'static str, reason: impl fmt::Display) -> Result<()> {
        self.comm
            .call(name, |engine, _| self.file.group.refuse(engine))?;
        Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{name}: {reason}"),
        ))
    }
}

/// A communicator for the file at `path` alone.
#[track_caller]
fn join<A: Access>(comm: &Comm<A>, name: &'static str, path: &Path) -> Result<(Comm<A>, Group)> {
    let inner = comm.collective_call(name, |engine, comm| engine.duplicate(comm))?;
    Ok((comm.with(inner.clone()), Group::new(inner, path.display())))
}

#[track_caller]
fn call<A: Access, T>(
    comm: &Comm<A>,
    name: &'static str,
    body: impl FnOnce(&mut Engine) -> rmpi_io::Result<T>,
) -> Result<T> {
    let result = comm.call(name, |engine, _| Ok(body(engine)))?;
    result.map_err(|error| Error::from_file(name, error))
}

impl<A: Access> fmt::Debug for File<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("File")
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}
