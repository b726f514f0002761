//! Datatypes, each flattened into the stretches of memory that one element covers.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::rc::Rc;

use rmpi_engine::{Element, Number, Operation, Reducer};

use crate::UNDEFINED;
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::state::{Mpi, State};

pub const DATATYPE_NULL: usize = 0x200;
/// Their handles start at that one.
pub const PREDEFINED_TYPES: usize = 0x60;
/// The most separate stretches in one type, which take 16 bytes each.
const MAX_STRETCHES: usize = 1 << 26;

#[derive(Clone, Default)]
pub struct Type {
    pub size: usize,
    lower: isize,
    pub extent: isize,
    /// Offsets and lengths, in the order in which they are sent.
    pub stretches: Vec<(isize, usize)>,
    /// Whether any number of elements are one stretch from the start.
    pub is_dense: bool,
    /// What it is made of, if that is all one primitive type.
    pub element: Option<Element>,
    /// The vectorised reductions that the standard allows on a predefined type, by operation.
    pub reducers: Vec<Option<Reducer>>,
    alignment: usize,
    /// Whether its bounds were set, and so override those of the data in any type made from it.
    is_resized: bool,
    is_committed: Cell<bool>,
    name: RefCell<String>,
}

/// The predefined types, by the low byte of their handles.
pub fn predefined() -> Vec<Option<Rc<Type>>> {
    use Operation::*;
    // In the order of their numbers.
    const ALL: &[Operation] = &[Sum, Prod, Min, Max, BitAnd, BitOr, BitXor, And, Or, Xor];
    fn plain(size: usize, alignment: usize) -> Type {
        Type {
            size,
            extent: size as isize,
            stretches: vec![(0, size)],
            is_dense: true,
            alignment,
            ..Type::default()
        }
    }
    fn number<T: Number>(allowed: &[Operation]) -> Type {
        Type {
            element: Some(Element::of::<T>()),
            reducers: ALL
                .iter()
                .map(|it| allowed.contains(it).then(|| Reducer::built_in::<T>(*it)))
                .collect(),
            ..plain(size_of::<T>(), size_of::<T>())
        }
    }
    /// A value of `size` bytes, and then an int.
    fn pair(size: usize) -> Type {
        let (index, alignment) = (size.max(4), size.max(4));
        Type {
            extent: (index + 4).next_multiple_of(alignment) as isize,
            stretches: vec![(0, size), (index as isize, 4)],
            is_dense: size == 4,
            ..plain(size + 4, alignment)
        }
    }
    let (real, bits, logic) = (&ALL[..4], &ALL[4..7], &ALL[7..]);
    #[rustfmt::skip]
    let types = [
        (0x01, "AINT", number::<i64>(ALL)), (0x02, "COUNT", number::<i64>(ALL)), (0x03, "OFFSET", number::<i64>(ALL)),
        (0x07, "PACKED", plain(1, 1)), (0x08, "SHORT", number::<i16>(ALL)), (0x09, "INT", number::<i32>(ALL)),
        (0x0a, "LONG", number::<i64>(ALL)), (0x0b, "LONG_LONG", number::<i64>(ALL)),
        (0x0c, "UNSIGNED_SHORT", number::<u16>(ALL)), (0x0d, "UNSIGNED", number::<u32>(ALL)),
        (0x0e, "UNSIGNED_LONG", number::<u64>(ALL)), (0x0f, "UNSIGNED_LONG_LONG", number::<u64>(ALL)),
        (0x10, "FLOAT", number::<f32>(real)), (0x12, "C_FLOAT_COMPLEX", plain(8, 4)), (0x13, "CXX_FLOAT_COMPLEX", plain(8, 4)),
        (0x14, "DOUBLE", number::<f64>(real)), (0x16, "C_DOUBLE_COMPLEX", plain(16, 8)), (0x17, "CXX_DOUBLE_COMPLEX", plain(16, 8)),
        (0x20, "LONG_DOUBLE", plain(16, 16)), (0x24, "C_LONG_DOUBLE_COMPLEX", plain(32, 16)),
        (0x25, "CXX_LONG_DOUBLE_COMPLEX", plain(32, 16)),
        (0x28, "FLOAT_INT", pair(4)), (0x29, "DOUBLE_INT", pair(8)), (0x2a, "LONG_INT", pair(8)), (0x2b, "2INT", pair(4)),
        (0x2c, "SHORT_INT", pair(2)), (0x2d, "LONG_DOUBLE_INT", pair(16)),
        (0x38, "C_BOOL", number::<u8>(logic)), (0x39, "CXX_BOOL", number::<u8>(logic)), (0x3c, "WCHAR", plain(4, 4)),
        (0x40, "INT8_T", number::<i8>(ALL)), (0x41, "UINT8_T", number::<u8>(ALL)), (0x43, "CHAR", number::<c_char>(ALL)),
        (0x44, "SIGNED_CHAR", number::<i8>(ALL)), (0x45, "UNSIGNED_CHAR", number::<u8>(ALL)), (0x47, "BYTE", number::<u8>(bits)),
        (0x48, "INT16_T", number::<i16>(ALL)), (0x49, "UINT16_T", number::<u16>(ALL)), (0x50, "INT32_T", number::<i32>(ALL)),
        (0x51, "UINT32_T", number::<u32>(ALL)), (0x58, "INT64_T", number::<i64>(ALL)), (0x59, "UINT64_T", number::<u64>(ALL)),
    ];
    let mut table = vec![None; PREDEFINED_TYPES];
    for (index, name, kind) in types {
        table[index] = Some(Rc::new(Type {
            name: format!("MPI_{name}").into(),
            is_committed: true.into(),
            ..kind
        }));
    }
    table
}

impl State {
    #[inline(always)]
    pub fn datatype(&self, handle: usize) -> Outcome<Rc<Type>> {
        let found = self
            .predefined_types
            .get(handle.wrapping_sub(DATATYPE_NULL))
            .map_or_else(|| self.types.get(handle), Clone::clone);
        found.ok_or_else(|| Class::Type.because(format_args!("{handle:#x} is no datatype")))
    }

    /// A type that may be communicated.
    #[inline(always)]
    pub fn committed(&self, handle: usize) -> Outcome<Rc<Type>> {
        Some(self.datatype(handle)?)
            .filter(|it| it.is_committed.get())
            .ok_or_else(|| Class::Type.because("the datatype is not committed"))
    }
}

/// A type, how many of it lie in a row, and at which byte.
type Block = (Rc<Type>, c_int, i128);

impl Type {
    /// Where the data of `count` elements starts and ends.
    pub fn true_bounds(&self, count: usize) -> (isize, isize) {
        let ends = self
            .stretches
            .iter()
            .flat_map(|&(offset, length)| [offset, offset + length as isize]);
        let last = self.extent.saturating_mul(count.saturating_sub(1) as isize);
        (
            ends.clone().min().unwrap_or(0).saturating_add(last.min(0)),
            ends.max().unwrap_or(0).saturating_add(last.max(0)),
        )
    }

    fn add_stretch(&mut self, offset: isize, length: usize) -> Option<()> {
        offset.checked_add_unsigned(length)?;
        match self.stretches.last_mut() {
            Some((start, so_far)) if *start + *so_far as isize == offset => *so_far += length,
            _ => self.stretches.push((offset, length)),
        }
        (self.stretches.len() <= MAX_STRETCHES).then_some(())
    }

    /// Appends a block, and gives its bounds. `None` means that the type has grown too large.
    fn add_block(&mut self, old: &Self, count: usize, offset: isize) -> Option<(isize, isize)> {
        let bytes = old.size.checked_mul(count)?;
        let last = offset.checked_add(old.extent.checked_mul(count as isize - 1)?)?;
        if bytes > 0 {
            self.element = old
                .element
                .filter(|_| self.size == 0 || self.element == old.element);
            self.size = self
                .size
                .checked_add(bytes)
                .filter(|&size| size <= isize::MAX as usize)?;
            self.alignment = self.alignment.max(old.alignment);
        }
        if old.is_dense && bytes > 0 {
            self.add_stretch(offset, bytes)?;
        } else if bytes > 0 {
            for start in (0..count as isize).map(|index| offset + index * old.extent) {
                old.stretches.iter().try_for_each(|&(within, length)| {
                    self.add_stretch(start.checked_add(within)?, length)
                })?;
            }
        }
        Some((
            offset.min(last).checked_add(old.lower)?,
            offset
                .max(last)
                .checked_add(old.lower)?
                .checked_add(old.extent)?,
        ))
    }
}

/// Makes a type of `blocks`. A struct's extent is padded as the compiler pads it.
fn compose(
    mpi: Mpi,
    blocks: impl Iterator<Item = Outcome<Block>>,
    is_struct: bool,
    made: Pointer<usize>,
) -> Outcome {
    let too_large = || {
        Class::Arg.because(format_args!(
            "the datatype is too large, or passes the limit of {MAX_STRETCHES} separate pieces"
        ))
    };
    let (mut new, mut bounds) = (Type::default(), None);
    for block in blocks {
        let (old, count, offset) = block?;
        let count @ 1.. = failure::count(count)? else {
            continue;
        };
        let (lower, upper) = offset
            .try_into()
            .ok()
            .and_then(|offset| new.add_block(&old, count, offset))
            .ok_or_else(too_large)?;
        if old.is_resized && !std::mem::replace(&mut new.is_resized, true) {
            bounds = None;
        }
        if old.is_resized || !new.is_resized && old.size > 0 {
            bounds = Some(
                bounds.map_or((lower, upper), |(least, most): (isize, isize)| {
                    (least.min(lower), most.max(upper))
                }),
            );
        }
    }
    let (lower, upper) = bounds.unwrap_or_default();
    let extent = upper.checked_sub(lower).ok_or_else(too_large)?;
    let padding = if is_struct && !new.is_resized {
        extent
            .wrapping_neg()
            .rem_euclid(new.alignment.max(1) as isize)
    } else {
        0
    };
    finish(
        mpi,
        Type {
            lower,
            extent: extent.saturating_add(padding),
            ..new
        },
        made,
    )
}

fn finish(mpi: Mpi, new: Type, made: Pointer<usize>) -> Outcome {
    let is_dense =
        new.size == 0 || new.stretches == [(0, new.size)] && new.extent == new.size as isize;
    made.set(mpi.types.add(Rc::new(Type {
        is_dense,
        reducers: Vec::new(),
        is_committed: false.into(),
        name: RefCell::default(),
        ..new
    })))
}

/// `count` blocks of `old`, each with the length and byte offset that `place` gives.
fn repeat(
    mpi: Mpi,
    count: c_int,
    old: usize,
    made: Pointer<usize>,
    place: impl Fn(usize, i128) -> Outcome<(c_int, i128)>,
) -> Outcome {
    let old = mpi.datatype(old)?;
    let block = |index: usize| {
        place(index, old.extent as i128).map(|(length, offset)| (old.clone(), length, offset))
    };
    compose(mpi, (0..failure::count(count)?).map(block), false, made)
}

functions! { mpi;
    fn MPI_Type_contiguous(count: c_int, old: usize, made: Pointer<usize>) {
        repeat(mpi, 1, old, made, |_, _| Ok((count, 0)))
    }

    fn MPI_Type_vector(count: c_int, length: c_int, stride: c_int, old: usize, made: Pointer<usize>) {
        repeat(mpi, count, old, made, |index, extent| Ok((length, index as i128 * i128::from(stride) * extent)))
    }

    fn MPI_Type_create_hvector(count: c_int, length: c_int, stride: isize, old: usize, made: Pointer<usize>) {
        repeat(mpi, count, old, made, |index, _| Ok((length, index as i128 * stride as i128)))
    }

    fn MPI_Type_indexed(count: c_int, lengths: Pointer<c_int>, offsets: Pointer<c_int>, old: usize, made: Pointer<usize>) {
        repeat(mpi, count, old, made, |index, extent| Ok((lengths.at(index).get()?, i128::from(offsets.at(index).get()?) * extent)))
    }

    fn MPI_Type_create_hindexed(count: c_int, lengths: Pointer<c_int>, offsets: Pointer<isize>, old: usize, made: Pointer<usize>) {
        repeat(mpi, count, old, made, |index, _| Ok((lengths.at(index).get()?, offsets.at(index).get()? as i128)))
    }

    fn MPI_Type_create_struct(count: c_int, lengths: Pointer<c_int>, offsets: Pointer<isize>, types: Pointer<usize>, made: Pointer<usize>) {
        let block = |index: usize| Ok((mpi.datatype(types.at(index).get()?)?, lengths.at(index).get()?, offsets.at(index).get()? as i128));
        compose(mpi, (0..failure::count(count)?).map(block), true, made)
    }

    fn MPI_Type_create_resized(old: usize, lower: isize, extent: isize, made: Pointer<usize>) {
        finish(mpi, Type { lower, extent, is_resized: true, ..Rc::unwrap_or_clone(mpi.datatype(old)?) }, made)
    }

    fn MPI_Type_commit(datatype: Pointer<usize>) {
        mpi.datatype(datatype.get()?).map(|it| it.is_committed.set(true))
    }

    fn MPI_Type_free(datatype: Pointer<usize>) {
        mpi.types.remove(datatype.get()?).ok_or_else(|| Class::Type.because("this is no datatype that can be freed"))?;
        datatype.set(DATATYPE_NULL)
    }

    fn MPI_Type_size(datatype: usize, size: Pointer<c_int>) {
        size.set(mpi.datatype(datatype)?.size.try_into().unwrap_or(UNDEFINED))
    }

    fn MPI_Type_get_extent(datatype: usize, lower: Pointer<isize>, extent: Pointer<isize>) {
        mpi.datatype(datatype).and_then(|it| lower.set(it.lower).and(extent.set(it.extent)))
    }

    fn MPI_Type_get_name(datatype: usize, name: Pointer<c_char>, length: Pointer<c_int>) {
        mpi.datatype(datatype).and_then(|it| name.set_text(&it.name.borrow(), 128, length))
    }

    fn MPI_Type_set_name(datatype: usize, name: Pointer<c_char>) {
        mpi.datatype(datatype)?.name.replace(name.get_text()?);
        Ok(())
    }
}

functions! { _mpi;
    fn MPI_Get_address(location: *const u8, address: Pointer<isize>) {
        address.set(location.expose_provenance() as isize)
    }
}
