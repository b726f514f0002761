//! Reading and writing files. A non-blocking or split call moves its data before it returns.

use std::rc::Rc;

use rmpi_engine::{Engine, RecvBuffer, Request, SpanMut};
use rmpi_io::{Access, Data};

use super::file_view::checked_offset;
use crate::buffer::{Address, Buffer, Elements};
use crate::call::Mpi;
use crate::datatype::{Type, Word, external};
use crate::failure::{Class, Outcome};
use crate::file::{File, How, View, mode};
use crate::pointer::Pointer;
use crate::request::{Pending, Role};
use crate::state::type_for_count;
use crate::status::Status;

pub const READ: How = How {
    is_write: false,
    is_collective: false,
    is_shared: false,
};
pub const READ_ALL: How = How {
    is_collective: true,
    ..READ
};
pub const READ_SHARED: How = How {
    is_shared: true,
    ..READ
};
pub const READ_ORDERED: How = How {
    is_shared: true,
    ..READ_ALL
};
pub const WRITE: How = How {
    is_write: true,
    ..READ
};
pub const WRITE_ALL: How = How {
    is_write: true,
    ..READ_ALL
};
pub const WRITE_SHARED: How = How {
    is_write: true,
    ..READ_SHARED
};
pub const WRITE_ORDERED: How = How {
    is_write: true,
    ..READ_ORDERED
};

/// How many numbers are converted to or from `external32` at a time.
const CONVERTED_WORDS: usize = 1 << 18;

/// The bytes that a call has moved, or else why the file has refused them.
type Moved = rmpi_io::Result<usize>;

/// The checked arguments of a call.
struct Transfer<'a> {
    mpi: Mpi,
    file: &'a File,
    view: Rc<View>,
    how: How,
    buffer: Buffer,
    datatype: Rc<Type>,
    count: usize,
    /// Its length in the file.
    bytes: usize,
    offset: Option<u64>,
}

impl<'a> Transfer<'a> {
    fn new(
        mpi: Mpi,
        file: &'a File,
        offset: Option<i64>,
        data: Elements,
        how: How,
    ) -> Outcome<Self> {
        if how.is_write {
            file.check_writable()?;
        } else if file.has_mode(mode::WRONLY) {
            return Err(Class::Access.because("the file was opened with MPI_MODE_WRONLY"));
        }
        if !how.is_shared {
            file.check_not_sequential()?;
        }
        let (view, buffer) = (file.view(), mpi.buffer(data)?);
        let count = data.count as usize;
        let datatype = mpi.datatype(type_for_count(data.datatype, count))?;
        let (bytes, etype_bytes) = (count * view.size_of(&datatype), view.size_of(&view.etype));
        if !bytes.is_multiple_of(etype_bytes) {
            return Err(Class::Type.because(format_args!("{bytes} bytes are no whole number of the view's elementary types, which have {etype_bytes}")));
        }
        let offset = offset.map(checked_offset).transpose()?;
        Ok(Self {
            mpi,
            file,
            view,
            how,
            buffer,
            datatype,
            count,
            bytes,
            offset,
        })
    }

    fn run(&self) -> Outcome<Moved> {
        let position = self.take_position()?;
        if self.view.is_external() {
            return self.convert(position);
        }
        self.move_part(position, 0, self.buffer.data)
    }

    /// Where it starts. The pointer that says so moves past it.
    fn take_position(&self) -> Outcome<u64> {
        let Self { mpi, file, how, .. } = self;
        let distance = (self.bytes / self.view.size_of(&self.view.etype)) as u64;
        match self.offset {
            Some(offset) => Ok(offset),
            None if !how.is_shared => Ok(file
                .position
                .replace(file.position.get().saturating_add(distance))),
            None if how.is_collective => mpi.on_file(|engine| {
                file.shared
                    .advance_in_order(engine, &file.io.group, distance)
            }),
            None => mpi.call(|engine| file.shared.advance(engine, distance)),
        }
    }

    fn or_refuse<T>(&self, arguments: Outcome<T>) -> Outcome<T> {
        match self.how.is_collective {
            true => self.mpi.or_refuse(&self.file.io.group, arguments),
            false => arguments,
        }
    }

    /// Moves `memory`, which is as it lies in the file, and follows `skip` such bytes of the call.
    fn move_part(&self, position: u64, skip: usize, memory: RecvBuffer) -> Outcome<Moved> {
        let Self { mpi, file, how, .. } = self;
        let access = Access {
            region: self.or_refuse(self.view.region(position, skip, memory.len()))?,
            data: if how.is_write {
                Data::Write(memory.into())
            } else {
                Data::Read(memory)
            },
        };
        mpi.on_data(file.comm.identity.handler(), |engine| {
            match how.is_collective {
                true => file.io.transfer_together(engine, access),
                false => file.io.transfer(engine, access),
            }
        })
    }

    /// Moves the data in `external32`, a part at a time.
    fn convert(&self, position: u64) -> Outcome<Moved> {
        let limit = if self.file.io.is_atomic() {
            usize::MAX
        } else {
            CONVERTED_WORDS
        };
        let mut words = external::words(&self.datatype, self.count);
        let (mut in_memory, mut in_file, mut has_ended) = (0, 0, false);
        loop {
            let part: Vec<Word> = words
                .by_ref()
                .take(if has_ended { 0 } else { limit })
                .collect();
            let mut external = self.or_refuse(self.export(&part, in_memory))?;
            // SAFETY: the span is gone before the vector is used again.
            let moved = match self.move_part(
                position,
                in_file,
                unsafe { SpanMut::of(&mut external) }.into(),
            )? {
                Ok(moved) => moved,
                failed => return Ok(failed),
            };
            let mut left = Some(moved);
            let whole = part.into_iter().take_while(|word| {
                left = left.and_then(|left| left.checked_sub(word.external_bytes()));
                left.is_some()
            });
            if self.how.is_write {
                in_memory += whole.map(Word::native_bytes).sum::<usize>();
            } else {
                let native = external::import(whole, &external);
                self.buffer.data.unpack(in_memory, native[..].into());
                in_memory += native.len();
            }
            in_file += moved;
            has_ended |= moved < external.len() || in_file == self.bytes;
            if !self.is_true_anywhere(!has_ended)? {
                return Ok(Ok(in_memory));
            }
        }
    }

    /// What the `words` from `offset` of the buffer on are in the file, or for a read as many zeros.
    fn export(&self, words: &[Word], offset: usize) -> Outcome<Vec<u8>> {
        let zeros = |bytes: fn(Word) -> usize| vec![0u8; words.iter().copied().map(bytes).sum()];
        if !self.how.is_write {
            return Ok(zeros(Word::external_bytes));
        }
        let mut native = zeros(Word::native_bytes);
        // SAFETY: the span is gone before the vector is used again.
        self.buffer
            .data
            .readable()
            .pack(offset, unsafe { SpanMut::of(&mut native) });
        external::export(words.iter().copied(), &native)
    }

    fn is_true_anywhere(&self, is_true: bool) -> Outcome<bool> {
        let ask = |engine: &mut Engine| {
            self.file
                .io
                .group
                .check_same(engine, "more", is_true.into())
        };
        Ok(if self.how.is_collective {
            self.mpi.on_file(ask)? != 0
        } else {
            is_true
        })
    }
}

/// Makes a blocking call, and gives the bytes that it has moved.
fn blocking(
    mpi: Mpi,
    file: &File,
    offset: Option<i64>,
    data: Elements,
    how: How,
) -> Outcome<usize> {
    let mut transfer = Transfer::new(mpi, file, offset, data, how);
    if how.is_collective {
        transfer = mpi.or_refuse(&file.io.group, transfer);
    }
    Ok(transfer?.run()??)
}

pub fn transfer(
    mpi: Mpi,
    file: usize,
    data: Elements,
    status: Pointer<Status>,
    how: How,
) -> Outcome {
    transfer_at(mpi, file, None, data, status, how)
}

pub fn transfer_at(
    mpi: Mpi,
    file: usize,
    offset: Option<i64>,
    data: Elements,
    status: Pointer<Status>,
    how: How,
) -> Outcome {
    Status::of_bytes(blocking(mpi, &*mpi.file(file)?, offset, data, how)?).store(status)
}

pub fn begin(mpi: Mpi, file: usize, data: Elements, how: How) -> Outcome {
    begin_at(mpi, file, None, data, how)
}

pub fn begin_at(mpi: Mpi, file: usize, offset: Option<i64>, data: Elements, how: How) -> Outcome {
    let file = mpi.file(file)?;
    if file.split.get().is_some() {
        let failure =
            Class::Other.because("a split collective has begun on this file; end that first");
        return mpi.or_refuse(&file.io.group, Err(failure));
    }
    file.split
        .set(Some((how, blocking(mpi, &file, offset, data, how)?)));
    Ok(())
}

pub fn end(mpi: Mpi, file: usize, _buffer: Address, status: Pointer<Status>, how: How) -> Outcome {
    let file = mpi.file(file)?;
    let begun = file.split.get().filter(|&(begun, _)| begun == how);
    let (_, bytes) = begun
        .ok_or_else(|| Class::Other.because("no such split collective has begun on this file"))?;
    file.split.set(None);
    Status::of_bytes(bytes).store(status)
}

pub fn start(mpi: Mpi, file: usize, data: Elements, request: Pointer<usize>, how: How) -> Outcome {
    start_at(mpi, file, None, data, request, how)
}

/// A non-blocking collective may not wait for other ranks. So each moves its own data, and the request stands for their
/// agreement on errors.
pub fn start_at(
    mpi: Mpi,
    file: usize,
    offset: Option<i64>,
    data: Elements,
    request: Pointer<usize>,
    how: How,
) -> Outcome {
    let file = mpi.file(file)?;
    let pending = |request, bytes| {
        let mut pending = Pending::new(request, Role::File, file.comm.clone());
        pending.extra().file_bytes = bytes;
        pending
    };
    mpi.issue(request, || {
        if !how.is_collective {
            return Ok(pending(
                Request::Done,
                blocking(mpi, &file, offset, data, how)?,
            ));
        }
        let alone = How {
            is_collective: false,
            ..how
        };
        let moved = Transfer::new(mpi, &file, offset, data, alone).and_then(|it| it.run());
        let group = file.io.group.clone();
        // SAFETY: the request keeps the verdict, and asks it only when it has ended.
        let (agreement, verdict) =
            mpi.call(|engine| unsafe { group.start_agreement(engine, moved.as_ref().ok()) })?;
        let bytes = moved.map(|it| it.unwrap_or(0));
        Ok(
            pending(agreement, *bytes.as_ref().unwrap_or(&0)).finishing(move || {
                bytes?;
                Ok(mpi.between_calls(|engine| group.finish_agreement(engine, &verdict))??)
            }),
        )
    })
}
