//! A file's view, and the two pointers into it.

use std::ffi::{c_char, c_int};
use std::rc::Rc;

use super::file_hints;
use crate::call::Mpi;
use crate::constants::BYTE;
use crate::datatype::{Type, external};
use crate::failure::{Class, Failure, Outcome};
use crate::file::{File, View, mode};
use crate::pointer::Pointer;

const DISPLACEMENT_CURRENT: i64 = -1;
const MAX_DATAREP_STRING: usize = 128;
const SEEK_CUR: c_int = 401;
const SEEK_END: c_int = 402;
const SEEK_SET: c_int = 403;
const REPRESENTATIONS: [&str; 3] = ["native", "internal", "external32"];

/// `datatype` as it lies in a file of `representation`.
fn in_file(mpi: Mpi, datatype: Rc<Type>, representation: &str) -> Outcome<Rc<Type>> {
    match representation {
        "external32" => external::in_file(&datatype, &mpi.datatype(BYTE)?),
        _ => Ok(datatype),
    }
}

fn checked_view(
    mpi: Mpi,
    file: &File,
    displacement: i64,
    [etype, filetype]: [usize; 2],
    name: Pointer<c_char>,
) -> Outcome<View> {
    if displacement < 0
        && !(displacement == DISPLACEMENT_CURRENT && file.has_mode(mode::SEQUENTIAL))
    {
        return Err(Class::Arg.because(format_args!("the displacement is {displacement}")));
    }
    let name = name.get_text()?;
    let representation = REPRESENTATIONS
        .into_iter()
        .find(|it| name.eq_ignore_ascii_case(it.as_bytes()));
    let representation = representation.ok_or_else(|| {
        Class::UnsupportedDatarep.because(format_args!(
            "\"{}\" is none of {REPRESENTATIONS:?}",
            name.escape_ascii()
        ))
    })?;
    let (etype, filetype) = (mpi.committed(etype)?, mpi.committed(filetype)?);
    if etype.size() == 0 || !filetype.size().is_multiple_of(etype.size()) {
        return Err(Class::Type.because(format_args!(
            "a file type of {} bytes does not consist of elementary types of {}",
            filetype.size(),
            etype.size()
        )));
    }
    Ok(View {
        displacement: displacement as u64,
        etype,
        tile: in_file(mpi, filetype.clone(), representation)?,
        filetype,
        representation,
    })
}

pub fn file_set_view(
    mpi: Mpi,
    file: usize,
    displacement: i64,
    etype: usize,
    filetype: usize,
    representation: Pointer<c_char>,
    hints: usize,
) -> Outcome {
    let file = mpi.file(file)?;
    let group = &file.io.group;
    let view = checked_view(mpi, &file, displacement, [etype, filetype], representation);
    let arguments = view.and_then(|view| Ok((view, file_hints::read(hints, file.io.hints())?)));
    let (mut view, hints) = mpi.or_refuse(group, arguments)?;
    let subject = ("view", view.representation, view.size_of(&view.etype));
    let old_position = mpi.on_file(|engine| {
        let old_position = file
            .shared
            .set_together(engine, group, subject, |_| Some(0))?;
        file.io.set_hints(engine, hints)?;
        Ok(old_position.unwrap_or(0))
    })?;
    if displacement == DISPLACEMENT_CURRENT {
        view.displacement = file.view().byte_offset(old_position)?;
    }
    file.view.replace(view.into());
    file.position.set(0);
    Ok(())
}

pub fn file_get_view(
    mpi: Mpi,
    file: usize,
    displacement: Pointer<i64>,
    etype: Pointer<usize>,
    filetype: Pointer<usize>,
    representation: Pointer<c_char>,
) -> Outcome {
    let view = mpi.file(file)?.view();
    displacement.set(view.displacement as i64)?;
    representation.set_text(view.representation, MAX_DATAREP_STRING)?;
    etype.set(mpi.type_handle(&view.etype))?;
    filetype.set(mpi.type_handle(&view.filetype))
}

pub fn file_get_type_extent(
    mpi: Mpi,
    file: usize,
    datatype: usize,
    extent: Pointer<i64>,
) -> Outcome {
    let representation = mpi.file(file)?.view().representation;
    extent.set(in_file(mpi, mpi.datatype(datatype)?, representation)?.extent() as i64)
}

pub fn checked_offset(offset: i64) -> Outcome<u64> {
    u64::try_from(offset).map_err(|_| Class::Arg.because(format_args!("the offset is {offset}")))
}

pub fn file_get_byte_offset(mpi: Mpi, file: usize, offset: i64, bytes: Pointer<i64>) -> Outcome {
    bytes.set(
        mpi.file(file)?
            .view()
            .byte_offset(checked_offset(offset)?)? as i64,
    )
}

fn check_whence(file: &File, whence: c_int) -> Outcome {
    file.check_not_sequential()?;
    if !(SEEK_CUR..=SEEK_SET).contains(&whence) {
        return Err(Class::Arg.because(format_args!(
            "{whence} is none of MPI_SEEK_SET, MPI_SEEK_CUR and MPI_SEEK_END"
        )));
    }
    Ok(())
}

/// Where a seek leads from `position`, if that lies in the view. Only one from the end needs the file's `size`.
fn target(view: &View, position: u64, size: u64, offset: i64, whence: c_int) -> Option<u64> {
    let base = match whence {
        SEEK_CUR => position,
        SEEK_END => view.end_of(size),
        _ => 0,
    };
    (base as i64).checked_add(offset)?.try_into().ok()
}

fn outside(offset: i64) -> Failure {
    Class::Arg.because(format_args!("a seek by {offset} leads outside the view"))
}

pub fn file_seek(mpi: Mpi, file: usize, offset: i64, whence: c_int) -> Outcome {
    let file = mpi.file(file)?;
    check_whence(&file, whence)?;
    let size = (whence == SEEK_END).then(|| mpi.on_file(|engine| file.io.size(engine)));
    let size = size.transpose()?.unwrap_or(0);
    let target = target(&file.view(), file.position.get(), size, offset, whence);
    file.position.set(target.ok_or_else(|| outside(offset))?);
    Ok(())
}

pub fn file_seek_shared(mpi: Mpi, file: usize, offset: i64, whence: c_int) -> Outcome {
    let file = mpi.file(file)?;
    let (view, group) = (file.view(), &file.io.group);
    mpi.or_refuse(group, check_whence(&file, whence))?;
    let moved_from = mpi.on_file(|engine| {
        let size = (whence == SEEK_END).then(|| file.io.size_together(engine));
        let size = size.transpose()?.unwrap_or(0);
        file.shared
            .set_together(engine, group, ("seek", offset, whence), |position| {
                target(&view, position, size, offset, whence)
            })
    })?;
    moved_from.map(drop).ok_or_else(|| outside(offset))
}

pub fn file_get_position(mpi: Mpi, file: usize, position: Pointer<i64>) -> Outcome {
    let file = mpi.file(file)?;
    file.check_not_sequential()?;
    position.set(file.position.get() as i64)
}

pub fn file_get_position_shared(mpi: Mpi, file: usize, position: Pointer<i64>) -> Outcome {
    let file = mpi.file(file)?;
    position.set(mpi.call(|engine| file.shared.advance(engine, 0))? as i64)
}
