//! Opening and closing files, and what can be asked and done about a whole one.

use std::cell::{Cell, RefCell};
use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use rmpi_engine::Engine;
use rmpi_io::{Group, Hints, Mode};

use super::{file_hints, info};
use crate::call::Mpi;
use crate::constants::{BYTE, ERRORS_RETURN, FILE_NULL};
use crate::failure::{Class, Failure, Outcome};
use crate::file::{File, View, mode};
use crate::identity::Identity;
use crate::pointer::Pointer;
use crate::shared_pointer::SharedPointer;

/// With these, ROMIO's users choose a driver. rmpi needs none.
const PREFIXES: [&str; 8] = [
    "ufs:",
    "nfs:",
    "lustre:",
    "gpfs:",
    "xfs:",
    "panfs:",
    "beegfs:",
    "bglockless:",
];

impl Mpi {
    /// Makes a call of `rmpi_io`.
    pub fn on_file<R>(self, body: impl FnOnce(&mut Engine) -> rmpi_io::Result<R>) -> Outcome<R> {
        Ok(self.call(|engine| Ok(body(engine)))??)
    }

    /// Makes a collective call fail on the other ranks too, if this one's `arguments` are invalid.
    pub fn or_refuse<T>(self, group: &Group, arguments: Outcome<T>) -> Outcome<T> {
        if arguments.is_err() {
            self.call(|engine| group.refuse(engine))?;
        }
        arguments
    }

    /// The same as [`Self::on_file`]. By default a file's errors are only returned, and many programs never look. So the user
    /// hears of lost data unless the program has chosen another `handler`.
    pub fn on_data<R>(
        self,
        handler: usize,
        body: impl FnOnce(&mut Engine) -> rmpi_io::Result<R>,
    ) -> Outcome<rmpi_io::Result<R>> {
        self.call(|engine| {
            let result = body(engine);
            if let Err(rmpi_io::Error::File(error)) = &result
                && error.has_lost_data()
                && handler == ERRORS_RETURN
            {
                engine.warn(format!(
                    "{} has returned an error: {}",
                    self.function, error.message
                ));
            }
            Ok(result)
        })
    }
}

fn path_of(name: &[u8]) -> &Path {
    let has = |prefix: &str| {
        name.get(..prefix.len())
            .is_some_and(|it| it.eq_ignore_ascii_case(prefix.as_bytes()))
    };
    let prefix = PREFIXES.into_iter().find(|it| has(it)).unwrap_or_default();
    Path::new(OsStr::from_bytes(&name[prefix.len()..]))
}

fn checked_mode(bits: c_int) -> Outcome<Mode> {
    let has = |bit| bits & bit != 0;
    let accesses = bits & (mode::RDONLY | mode::RDWR | mode::WRONLY);
    let reason = if bits & !mode::ALL != 0 {
        "the mode has bits that are not for files"
    } else if accesses.count_ones() != 1 {
        "the mode needs exactly one of MPI_MODE_RDONLY, MPI_MODE_RDWR and MPI_MODE_WRONLY"
    } else if has(mode::RDONLY) && has(mode::CREATE | mode::EXCL) {
        "MPI_MODE_RDONLY does not go with MPI_MODE_CREATE or MPI_MODE_EXCL"
    } else if has(mode::RDWR) && has(mode::SEQUENTIAL) {
        "MPI_MODE_RDWR does not go with MPI_MODE_SEQUENTIAL"
    } else {
        return Ok(Mode {
            read: !has(mode::WRONLY),
            write: !has(mode::RDONLY),
            create: has(mode::CREATE),
            exclusive: has(mode::EXCL),
        });
    };
    Err(Class::Amode.because(reason))
}

pub fn file_open(
    mpi: Mpi,
    comm: usize,
    name: Pointer<c_char>,
    bits: c_int,
    hints: usize,
    made: Pointer<usize>,
) -> Outcome {
    open(mpi, comm, name, bits, hints, made).map_err(|it| it.to(mpi.no_file.recipient()))
}

fn open(
    mpi: Mpi,
    comm: usize,
    name: Pointer<c_char>,
    bits: c_int,
    hints: usize,
    made: Pointer<usize>,
) -> Outcome {
    let parent = mpi.intracomm(comm)?;
    made.set(FILE_NULL)?;
    let name = name.get_text()?;
    let path = path_of(&name);
    let arguments =
        checked_mode(bits).and_then(|mode| Ok((mode, file_hints::read(hints, Hints::default())?)));
    let (shared, inner) = mpi.call(|engine| SharedPointer::new(engine, &parent.inner))?;
    let group = Group::new(inner.clone(), path.display());
    let opened = mpi.or_refuse(&group, arguments).and_then(|(mode, hints)| {
        mpi.on_file(|engine| {
            group.check_same(engine, bits, 0)?;
            let io = rmpi_io::File::open(engine, group, path, mode, hints)?;
            if bits & mode::APPEND == 0 {
                return Ok((io, 0));
            }
            let size = io.size_together(engine)?;
            shared.set_together(engine, &io.group, "append", |_| Some(size))?;
            Ok((io, size))
        })
    });
    let (io, position) = match opened {
        Ok(opened) => opened,
        Err(failure) => {
            return mpi
                .between_calls(|engine| shared.close(engine))
                .and(Err(failure));
        }
    };
    let comm = mpi.no_file.child(inner, None);
    let handle = mpi.files.add(Rc::new(File {
        io,
        comm: comm.clone(),
        name,
        mode: bits,
        view: RefCell::new(View::of_bytes(mpi.datatype(BYTE)?).into()),
        position: Cell::new(position),
        shared,
        split: Cell::new(None),
    }));
    comm.publish(handle);
    made.set(handle)
}

pub fn file_close(mpi: Mpi, pointer: Pointer<usize>) -> Outcome {
    let handle = pointer.get().map_err(|it| it.to(mpi.no_file.recipient()))?;
    let recipient = mpi.file(handle)?.comm.recipient();
    if mpi.files.with(handle, |file| Rc::strong_count(file)) != Some(1) {
        return Err(Class::FileInUse
            .because("another thread is in a call on this file")
            .to(recipient));
    }
    Identity::withdraw(handle);
    pointer.set(FILE_NULL)?;
    let Some(File {
        io, shared, mode, ..
    }) = mpi.files.remove(handle).and_then(Rc::into_inner)
    else {
        return Ok(());
    };
    let closed = mpi.on_data(recipient.handler, |engine| {
        let closed = match mode & mode::DELETE_ON_CLOSE {
            0 => io.close(engine),
            _ => io.close_and_delete(engine),
        };
        shared.close(engine);
        closed
    });
    closed
        .and_then(|it| Ok(it?))
        .map_err(|it: Failure| it.to(recipient))
}

pub fn file_delete(mpi: Mpi, name: Pointer<c_char>, hints: usize) -> Outcome {
    let delete = || {
        let name = name.get_text()?;
        info::check_hints(hints)?;
        mpi.on_file(|engine| rmpi_io::delete(engine, path_of(&name)))
    };
    delete().map_err(|it| it.to(mpi.no_file.recipient()))
}

pub fn file_sync(mpi: Mpi, file: usize) -> Outcome {
    let file = mpi.file(file)?;
    Ok(mpi.on_data(file.comm.identity.handler(), |engine| file.io.sync(engine))??)
}

pub fn file_get_size(mpi: Mpi, file: usize, size: Pointer<i64>) -> Outcome {
    let file = mpi.file(file)?;
    size.set(mpi.on_file(|engine| file.io.size(engine))? as i64)
}

fn checked_size(mpi: Mpi, file: &File, size: i64) -> Outcome<u64> {
    let size =
        u64::try_from(size).map_err(|_| Class::Arg.because(format_args!("the size is {size}")));
    mpi.or_refuse(
        &file.io.group,
        file.check_writable()
            .and(file.check_not_sequential())
            .and(size),
    )
}

pub fn file_set_size(mpi: Mpi, file: usize, size: i64) -> Outcome {
    let file = mpi.file(file)?;
    let size = checked_size(mpi, &file, size)?;
    mpi.on_file(|engine| file.io.resize(engine, size))
}

pub fn file_preallocate(mpi: Mpi, file: usize, size: i64) -> Outcome {
    let file = mpi.file(file)?;
    let size = checked_size(mpi, &file, size)?;
    mpi.on_file(|engine| file.io.allocate(engine, size))
}

pub fn file_get_group(mpi: Mpi, file: usize, group: Pointer<usize>) -> Outcome {
    group.set(mpi.groups.add(mpi.file(file)?.comm.group().clone()))
}

pub fn file_get_amode(mpi: Mpi, file: usize, bits: Pointer<c_int>) -> Outcome {
    bits.set(mpi.file(file)?.mode)
}

pub fn file_get_atomicity(mpi: Mpi, file: usize, flag: Pointer<c_int>) -> Outcome {
    flag.set(mpi.file(file)?.io.is_atomic().into())
}

pub fn file_set_atomicity(mpi: Mpi, file: usize, flag: c_int) -> Outcome {
    let file = mpi.file(file)?;
    mpi.on_file(|engine| file.io.set_atomic(engine, flag != 0))
}
