//! The functions that make datatypes and ask about them.

use std::ffi::{c_char, c_int};
use std::rc::Rc;

use crate::constants::{DATATYPE_NULL, UNDEFINED};
use crate::datatype::{self, Block, Padding, Type};
use crate::entry::functions;
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::state::Mpi;

const MAX_OBJECT_NAME: usize = 128;

fn register(mpi: Mpi, datatype: Type, made: Pointer<usize>) -> Outcome {
    made.set(mpi.types.add(Rc::new(datatype)))
}

fn vector(count: c_int, length: c_int, stride_bytes: i128, old: &Type) -> Outcome<Type> {
    let count = failure::count(count)?;
    // If there are no blocks, any length is accepted.
    let length = if count == 0 {
        0
    } else {
        failure::count(length)?
    };
    datatype::strided(count, length, stride_bytes, old)
}

fn indexed(
    count: c_int,
    lengths: Pointer<c_int>,
    offset_bytes: impl Fn(usize) -> Outcome<i128>,
    old: &Rc<Type>,
) -> Outcome<Type> {
    let block = |index: usize| {
        Ok(Block {
            datatype: old.clone(),
            length: failure::count(lengths.at(index).get()?)?,
            offset: offset_bytes(index)?,
        })
    };
    datatype::listed((0..failure::count(count)?).map(block), Padding::None)
}

functions!(
    fn MPI_Type_contiguous(mpi: Mpi, count: c_int, old: usize, made: Pointer<usize>) -> Outcome {
        let old = mpi.datatype(old)?;
        register(mpi, vector(1, count, 0, &old)?, made)
    }

    fn MPI_Type_vector(
        mpi: Mpi,
        count: c_int,
        length: c_int,
        stride: c_int,
        old: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        let old = mpi.datatype(old)?;
        let stride_bytes = i128::from(stride) * old.extent() as i128;
        register(mpi, vector(count, length, stride_bytes, &old)?, made)
    }

    fn MPI_Type_create_hvector(
        mpi: Mpi,
        count: c_int,
        length: c_int,
        stride: isize,
        old: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        let old = mpi.datatype(old)?;
        register(mpi, vector(count, length, stride as i128, &old)?, made)
    }

    fn MPI_Type_indexed(
        mpi: Mpi,
        count: c_int,
        lengths: Pointer<c_int>,
        offsets: Pointer<c_int>,
        old: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        let old = mpi.datatype(old)?;
        let offset_bytes = |index| Ok(i128::from(offsets.at(index).get()?) * old.extent() as i128);
        register(mpi, indexed(count, lengths, offset_bytes, &old)?, made)
    }

    fn MPI_Type_create_hindexed(
        mpi: Mpi,
        count: c_int,
        lengths: Pointer<c_int>,
        offsets: Pointer<isize>,
        old: usize,
        made: Pointer<usize>,
    ) -> Outcome {
        let old = mpi.datatype(old)?;
        let offset_bytes = |index| Ok(offsets.at(index).get()? as i128);
        register(mpi, indexed(count, lengths, offset_bytes, &old)?, made)
    }

    fn MPI_Type_create_struct(
        mpi: Mpi,
        count: c_int,
        lengths: Pointer<c_int>,
        offsets: Pointer<isize>,
        types: Pointer<usize>,
        made: Pointer<usize>,
    ) -> Outcome {
        let block = |index: usize| {
            Ok(Block {
                datatype: mpi.datatype(types.at(index).get()?)?,
                length: failure::count(lengths.at(index).get()?)?,
                offset: offsets.at(index).get()? as i128,
            })
        };
        let blocks = (0..failure::count(count)?).map(block);
        register(mpi, datatype::listed(blocks, Padding::ToAlignment)?, made)
    }

    fn MPI_Type_create_resized(
        mpi: Mpi,
        old: usize,
        lower_bound: isize,
        extent: isize,
        made: Pointer<usize>,
    ) -> Outcome {
        let old = mpi.datatype(old)?;
        register(mpi, datatype::resized(&old, lower_bound, extent), made)
    }

    fn MPI_Type_commit(mpi: Mpi, datatype: Pointer<usize>) -> Outcome {
        mpi.datatype(datatype.get()?)?.is_committed.set(true);
        Ok(())
    }

    fn MPI_Type_free(mpi: Mpi, datatype: Pointer<usize>) -> Outcome {
        if mpi.types.remove(datatype.get()?).is_none() {
            return Err(Class::Type.because("this is no datatype that can be freed"));
        }
        datatype.set(DATATYPE_NULL)
    }

    fn MPI_Type_size(mpi: Mpi, datatype: usize, size: Pointer<c_int>) -> Outcome {
        let datatype = mpi.datatype(datatype)?;
        size.set(datatype.size().try_into().unwrap_or(UNDEFINED))
    }

    fn MPI_Type_get_extent(
        mpi: Mpi,
        datatype: usize,
        lower_bound: Pointer<isize>,
        extent: Pointer<isize>,
    ) -> Outcome {
        let datatype = mpi.datatype(datatype)?;
        lower_bound.set(datatype.lower_bound)?;
        extent.set(datatype.extent())
    }

    fn MPI_Type_get_name(
        mpi: Mpi,
        datatype: usize,
        name: Pointer<c_char>,
        length: Pointer<c_int>,
    ) -> Outcome {
        let datatype = mpi.datatype(datatype)?;
        name.set_text(&datatype.name.borrow(), MAX_OBJECT_NAME, length)
    }

    fn MPI_Type_set_name(mpi: Mpi, datatype: usize, name: Pointer<c_char>) -> Outcome {
        mpi.datatype(datatype)?.name.replace(name.get_text()?);
        Ok(())
    }

    fn MPI_Get_address(_mpi: Mpi, location: *const u8, address: Pointer<isize>) -> Outcome {
        address.set(location.expose_provenance() as isize)
    }
);
